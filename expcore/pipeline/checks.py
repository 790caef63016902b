"""Finds the mistakes in a project that show without importing the user's code."""

import ast
import os
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import expcore
from expcore.config.edges import TRAINED
from expcore.config.params import require_no_secret
from expcore.config.targets import unknown_argument
from expcore.config.values import leaves
from expcore.config.variants import BASE
from expcore.errors import UserError, closest, suggestion
from expcore.executors import Dask, executor_settings
from expcore.pipeline.edge_checks import check_edges
from expcore.plan.declaring import require_declared
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, PREPARE, RUN_FOLDERS
from expcore.plan.source import read_source
from expcore.plan.used_files import training_paths
from expcore.util.paths import within, within_any

_TABLE = "expcore.data.table"
_MOVED = {_TABLE: "expcore.data.tables.__init__.table"}
_READING_OPTIONS = {
    _TABLE: ("header", "missing", "decimal", "group", "copies", "time"),
    "expcore.data.images": ("group",),
}
"""The built-in readers, with the options that a set of evaluate.data may give otherwise than training."""


def check_project(project: Project) -> None:
    """Check the base and every variant."""
    if project.base.params.variants:
        _require_same_evaluation(project.base)
    for configuration in project.configurations:
        check_edges(configuration)
        _check_paths(configuration)
        _check_folds(configuration)
        _check_executor(configuration)
        processes, nodes = configuration.params.train.processes, configuration.params.runtime.nodes
        if processes % nodes:
            raise UserError(
                f"params.yaml: {configuration.key('train.processes')} ({processes}) counts the processes of "
                f"all machines, so it must be a multiple of runtime.nodes ({nodes})."
            )
        check_evaluation_target(configuration)
        _check_test_sets(configuration)
        # The base finds these as it starts, but a variant would start hours later.
        if configuration.variant != BASE:
            check_arguments(configuration)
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
    paths = {"code": params.code, "evaluate.path": params.evaluate.path}
    paths |= {"data.path": params.data.path} if params.data else {}
    for key, path in paths.items():
        _require_exists(project, key, path)
    for path in filter(None, map(params.train.init_path, params.seeds)):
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
    names = sorted(entry.name for entry in path.parent.iterdir()) if path.parent.is_dir() else []
    fix = " Fix the path, or fetch it with `dvc pull`."
    return suggestion(path.name, names) if closest(path.name, names) else fix


def _check_executor(project: Project) -> None:
    key, sides = project.key("runtime.executor"), (project.base, project)
    shared, own = (
        spec and executor_settings(spec, key) for spec in (side.params.runtime.executor for side in sides)
    )
    places = [(type(side), side.scheduler if isinstance(side, Dask) else None) for side in (shared, own)]
    if places[0] != places[1]:
        raise UserError(
            f"params.yaml: {key}: a study has one executor. Set it at the top, and only its resources here."
        )
    if isinstance(own, Dask) and project.params.runtime.nodes > 1:
        raise UserError(
            f"params.yaml: {project.key('runtime.nodes')} must be 1 under Dask. SLURM can give a run several."
        )


def _check_folds(project: Project) -> None:
    data, seeds = project.params.data, project.params.seeds
    if data is None or data.folds is None:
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


def check_evaluation_target(project: Project) -> None:
    spec = project.params.evaluate
    if spec.target is not None:
        _check(project, "evaluate", spec.target, spec.params, positional=3)


