"""Has DVC record finished runs in bulk, after checking each against the current params and files."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from expcore.commands.repro.survey import Step
from expcore.dvc.internals import read_lock
from expcore.dvc.stages import Stages, Status, open_stages
from expcore.errors import UserError
from expcore.pipeline.evaluation import has_evaluation
from expcore.pipeline.scripts import only_dvc_runs
from expcore.plan import chain
from expcore.plan.attempts import EVALUATED, Attempt, Busy, PlannedRun, mark_unused
from expcore.plan.inputs import Inputs
from expcore.plan.parents import is_trained
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, TRAIN, RunId
from expcore.plan.trials import current_trial


def record(root: Path, steps: Collection[Step]) -> set[str]:
    """Record the steps that their attempts have completed, and return their stages' names.

    An attempt stays until dvc.lock has its run, so a kill loses nothing. DVC hashes each dependency as it is
    at that moment, so the inputs are checked both before and after.
    """
    with open_stages(root) as stages:
        lock = read_lock(root)
        hashed: dict[Step, Attempt] = {}
        incomplete: set[RunId] = set()
        for step, run in _with_current_plans(steps):
            with suppress(Busy), run.attempt.held(1):
                if step.name in stages and step.run not in incomplete and _is_complete(step, run):
                    if not hashed:
                        logging.getLogger("expcore").info("Recording the finished runs.")
                    stages.remove_outputs(step.name)
                    if step.stage == TRAIN:
                        run.attempt.deliver_training(root, lock)
                    else:
                        run.attempt.deliver_evaluation(root / run.id.eval_folder)
                    stages.hash(step.name)
                    hashed[step] = run.attempt
            if step not in hashed:
                incomplete.add(step.run)
        sound = [
            step
            for step, run in _with_current_plans(hashed)
            if run.attempt == hashed[step] and _is_complete(step, run)
        ]
        stages.record([step.name for step in sound])
    is_shared = current_trial() is not None  # A sweep's other copies may wait for a parent's attempt.
    for step in sound:
        # An evaluation that was not recorded stays for the evaluate stage, which then removes the attempt.
        if (
            step.stage == EVALUATE
            or not (hashed[step].folder / EVALUATED / chain.EvaluationRecord.FILE).exists()
        ):
            hashed[step].release(keep_training=is_shared and not hashed[step].trial)
    return {step.name for step in sound}


def record_unused(project: Project, stages: Stages) -> set[str]:
    """Fill and record the stages of the seeds that variants leave out, and return their names."""
    names, stale = set(), []
    for run in project.unused_runs:
        own = {stage: run.stage_name(stage) for stage in (TRAIN, EVALUATE)}
        configuration = project.select(run.variant)
        if all(name in stages and not only_dvc_runs(configuration, stage) for stage, name in own.items()):
            names |= set(own.values())
            if any(stages.status(name) != Status.CURRENT for name in own.values()):
                for stage, name in own.items():
                    mark_unused(project.root, run, stage)
                    stages.hash(name)
                    stale.append(name)
    stages.record(stale)
    return names


def without_finished(steps: Sequence[Step]) -> list[Step]:
    """Leave out each run that is done in its attempt, and only waits for DVC to run the user's script."""
    waiting, done = [step for step in steps if step.stage == EVALUATE and not step.in_bulk], set()
    trains = {step.run for step in steps if step.stage == TRAIN}
    for step, run in _with_current_plans(waiting) if waiting else ():
        trained = run.attempt.folder if step.run in trains else run.project.root / step.run.train_folder
        with suppress(UserError):
            if is_trained(run.inputs, step.run.seed, trained) and has_evaluation(run, trained):
                done.add(step.run)
    return [step for step in steps if step.run not in done]


def _with_current_plans(steps: Collection[Step]) -> Iterator[tuple[Step, PlannedRun]]:
    """Read the params and files again, and yield the steps whose plans still match them."""
    variants, known = {step.run.variant for step in steps}, dict[str, Inputs]()
    for project in Project.here().configurations:
        if project.variant in variants:
            known[project.variant] = Inputs(project, known=known)
    current = {name: inputs for name, inputs in known.items() if inputs.is_prepared()}
    for step in steps:
        if own := current.get(step.run.variant):
            yield step, PlannedRun(step.run, own.project, own, Attempt.of(own.plan, step.run))


def _is_complete(step: Step, run: PlannedRun) -> bool:
    """Tell whether the attempt has the step's result, made from the run's current inputs and no others."""
    attempt, inputs = run.attempt, run.inputs
    with suppress(UserError):
        if step.stage == TRAIN:
            inputs.require_trained(attempt.folder)
            return is_trained(inputs, run.id.seed, attempt.folder) and not (
                attempt.has_notes and run.watch.unplanned()
            )
        return chain.is_prepared(inputs) and has_evaluation(run, inputs.project.root / run.id.train_folder)
    return False
