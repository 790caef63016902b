"""What logging a scalar and taking a checkpoint cost: python -m benchmarks.saving ROUNDS, in an empty folder.

This has a process of its own, since it imports torch and measures its own memory.
"""

import gc
import os
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from benchmarks.measuring import interleaved, ratio, show, target
from expcore import Run

QUIET = {"verbosity": "warning"}


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def scalars() -> None:
    """Time logging in ten blocks, each until its values are in the file."""
    ours, theirs = 100_000, 10_000
    with Run("scalars", runtime=QUIET) as run, SummaryWriter("board") as board:
        blocks, board_blocks = count(0, ours), count(0, theirs)

        def to_run() -> None:
            for step in range(first := next(blocks), first + ours):
                run.log_scalars({"loss": 1 / (step + 3)}, step)

        def to_board() -> None:
            for step in range(first := next(board_blocks), first + theirs):
                board.add_scalar("loss", 1 / (step + 3), step)
            board.flush()

        contenders = {
            "TensorBoard": lambda: seconds(to_board) * 1e6 / theirs,
            "expcore": lambda: seconds(to_run) * 1e6 / ours,
        }
        show("Logging a scalar, a million times", "µs", samples := interleaved(contenders, 10))
    target("over TensorBoard", ratio(samples, "expcore", "TensorBoard"), 0.1)
    target("the last blocks over the first", min(samples["expcore"][-3:]) / min(samples["expcore"][:3]), 1.2)


def large_model() -> nn.Module:
    """Build a model of 400 MB, in 100 layers."""
    return nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(100)))


def pause(run: Run) -> float:
    taken = seconds(partial(run.save, run.step + 1))
    assert run.latest_checkpoint  # waits for the write, as the minute between two checkpoints would
    return taken * 1e3


def checkpoints(rounds: int) -> None:
    model = large_model()

    def torch_save() -> None:
        with Path("plain.pt").open("wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    def first_pause() -> float:
        with Run("first", replace=True, runtime=QUIET) as run:
            run.track(model=model)
            assert run.latest_checkpoint is None  # waits for the buffers, as the minute before it would
            taken = pause(run)
        del run
        gc.collect()  # frees the buffers, so that the next round has to make its own
        return taken

    theirs, first = "torch.save and fsync", "expcore, the first checkpoint"
    before = psutil.Process().memory_info().rss
    samples = interleaved({theirs: lambda: seconds(torch_save) * 1e3, first: first_pause}, rounds)
    with Run("later", runtime=QUIET) as run:
        run.track(model=model)
        at_once, *later = (pause(run) for _ in range(1 + rounds))
    samples = {
        **samples,
        "expcore, a later one": later,
        "expcore, the first, straight after run.track": [at_once],
    }
    show("The pause for a checkpoint of 400 MB", "ms", samples)
    target("the first over torch.save", ratio(samples, first, theirs), 0.25)
    target("a later one over torch.save", ratio(samples, "expcore, a later one", theirs), 0.25)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    target("extra copies in memory", (peak - before) / 400e6, 1.05)


def frozen() -> None:
    model = large_model()
    model[1:].requires_grad_(False)
    written = []
    with Run("frozen", runtime=QUIET) as run:
        run.track(model=model)
        for _ in range(10):
            before = psutil.Process().io_counters().write_chars
            pause(run)
            written.append((psutil.Process().io_counters().write_chars - before) / 1e6)
    samples = {"the first checkpoint": written[:1], "each later one": written[1:]}
    show("Written for a model of 400 MB that is 99% frozen", "MB", samples)
    target("a later one over the first", ratio(samples, "each later one", "the first checkpoint"), 0.011)


if __name__ == "__main__":
    torch.set_num_threads(1)
    scalars()
    checkpoints(int(sys.argv[1]))
    frozen()
