"""Computes a batch's gradient over micro-batches and ranks, clips it, and detects divergence."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from expcore.checkpoint.weights import saved_buffers
from expcore.config.schema import TrainParams
from expcore.data.loader import MicroBatch
from expcore.devices import autocast
from expcore.diagnostics import gradient_norm
from expcore.errors import UserError
from expcore.runs.context import RunContext
from expcore.runs.history import fetch
from expcore.task import Loss, Task
from expcore.training.objectives import OptimizedLoss
from expcore.util.ranks import Ranks

Metrics = dict[str, Any]
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


FIRST_SCALE = 2.0**16
"""The initial fp16 loss scale, which is halved at each skipped update."""
_LEAST_SCALE = 2.0**-16
_MOST_PENDING = 256


class _LossModule(nn.Module):
    """Turns a loss function into a module for DDP. `forward` returns only the loss, and keeps the rest."""

    def __init__(self, task: Task, loss: Callable[[Any], Loss]) -> None:
        super().__init__()
        self.task = task
        self._loss = [loss]
        self.metrics: Metrics = {}

    def forward(self, batch: Any) -> Any:
        self.metrics = as_metrics(self._loss[0](batch))
        return self.metrics.pop("loss")


class Gradients:
    def __init__(
        self, context: RunContext, task: Task, train: TrainParams, scaler: Any, ddp_loss: Any
    ) -> None:
        """Run `ddp_loss` under DDP if it is given. Otherwise an all-reduce follows the backward pass."""
        self._task, self._ranks, self._device, self._scaler = task, context.ranks, context.device, scaler
        self._batch_size = train.batch_size
        self._autocast = autocast(train.precision, context.device)
        self._is_plain = train.precision == "fp32" and ddp_loss is None
        self._ddp = None
        if ddp_loss is not None:
            # Looking for unused parameters also stops DDP from regrouping its buckets after the first
            # step, which would add in another order after a resume. `Replicas` syncs the buffers.
            module = _LossModule(task, ddp_loss)
            known = inspect.signature(DistributedDataParallel).parameters  # These differ between releases.
            syncing = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
            options: dict[str, Any] = {"find_unused_parameters": True, syncing: False}
            if "init_sync" in known:  # Without it, DDP sends the parameters that `Replicas` has just sent.
                options["init_sync"] = False
            self._ddp = DistributedDataParallel(module, **options)

    def _forward(self, objective: OptimizedLoss, micro_batch: MicroBatch) -> Metrics:
        if self._is_plain and micro_batch.examples > 1:  # This skips two contexts that would do nothing.
            return as_metrics(objective.loss(micro_batch.batch))
        with self._autocast(), _single_example(self._task) if micro_batch.examples <= 1 else nullcontext():
            if self._ddp is None:
                return as_metrics(objective.loss(micro_batch.batch))
            return {"loss": self._ddp(micro_batch.batch), **self._ddp.module.metrics}

    def _backward(self, loss: Tensor) -> None:
        try:
            (loss if self._scaler is None else self._scaler.scale(loss)).backward()
        except RuntimeError as error:
            if self._ddp is None or isinstance(error, torch.OutOfMemoryError) or not _is_reentrant(loss):
                raise
            raise UserError(
                "With train.processes above 1, activation checkpointing needs use_reentrant=False. "
                "Pass that to torch.utils.checkpoint.checkpoint."
            ) from error

    def compute(self, objective: OptimizedLoss, micro_batches: Sequence[MicroBatch]) -> Metrics:
        """Leave the batch's gradient in the objective's parameters, and return its metrics.

        A batch with no weight has neither.
        """
        for parameter in objective.parameters:
            parameter.grad = None
        if len(micro_batches) > 1 or self._ranks.size > 1:
            return self._accumulate(objective, micro_batches)
        metrics = self._forward(objective, micro_batches[0])
        if "weight" in metrics and not self._weight(metrics, micro_batches[0]):
            return {}
        self._backward(metrics["loss"])
        return metrics

    def _accumulate(self, objective: OptimizedLoss, micro_batches: Sequence[MicroBatch]) -> Metrics:
        sums: Metrics = {}
        weights: dict[str, float] = {"loss": 0.0}
        # The total weight is known only at the end. A guess at it keeps fp16 gradients in range meanwhile.
        guess = self._batch_size / self._ranks.size if self._ddp else 0.0
        for micro_batch in micro_batches:
            with self._ddp.no_sync() if self._ddp and micro_batch is not micro_batches[-1] else nullcontext():
                metrics = self._forward(objective, micro_batch)
                weight = self._weight(metrics, micro_batch)
                guess = guess or weight * len(micro_batches)
                if weight or not micro_batch.examples:  # A dummy still takes part in DDP's all-reduce.
                    self._backward(metrics["loss"] * (weight / guess if weight else 0.0))
            if weight:
                for name, value in metrics.items():
                    value = value.detach().float() if isinstance(value, Tensor) else value
                    sums[name] = sums.get(name, 0.0) + value * weight
                    weights[name] = weights.get(name, 0.0) + weight
        return self._combine(objective.parameters, sums, weights, guess)

    def _weight(self, metrics: Metrics, micro_batch: MicroBatch) -> float:
        if self._ddp is not None and "weight" in metrics:
            raise UserError(
                'The loss gives a "weight" for some batches only. Give it for all, in eval mode too.'
            )
        weight = float(metrics.pop("weight", micro_batch.examples))
        if not 0 <= weight < math.inf:
            raise UserError(f'The loss gives the "weight" {weight}. It must be a finite number from 0 up.')
        return weight if micro_batch.examples else 0.0

    def _combine(
        self, parameters: list[Tensor], sums: Metrics, weights: dict[str, float], guess: float
    ) -> Metrics:
        has_gradient = {
            index: tensor.grad.is_sparse for index, tensor in enumerate(parameters) if tensor.grad is not None
        }
        reports = self._ranks.gather((weights, {} if self._ddp else has_gradient))
        totals: dict[str, float] = {}
        for theirs, _ in reports:
            for name, weight in theirs.items():
                totals[name] = totals.get(name, 0.0) + weight
        if not totals["loss"]:
            for parameter in parameters:
                parameter.grad = None  # A dummy has left zeros.
            return {}
        factor = (self._batch_size if self._ddp else guess) / totals["loss"]
        for parameter in parameters:
            if factor != 1 and parameter.grad is not None:
                parameter.grad.mul_(factor)
        if self._ranks.size == 1:
            return {name: sums[name] / total for name, total in totals.items()}
        sparse = {index: is_sparse for _, found in reports for index, is_sparse in found.items()}
        self._all_reduce(parameters, sparse)
        vector = torch.zeros(len(totals), device=self._device)
        for position, (name, total) in enumerate(totals.items()):
            if name in sums:
                vector[position] += torch.as_tensor(sums[name]).reshape(()) / total
        self._ranks.all_reduce([vector])
        return dict(zip(totals, vector.unbind(), strict=True))

    def average(self, parameters: list[Tensor], share: float) -> None:
        """Replace each gradient by its mean over the ranks, of which this one has that `share`."""
        own = {index: tensor.grad for index, tensor in enumerate(parameters) if tensor.grad is not None}
        reports = self._ranks.gather(
            {index: gradient.mul_(share).is_sparse for index, gradient in own.items()}
        )
        self._all_reduce(parameters, {index: sparse for found in reports for index, sparse in found.items()})

    def _all_reduce(self, parameters: list[Tensor], sparse: Mapping[int, bool]) -> None:
        gradients = {}
        for index in sorted(sparse):
            parameter = parameters[index]
            gradients[index] = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            )
        self._ranks.all_reduce(gradients.values())
        for index, gradient in gradients.items():
            parameters[index].grad = gradient.to_sparse(1) if sparse[index] else gradient


def as_metrics(result: Any) -> Metrics:
    if type(result) is Tensor and result.numel() == 1:
        return {"loss": result}
    metrics = {"loss": result.get("loss"), **result} if isinstance(result, Mapping) else {"loss": result}
    loss = metrics["loss"]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UserError(
            f'The loss is a {what}. Return one mean as a tensor, or a dict that has it under "loss".'
        )
    return metrics


def clip_gradients(parameters: list[Tensor], limit: float | None, device: torch.device) -> float | Tensor:
    """Clip the gradients, and return their earlier norm. On a GPU it stays there, so that nothing waits."""
    on_cpu = device.type == "cpu"
    gradients = [gradient for tensor in parameters if (gradient := tensor.grad) is not None]
    if on_cpu and all(grad.dtype is torch.float32 and not grad.is_sparse for grad in gradients):
        norm = math.hypot(*[torch.linalg.vector_norm(grad).item() for grad in gradients])
        if limit is not None and norm > limit:
            for gradient in gradients:
                gradient.mul_(limit / (norm + 1e-6))
        return norm
    total = gradient_norm(parameters)
    if limit is not None:
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, total, foreach=False if on_cpu else None)
    return total.item() if on_cpu else total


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


def _is_reentrant(loss: Tensor) -> bool:
    """Tell whether the loss's graph contains a reentrant activation checkpoint."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [before for before, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)


class Replicas:
    """Keeps the task equal on all ranks, starting by broadcasting rank 0's parameters and buffers."""

    def __init__(self, task: Task, ranks: Ranks) -> None:
        self._task, self._ranks = task, ranks
        buffers = saved_buffers(task)
        self._names = set(buffers)
        ranks.broadcast([*task.parameters(), *buffers.values()])

    def sync_buffers(self) -> None:
        """Broadcast rank 0's buffers, since a checkpoint stores only those."""
        if self._ranks.size > 1:
            self._ranks.broadcast(
                buffer for name, buffer in self._task.named_buffers() if name in self._names
            )

    def require_same_weights(self) -> None:
        if self._ranks.size == 1:
            return
        sums = [parameter.detach().double().sum().item() for parameter in self._task.parameters()]
        if len({repr(theirs) for theirs in self._ranks.gather(sums)}) > 1:
            raise UserError(
                "train.loop ended with different weights on each process, so each trained on its share "
                "alone. Wrap the model in DistributedDataParallel in the loop, or set train.processes to 1."
            )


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
