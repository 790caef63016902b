"""Fits a checkpoint that other params, code or data made to the current ones, for `expcore adopt`."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from expcore.checkpoint import weights
from expcore.checkpoint.checkpointer import REVISION
from expcore.checkpoint.matching import compare_weights, load_weights
from expcore.checkpoint.states import Settings, optimizer_state, parameters_of, restore_optimizer
from expcore.checkpoint.store import PARTS, write_checkpoint
from expcore.config.schema import OptimizerParams, Target, TrainingParams
from expcore.errors import UserError, listing
from expcore.runs.context import RunContext
from expcore.runs.factories import build_data, build_task
from expcore.runs.metadata import TaskRecord
from expcore.task import Task, defines
from expcore.training.build import build_parts
from expcore.training.continuing import MADE_BY, NotExact, exact_schedules, history_by_step
from expcore.training.optimizers import trial_optimizer
from expcore.training.schedulers import replay
from expcore.training.trainer import Trainer
from expcore.training.validation import NO_SELECTION
from expcore.util.layout import CHECKPOINTS
from expcore.util.randomness import reseed

log = logging.getLogger("expcore")

Names = list[str | None]
_KEPT = {"ema", "selection"}  # These states are restored as they were saved.
_WARM_START = "Undo that change, or start a new run from its weights with train.init."


def refit(
    context: RunContext, params: TrainingParams, *, only_longer: bool, rescore: bool
) -> tuple[int, bool]:
    """Make the checkpoint one that a resume can continue. Return the run's length, and whether that is exact.

    It can be exact if `only_longer`, which says that no more than the length and the schedule have changed.
    With `rescore`, the best weights so far are validated again.
    """
    train, checkpointer, step = params.train, context.checkpointer, context.loop.step
    only_longer &= train.loop is None and not checkpointer.is_outdated
    checkpointer.notes["revision"] = REVISION  # An adoption is recorded, so it may cross a fix.
    made_by = checkpointer.notes.pop(MADE_BY)
    batches = context.batch_source(build_data(params, context.seed), train)
    batches.keep_epochs(context.loop.source_state(), step)
    context.loop.source, total_steps = batches, batches.last_step(train.epochs, train.steps)
    if train.loop is None and step > total_steps:
        unit, done = ("epochs", (batches.epoch(step + 1) or 1) - 1) if train.epochs else ("steps", step)
        raise UserError(
            f"It has trained {done} whole {unit}, and params.yaml asks for only "
            f"{train.epochs or train.steps}. Raise train.{unit}."
        )
    with context.recorder.muted():
        trainer = build_parts(context, params, batches, None, partial(_refit_task, context, params))
        if only_longer:
            with suppress(NotExact):
                exact_schedules(trainer, params, made_by)
                return total_steps, True
        if trainer.objectives:  # Any other optimizers are restored as a script's are.
            _refit_optimizers(trainer, None if defines(trainer.task, "optimizers") else params.optimizer)
        saved_ema = checkpointer.pending.pop("ema", {})
        if trainer.ema is not None:
            checkpointer.pending["ema"] = saved_ema
        checkpointer.track({name: part for name, part in trainer.states().items() if name in _KEPT})
        if rescore:
            _score_best_again(trainer)
    if flags := checkpointer.flags.pending.get("task"):
        log.warning(
            "Keeping what training had changed: %s. The current code decides the other layers' flags, and "
            "can set these again in its loss or loop.",
            listing(f"{path} is {value}" for path, value in flags.items()),
        )
    context.loop.save()
    return total_steps, False


def _refit_task(context: RunContext, params: TrainingParams, task: Task) -> None:
    """Refuse weights that do not fit, and let an edit to a constant buffer, such as class weights, stand."""
    saved, store = context.checkpointer.pending["task"], context.checkpointer.store
    record = TaskRecord.read(context.folder)
    if faults := compare_weights(task, saved).faults():
        raise UserError(f"Its weights do not fit {type(task).__name__}. {faults} {_WARM_START}")
    built, first = weights.saved_buffers(task), record.buffers
    now = weights.checksums(built)
    edited = [name for name in built if name in saved and now[name] != first.get(name, now[name])]
    if not edited:
        return
    # The weights were trained with the random numbers that were sampled then, so those stay.
    reseed(context.seed, "another build", device=context.device)
    again = weights.checksums(weights.saved_buffers(build_task(params, task.data.info, record.total_steps)))
    trained = weights.checksums({name: saved[name] for name in edited})
    taken = {
        name: built[name].cpu()
        for name in edited
        if trained[name] == first[name] and again.get(name) == now[name]
    }
    saved.update(taken)
    if taken:
        log.warning("Taking the current value of %s, which training never changed.", listing(taken))
        for part in store.needs:
            best = store.read_part(part)["task"] | taken
            write_checkpoint(context.folder / CHECKPOINTS / PARTS / part, {"states": {"task": best}})
    if kept := [name for name in edited if name not in taken]:
        log.warning("Keeping the saved value of %s, though the current code builds another.", listing(kept))


def _refit_optimizers(trainer: Trainer, section: OptimizerParams | None) -> None:
    """Restore the optimizers' state over the current parameters, and replay the schedulers."""
    context, checkpointer = trainer.context, trainer.context.checkpointer
    parts = {name: part for name, part in trainer.states().items() if name not in _KEPT}
    saved = {name: checkpointer.pending.pop(name) for name in checkpointer.pending.keys() - _KEPT}
    if saved.get("optimized", {}).keys() != parts["optimized"].keys():
        raise UserError(
            f"It has optimizers for [{listing(saved.get('optimized', {}))}], and the task now needs them "
            f"for [{listing(parts['optimized'])}]."
        )
    began_with = dict(checkpointer.settings)
    checkpointer.track(parts, may_be_new=True)
    # The schedule may be new, or the run longer, so it is replayed from the start.
    replay(trainer.schedulers.values(), trainer.batches, context.loop.step, history_by_step(context))
    for name, optimizer in trainer.optimizers.items():
        key = f"optimizer/{name}"
        then, now = began_with[key], checkpointer.settings[key]
        _require_same_kind(optimizer, section and section.for_objective(name), saved[key], then)
        names = saved["optimized"][name], parts["optimized"][name]
        state = _rearranged(saved[key], optimizer_state(optimizer), names, then, now)
        restore_optimizer(key, optimizer, state, then if len(then) == len(now) else [], now, "that work")
    if "scaler" in parts and "scaler" in saved:
        parts["scaler"].load_state_dict(saved["scaler"])


