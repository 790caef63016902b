"""Sets up a stage's process before and after it imports torch."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from expcore.config.schema import Params, TrainParams
from expcore.dvc.internals import stage_ancestors
from expcore.runs.stopping import Watch, watch_process
from expcore.util.kernels import keep_freed_memory, use_portable_kernels


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def thread_count(params: Params) -> int:
    if params.train.threads != "auto":
        return int(params.train.threads)
    cores = min(len(usable_cores()), psutil.cpu_count(logical=False) or 1)
    return max(1, cores * params.runtime.nodes // params.train.processes)


def keep_to_cores(pid: int, cores: list[int]) -> None:
    """With no cores, or on a system that cannot, the process is left as it is."""
    if cores and hasattr(os, "sched_setaffinity"):
        with suppress(OSError):
            os.sched_setaffinity(pid, cores)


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
    """Return why `train.portable` cannot apply to this CPU, if it is set and cannot."""
    portable = train is not None and train.portable and train.device in ("auto", "cpu")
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


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Collect garbage less often while many objects are made, as when an optimizer imports half of torch."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def watch_dvc() -> list[Watch]:
    """A signal to dvc alone leaves its stage running, so the stage watches for dvc's end."""
    return [watch_process(process, "the dvc process") for process in stage_ancestors()]


def environment_with(**values: str) -> dict[str, str]:
    """Make the environment of a child process, whose `python` and `dvc` are those beside this Python."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return {**os.environ, "PATH": path, **values}
