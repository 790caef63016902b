"""Steps any kind of learning-rate scheduler, at its interval and on its metric."""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

from torch.optim import Optimizer

from expcore.config.schema import TRAIN_LOSS, SchedulerParams, Target, Ticking, TrainingParams, TrainParams
from expcore.config.targets import call, declares, resolve
from expcore.data.batches import BatchSource
from expcore.errors import UserError
from expcore.runs.factories import LENGTHS, offers
from expcore.task import Task
from expcore.training.optimizers import raise_refusal

_COUNTS = ("epoch", "step", "t")
_REFUSALS = (ValueError, TypeError, ZeroDivisionError)
_ignoring_warnings = partial(warnings.catch_warnings, action="ignore", category=UserWarning)


def wants_metric(scheduler: Any) -> bool:
    """Tell whether the `step` of a scheduler, or of its class, takes a metric."""
    return _argument(scheduler) not in (None, *_COUNTS)


def watched_metric(spec: SchedulerParams | None, train: TrainParams) -> str | None:
    """Name the validation metric that the scheduler steps on, if it has one."""
    return _validation_metric(spec, train, resolve(spec.target, "params.yaml: scheduler")) if spec else None


def _validation_metric(ticking: Ticking, train: TrainParams, scheduler: Any) -> str | None:
    if ticking.monitor == TRAIN_LOSS or not (ticking.monitor or wants_metric(scheduler)):
        return None
    return ticking.monitor or train.monitor or "val/loss"


class Scheduler:
    """Steps a scheduler. Messages name its `source`: the section of params.yaml, or the task's method."""

    def __init__(
        self, scheduler: Any, optimizer: Any, ticking: Ticking, train: TrainParams, source: Target | str
    ) -> None:
        self.optimizer, self._scheduler = optimizer, scheduler
        self._spec = source if isinstance(source, Target) else None
        self.replaced: set[str] = set()
        """The optimizer's settings that the scheduler has replaced with its own."""
        name = f"params.yaml: {self._spec.target}" if self._spec else f"{source}: {type(scheduler).__name__}"
        if not callable(getattr(scheduler, "step", None)):
            raise UserError(f"{name} returns something that has no step method.")
        self.watches_loss = ticking.monitor == TRAIN_LOSS
        self.monitor = _validation_metric(ticking, train, scheduler)
        """The validation metric that it steps on."""
        self.interval = ticking.interval or ("eval" if self.monitor else "step")
        self._metric = TRAIN_LOSS if self.watches_loss else self.monitor
        if self._metric and not wants_metric(scheduler):
            raise UserError(f"{name} takes no metric. Set scheduler.monitor to null.")
        if wants_metric(scheduler) and self.interval == "step" and not self.watches_loss:
            raise UserError(
                f"{name} steps on a metric. Set scheduler.monitor to train/loss, or to one such as val/loss "
                "with scheduler.interval eval or epoch."
            )
        self._counts = _argument(scheduler) in _COUNTS
        self._ticks = 0
        self._value: float | None = None
        self._loss_sum, self._loss_count = 0.0, 0  # These cover the steps since the last tick.

    def step(self, *, ends_epoch: bool, validation: Mapping[str, float] | None, loss: Any) -> None:
        """Step the scheduler if its interval has ended. Call this after each training step."""
        if self.watches_loss:
            if loss is not None:
                self._loss_sum, self._loss_count = self._loss_sum + float(loss), self._loss_count + 1
        elif validation is not None and self._metric:
            self._value = validation.get(self._metric)
        if not {"step": True, "epoch": ends_epoch, "eval": validation}[self.interval]:
            return
        self._ticks += 1
        if self.watches_loss:
            self._value = self._loss_sum / self._loss_count if self._loss_count else None
            self._loss_sum, self._loss_count = 0.0, 0
        # At its first tick, torch warns if the optimizer has not stepped, as when fp16 skips the update.
        with _ignoring_warnings() if self._ticks == 1 else nullcontext():
            try:
                if self._metric is None:
                    self._scheduler.step(*([self._ticks] if self._counts else []))
                elif self._value is not None:
                    self._scheduler.step(self._value)
            except _REFUSALS as error:  # torch's schedulers check few arguments until they use them.
                if self._spec is None:
                    raise
                raise_refusal("scheduler", self._spec, error)

    def state_dict(self) -> dict[str, Any]:
        if hasattr(self._scheduler, "state_dict"):
            state = self._scheduler.state_dict()
        else:
            state = {key: value for key, value in vars(self._scheduler).items() if _is_plain(value)}
        losses = {"losses": (self._loss_sum, self._loss_count)} if self.watches_loss else {}
        return {"scheduler": state, "ticks": self._ticks, "value": self._value, **losses}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if hasattr(self._scheduler, "state_dict"):
            self._scheduler.load_state_dict(state["scheduler"])
        else:
            vars(self._scheduler).update(state["scheduler"])
        self._ticks, self._value = state["ticks"], state["value"]
        self._loss_sum, self._loss_count = state.get("losses", (0.0, 0))


