"""Names the files in a run's folder, and finds how much work they hold."""

import re
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

STATUS = "run.json"
CONFIG = "config.yaml"
LOG = "train.log"
HISTORY = "history.csv"
PROVENANCE = "provenance.json"
TASK = "task.json"
CHECKPOINTS = "checkpoints"
SNAPSHOTS = "snapshots"
LAST = "last.pt"
WEIGHTS = "model.safetensors"
LOGGED = "loggers.json"
LOCK = ".lock"


def step_name(step: int, suffix: str = "") -> str:
    return f"step-{step:09d}{suffix}"


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def saved_checkpoints(folder: Path) -> list[Path]:
    """List a run's checkpoints from the oldest to the newest."""
    found = (folder / CHECKPOINTS).glob("step-*.pt")
    return sorted((path for path in found if re.fullmatch(r"step-\d+", path.stem)), key=step_of)


def newest_checkpoint_step(folder: Path) -> int:
    return max(map(step_of, saved_checkpoints(folder)), default=0)


def history_lines(path: Path) -> Iterator[bytes]:
    """Yield the whole lines under history.csv's header. A kill can leave half a line at the end."""
    if path.exists():
        with path.open("rb") as file:
            yield from takewhile(lambda line: line.endswith(b"\n"), islice(file, 1, None))


def examples_file(split: str) -> str:
    """Name the file of a split's per-example outputs, within an evaluation's folder."""
    return f"examples/{split}.parquet"
