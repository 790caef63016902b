"""Runs a project's own stage scripts, and tells whether the user has changed them.

The scripts in stages/ belong to the user, who may set things up in them. A rank, or a job whose script was
edited, therefore runs the script, and takes over where the script calls its stage.
"""

import ast
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress

from expcore.plan.project import Project
from expcore.plan.run_id import TRAIN, RunId, Stage

Work = Callable[[RunId], None]

_replacement: Work | None = None


def run_stage_script(stage: Stage, run: RunId, work: Work) -> None:
    """Run the stage's script as `python -m` would, with `work` in place of the stage's own."""
    global _replacement
    _replacement = work
    set_command(stage, run)
    runpy.run_module(stage.module, run_name="__main__", alter_sys=True)


def stage_work(default: Work) -> Work:
    """Return what a stage does when its script calls it."""
    return _replacement or default


def set_command(stage: Stage, run: RunId) -> None:
    """Give this process the stage's command line, which a run's provenance records."""
    sys.argv[1:] = run.stage_arguments()
    sys.orig_argv = [sys.executable, "-m", stage.module, *sys.argv[1:]]


def only_dvc_runs(project: Project, stage: Stage) -> bool:
    """Tell whether dvc.yaml gives the stage a command or further outputs of the user's own."""
    definition = project.stage(stage.name_for(project.variant))
    return bool(project.own_command(stage)) or definition.output_count != 1


def is_shipped(project: Project, stage: Stage) -> bool:
    """Tell whether the stage only calls expcore, so that its work may be done without running its script."""
    script = project.root.joinpath(*stage.module.split(".")).with_suffix(".py")
    package = script.with_name("__init__.py")
    with suppress(OSError, SyntaxError, ValueError):
        code = [line for path in (package, script) if path.exists() for line in _outline(path.read_bytes())]
        return not only_dvc_runs(project, stage) and code == _outline(_shipped_script(stage))
    return False


def _shipped_script(stage: Stage) -> str:
    module, function = ("train", "train_seed") if stage == TRAIN else ("evaluate", "evaluate_seed")
    return (
        "from typing import Annotated\nimport typer\nfrom expcore.cli.exits import run\n"
        f"from expcore.pipeline.{module} import {function}\n"
        f"def main(seed, variant=None): {function}(seed, variant)\n"
        "if __name__ == '__main__': run(main)"
    )


def _outline(source: str | bytes) -> list[str]:
    """List a script's statements, without the docstrings and annotations that make up its help."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    return [ast.dump(statement) for statement in tree.body]
