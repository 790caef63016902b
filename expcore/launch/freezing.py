"""Makes a copy of the project in which jobs run, so that the user can go on editing.

The code, the params and the plans are copied. All else is a link: the data, whose change a run notices, and
runs/, where a child finds its parent.
"""

import os
import shutil
import sys
from collections.abc import Set
from pathlib import Path

from expcore.dvc.internals import EXPERIMENT, ROOT, dvc_root, main_root
from expcore.dvc.pipeline import PARAMS, PIPELINE
from expcore.plan.digests import scan
from expcore.plan.project import STATE_VARIABLE, Project, state_folder
from expcore.plan.run_id import EVALUATE, PLAN, PLANS, PREPARE, RUN_FOLDERS
from expcore.plan.used_files import evaluation_paths, training_paths
from expcore.runs.git_state import describe_git, make_patch
from expcore.runs.metadata import Frozen, GitState
from expcore.util.atomic import write_bytes, writing
from expcore.util.layout import LOCAL
from expcore.util.paths import within_any

_LARGEST_COPY = 10 * 10**6
_SHARED_FOLDERS = (*RUN_FOLDERS, f"{LOCAL}/written-1", f"{LOCAL}/evaluation-seconds")
_SHARED_FILE = f"{LOCAL}/data-versions-1.jsonl"


def freeze(project: Project, folder: Path) -> tuple[Path, dict[str, str]]:
    """Copy the project into `folder`. Return its root there, and the variables that its jobs need."""
    root = project.root
    stages = (PREPARE, EVALUATE.name, EVALUATE.variant_name)
    paths = [
        path for name in stages for path in (*project.dependencies(name), *project.stage(name).params_files())
    ]
    paths = [
        path for path in dict.fromkeys([*paths, PARAMS, PIPELINE, "stages"]) if not Path(path).is_absolute()
    ]
    files = {_whole(root, name) for name in _code_files(project, paths)}
    files |= {root / PLAN, *(root / PLANS).rglob("*.json")}
    top = Path(os.path.commonpath([dvc_root(root), *(_whole(root, path) for path in paths)]))
    copy = folder / root.relative_to(top)
    with writing(folder):
        _mirror(top, folder, files, {parent for file in files for parent in file.parents})
        for name in _SHARED_FOLDERS:
            (root / name).mkdir(parents=True, exist_ok=True)
        (copy / LOCAL).mkdir()
        for name in (*_SHARED_FOLDERS, _SHARED_FILE):
            if not os.path.lexists(copy / name):
                (copy / name).symlink_to(root / name)
        for file in filter(Path.is_file, (root / LOCAL).iterdir()):  # such as the digests of the data
            if file != root / _SHARED_FILE:
                shutil.copy(file, copy / LOCAL)
    _note_origin(project, [path for path in paths if not path.startswith("../")], copy / LOCAL)
    variables = {ROOT: str(main_root(root)), STATE_VARIABLE: str(state_folder())}
    variables |= {name: os.environ[name] for name in (EXPERIMENT,) if name in os.environ}
    return copy, variables | _import_path(dvc_root(root), folder / dvc_root(root).relative_to(top))


def _whole(root: Path, path: str) -> Path:
    return Path(os.path.normpath(root / path))


def _code_files(project: Project, paths: list[str]) -> list[str]:
    """List the params files and those of each dependency with code, but none that the params name."""
    inputs = {path for own in project.configurations for path in training_paths(own) | evaluation_paths(own)}
    inputs -= {own.relative(own.params.evaluate.path) for own in project.configurations}
    found = [
        PARAMS,
        PIPELINE,
        *project.stage(PREPARE).params_files(),
        *project.stage(EVALUATE.name).params_files(),
    ]
    for path in paths:
        names = [] if within_any(path, inputs) else list(scan(project.root, path))
        found += names if any(name.endswith(".py") for name in names) else []
    named = {_whole(project.root, path) for path in inputs}
    return [name for name in found if name.endswith(".py") or _whole(project.root, name) not in named]


def _mirror(source: Path, target: Path, files: Set[Path], folders: Set[Path]) -> None:
    """Copy the small ones of `files`, make the `folders` that lead to them, and link all else."""
    target.mkdir(parents=True, exist_ok=True)
    for entry in source.iterdir():
        if entry in folders:
            _mirror(entry, target / entry.name, files, folders)
        elif entry in files and entry.stat().st_size <= _LARGEST_COPY:
            shutil.copy2(entry, target)
        elif entry.name not in (".git", "__pycache__", LOCAL):
            (target / entry.name).symlink_to(entry)


def _note_origin(project: Project, paths: list[str], folder: Path) -> None:
    """Store the commit and the edits, which git cannot tell from the copy."""
    data = {own.data_path for own in project.configurations if own.data_path}
    state = describe_git(project.root, paths)
    if state and state["dirty"]:
        patch, _ = make_patch(project.root, [path for path in paths if not within_any(path, data)])
        write_bytes(folder / Frozen.PATCH, patch)
    Frozen(workspace=str(project.root), git=GitState(**state) if state else None).write(folder)


def _import_path(top: Path, copy: Path) -> dict[str, str]:
    """Lead the repository's folders that are on Python's path, as by `pip install -e`, to their copies."""
    entries = [Path(entry).absolute() for entry in sys.path]
    own = [entry for entry in entries if entry.is_relative_to(top) and not entry.is_relative_to(sys.prefix)]
    moved = [str(copy / entry.relative_to(top)) for entry in own]
    given = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]  # noqa: PTH100
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys([*moved, *given]))}
