"""Computes a batch's gradient over micro-batches and ranks, and detects divergence."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from expcore.config.schema import TrainParams
from expcore.data.loader import MicroBatch
from expcore.devices import autocast
from expcore.errors import UserError
from expcore.runs.context import RunContext
from expcore.runs.history import fetch
from expcore.training.objectives import Metrics, OptimizedLoss
from expcore.training.strategies import Strategy

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
FIRST_SCALE = 2.0**16
"""The initial fp16 loss scale, which is halved at each skipped update."""
_LEAST_SCALE = 2.0**-16
_MOST_PENDING = 256


class Gradients:
    def __init__(self, strategy: Strategy, train: TrainParams, scaler: GradScaler | None) -> None:
        self._strategy, self._ranks, self._scaler = strategy, strategy.ranks, scaler
        self._batch_size, self._is_fp32 = train.batch_size, train.precision == "fp32"
        self._autocast = autocast(train.precision, strategy.device)

    def compute(self, objective: OptimizedLoss, micro_batches: Sequence[MicroBatch]) -> Metrics:
        """Leave the batch's gradient in the objective's parameters, and return its metrics.

        A batch with no weight has neither.
        """
        for parameter in objective.parameters:
            parameter.grad = None
        if len(micro_batches) > 1 or self._ranks.size > 1:
            return self._accumulate(objective, micro_batches)
        metrics = self._forward(objective, micro_batches[0])
        if "weight" in metrics and not _pop_weight(metrics, micro_batches[0]):
            return {}
        self._strategy.backward(self._scaled(metrics["loss"]))
        return metrics

    def _forward(self, objective: OptimizedLoss, micro_batch: MicroBatch) -> Metrics:
        strategy = self._strategy
        if self._is_fp32 and micro_batch.examples > 1:  # This skips two contexts that would do nothing.
            return strategy.forward(objective.loss, micro_batch.batch)
        with self._autocast(), _single_example(strategy.task) if micro_batch.examples <= 1 else nullcontext():
            return strategy.forward(objective.loss, micro_batch.batch)

    def _scaled(self, loss: Tensor) -> Tensor:
        return loss if self._scaler is None else self._scaler.scale(loss)

    def _accumulate(self, objective: OptimizedLoss, micro_batches: Sequence[MicroBatch]) -> Metrics:
        strategy = self._strategy
        sums: Metrics = {}
        weights: dict[str, float] = {"loss": 0.0}
        # The total weight is known only at the end. A guess at it keeps fp16 gradients in range meanwhile.
        guess = self._batch_size / self._ranks.size if strategy.averages else 0.0
        for micro_batch in micro_batches:
            with strategy.micro_batch(is_last=micro_batch is micro_batches[-1]):
                metrics = self._forward(objective, micro_batch)
                weight = _pop_weight(metrics, micro_batch)
                guess = guess or weight * len(micro_batches)
                if weight or not micro_batch.examples or strategy.averages:  # The other ranks wait for it.
                    loss = metrics["loss"] * (weight / guess if weight else 0.0)
                    strategy.backward(self._scaled(loss), counts=bool(weight))
            if weight:
                for name, value in metrics.items():
                    value = value.detach().float() if isinstance(value, Tensor) else value
                    sums[name] = sums.get(name, 0.0) + value * weight
                    weights[name] = weights.get(name, 0.0) + weight
        return self._combine(objective.parameters, sums, weights, guess)

    def _combine(
        self, parameters: list[Tensor], sums: Metrics, weights: dict[str, float], guess: float
    ) -> Metrics:
        totals: dict[str, float] = {}
        for theirs in self._ranks.gather(weights):
            for name, weight in theirs.items():
                totals[name] = totals.get(name, 0.0) + weight
        if not totals["loss"]:
            for parameter in parameters:
                parameter.grad = None  # A dummy has left zeros.
            return {}
        factor = (self._batch_size if self._strategy.averages else guess) / totals["loss"]
        for parameter in parameters:
            if factor != 1 and parameter.grad is not None:
                parameter.grad.mul_(factor)
        if self._ranks.size == 1:
            return {name: sums[name] / total for name, total in totals.items()}
        self._strategy.reduce(parameters)
        vector = torch.zeros(len(totals), device=self._strategy.device)
        for position, (name, total) in enumerate(totals.items()):
            if name in sums:
                vector[position] += torch.as_tensor(sums[name]).reshape(()) / total
        self._ranks.all_reduce([vector])
        return dict(zip(totals, vector.unbind(), strict=True))


def _pop_weight(metrics: Metrics, micro_batch: MicroBatch) -> float:
    weight = float(metrics.pop("weight", micro_batch.examples))
    if not 0 <= weight < math.inf:
        raise UserError(f'The loss gives the "weight" {weight}. It must be a finite number from 0 up.')
    return weight if micro_batch.examples else 0.0


@contextmanager
def _single_example(task: nn.Module) -> Iterator[None]:
    """Make each BatchNorm layer that gets one value per channel use its running statistics."""

    def before(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as stack:
        for layer in task.modules():
            if isinstance(layer, BATCH_NORMS) and layer.training:
                stack.callback(layer.train)
                stack.callback(layer.register_forward_pre_hook(before).remove)
        yield


class DivergenceCheck:
    """Fails a run whose loss or gradient is not finite, or whose fp16 updates are all skipped.

    Values on a GPU are read in blocks, so that a step does not wait for the device.
    """

    def __init__(self, context: RunContext, scaler: GradScaler | None) -> None:
        self._context, self._scaler = context, scaler
        self._pending: list[tuple[int, str, Tensor]] = []

    def observe(self, name: str, value: float | Tensor) -> None:
        if isinstance(value, Tensor):
            self._pending.append((self._context.loop.step, name, value))
            if len(self._pending) >= _MOST_PENDING:
                self.flush()
        elif not math.isfinite(value):
            raise self._error(self._context.loop.step, name, value)

    def flush(self) -> None:
        """Check the values that are still on the device. Call this before anything is saved."""
        pending, self._pending = self._pending, []
        for (step, name, _), value in zip(pending, fetch([entry[2] for entry in pending]), strict=True):
            if not math.isfinite(value):
                raise self._error(step, name, value)
        self._require_scale_above(_LEAST_SCALE)

    def require_an_update(self) -> None:
        """Refuse a run that ends with every update skipped."""
        if steps := self._context.loop.step:
            self._require_scale_above(FIRST_SCALE * 0.5**steps)

    def _require_scale_above(self, least: float) -> None:
        if self._scaler is not None and (scale := self._scaler.get_scale()) <= least:
            raise UserError(
                f"Under fp16 the updates are being skipped, since the gradient is not finite even at a loss "
                f"scale of {scale:.3g}, by step {self._context.loop.step}. Fix the loss, or set "
                "train.precision to bf16."
            )

    def _error(self, step: int, name: str, value: float) -> UserError:
        fix = "Lower optimizer.params.lr, set train.clip_norm or fix the loss"
        advice = f"{fix}, and run `dvc repro`."
        if self._context.checkpointer.step:
            advice = (
                f"Checkpoints from before it are kept. {fix}; `expcore adopt` then continues from the last."
            )
        return UserError(f"The {name} became {value} at step {step}. {advice}")
