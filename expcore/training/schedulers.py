"""Steps any kind of learning-rate scheduler, at its interval and on its metric."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch.optim import Optimizer

from expcore.config.schema import TRAIN_LOSS, SchedulerParams, TrainingParams, TrainParams
from expcore.config.targets import call, declares, resolve
from expcore.data.batches import BatchSource
from expcore.errors import UserError
from expcore.runs.factories import LENGTHS, offers
from expcore.task import Task
from expcore.training.optimizers import ObjectiveOptimizer, raise_refusal

_COUNTS = ("epoch", "step", "t")
_REFUSALS = (ValueError, TypeError, ZeroDivisionError)


def wants_metric(scheduler: Any) -> bool:
    """Tell whether the `step` of a scheduler, or of its class, takes a metric."""
    return _argument(scheduler) not in (None, *_COUNTS)


def watched_metric(spec: SchedulerParams | None, train: TrainParams) -> str | None:
    """Name the validation metric that the scheduler steps on, if it has one."""
    if spec is None or spec.monitor == TRAIN_LOSS:
        return None
    if spec.monitor is None and not wants_metric(resolve(spec.target, "params.yaml: scheduler")):
        return None
    return spec.monitor or train.monitor or "val/loss"


class Scheduler:
    def __init__(
        self, optimizer: Optimizer, params: TrainingParams, batches: BatchSource, task: Task
    ) -> None:
        spec, train = params.scheduler, params.train
        assert spec is not None
        metric = watched_metric(spec, train)
        self._interval = spec.interval or ("eval" if metric else "step")
        self.watches_loss = spec.monitor == TRAIN_LOSS
        metric = TRAIN_LOSS if self.watches_loss else metric
        steps = batches.last_step(train.epochs, train.steps)
        epochs = train.epochs or batches.epochs_in(steps)
        validations = -(-steps // train.eval_every) if train.eval_every else epochs
        length = {"step": steps, "epoch": epochs, "eval": validations}[self._interval]
        target = resolve(spec.target, "params.yaml: scheduler")
        if length is None and (
            needed := [name for name in LENGTHS if declares(target, name) and name not in spec.params]
        ):
            raise UserError(
                f"params.yaml: {spec.target} needs {needed[0]}, but a stream has no known number of epochs. "
                f"Set scheduler.interval to step, or give scheduler.params.{needed[0]}."
            )
        offered = {**offers(task.data.info, length), "optimizer": optimizer}
        if metric and declares(target, "patience"):
            offered["mode"] = task.goals.get(metric.removeprefix("val/"), "min")
        self.optimizer = optimizer
        self._spec, rates = spec, [group.get("lr") for group in optimizer.param_groups]
        try:
            self._scheduler = call(spec.target, spec.params, "scheduler", optimizer, offers=offered)
        except _REFUSALS as error:
            raise_refusal("scheduler", spec, error)
        if not callable(getattr(self._scheduler, "step", None)):
            raise UserError(f"params.yaml: scheduler.target: what {spec.target} returns has no step method.")
        self.replaced = _replaced_settings(optimizer, rates)
        self._metric = metric if wants_metric(self._scheduler) else None
        if self._metric is None and spec.monitor:
            raise UserError(f"params.yaml: {spec.target} takes no metric. Set scheduler.monitor to null.")
        too_often = self._interval == "step" and not self.watches_loss
        if wants_metric(self._scheduler) and (self._metric is None or too_often):
            raise UserError(
                f"params.yaml: {spec.target} steps on a metric. "
                "Set scheduler.monitor to train/loss, or to one such as val/loss with scheduler.interval "
                "eval or epoch."
            )
        self._counts = _argument(self._scheduler) in _COUNTS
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
        if not {"step": True, "epoch": ends_epoch, "eval": validation}[self._interval]:
            return
        self._ticks += 1
        if self.watches_loss:
            self._value = self._loss_sum / self._loss_count if self._loss_count else None
            self._loss_sum, self._loss_count = 0.0, 0
        # At its first tick, torch warns if the optimizer has not stepped, as when fp16 skips the update.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning)
            if self._ticks == 1
            else nullcontext()
        ):
            try:
                if self._metric is None:
                    self._scheduler.step(*([self._ticks] if self._counts else []))
                elif self._value is not None:
                    self._scheduler.step(self._value)
            except _REFUSALS as error:  # torch's schedulers check few arguments until they use them.
                raise_refusal("scheduler", self._spec, error)

    def replay(self, batches: BatchSource, step: int, history: Mapping[int, Mapping[str, float]]) -> None:
        """Advance a new scheduler to its state after `step`. Shifted epochs begin before step 1."""
        first = 1 if self._interval == "step" else min(1, 1 - batches.shift)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            for past in range(first, step + 1):
                self.replay_step(batches, past, history.get(past, {}))

    def replay_step(self, batches: BatchSource, step: int, row: Mapping[str, float]) -> None:
        validation = row if any(name.startswith("val/") for name in row) else None
        self.step(ends_epoch=batches.ends_epoch(step), validation=validation, loss=row.get(TRAIN_LOSS))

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


def build_schedulers(
    optimizers: Sequence[ObjectiveOptimizer], params: TrainingParams, batches: BatchSource, task: Task
) -> list[Scheduler]:
    """Build a scheduler for each optimizer, and refuse a setting of theirs that all schedulers replace."""
    if params.scheduler is None or not optimizers:
        return []
    schedulers = [Scheduler(objective.optimizer, params, batches, task) for objective in optimizers]
    if unused := [
        key for key in params.optimizer.params if all(key in built.replaced for built in schedulers)
    ]:
        raise UserError(
            f"params.yaml sets optimizer.params.{unused[0]}, which {params.scheduler.target} replaces with "
            "values of its own. Remove it, and set those under scheduler.params."
        )
    return schedulers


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
