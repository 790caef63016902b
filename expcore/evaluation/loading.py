"""Loads a finished run's task or data in this process, with the code and the files that the run had."""

import ast
import hashlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType

import psutil
import torch

from expcore.config.schema import TrainingParams
from expcore.config.values import leaves, load_config
from expcore.data.datasets import Data
from expcore.dvc.checkout import check_out_until_exit
from expcore.errors import UserError, listing
from expcore.plan.digests import drop_stale_bytecode
from expcore.plan.inputs import edited_inputs
from expcore.plan.packages import PIN
from expcore.plan.reach import possible_digests
from expcore.plan.run_id import RunId
from expcore.plan.stage_watch import require_same_variables
from expcore.runs.factories import build_data, recorded_info, require_same_data
from expcore.runs.metadata import Plan, Provenance, TaskRecord
from expcore.runs.modules import MAIN, source_digest
from expcore.runs.run import Run
from expcore.runs.trained import restore_task, stored_params, using_parents
from expcore.task import Task
from expcore.util.executed import recording_reads
from expcore.util.git import git, git_bytes, git_names
from expcore.util.layout import CONFIG, WEIGHTS, stored_parents
from expcore.util.paths import overlaps, within, within_any
from expcore.util.randomness import random_state, set_random_state
from expcore.util.secrets import contains_hidden, recordable_value

log = logging.getLogger("expcore")

_NOT_THE_USERS = ("expcore", "stages", PIN)


@dataclass(frozen=True)
class RunSource:
    """The revision that a run belongs to, which supplies its files where the workspace has other ones."""

    root: Path
    name: str
    commit: str | None
    """None for the workspace, which falls back on HEAD."""
    fix: str
    """What the user can do if neither has the files."""

    def tree_with(self, plan: Plan, paths: list[str], what: str, data_path: str | None = None) -> Path:
        """Return the workspace, or else a checkout of the commit, if its `paths` are as the plan has them."""
        if not (edited := edited_inputs(self.root, plan, paths, data_path)):
            return self.root
        commit = self.commit or git("rev-parse", "HEAD", cwd=self.root) or "HEAD"
        stored = git_names("ls-tree", "-r", "-z", "--name-only", commit, cwd=self.root)
        if all(overlaps(path, stored) for path in edited):  # A checkout has no file that git ignores.
            with suppress(UserError):
                if not edited_inputs(tree := check_out_until_exit(self.root, commit), plan, paths, data_path):
                    return tree
        problem = f"The {what} of {self.name} is not on hand: {listing(edited)} has changed since it ran."
        raise UserError(f"{problem} {self.fix}")

    def code(self, plan: Plan, provenance: Provenance) -> tuple[Path, set[str]]:
        """Return the folder with the run's code, and the top-level packages to import afresh from it."""
        paths = [path for path in plan.inputs if path.endswith(".py") or within(path, plan.config["code"])]
        paths = [path for path in paths if not within_any(path, _NOT_THE_USERS)]
        home, names = self.tree_with(plan, paths, "code"), provenance.modules.keys() - MAIN
        tops = {name.partition(".")[0] for name in names} - set(_NOT_THE_USERS)
        if home == self.root:
            # The caller's own modules serve if they are the run's, so that `isinstance` and pickling work.
            is_current = all(_is_from(name, home, provenance) for name in names & sys.modules.keys())
            return home, set() if is_current else tops
        for path in paths:
            if path.endswith(".py") and _imports_late(home / path, tops):
                raise UserError(
                    f"{path} imports a module of the project inside a function, which would later get the "
                    f"current code in place of that of {self.name}. Check that revision out, and load it in "
                    "a new process."
                )
        return home, tops


def load(folder: str | os.PathLike[str], *, device: str | torch.device = "cpu", anyway: bool = False) -> Task:
    """Load the trained task of a run such as runs/train/0, in eval mode, with `task.data.info` restored.

    It imports the classes that the run's config.yaml names, so load only runs whose config you trust.
    Unless `anyway` is set, it refuses if their code has changed since, other than by additions, or a file or
    an environment variable that they read.
    """
    return load_task(Path(folder), device, anyway=anyway)


