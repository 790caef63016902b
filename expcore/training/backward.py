"""Computes a batch's gradient over micro-batches and ranks, checks it, and keeps the ranks in step."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from expcore.checkpoint.weights import saved_buffers
from expcore.config.schema import TrainParams
from expcore.data.loader import MicroBatch
from expcore.devices import autocast
from expcore.diagnostics import gradient_norm
from expcore.errors import UserError
from expcore.runs.context import RunContext
from expcore.task import Loss, Task
from expcore.training.optimizers import ObjectiveOptimizer
from expcore.util.ranks import Ranks

Metrics = dict[str, Any]
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class _LossModule(nn.Module):
    """DistributedDataParallel wraps this. Only the loss leaves `forward`, as only it gets a gradient."""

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
        """`ddp_loss` runs under DDP. Without it, an all-reduce follows the backward pass."""
        self._task, self._ranks, self._device, self._scaler = task, context.ranks, context.device, scaler
        self._batch_size = train.batch_size
        self._autocast = autocast(train.precision, context.device)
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

    def _forward(self, objective: ObjectiveOptimizer, micro_batch: MicroBatch) -> Metrics:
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

    def compute(self, objective: ObjectiveOptimizer, micro_batches: Sequence[MicroBatch]) -> Metrics:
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

    def _accumulate(self, objective: ObjectiveOptimizer, micro_batches: Sequence[MicroBatch]) -> Metrics:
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
            index: each.grad.is_sparse for index, each in enumerate(parameters) if each.grad is not None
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

    def _all_reduce(self, parameters: list[Tensor], sparse: Mapping[int, bool]) -> None:
        gradients = {}
        for index in sorted(sparse):
            each = parameters[index]
            gradients[index] = torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
        self._ranks.all_reduce(gradients.values())
        for index, gradient in gradients.items():
            parameters[index].grad = gradient.to_sparse(1) if sparse[index] else gradient


def as_metrics(result: Any) -> Metrics:
    metrics = {"loss": result.get("loss"), **result} if isinstance(result, Mapping) else {"loss": result}
    loss = metrics["loss"]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UserError(
            f'The loss is a {what}. Return one mean as a tensor, or a dict that has it under "loss".'
        )
    return metrics


def clip_gradients(parameters: list[Tensor], limit: float | None, device: torch.device) -> float | Tensor:
    """Return the total norm before clipping. On a GPU it stays there, so that nothing waits."""
    on_cpu = device.type == "cpu"
    gradients = [gradient for each in parameters if (gradient := each.grad) is not None]
    if on_cpu and all(each.dtype is torch.float32 and not each.is_sparse for each in gradients):
        norm = math.hypot(*[torch.linalg.vector_norm(each).item() for each in gradients])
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
    """A BatchNorm layer that gets one value per channel uses its running statistics for that pass."""

    def before(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as stack:
        for layer in task.modules():
            if isinstance(layer, _BATCH_NORMS) and layer.training:
                stack.callback(layer.train)
                stack.callback(layer.register_forward_pre_hook(before).remove)
        yield


def _is_reentrant(loss: Tensor) -> bool:
    """Tell whether the loss's graph holds a reentrant activation checkpoint."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [before for before, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)


class Replicas:
    """Making this gives every rank the parameters and buffers of rank 0."""

    def __init__(self, task: Task, ranks: Ranks) -> None:
        self._task, self._ranks = task, ranks
        buffers = saved_buffers(task)
        self._names = set(buffers)
        ranks.broadcast([*task.parameters(), *buffers.values()])

    def sync_buffers(self) -> None:
        """A checkpoint holds only rank 0's buffers, so the others take those after each step."""
        if self._ranks.size > 1:
            self._ranks.broadcast(each for name, each in self._task.named_buffers() if name in self._names)

    def require_same_weights(self) -> None:
        if self._ranks.size == 1:
            return
        sums = [each.detach().double().sum().item() for each in self._task.parameters()]
        if len({repr(each) for each in self._ranks.gather(sums)}) > 1:
            raise UserError(
                "train.loop ended with different weights on each process, so each trained on its share "
                "alone. Wrap the model in DistributedDataParallel in the loop, or set train.processes to 1."
            )
