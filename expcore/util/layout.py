"""Names the files in a run's folder, and finds its checkpoints."""

import re
from pathlib import Path

LOCAL = ".expcore"
"""The folder in a project that holds what git does not."""

STATUS = "run.json"
CONFIG = "config.yaml"
LOG = "train.log"
HISTORY = "history.csv"
TIMES = "times.csv"
PROVENANCE = "provenance.json"
TASK = "task.json"
CHECKPOINTS = "checkpoints"
SNAPSHOTS = "snapshots"
LAST = "last.pt"
SHARDS = ".shards"
"""The suffix of a sharded checkpoint, which is a folder, in place of .pt."""
LAST_SHARDS = f"last{SHARDS}"
WEIGHTS = "model.safetensors"
LOGGED = "loggers.json"
LOCK = ".lock"
EARLIER_BEST = "earlier-best.safetensors"
"""The weights that last.pt counts as the best, if a validation out of turn after the last step beat them."""
PARENTS = "parents"
TO_LOAD = (STATUS, CONFIG, TASK, PROVENANCE, WEIGHTS, f"{PARENTS}/")
"""The paths from which a run's task is loaded."""


def step_name(step: int, suffix: str = "") -> str:
    return f"step-{step:09d}{suffix}"


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def saved_checkpoints(folder: Path, under: str = CHECKPOINTS) -> list[Path]:
    """List a run's checkpoints from the oldest to the newest. A sharded one needs every rank's files."""
    found = [path for path in (folder / under).glob("step-*") if re.fullmatch(r"step-\d+", path.stem)]
    return sorted(filter(_is_checkpoint, found), key=step_of)


def last_checkpoint(folder: Path) -> Path:
    """Return the path of a run's final state, which need not exist."""
    return folder / (LAST_SHARDS if _is_checkpoint(folder / LAST_SHARDS) else LAST)


def shard_records(checkpoint: Path) -> list[Path]:
    """List the JSON file of each rank in order, or none unless all are there."""
    try:
        count = sum(path.suffix == ".json" for path in checkpoint.iterdir())
    except OSError:  # An old checkpoint may be removed at any time.
        return []
    records = [checkpoint / f"{rank}-of-{count}.json" for rank in range(count)]
    return records if all(path.exists() for path in records) else []


def _is_checkpoint(path: Path) -> bool:
    return path.suffix == ".pt" or (path.suffix == SHARDS and bool(shard_records(path)))


def newest_checkpoint_step(folder: Path) -> int:
    return max(map(step_of, saved_checkpoints(folder)), default=0)


def stored_parents(folder: Path, under: str = PARENTS) -> dict[str, Path]:
    """Map the name of each configuration from whose task this run's is built to the copy of its run."""
    return {path.parent.name: path.parent for path in sorted(folder.glob(f"{under}/*/{STATUS}"))}


def examples_file(split: str) -> str:
    """Name the file of a split's per-example outputs, within an evaluation's folder."""
    return f"examples/{split}.parquet"


def mistakes_file(split: str) -> str:
    """Name the file with the pictures or cells of a split's worst mistakes, within an evaluation's folder."""
    return f"mistakes/{split}.json"
