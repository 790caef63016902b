"""Trains and evaluates one run into its attempt.

The stages, the executor's jobs, `expcore check` and a quick verify all call `execute_run`.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from expcore.dvc.internals import read_lock
from expcore.errors import Stopped, UserError, listing
from expcore.launch.process import import_torch, thread_count
from expcore.launch.torchrun import train_with_torchrun
from expcore.pipeline import rank
from expcore.pipeline.evaluation import evaluate_attempt
from expcore.pipeline.sharing import take_equal_run
from expcore.plan.attempts import AttemptRecord, Busy, PlannedRun, other_work
from expcore.plan.declaring import refuse_unplanned
from expcore.plan.failures import noting_failure
from expcore.plan.health import before_training, require_own_command, require_workspace_whole
from expcore.plan.inputs import describe_changes
from expcore.plan.parents import changed_parent, link_parents
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, TRAIN, RunId, Stage
from expcore.runs.folder import record_failure
from expcore.runs.log import show_on_console
from expcore.runs.metadata import Provenance, RunStatus
from expcore.runs.stopping import TIME_LIMIT, StepLimit, Stopper
from expcore.util.executed import OUTDATED
from expcore.util.processes import require_success

if TYPE_CHECKING:
    from expcore.training.trainer import Trainer

log = logging.getLogger("expcore")


@dataclass(frozen=True)
class RunOptions:
    stages: tuple[Stage, ...] = (TRAIN, EVALUATE)
    deliver: bool = False
    """Whether to link each stage's result into runs/, as a stage of DVC must."""
    evaluate_ahead: bool = False
    """Whether this process is to evaluate the run, in place of the evaluate stage's script.

    Training then runs in a fork, so that the evaluation inherits none of its state.
    """
    limit: StepLimit | None = None
    eval_batches: int | None = None
    """The most batches to score of each split."""
    on_built: Callable[["Trainer"], None] | None = None
    """A function to call with the trainer before its first step."""


def planned_run(run_id: RunId, stage: Stage) -> PlannedRun:
    """Read a run's params and files, and for training check that prepare-run planned it from those."""
    project = Project.here(run_id.variant)
    show_on_console(project.params.runtime.verbosity)
    require_own_command(project, stage)
    run = PlannedRun.of(run_id, project)
    if stage == EVALUATE:
        return run
    run.inputs.require_prepared()
    if not run.attempt.finished:
        require_workspace_whole(project)
        for problem in before_training(project):
            log.warning("%s", problem)
        if not run.attempt.has_work:
            _mention_other_work(run)
    return run


def run_threads(run: PlannedRun) -> int:
    """Return the run's thread count. An attempt keeps the one that it began with."""
    record = AttemptRecord.find(run.attempt.folder)
    return record.threads if record else thread_count(run.project.params)


def execute_run(run: PlannedRun, options: RunOptions, stopper: Stopper | None = None) -> None:
    """Train a run in its attempt, or continue it there, and then evaluate it there.

    Work that the attempt already has is not repeated. The stopper catches signals only during training.
    An evaluation ends at once, and continues from what it last saved.
    """
    if TRAIN in options.stages:
        with stopper or Stopper(run.project.params.runtime.time_limit) as stopper:
            train = partial(_train_attempt, run, options, stopper)
            if options.evaluate_ahead and not run.attempt.finished:
                import_torch(run_threads(run), run.project.params.train)
                require_success(stopper.run_forked(train), f"The process that trained run {run.id}")
            else:
                train()
            _raise_if_stopped(run, stopper)
    if EVALUATE in options.stages:
        if options.evaluate_ahead and TRAIN in options.stages:
            run = _planned_again(run)
        with _noting(run, EVALUATE), _holding(run, Stopper()):
            evaluate_attempt(
                run, deliver=options.deliver, ahead=options.evaluate_ahead, batches=options.eval_batches
            )