def _require_same_kind(optimizer: Any, spec: Target | None, saved: Mapping[str, Any], then: Settings) -> None:
    """Refuse a saved state that lacks what the current optimizer keeps."""
    needed: set[str] = set()
    with suppress(Exception):  # not every optimizer can take a trial step on a made-up parameter
        probe = torch.zeros([2] * parameters_of(optimizer)[0].dim(), requires_grad=True)
        probe.grad = torch.ones_like(probe)
        if spec or hasattr(optimizer, "defaults"):
            trial = trial_optimizer(optimizer, probe, spec)
            trial.step()
            needed = set(trial.state[probe])
    held = {key for state in saved["state"].values() for key in state}
    defaults = getattr(optimizer, "defaults", {})
    if not defaults.keys() <= then[0].keys() or (held and not needed <= held):
        kind = type(optimizer).__name__
        raise UserError(f"Its optimizer's state is not that of a {kind} with these settings. {_WARM_START}")


def _rearranged(saved: Any, fresh: Any, names: tuple[Names, Names], then: Settings, now: Settings) -> Any:
    """Lay an optimizer's saved state over the current parameters and groups. Their replayed rates stay."""
    positions = {name: position for position, name in enumerate(names[0])}
    state = {
        position: saved["state"][was]
        for position, name in enumerate(names[1])
        if (was := position if name is None else positions.get(name)) in saved["state"]
    }
    if len(then) == len(now):
        groups = zip(fresh["param_groups"], saved["param_groups"], then, now, strict=False)
        for group, old, began, begins in groups:
            # A key that only one side began with belongs to a scheduler that the other side lacks.
            kept = old.keys() - (began.keys() ^ begins.keys()) - {"params", "param_names", "lr"}
            group.update({key: value for key, value in old.items() if key in kept})
    wrapped = {
        key: _rearranged(saved[key], inner, names, then, now)
        for key, inner in fresh.items()
        if key in saved and isinstance(inner, Mapping) and "param_groups" in inner
    }
    return {**fresh, **wrapped, "state": state}


def _score_best_again(trainer: Trainer) -> None:
    """Score the best weights with the current code and data, since later values are compared with theirs."""
    task, validator, monitor = trainer.task, trainer.validator, trainer.settings.monitor
    selection = validator.selection
    value = math.nan
    if monitor and selection["step"] is not None:
        state = weights.plain_state(task)
        latest = {key: value.clone() if hasattr(value, "clone") else value for key, value in state.items()}
        load_weights(task, validator.best_weights(), source="its best weights")
        task.step = selection["step"]
        value = validator.measure()[monitor]
        load_weights(task, latest, source="its latest weights")
    if math.isfinite(value):
        selection["value"] = value
    else:
        selection.update(NO_SELECTION, validated=None if monitor else selection["validated"])
        trainer.context.checkpointer.store.needs = []
