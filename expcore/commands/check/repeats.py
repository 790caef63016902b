"""Runs the trials, compares each with the first, and explains what a difference means."""

import gc
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from expcore.commands.check.observations import Kind, Mismatch, Observation, first_mismatch
from expcore.commands.check.trial import FIRST, CheckRun, require_continuable, shrunk
from expcore.diagnostics import parameter_table
from expcore.errors import ChildFailed, listing
from expcore.launch.local import LocalExecutor
from expcore.launch.process import import_torch, thread_count
from expcore.plan.graph import ancestors_of
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, TRAIN
from expcore.runs.stopping import StepLimit
from expcore.training.trainer import Trainer
from expcore.util.atomic import remove

Say = Callable[[str], None]
_UNSEEDED = (
    "Look for np.random.default_rng() or random.Random() without a seed, or a reading of the clock. "
    "Draw from torch.rand, np.random.rand or random.random instead: expcore seeds those. Give an "
    "environment's first reset a seed from them."
)
_STREAM = (
    "The stream's state_dict does not hold all that it needs to go on, so a resume loses or repeats "
    "examples. Update the state before each yield."
)


def compare_trials(
    project: Project, folder: Path, second: LocalExecutor | None, steps: int, batch_size: int, say: Say
) -> str | None:
    """Explain the first thing that differs between the trials, if anything does."""
    inputs, limit = shrunk(project, steps, batch_size), StepLimit(steps, finish=True)
    _train_parents(project, folder, steps, batch_size)
    first = CheckRun(inputs, folder, FIRST, limit)
    _first_trial(project, first, say)
    # It starts only now, as data may fill a cache on first use. A GPU may have room for one model only.
    job = partial(_observe_here, project.variant, folder, steps, batch_size)
    begun = second.submit(job) if second and first.device == "cpu" else None
    with _unattended():
        again = CheckRun(inputs, folder, "again", limit)
        again.train()
        again.evaluate()
        repeated = first_mismatch(_results(first.seen), _results(again.seen))
        resumable = first.steps_taken > 1
        resumed = (
            _resume(first, again, partial(CheckRun, inputs, folder, "resumed"), limit)
            if resumable and not repeated
            else None
        )
    elsewhere = None
    if second:
        if begun is None:
            gc.collect()
            torch.cuda.empty_cache()
        try:
            elsewhere = first_mismatch(_results(first.seen), _results((begun or second.submit(job)).result()))
        except ChildFailed as error:
            raise ChildFailed(f"{error}\nThe same steps failed in a second process.") from None

    if repeated:
        return _explain_repeat(repeated, same_in_new_process=second is not None and elsewhere is None)
    say("ok  the same in a second run")
    if elsewhere:
        return _explain_second_process(elsewhere)
    if second:
        say("ok  the same in another process")
    if not any(edge.parent == project.variant for own in project.configurations for edge in own.edges):
        remove(folder / project.variant)
    if not resumable:
        say("--  no resume was tried: that takes two steps from run.batches or run.steps")
    elif resumed is None:
        say(f"ok  the same across a resume from step {first.steps_taken // 2}")
    return resumed


def _observe_here(variant: str, folder: Path, steps: int, batch_size: int) -> list[Observation]:
    """Run the trial of the second process."""
    base = Project.here()
    import_torch(thread_count(base.params), base.params.train)
    inputs = shrunk(base.select(variant), steps, batch_size)
    with _unattended():
        trial = CheckRun(inputs, folder, "second", StepLimit(steps, finish=True))
        trial.train()
        trial.evaluate()
    return trial.seen


def _train_parents(project: Project, folder: Path, steps: int, batch_size: int) -> None:
    """Run the first trial of each ancestor that has had none, as when only one variant is checked."""
    ancestors = ancestors_of(project, TRAIN, EVALUATE)
    for ancestor in (own for own in project.configurations if own.variant in ancestors):
        trial = CheckRun(shrunk(ancestor, steps, batch_size), folder, FIRST, StepLimit(steps, finish=True))
        if not trial.attempt.finished:
            trial.train()


def _first_trial(project: Project, trial: CheckRun, say: Say) -> None:
    def on_built(trainer: Trainer) -> None:
        say(f"{parameter_table(trainer.task)}\n")
        require_continuable(project, trainer)

    trial.train(on_built)
    if trial.steps_taken:
        say(f"ok  trained {trial.steps_taken} steps on {trial.device}, and saved")
    else:
        say(f"ok  ran the start of train.loop on {trial.device}, and saved")
    trial.evaluate()
    say(f"ok  reloaded and evaluated: {_names(trial, 'metric') or 'no metrics'}")
    say(f"ok  artifacts: {_names(trial, 'file') or 'none'}")


