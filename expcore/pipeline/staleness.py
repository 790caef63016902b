"""Says which file or key has made a trained run stale."""

from collections.abc import Sequence
from contextlib import suppress

from expcore.errors import UserError, listing
from expcore.plan.chain import EvaluationPlan, EvaluationRecord, evaluation_plan
from expcore.plan.inputs import Inputs, changed_files, describe_changes
from expcore.plan.project import Project
from expcore.runs.metadata import Plan, Provenance


def explain_staleness(inputs: Sequence[Inputs]) -> list[str]:
    """Word each cause once, for all the configurations that share it."""
    causes: dict[tuple[str, str], list[str]] = {}
    for own in inputs:
        evaluation = evaluation_plan(own)
        with suppress(UserError):  # A damaged record is for the stage that needs it to report.
            if cause := _cause(own.project, own.plan, evaluation):
                causes.setdefault(cause, []).append(own.project.variant)
    return [
        f"{what}{f' of {listing(names, 10)}' if len(inputs) > 1 else ''} is stale. Changed: {changes}."
        for (what, changes), names in causes.items()
    ]


def _cause(project: Project, plan: Plan, evaluation: EvaluationPlan) -> tuple[str, str] | None:
    trained = ((run, Provenance.find(project.root / run.train_folder)) for run in project.runs)
    run, old = next(((run, found.plan) for run, found in trained if found and found.plan), (None, None))
    if run is None or old is None:
        return None
    if old.fingerprint != plan.fingerprint:
        return "The training", listing(describe_changes(old, plan), 10)
    if (scored := EvaluationRecord.find(project.root / run.eval_folder)) is None:
        return None
    changes = ["the evaluate section"] * (scored.params != evaluation.params)
    changes += changed_files(scored.inputs, evaluation.inputs)
    return ("The evaluation", listing(changes, 10)) if changes else None