def _check_test_sets(project: Project) -> None:
    reader, trained = project.params.data.target if project.params.data else "the task", project.data_path
    for name, spec in project.params.evaluate.data.items():
        key, path = f"evaluate.data.{name}", project.relative(spec.path)
        where = f"params.yaml: {project.key(key)}"
        if not within_any(path, RUN_FOLDERS):  # `require_declared` refuses an output.
            _require_exists(project, f"{key}.path", spec.path)
        if path != trained and within(path, trained):
            raise UserError(
                f"{where}.path: {path} lies within data.path, where any new or edited file retrains. Move it "
                f"out of {trained}. If the runs trained with it there, copy it out, to keep them current."
            )
        if spec.target in _READING_OPTIONS:
            raise UserError(
                f"{where}.target: {spec.target} would fit its classes and scaling to the new set. Remove the "
                "target, and the set is read as training's data was."
            )
        if spec.target is not None:
            _check(project, key, spec.target, spec.params, positional=0)
        elif reader not in _READING_OPTIONS:
            raise UserError(
                f"{where} needs a target, since training's data came from {reader}. Name a function "
                "that takes path and returns a dataset. A variant drops an inherited set with "
                f"{{evaluate: {{data: {{{name}: null}}}}}}."
            )
        elif path == trained:
            raise UserError(f"{where}.path is the training data itself. Name other data, or give a target.")
        elif unknown := spec.params.keys() - set(options := _READING_OPTIONS[reader]):
            raise UserError(
                f"{where}.params.{min(unknown)}: the set is read as training's data was, and can only have "
                f"its own {', '.join(options)}. Remove the key, or give a target."
            )


def check_arguments(project: Project) -> None:
    """Check the targets whose source is the project's or expcore's."""
    params = project.params
    for key in ("data", "model", "task", "optimizer", "scheduler"):
        if (spec := getattr(params, key)) is not None and spec.target != TRAINED:
            _check(project, key, spec.target, spec.params, positional=0)


def _check(project: Project, key: str, target: str, given: Iterable[str], positional: int) -> None:
    module, _, name = _MOVED.get(target, target).rpartition(".")
    failure = f"params.yaml: {project.key(key)}.target: cannot import {target}:"
    home = Path(expcore.__file__).parents[1] if module.startswith("expcore.") else project.root
    source = home.joinpath(*module.split(".")).with_suffix(".py")
    if not source.is_file():
        _require_importable(project, module, source, failure)
        return
    tree = ast.parse(source.read_bytes(), str(source))
    defined = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    mentioned = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "name", "asname")}
    if not mentioned & {name, "*", "__getattr__"}:
        raise UserError(f"{failure} {module} has no {name!r}.{suggestion(name, defined)}")
    if (known := _argument_names(defined.get(name), positional)) is not None:
        if key == "data" and project.params.folds and "fold" not in known:
            raise UserError(
                f"params.yaml: {project.key('data.folds')} is set, but {target} takes no fold. "
                "Give it the arguments fold and folds."
            )
        for argument in given:
            if argument not in known:
                section = key if project.variant == BASE else ""
                raise unknown_argument(f"params.yaml: {project.key(key)}", target, argument, known, section)


def _require_importable(project: Project, module: str, source: Path, failure: str) -> None:
    top, package = module.partition(".")[0], source.parent
    if top not in sys.modules and find_spec(top) is None:
        if not _script_edits_path(project):
            raise UserError(f"{failure} there is no module {top!r}. Fix the name, or install the package.")
    elif package != project.root and package.is_dir() and not source.with_suffix("").exists():
        init = package / "__init__.py"
        if not init.exists() or source.stem not in init.read_text("utf-8", "replace"):
            names = sorted(path.name for path in package.glob("*.py"))
            raise UserError(
                f"{failure} there is no {project.relative(source)}.{suggestion(source.name, names)}"
            )


def _script_edits_path(project: Project) -> bool:
    """Tell whether a stage's script may make modules importable in a way that its imports do not show."""
    scripts = (project.root / "stages").glob("*.py")
    return any("all" in read_source(path.name, path.read_bytes()).widenings for path in scripts)


def _argument_names(node: ast.FunctionDef | ast.ClassDef | None, positional: int) -> list[str] | None:
    """List the arguments that a function or class takes, or return None if its source does not show them."""
    if node is None or node.decorator_list:
        return None
    if isinstance(node, ast.ClassDef):
        methods = {member.name: member for member in node.body if isinstance(member, ast.FunctionDef)}
        return None if node.keywords else _argument_names(methods.get("__init__"), positional + 1)
    named = [*node.args.posonlyargs, *node.args.args][positional:] + node.args.kwonlyargs
    return None if node.args.kwarg else [argument.arg for argument in named]
