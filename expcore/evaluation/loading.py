"""Rebuilds a finished run's task from its folder alone."""

import hashlib
import logging
import os
import sys
from pathlib import Path

import torch

from expcore.checkpoint.matching import load_weights
from expcore.checkpoint.weights import read_weights
from expcore.config.params import validate
from expcore.config.schema import TrainingParams
from expcore.config.values import leaves, thaw
from expcore.data.datasets import Data
from expcore.errors import UserError, listing
from expcore.evaluation.additions import only_adds
from expcore.plan.digests import drop_stale_bytecode
from expcore.plan.inputs import edited_inputs
from expcore.plan.reach import possible_digests
from expcore.plan.run_id import RunId
from expcore.plan.stage_watch import require_same_variables
from expcore.runs.factories import apply_init, build_task, recorded_info
from expcore.runs.metadata import Plan, Provenance, TaskRecord
from expcore.runs.modules import MAIN, source_digest
from expcore.runs.run import Run
from expcore.task import Task
from expcore.util.executed import recording_reads
from expcore.util.git import git, git_bytes
from expcore.util.layout import CONFIG, WEIGHTS
from expcore.util.paths import within_any
from expcore.util.randomness import random_state, reseed, set_random_state
from expcore.util.secrets import contains_hidden, recordable_value, without_hidden

log = logging.getLogger("expcore")


def load(folder: str | os.PathLike[str], *, device: str | torch.device = "cpu", anyway: bool = False) -> Task:
    """Load the trained task of a run such as runs/train/0, in eval mode, with `task.data.info` restored.

    It imports the classes that the run's config.yaml names, so load only runs whose config you trust.
    Unless `anyway` is set, it refuses if their code has changed since, other than by additions, or a file or
    an environment variable that they read.
    """
    return load_task(Path(folder), device, None, anyway=anyway)


def load_task(folder: Path, device: str | torch.device, home: Path | None, *, anyway: bool = False) -> Task:
    """The code comes from the project in `home`, or by default from the one that the folder lies in."""
    if not (folder / WEIGHTS).exists():
        raise UserError(
            f"{folder} holds no trained run: it has no {WEIGHTS}. "
            "Give a folder such as runs/train/0, after `dvc repro` or `dvc pull`."
        )
    run = Run(folder, read_only=True, device=device)
    params = validate(TrainingParams, without_hidden(thaw(run.config)), str(folder / CONFIG))
    secrets = [key for key, value in leaves(run.config) if contains_hidden(value)]
    if hidden := [key for key in secrets if key.startswith(("model", "task"))]:
        log.warning("%s was hidden as a secret, so its target's own default is used.", listing(hidden))
    provenance = Provenance.read(folder)
    home = home or next(
        (parent for parent in folder.resolve().parents if (parent / params.code).exists()), None
    )
    callers, project = random_state(), str(home or Path.cwd())
    others = [Path(project, path) for path in (provenance.plan.inputs if provenance.plan else ())]
    drop_stale_bytecode(
        [*Path(project, params.code).rglob("*.py"), *(path for path in others if path.suffix == ".py")]
    )
    # It goes first, as in a stage: an editable install of expcore puts another `project` on the path.
    sys.path.insert(0, project)
    try:
        with recording_reads() as (files, variables):
            try:
                task = restore_task(run, params, str(folder / CONFIG), Path(project))
            finally:  # Each of these is the real cause of whatever else went wrong.
                files, variables = set(files), set(variables)
                _require_own_code(folder, home, provenance)
                if not anyway:
                    _require_same_reads(Path(project), provenance, files, variables)
    except UserError as error:
        raise UserError(f"{error} {_origin(folder, provenance)}") from error
    except Exception as error:
        error.add_note(_origin(folder, provenance))
        raise
    finally:
        sys.path.remove(project)
        if project not in sys.path and _has_other_packages(provenance, params.code):
            sys.path.append(project)  # The task may import another top-level package when it is called.
        set_random_state(callers)
    if changed := _changed_modules(provenance):
        message = f"The code has changed since this run: {listing(changed)}. {_origin(folder, provenance)}"
        if not (anyway or all(_was_only_added_to(name, provenance) for name in changed)):
            raise UserError(
                f"{message} The task could give other outputs than it was scored on. Load it with its own "
                "code through `expcore.Experiment(COMMIT).load()`, or pass anyway=True to `expcore.load`."
            )
        log.warning("%s", message)
    return task


def restore_task(run: Run, params: TrainingParams, file: str = "params.yaml", root: Path = Path()) -> Task:
    record = TaskRecord.read(run.folder)
    # Whatever is random but not in the state dict must come out as it did in training.
    reseed(run.seed, "build", device=run.device)
    info = recorded_info(record)
    task = build_task(params, info, record.total_steps, file)
    weights = read_weights(run.folder / WEIGHTS)
    if params.train.save == "trainable":
        apply_init(task, params.train, run.seed, root)
    load_weights(task, weights, source=str(run.folder / WEIGHTS))
    provenance = Provenance.read(run.folder)
    task.run, task.data, task.split = run, Data(train=(), info=info), "test"
    task.step = provenance.best.step if provenance.best else provenance.steps or 0
    return task.to(run.device).eval()


def _require_own_code(folder: Path, home: Path | None, provenance: Provenance) -> None:
    """Refuse a module that differs from the run's, unless it is the run's own project that has edited it."""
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


def named_inputs(plan: Plan, root: Path) -> list[str]:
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
        named = named_inputs(plan, root) if root == Path.cwd() else []
        if edited := edited_inputs(root, plan, dict.fromkeys(read + named)):
            raise UserError(
                f"The task is built from {listing(edited)}, which has changed since this run. Restore it, or "
                "pass anyway=True to `expcore.load`."
            )


def _has_other_packages(provenance: Provenance, code: str) -> bool:
    paths = provenance.plan.inputs if provenance.plan else ()
    return any(
        path.endswith(".py") and not path.startswith((f"{code}/", "stages/", "expcore/")) for path in paths
    )


def _changed_modules(provenance: Provenance) -> list[str]:
    changed = []
    for name, digest in provenance.modules.items():
        file = getattr(sys.modules.get(name), "__file__", None)
        if (
            file
            and name not in MAIN
            and source_digest(Path(file)) != digest
            and not _means_the_same(name, Path(file), provenance)
        ):
            changed.append(name)
    return changed


def _was_only_added_to(name: str, provenance: Provenance) -> bool:
    """Compare with the run's commit, which holds its module unless that had uncommitted edits."""
    file, commit = Path(str(sys.modules[name].__file__)), provenance.git and provenance.git.commit
    old = git_bytes("show", f"{commit}:./{file.name}", cwd=file.parent) if commit else None
    if old is None or hashlib.sha256(old).hexdigest() != provenance.modules[name]:
        return False
    return only_adds(old, file.read_bytes())


def _means_the_same(name: str, file: Path, provenance: Provenance) -> bool:
    inputs, stem = provenance.plan.inputs if provenance.plan else {}, name.replace(".", "/")
    planned = {inputs.get(f"{stem}.py"), inputs.get(f"{stem}/__init__.py")}
    return not planned.isdisjoint(possible_digests(file))


def _origin(folder: Path, provenance: Provenance) -> str:
    start = provenance.starts[-1]
    if start.git is None or start.git.commit is None:
        return "The run was made outside any git commit."
    if start.experiment:
        return f"The run is the experiment {start.experiment} on commit {start.git.commit}."
    patch = f", with {folder / start.patch}" if start.patch else ""
    return f"The run was made at commit {start.git.commit}{patch}."
