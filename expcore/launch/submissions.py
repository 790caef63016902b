"""Keeps what has been handed to a cluster in the shared state folder: the frozen code, logs and outcomes.

Both engines run a `Task` through `run_process`. docs/formats.md describes the records.
"""

import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from expcore.dvc.internals import main_root
from expcore.errors import EXIT_STOPPED, UserError
from expcore.executors import Dask, Slurm
from expcore.launch.freezing import freeze
from expcore.plan.attempts import Attempt, project_name
from expcore.plan.project import Project, state_folder
from expcore.plan.run_id import RunId
from expcore.util.atomic import keep_out_of_git, remove, writing
from expcore.util.locks import is_locked, try_lock
from expcore.util.processes import kill_trees
from expcore.util.records import Record, RecordFile, read_json, write_json
from expcore.util.secrets import redact

_LAST_LINES = 15


class Task(Record):
    """One run's job, as a cluster sees it."""

    run: str
    attempt: str
    """The attempt's name. It has the plan's fingerprint, so a task with that name does this run."""
    arguments: list[str]
    """What to give Python, in the frozen copy."""
    time_limit: float | None = None

    @property
    def run_id(self) -> RunId:
        return RunId.parse(self.run)

    @property
    def is_trial(self) -> bool:
        return Attempt(Path(self.attempt)).trial is not None


@dataclass(frozen=True)
class Request:
    """A task with what it needs from the cluster."""

    task: Task
    settings: Slurm | Dask
    nodes: int
    processes: int
    cpus: int
    gpus: int
    """The processes, CPUs and GPUs that its params call for on each node."""


class Outcome(Record):
    code: int
    reason: str = ""
    is_reported: bool = False


class SubmissionRecord(RecordFile):
    FILE = "submission.json"
    workspace: str
    code: str
    """The project's root in the frozen copy."""
    variables: dict[str, str]
    arrays: dict[str, list[Task]] = {}
    """The tasks under each job name, in the order of their indices. They are stored before they are sent."""
    is_slurm: bool


@dataclass(frozen=True)
class Submission:
    """The folder of the tasks that one command has sent."""

    folder: Path

    @staticmethod
    def new() -> "Submission":
        return Submission(submissions_folder() / uuid.uuid4().hex[:8])

    @property
    def record(self) -> SubmissionRecord:
        return SubmissionRecord.read(self.folder)

    def freeze(self, project: Project, *, is_slurm: bool) -> SubmissionRecord:
        code, variables = freeze(project, self.folder / "code")
        return SubmissionRecord(
            workspace=_workspace(),
            code=str(code),
            variables=variables,
            is_slurm=is_slurm,
        )

    def outcome(self, task: Task) -> Outcome | None:
        path = self._outcome_file(task)
        return Outcome.model_validate(read_json(path)) if path.exists() else None

    def set_outcome(self, task: Task, outcome: Outcome | None) -> None:
        if outcome:
            write_json(self._outcome_file(task), outcome.model_dump())
        else:
            self._outcome_file(task).unlink(missing_ok=True)

    def ended_attempts(self) -> set[str]:
        """Name the tasks that have an outcome, with one call to the file system."""
        return {path.stem for path in self.folder.glob("outcomes/*.json")}

    @contextmanager
    def used(self, user: str = "") -> Iterator[None]:
        """Keep the folder from being removed during the block."""
        lock = try_lock(self.folder / "users" / f"{user or uuid.uuid4().hex}.lock", -1)
        assert lock is not None
        try:
            yield
        finally:
            lock.release()

    def is_used(self, user: str = "*") -> bool:
        return any(
            is_locked(path.with_name(path.name.removesuffix(".lease")))
            for path in self.folder.glob(f"users/{user}.lock*")
        )

    def remove(self) -> None:
        with suppress(OSError):  # Another command may be removing it too.
            (self.folder / SubmissionRecord.FILE).unlink(missing_ok=True)
            remove(self.folder)

    def _outcome_file(self, task: Task) -> Path:
        return self.folder / "outcomes" / f"{task.attempt}.json"


def submissions_folder() -> Path:
    return state_folder() / "submissions"


def own_submissions() -> dict[Submission, SubmissionRecord]:
    """Read this project's submissions. Others may share the state folder."""
    found, workspace = {}, _workspace()
    for path in sorted(submissions_folder().glob(f"*/{SubmissionRecord.FILE}")):
        with suppress(UserError):  # It may be removed meanwhile.
            if (record := SubmissionRecord.read(path.parent)).workspace == workspace:
                found[Submission(path.parent)] = record
    return found


def _workspace() -> str:
    """Return the project's own folder, from there or from a copy of it."""
    return str(main_root(Path.cwd()).resolve() / project_name())


@contextmanager
def submitting() -> Iterator[None]:
    """Keep other commands from looking at the submissions, and from sending any, during the block."""
    keep_out_of_git(state_folder())
    with Submission(submissions_folder() / ".all").used("submitting"):
        for folder in submissions_folder().glob("[!.]*"):  # A kill may have left a copy that was never sent.
            if not ((folder / SubmissionRecord.FILE).exists() or Submission(folder).is_used()):
                Submission(folder).remove()
        yield


def run_process(
    task: Task,
    folder: str,
    environment: Mapping[str, str],
    log: IO[str] | None,
    seconds_to_save: Callable[[], float | None],
) -> Outcome:
    """Do a task in a fresh process.

    Once `seconds_to_save` gives a number, the process is told to stop. It is killed when that reaches 0.
    """
    command = [sys.executable, "-u", *task.arguments]
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
    with writing(Path(folder)):
        process = psutil.Popen(command, cwd=folder, env=environment, start_new_session=True, **options)
    was_told = False
    while process.poll() is None:
        if (seconds := seconds_to_save()) is not None:
            if not was_told:
                was_told = True
                print(
                    f"Asked to stop. Waiting until run {task.run} is saved.",
                    file=log or sys.stdout,
                    flush=True,
                )
                os.kill(process.pid, signal.SIGTERM)
            elif seconds <= 0:
                kill_trees(process)
        time.sleep(0.05)
    code = process.wait() or 0
    if code and (was_told or seconds_to_save() is not None):  # One with nothing to save dies of the signal.
        return Outcome(code=EXIT_STOPPED)
    return Outcome(code=1, reason=f"was killed by signal {-code}") if code < 0 else Outcome(code=code)


def describe_failure(task: Task, what: str, log: Path) -> str:
    """Say what has happened to a run, with the end of its log."""
    shown = "".join(f"\n[run {task.run}] {line}" for line in last_lines(log))
    return redact(f"Run {task.run} {what}. Its log is {log}{shown}")


def last_lines(log: Path) -> list[str]:
    with suppress(OSError):
        return log.read_text("utf-8", "replace").splitlines()[-_LAST_LINES:]
    return []
