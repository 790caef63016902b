"""A run's folder: its layout, its status, and making or replacing it safely."""

import re
import shutil
import traceback
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Literal

from filelock import BaseFileLock

from expcore.errors import ChildFailed, Stopped, UserError
from expcore.files.atomic import PARTIAL, writing
from expcore.files.locks import try_lock
from expcore.files.records import read_record, write_json
from expcore.files.secrets import redact, safe_traceback

FORMAT = 1
STATUS = "run.json"
CONFIG = "config.yaml"
LOG = "train.log"
HISTORY = "history.csv"
PROVENANCE = "provenance.json"
PROVENANCE_FORMAT = 1
CHECKPOINTS = "checkpoints"
SNAPSHOTS = "snapshots"
LAST = "last.pt"
WEIGHTS = "model.safetensors"
TASK = "task.json"
TASK_FORMAT = 1
LOCK = ".lock"

Status = Literal["running", "stopped", "failed", "finished"]

_PATIENCE = 10  # seconds for a process that is stopping to let go


def step_name(step: int, suffix: str = "") -> str:
    return f"step-{step:09d}{suffix}"


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def saved_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (folder / CHECKPOINTS).glob("step-*.pt")
    return sorted((path for path in found if re.fullmatch(r"step-\d+", path.stem)), key=step_of)


def is_run(folder: Path) -> bool:
    try:
        return read_record(folder / STATUS, FORMAT).get("kind") == "expcore run"
    except UserError:
        return False


def read_status(folder: Path) -> dict[str, Any]:
    if not (folder / STATUS).exists():
        raise UserError(f"{folder} is not a run: it has no {STATUS}. Give a folder such as runs/train/0.")
    return read_record(folder / STATUS, FORMAT)


def read_provenance(folder: Path) -> dict[str, Any]:
    return read_record(folder / PROVENANCE, PROVENANCE_FORMAT)


def read_task(folder: Path) -> dict[str, Any]:
    return read_record(folder / TASK, TASK_FORMAT)


def write_status(folder: Path, status: Status, step: int = 0, error: str | None = None) -> None:
    record = {"format": FORMAT, "kind": "expcore run", "status": status, "step": step, "error": error}
    write_json(folder / STATUS, record)


def outcome(error: BaseException | None) -> Status:
    if isinstance(error, Stopped | KeyboardInterrupt):
        return "stopped"
    return "finished" if error is None or (isinstance(error, SystemExit) and not error.code) else "failed"


def record_failure(folder: Path, error: BaseException, step: int = 0) -> None:
    """Note in the log and the status what ended a run early, if the disk allows: it may be the cause."""
    expected = isinstance(error, UserError | Stopped | ChildFailed)
    text = redact(str(error) if expected else "".join(traceback.format_exception_only(error))).strip()
    with suppress(OSError), (folder / LOG).open("a", encoding="utf-8", errors="backslashreplace") as log:
        log.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {outcome(error).upper()} ")
        log.write(f"{text}\n" if expected else safe_traceback(error))
    with suppress(UserError):
        write_status(folder, outcome(error), step, text.rpartition("\n")[2])


def claim(pattern: str, *, resume: bool, replace: bool) -> tuple[Path, BaseFileLock]:
    """Make the folder or take it over, and lock it."""
    if "{time}" in pattern:
        if resume or replace:
            raise UserError(
                f"{pattern} names a new folder each time. To resume or replace, give the run's own."
            )
        folder = _make_by_time(pattern)
    else:
        folder = Path(pattern)
    if folder.exists() and not is_run(folder) and (not folder.is_dir() or _contents(folder)):
        raise UserError(f"{folder} exists and is not a run, so it is left as it is. Choose another folder.")
    if is_run(folder) and not (resume or replace):
        raise UserError(f"The run {folder} exists. Resume it, replace it, or choose another folder.")
    lock = try_lock(folder / LOCK, _PATIENCE if resume else 0)
    if lock is None:
        raise UserError(
            f"The run {folder} is open elsewhere. Close it there, or open it with read_only=True."
        )
    try:
        if replace:
            _empty(folder)
        with writing(folder):
            for leftover in folder.rglob(f".*{PARTIAL}"):
                leftover.unlink()
    except BaseException:
        lock.release()
        raise
    return folder, lock


def _make_by_time(pattern: str) -> Path:
    now = datetime.now().strftime("%Y%m%d-%H%M%S")
    for number in count(1):
        folder = Path(pattern.replace("{time}", now if number == 1 else f"{now}-{number}"))
        with writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            try:
                folder.mkdir()
            except FileExistsError:
                continue
        return folder
    raise AssertionError("count() never ends")


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name != LOCK and path.suffix != PARTIAL]


def _empty(folder: Path) -> None:
    inner = [path.parent for path in folder.glob(f"*/**/{STATUS}") if is_run(path.parent)]
    if inner:
        raise UserError(f"Replacing {folder} would also remove the run {inner[0]}. Move that one first.")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise UserError(f"Replacing {folder} would empty the working directory. Choose another folder.")
    with writing(folder):
        # The status stays, so that a folder left half emptied is still a run and can be replaced again.
        for path in _contents(folder):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != STATUS:
                path.unlink()
