"""Finds the trained runs that a run builds on, links them into its attempt, and notices when they change.

A plan has its parents' fingerprints, and a run's record the digests of their weights. The two differ in
that a parent can be trained again, under one plan, to other bytes.

If DVC has not reached a parent, the child's stage trains it first. DVC cannot see a parent with its old plan
and other bytes, so the parent's stage, summarize or `expcore repro` takes the child out of dvc.lock and the
run cache.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from expcore.config.targets import reordered
from expcore.dvc.internals import forget_stages
from expcore.errors import UserError
from expcore.plan import chain
from expcore.plan.attempts import START, Attempt, PlannedRun
from expcore.plan.graph import parent_runs, parents_of, rebuilt_parents
from expcore.plan.inputs import Inputs
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, TRAIN, RunId, Stage
from expcore.runs.folder import copy_files
from expcore.runs.metadata import Parent, Provenance, RunStatus
from expcore.util.atomic import remove, writing
from expcore.util.layout import HISTORY, PARENTS, TO_LOAD

log = logging.getLogger("expcore")


def find_trained(inputs: Inputs, run: RunId) -> Path | None:
    """Return the folder in which a run is trained from these inputs: under runs/, or its attempt."""
    stored = inputs.project.root / run.train_folder
    # The attempt may be moving into runs/ just now, so that is tried again.
    folders = (stored, Attempt.of(inputs.plan, run).folder, stored)
    return next((folder for folder in folders if is_trained(inputs, run.seed, folder)), None)


def is_trained(inputs: Inputs, seed: int, folder: Path) -> bool:
    """Tell whether a folder has a finished run of these inputs, on its parents' current weights."""
    with suppress(UserError):
        provenance = Provenance.read(folder)
        return (
            RunStatus.read(folder).status == "finished"
            and inputs.matches(provenance.plan)
            and not reordered(provenance.key_orders or {}, inputs.project.params.training())
            and changed_parent(inputs, seed, TRAIN, provenance.parents) is None
        )
    return False


def changed_parent(inputs: Inputs, seed: int, stage: Stage, used: Mapping[str, Parent]) -> RunId | None:
    """Return a parent that is not the one `used`. One that is not on hand does not count."""
    for name, run in parent_runs(inputs.project, seed, stage).items():
        if name not in used or used[name].seed != run.seed:
            return run
        folder = find_trained(inputs.parents[name], run)
        if folder and not is_same_parent(used[name], folder):
            return run
    return None


def is_same_parent(used: Parent, folder: Path) -> bool:
    """Tell whether the run in `folder` has the weights, and any history, that a child has `used`."""
    return used.is_same(describe_parent(folder, whole=bool(used.history)))


def describe_parent(folder: Path, *, whole: bool = False) -> Parent:
    """Identify a trained run by its weights, and also by its history if its `whole` state is used."""
    provenance = Provenance.read(folder)
    assert provenance.plan is not None
    return Parent(
        seed=provenance.seed,
        plan=provenance.plan.fingerprint,
        weights=provenance.weights or chain.weights_digest(folder),
        history=chain.file_sha256(folder / HISTORY) if whole else None,
        ancestors=chain.ancestor_weights(provenance.parents),
        adopted=provenance.inexact_adoptions,
    )


def link_parents(run: PlannedRun, stage: Stage, folder: Path) -> dict[str, Path]:
    """Link the stage's parents into `folder`, where no later change to them reaches, and return their places.

    Those from which the task is built again become part of a trained run, so that it loads by itself.
    """
    linked, train, kept = {}, run.project.params.train, [*rebuilt_parents(run.project, stage)]
    if train.save == "trainable" and train.init and train.init.parent:
        kept.append(train.init.parent)
    for name, parent in parent_runs(run.project, run.id.seed, stage).items():
        if run.parents is None or name in run.parents:
            linked[name] = folder / (PARENTS if name in kept else START) / name
            try:
                _link(run, parent, linked[name])
            except UserError:  # Its attempt may have been recorded, and removed, meanwhile.
                _link(run, parent, linked[name])
    return linked


def describe_parents(project: Project, folders: Mapping[str, Path]) -> dict[str, Parent]:
    continued = project.params.train.continue_from
    return {name: describe_parent(folder, whole=name == continued) for name, folder in folders.items()}


def outdated_stages(project: Project) -> dict[str, RunId]:
    """Map each stage whose output in runs/ is built on earlier weights of a parent to that parent."""
    found: dict[str, RunId] = {}
    for configuration in project.configurations:
        for stage in (TRAIN, EVALUATE):
            for run in configuration.runs if parents_of(configuration, stage) else ():
                for name, used in _stored_parents(project.root, run, stage).items():
                    parent = RunId(variant=name, seed=used.seed)
                    with suppress(UserError):
                        now = describe_parent(project.root / parent.train_folder, whole=bool(used.history))
                        if now.plan == used.plan and (
                            parent.stage_name(TRAIN) in found or not used.is_same(now)
                        ):
                            found[run.stage_name(stage)] = parent
    return found


def forget_outdated(project: Project) -> bool:
    """Make DVC run again what is built on earlier weights of a parent. Return whether that is news to it."""
    outdated = outdated_stages(project)
    forgotten = forget_stages(project.root, outdated) if outdated else []
    for name in forgotten:
        log.info("%s is stale, since run %s has been trained again, to other weights.", name, outdated[name])
    return bool(forgotten)


def _stored_parents(root: Path, run: RunId, stage: Stage) -> Mapping[str, Parent]:
    with suppress(UserError):
        if stage == TRAIN:
            return Provenance.read(root / run.train_folder).parents
        return chain.EvaluationRecord.read(root / run.eval_folder).parents or {}
    return {}


def _link(run: PlannedRun, parent: RunId, destination: Path) -> None:
    name = parent.variant
    source = run.parents[name] if run.parents else find_trained(run.inputs.parents[name], parent)
    if source is None:
        raise UserError(f"Run {run.id} builds on run {parent}, which is not trained. Run `dvc repro`.")
    files, is_whole = Attempt(source).outputs(), name == run.project.params.train.continue_from
    with writing(destination):
        remove(destination)
    copy_files({path: files[path] for path in files if is_whole or path.startswith(TO_LOAD)}, destination)
    chain.require_weights(parent, Provenance.read(destination), chain.weights_digest(destination))
