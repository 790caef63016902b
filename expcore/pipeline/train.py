"""train-wrapper trains one run in its attempt, and links the result into runs/."""

import sys

from expcore.dvc.internals import stage_ancestors
from expcore.launch.process import CAN_FORK
from expcore.pipeline.job import train_missing_parents
from expcore.pipeline.run import RunOptions, execute_run, planned_run
from expcore.pipeline.scripts import is_shipped, stage_work
from expcore.plan.attempts import mark_unused
from expcore.plan.failures import noting_failure
from expcore.plan.graph import parents_of
from expcore.plan.parents import forget_outdated
from expcore.plan.run_id import EVALUATE, PLAN, TRAIN, RunId
from expcore.runs.stopping import Stopper


def train_seed(seed: int, variant: str | None = None) -> None:
    """Train one seed of the base or of a variant, or continue its unfinished attempt."""
    with noting_failure(TRAIN.name, run_id := RunId.from_record(variant, seed)):
        stage_work(_train)(run_id)


def _train(run_id: RunId) -> None:
    """Where it can, this also evaluates into the attempt, which spares evaluate the import of torch."""
    run = planned_run(run_id, TRAIN)
    if run_id in run.project.unused_runs:
        mark_unused(run.project.root, run_id, TRAIN)
        return
    train_missing_parents(run, TRAIN)
    evaluates = (
        CAN_FORK
        and "torch" not in sys.modules
        and run.project.params.train.processes == 1
        and not run.attempt.finished
        and all(is_shipped(run.project, stage) for stage in (TRAIN, EVALUATE))
    )
    stopper = Stopper(run.project.params.runtime.time_limit)
    for process in stage_ancestors():  # A signal to dvc alone leaves its stage running.
        stopper.follow(process.pid, "the dvc process")
    execute_run(run, RunOptions((TRAIN,), deliver=True, evaluate_ahead=evaluates), stopper)
    if any(parents_of(other, TRAIN, EVALUATE).get(run_id.variant) for other in run.project.configurations):
        forget_outdated(run.project)
    if evaluates and not stopper.reason:
        try:
            execute_run(planned_run(run_id, EVALUATE), RunOptions((EVALUATE,), evaluate_ahead=True))
        except (Exception, SystemExit):
            # The evaluate stage tries again and reports the error, unless an edit has voided the plan.
            if not (run.project.root / PLAN).exists():
                raise
