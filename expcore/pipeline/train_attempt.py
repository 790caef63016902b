"""train-wrapper trains one run in its attempt, or continues there, and hands the outputs to DVC."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

from expcore.dvc.internals import locked_output, read_lock
from expcore.errors import Stopped, UserError, listing
from expcore.launch.process import import_torch, thread_count, watch_dvc
from expcore.launch.torchrun import train_with_torchrun
from expcore.plan.attempts import Busy, PlannedRun, other_work
from expcore.plan.declaring import refuse_unplanned
from expcore.plan.health import before_training, require_own_command, require_workspace_whole
from expcore.plan.inputs import describe_changes, read_plan
from expcore.plan.project import Project
from expcore.plan.run_id import TRAIN, RunId
from expcore.runs.folder import record_failure
from expcore.runs.log import show_on_console
from expcore.runs.metadata import Provenance, RunStatus
from expcore.runs.stopping import TIME_LIMIT, Stopper, Watch
from expcore.util.executed import OUTDATED

log = logging.getLogger("expcore")


def train_run(run_id: RunId) -> None:
    with starting(run_id, watch_dvc()) as (run, stopper), holding_attempt(run, stopper):
        complete_attempt(run, stopper)
        deliver(run)


@contextmanager
def starting(run_id: RunId, watches: Sequence[Watch]) -> Iterator[tuple[PlannedRun, Stopper]]:
    """Catch the stop signals from here on, and check that the plan is that of today's inputs."""
    project = Project.here(run_id.variant)
    show_on_console(project.params.runtime.verbosity)
    require_own_command(project, TRAIN)
    with Stopper(project.params.runtime.time_limit, watches) as stopper:
        run = PlannedRun.of(run_id, project)
        run.inputs.require(read_plan(project.root, run_id.variant), "prepare-run")
        yield run, stopper


@contextmanager
def holding_attempt(run: PlannedRun, stopper: Stopper) -> Iterator[None]:
    """Lock the attempt. If another process is training it, wait for that one, and then use its work."""
    with ExitStack() as held:
        for tries in count(1):
            with suppress(Busy):
                held.enter_context(run.attempt.held(1))
                break
            if stopper.reason:
                raise Stopped(
                    f"Stopped by {stopper.reason} while waiting for the attempt {run.attempt.name}."
                )
            if tries == 2:
                log.info(
                    "Run %s: another process is training the attempt %s, so this one waits.",
                    run.id,
                    run.attempt.name,
                )
        if run.attempt.finished and run.attempt.is_recorded(run.project.root):
            run.attempt.discard()  # DVC has it and asks again, so this is `dvc repro -f`.
        yield


def complete_attempt(run: PlannedRun, stopper: Stopper) -> None:
    if run.attempt.has_work:
        restart = f"start again after `expcore clean {run.attempt.name}`"
        run.inputs.require_same_order(Provenance.read(run.attempt.folder), restart)
        _require_planned_files(run, run.attempt.step)
    if run.attempt.finished:
        log.info("Run %s: continuing from the finished attempt %s.", run.id, run.attempt.name)
    else:
        first_step = run.attempt.step
        try:
            _train(run, stopper)
        except Stopped:
            _require_planned_files(run, first_step)
            raise
        _require_planned_files(run, first_step)
    if stopper.reason not in (None, TIME_LIMIT):
        raise Stopped(f"Stopped by {stopper.reason} with run {run.id} trained and saved.")


def deliver(run: PlannedRun) -> None:
    md5, _ = locked_output(read_lock(run.project.root), run.id.stage_name(TRAIN))
    run.attempt.update(lock_at_delivery=md5)
    run.attempt.deliver(run.project.root / run.id.train_folder)


def _train(run: PlannedRun, stopper: Stopper) -> None:
    attempt = run.attempt
    require_workspace_whole(run.project)
    for problem in before_training(run.project):
        log.warning("%s", problem)
    if not attempt.has_work:
        _mention_other_work(run)
    attempt.begin(run.inputs.plan, run.id, thread_count(run.project.params), run.project.params.seeds)
    watch = run.watch
    stopper.add_watch(lambda: "a file outside the plan" if watch.unplanned() else None)
    try:
        if run.project.params.train.processes > 1:
            train_with_torchrun(run, stopper)
        else:
            obstacle = import_torch(attempt.record.threads, run.project.params.train)
            from expcore.launch.in_process import train_in_process

            train_in_process(run, stopper, obstacle)
    except BaseException as error:
        with suppress(UserError):
            if RunStatus.read(attempt.folder).status == "running":  # It failed before the run was open.
                record_failure(attempt.folder, error)
        raise


def _require_planned_files(run: PlannedRun, first_step: int) -> None:
    """Fail if training used a file whose edit would not retrain. The work is saved by now."""
    if files := run.watch.unplanned():
        problem = refuse_unplanned(run.inputs, files, f"Run {run.id}", evaluating=False)
        has_old_data = OUTDATED in files.values()
        if has_old_data and run.attempt.step > first_step:  # No run may continue from those steps.
            run.attempt.discard()
            raise UserError(problem)
        keep = " Then `expcore adopt` keeps the work so far, and `dvc repro` continues."
        error = UserError(problem + (keep if run.attempt.has_work and not has_old_data else ""))
        if not run.attempt.finished:
            record_failure(run.attempt.folder, error, run.attempt.step)
        raise error from None


def _mention_other_work(run: PlannedRun) -> None:
    others = other_work(run.inputs.plan, run.id)
    if unfinished := [each for each in others if not (each.finished or each.live)]:
        latest = unfinished[-1]
        changes = listing(describe_changes(latest.record.plan, run.inputs.plan)) or "nothing"
        log.warning(
            "Run %s starts from the beginning. The unfinished attempt %s reached step %d with other inputs "
            "(%s). To continue that one instead, stop this run and run `expcore adopt %s`.",
            *(run.id, latest.name, latest.step, changes, latest.name),
        )