def load_task(
    folder: Path, device: str | torch.device, source: RunSource | None = None, *, anyway: bool = False
) -> Task:
    """Load a run's task with the code of `source`, or by default of the project that the folder lies in."""
    if not (folder / WEIGHTS).exists():
        raise UserError(
            f"{folder} contains no trained run: it has no {WEIGHTS}. "
            "Give a folder such as runs/train/0, after `dvc repro` or `dvc pull`."
        )
    run = Run(folder.absolute(), read_only=True, device=device)
    params = stored_params(folder)
    secrets = [key for key, value in leaves(run.config) if contains_hidden(value)]
    if hidden := [key for key in secrets if key.startswith(("model", "task"))]:
        log.warning("%s was hidden as a secret, so its target's own default is used.", listing(hidden))
    provenance, afresh, top = Provenance.read(folder), set[str](), None
    home = next((parent for parent in folder.resolve().parents if (parent / params.code).exists()), None)
    if source and (plan := provenance.plan):
        top = source.tree_with(plan, _named_inputs(plan, source.root), "model's input")
        home, afresh = source.code(plan, provenance)
    project, origin = home or Path.cwd(), _origin(folder, provenance)
    with _importing(project, params, provenance, afresh), chdir(top) if top else nullcontext():
        try:
            with recording_reads() as (files, variables):
                try:
                    task = restore_task(run, params, str(folder / CONFIG), project)
                finally:  # Each of these is the real cause of whatever else went wrong.
                    files, variables = set(files), set(variables)
                    _require_own_code(folder, home, provenance)
                    if not anyway:
                        _require_same_reads(project, provenance, files, variables)
        except UserError as error:
            raise UserError(f"{error} {origin}") from error
        except Exception as error:
            error.add_note(origin)
            raise
        if changed := _changed_modules(provenance):
            message = f"The code has changed since this run: {listing(changed)}. {origin}"
            if not (anyway or all(_was_only_added_to(name, provenance) for name in changed)):
                raise UserError(
                    f"{message} The task could give other outputs than it was scored on. Load it with its "
                    "own code through `expcore.Experiment(COMMIT).load()`, or pass anyway=True to "
                    "`expcore.load`."
                )
            log.warning("%s", message)
    usual = [params.code, *_NOT_THE_USERS]
    has_others = not all(within_any(path, usual) for path in _code_files(provenance))
    if has_others and source is None and str(project) not in sys.path:
        sys.path.append(str(project))  # The task may import another top-level package when it is called.
    return task


def load_data(folder: Path, source: RunSource) -> Data:
    """Build a run's splits again, with the code and the files of `source`."""
    provenance, config = Provenance.read(folder), load_config(folder / CONFIG)
    if hidden := [key for key, value in leaves(config) if key.startswith("data.") and contains_hidden(value)]:
        raise UserError(
            f"{listing(hidden)} was hidden as a secret, so the data of {source.name} cannot be built."
        )
    params, plan = stored_params(folder), provenance.plan
    assert plan is not None
    if params.data is None:
        raise UserError(f"{source.name} has no data: its task makes its own.")
    not_data = [*_NOT_THE_USERS, params.code, *filter(None, [params.train.init_folder])]
    inputs = [path for path in plan.inputs if not path.endswith(".py") and not within_any(path, not_data)]
    top = source.tree_with(plan, inputs, "data", params.data.path)
    home, afresh = source.code(plan, provenance)
    # A dataset may open its files long after this has left that folder.
    spec = params.data.model_copy(update={"path": (top / params.data.path).as_posix()})
    parents = using_parents(stored_parents(folder.absolute()), torch.device("cpu"))
    with _importing(home, params, provenance, afresh), chdir(top), parents:
        data = build_data(params.model_copy(update={"data": spec}), provenance.seed)
    record = TaskRecord.read(folder)
    # A data function that puts its path into `info` got a relative one in training.
    data.info = dict(data.info)
    for name, recorded in recorded_info(record).items():
        if name in data.info and repr(data.info[name]).replace(f"{top.as_posix()}/", "") == repr(recorded):
            data.info[name] = recorded
    require_same_data(data, record, params)
    return data


@contextmanager
def _importing(
    home: Path, params: TrainingParams, provenance: Provenance, afresh: set[str]
) -> Iterator[None]:
    """Let the block import from `home`. The caller keeps its random state, and its packages in `afresh`."""
    drop_stale_bytecode([*(home / params.code).rglob("*.py"), *map(home.joinpath, _code_files(provenance))])
    state, modules = random_state(), _take_modules(afresh)
    # It goes first, as in a stage: an editable install of expcore puts another `project` on the path.
    sys.path.insert(0, str(home))
    invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(home))
        _take_modules(afresh)
        sys.modules.update(modules)
        set_random_state(state)


def _code_files(provenance: Provenance) -> list[str]:
    return [path for path in provenance.plan.inputs if path.endswith(".py")] if provenance.plan else []


def _is_from(name: str, root: Path, provenance: Provenance) -> bool:
    """Tell whether an imported module is surely the run's. An edit since this process began casts doubt."""
    file = Path(getattr(sys.modules[name], "__file__", None) or "").resolve()
    if not (file.is_file() and file.is_relative_to(root.resolve())):
        return False
    is_older = file.stat().st_ctime < psutil.Process().create_time()
    return is_older and source_digest(file) == provenance.modules[name]


