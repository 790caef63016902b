"""Keeps what has been handed to a cluster in the shared state folder: the frozen code, logs and outcomes.

Both engines run a `ClusterTask` through `run_process`. docs/formats.md describes the records.
"""

import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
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
from expcore.util.locks import holding, is_locked
from expcore.util.processes import kill_trees
from expcore.util.records import Record, RecordFile, read_json, write_json
from expcore.util.secrets import redact

_LAST_LINES = 15


class ClusterTask(Record):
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
    def own_attempt(self) -> Attempt:
        return Attempt(state_folder() / "attempts" / self.attempt)

    @property
    def is_trial(self) -> bool:
        return "@" in self.attempt


@dataclass(frozen=True)
class Request:
    """A task with what it needs from the cluster."""

    task: ClusterTask
    settings: Slurm | Dask
    nodes: int
    devices: int
    """The GPUs that it would use on each node, where there are any."""
    cpus: int
    gpus: int
    """The CPUs and GPUs that its params call for on each node."""


class TaskOutcome(Record):
    code: int
    reason: str = ""
    can_continue: bool = False
    """Whether it has only run out of time, and should be submitted again."""
    is_reported: bool = False


class SubmissionRecord(RecordFile):
    FILE = "submission.json"
    workspace: str
    code: str
    """The project's root in the frozen copy."""
    variables: dict[str, str]
    arrays: dict[str, list[ClusterTask]] = {}
    """The tasks under each job name, in the order of their indices. They are stored before they are sent."""
    cluster: str | None
    """The name of the SLURM cluster, or None under Dask."""


@dataclass(frozen=True)
class Submission:
    """The folder of the tasks that one command has sent."""

    folder: Path

    @staticmethod
    def new() -> "Submission":
        return Submission(submissions_folder() / uuid.uuid4().hex[:8])

    def freeze(self, project: Project, cluster: str | None) -> SubmissionRecord:
        code, variables = freeze(project, self.folder / "code")
        return SubmissionRecord(
            workspace=_workspace(),
            code=str(code),
            variables=variables,
            cluster=cluster,
        )

    def outcome(self, task: ClusterTask) -> TaskOutcome | None:
        path = self._outcome_file(task)
        return TaskOutcome.model_validate(read_json(path)) if path.exists() else None

    def set_outcome(self, task: ClusterTask, outcome: TaskOutcome | None) -> None:
        if outcome:
            write_json(self._outcome_file(task), outcome.model_dump())
        else:
            self._outcome_file(task).unlink(missing_ok=True)

    def ended_attempts(self) -> set[str]:
        """Name the tasks that have an outcome, with one call to the file system."""
        return {path.stem for path in self.folder.glob("outcomes/*.json")}

    def used(self, user: str = "") -> AbstractContextManager[None]:
        """Keep the folder from being removed during a block."""
        return holding(self.folder / "users" / f"{user or uuid.uuid4().hex}.lock")

    def is_used(self, user: str = "*") -> bool:
        return any(
            is_locked(path.with_name(path.name.removesuffix(".lease")))
            for path in self.folder.glob(f"users/{user}.lock*")
        )

    def remove(self) -> None:
        with suppress(OSError):  # Another command may be removing it too.
            (self.folder / SubmissionRecord.FILE).unlink(missing_ok=True)
            remove(self.folder)

    def _outcome_file(self, task: ClusterTask) -> Path:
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
    with holding(submissions_folder() / ".lock"):
        for folder in submissions_folder().glob("[!.]*"):  # A kill may have left a copy that was never sent.
            if not ((folder / SubmissionRecord.FILE).exists() or Submission(folder).is_used()):
                Submission(folder).remove()
        yield


def run_process(
    task: ClusterTask,
    folder: str,
    environment: Mapping[str, str],
    log: IO[str] | None,
    seconds_to_save: Callable[[], float | None],
) -> TaskOutcome:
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
        return TaskOutcome(code=EXIT_STOPPED)
    return TaskOutcome(code=1, reason=f"was killed by signal {-code}") if code < 0 else TaskOutcome(code=code)


def describe_failure(task: ClusterTask, what: str, log: Path) -> str:
    """Say what has happened to a run, with the end of its log."""
    shown = "".join(f"\n[run {task.run}] {line}" for line in last_lines(log))
    return redact(f"Run {task.run} {what}. Its log is {log}{shown}")


def last_lines(log: Path) -> list[str]:
    with suppress(OSError):
        return log.read_text("utf-8", "replace").splitlines()[-_LAST_LINES:]
    return []
