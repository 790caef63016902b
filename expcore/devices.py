"""Chooses a device, and sets its precision, memory format and determinism."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from expcore.errors import UserError

_NVIDIA_DEVICES = Path("/dev")
_BACKWARD_PASSES = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
)
_WARN, _ERROR = 1, 2


def usable_gpus() -> list[int]:
    """List the NVIDIA GPUs that CUDA can start, and that this build of torch has kernels for."""
    return [index for index in range(_gpu_count()) if _has_kernels(index)]


def _gpu_count() -> int:
    """Start CUDA and count its GPUs. Before that torch asks NVML, which miscounts with MIG or old drivers."""
    if not torch.cuda.is_available():
        return 0
    try:
        torch.cuda.init()
    except (RuntimeError, torch.cuda.DeferredCudaCallError):
        return 0
    return torch.cuda.device_count()


def _has_kernels(index: int) -> bool:
    """Tell whether this build of torch can run on the GPU.

    A binary (sm_80) runs on later cards of its generation, and PTX (compute_80) on any later card.
    """
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    card = torch.cuda.get_device_capability(index)
    return not builds or any(  # ROCm's builds have other names.
        (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
        for kind, major, minor in builds
    )


def list_devices() -> list[str]:
    gpus = [f"cuda:{index} ({torch.cuda.get_device_name(index)})" for index in usable_gpus()]
    return ["cpu", *gpus, *(["mps"] if torch.backends.mps.is_available() else [])]


def device_kind(wanted: str) -> str:
    """Resolve auto, cpu, cuda or mps to a kind of device that this machine has."""
    if wanted == "cpu":
        return wanted
    present = {"cuda": bool(usable_gpus()), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        return next(kind for kind, there in present.items() if there)
    if not present.get(wanted):
        raise UserError(
            f"train.device is {wanted}, but torch {torch.__version__} finds only: "
            f"{', '.join(list_devices())}. {unused_gpu() or 'Set it to auto or cpu.'}"
        )
    return wanted


def unused_gpu() -> str | None:
    """Say why torch cannot use this machine's NVIDIA GPU, if it has one that the user has not hidden."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    is_present = any(_NVIDIA_DEVICES.glob("nvidia[0-9]*")) or shutil.which("nvidia-smi")
    if is_hidden or usable_gpus() or not (is_present or torch.cuda.device_count()):
        return None
    build = "for the CUDA version that `nvidia-smi` shows"
    if _gpu_count():
        major, minor = torch.cuda.get_device_capability(0)
        cause = f"This build has no kernels for the {torch.cuda.get_device_name(0)} (sm_{major}{minor})."
        build = "that has, such as one for CUDA 12.6 if the card is old"
    elif torch.cuda.device_count():
        cause = (
            f"The driver lists it, but CUDA {torch.version.cuda} does not start: the driver may be too old."
        )
    elif torch.version.cuda is None:
        cause = "This build of torch has no CUDA."
    else:
        cause = f"Its CUDA {torch.version.cuda} may be too new for the driver, or this job was given no GPU."
    return (
        f"This machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it. {cause} Install a "
        f"torch, from 2.6 on, {build}. If you mean to use the CPU, set train.device to cpu."
    )


def allowed_gpus(chosen: Sequence[int] | None) -> list[int]:
    present = usable_gpus()
    if absent := [index for index in chosen or () if index not in present]:
        raise UserError(
            f"runtime.gpus lists {absent}, but torch finds only: {', '.join(list_devices())}. Set it to null."
        )
    return list(chosen or present)


def choose_device(
    wanted: str | torch.device, gpus: Sequence[int] | None, *, make_current: bool
) -> torch.device:
    """Resolve a device. Training needs `make_current`, since only the current GPU is seeded and saved."""
    device = torch.device(device_kind(str(wanted)) if wanted in ("auto", "cpu", "cuda", "mps") else wanted)
    if device.type == "cuda":
        if device.index is None:
            allowed, current = allowed_gpus(gpus), torch.cuda.current_device()
            device = torch.device("cuda", current if not gpus and current in allowed else allowed[0])
        if make_current:
            torch.cuda.set_device(device)
    return device


def set_deterministic(mode: bool | str, device: torch.device) -> None:
    """Set how torch treats an operation that cannot repeat: True warns, "strict" fails and False allows."""
    if mode:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        if device.type == "cuda":
            use_deterministic_attention()
    torch.backends.cudnn.deterministic = bool(mode)
    # The compiler has a mode of its own. Importing it takes a second, and it reads the variable then.
    os.environ["TORCHINDUCTOR_DETERMINISTIC"] = str(int(bool(mode)))
    if "torch._inductor.config" in sys.modules:
        torch.use_deterministic_algorithms(bool(mode))
    torch.set_deterministic_debug_mode("error" if mode == "strict" else "warn" if mode else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def set_tf32(allowed: bool | None) -> None:
    """Allow or forbid TF32. None keeps torch's default: on for convolutions, and off for products."""
    if allowed is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def tf32_in_use() -> str:
    """Name the operations that use TF32. From torch 2.9, `allow_tf32` fails once `fp32_precision` is set."""
    backends: Any = torch.backends
    flags = {"matmul": backends.cuda.matmul, "convolutions": getattr(backends.cudnn, "conv", backends.cudnn)}
    used = [
        name
        for name, flag in flags.items()
        if (flag.fp32_precision == "tf32" if hasattr(backends.cudnn, "conv") else flag.allow_tf32)
    ]
    return " and ".join(used) or "off"


def autocast(precision: str, device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    if precision == "fp32":
        return nullcontext
    dtype = torch.bfloat16 if precision == "bf16" else torch.float16
    return partial(torch.autocast, device.type, dtype, cache_enabled=autocast_cache_is_safe())


@cache
def autocast_cache_is_safe() -> bool:
    """Tell whether autocast's cache keeps gradients. An older torch reuses a cast made under `no_grad`."""
    with torch.inference_mode(False), torch.autocast("cpu", torch.bfloat16, cache_enabled=True):
        weight = torch.ones(1, 1, device="cpu", requires_grad=True)
        with torch.no_grad():
            weight @ weight
        with torch.enable_grad():
            return (weight @ weight).requires_grad


def use_channels_last(module: torch.nn.Module) -> None:
    for tensor in [*module.parameters(), *module.buffers()]:
        if tensor.dim() == 4:
            tensor.data = tensor.data.to(memory_format=torch.channels_last)


def use_deterministic_attention() -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # It has no deterministic form.
    for name in _BACKWARD_PASSES:
        run_strictly(name)


@cache
def run_strictly(name: str) -> torch.library.Library:
    """Make an operator use its deterministic kernel, which torch's warn-only mode does not.

    The wrapper sits below autograd, where a script's backward pass and a compiled one reach it too. It lasts
    as long as the returned library, which the cache keeps alive.
    """
    operator, key = getattr(torch.ops.aten, name).default, torch._C.DispatchKey.BackendSelect

    def strictly(keys: Any, *args: Any, **kwargs: Any) -> Any:
        mode = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode(_ERROR if mode == _WARN else mode)
        try:
            return operator.redispatch(keys.remove(key), *args, **kwargs)
        finally:
            torch.set_deterministic_debug_mode(mode)

    library = torch.library.Library("aten", "IMPL")
    library.impl(name, strictly, key.name, with_keyset=True)
    return library
