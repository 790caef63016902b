"""evaluate scores one run's weights into runs/, and removes the attempt that DVC has now recorded."""

from expcore.errors import UserError
from expcore.pipeline.evaluation import log_metrics
from expcore.pipeline.job import train_missing_parents
from expcore.pipeline.run import RunOptions, execute_run, planned_run
from expcore.pipeline.scripts import stage_work
from expcore.plan import chain
from expcore.plan.attempts import mark_unused
from expcore.plan.failures import noting_failure
from expcore.plan.inputs import Inputs
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, UNUSED, RunId


def evaluate_seed(seed: int, variant: str | None = None) -> None:
    """Evaluate one seed of the base or of a variant, or take the evaluation that its attempt has."""
    with noting_failure(EVALUATE.name, run_id := RunId.from_record(variant, seed)):
        stage_work(_evaluate)(run_id)


def _evaluate(run_id: RunId) -> None:
    run = planned_run(run_id, EVALUATE)
    if (run.project.root / run_id.train_folder / UNUSED).exists():
        mark_unused(run.project.root, run_id, EVALUATE)
        return
    chain.require_prepared(run.inputs)
    train_missing_parents(run, EVALUATE)
    output = run.project.root / run_id.eval_folder
    try:
        execute_run(run, RunOptions((EVALUATE,), deliver=True))
    finally:
        # If a later stage fails in a copy of the workspace, only the attempt is left to adopt.
        run.attempt.release(keep_training=run.project.is_copy)
    # DVC records the params and files as they are when the stage ends.
    now, record = (
        chain.evaluation_plan(Inputs(Project.here(run_id.variant))),
        chain.EvaluationRecord.read(output),
    )
    if (record.params, record.inputs) != (now.params, now.inputs):
        raise UserError(
            "The evaluate section, or its code, changed while this stage ran, so nothing is recorded. "
            "Run `dvc repro` again."
        )
    log_metrics(output)
