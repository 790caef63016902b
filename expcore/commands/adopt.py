"""`expcore adopt` copies saved work into the attempt that the current params, code and data continue."""

import logging
import tempfile
from collections.abc import Container, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from expcore.commands.attempts import find_attempt
from expcore.config.edges import changes_beyond_length
from expcore.config.values import diff, differences, flatten
from expcore.dvc.internals import LOCK, experiment_refs, files_in_cache
from expcore.errors import Stopped, UserError
from expcore.launch.process import import_torch, thread_count
from expcore.pipeline.checks import check_project
from expcore.plan.attempts import (
    NOTES,
    Attempt,
    PlannedRun,
    all_attempts,
    attempt_records,
    attempts_of,
    other_work,
)
from expcore.plan.graph import parent_runs
from expcore.plan.inputs import all_inputs, describe_changes
from expcore.plan.parents import find_trained, is_same_parent, link_parents
from expcore.plan.project import Project
from expcore.plan.run_id import TRAIN, WORKSPACE, RunId, RunName
from expcore.results.revisions import Revision, read_file, resolve
from expcore.runs.folder import copy_files, is_run
from expcore.runs.metadata import Adoption, Plan, Provenance, TaskRecord
from expcore.runs.stopping import Stopper
from expcore.util.atomic import remove, writing
from expcore.util.written import loading

log = logging.getLogger("expcore")
_SPREADING = ("train.processes", "train.shard", "train.micro_batches")
"""The keys that say how a step is spread over processes and passes. They leave a model's score as it is."""
_LEAK = (
    "so the held-out splits may now hold examples that it was trained on. Run `dvc repro` to train from the "
    "start. With --anyway it is adopted, and its results are marked and get no verdict."
)


@dataclass(frozen=True)
class SavedWork:
    """An attempt that has a checkpoint, or a finished output."""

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


def adopt(names: Sequence[str], *, anyway: bool = False) -> None:
    """Adopt the named work, or else each run's own. Work on other data needs `anyway`."""
    project = Project.here()
    check_project(project)
    planned: dict[RunId, PlannedRun] = {}
    for inputs in all_inputs(project).values():
        for name in inputs.project.runs:
            planned[name] = PlannedRun(name, inputs.project, inputs, Attempt.of(inputs.plan, name))
    with tempfile.TemporaryDirectory() as scratch:
        chosen = [work for name in names or [WORKSPACE] for work in _named_work(name, planned, Path(scratch))]
        for work in chosen:
            if work.run not in planned:
                key = "seeds" if work.run.seed not in project.params.seeds else "variants"
                raise UserError(
                    f"{work.name} trained run {work.run}, which params.yaml does not list. Add it to {key}."
                )
            if not anyway and _data_of(work.plan) != _data_of(planned[work.run].inputs.plan):
                raise UserError(f"The data or its params have changed since {work.name}, {_LEAK}")
        changing: set[RunId] = set()  # the runs that will end in other weights than their children used
        for work in sorted(chosen, key=lambda work: list(planned).index(work.run)):
            run = planned[work.run]
            if parent := _lost_parent(run, work, changing):
                log.info("Run %s trains again, since it needs the new weights of run %s.", run.id, parent)
            if parent or _adopt(run, work, anyway):
                changing.add(run.id)
    log.info("Run `dvc repro` to continue." if chosen else "There is nothing to adopt.")


def _lost_parent(run: PlannedRun, work: SavedWork, changing: Container[RunId]) -> RunId | None:
    """Return a parent whose weights will not be those that the work has used, if that is known already."""
    for name, parent in parent_runs(run.project, run.id.seed, TRAIN).items():
        used, folder = work.provenance.parents.get(name), find_trained(run.inputs.parents[name], parent)
        if folder and used and not is_same_parent(used, folder):
            return parent
        if parent in changing or not (folder or used):
            return parent
    return None