def _noting(run: PlannedRun, stage: Stage) -> AbstractContextManager[None]:
    """Note a failure for the live page, unless the run is one of `expcore check`."""
    return noting_failure(stage.name, run.id) if run.strict else nullcontext()


def _planned_again(trained: PlannedRun) -> PlannedRun:
    """Read a run's inputs again for its evaluation, since training has left time for edits."""
    run = planned_run(trained.id, EVALUATE)
    if run.attempt != trained.attempt:
        changes = listing(describe_changes(trained.inputs.plan, run.inputs.plan))
        raise UserError(
            f"The inputs changed while run {run.id} trained ({changes}), so it is not recorded. Its work is "
            "kept. Undo the edit, or carry the work over with `expcore adopt`, and run the command again."
        )
    return run


@contextmanager
def _holding(run: PlannedRun, stopper: Stopper) -> Iterator[None]:
    """Lock the attempt. If another process has it, wait for that one, and then use its work."""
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
                    "Run %s: another process is working on the attempt %s, so this one waits.",
                    run.id,
                    run.attempt.name,
                )
        yield


def _train_attempt(run: PlannedRun, options: RunOptions, stopper: Stopper) -> None:
    attempt = run.attempt
    with _noting(run, TRAIN), _holding(run, stopper):
        if attempt.finished and attempt.is_recorded(run.project.root):
            attempt.discard()  # DVC has it and asks again, so this is `dvc repro -f`.
        if attempt.has_work and run.parents is None:
            _drop_work_on_other_weights(run)
        if attempt.has_work:
            restart = f"start again after `expcore clean {attempt.name}`"
            run.inputs.require_same_order(Provenance.read(attempt.folder), restart)
            _require_planned_files(run, attempt.step)
        if attempt.finished:
            log.info("Run %s: continuing from the finished attempt %s.", run.id, attempt.name)
        else:
            first_step = attempt.step
            try:
                _train(run, options, stopper)
            except Stopped:
                _require_planned_files(run, first_step)
                raise
            _require_planned_files(run, first_step)
        _raise_if_stopped(run, stopper)
        if options.deliver:
            attempt.deliver_training(run.project.root, read_lock(run.project.root))


def _drop_work_on_other_weights(run: PlannedRun) -> None:
    if parent := changed_parent(run.inputs, run.id.seed, TRAIN, Provenance.read(run.attempt.folder).parents):
        aside = run.attempt.set_aside()
        assert aside is not None
        message = "Run %s starts again, since run %s now has other weights. Its work so far is kept as %s."
        log.warning(message, run.id, parent, aside.name)


def _raise_if_stopped(run: PlannedRun, stopper: Stopper) -> None:
    if stopper.reason not in (None, TIME_LIMIT):
        raise Stopped(f"Stopped by {stopper.reason} with run {run.id} trained and saved.")


def _train(run: PlannedRun, options: RunOptions, stopper: Stopper) -> None:
    attempt, params = run.attempt, run.project.params
    attempt.begin(run.inputs.plan, run.id, run_threads(run), params.seeds)
    try:
        if not (attempt.has_work or options.limit) and take_equal_run(run):
            return
        link_parents(run, TRAIN, attempt.folder)
        watch = run.watch
        stopper.add_watch(lambda: "a file outside the plan" if watch.unplanned() else None)
        if params.train.processes > 1:
            train_with_torchrun(run, stopper, rank.__name__, options.limit)
        else:
            obstacle = import_torch(run_threads(run), params.train)
            from expcore.pipeline.training import train_in_process

            train_in_process(run, stopper, obstacle, options.limit, options.eval_batches, options.on_built)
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
    if unfinished := [other for other in others if not (other.finished or other.live)]:
        latest = unfinished[-1]
        changes = listing(describe_changes(latest.record.plan, run.inputs.plan)) or "nothing"
        log.warning(
            "Run %s starts from the beginning. The unfinished attempt %s reached step %d with other inputs "
            "(%s). To continue that one instead, stop this run and run `expcore adopt %s`.",
            *(run.id, latest.name, latest.step, changes, latest.name),
        )