def _resume(
    first: CheckRun, again: CheckRun, new_trial: Callable[[StepLimit], CheckRun], limit: StepLimit
) -> str | None:
    """Stop a trial halfway and resume it. Explain how it then differs from the first, if it does."""
    middle = first.steps_taken // 2
    stopped = new_trial(StepLimit(middle))
    stopped.train()
    gc.collect()  # A task and its run refer to each other.
    resumed = new_trial(limit)
    resumed.train()

    def later(trial: CheckRun) -> list[Observation]:
        return [observation for observation in _results(trial.seen) if observation.step > middle]

    # An attribute that differs between whole runs, such as a time, says nothing about resuming.
    steady = set(again.seen)
    attributes = [
        observation for observation in first.seen if observation.kind == "attribute" and observation in steady
    ]
    names = {each.name for each in attributes}
    lost = first_mismatch(attributes, [f for f in resumed.seen if f.kind == "attribute" and f.name in names])
    if (mismatch := first_mismatch(later(first), later(resumed)) or lost) is None:
        return None
    if changed := first_mismatch(stopped.tracked, resumed.tracked):
        name = re.split(r"[.\[]", changed.seen.name)[0]
        return (
            f"After a resume from step {middle}, {mismatch}.\nThe tracked {name} does not survive a reload: "
            f"{changed}. Its state_dict must return all that changes, and its load_state_dict must set it."
        )
    if first.data_has_state and mismatch.seen.kind == "batch":
        return f"After a resume from step {middle}, {mismatch}.\n{_STREAM}"
    verdict = _explain_resume(mismatch, middle, own_loop=first.has_own_loop)
    return f"{verdict}\nA likely cause: {lost}." if lost and lost != mismatch else verdict


def _results(observations: list[Observation]) -> list[Observation]:
    return [observation for observation in observations if observation.kind != "attribute"]


def _names(trial: CheckRun, kind: Kind) -> str:
    return listing(observation.name for observation in trial.seen if observation.kind == kind)


@contextmanager
def _unattended() -> Iterator[None]:
    """Turn off warnings and breakpoints, which the first trial has shown already."""
    hook, disabled = sys.breakpointhook, logging.root.manager.disable
    sys.breakpointhook = lambda *args, **kwargs: None
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        sys.breakpointhook = hook
        logging.disable(disabled)


def _explain_repeat(mismatch: Mismatch, *, same_in_new_process: bool) -> str:
    if same_in_new_process:
        meaning = (
            "A new process repeats the first run, so something outlives a run: a global, a class attribute "
            "or a generator made on import. A resume starts it afresh. Keep counts in a buffer, and draw "
            "from torch.rand, np.random.rand or random.random."
        )
    else:
        meaning = f"{_source(mismatch)} does not follow from the seed, so no run repeats. {_UNSEEDED}"
        if mismatch.seen.kind in ("logged", "state", "metric"):
            meaning += " On a GPU, set train.deterministic to strict to find an operation that cannot repeat."
    return f"In a second run, {mismatch}.\n{meaning}"


def _explain_second_process(mismatch: Mismatch) -> str:
    return (
        f"In another process, {mismatch}.\n{_source(mismatch)} depends on something that is fixed only "
        "within a process: the order of a set, hash() of a string, or a value drawn on import. Each stage "
        "and each resume is a new process. Write sorted(set(...)), and draw inside functions."
    )


def _explain_resume(mismatch: Mismatch, step: int, *, own_loop: bool) -> str:
    keep = (
        "Use self.step for a count of steps, and a buffer (register_buffer) for what the trained task needs. "
        'For an environment, a replay buffer, a generator or any other attribute, call self.track("NAME") in '
        "__init__."
    )
    if mismatch.seen.kind == "batch" or mismatch.seen.name.startswith("data.train."):
        meaning = (
            "The dataset or collate keeps a generator, a count or other state that a resume starts afresh. "
            "Draw from torch.rand, np.random.rand or random.random, which expcore seeds for each batch."
        )
    elif mismatch.seen.kind == "attribute":
        meaning = f"No checkpoint holds a plain attribute, so a resume starts it afresh. {keep}"
    else:
        meaning = f"Training keeps state that no checkpoint holds, so a resume changes the result. {keep}"
        if own_loop:
            meaning += " In train.loop, pass those and each optimizer, scheduler and dict to run.track."
    return f"After a resume from step {step}, {mismatch}.\n{meaning}"


def _source(mismatch: Mismatch) -> str:
    sources = {
        "data": "The data function",
        "start": "Building the model",
        "batch": "The data function, dataset or collate",
        "metric": "Evaluation",
        "file": "Task.artifacts or evaluate.target",
    }
    return sources.get(mismatch.seen.kind, "Training or validation")