def replay(
    schedulers: Collection[Scheduler],
    batches: BatchSource,
    step: int,
    history: Mapping[int, Mapping[str, float]],
    before_step: Callable[[int], None] = lambda step: None,
) -> None:
    """Advance new schedulers together to their state after `step`. Shifted epochs begin before step 1."""
    with _ignoring_warnings():
        for past in range(min(1, 1 - batches.shift), step + 1):
            before_step(past)
            row, ends_epoch = history.get(past, {}), batches.ends_epoch(past)
            validation = row if any(name.startswith("val/") for name in row) else None
            for scheduler in schedulers:
                if past >= 1 or scheduler.interval != "step":
                    scheduler.step(ends_epoch=ends_epoch, validation=validation, loss=row.get(TRAIN_LOSS))


def build_scheduler(optimizer: Any, params: TrainingParams, batches: BatchSource, task: Task) -> Scheduler:
    """Build the scheduler of params.yaml, and tell it the run's length in its own ticks."""
    spec, train = params.scheduler, params.train
    assert spec is not None
    metric, steps = watched_metric(spec, train), batches.last_step(train.epochs, train.steps)
    epochs = train.epochs or batches.epochs_in(steps)
    validations = -(-steps // train.eval_every) if train.eval_every else epochs
    interval = spec.interval or ("eval" if metric else "step")
    length = {"step": steps, "epoch": epochs, "eval": validations}[interval]
    target = resolve(spec.target, "params.yaml: scheduler")
    needed = [name for name in LENGTHS if declares(target, name) and name not in spec.params]
    if length is None and needed:
        raise UserError(
            f"params.yaml: {spec.target} needs {needed[0]}, but a stream has no known number of epochs. "
            f"Set scheduler.interval to step, or give scheduler.params.{needed[0]}."
        )
    offered = {**offers(task.data.info, length), "optimizer": optimizer}
    if (monitor := spec.monitor or metric) and declares(target, "patience"):
        offered["mode"] = task.goals.get(monitor.removeprefix("val/"), "min")
    rates = [deepcopy(group.get("lr")) for group in optimizer.param_groups]  # A tensor changes in place.
    try:
        built = call(spec.target, spec.params, "scheduler", optimizer, offers=offered)
    except _REFUSALS as error:
        raise_refusal("scheduler", spec, error)
    scheduler = Scheduler(built, optimizer, spec, train, spec)
    scheduler.replaced = _replaced_settings(optimizer, rates)
    return scheduler


def require_none_replaced(params: TrainingParams, schedulers: Mapping[str, Scheduler]) -> None:
    """Refuse an optimizer's setting that the scheduler replaces for every objective that has it."""
    if params.scheduler is None or (section := params.optimizer) is None:
        return
    is_replaced: dict[str, bool] = {}
    for name, scheduler in schedulers.items():
        for setting in section.for_objective(name).params:
            key = section.key_of(name, f"params.{setting}")
            is_replaced[key] = is_replaced.get(key, True) and setting in scheduler.replaced
    for key in filter(is_replaced.get, is_replaced):
        raise UserError(
            f"params.yaml sets {key}, which {params.scheduler.target} replaces with values of its own. "
            "Remove it, and set those under scheduler.params."
        )


def _replaced_settings(optimizer: Optimizer, rates: list[Any]) -> set[str]:
    """Name what a new scheduler has set for every group, as OneCycleLR and CyclicLR do."""
    groups = optimizer.param_groups
    replaced = {
        "lr": all(
            rate not in (group.get("initial_lr", rate), group.get("max_lr"))
            for group, rate in zip(groups, rates, strict=True)
        ),
        "momentum": all("max_momentum" in group and "betas" not in group for group in groups),
    }
    return {name for name, is_replaced in replaced.items() if is_replaced}


def _argument(scheduler: Any) -> str | None:
    """Name the first argument that `step` requires."""
    if not callable(getattr(scheduler, "step", None)):
        return None
    required = (
        argument.name
        for argument in inspect.signature(scheduler.step).parameters.values()
        if argument.default is argument.empty
        and argument.kind is argument.POSITIONAL_OR_KEYWORD
        and argument.name != "self"
    )
    return next(required, None)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)
