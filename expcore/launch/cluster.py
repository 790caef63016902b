"""Defines what the executors for SLURM and Dask share."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Generic, Self, TypeVar

from expcore.errors import EXIT_STOPPED, UserError
from expcore.launch.submissions import Request, Submission, SubmissionRecord, TaskOutcome, describe_failure
from expcore.plan.failures import note_failure
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, TRAIN

J = TypeVar("J")

log = logging.getLogger("expcore")

_PROGRESS_SECONDS = 10


class ClusterExecutor(Generic[J]):
    """Runs jobs in a frozen copy of the project, on machines that share its file system.

    It is given all jobs at the start, since a cluster may queue a child before its parent has ended. `submit`
    then asks for a job's future, and `poll` brings the futures up to date.
    """

    def __init__(
        self, project: Project, requests: Mapping[J, Request], needs: Mapping[J, Sequence[J]]
    ) -> None:
        self._project, self._names = project, {job: request.task.attempt for job, request in requests.items()}
        self._requests = {request.task.attempt: request for request in requests.values()}
        self._needs = {self._names[job]: [self._names[parent] for parent in needs[job]] for job in requests}
        self._futures: dict[str, Future[int]] = {}
        self._codes: dict[str, int] = {}
        self._is_stopping = False
        self._resources = ExitStack()
        self._own: tuple[Submission, SubmissionRecord] | None = None
        self._shown: tuple[str, float] = "", 0.0
        self.has_attached = False
        """Whether it follows a job of an earlier command, which may have had another evaluation."""

    def __enter__(self) -> Self:
        try:
            self._open()
        except BaseException:
            self._resources.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def submit(self, job: J, /) -> Future[int]:
        future = self._futures[self._names[job]] = Future()
        future.set_running_or_notify_cancel()
        return future

    def poll(self) -> None:
        """End the futures of the jobs that have ended. Call this often."""
        self._update()
        for name in self._futures.keys() & self._codes.keys():
            self._futures.pop(name).set_result(self._codes[name])

    def terminate_workers(self) -> None:
        self._is_stopping = True  # Another thread may call this, so `poll` acts on it.

    def kill_workers(self) -> None:
        self._is_stopping = True
        self._codes = dict.fromkeys(self._futures, EXIT_STOPPED) | self._codes
        self.poll()

    def _open(self) -> None:
        raise NotImplementedError

    def _update(self) -> None:
        raise NotImplementedError

    def _submission(self, cluster: str | None) -> tuple[Submission, SubmissionRecord]:
        """Return this command's own submission. The first call freezes the code."""
        if self._own is None:
            submission = Submission.new()
            self._resources.enter_context(submission.used())
            self._own = submission, submission.freeze(self._project, cluster)
        return self._own

    def _end(self, name: str, outcome: TaskOutcome, log_file: Path) -> None:
        self._codes[name] = outcome.code
        if outcome.code and not self._is_stopping:
            what = outcome.reason or ("was stopped" if outcome.code == EXIT_STOPPED else "failed")
            task = self._requests[name].task
            log.error("%s", text := describe_failure(task, what, log_file))
            if outcome.code != EXIT_STOPPED:  # A job that was killed has left no note of its own.
                stage = EVALUATE if task.own_attempt.finished else TRAIN
                note_failure(stage.name, task.run_id, f"Run {task.run} {what}.", text)

    def _show_progress(self, states: Iterable[str]) -> None:
        """Log how many runs are in each state, if that has changed."""
        ended = ["failed" if code else "finished" for code in self._codes.values()]
        text = ", ".join(f"{count} {state}" for state, count in Counter([*ended, *states]).items())
        if text != self._shown[0] and time.monotonic() >= self._shown[1]:
            self._shown = text, time.monotonic() + _PROGRESS_SECONDS
            log.info("Runs: %s.", text)


def require_package(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise UserError(
            f"This executor needs {module}. Run `pip install {module}`, or install the extra `{extra}`."
        )
