"""Finds the work that `expcore adopt` carries over: the work that is named, or else each run's own."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from expcore.config.values import differences
from expcore.dvc.internals import LOCK, cached_files, experiment_refs
from expcore.errors import UserError
from expcore.plan.attempts import Attempt, all_attempts, attempts_of, find_attempt, other_work
from expcore.plan.run_id import RunId
from expcore.results.revisions import Revision, read_file, resolve, split_name
from expcore.runs.folder import is_run
from expcore.runs.metadata import Plan, Provenance

log = logging.getLogger("expcore")


@dataclass(frozen=True)
class SavedWork:
    """This is an attempt that has a checkpoint, or a finished output."""

    attempt: Attempt
    name: str
    provenance: Provenance
    plan: Plan

    @staticmethod
    def at(folder: Path, name: str) -> "SavedWork":
        if not Attempt(folder).has_work:
            raise UserError(f"{name} has no checkpoint, so there is nothing to adopt.")
        provenance = Provenance.read(folder)
        if provenance.plan is None:
            raise UserError(f"{name} is a script's run, not the pipeline's. Start from it with train.init.")
        return SavedWork(Attempt(folder), name, provenance, provenance.plan)

    @property
    def run(self) -> RunId:
        return RunId.from_record(self.provenance.variant, self.provenance.seed)

    @property
    def time(self) -> float:
        start = self.provenance.starts[-1]
        return datetime.fromisoformat(start.time).timestamp() + start.seconds


def named_work(name: str, runs: Sequence[RunId], scratch: Path) -> list[SavedWork]:
    """Find a run's folder, an attempt, or every seed of a DVC experiment, whether it finished or not."""
    if is_run(Path(name)):
        return [SavedWork.at(Path(name), name)]
    name, variant = split_name(name)

    def is_wanted(run: RunId) -> bool:
        return variant in (None, run.variant)

    newest = {
        each.record.run: each
        for each in all_attempts()
        if each.record.experiment == name and each.has_work and is_wanted(each.record.run)
    }
    if newest:
        return [SavedWork.at(each.folder, each.name) for each in newest.values()]
    if name in (each for each, _, _ in experiment_refs(Path.cwd())):
        revision = resolve(Path.cwd(), name)
        if found := [work for run in filter(is_wanted, runs) if (work := _cached(run, revision, scratch))]:
            return found
        raise UserError(
            f"DVC's cache holds no run of the experiment {name} for the seeds in params.yaml. "
            "Check seeds, or fetch its runs with `dvc exp pull`."
        )
    attempt = find_attempt(name)
    return [SavedWork.at(attempt.folder, attempt.name)]


def latest_work(plan: Plan, run: RunId, scratch: Path) -> SavedWork | None:
    """Choose the workspace's own work whose params are nearest to today's, and the newest of those.

    A queued or temporary experiment's work is taken only if there is no other, and it has today's params.
    """
    own_work = [*filter(None, [_recorded(run, scratch)])]
    trials: list[SavedWork] = []
    for attempt in other_work(plan, run):
        if not attempt.live:
            (trials if attempt.record.ran_in_copy else own_work).append(
                SavedWork.at(attempt.folder, attempt.name)
            )
    found = own_work or [work for work in trials if work.plan.config == plan.config]
    latest = min(
        found, key=lambda work: (len(differences(work.plan.config, plan.config)), -work.time), default=None
    )
    for work in trials:
        if work is not latest and (latest is None or work.time > latest.time):
            experiment = work.attempt.record.experiment
            log.info(
                "Passing over the experiment %s. To take its work, run `expcore adopt %s`.",
                experiment,
                work.name,
            )
    if latest is None:
        log.info("Run %s has no earlier work of its own.", run)
        return None
    if latest.plan.fingerprint == plan.fingerprint and latest.attempt.finished:
        log.info("Run %s is already trained with today's inputs.", run)
        return None
    # A run that began after the edit, and was stopped to adopt, gives way. One that is ahead does not.
    if (own := Attempt.of(plan, run)).has_work:
        ancestors = [each.fingerprint for each in Provenance.read(own.folder).adopted]
        if own.step > latest.attempt.step or latest.plan.fingerprint in ancestors:
            log.info(
                "Run %s already has the attempt %s for today's inputs, at step %d.",
                run,
                own.name,
                own.step,
            )
            return None
    for attempt in attempts_of(run):
        if not attempt.has_work and attempt.updated > latest.time:
            log.warning("Passing over the newer attempt %s, which has no checkpoint.", attempt.name)
    return latest


def _recorded(run: RunId, scratch: Path) -> SavedWork | None:
    """Find the finished output. If a run that began since has deleted it, DVC's cache may still have it."""
    if is_run(run.train_folder):
        return SavedWork.at(run.train_folder, run.train_folder.as_posix())
    return _cached(run, Revision("DVC's cache"), scratch)


def _cached(run: RunId, revision: Revision, scratch: Path) -> SavedWork | None:
    copy = scratch / (revision.commit or "")
    with suppress(OSError, UserError):
        lock = read_file(Path.cwd(), revision, LOCK)
        for path, content in cached_files(Path.cwd(), lock, run.train_folder):
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(content, copy / path)
        return SavedWork.at(copy / run.train_folder, f"{run.train_folder.as_posix()} in {revision.name}")
    return None
