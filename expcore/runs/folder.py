"""Creates, copies, replaces and locks a run's folder, and records how the run ended."""

import shutil
import traceback
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import BaseFileLock

from expcore.errors import ChildFailed, Stopped, UserError
from expcore.runs.metadata import RunStatus, Status
from expcore.util.atomic import PARTIAL, link_or_copy, remove, writing
from expcore.util.layout import EARLIER_BEST, LAST, LAST_SHARDS, LOCK, LOG, STATUS, WEIGHTS
from expcore.util.locks import try_lock
from expcore.util.secrets import redact, safe_traceback

LOCK_WAIT = 10  # A process that is stopping gets this many seconds to release its lock.

_LINKED = {WEIGHTS, LAST, LAST_SHARDS, EARLIER_BEST}
Files = dict[str, Path]
"""Maps each path within a run's folder to a file with its content."""


def is_run(folder: Path) -> bool:
    try:
        return bool(RunStatus.read(folder))
    except UserError:
        return False


def files_in(folder: Path) -> Files:
    """List the files under a folder."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def copy_files(files: Files, folder: Path) -> Path:
    """Copy files into `folder`, and return it. Weights are linked, since nothing writes them in place."""
    for name, content in files.items():
        with writing(path := folder / name):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            copy = link_or_copy if {path.name, path.parent.name} & _LINKED else shutil.copyfile
            copy(content.resolve(), path)
    return folder


def write_status(folder: Path, status: Status, step: int = 0, error: str | None = None) -> None:
    RunStatus(kind="expcore run", status=status, step=step, error=error).write(folder)


def status_after(error: BaseException | None) -> Status:
    if isinstance(error, Stopped | KeyboardInterrupt):
        return "stopped"
    return "finished" if error is None or (isinstance(error, SystemExit) and not error.code) else "failed"


def record_failure(folder: Path, error: BaseException, step: int = 0) -> None:
    """Write the error to the log and the status. A failed write is ignored: the disk may be the cause."""
    expected = isinstance(error, UserError | Stopped | ChildFailed)
    text = redact(str(error) if expected else "".join(traceback.format_exception_only(error))).strip()
    with suppress(OSError), (folder / LOG).open("a", encoding="utf-8", errors="backslashreplace") as log:
        log.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {status_after(error).upper()} ")
        log.write(f"{text}\n" if expected else safe_traceback(error))
    with suppress(UserError):
        write_status(folder, status_after(error), step, text.rpartition("\n")[2])


def claim(pattern: str, *, resume: bool, replace: bool) -> tuple[Path, BaseFileLock]:
    """Create the run's folder or reopen it, and lock it."""
    timed = "{time}" in pattern
    if timed and (resume or replace):
        raise UserError(f"{pattern} names a new folder each time. To resume or replace, give the run's own.")
    folder = _make_by_time(pattern) if timed else Path(pattern)
    if folder.exists() and not is_run(folder) and (not folder.is_dir() or _contents(folder)):
        raise UserError(f"{folder} exists and is not a run, so it is left as it is. Choose another folder.")
    if is_run(folder) and not (resume or replace):
        raise UserError(f"The run {folder} exists. Resume it, replace it, or choose another folder.")
    lock = try_lock(folder / LOCK, LOCK_WAIT if resume else 0)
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
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
    raise AssertionError("count() never ends")


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not path.name.startswith(LOCK) and path.suffix != PARTIAL]


def _empty(folder: Path) -> None:
    inner = [path.parent for path in folder.glob(f"*/**/{STATUS}") if is_run(path.parent)]
    if inner:
        raise UserError(f"Replacing {folder} would also remove the run {inner[0]}. Move that one first.")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise UserError(f"Replacing {folder} would empty the working directory. Choose another folder.")
    with writing(folder):
        # The status stays, so that a folder left half emptied is still a run and can be replaced again.
        for path in _contents(folder):
            if path.name != STATUS:
                remove(path)
