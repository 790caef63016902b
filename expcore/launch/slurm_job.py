"""Runs inside a SLURM job: does one task, and requeues the job when it has had to stop for the time limit."""

import math
import os
import signal
import time
from pathlib import Path

from expcore.errors import EXIT_STOPPED, UserError
from expcore.launch import torchrun
from expcore.launch.slurm_commands import slurm
from expcore.launch.submissions import ClusterTask, Submission, TaskOutcome, run_process
from expcore.plan.attempts import Attempt
from expcore.util.atomic import write_text

MOST_IDLE_STARTS = 3
"""A run is not requeued once so many of its jobs in a row have reached the time limit with no progress."""
_REQUEUE_SECONDS = 10
_TIME_LIMIT = signal.SIGUSR2


def run_in_job(submission: str, code: str, variables: dict[str, str], content: str, save_time: float) -> None:
    """Do a task on the job's first node, and lend each other node to it. submitit calls this on each."""
    task, sent = ClusterTask.model_validate_json(content), Submission(Path(submission))
    os.chdir(code)
    os.environ.update(variables)
    ended = sent.folder / "ended" / f"{task.attempt}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    if int(os.environ.get("SLURM_PROCID", 0)):
        signal.signal(_TIME_LIMIT, signal.SIG_IGN)
        torchrun.join(math.inf, until=ended.exists)
        return
    try:
        sent.set_outcome(task, None)
        if outcome := _run_and_requeue(sent, task, save_time):
            # On a node that SLURM has given up, a job may save after a command has reported its end.
            if outcome.code == 0 or sent.outcome(task) is None:
                sent.set_outcome(task, outcome)
            if outcome.code:
                raise SystemExit(outcome.code)
    finally:
        if int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) > 1:
            write_text(ended, "")


def _run_and_requeue(sent: Submission, task: ClusterTask, save_time: float) -> TaskOutcome | None:
    """Return how the task has ended, or None if the job is requeued."""
    attempt, began = task.own_attempt, time.monotonic()
    before, signals = _progress(attempt), dict[int, float]()

    def seconds_to_save() -> float | None:
        if _TIME_LIMIT in signals:
            return signals[_TIME_LIMIT] + save_time - _REQUEUE_SECONDS - time.monotonic()
        return math.inf if signals else None

    for number in (_TIME_LIMIT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.setdefault(number, time.monotonic()))
    outcome = run_process(task, ".", os.environ, None, seconds_to_save)
    is_out_of_time = _TIME_LIMIT in signals or time.monotonic() - began >= (task.time_limit or math.inf)
    if outcome.code != EXIT_STOPPED or not (signals or is_out_of_time):
        return outcome
    if is_out_of_time and _idle_starts(sent, task, before == _progress(attempt)) >= MOST_IDLE_STARTS:
        return TaskOutcome(
            code=1,
            reason=f"got no further in {MOST_IDLE_STARTS} jobs in a row. Its start, a step with its "
            "checkpoint, and each part of its evaluation that saves nothing must fit into the time limit",
        )
    job = os.environ["SLURM_JOB_ID"]
    if index := os.environ.get("SLURM_ARRAY_TASK_ID"):  # One task has the id of its whole array.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}"
    try:
        # After scancel the job must stay ended, and one that SLURM is requeueing needs no help.
        if slurm("squeue", "--noheader", f"--jobs={job}", "--format=%T").strip() != "RUNNING":
            return outcome
        print(f"Run {task.run} is saved at step {attempt.step}. Requeueing.", flush=True)
        slurm("scontrol", "requeue", job)
    except UserError as error:
        reason = f"is saved, but could not be requeued: {error}".rstrip(".")
        return TaskOutcome(code=EXIT_STOPPED, reason=reason, can_continue=is_out_of_time)
    return None


def _progress(attempt: Attempt) -> tuple[int, bool, int]:
    return attempt.step, attempt.finished, attempt.evaluation_saves


def _idle_starts(sent: Submission, task: ClusterTask, is_idle: bool) -> int:
    """Count the latest jobs of a task that have made no progress, this one included."""
    path = sent.folder / "idle" / task.attempt
    count = (int(path.read_text()) if path.exists() else 0) + 1 if is_idle else 0
    write_text(path, str(count))
    return count
