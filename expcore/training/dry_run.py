"""Runs a task once before training, to shape its lazy layers and to find mistakes early."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.parameter import is_lazy

from expcore.config.schema import TrainingParams, TrainParams
from expcore.data.batches import BatchSource
from expcore.devices import autocast
from expcore.errors import UserError, listing
from expcore.runs.context import RunContext
from expcore.task import Task, evaluating
from expcore.training.backward import as_metrics
from expcore.training.schedulers import watched_metric
from expcore.training.validation import Validator
from expcore.util.randomness import reseed


def try_loss(context: RunContext, task: Task, train: TrainParams, batches: BatchSource) -> bool:
    """Shape any lazy layers on the next batch, and return whether the loss gives a weight.

    Only DDP needs that answer, so without it and without lazy layers the loss is not run.
    """
    if not _unshaped(task) and (context.ranks.size == 1 or train.loop is not None):
        return False
    batch = batches.peek(context.loop.step + 1)
    reseed(context.seed, "lazy", device=context.device)
    # Gradients stay on, since a loss may differentiate.
    with (
        _leaving_no_trace(context, task),
        evaluating(task, "train"),
        autocast(train.precision, context.device)(),
    ):
        results = [as_metrics(loss(batch)) for _, loss in task.objectives().values()]
    if names := _unshaped(task):
        raise UserError(
            f"{listing(names)} took no shape in a first pass, which runs in eval mode. "
            "Give that lazy layer its sizes, or use it in eval mode too."
        )
    return any("weight" in metrics for metrics in results)


def try_monitors(context: RunContext, task: Task, params: TrainingParams, validator: Validator) -> None:
    """Check that validation can give the metrics that choose the weights and step the scheduler."""
    train, scheduler = params.train, None if params.train.loop else params.scheduler
    names = {"train.monitor": train.monitor, "scheduler.monitor": watched_metric(scheduler, train)}
    monitors = {key: name for key, name in names.items() if name}
    if task.data.val is not None:
        if monitors:
            with _leaving_no_trace(context, task):
                validator.require_metrics(monitors)
    elif train.monitor:
        raise UserError(
            f"params.yaml: train.monitor is {train.monitor}, but the data has no validation set. "
            "Set train.monitor to null, which keeps the last weights, or give Data a val split."
        )
    elif monitors or (scheduler and scheduler.interval == "eval"):
        raise UserError(
            "params.yaml: the scheduler steps on validation, but the data has no validation set. "
            "Set scheduler to null or to another kind, or give Data a val split."
        )


def _unshaped(task: Task) -> list[str]:
    return [name for name, tensor in [*task.named_parameters(), *task.named_buffers()] if is_lazy(tensor)]


@contextmanager
def _leaving_no_trace(context: RunContext, task: Task) -> Iterator[None]:
    """Afterwards the task's buffers and plain attributes are as they were, and the run has logged nothing."""
    dense = [(name, each) for name, each in task.named_buffers() if each.layout == torch.strided]
    buffers = {name: each.clone() for name, each in dense if not is_lazy(each)}
    counters = {key: value for key, value in vars(task).items() if type(value) in (int, float)}
    with context.recorder.muted():
        yield
    vars(task).update(counters)
    with torch.no_grad():
        for name, buffer in task.named_buffers():
            before = buffers.get(name)
            if before is not None and before.shape == buffer.shape and not torch.equal(before, buffer):
                buffer.copy_(before)
    task.zero_grad()
