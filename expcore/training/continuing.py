"""Continues a run's saved state to another length, where that ends as a run from nothing would.

`train.continue_from` and `expcore adopt` both use this. The copied checkpoint notes the length and the
schedule that made it, and the next resume checks them.
"""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from expcore.checkpoint.states import differing_settings
from expcore.checkpoint.store import PARTS, CheckpointStore, read_checkpoint, write_checkpoint
from expcore.checkpoint.weights import read_weights
from expcore.config.schema import SchedulerParams, TrainingParams
from expcore.config.targets import call_sites, declares, resolve
from expcore.data.batches import BatchSource
from expcore.errors import UserError
from expcore.runs.context import RunContext
from expcore.runs.factories import LENGTHS
from expcore.runs.folder import copy_files, files_in
from expcore.runs.metadata import Provenance
from expcore.task import Task
from expcore.training.objectives import build_objectives
from expcore.training.schedulers import Scheduler, replay
from expcore.training.settings import READS_LENGTH
from expcore.training.trainer import Trainer
from expcore.util import layout
from expcore.util.executed import VARIABLES
from expcore.util.history import read_history
from expcore.util.written import append_lines

MADE_BY = "made_by"
"""The note in a copied checkpoint that gives its run's length and scheduler."""
OF_THE_END = (
    layout.STATUS,
    layout.CONFIG,
    layout.LAST,
    f"{layout.LAST_SHARDS}/",
    layout.WEIGHTS,
    layout.EARLIER_BEST,
)
"""The prefixes of the parent's paths that are not copied, since the continuing run writes its own."""

Schedule = tuple[Scheduler, list[dict[str, Any]]]
"""A scheduler that has been advanced, with each parameter group's settings that differ for its length."""


class NotExact(UserError):
    """The saved state is not what a run from nothing would have at that step."""


def copy_state(source: Path, destination: Path, *, finished: bool) -> None:
    """Give `destination` one checkpoint: the latest state of the run in `source` and its best weights."""
    checkpoints, plan = CheckpointStore(source), Provenance.read(source).plan
    checkpoint = (
        read_checkpoint(layout.last_checkpoint(source)) if finished else checkpoints.newest(tidy=False)
    )
    assert checkpoint is not None and plan is not None
    checkpoint.setdefault("notes", {}).setdefault(MADE_BY, length_of(plan.config))
    needs, folder = [], destination / layout.CHECKPOINTS
    if checkpoint["states"]["selection"]["step"] is not None:
        if finished:
            file = layout.EARLIER_BEST if (source / layout.EARLIER_BEST).exists() else layout.WEIGHTS
            best: Mapping[str, Any] = {"task": read_weights(source / file)}
        else:
            best = checkpoints.read_part(checkpoint["needs"][0])
        needs = ["best-adopted.pt"]
        write_checkpoint(folder / PARTS / needs[0], {"states": best})
    write_checkpoint(folder / layout.step_name(checkpoint["step"], ".pt"), checkpoint, needs)


def begin_from(parent: Path, attempt: Path) -> None:
    """Fill an empty attempt with a finished run's files, so that training resumes at that run's end."""
    if READS_LENGTH not in read_checkpoint(layout.last_checkpoint(parent)).get("notes", {}).get("used", {}):
        message = (
            "An earlier release trained the parent, and kept too little to continue. Starting at step 1."
        )
        logging.getLogger("expcore").info(message)
        return
    own = (*OF_THE_END, layout.LOG, f"{layout.PARENTS}/")
    copy_files({name: path for name, path in files_in(parent).items() if not name.startswith(own)}, attempt)
    provenance = Provenance.read(parent)
    for start in provenance.starts:
        start.seconds = 0.0
    provenance.model_copy(update={"adopted": [], "parents": {}, "weights": None}).write(attempt)
    read = [(name, value) for name, values in provenance.variables.items() for value in values]
    append_lines(attempt / VARIABLES, read)
    copy_state(parent, attempt, finished=True)


def length_of(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "epochs": config["train"]["epochs"],
        "steps": config["train"]["steps"],
        "scheduler": config["scheduler"],
    }


