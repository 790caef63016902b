"""Chooses the weights that a run keeps: scores the validation split, tracks the best, and averages (EMA)."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from expcore.checkpoint.sharded import is_sharded, local, sharded_like
from expcore.checkpoint.weights import plain_parameters
from expcore.config.schema import EmaParams, TrainParams
from expcore.data.datasets import Split
from expcore.data.workers import KeptWorkers
from expcore.errors import UserError, suggestion
from expcore.evaluation.scoring import CONFUSION, Scorer, Scores
from expcore.runs.context import RunContext
from expcore.task import Task, defines, evaluating
from expcore.util.randomness import reseed

NO_SELECTION = {"value": None, "step": None, "waited": 0, "validated": None}
"""The selection before any validation: best value, its step, validations since, and the latest's step."""


class Validator:
    def __init__(self, context: RunContext, task: Task, train: TrainParams, max_batches: int | None) -> None:
        self._context, self._task, self._train = context, task, train
        options, ranks = context.loader_options(train), context.ranks
        workers = context.at_close.enter_context(closing(KeptWorkers()))
        self._scorer = Scorer(
            task,
            context.seed,
            train.micro_batch_size,
            train.precision,
            options,
            ranks,
            max_batches,
            workers=workers,
            lockstep=context.shards is not None,
        )
        self.selection: dict[str, Any] = dict(NO_SELECTION)

    @property
    def out_of_patience(self) -> bool:
        return self._train.patience is not None and self.selection["waited"] >= self._train.patience

    def validate(self) -> dict[str, float]:
        """Score and log the task's current weights, and save them if they are the best so far."""
        loop, monitor = self._context.loop, self._train.monitor
        metrics = self.measure()
        self._context.recorder.set_scalars(metrics, loop.step, loop.epoch)
        if monitor:
            self._select(loop.step, monitor, metrics[monitor])
        self.selection["validated"] = loop.step
        return metrics

    def measure(self) -> dict[str, float]:
        metrics = self._scores(self._scorer.score)
        if self._train.monitor:
            _require_reported("train.monitor", self._train.monitor, metrics)
        return metrics

    def show(self) -> None:
        """Call `Task.on_validation`. The next step is seeded anew, so its draws change nothing."""
        if defines(self._task, "on_validation"):
            reseed(self._context.seed, "on_validation", self._context.loop.step, device=self._context.device)
            with evaluating(self._task, "val"), torch.no_grad():
                self._task.on_validation()

    def best_weights(self) -> dict[str, Any]:
        checkpointer = self._context.checkpointer
        return checkpointer.read_part(checkpointer.store.needs[0], "task")

    def require_metrics(self, monitors: Mapping[str, str]) -> None:
        """Check on as few batches as possible that the task reports the metric that each key names."""
        scorer = replace(self._scorer, options=replace(self._scorer.options, workers=0))
        try:
            metrics = self._scores(partial(scorer.score_batches, most=1))
        except UserError:
            raise
        except Exception:
            metrics = {}
        if not set(monitors.values()) <= metrics.keys():  # A metric such as AUC may need more than one batch.
            metrics = self._scores(scorer.score)
        for key, name in monitors.items():
            _require_reported(key, name, metrics)
            if name.removeprefix("val/") not in self._task.goals:
                raise UserError(
                    f"params.yaml: {key} is {name}, but {type(self._task).__name__}.goals does not say "
                    f'which way is good. Add {name.removeprefix("val/")!r}: "min" or "max" to goals, '
                    "or set it to null."
                )

    def _scores(self, score: Callable[[str, Split], Scores]) -> dict[str, float]:
        """Return the metrics of the val split and of `Task.validate`, under their names in the history."""
        examples = self._task.data.val
        metrics = self._scorer.with_own("val", {} if examples is None else score("val", examples).metrics)
        return {f"val/{name}": value for name, value in metrics.items() if name != CONFUSION}

    def _select(self, step: int, monitor: str, value: float) -> None:
        selection, was_waiting = self.selection, not self.out_of_patience
        again = selection["validated"] == step
        sign = 1 if self._task.goals[monitor.removeprefix("val/")] == "min" else -1
        if math.isfinite(value) and (selection["value"] is None or sign * value < sign * selection["value"]):
            selection.update(value=value, step=step, waited=0)
            self._context.checkpointer.save_part(f"best-{step}{'-again' * again}.pt", "task")
        elif not again:
            selection["waited"] += 1
        if was_waiting and self.out_of_patience:
            message = "Stopping early at step %d: %s has not improved since step %s."
            self._context.log.info(message, step, monitor, selection["step"])


def _require_reported(key: str, monitor: str, metrics: Mapping[str, float]) -> None:
    if monitor not in metrics:
        raise UserError(
            f"params.yaml: {key} is {monitor}, which the task does not report.{suggestion(monitor, metrics)} "
            "Or set it to null."
        )


def require_useful_average(train: TrainParams, total_steps: int) -> None:
    """Refuse an EMA that would never be updated, or would mostly consist of the initial weights."""
    if train.ema is None:
        return
    updates = total_steps // train.ema.every
    if not updates:
        raise UserError(
            f"params.yaml: train.ema.every is {train.ema.every}, and the run has only {total_steps} steps, "
            "so nothing would be averaged. Lower it, or set train.ema to null."
        )
    if not train.ema.warmup and train.init is None and (share := train.ema.decay**updates) > 0.5:
        raise UserError(
            f"params.yaml: after all {total_steps} steps, the initial weights would still make up "
            f"{share:.0%} of the EMA, which is what is scored. Set train.ema.warmup to true, or lower "
            "train.ema.decay."
        )


class Ema:
    """Keeps an exponential moving average of the trainable parameters, without buffers or frozen ones."""

    def __init__(self, task: nn.Module, params: EmaParams) -> None:
        self._parameters = plain_parameters(task)
        self._params = params
        self._averages: dict[str, Tensor] = {}
        self._add_trainable()

    def update(self, step: int) -> None:
        if step % self._params.every == 0:
            blend = get_ema_multi_avg_fn(self._params.decay_at(step))
            self._add_trainable()
            kinds: dict[torch.dtype, list[str]] = {}
            for name, average in self._averages.items():
                kinds.setdefault(average.dtype, []).append(name)
            for dtype, names in kinds.items():
                live = [local(self._parameters[name]).detach().to(dtype) for name in names]
                blend([local(self._averages[name]) for name in names], live, 0)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swap the averages into the task for the length of the block."""
        own = {name: _swap_in(self._parameters[name], average) for name, average in self._averages.items()}
        try:
            yield
        finally:
            for name, values in own.items():
                _swap_in(self._parameters[name], values)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._averages)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._averages = {}
        for name, saved in state.items():
            parameter = self._parameters[name]
            self._averages[name] = _at_least_fp32(parameter).copy_(sharded_like(parameter, saved))

    def _add_trainable(self) -> None:
        # A layer that is unfrozen later joins then.
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and name not in self._averages:
                self._averages[name] = _at_least_fp32(parameter)


def _swap_in(parameter: Tensor, values: Tensor) -> Tensor:
    """Give a parameter other values, and return those that it had."""
    if is_sharded(parameter):  # FSDP keeps the address of its rows.
        before: Tensor = local(parameter).clone()
        local(parameter).copy_(local(values))
    else:
        before, parameter.data = parameter.data, values.to(parameter.dtype)
    return before


def _at_least_fp32(parameter: Tensor) -> Tensor:
    # In 16 bits, a step of a thousandth rounds to nothing.
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)
