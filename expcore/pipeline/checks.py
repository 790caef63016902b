"""Finds the mistakes in a project that show without importing the user's code."""

import os
from pathlib import Path

from expcore.config.params import require_no_secret
from expcore.config.values import leaves
from expcore.config.variants import BASE
from expcore.errors import UserError, closest, suggestion
from expcore.pipeline.signatures import check_arguments, check_evaluation_target
from expcore.plan.declaring import require_declared
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, PREPARE, RUN_FOLDERS
from expcore.plan.used_files import training_paths
from expcore.util.paths import within, within_any

_TABLE = "expcore.data.table"


def check_project(project: Project) -> None:
    """Check the base and every variant."""
    if project.base.params.variants:
        _require_same_evaluation(project.base)
    for each in project.configurations:
        _check_paths(each)
        _check_folds(each)
        if each.params.train.processes % each.params.runtime.nodes:
            raise UserError(
                f"params.yaml: {each.key('train.processes')} ({each.params.train.processes}) counts the "
                f"processes of all machines, so it must be a multiple of runtime.nodes "
                f"({each.params.runtime.nodes})."
            )
        check_evaluation_target(each)
        if each.variant != BASE:  # The base finds these as it starts, but a variant would start hours later.
            check_arguments(each)
    for name in (PREPARE, EVALUATE.name, EVALUATE.variant_name):
        require_no_secret(leaves(project.stage(name).other_params()))
    require_declared(project)


def _require_same_evaluation(base: Project) -> None:
    ours, theirs = EVALUATE.name, EVALUATE.variant_name
    lacking = {
        "deps": set(base.dependencies(ours)) - set(base.dependencies(theirs)),
        "params": base.stage(ours).other_params().keys() - base.stage(theirs).other_params().keys(),
    }
    lacking["deps"].discard(base.relative(base.params.evaluate.path))
    for field, names in lacking.items():
        if names:
            raise UserError(
                f"dvc.yaml: {ours} has {min(names)} among its {field}, and {theirs} has not, so a change to "
                f"it would leave the variants' metrics as they were. Add it to the {field} of {theirs} too."
            )


def _check_paths(project: Project) -> None:
    params, evaluation = project.params, project.relative(project.params.evaluate.path)
    paths = {"code": params.code, "data.path": params.data.path, "evaluate.path": params.evaluate.path}
    for key, path in paths.items():
        _require_exists(project, key, path)
    init = params.train.init
    for path in [init.path_for(seed) for seed in params.seeds] if init else []:
        if not within_any(project.relative(path), RUN_FOLDERS):  # `require_declared` refuses an output.
            _require_exists(project, "train.init.path", path)
    for path, key in {project.relative(params.code): "code", **training_paths(project)}.items():
        if within(path, evaluation) and os.path.lexists(project.root / path) and not path.endswith(".py"):
            raise UserError(
                f"params.yaml: {project.key(key)}: {path} lies within evaluate.path, where an edit never "
                "retrains. Give evaluate.path a file or folder of its own."
            )


def _require_exists(project: Project, key: str, path: str) -> None:
    if not (project.root / path).exists():
        raise UserError(
            f"params.yaml: {project.key(key)}: {path} does not exist.{_nearby(project.root / path)}"
        )


def _nearby(path: Path) -> str:
    names = sorted(each.name for each in path.parent.iterdir()) if path.parent.is_dir() else []
    fix = " Fix the path, or fetch it with `dvc pull`."
    return suggestion(path.name, names) if closest(path.name, names) else fix


def _check_folds(project: Project) -> None:
    data, seeds = project.params.data, project.params.seeds
    if data.folds is None:
        return
    where = f"params.yaml: {project.key('data.folds')} is {data.folds}"
    counts = [
        sum(seed % data.folds == fold for seed in seeds) for fold in range(min(data.folds, len(seeds) + 1))
    ]
    if len(set(counts)) > 1:
        raise UserError(
            f"{where}, and seed s holds out fold s mod {data.folds}, so the seeds must cover every fold "
            f"equally. Set seeds to the numbers from 0 to {data.folds - 1}, or to {2 * data.folds - 1} for "
            "two runs of each."
        )
    if given := data.params.keys() & {"fold", "folds"}:
        raise UserError(f"{where}, which gives each run its fold. Remove data.params.{min(given)}.")
    if data.target == _TABLE and isinstance(data.params.get("test"), str):
        raise UserError(
            f"{where}, but data.params.test names a fixed test split. Set one of the two to null."
        )
