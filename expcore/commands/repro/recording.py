"""Has DVC record finished runs in bulk, after checking each against the current params and files."""

import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from expcore.commands.repro.survey import Step
from expcore.dvc.internals import read_lock
from expcore.dvc.stages import open_stages
from expcore.errors import UserError
from expcore.pipeline.evaluation import has_evaluation
from expcore.plan import chain
from expcore.plan.attempts import EVALUATED, Attempt, Busy, PlannedRun
from expcore.plan.inputs import Inputs, read_plan
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, TRAIN, RunId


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
    for step in sound:
        # An evaluation that was not recorded stays for the evaluate stage, which then removes the attempt.
        if (
            step.stage == EVALUATE
            or not (hashed[step].folder / EVALUATED / chain.EvaluationRecord.FILE).exists()
        ):
            hashed[step].release()
    return {step.name for step in sound}


def has_current_plan(inputs: Inputs) -> bool:
    """Tell whether the plan on which DVC makes a configuration's training depend is that of these inputs."""
    plan = read_plan(inputs.project.root, inputs.project.variant)
    return plan is not None and plan.fingerprint == inputs.plan.fingerprint


def _with_current_plans(steps: Collection[Step]) -> Iterator[tuple[Step, PlannedRun]]:
    """Read the params and files again, and yield the steps whose plans still match them."""
    variants, current = {step.run.variant for step in steps}, {}
    for project in Project.here().configurations:
        if project.variant in variants and has_current_plan(inputs := Inputs(project)):
            current[project.variant] = inputs
    for step in steps:
        if own := current.get(step.run.variant):
            yield step, PlannedRun(step.run, own.project, own, Attempt.of(own.plan, step.run))


def _is_complete(step: Step, run: PlannedRun) -> bool:
    """Tell whether the attempt has the step's result, made from the run's current inputs and no others."""
    attempt, inputs = run.attempt, run.inputs
    with suppress(UserError):
        if step.stage == TRAIN:
            inputs.require_trained(attempt.folder)
            return attempt.finished and not (attempt.has_notes and run.watch.unplanned())
        return chain.is_prepared(inputs) and has_evaluation(run, inputs.project.root / run.id.train_folder)
    return False
