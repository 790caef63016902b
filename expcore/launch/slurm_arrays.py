"""Sends tasks to SLURM through submitit, in as few arrays as their resources and their parents allow."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from expcore.errors import UserError
from expcore.executors import Slurm
from expcore.launch.slurm_job import run_in_job
from expcore.launch.submissions import Request, Submission, SubmissionRecord

_MOST_GROUPS = 32
_MOST_DEPENDENCIES = 100


# sbatch names a limit on queued jobs only in its message, mostly by a reason code. A test pins one.
_QUEUE_LIMIT = re.compile(r"MaxSubmit|GrpSubmit|temporarily unable")


class QueueFull(UserError):
    """The site's limit on queued jobs leaves no room for an array."""


def group(
    names: Sequence[str], every: Mapping[str, Request], needs: Mapping[str, Sequence[str]]
) -> list[list[str]]:
    """Sort attempts into arrays, with parents before their children.

    SLURM has one list of dependencies for a whole array, so runs share one only if they build on the same
    configurations. If that makes too many arrays, all runs of one depth share one.
    """
    depths: dict[str, int] = {}
    for name in needs:
        depths[name] = max((depths.get(parent, 0) + 1 for parent in needs[name]), default=0)

    def grouped(*, by_parents: bool) -> list[list[str]]:
        groups: dict[tuple[int, str], list[str]] = {}
        for name in names:
            parents = {every[parent].task.run_id.variant for parent in needs[name]}
            key = f"{sbatch_parameters(every[name])} {sorted(parents) if by_parents else ''}"
            groups.setdefault((depths[name], key), []).append(name)
        return [groups[key] for key in sorted(groups, key=lambda key: key[0])]

    return fine if len(fine := grouped(by_parents=True)) <= _MOST_GROUPS else grouped(by_parents=False)


def sbatch_parameters(request: Request) -> dict[str, Any]:
    """Turn a run's settings into submitit's."""
    settings = request.settings
    assert isinstance(settings, Slurm)
    cpus, options = (
        settings.cpus or request.cpus,
        {name.replace("_", "-"): value for name, value in settings.options.items()},
    )
    has_gpus = any(name.startswith(("gres", "gpus")) for name in options)
    gpus = request.gpus * (not has_gpus) if settings.gpus is None else settings.gpus
    requeue = {
        "no-requeue" if options.get("no-requeue") or options.get("requeue") is False else "requeue": True
    }
    return {
        "partition": settings.partition,
        "account": settings.account,
        "time": math.ceil(settings.time / 60),
        "signal_delay_s": int(min(settings.save_time, settings.time / 3)),
        "nodes": request.nodes,
        "ntasks_per_node": 1,
        "cpus_per_task": cpus,
        "gpus_per_node": gpus or None,
        "mem": settings.memory,
        "setup": list(settings.setup),
        "wckey": None,
        "stderr_to_stdout": True,
        "srun_args": [f"--cpus-per-task={cpus}", "--kill-on-bad-exit"],  # Since 22.05, srun inherits no CPUs.
        "additional_parameters": requeue
        | {name: value for name, value in options.items() if value is not False},
    }


def submit_array(
    submission: Submission,
    record: SubmissionRecord,
    name: str,
    requests: Sequence[Request],
    after: Sequence[str],
) -> list[str]:
    """Submit one array, which starts once the jobs `after` have ended. Return the id of each task."""
    import submitit

    parameters = sbatch_parameters(requests[0])
    if len(after) > _MOST_DEPENDENCIES:
        after = list(dict.fromkeys(job.partition("_")[0] for job in after))
    parameters["additional_parameters"]["chdir"] = record.code
    parameters["dependency"] = ":".join(["afterany", *after]) if after else None
    executor = submitit.SlurmExecutor(submission.folder / name)
    executor.update_parameters(job_name=name, array_parallelism=len(requests), **parameters)
    run = partial(
        run_in_job,
        str(submission.folder),
        record.code,
        record.variables,
        save_time=parameters["signal_delay_s"],
    )
    try:
        with _outside_any_job():
            jobs = executor.map_array(run, [request.task.model_dump_json() for request in requests])
    except submitit.core.utils.FailedJobError as error:
        script = next((submission.folder / name).glob(".submission_file_*"), submission.folder / name)
        said = " ".join(str(error).split())
        kind = QueueFull if _QUEUE_LIMIT.search(said) else UserError
        raise kind(f"SLURM refuses run {requests[0].task.run}: {said} The script is {script}") from None
    return [str(job.job_id) for job in jobs]


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hide the variables of a job from which this command runs, which the new jobs would inherit."""
    names = [name for name in os.environ if name.startswith(("SLURM_", "SLURMD_", "SRUN_"))]
    hidden = {
        name: os.environ.pop(name) for name in names if "SLURM_JOB_ID" in names and name != "SLURM_CONF"
    }
    try:
        yield
    finally:
        os.environ.update(hidden)