def _adopt(run: PlannedRun, work: SavedWork, anyway: bool) -> bool:
    """Make the work the run's attempt, through a draft folder. Return whether it has steps left."""
    target, plan = run.attempt, run.inputs.plan
    if work.attempt.folder.resolve() == target.folder.resolve():
        log.info("%s was made with the current inputs, so it needs no adopting.", work.name)
        return False
    other_data = _data_of(work.plan) != _data_of(plan)
    changes = describe_changes(work.plan, plan)
    origin, step = work.plan.fingerprint, work.attempt.step
    adoption = Adoption(fingerprint=origin, step=step, differences=changes, other_data=other_data)
    log.info("Run %s: adopting %s at step %d. What differs:", run.id, work.name, step)
    log.info("%s", "\n".join(f"  {change}" for change in changes or ["nothing"]))
    draft = Attempt(target.folder.with_name(f".{target.name}.adopting"))
    with target.held():
        try:
            with writing(draft.folder):
                remove(draft.folder)
            steps = _fit(replace(run, attempt=draft), work, adoption, anyway)
        except UserError as error:
            raise UserError(f"Cannot adopt {work.name}, which is left as it is. {error}") from error
        else:
            if aside := target.set_aside():
                log.info("The attempt that had begun with the current inputs is kept as %s.", aside.name)
            with writing(target.folder):
                draft.folder.rename(target.folder)
        finally:
            remove(draft.folder)
    log.info("Run %s: the attempt %s is at step %d of %d.", run.id, target.name, target.step, steps)
    if spread := [key for key in _changed_keys(work.plan, plan) if key in _SPREADING]:
        message = "Run %s goes on with another %s, so its bits will differ from those of a run from nothing."
        log.info(message, run.id, " and ".join(spread))
    if adoption.exact:
        log.info("Run %s will end as one from nothing would, so its results get no caveat.", run.id)
    return target.step < steps


def _data_of(plan: Plan) -> tuple[object, ...]:
    data = plan.config["data"] or {}
    return plan.data, data.get("params"), data.get("folds")


def _changed_keys(before: Plan, now: Plan) -> list[str]:
    return list(diff(flatten(before.config), flatten(now.config)))


def _fit(run: PlannedRun, work: SavedWork, adoption: Adoption, anyway: bool) -> int:
    """Copy the work into the run's attempt, and return the run's length under the current inputs."""
    source, draft, params, plan = work.attempt, run.attempt, run.project.params, run.inputs.plan
    same_files = (work.plan.inputs, work.plan.parents) == (plan.inputs, plan.parents)
    only_spread = same_files and all(key in _SPREADING for key in _changed_keys(work.plan, plan))
    # Code that reads params.yaml can see the length.
    only_longer = same_files and not (
        changes_beyond_length(work.plan.config, plan.config) or run.inputs.reads_params
    )
    same_setting = work.plan.config["train"]["threads"] == params.train.threads
    threads = work.provenance.environment["threads"] if same_setting else thread_count(params)
    import_torch(threads, params.train)
    from expcore.pipeline.training import open_attempt
    from expcore.runs.factories import changed_data
    from expcore.training.continuing import OF_THE_END, copy_state
    from expcore.training.refit import refit

    draft.begin(plan, run.id, threads)
    with source.held() if source in all_attempts() else nullcontext(), writing(draft.folder):
        # The notes list the files that the work has used, which must be in the new plan too.
        files = source.outputs() | {name: path for name in NOTES if (path := source.folder / name).exists()}
        files = {name: path for name, path in files.items() if not name.startswith(OF_THE_END)}
        copy_files(files, draft.folder)
        copy_state(source.folder, draft.folder, finished=source.finished)
    parents = parent_runs(run.project, run.id.seed, TRAIN)
    found = {name: find_trained(run.inputs.parents[name], parent) for name, parent in parents.items()}
    trained = {name: path for name, path in found.items() if path}
    link_parents(replace(run, parents=trained), TRAIN, draft.folder)
    logging.disable(logging.INFO)
    try:
        with suppress(Stopped), open_attempt(run, Stopper()) as context:
            with loading(run.project.root):
                # A sharded model is whole and on the CPU here, where a validation could take hours.
                rescore = not (params.train.shard and only_spread)
                steps, is_exact = refit(context, params, only_longer=only_longer, rescore=rescore)
            before, now = (dict(TaskRecord.read(side.folder)) for side in (source, draft))
            if changed := changed_data(before, now):  # The same files and params may be split otherwise.
                if not anyway:
                    raise UserError(f"The data's {changed} changed, {_LEAK}")
                adoption.differences.append(f"the data's {changed}")
                adoption.other_data = True
            if context.provenance and adoption.differences:
                adoption.exact = is_exact and not adoption.other_data
                adoption.step = context.loop.step  # It is lower if the newest checkpoint was damaged.
                context.provenance.record.adopted.append(adoption)
            raise Stopped(f"Adopted from {work.name}.")  # This leaves the run unfinished.
    finally:
        logging.disable(logging.NOTSET)
    return steps


