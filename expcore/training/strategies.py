"""Spreads a task over a run's processes: not at all, or as a whole copy on each. sharding.py has FSDP."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from expcore.checkpoint.sharded import is_sharded
from expcore.checkpoint.weights import saved_buffers
from expcore.diagnostics import gradient_norm
from expcore.errors import UserError
from expcore.runs.context import RunContext
from expcore.task import Loss, Task
from expcore.training.objectives import Metrics, OptimizedLoss, as_metrics
from expcore.util.graphs import nodes_of
from expcore.util.ranks import Ranks


class Strategy:
    """Trains on one process. A subclass overrides the methods in which several processes differ."""

    averages = False
    """Whether the backward pass itself averages the gradients over the ranks."""

    def __init__(self, context: RunContext) -> None:
        self.ranks, self.device = context.ranks, context.device

    def building(self) -> AbstractContextManager[torch.device]:
        """Return the context in which to build and `place` the task. It gives the device to build on."""
        return nullcontext(self.device)

    def place(self, task: Task) -> None:
        """Take the task, which has its first weights and is not yet restored."""
        self.task = task

    def start(self, objectives: Sequence[OptimizedLoss], *, weighted: bool) -> None:
        """Do nothing. This comes after the task is restored, and before its first step."""

    def micro_batch(self, *, is_last: bool) -> AbstractContextManager[Any]:
        """Return the context for one forward and backward pass of several."""
        return nullcontext()

    def forward(self, loss: Callable[[Any], Loss], batch: Any) -> Metrics:
        return as_metrics(loss(batch))

    def backward(self, loss: Tensor, *, counts: bool = True) -> None:
        """Add the loss's gradient. A pass that `counts` for nothing only keeps the ranks in step."""
        loss.backward()

    def reduce(self, parameters: list[Tensor]) -> None:
        """Do nothing. Several ranks complete their gradients here, after the last backward pass."""

    def clip(self, parameters: list[Tensor], limit: float | None) -> float | Tensor:
        """Clip the gradients, and return their earlier norm. On a GPU it stays there, so nothing waits."""
        on_cpu = self.device.type == "cpu"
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

    def sync_buffers(self) -> None:
        """Do nothing. Several ranks take rank 0's buffers, since a checkpoint stores only those."""

    def require_same_weights(self) -> None:
        """Do nothing. Several ranks check that a user's own loop has kept their weights equal."""


class Distributed(Strategy):
    """Keeps equal on all ranks what each has whole: the buffers, and any parameter that is not sharded."""

    def start(self, objectives: Sequence[OptimizedLoss], *, weighted: bool) -> None:
        self._buffers = set(saved_buffers(self.task))
        self.ranks.broadcast(parameter for parameter in self.task.parameters() if not is_sharded(parameter))
        self.sync_buffers()

    def sync_buffers(self) -> None:
        self.ranks.broadcast(buffer for name, buffer in self.task.named_buffers() if name in self._buffers)


class DataParallel(Distributed):
    """Keeps a whole copy of the task on each rank. It uses DDP where that fits, and else an all-reduce."""

    _ddp: DistributedDataParallel | None = None

    def start(self, objectives: Sequence[OptimizedLoss], *, weighted: bool) -> None:
        super().start(objectives, weighted=weighted)
        # DDP needs one backward pass, a fixed set of trainable parameters, and weights known beforehand.
        if len(objectives) != 1 or weighted or not all(own.requires_grad for own in self.task.parameters()):
            return
        # Looking for unused parameters also stops DDP from regrouping its buckets after the first step,
        # which would add in another order after a resume.
        known = inspect.signature(DistributedDataParallel).parameters  # These differ between releases.
        syncing = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        options: dict[str, Any] = {"find_unused_parameters": True, syncing: False}
        if "init_sync" in known:  # Without it, DDP would send the parameters again.
            options["init_sync"] = False
        self._ddp, self.averages = DistributedDataParallel(_LossModule(self.task), **options), True

    def micro_batch(self, *, is_last: bool) -> AbstractContextManager[Any]:
        return self._ddp.no_sync() if self._ddp and not is_last else nullcontext()

    def forward(self, loss: Callable[[Any], Loss], batch: Any) -> Metrics:
        if self._ddp is None:
            return super().forward(loss, batch)
        metrics = {"loss": self._ddp(loss, batch), **self._ddp.module.metrics}
        if "weight" in metrics:
            raise UserError(
                'The loss gives a "weight" for some batches only. Give it for all, in eval mode too.'
            )
        return metrics

    def backward(self, loss: Tensor, *, counts: bool = True) -> None:
        try:
            loss.backward()
        except RuntimeError as error:
            if self._ddp is None or isinstance(error, torch.OutOfMemoryError) or not _is_reentrant(loss):
                raise
            raise UserError(
                "With train.processes above 1, activation checkpointing needs use_reentrant=False. "
                "Pass that to torch.utils.checkpoint.checkpoint."
            ) from error

    def reduce(self, parameters: list[Tensor]) -> None:
        if self._ddp is None:
            sum_gradients(parameters, self.ranks)

    def require_same_weights(self) -> None:
        sums = [parameter.detach().double().sum().item() for parameter in self.task.parameters()]
        if len({repr(theirs) for theirs in self.ranks.gather(sums)}) > 1:
            raise UserError(
                "train.loop ended with different weights on each process, so each trained on its share "
                "alone. Wrap the model in DistributedDataParallel in the loop, or set train.processes to 1."
            )


def sum_gradients(parameters: Sequence[Tensor], ranks: Ranks) -> None:
    """Replace each gradient by its sum over the ranks. A parameter that no rank has used gets none."""
    own = {index: tensor.grad.is_sparse for index, tensor in enumerate(parameters) if tensor.grad is not None}
    sparse = {index: is_sparse for theirs in ranks.gather(own) for index, is_sparse in theirs.items()}
    gradients = {}
    for index in sorted(sparse):
        parameter = parameters[index]
        gradients[index] = (
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        )
    ranks.all_reduce(gradients.values())
    for index, gradient in gradients.items():
        parameters[index].grad = gradient.to_sparse(1) if sparse[index] else gradient


class _LossModule(nn.Module):
    """Turns a loss function into a module for DDP. `forward` returns only the loss, and keeps the rest."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task
        self.metrics: Metrics = {}

    def forward(self, loss: Callable[[Any], Loss], batch: Any) -> Any:
        self.metrics = as_metrics(loss(batch))
        return self.metrics.pop("loss")


def _is_reentrant(loss: Tensor) -> bool:
    """Tell whether the loss's graph contains a reentrant activation checkpoint."""
    return any(node.name() == "CheckpointFunctionBackward" for node in nodes_of(loss))
