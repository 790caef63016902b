"""Prepares a task for training: its first weights, its layers' modes, and a trial pass to find mistakes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parameter import is_lazy

from expcore.checkpoint import weights
from expcore.config.schema import TrainingParams, TrainParams
from expcore.data.batches import BatchSource
from expcore.devices import autocast, autocast_cache_is_safe, use_channels_last
from expcore.errors import UserError, listing
from expcore.runs.context import RunContext
from expcore.runs.factories import build_task
from expcore.runs.run import run_handle
from expcore.runs.trained import apply_init
from expcore.task import Task, can_validate, evaluating
from expcore.training.backward import BATCH_NORMS
from expcore.training.objectives import as_metrics
from expcore.training.sharding import require_shardable
from expcore.training.validation import Validator
from expcore.util.layout import WEIGHTS
from expcore.util.randomness import reseed

_SAME_IN_BOTH_MODES = (
    *(nn.Sequential, nn.ModuleList, nn.Identity, nn.Flatten, nn.ReLU, nn.GELU, nn.Tanh),
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.LayerNorm),
)

_WORTH_A_HINT = 10**6


def prepare_task(
    context: RunContext, params: TrainingParams, batches: BatchSource, total_steps: int, device: torch.device
) -> tuple[Task, bool, dict[str, int]]:
    """Return the task with its first weights, whether its loss gives a weight, and its buffers' checksums."""
    train, checkpointer, matrices = params.train, context.checkpointer, weights.MatrixWatch()
    saves_all = train.save == "all"
    reseed(context.seed, "build", device=context.device)
    with nullcontext() if saves_all else matrices:
        task = build_task(params, batches.data.info, total_steps)
    if train.shard:
        require_shardable(task, train)
    task.to(device)
    task.run, task.data, task.step = run_handle(context, train), batches.data, 0
    switched_back = checkpointer.flags.pending.get("task", {})
    if spared := [name for name in enter_train_mode(task) if switched_back.get(f"{name}.training", True)]:
        checkpointer.require_current(f"put the frozen {spared[0]} in train mode")
    if train.precision != "fp32" and not autocast_cache_is_safe():
        checkpointer.require_current("could lose gradients under this torch's autocast")
    lazy = {name for name, value in weights.plain_state(task).items() if is_lazy(value)}
    # `load` gives the warm start to the task as it is built, and the digests must come out the same.
    if is_half := bool(weights.half_parameters(dict(task.named_parameters()))):
        checkpointer.require_current("trained 16-bit weights without float32 copies")
        context.log.info("The model was built in 16 bits, and is trained and saved in float32.")
        if not saves_all:
            apply_init(task, train, context.seed)
        weights.upcast(task)
    weighted = _try_loss(context, task, train, batches)
    weights.require_savable(weights.plain_state(task), WEIGHTS)  # Fail now, not after the last step.
    buffers = weights.checksums(weights.saved_buffers(task))
    if saves_all:
        if not checkpointer.resumed:
            apply_init(task, train, context.seed)
        _hint_at_saving_less(context, task)
    else:
        if not is_half:
            apply_init(task, train, context.seed)
        # `load` runs no batch, so it could not rebuild a lazy layer.
        built = {name: value for name, value in weights.plain_state(task).items() if name not in lazy}
        checkpointer.as_built["task"] = weights.AsBuilt(built, is_rounded=matrices.seen)
    return task, weighted, buffers


def _hint_at_saving_less(context: RunContext, task: Task) -> None:
    frozen = sum(tensor.nbytes for tensor in task.parameters() if not tensor.requires_grad)
    if frozen >= max(_WORTH_A_HINT, 0.8 * sum(tensor.nbytes for tensor in task.parameters())):
        context.log.info(
            "Most of the model is frozen, and each run stores those %.0f MB twice. With train.save: "
            "trainable it stores only what training changes.",
            frozen / 1e6,
        )


def _try_loss(context: RunContext, task: Task, train: TrainParams, batches: BatchSource) -> bool:
    """Shape any lazy layers on the next batch, and return whether the loss gives a weight.

    Only DDP needs that answer, so without it and without lazy layers the loss is not run.
    """
    has_own_step = train.loop is not None or hasattr(task, "trainer_class")
    if not _unshaped(task) and (context.ranks.size == 1 or context.shards or has_own_step):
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


