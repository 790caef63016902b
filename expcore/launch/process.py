"""Sets up a run's process before and after it imports torch."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from expcore.config.schema import Params, TrainParams
from expcore.util.kernels import keep_freed_memory, use_portable_kernels

CAN_FORK = sys.platform == "linux"
"""Whether a process that has imported torch can be forked safely."""

_imported_for: tuple[int, bool] | None = None
_first_environment = dict(os.environ)


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def thread_count(params: Params) -> int:
    """Return train.threads, or under `auto` each process's share of the physical cores."""
    if params.train.threads != "auto":
        return int(params.train.threads)
    cores = min(len(usable_cores()), psutil.cpu_count(logical=False) or 1)
    return max(1, cores * params.runtime.nodes // params.train.processes)


@contextmanager
def paused_gc() -> Iterator[None]:
    """Pause the garbage collector, which makes importing torch 25% faster."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_torch(threads: int, train: TrainParams | None = None) -> str | None:
    """Import torch with these threads and kernels. Return why `train.portable` cannot apply, if it cannot."""
    global _imported_for
    portable = train is not None and _is_portable(train)
    _imported_for = _imported_for or (threads, portable)
    obstacle = use_portable_kernels() if portable else None
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(threads))  # NumPy's sums depend on it as torch's do
    with paused_gc():
        import torch

        import expcore.training.build  # noqa: F401
    torch.set_num_threads(threads)
    keep_freed_memory()
    if portable and obstacle is None:
        # These two choose their algorithms by the sizes of the CPU's caches.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        torch.backends.nnpack.set_flags(False)
    return obstacle


def can_fork_for(threads: int, train: TrainParams) -> bool:
    """Tell whether a fork of this process can do a run. NumPy fixes its threads and kernels on import."""
    return CAN_FORK and _imported_for in (None, (threads, _is_portable(train)))


def environment_before_torch() -> dict[str, str]:
    """Return the environment without what `import_torch` has set, for a process with other settings."""
    return dict(_first_environment)


def _is_portable(train: TrainParams) -> bool:
    return train.portable and train.device in ("auto", "cpu")


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Collect garbage less often while many objects are made, as when an optimizer imports half of torch."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def environment_with(**values: str) -> dict[str, str]:
    """Make the environment of a child process, whose `python` and `dvc` are those beside this Python."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return {**os.environ, "PATH": path, **values}