def exact_schedules(trainer: Trainer, params: TrainingParams, made_by: Mapping[str, Any]) -> list[Schedule]:
    """Check that a copied checkpoint is a state of this run, and return its schedules at that step."""
    context = trainer.context
    if context.checkpointer.notes["used"].get(READS_LENGTH, True):
        raise NotExact("its code reads train.epochs, train.steps or scheduler.params from run.config")
    history = history_by_step(context)
    return same_start(trainer.task, trainer.batches, params, made_by, context.loop.step, history)


def history_by_step(context: RunContext) -> dict[int, Mapping[str, float]]:
    """Read a resumed run's history, to replay its schedules. Every rank must call this."""
    if context.recorder.history is not None:
        context.recorder.history.flush()  # The row of the checkpoint's own step is not in the file yet.
    context.ranks.gather(None)
    return {row["step"]: row for row in read_history(context.folder / layout.HISTORY)}


def apply_schedules(trainer: Trainer, schedules: list[Schedule]) -> None:
    """Put the current schedules in place of those that were restored."""
    for own, (advanced, changes) in zip(trainer.schedulers.values(), schedules, strict=False):
        own.load_state_dict(advanced.state_dict())
        for group, changed in zip(own.optimizer.param_groups, changes, strict=True):
            group.update(changed)


def same_start(
    task: Task,
    batches: BatchSource,
    params: TrainingParams,
    made_by: Mapping[str, Any],
    step: int,
    history: Mapping[int, Mapping[str, float]],
) -> list[Schedule]:
    """Fail unless a run of the length `made_by` takes the same steps as this one, up to `step`."""
    train = params.train.model_copy(update={"epochs": made_by["epochs"], "steps": made_by["steps"]})
    spec = made_by["scheduler"] and SchedulerParams.model_validate(made_by["scheduler"])
    before = params.model_copy(update={"train": train, "scheduler": spec})
    then, now = (batches.last_step(side.train.epochs, side.train.steps) for side in (before, params))
    if step > now:
        raise NotExact(f"it has taken {step} steps, and this run ends after {now}")
    told = [
        section for section in ("model", "task", "optimizer", "scheduler") if _is_told_length(params, section)
    ]
    if then != now and (others := [section for section in told if section != "scheduler"]):
        raise NotExact(f"the {others[0]} takes total_steps, so its steps depend on the run's length")
    if params.scheduler is None or (before.scheduler == params.scheduler and "scheduler" not in told):
        return []
    old, new = (_new_schedulers(task, batches, side) for side in (before, params))
    pairs = list(zip(old, new, strict=True))
    replay([*old, *new], batches, step, history, before_step=partial(_require_same_settings, pairs))
    return [(now, _changed_settings(was, now)) for was, now in pairs]


def _is_told_length(params: TrainingParams, section: str) -> bool:
    return any(
        declares(resolve(target, f"params.yaml: {section}"), name) and name not in given
        for target, given in call_sites(params.training()[section])
        for name in LENGTHS
    )


def _new_schedulers(task: Task, batches: BatchSource, params: TrainingParams) -> list[Scheduler]:
    return [each for own in build_objectives(task, params, batches) for each in own.schedulers.values()]


def _require_same_settings(pairs: list[tuple[Scheduler, Scheduler]], step: int) -> None:
    for old, new in pairs:
        for was, now in zip(old.optimizer.param_groups, new.optimizer.param_groups, strict=True):
            if isinstance(rate := was.get("lr"), Tensor) and rate is now.get("lr"):
                raise NotExact(
                    "the task keeps its lr in a tensor, which both schedules would change in place, so they "
                    "cannot be compared. Have `objectives` give a number, or a new tensor at each call"
                )
            for key, (first, second) in differing_settings(was, now).items():
                raise NotExact(
                    f"its schedule gave step {step} the {key} {first}, and this run's gives it {second}. "
                    "expcore.schedules.WarmupStableDecay gives runs of any length one start, if the parent "
                    "has decay: 0, and the child's decay begins after the parent's end"
                )


def _changed_settings(old: Scheduler, new: Scheduler) -> list[dict[str, Any]]:
    groups = zip(old.optimizer.param_groups, new.optimizer.param_groups, strict=True)
    return [{key: now[key] for key in differing_settings(was, now)} for was, now in groups]
