"""prepare-run validates params.yaml, and writes the plans of the base and of each variant."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from expcore.config.params import override_traps
from expcore.config.targets import key_orders
from expcore.errors import UserError
from expcore.launch.handoff import tell, warn
from expcore.launch.process import collecting_rarely
from expcore.pipeline.checks import check_project
from expcore.pipeline.staleness import explain_staleness
from expcore.plan import chain
from expcore.plan.declaring import require_declared, require_no_left_over
from expcore.plan.digests import combined
from expcore.plan.health import before_planning, require_safe_experiment, require_workspace_whole
from expcore.plan.inputs import Inputs, canonical
from expcore.plan.project import Project, keep_folder
from expcore.plan.run_id import (
    PLAN,
    PLANS,
    PREPARE,
    VARIANT_RUNS,
    evaluation_plan_folder,
    training_plan_folder,
)
from expcore.plan.trials import TRIAL
from expcore.util.atomic import remove, writing
from expcore.util.records import write_json


def prepare_run() -> Path:
    """Write the plans, and return the path of the base's."""
    project = Project.here()
    require_workspace_whole(project)
    for problem in [*before_planning(project), *override_traps(project.root / "params.yaml")]:
        warn(problem)
    check_project(project)
    if not (project.is_copy or TRIAL in os.environ):  # There the line costs no stored run.
        require_no_left_over(project)
    tracked = _tracked(project)
    require_safe_experiment(project)
    with collecting_rarely():  # Parsing the code makes a great many objects.
        inputs = [Inputs(each) for each in project.configurations]
    require_declared(project, inputs)
    for note in dict.fromkeys(note for own in inputs for note in own.used.notes):
        tell(f"train.track_code: {note}")
    with suppress(UserError):  # What only the evaluate stage lists may be the output of a later stage.
        for cause in explain_staleness(inputs):
            tell(cause)
    _write_plans(project, inputs)
    # DVC records the files and params as they are when the stage ends.
    for own in inputs:
        own.require_unchanged(any_file=True)
    if _tracked(Project.here()) != tracked or any(
        any(own.used.evaluation_watched.changes()) for own in inputs
    ):
        inputs[0].require(None, "prepare-run began")
    return PLAN


def _write_plans(project: Project, inputs: Sequence[Inputs]) -> None:
    with writing(PLANS):
        remove(project.root / PLANS)
    keep_folder(project.root / VARIANT_RUNS)
    orders = {}
    for own in inputs:
        variant = own.project.variant
        chain.prepared_plan(own).write(project.root / evaluation_plan_folder(variant))
        own.plan.write(project.root / training_plan_folder(variant))
        orders[variant] = key_orders(own.project.params.training(), lambda target: True)
    # Only a run finds out whether its targets take **kwargs. A new order reruns summarize, which checks.
    write_json(project.root / PLANS / "key-orders.json", orders, sync=False)


def _tracked(project: Project) -> str:
    stage = project.stage(PREPARE)
    configs = {
        each.variant: [each.params.training(), each.params.evaluate.model_dump()]
        for each in project.configurations
    }
    return combined(
        canonical(
            {
                "configs": configs,
                "deps": stage.dependencies(),
                "other": stage.other_params(),
                "users": project.users,
            }
        )
    )
