"""Tells what has become of the tasks that were sent to SLURM. It needs only squeue, and no accounting."""

import getpass
import re
import time
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from expcore.dvc.internals import EXPERIMENT
from expcore.errors import EXIT_STOPPED, UserError
from expcore.launch.slurm_commands import site, slurm
from expcore.launch.submissions import (
    ClusterTask,
    Submission,
    SubmissionRecord,
    TaskOutcome,
    last_lines,
    own_submissions,
    submissions_folder,
    submitting,
)

_SAVE_SECONDS = 120
_FAILURES = {
    "OUT_OF_MEMORY": "ran out of memory. Raise runtime.executor.params.memory",
    "NODE_FAIL": "lost its node",
    "BOOT_FAIL": "lost its node",
    "FAILED": "failed",
}
_STOPS = {
    "CANCELLED": "was cancelled",
    "TIMEOUT": "reached its time limit before it was requeued. Raise runtime.executor.params.save_time",
    "DEADLINE": "missed its deadline",
    "PREEMPTED": "was preempted, and not requeued",
}
_ENDED = {*_FAILURES, *_STOPS, "COMPLETED"}
# Without cgroups, or once squeue has forgotten a job, only SLURM's line in the log tells this.
_KILLED_FOR_MEMORY = re.compile(r"error: .*(exceeded memory limit|oom[-_]kill)")


class Listed(NamedTuple):
    """A line of squeue."""

    id: str
    state: str
    reason: str

    @property
    def is_active(self) -> bool:
        return self.state not in _ENDED


Queue = Mapping[tuple[str, int], Listed]
"""The user's jobs, by their names and their indices in an array."""


@dataclass(frozen=True, eq=False)
class Sent:
    """A task's place in a submission."""

    submission: Submission
    name: str
    index: int
    task: ClusterTask
    is_alone: bool
    """Whether it is the only task under its name, and so a plain job."""

    @property
    def log(self) -> Path:
        """Return the job's log, or the folder of its array if it has none."""
        folder = self.submission.folder / self.name
        return next(folder.glob("*_log.out" if self.is_alone else f"*_{self.index}_0_log.out"), folder)

    def listed(self, queue: Queue) -> Listed | None:
        return queue.get((self.name, self.index))

    def is_active(self, queue: Queue) -> bool:
        listed = self.listed(queue)
        return listed is not None and listed.is_active

    def is_whole(self, queue: Queue) -> bool:
        """Tell whether submitit has stored the job's work, which a kill just after sbatch can prevent."""
        listed = self.listed(queue)
        return (
            listed is not None
            and (self.submission.folder / self.name / f"{listed.id}_submitted.pkl").exists()
        )

    def report(self, outcome: TaskOutcome) -> None:
        """Store the outcome as one that a command has acted on."""
        self.submission.set_outcome(self.task, outcome.model_copy(update={"is_reported": True}))

    def outcome(self, queue: Queue) -> TaskOutcome:
        """Explain how a task that is no longer active has ended."""
        own, listed = self.submission.outcome(self.task), self.listed(queue)
        if own and (own.code == 0 or own.is_reported):
            return own
        state = listed.state if listed else self._accounted_state()
        if state in ("FAILED", "CANCELLED", "") and any(map(_KILLED_FOR_MEMORY.search, last_lines(self.log))):
            state = "OUT_OF_MEMORY"
        if own and state != "OUT_OF_MEMORY" and (own.reason or own.code != EXIT_STOPPED):
            return own.model_copy(update={"reason": own.reason or "failed"})
        if state == "COMPLETED" and own is None:  # A network file system may show its outcome late.
            return TaskOutcome(code=0)
        if state in _FAILURES and (own is None or state != "FAILED"):
            return TaskOutcome(code=1, reason=_FAILURES[state])
        unknown = "was stopped" if own else "has left SLURM's queue without a result"
        return TaskOutcome(code=EXIT_STOPPED, reason=_STOPS.get(state, unknown))

    def _accounted_state(self) -> str:
        """Ask sacct, since squeue forgets a job some minutes after its end."""
        if (log := self.log).is_file():
            with suppress(UserError, IndexError):
                job = log.name.removesuffix("_0_log.out")
                return slurm(
                    "sacct", "--noheader", "--allocations", f"--jobs={job}", "--format=State%30"
                ).split()[0]
        return ""


def sent_tasks(submissions: Mapping[Submission, SubmissionRecord]) -> list[Sent]:
    """List the tasks that went to SLURM. Of one that a command has sent twice, the later counts."""
    tasks = {
        (submission, task.attempt): Sent(submission, name, index, task, len(array) == 1)
        for submission, record in submissions.items()
        if record.cluster
        for name, array in record.arrays.items()
        for index, task in enumerate(array)
    }
    return list(tasks.values())


def read_queue() -> Queue:
    """List the user's jobs with one call of squeue."""
    for submission, record in own_submissions().items():
        if record.cluster not in (None, site().name):
            raise UserError(
                f"This project has jobs on the cluster {record.cluster}, which this one cannot see. Use its "
                f"login node, or remove {submission.folder} if they have ended."
            )
    options = ["--noheader", "--array", "--all", "--states=all", f"--user={getpass.getuser()}"]
    rows = (line.split("|", 4) for line in slurm("squeue", *options, "--format=%i|%K|%T|%r|%j").splitlines())
    return {
        (name, int(index) if index.isdecimal() else 0): Listed(job, state, reason)
        for job, index, state, reason, name in (row for row in rows if len(row) == 5)
    }


def remove_ended(queue: Queue, *, failures_too: bool = False) -> None:
    """Remove the submissions that no job or command uses any more. Call this while `submitting`."""

    def is_needed(sent: Sent) -> bool:
        if sent.is_active(queue):
            return True
        outcome = None if failures_too else sent.submission.outcome(sent.task)
        return outcome is not None and outcome.code not in (0, EXIT_STOPPED) and not outcome.is_reported

    submissions = own_submissions()
    active = {sent.submission for sent in sent_tasks(submissions) if is_needed(sent)}
    for submission in submissions.keys() - active:
        if not submission.is_used():
            submission.remove()


def tidy(*, failures_too: bool = False) -> None:
    """Remove the frozen code and the logs of the jobs that have ended, unless SLURM cannot say which have."""
    if submissions_folder().exists():
        with submitting(), suppress(UserError):
            remove_ended(read_queue() if sent_tasks(own_submissions()) else {}, failures_too=failures_too)


def cancel(tasks: Iterable[Sent], queue: Queue) -> list[Sent]:
    """Cancel those of the tasks that are active, and return them. A running one saves first."""
    active = {listed.id: sent for sent in tasks if (listed := sent.listed(queue)) and listed.is_active}
    if active:
        slurm("scancel", "--quiet", *active)
    return list(active.values())


def end_trials(names: Container[str]) -> None:
    """Cancel the jobs of these trials, and wait while they save. They read the data of their sweep's copy."""
    submissions = own_submissions().items()
    tasks = sent_tasks(
        {own: record for own, record in submissions if record.variables.get(EXPERIMENT, "") in names}
    )
    ending, deadline = cancel(tasks, read_queue()) if tasks else [], time.monotonic() + _SAVE_SECONDS
    while ending and time.monotonic() < deadline:
        time.sleep(2)
        queue = read_queue()
        ending = [sent for sent in ending if sent.is_active(queue)]
