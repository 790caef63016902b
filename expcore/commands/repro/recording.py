"""Has DVC record finished runs in bulk, after checking each against the current params and files."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from expcore.commands.repro.survey import Step
from expcore.dvc.internals import read_lock
from expcore.dvc.stages import open_stages
from expcore.errors import UserError
from expcore.plan import chain
from expcore.plan.attempts import EVALUATED, Attempt, Busy, PlannedRun
from expcore.plan.inputs import Inputs, read_plan
from expcore.plan.project import Project
from expcore.plan.run_id import TRAIN, RunId


def record(root: Path, steps: Collection[Step]) -> set[str]:
    """Record the steps that their attempts have completed, and return their stages' names.

    An attempt stays until dvc.lock has its run, so a kill loses nothing. DVC hashes each dependency as it is
    at that moment, so the inputs are checked both before and after.
    """
    with open_stages(root) as stages:
        lock, hashed = read_lock(root), {}
        untrained: set[RunId] = set()
        for step, run, evaluation in _with_current_plans(steps):
            if step.name not in stages or step.run in untrained:
                continue
            with suppress(Busy), run.attempt.held(1):
                if _has_training(run) if step.stage == TRAIN else _has_evaluation(run, evaluation):
                    stages.remove_outputs(step.name)
                    if step.stage == TRAIN:
                        run.attempt.deliver_training(root, lock)
                    else:
                        run.attempt.deliver_evaluation(root / run.id.eval_folder)
                    stages.hash(step.name)
                    hashed[step] = run.attempt, evaluation
            if step not in hashed:
                untrained.add(step.run)
        sound = [
            step
            for step, run, evaluation in _with_current_plans(hashed)
            if hashed[step] == (run.attempt, evaluation)
        ]
        stages.record([step.name for step in sound])
    for attempt in {hashed[step][0] for step in sound}:
        attempt.release()
    return {step.name for step in sound}


def has_current_plans(inputs: Inputs) -> bool:
    """Tell whether the plans on which DVC makes a configuration's stages depend are those of these inputs."""
    plan = read_plan(inputs.project.root, inputs.project.variant)
    return plan is not None and plan.fingerprint == inputs.plan.fingerprint and chain.is_prepared(inputs)


def _with_current_plans(steps: Collection[Step]) -> Iterator[tuple[Step, PlannedRun, chain.EvaluationPlan]]:
    """Read the params and files again, and yield the steps whose plans still match them."""
    variants, current = {step.run.variant for step in steps}, {}
    for project in Project.here().configurations:
        if project.variant in variants and has_current_plans(inputs := Inputs(project)):
            current[project.variant] = inputs, chain.evaluation_plan(inputs)
    for step in steps:
        if step.run.variant in current:
            inputs, evaluation = current[step.run.variant]
            yield (
                step,
                PlannedRun(step.run, inputs.project, inputs, Attempt.of(inputs.plan, step.run)),
                evaluation,
            )


def _has_training(run: PlannedRun) -> bool:
    """Tell whether the attempt is trained, from the plan's files alone."""
    if run.attempt.finished and not (run.attempt.has_notes and run.watch.unplanned()):
        with suppress(UserError):
            run.inputs.require_trained(run.attempt.folder)
            return True
    return False


def _has_evaluation(run: PlannedRun, plan: chain.EvaluationPlan) -> bool:
    """Tell whether the attempt has this evaluation of the weights in runs/."""
    with suppress(UserError):
        weights = run.inputs.require_trained(run.project.root / run.id.train_folder).weights
        expected = chain.expected_evaluation(plan, run.inputs.plan.fingerprint, weights or "")
        return not chain.evaluation_mismatches(run.attempt.folder / EVALUATED, expected)
    return False
