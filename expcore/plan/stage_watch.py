"""Sets up the run-time check of a stage's files, and refuses a stage that went outside its plan."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from expcore.dvc.internals import dvc_root
from expcore.errors import UserError, listing
from expcore.plan.inputs import Inputs
from expcore.plan.project import Project
from expcore.plan.run_id import OUTPUTS, PREPARE, RunId, Stage
from expcore.plan.source import read_source
from expcore.plan.used_files import (
    Exemptions,
    evaluation_dependencies,
    evaluation_paths,
    spelled_paths,
    training_paths,
)
from expcore.runs.modules import MAIN, local_modules
from expcore.util.executed import ExecutionWatch, describes_machine
from expcore.util.paths import overlaps, within_any
from expcore.util.written import WrittenFiles, times_of_other_data


def new_watch(
    inputs: Inputs, notes: Path, more: Iterable[str] = (), own: Iterable[Path] = ()
) -> ExecutionWatch:
    """Allow training's files, `more` files, and all in the run's `own` folders. `notes` is a folder."""
    project, used = inputs.project, inputs.used
    root, written = project.root, WrittenFiles(project.root)
    named = [*training_paths(project), *evaluation_paths(project)]
    named += spelled_paths(project, {**used.sources, **used.evaluation_sources})
    expected = [
        path
        for path in dict.fromkeys(named)
        if not (os.path.isabs(path) or overlaps(path, OUTPUTS))  # noqa: PTH117
        and (not os.path.lexists(root / path) or written.among([path]))
    ]
    planned, exempt = frozenset([*used.training, *more]), Exemptions.of(project, notes, *own)
    other_data = times_of_other_data(root, inputs.data, inputs.plan.data) if inputs.data else []
    origin = project.base.frozen_from and dvc_root(project.base.frozen_from)
    return ExecutionWatch(notes, root, dvc_root(root), planned, exempt, expected, other_data, origin)


@contextmanager
def watching(watch: ExecutionWatch, project: Project, stage: Stage) -> Iterator[None]:
    """Watch the block, and allow for what the stage's script has imported and read before it."""
    modules = local_modules()
    imported = [path for name, path in modules.items() if name not in MAIN]
    script = watch.root.joinpath(*stage.module.split(".")).with_suffix(".py")
    early = [path for path in [script, *imported] if path.is_relative_to(watch.top) and path.is_file()]
    variables = [name for path in early for name in read_source(path.name, path.read_bytes()).variables]
    # The plan follows the script's imports through the code that DVC watches.
    declared = [*project.dependencies(PREPARE), *evaluation_dependencies(project)]
    with watch.active(
        [path for path in imported if not within_any(project.relative(path), declared)], variables
    ):
        yield


def require_same_variables(
    trained: Mapping[str, list[str | None]], now: Mapping[str, list[str | None]], run: RunId
) -> None:
    """Fail if evaluation has built a task under other values than training did. A secret may be renewed."""
    changed = {
        name: values[-1]
        for name, values in trained.items()
        if not (describes_machine(name) or set(now.get(name, ())) <= set(values))
        and not any(str(value).startswith("hash:") for value in [*values, *now[name]])
    }
    if changed:
        then = listing(
            f"{name} unset" if value is None else f"{name}={value}" for name, value in changed.items()
        )
        raise UserError(
            f"Run {run} was trained with {then}, which your code reads, and which is otherwise now. "
            "Restore that, or retrain with `dvc repro -f`."
        )
