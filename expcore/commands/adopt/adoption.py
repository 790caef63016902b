"""Copies saved work into the attempt that today's inputs will continue."""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from expcore.commands.adopt.choosing import SavedWork, latest_work, named_work
from expcore.errors import Stopped, UserError
from expcore.launch.process import import_torch, thread_count
from expcore.pipeline.checks import check_project
from expcore.plan import attempts
from expcore.plan.attempts import NOTES, Attempt, PlannedRun
from expcore.plan.inputs import Inputs, describe_changes
from expcore.plan.project import Project
from expcore.plan.run_id import RunId
from expcore.runs.metadata import Adoption, Plan, TaskRecord
from expcore.runs.stopping import Stopper
from expcore.util import layout
from expcore.util.atomic import remove, writing
from expcore.util.written import loading

log = logging.getLogger("expcore")
_LEAK = (
    "so the held-out splits may now hold examples that it was trained on. Run `dvc repro` to train from the "
    "start. With --anyway it is adopted, and its results are marked and get no verdict."
)


def adopt(names: Sequence[str], *, anyway: bool = False) -> None:
    project = Project.here()
    check_project(project)
    planned: dict[RunId, PlannedRun] = {}
    for each in project.configurations:
        inputs = Inputs(each)
        planned |= {run: PlannedRun(run, each, inputs, Attempt.of(inputs.plan, run)) for run in each.runs}
    with tempfile.TemporaryDirectory() as scratch:
        if names:
            chosen = [work for name in names for work in named_work(name, list(planned), Path(scratch))]
        else:
            found = (latest_work(run.inputs.plan, run.id, Path(scratch)) for run in planned.values())
            chosen = [work for work in found if work]
        for work in chosen:
            if work.run not in planned:
                key = "seeds" if work.run.seed not in project.params.seeds else "variants"
                raise UserError(
                    f"{work.name} trained run {work.run}, which params.yaml does not list. Add it to {key}."
                )
            if not anyway and _data_of(work.plan) != _data_of(planned[work.run].inputs.plan):
                raise UserError(f"The data or its params have changed since {work.name}, {_LEAK}")
        for work in chosen:
            _adopt(planned[work.run], work, anyway)
    log.info("Run `dvc repro` to continue." if chosen else "There is nothing to adopt.")


def _adopt(run: PlannedRun, work: SavedWork, anyway: bool) -> None:
    target, plan = run.attempt, run.inputs.plan
    if work.attempt.folder.resolve() == target.folder.resolve():
        log.info("%s was made with today's inputs, so it needs no adopting.", work.name)
        return
    other_data = _data_of(work.plan) != _data_of(plan)
    changes = describe_changes(work.plan, plan)
    origin, step = work.plan.fingerprint, work.attempt.step
    adoption = Adoption(fingerprint=origin, step=step, differences=changes, other_data=other_data)
    log.info("Run %s: adopting %s at step %d. What differs:", run.id, work.name, work.attempt.step)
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
            with writing(target.folder):
                _set_aside(target)
                draft.folder.rename(target.folder)
        finally:
            remove(draft.folder)
    log.info("Run %s: the attempt %s is at step %d of %d.", run.id, target.name, target.step, steps)


def _data_of(plan: Plan) -> tuple[object, ...]:
    return plan.data, plan.config["data"]["params"], plan.config["data"]["folds"]


def _fit(run: PlannedRun, work: SavedWork, adoption: Adoption, anyway: bool) -> int:
    """Copy the work into the run's attempt, and return the run's length under today's inputs."""
    source, draft, params = work.attempt, run.attempt, run.project.params
    same_setting = work.plan.config["train"]["threads"] == params.train.threads
    threads = work.provenance.environment["threads"] if same_setting else thread_count(params)
    import_torch(threads, params.train)
    from expcore.commands.adopt.refit import copy_state, refit
    from expcore.launch.in_process import open_attempt
    from expcore.runs.factories import changed_data

    draft.begin(run.inputs.plan, run.id, threads)
    with source.held() if source in attempts.all_attempts() else nullcontext(), writing(draft.folder):
        for name in source.outputs():
            if name.as_posix() not in (layout.STATUS, layout.CONFIG, layout.LAST, layout.WEIGHTS):
                (draft.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source.folder / name, draft.folder / name)
        for note in NOTES:  # The files that the work has used must be in the new plan too.
            if (source.folder / note).exists():
                shutil.copyfile(source.folder / note, draft.folder / note)
        copy_state(source.folder, draft.folder, finished=source.finished)
    logging.disable(logging.INFO)
    try:
        with suppress(Stopped), open_attempt(run, Stopper()) as context:
            with loading(run.project.root):
                steps = refit(context, params)
            before, now = (dict(TaskRecord.read(each)) for each in (source.folder, draft.folder))
            if changed := changed_data(before, now):  # The same files and params may be split otherwise.
                if not anyway:
                    raise UserError(f"The data's {changed} changed, {_LEAK}")
                adoption.differences.append(f"the data's {changed}")
                adoption.other_data = True
            if context.provenance and adoption.differences:
                adoption.step = context.loop.step  # It is lower if the newest checkpoint was damaged.
                context.provenance.record.adopted.append(adoption)
            raise Stopped(f"Adopted from {work.name}.")  # This leaves the run unfinished.
    finally:
        logging.disable(logging.NOTSET)
    return steps


def _set_aside(attempt: Attempt) -> None:
    if attempt.has_work:
        names = (attempt.folder.with_name(f"{attempt.name}.{number}") for number in count(1))
        aside = next(name for name in names if not name.exists())
        attempt.folder.rename(aside)
        log.info("The attempt that had begun with today's inputs is kept as %s.", aside.name)
    remove(attempt.folder)
