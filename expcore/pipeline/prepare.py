"""prepare-run validates params.yaml, and writes the plans of the base and of each variant."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from expcore.config.params import override_traps
from expcore.config.targets import key_orders
from expcore.errors import UserError, listing
from expcore.launch.process import collecting_rarely
from expcore.pipeline.checks import check_project
from expcore.pipeline.sharing import EQUAL, equal_trainings
from expcore.plan import chain
from expcore.plan.declaring import require_declared, require_no_left_over
from expcore.plan.digests import combined
from expcore.plan.failures import noting_failure
from expcore.plan.graph import own_seeds, parents_of
from expcore.plan.health import before_planning, require_safe_experiment, require_workspace_whole
from expcore.plan.inputs import Inputs, all_inputs, canonical, changed_files, describe_changes
from expcore.plan.project import Project, keep_folder
from expcore.plan.run_id import (
    EVALUATE,
    PLAN,
    PLANS,
    PREPARE,
    TRAIN,
    VARIANT_RUNS,
    RunId,
    evaluation_plan_folder,
    training_plan_folder,
)
from expcore.plan.trials import current_trial
from expcore.runs.metadata import Provenance
from expcore.util.atomic import remove, writing
from expcore.util.records import RecordFile, write_json

log = logging.getLogger("expcore")


@noting_failure(PREPARE)
def prepare_run() -> Path:
    """Write the plans, and return the path of the base's."""
    project = Project.here()
    require_workspace_whole(project)
    for problem in [*before_planning(project), *override_traps(project.root / "params.yaml")]:
        log.warning("%s", problem)
    check_project(project)
    if not (project.is_copy or current_trial()):  # There the line costs no stored run.
        require_no_left_over(project)
    tracked = _tracked(project)
    require_safe_experiment(project)
    with collecting_rarely():  # Parsing the code makes a great many objects.
        inputs = list(all_inputs(project).values())
    require_declared(project, inputs)
    for note in dict.fromkeys(note for own in inputs for note in own.used.notes):
        log.info("train.track_code: %s", note)
    for cause in _explain_staleness(inputs):
        log.info("%s", cause)
    _write_plans(project, inputs)
    # DVC records the files and params as they are when the stage ends.
    for own in inputs:
        own.require_unchanged(any_file=True)
    if _tracked(Project.here()) != tracked or any(
        any(own.used.evaluation_watched.changes()) for own in inputs
    ):
        inputs[0].require(None, "prepare-run began")
    return PLAN


def plan_files(inputs: Inputs) -> dict[Path, RecordFile]:
    """Map the paths of a configuration's two plans to their content. Training's comes last."""
    variant, evaluation = inputs.project.variant, chain.prepared_plan(inputs)
    return {
        evaluation_plan_folder(variant) / evaluation.FILE: evaluation,
        training_plan_folder(variant) / inputs.plan.FILE: inputs.plan_file,
    }


def stale_cause(inputs: Inputs, run: RunId) -> tuple[str, str] | None:
    """Return which part of a run in runs/ is stale, and the keys and files that have changed since."""
    root = inputs.project.root
    provenance = Provenance.find(root / run.train_folder)
    if provenance is None or provenance.plan is None:
        return None
    if provenance.plan.fingerprint != inputs.plan.fingerprint:
        return "training", listing(describe_changes(provenance.plan, inputs.plan), 10)
    if (scored := chain.EvaluationRecord.find(root / run.eval_folder)) is None:
        return None
    evaluation = chain.evaluation_plan(inputs)
    section = "the evaluate section" + ", or a run that it names" * bool(parents_of(inputs.project, EVALUATE))
    changes = [section] * (scored.params != evaluation.params)
    changes += changed_files(scored.inputs, evaluation.inputs)
    return ("evaluation", listing(changes, 10)) if changes else None


def _explain_staleness(inputs: Sequence[Inputs]) -> list[str]:
    """Describe each cause of staleness once, for all the configurations that share it."""
    causes: dict[tuple[str, str], list[str]] = {}
    for own in inputs:
        trained = [run for run in own.project.runs if (own.project.root / run.train_folder).exists()]
        with suppress(UserError):  # The stage that needs a damaged record or a missing file reports it.
            if trained and (cause := stale_cause(own, trained[0])):
                causes.setdefault(cause, []).append(own.project.variant)
    return [
        f"The {part}{f' of {listing(names, 10)}' if len(inputs) > 1 else ''} is stale. Changed: {changes}."
        for (part, changes), names in causes.items()
    ]


def _write_plans(project: Project, inputs: Sequence[Inputs]) -> None:
    with writing(PLANS):
        remove(project.root / PLANS)
    keep_folder(project.root / VARIANT_RUNS)
    orders = {}
    for own in inputs:
        for path, plan in plan_files(own).items():
            plan.write(project.root / path.parent)
        orders[own.project.variant] = key_orders(own.project.params.training(), lambda target: True)
    # Only a run finds out whether its targets take **kwargs. A new order reruns summarize, which checks.
    write_json(project.root / PLANS / "key-orders.json", orders, sync=False)
    if project.params.presets:  # A renamed preset reruns summarize alone, which records the axes.
        positions = {own.project.variant: own.project.position for own in inputs}
        write_json(project.root / PLANS / "axes.json", positions, sync=False)
    if equal := equal_trainings(inputs):
        write_json(project.root / EQUAL, equal, sync=False)


def _tracked(project: Project) -> str:
    stage = project.stage(PREPARE)
    configs = {
        configuration.variant: [
            configuration.params.training(),
            configuration.params.evaluate.model_dump(),
            own_seeds(configuration, TRAIN),
        ]
        for configuration in project.configurations
    }
    return combined(
        canonical(
            {
                "configs": configs,
                "axes": [repr(configuration.position) for configuration in project.configurations],
                "deps": stage.dependencies(),
                "other": stage.other_params(),
                "users": project.users,
            }
        )
    )
