"""Notes why a stage failed, where the live page finds it after DVC has deleted the experiment's copy.

Each experiment, and the workspace, has at most one note for each run, one for prepare-run and one for
summarize. A note stays until its stage starts again. No stage acts on one.
"""

import hashlib
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from expcore.config.yaml12 import read_yaml
from expcore.dvc.internals import EXPERIMENT, dvc_root, main_root
from expcore.errors import EXIT_STOPPED, ChildFailed, UserError
from expcore.plan.project import state_folder
from expcore.plan.run_id import RunId
from expcore.util.atomic import keep_out_of_git, remove
from expcore.util.processes import Reported
from expcore.util.records import RecordFile, plain
from expcore.util.secrets import redact, redact_settings, safe_traceback


class Failure(RecordFile):
    FILE = "failure.json"
    stage: str | None
    """The stage's name without its run, or None if that is unknown."""
    message: str
    text: str = ""
    """The traceback, or the end of the output."""
    seed: int | None = None
    variant: str | None = None
    experiment: str | None = None
    time: float = 0.0
    params: dict[str, Any] = {}
    """The content of params.yaml, which may be invalid."""


@contextmanager
def noting_failure(stage: str, run: RunId | None = None) -> Iterator[None]:
    """Note an error that ends the block. Blocks may be nested, also across processes: the innermost counts.

    Its start outdates the run's note, or with no run all of the experiment's. An experiment that runs in the
    workspace outdates the workspace's too.
    """
    is_in_workspace = main_root(Path.cwd()).resolve() == dvc_root(Path.cwd()).resolve()
    for notes in (_notes(), *[_notes("")] * is_in_workspace):
        with suppress(OSError):
            remove(notes / str(run) if run else notes)
    try:
        yield
    except (Reported, SystemExit) as end:
        if end.code not in (None, 0, EXIT_STOPPED):
            note_failure(stage, run, f"Its process exited with {end.code}.")
        raise
    except (UserError, ChildFailed) as error:
        whole = str(error).strip()
        message = whole if isinstance(error, UserError) else whole.rpartition("\n")[2]
        note_failure(stage, run, message, "" if message == whole else whole)
        raise
    except Exception as error:
        note_failure(stage, run, traceback.format_exception_only(error)[0].strip(), safe_traceback(error))
        raise


def note_failure(stage: str, run: RunId | None, message: str, text: str = "") -> None:
    """Write a note, unless there is one. A failed write is ignored: the disk may be the cause."""
    with suppress(OSError, UserError):
        if not (folder := _notes() / str(run or stage)).exists():
            keep_out_of_git(state_folder())
            Failure(
                stage=stage,
                message=redact(message),
                text=redact(text),
                seed=run.seed if run else None,
                variant=run.recorded_variant if run else None,
                experiment=os.environ.get(EXPERIMENT),
                time=time.time(),
                params=noted_params(Path.cwd()),
            ).write(folder)


def noted_params(root: Path) -> dict[str, Any]:
    """Return params.yaml as a note has it: with secrets hidden, or empty if it cannot be read."""
    with suppress(UserError, OSError):
        if isinstance(params := plain(redact_settings(read_yaml(root / "params.yaml"))), dict):
            return {str(key): value for key, value in params.items()}
    return {}


def all_failures() -> list[Failure]:
    """List this project's notes, from the oldest to the newest."""
    found = []
    for path in _project_notes().glob(f"*/*/{Failure.FILE}"):
        with suppress(UserError):  # Its stage may have started again since it was listed.
            found.append(Failure.read(path.parent))
    return sorted(found, key=lambda failure: failure.time)


def forget_failures() -> None:
    with suppress(OSError):
        remove(_project_notes())


def _project_notes() -> Path:
    """Return this project's folder of notes. Several projects and repositories can share a state folder."""
    here = Path.cwd()
    return state_folder() / "failures" / _short(main_root(here).resolve() / here.relative_to(dvc_root(here)))


def _notes(experiment: str | None = None) -> Path:
    """Return the folder of an experiment's notes, by default this process's. The workspace is named ""."""
    return _project_notes() / _short(os.environ.get(EXPERIMENT, "") if experiment is None else experiment)


def _short(name: str | Path) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:12]
