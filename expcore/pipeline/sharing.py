"""Fills an attempt with an equal run that is already trained, in place of training it again.

A variant's own seeds are in its plan.json, outside the fingerprint. A change to them thus reruns every seed's
stage, which takes an unchanged run from the cache here.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from expcore.config.targets import key_orders
from expcore.dvc.internals import (
    STAGE,
    files_in_cache,
    is_locked_to,
    is_stage_forced,
    locked_output,
    read_lock,
)
from expcore.errors import UserError
from expcore.pipeline.scripts import is_shipped
from expcore.plan import chain
from expcore.plan.attempts import Attempt, PlannedRun
from expcore.plan.inputs import Inputs
from expcore.plan.parents import find_trained, is_trained
from expcore.plan.project import Project
from expcore.plan.run_id import PLANS, TRAIN, RunId, training_plan_folder
from expcore.runs.folder import Files, copy_files, write_status
from expcore.runs.metadata import Plan, Provenance
from expcore.util.layout import PROVENANCE, STATUS
from expcore.util.records import read_json

EQUAL = PLANS / "equal.json"
"""The file in which prepare-run lists the configurations that share their runs."""


def equal_trainings(inputs: Iterable[Inputs]) -> dict[str, list[str]]:
    """Map each configuration to the earlier ones that train alike, if it has any."""
    groups: dict[str, list[str]] = {}
    for own in inputs:
        orders = key_orders(own.project.params.training(), lambda target: True)
        groups.setdefault(f"{own.plan.fingerprint} {sorted(orders.items())}", []).append(own.project.variant)
    return {name: names[:place] for names in groups.values() for place, name in enumerate(names) if place}


def read_equal(root: Path) -> dict[str, list[str]]:
    return dict(read_json(root / EQUAL)) if (root / EQUAL).exists() else {}


def equal_run(project: Project, seed: int, equal: Mapping[str, list[str]]) -> RunId | None:
    """Return the first run that trains like this one. A script of the user's own may tell the two apart."""
    for name in equal.get(project.variant, ()):
        other = project.select(name)
        if seed in other.params.seeds and is_shipped(other, TRAIN) and is_shipped(project, TRAIN):
            return RunId(variant=name, seed=seed)
    return None


def take_equal_run(run: PlannedRun) -> bool:
    """Finish a begun attempt from a run of the same plan, and return whether there was one."""
    for files, origin in _equal_runs(run):
        with suppress(UserError):  # Another process may move or remove it.
            _take(run, files)
            logging.getLogger("expcore").info("Run %s needs no training: it equals %s.", run.id, origin)
            return True
        run.attempt.clear()
    return False


def _equal_runs(run: PlannedRun) -> Iterator[tuple[Files, str]]:
    other = equal_run(run.project, run.id.seed, read_equal(run.project.root))
    if other and (folder := find_trained(run.inputs, other)):
        yield Attempt(folder).outputs(), f"run {other}"
    files = _last_recorded(run)
    with TemporaryDirectory() as scratch, suppress(UserError, KeyError):
        records = copy_files({name: files[name] for name in (STATUS, PROVENANCE)}, Path(scratch))
        if is_trained(run.inputs, run.id.seed, records):
            yield files, "the one in DVC's cache"


def _last_recorded(run: PlannedRun) -> Files:
    """List the cached files of the run in dvc.lock, unless the user has asked to train it again.

    DVC reruns every seed's stage when plan.json changes, though new seeds leave most runs as they are.
    """
    root, stage, variant = run.project.root, run.id.stage_name(TRAIN), run.id.variant
    stored = root / run.id.train_folder
    if stored.exists() and not is_trained(run.inputs, run.id.seed, stored):
        return {}
    lock, plan = read_lock(root), root / training_plan_folder(variant) / Plan.FILE
    is_forced = os.environ.get(STAGE, "").rpartition(":")[2] == stage and is_locked_to(lock, stage, plan)
    is_forced |= is_stage_forced()
    if is_forced or not (
        run.project.stage(TRAIN.name_for(variant)).is_plain and locked_output(lock, stage)[0]
    ):
        return {}
    return files_in_cache(root, lock, run.id.train_folder)


def _take(run: PlannedRun, files: Files) -> None:
    folder = copy_files({name: path for name, path in files.items() if name != STATUS}, run.attempt.folder)
    provenance = Provenance.read(folder)
    chain.require_weights(run.id, provenance, chain.weights_digest(folder))
    if provenance.variant != run.id.recorded_variant:
        provenance.model_copy(update={"variant": run.id.variant}).write(folder)
    run.attempt.update(threads=provenance.environment["threads"])
    write_status(folder, "finished", provenance.steps or 0)