def try_monitors(
    context: RunContext,
    task: Task,
    validator: Validator,
    monitor: str | None,
    watched: str | None,
    interval: str | None,
) -> None:
    """Check that validation can give the `monitor`, and what a scheduler needs: its metric or its ticks."""
    names = {"train.monitor": monitor, "scheduler.monitor": watched}
    monitors = {key: name for key, name in names.items() if name}
    if interval == "epoch" and task.data.train is None:
        raise UserError("params.yaml: a run with no data has no epochs. Set scheduler.interval to step.")
    if can_validate(task):
        if monitors:
            with _leaving_no_trace(context, task):
                validator.require_metrics(monitors)
    elif monitor:
        raise UserError(
            f"params.yaml: train.monitor is {monitor}, but the data has no validation set. "
            "Set train.monitor to null, which keeps the last weights, give Data a val split, or give "
            "the task a `validate` method."
        )
    elif monitors or interval == "eval":
        raise UserError(
            "params.yaml: the scheduler steps on validation, but the data has no validation set. "
            "Set scheduler to null or to another kind, or give Data a val split."
        )


def _unshaped(task: Task) -> list[str]:
    return [name for name, tensor in [*task.named_parameters(), *task.named_buffers()] if is_lazy(tensor)]


@contextmanager
def _leaving_no_trace(context: RunContext, task: Task) -> Iterator[None]:
    """Mute logging during the block, and restore the task's buffers and numeric attributes after it."""
    dense = [(name, buffer) for name, buffer in task.named_buffers() if buffer.layout == torch.strided]
    buffers = {name: buffer.clone() for name, buffer in dense if not is_lazy(buffer)}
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


def enter_train_mode(task: nn.Module) -> list[str]:
    """Call `task.train()`, sparing each module that is frozen and in eval mode.

    Return the names of the spared layers that may compute otherwise in train mode.
    """
    frozen = list(_frozen_in_eval_mode(task))
    modes = {layer: layer.training for module in frozen for layer in module.modules()}
    task.train()
    switched = [layer for layer, training in modes.items() if layer.training and not training]
    for module in frozen:
        if module.training:
            module.eval()  # Some modules do more in eval() than set the flag.
    for layer, training in modes.items():
        layer.training = training
    sensitive = {layer for layer in switched if type(layer) not in _SAME_IN_BOTH_MODES}
    return [name for name, layer in task.named_modules() if layer in sensitive]


def _frozen_in_eval_mode(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost submodules that are both frozen and in eval mode.

    Eval mode alone is no sign, since `from_pretrained` puts a whole model in it.
    """
    if not module.training and hasattr(module, "peft_config"):  # peft froze these, and the task did not.
        return
    for child in module.children():
        parameters = list(child.parameters())
        is_frozen = not any(tensor.requires_grad for tensor in parameters) and (parameters or module.training)
        if is_frozen and not child.training:
            yield child
        else:
            yield from _frozen_in_eval_mode(child)


def convert_layers(context: RunContext, task: Task, train: TrainParams) -> None:
    if train.sync_batchnorm and context.ranks.size > 1:
        if context.device.type != "cuda":
            raise UserError("params.yaml: train.sync_batchnorm needs CUDA GPUs. Set it to false.")
        sync_batch_norms(task)
    if train.memory_format == "channels_last":
        use_channels_last(task)


def sync_batch_norms(task: nn.Module) -> None:
    """Make each BatchNorm layer a SyncBatchNorm in place, so its hooks, attributes and methods stay."""
    for name, layer in task.named_modules():
        if not isinstance(layer, _BatchNorm) or isinstance(layer, nn.SyncBatchNorm):
            continue
        kind = type(layer)
        if kind.forward is _BatchNorm.forward:
            is_plain = kind in BATCH_NORMS
            layer.__class__ = (
                nn.SyncBatchNorm if is_plain else type(kind.__name__, (nn.SyncBatchNorm, kind), {})
            )
            vars(layer)["process_group"] = None
        elif layer.training:
            raise UserError(
                f"params.yaml: train.sync_batchnorm cannot convert {name}, a {kind.__name__} with its own "
                "forward. Build the model with a subclass of SyncBatchNorm there, as "
                "timm.layers.convert_sync_batchnorm does, or set it to false."
            )
