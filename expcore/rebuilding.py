"""Builds a past run's task or data in this process, with the code and the files that the run had."""

import ast
import atexit
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import chdir, contextmanager
from functools import cache
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType

import psutil
import torch

from expcore.config.params import validate
from expcore.config.schema import TrainingParams
from expcore.config.values import leaves, load_config, thaw
from expcore.data.datasets import Data
from expcore.errors import UserError, listing
from expcore.evaluation.loading import load_task, named_inputs
from expcore.plan.inputs import edited_inputs
from expcore.plan.packages import PIN
from expcore.results.revisions import Revision
from expcore.results.run_files import Files
from expcore.runs.factories import build_data, recorded_info, require_same_data
from expcore.runs.metadata import Plan, Provenance, TaskRecord
from expcore.runs.modules import MAIN, source_digest
from expcore.task import Task
from expcore.util.git import git
from expcore.util.layout import CONFIG, PROVENANCE, STATUS, TASK, WEIGHTS
from expcore.util.paths import within
from expcore.util.randomness import random_state, set_random_state
from expcore.util.secrets import contains_hidden, without_hidden

_NOT_THE_USERS = ("expcore", "stages", PIN)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def rebuild_task(root: Path, revision: Revision, files: Files, device: str | torch.device) -> Task:
    folder = _run_folder(files, WEIGHTS)
    provenance = Provenance.read(folder)
    plan = _plan(provenance)
    top = _tree_with(root, revision, plan, named_inputs(plan, root), "model's input")
    with _code_of(root, revision, provenance) as home, chdir(top):
        return load_task(folder, device, home)


def rebuild_data(root: Path, revision: Revision, files: Files) -> Data:
    folder = _run_folder(files)
    provenance, config = Provenance.read(folder), load_config(folder / CONFIG)
    if hidden := [key for key, value in leaves(config) if key.startswith("data.") and contains_hidden(value)]:
        raise UserError(
            f"{listing(hidden)} was hidden as a secret, so the data of {revision.name} cannot be built."
        )
    params, plan = validate(TrainingParams, without_hidden(thaw(config)), CONFIG), _plan(provenance)
    ours = [*_NOT_THE_USERS, params.code, *([params.train.init.folder] if params.train.init else [])]
    inputs = [
        path
        for path in plan.inputs
        if not path.endswith(".py") and not any(within(path, each) for each in ours)
    ]
    top = _tree_with(root, revision, plan, inputs, "data", data_path=params.data.path)
    # A dataset may open its files long after this has left that folder.
    spec = params.data.model_copy(update={"path": (top / params.data.path).as_posix()})
    callers = random_state()
    try:
        with _code_of(root, revision, provenance), chdir(top):
            data = build_data(params.model_copy(update={"data": spec}), provenance.seed)
    finally:
        set_random_state(callers)
    record = TaskRecord.read(folder)
    recorded = recorded_info(record)
    data.info = {name: _relative(value, top, recorded.get(name)) for name, value in data.info.items()}
    require_same_data(data, record, params)
    return data


def _relative(value: object, top: Path, recorded: object) -> object:
    """A data function that puts its path into `info` got a relative one in training."""
    return recorded if repr(value).replace(f"{top.as_posix()}/", "") == repr(recorded) else value


def _plan(provenance: Provenance) -> Plan:
    assert provenance.plan is not None
    return provenance.plan


def _scratch() -> Path:
    """A task and a dataset may read their files for as long as this process lives."""
    folder = Path(tempfile.mkdtemp(prefix="expcore-experiment-")).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _run_folder(files: Files, *more: str) -> Path:
    if files[PROVENANCE].name == PROVENANCE:  # It is in the workspace, and not in the cache.
        return files[PROVENANCE].parent
    folder = _scratch()
    for name in (STATUS, CONFIG, TASK, PROVENANCE, *more):
        if name not in files:
            raise UserError(f"DVC's cache lacks the run's {name}. Fetch it with `dvc pull`.")
        shutil.copyfile(files[name], folder / name)
    return folder


def _tree_with(
    root: Path, revision: Revision, plan: Plan, paths: list[str], what: str, data_path: str | None = None
) -> Path:
    """Return the workspace, or else the revision or HEAD, if its `paths` are as the plan has them."""
    edited = edited_inputs(root, plan, paths, data_path)
    if not edited:
        return root
    tree = _checkout(root, revision.commit or git("rev-parse", "HEAD", cwd=root) or "HEAD")
    if not edited_inputs(tree, plan, paths, data_path):
        return tree
    restore = f"`dvc exp apply {revision.name}`" if revision.baseline else "`git checkout` and `dvc checkout`"
    fix = (
        f"Restore it with {restore}."
        if revision.commit
        else "Run `dvc repro`, or name a commit or an experiment."
    )
    raise UserError(
        f"The {what} of {revision.name} is not on hand: {listing(edited)} has changed since it ran. {fix}"
    )


@cache
def _checkout(root: Path, commit: str) -> Path:
    tree, archive = _scratch(), _scratch() / "files.zip"
    if git("archive", f"--output={archive}", commit, cwd=root) is not None:
        shutil.unpack_archive(archive, tree)
        archive.unlink()
    return tree


@contextmanager
def _code_of(root: Path, revision: Revision, provenance: Provenance) -> Iterator[Path]:
    """Let the block import the run's own modules, and then give the caller its modules back."""
    plan = _plan(provenance)
    code = [path for path in plan.inputs if path.endswith(".py") or within(path, plan.config["code"])]
    code = [path for path in code if not any(within(path, each) for each in _NOT_THE_USERS)]
    home = _tree_with(root, revision, plan, code, "code")
    names = {name for name in provenance.modules if name not in MAIN}
    tops = {name.partition(".")[0] for name in names} - set(_NOT_THE_USERS)
    if home != root and (late := _imports_late(home, code, tops)):
        raise UserError(
            f"{late} imports a module of the project inside a function, which would later get today's code "
            f"in place of that of {revision.name}. Check that revision out, and load it in a new process."
        )
    # The caller's own modules serve if they are the run's, so that `isinstance` and pickling work.
    is_fresh = home == root and all(_is_from(name, root, provenance) for name in names & sys.modules.keys())
    aside = {} if is_fresh else _take_modules(tops)
    sys.path.insert(0, str(home))
    invalidate_caches()
    try:
        yield home
    finally:
        sys.path.remove(str(home))
        if not is_fresh:
            _take_modules(tops)
            sys.modules.update(aside)


def _is_from(name: str, root: Path, provenance: Provenance) -> bool:
    """A file that was edited after this process began may have been imported before the edit."""
    file = Path(getattr(sys.modules[name], "__file__", None) or "").resolve()
    if not (file.is_file() and file.is_relative_to(root.resolve())):
        return False
    return (
        file.stat().st_ctime < psutil.Process().create_time()
        and source_digest(file) == provenance.modules[name]
    )


def _take_modules(tops: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}


def _imports_late(home: Path, paths: Iterable[str], tops: set[str]) -> str | None:
    for path in (each for each in paths if each.endswith(".py")):
        tree = ast.parse((home / path).read_bytes(), path)
        functions = [each for each in ast.walk(tree) if isinstance(each, _FUNCTIONS)]
        if any(_imports_from(node, tops) for function in functions for node in ast.walk(function)):
            return path
    return None


def _imports_from(node: ast.AST, tops: set[str]) -> bool:
    if isinstance(node, ast.ImportFrom):
        return bool(node.level) or str(node.module).partition(".")[0] in tops
    return isinstance(node, ast.Import) and any(each.name.partition(".")[0] in tops for each in node.names)
