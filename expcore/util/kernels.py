"""Tunes the native libraries under torch and NumPy: their CPU kernels, and the C library's heap.

The kernels decide a result's last bits. Each library reads its variable once, as it is loaded or first used,
so this module imports none of them.
"""

import ctypes
import os
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    # NumPy has renamed its groups of features, and passes over a name that it does not know.
    "NPY_DISABLE_CPU_FEATURES": (
        "X86_V4 AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL AVX512_ICL AVX512_SPR"
    ),
    "OPENBLAS_CORETYPE": "Haswell",
}
# Only in this mode does MKL take the same path on Intel and AMD.
_PORTABLE = {**_AVX2, "MKL_CBWR": "COMPATIBLE"}
_VARIABLES = (*_PORTABLE, "NVIDIA_TF32_OVERRIDE")
_AVX512_FLAGS = {"avx512f", "avx512vl", "avx512bw", "avx512dq"}

_KEPT_BYTES = 2**28
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h

ANY_CPU = "any x86-64 with AVX2"
"""The name that a portable run's results give in place of the CPU's."""


def use_portable_kernels() -> str | None:
    """Set the variables that give the same bits on every CPU with AVX2, or return why that is impossible."""
    if instruction_set() not in ("AVX2", "AVX512"):
        return "it needs Linux on an x86-64 CPU with AVX2"
    if not _is_set(_PORTABLE) and (loaded := sorted({"numpy", "torch"} & sys.modules.keys())):
        return f"{loaded[-1]} was imported before the stage began"
    os.environ.update(_PORTABLE)
    return None


def is_portable() -> bool:
    torch = sys.modules["torch"]
    return (
        _is_set(_PORTABLE)
        and not torch.backends.mkldnn.enabled
        and torch.backends.cpu.get_cpu_capability() == "AVX2"
    )


def describe_kernels() -> dict[str, str]:
    """Describe what chooses the kernels, with the CPU's family and model, since clouds reuse CPU names."""
    model = " ".join(_cpu_info()[name] for name in ("cpu family", "model", "CPU part") if name in _cpu_info())
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return {"cpu_model": model, "instructions": instruction_set(), **variables}


def replaying_variables(capability: object, recorded: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make this CPU compute as a run's did, as far as it has those instructions."""
    here = instruction_set()
    if here not in ("AVX2", "AVX512"):
        return {}
    variables = {name: recorded[name] for name in _VARIABLES if name in recorded}
    # An older run has only torch's own capability.
    if here == "AVX512" and recorded.get("instructions", capability) == "AVX2":
        variables = _AVX2 | variables
    if capability in ("DEFAULT", "NO AVX"):
        variables["ATEN_CPU_CAPABILITY"] = "default"
    elif capability == "AVX2":
        variables["ATEN_CPU_CAPABILITY"] = "avx2"
    else:
        variables.pop("ATEN_CPU_CAPABILITY", None)
    if here == "AVX2" and variables.get("OPENBLAS_CORETYPE", "Haswell") != "Haswell":
        del variables["OPENBLAS_CORETYPE"]  # OpenBLAS would obey it, and crash.
    return variables


def instruction_set() -> str:
    flags = set(_cpu_info().get("flags", "").split())
    return "AVX512" if flags >= _AVX512_FLAGS else "AVX2" if flags >= {"avx2", "fma"} else "other"


def cpu_name() -> str:
    return _cpu_info().get("model name") or platform.processor() or platform.machine()


def _is_set(variables: Mapping[str, str]) -> bool:
    return all(os.environ.get(name) == value for name, value in variables.items())


@cache
def _cpu_info() -> dict[str, str]:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return {}


def keep_freed_memory() -> None:
    """Make glibc keep freed memory, so that each step need not fault its activations in again.

    Any malloc setting of the user's own turns this off.
    """
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if sys.platform == "linux" and not tuned and not any(name.startswith("MALLOC_") for name in os.environ):
        with suppress(AttributeError, OSError):  # another C library
            mallopt = ctypes.CDLL(None).mallopt
            if mallopt(_M_MMAP_THRESHOLD, 2**25):  # the most that it allows
                mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def return_freed_memory() -> None:
    """Make glibc give the free gaps in its heap back to the system."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)


class HeapTrimmer:
    """Bounds the memory of a loop that keeps a small result from each batch.

    Those results can land between the freed activations. glibc then neither reuses the gaps nor returns them,
    and the process grows by one activation for each batch.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._resident = self._process.memory_info().rss

    def trim_if_grown(self) -> None:
        if self._process.memory_info().rss > self._resident + _KEPT_BYTES:
            return_freed_memory()
            self._resident = self._process.memory_info().rss
