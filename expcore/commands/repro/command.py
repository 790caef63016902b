"""Reproduces the pipeline, with the stale runs side by side on an executor."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from expcore.commands.repro.executing import attempt_of, job_graph, open_executor, uses_slurm
from expcore.commands.repro.recording import record, record_unused, without_finished
from expcore.commands.repro.survey import Step, run_names, stages_before_runs, survey
from expcore.dvc.repair import repair_damage
from expcore.dvc.stages import EXIT_FAILED_STAGE, Stages, Status, open_stages
from expcore.errors import EXIT_STOPPED, Stopped, UserError, listing
from expcore.launch.cluster import ClusterExecutor
from expcore.launch.scheduler import SKIPPED, run_jobs
from expcore.launch.slurm import SlurmExecutor
from expcore.pipeline.job import Job
from expcore.plan.attempts import all_attempts
from expcore.plan.chain import require_prepared
from expcore.plan.declaring import declare_inputs
from expcore.plan.digests import digests
from expcore.plan.failures import note_failure, noting_failure
from expcore.plan.health import edits_hidden_from_dvc
from expcore.plan.inputs import Inputs, all_inputs, describe_changes, read_plan
from expcore.plan.parents import forget_outdated
from expcore.plan.project import Project
from expcore.plan.run_id import PLAN, PREPARE, RunId
from expcore.runs.stopping import Stopper

log = logging.getLogger("expcore")

_RECORD_SECONDS, _RECORD_SHARE = 30, 0.05
"""While jobs run, finished ones are recorded at most this often, and for at most this share of the time."""


def reproduce(jobs: int, *, detach: bool = False) -> int:
    """Tell DVC of each input, reproduce the pipeline, and return the exit code."""
    with noting_failure(PREPARE):
        project = Project.here()
    if detach and not uses_slurm(project):
        raise UserError("--detach leaves the runs to SLURM. Set runtime.executor to expcore.executors.Slurm.")
    _declare_inputs(project)
    while True:
        project, began = Project.here(), time.time()
        with suppress(UserError):  # DVC and the stages name what is wrong with dvc.yaml.
            _show_changes_to_dvc(project)
        code = run_pipeline(project, jobs, Stopper(), detach=detach)
        # A run finds out only as it goes that it reads another file.
        if code in (0, EXIT_STOPPED) or not _declare_inputs(project):
            return code
        if any(
            attempt.has_work and attempt.has_notes and attempt.updated > began for attempt in all_attempts()
        ):
            log.info("Run `expcore adopt` to keep the work so far, and then `expcore repro`.")
            return code


def run_pipeline(
    project: Project,
    jobs: int,
    stopper: Stopper,
    target: str | None = None,
    on_poll: Callable[[Sequence[int]], None] | None = None,
    *,
    detach: bool = False,
) -> int:
    """Bring the stage `target`, or the whole pipeline, up to date. Return the exit code.

    While jobs run, `on_poll` is called often, with the exit codes of those that have just ended. With
    `detach`, it returns once they are queued.
    """
    for repaired in repair_damage(project.root):
        log.warning("%s", repaired)
    work: list[Step] = []
    failed: dict[RunId, int] = {}
    while True:  # Another round is rare, as when a parent is trained again, to other weights.
        with open_stages(project.root) as stages:
            done = stages_before_runs(project, stages)
            if not stages.reproduce(done, lambda stage, why: note_failure(stage, None, why)):
                return EXIT_FAILED_STAGE
            steps = list(survey(project, stages))
            done |= _record_without_work(project, stages, steps, stopper)
        if forget_outdated(project):
            continue
        stale = [step for step in steps if step.status == Status.STALE]
        done |= _record_finished(project, stale, stopper)
        if not (work := _steps_for_jobs(project, [step for step in stale if step.name not in done])):
            if forget_outdated(project):
                continue
            break
        if detach:
            if (code := _submit(project, work, stopper)) is None:
                continue
            return code
        failed, recorded, has_attached = _run_and_record(project, work, jobs, stopper, on_poll)
        done |= recorded
        left = [step for step in work if step.name not in done and step.run not in failed]
        _require_same_plans(left)
        # An earlier command's job may have evaluated its run by earlier params.
        if failed or not (forget_outdated(project) or (has_attached and any(step.in_bulk for step in left))):
            break
    with open_stages(project.root) as stages:
        wanted = stages.upstream([target]) if target else set(stages)
        is_remote = bool(failed and project.params.runtime.executor)  # Then nothing is left to this machine.
        lost = stages.downstream(
            step.name
            for step in work
            if step.name not in done and (step.run in failed or (is_remote and step.in_bulk))
        )
        succeeded = stages.reproduce(wanted - done - lost)
    if unfinished := [run for run, code in failed.items() if code != SKIPPED]:
        names = run_names([step for step in work if step.run in unfinished])
        log.error("Not finished: run %s. The errors are above, and no other run's work is lost.", names)
    if skipped := [step for step in work if failed.get(step.run) == SKIPPED]:
        log.error("Skipped, since they need one of those: run %s.", run_names(skipped))
    return min(failed.values(), default=0 if succeeded else EXIT_FAILED_STAGE)


def _record_without_work(
    project: Project, stages: Stages, steps: Sequence[Step], stopper: Stopper
) -> set[str]:
    """Restore the cached steps, and fill the stages of unused seeds. Return all that need nothing more."""
    with stopper:  # A signal must not cut dvc.lock short.
        if cached := [step for step in steps if step.status == Status.CACHED]:
            log.info("Restoring run %s from DVC's cache.", run_names(cached))
            stages.restore([step.name for step in cached])
        unused = record_unused(project, stages)
        _raise_if_stopped(stopper)
    return unused | {
        step.name for step in steps if step.status != Status.STALE and stages.is_plain(step.name)
    }


def _record_finished(project: Project, stale: Sequence[Step], stopper: Stopper) -> set[str]:
    """Record the steps that an earlier command left finished in their attempts."""
    finished = {attempt.record.run for attempt in all_attempts() if attempt.finished} if stale else set()
    if not (unrecorded := [step for step in stale if step.in_bulk and step.run in finished]):
        return set()
    with stopper:
        recorded = record(project.root, unrecorded)
        _raise_if_stopped(stopper)
    return recorded


def _steps_for_jobs(project: Project, stale: Sequence[Step]) -> list[Step]:
    if left := [step for step in stale if not step.in_job]:
        stage = left[0].stage.name_for(left[0].run.variant)
        if project.params.runtime.executor:
            raise UserError(
                f"dvc.yaml gives {stage} a command or outputs of your own, and a cluster's job runs only the "
                "stage's script. Move what they add into that script, or set runtime.executor to null."
            )
        log.info(
            "dvc.yaml gives %s a command or outputs of your own, so DVC runs its runs one by one.", stage
        )
    return without_finished([step for step in stale if step.in_job])


def _run_and_record(
    project: Project,
    steps: Sequence[Step],
    workers: int,
    stopper: Stopper,
    on_poll: Callable[[Sequence[int]], None] | None,
) -> tuple[dict[RunId, int], set[str], bool]:
    """Return each failed run's exit code, the recorded stages, and whether any job was an earlier one."""
    by_run: dict[RunId, list[Step]] = {}
    for step in steps:
        by_run.setdefault(step.run, []).append(step)
    graph = job_graph(project, steps)
    at_a_time = "" if project.params.runtime.executor else f" ({min(workers, len(graph))} at a time)"
    log.info("Starting run %s%s.", run_names(steps), at_a_time)
    failed: dict[RunId, int] = {}
    recorded: set[str] = set()
    ended: list[Step] = []
    due = time.monotonic() + _RECORD_SECONDS
    with (
        stopper,
        open_executor(project, graph, workers) as executor,
        closing(
            run_jobs(executor, graph, stopper, _is_trained, _note_death, 0.01 if on_poll else 0.1)
        ) as polls,
    ):
        for codes in polls:
            if on_poll:
                on_poll(list(codes.values()))
            failed |= {job.run: code for job, code in codes.items() if code}
            ended += [step for job in codes for step in by_run[job.run] if step.in_bulk]
            if ended and (began := time.monotonic()) > due and not stopper.reason:
                with suppress(UserError):  # DVC may be busy, or params.yaml half edited.
                    recorded |= record(project.root, ended)
                    ended = []
                due = time.monotonic() + max(_RECORD_SECONDS, (time.monotonic() - began) / _RECORD_SHARE)
        if ended and not stopper.reason:
            recorded |= record(project.root, ended)
        _raise_if_stopped(stopper)
    return failed, recorded, isinstance(executor, ClusterExecutor) and executor.has_attached


