"""Setting up a stage's process before and after it imports torch."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from expcore.config.schema import Params

DEFER = "EXPCORE_DEFER"
"""Names a file. train-wrapper collects a finished attempt, or else adds its seed there and fails."""
HOLD = "EXPCORE_HOLD"
"""Set when a stage runs beside DVC, not under it. It leaves its outputs in the attempt."""
LAUNCH = "EXPCORE_LAUNCH"
"""Names a launch's folder, in the processes that torchrun starts."""


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def thread_count(params: Params) -> int:
    if params.train.threads != "auto":
        return int(params.train.threads)
    cores = min(len(usable_cores()), psutil.cpu_count(logical=False) or 1)
    return max(1, cores * params.runtime.nodes // params.train.processes)


def import_torch(threads: int) -> None:
    """With the collector paused, which saves a quarter of the time."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(threads))  # NumPy's sums depend on it as torch's do
    gc.disable()
    try:
        import torch

        import expcore.training.trained  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
    torch.set_num_threads(threads)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For setting up: the first optimizer imports half of torch."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def stage_command(stage: str, seed: int) -> list[str]:
    return [sys.executable, "-m", f"stages.{stage}", "--seed", str(seed)]


def environment_with(**values: str) -> dict[str, str]:
    """For a child, in which `python` and `dvc` are this environment's."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return {**os.environ, "PATH": path, **values}