def _named_work(name: str, planned: Mapping[RunId, PlannedRun], scratch: Path) -> list[SavedWork]:
    """Find the work, finished or not, in a folder or an attempt, or of an experiment, a variant or a run."""
    if name != WORKSPACE and is_run(Path(name)):
        return [SavedWork.at(Path(name), name)]
    records, saved = attempt_records(), {experiment for experiment, _, _ in experiment_refs(Path.cwd())}
    experiments = {*saved, *(record.experiment for record in records.values())}
    named = RunName.parse(name, {run.variant for run in planned}, experiments)
    wanted, experiment = [run for run in planned if named.includes(run)], named.revision or WORKSPACE
    if experiment == WORKSPACE and wanted:
        return [work for run in wanted if (work := _latest_work(planned[run].inputs.plan, run, scratch))]
    newest = {
        record.run: attempt
        for attempt, record in records.items()
        if record.experiment == experiment and attempt.has_work and named.includes(record.run)
    }
    if newest:
        return [SavedWork.at(attempt.folder, attempt.name) for attempt in newest.values()]
    if experiment in saved:
        revision = resolve(Path.cwd(), experiment)
        if found := [work for run in wanted if (work := _cached(run, revision, scratch))]:
            return found
        raise UserError(
            f"DVC's cache has no run of the experiment {name} for the seeds in params.yaml. "
            "Check seeds, or fetch its runs with `expcore pull`."
        )
    attempt = find_attempt(name)
    return [SavedWork.at(attempt.folder, attempt.name)]


def _latest_work(plan: Plan, run: RunId, scratch: Path) -> SavedWork | None:
    """Choose the workspace's own work whose params are nearest to the current ones, and the newest of those.

    A queued or temporary experiment's work is taken only if there is no other, and it has those params.
    """
    # A run that began since may have deleted the finished output, which DVC's cache may still have.
    if is_run(run.train_folder):
        own_work = [SavedWork.at(run.train_folder, run.train_folder.as_posix())]
    else:
        own_work = list(filter(None, [_cached(run, Revision("DVC's cache"), scratch)]))
    trials: list[SavedWork] = []
    for attempt in other_work(plan, run):
        if not attempt.live:
            work = SavedWork.at(attempt.folder, attempt.name)
            (trials if attempt.record.ran_in_copy else own_work).append(work)
    found = own_work or [work for work in trials if work.plan.config == plan.config]
    latest = min(
        found, key=lambda work: (len(differences(work.plan.config, plan.config)), -work.time), default=None
    )
    for work in trials:
        if work is not latest and (latest is None or work.time > latest.time):
            message = "Passing over the experiment %s. To take its work, run `expcore adopt %s`."
            log.info(message, work.attempt.record.experiment, work.name)
    if latest is None:
        log.info("Run %s has no earlier work of its own.", run)
        return None
    if latest.plan.fingerprint == plan.fingerprint and latest.attempt.finished:
        log.info("Run %s is already trained with the current inputs.", run)
        return None
    # A run that began after the edit is replaced, unless it is ahead or has adopted this work already.
    if (own := Attempt.of(plan, run)).has_work:
        ancestors = [adoption.fingerprint for adoption in Provenance.read(own.folder).adopted]
        if own.step > latest.attempt.step or latest.plan.fingerprint in ancestors:
            message = "Run %s already has the attempt %s for the current inputs, at step %d."
            log.info(message, run, own.name, own.step)
            return None
    for attempt in attempts_of(run):
        if not attempt.has_work and attempt.updated > latest.time:
            log.warning("Passing over the newer attempt %s, which has no checkpoint.", attempt.name)
    return latest


def _cached(run: RunId, revision: Revision, scratch: Path) -> SavedWork | None:
    """Copy a revision's trained run out of DVC's cache. Return None unless all of it is there."""
    root, folder = Path.cwd(), run.train_folder
    with suppress(OSError, UserError):
        files = files_in_cache(root, read_file(root, revision, LOCK), folder)
        copy = copy_files(files, scratch / (revision.commit or "") / folder)
        return SavedWork.at(copy, f"{folder.as_posix()} in {revision.name}")
    return None