def _take_modules(tops: set[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}


def _imports_late(file: Path, tops: set[str]) -> bool:
    """Tell whether a function in the file imports from one of the packages `tops`."""
    nodes = ast.walk(ast.parse(file.read_bytes(), file))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    return any(_imports_from(node, tops) for function in functions for node in ast.walk(function))


def _imports_from(node: ast.AST, tops: set[str]) -> bool:
    if isinstance(node, ast.ImportFrom):
        return bool(node.level) or str(node.module).partition(".")[0] in tops
    return isinstance(node, ast.Import) and any(alias.name.partition(".")[0] in tops for alias in node.names)


def _require_own_code(folder: Path, home: Path | None, provenance: Provenance) -> None:
    """Refuse a module that differs from the run's because it was imported from another project."""
    for name in _changed_modules(provenance):
        used = Path(str(sys.modules[name].__file__)).resolve()
        if home is None:
            commit = (provenance.git and provenance.git.commit) or ""
            if git("cat-file", "-e", commit, cwd=used.parent) is None:
                raise UserError(
                    f"{folder} lies in no project, and {used} is not the {name} that it was trained with. "
                    "Move the run into its own project, and load it from there."
                )
            continue
        own = home.joinpath(*name.split("."))
        own = own / "__init__.py" if used.name == "__init__.py" else own.with_suffix(".py")
        if own.is_file() and own.read_bytes() != used.read_bytes():
            raise UserError(
                f"This process has already imported {name} from {used}, which is another project's code. "
                f"Load {folder} in a new process, or restart the notebook's kernel."
            )


def _named_inputs(plan: Plan, root: Path) -> list[str]:
    """List the plan's files that the arguments of the model or the task name, and that `root` has."""
    arguments = leaves({key: plan.config.get(key) for key in ("model", "task")})
    named = [
        Path(value).as_posix() for key, value in arguments if ".params." in key and isinstance(value, str)
    ]
    named = [path for path in named if path != "." and os.path.lexists(root / path)]
    return [path for path in plan.inputs if not path.endswith(".py") and within_any(path, named)]


def _require_same_reads(home: Path, provenance: Provenance, files: set[str], variables: set[str]) -> None:
    """Refuse a task that was built from other files or variables than the run's."""
    now = {name: [recordable_value(name, os.environ.get(name))] for name in variables}
    require_same_variables(provenance.variables, now, RunId.from_record(provenance.variant, provenance.seed))
    if (plan := provenance.plan) is None:
        return
    for root in dict.fromkeys([Path.cwd(), home]):
        opened = {Path(os.path.relpath(file, root)).as_posix() for file in files}
        read = [path for path in plan.inputs if path in opened and not path.endswith(".py")]
        named = _named_inputs(plan, root) if root == Path.cwd() else []
        if edited := edited_inputs(root, plan, dict.fromkeys(read + named)):
            raise UserError(
                f"The task is built from {listing(edited)}, which has changed since this run. Restore it, or "
                "pass anyway=True to `expcore.load`."
            )


def _changed_modules(provenance: Provenance) -> list[str]:
    """List the run's modules that this process has with other content and another syntax tree."""
    inputs, changed = provenance.plan.inputs if provenance.plan else {}, []
    for name, digest in provenance.modules.items():
        file, stem = getattr(sys.modules.get(name), "__file__", None), name.replace(".", "/")
        if file and name not in MAIN and source_digest(Path(file)) != digest:
            planned = {inputs.get(f"{stem}.py"), inputs.get(f"{stem}/__init__.py")}
            if planned.isdisjoint(possible_digests(Path(file))):
                changed.append(name)
    return changed


def _was_only_added_to(name: str, provenance: Provenance) -> bool:
    """Tell whether a module only gained definitions since the run's commit, if that has the run's version."""
    file, commit = Path(str(sys.modules[name].__file__)), provenance.git and provenance.git.commit
    old = git_bytes("show", f"{commit}:./{file.name}", cwd=file.parent) if commit else None
    if old is None or hashlib.sha256(old).hexdigest() != provenance.modules[name]:
        return False
    return only_adds(old, file.read_bytes())


def only_adds(old: bytes, new: bytes) -> bool:
    """Return whether `new` is `old` with imports, functions, classes or constants under unused names."""
    try:
        before, after = ast.parse(old), ast.parse(new)
    except SyntaxError:
        return False
    used = {node.id for node in ast.walk(before) if isinstance(node, ast.Name)}
    used.update(name for statement in before.body for name in _defined(statement))
    left = list(map(ast.dump, before.body))
    for statement in after.body:
        if left and ast.dump(statement) == left[0]:
            del left[0]
        elif not (names := _defined(statement)) or used & names:
            return False
    return not left


def _defined(statement: ast.stmt) -> set[str]:
    """Return the names that a plain definition binds. Any other statement gives none."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return set() if any(isinstance(node, ast.Call) for node in ast.walk(value)) else {name}
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases) if aliases[0].name != "*":
            return {alias.asname or alias.name for alias in aliases}
    return set()


def _origin(folder: Path, provenance: Provenance) -> str:
    """Say which commit or experiment the run came from."""
    start = provenance.starts[-1] if provenance.starts else None
    if start is None or start.git is None or start.git.commit is None:
        return "The run was made outside any git commit."
    if start.experiment:
        return f"The run is the experiment {start.experiment} on commit {start.git.commit}."
    patch = f", with {folder / start.patch}" if start.patch else ""
    return f"The run was made at commit {start.git.commit}{patch}."
