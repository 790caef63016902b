"""Checks a target's name and arguments by reading its source, before anything trains."""

import ast
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import expcore
from expcore.config.targets import unknown_argument
from expcore.config.variants import BASE
from expcore.errors import UserError, suggestion
from expcore.plan.project import Project
from expcore.plan.source import read_source

_MOVED = {"expcore.data.table": "expcore.data.tables.__init__.table"}


def check_evaluation_target(project: Project) -> None:
    spec = project.params.evaluate
    if spec.target is not None:
        _check(project, "evaluate", spec.target, spec.params, positional=3)


def check_arguments(project: Project) -> None:
    """Check the targets whose source is the project's or expcore's."""
    params = project.params
    for key in ("data", "model", "task", "optimizer", "scheduler"):
        if (spec := getattr(params, key)) is not None:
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
        if key == "data" and project.params.data.folds and "fold" not in known:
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
        methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
        return None if node.keywords else _argument_names(methods.get("__init__"), positional + 1)
    named = [*node.args.posonlyargs, *node.args.args][positional:] + node.args.kwonlyargs
    return None if node.args.kwarg else [argument.arg for argument in named]
