"""Reads the files in which DVC's queue follows the experiments that it has started."""

import json
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from expcore.dvc.internals import dvc_root, is_dvc

_FAILED = 4  # DVC's statuses below this are those of work in progress.
_BETWEEN_PROCESSES = 120
"""The seconds that a worker may take to set an experiment up, or to collect it, with no process to show."""


class StartedTask(NamedTuple):
    name: str
    commit: str
    is_alive: bool


def output_file(root: Path, commit: str) -> Path:
    """Return the file that `dvc queue logs` prints."""
    return dvc_root(root) / ".dvc/tmp/exps/run" / commit / f"{commit}.out"


def started_tasks(root: Path) -> list[StartedTask]:
    """List the experiments that have left the queue, and have not succeeded or been cancelled."""
    tasks = []
    for path in (dvc_root(root) / ".dvc/tmp/exps/run").glob("*/*.run"):
        with suppress(OSError, ValueError, KeyError):  # DVC rewrites it in place.
            info = json.loads(path.read_bytes())
            if info["location"] == "dvc-task" and info["status"] <= _FAILED:
                is_alive = info["status"] < _FAILED and _is_alive(path)
                tasks.append(StartedTask(info["name"] or path.stem[:7], path.stem, is_alive))
    return tasks


def last_words(output: Path, text: str) -> tuple[str | None, str]:
    """Return the stage that the last line of a failed experiment's output names, if any, and that line."""
    if not text.strip():
        return None, "DVC could not start it. Its reason is in .dvc/tmp/exps/celery/*.out."
    # A path into the experiment's copy leads nowhere by now.
    line = re.sub(rf"{re.escape(str(output.parents[2]))}/tmp\w+/", "", text.strip().splitlines()[-1])
    named = re.fullmatch(r"ERROR: failed to reproduce '(.+?)': (.+)", line)
    return (named[1], named[2]) if named else (None, line)


def _is_alive(info: Path) -> bool:
    changed = info.stat().st_mtime
    with suppress(FileNotFoundError):
        process = json.loads(info.with_suffix(".json").read_bytes())
        if process["returncode"] is None and is_dvc(process["pid"]):
            return True
        changed = max(changed, info.with_suffix(".out").stat().st_mtime)
    return time.time() - changed < _BETWEEN_PROCESSES