def _submit(project: Project, steps: Sequence[Step], stopper: Stopper) -> int | None:
    """Queue the steps' runs under SLURM. Return an exit code, or None if all have ended well meanwhile."""
    # A signal must not come between sbatch and the files that its jobs need.
    with stopper, open_executor(project, job_graph(project, steps), 1) as executor:
        assert isinstance(executor, SlurmExecutor)
        if (code := executor.detach()) is None:
            return None
    log.info("Run `expcore repro` again to follow the jobs, and to record their work.")
    return code


def _is_trained(job: Job) -> bool:
    """Tell whether a job that failed has trained its run, and so failed only in the evaluation."""
    with suppress(UserError):
        return attempt_of(job).finished
    return False


def _note_death(job: Job, reason: str) -> None:
    note_failure(job.stages[-1 if _is_trained(job) else 0].name, job.run, reason)


def _raise_if_stopped(stopper: Stopper) -> None:
    if stopper.reason:
        raise Stopped(f"Stopped by {stopper.reason}, with each run's work saved.")


def _require_same_plans(unrecorded: Sequence[Step]) -> None:
    """Fail if an edit has outdated runs that have finished, since DVC would run them again one by one."""
    for variant in dict.fromkeys(step.run.variant for step in unrecorded):
        inputs = Inputs(Project.here(variant))
        if not inputs.is_prepared():
            plan = read_plan(inputs.project.root, variant)
            changes = listing(describe_changes(plan, inputs.plan)) if plan else ""
            raise UserError(
                f"The inputs changed while the runs trained{f' ({changes})' if changes else ''}, so they are "
                "not recorded. Their work is kept. Undo the edit, or keep it with `expcore adopt`, and run "
                "`expcore repro` again."
            )
        require_prepared(inputs)


def _declare_inputs(project: Project) -> bool:
    """Add the lines that dvc.yaml lacks, and return whether there were any."""
    with suppress(UserError):  # prepare-run reports it.
        if added := declare_inputs(project)[1]:
            log.info("%s", "\n".join(added))
            return True
    return False


def _show_changes_to_dvc(project: Project) -> None:
    """Make DVC see an edit that kept a file's size and time, and any other change that outdates a plan."""
    digests(project.root, edits_hidden_from_dvc(project))  # This touches them.
    if (project.root / PLAN).exists() and not all(own.is_prepared() for own in all_inputs(project).values()):
        (project.root / PLAN).unlink(missing_ok=True)
