"""Opens a training run, and builds the Trainer's parts from params.yaml."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn.parameter import is_lazy

from expcore.checkpoint.master_weights import half_parameters, upcast
from expcore.checkpoint.unchanged import AsBuilt, MatrixWatch
from expcore.checkpoint.weights import checksums, plain_state, require_savable, saved_buffers
from expcore.config.params import HYDRA_HINT
from expcore.config.schema import Params, Target, TrainingParams, TrainParams
from expcore.config.targets import call, declares, resolve
from expcore.config.values import leaves
from expcore.data.batches import BatchSource
from expcore.devices import autocast_cache_is_safe, set_tf32, use_channels_last
from expcore.diagnostics import parameter_table
from expcore.errors import UserError
from expcore.runs.context import RunContext
from expcore.runs.factories import (
    LENGTHS,
    apply_init,
    build_data,
    build_task,
    describe_data,
    offers,
    require_same_data,
)
from expcore.runs.log import FILE_ONLY
from expcore.runs.metadata import TaskRecord
from expcore.runs.run import run_handle
from expcore.task import Task
from expcore.training.backward import Gradients, Replicas
from expcore.training.compiling import compile_networks
from expcore.training.determinism import reporting_nondeterminism
from expcore.training.divergence import FIRST_SCALE, DivergenceCheck
from expcore.training.dry_run import try_loss, try_monitors
from expcore.training.ema import Ema, require_useful_average
from expcore.training.layers import enter_train_mode, sync_batch_norms
from expcore.training.optimizers import build_optimizers
from expcore.training.schedulers import build_schedulers
from expcore.training.settings import SettingsCheck
from expcore.training.trainer import Trainer
from expcore.training.validation import Validator
from expcore.util.layout import WEIGHTS
from expcore.util.randomness import reseed
from expcore.util.ranks import Ranks

_WORTH_A_HINT = 10**6


@contextmanager
def open_training(
    folder: Path, params: Params, seed: int, device: torch.device, ranks: Ranks, **options: Any
) -> Iterator[RunContext]:
    """Start the run in `folder`, or resume it. The `options` are those of RunContext."""
    options |= {"config": params.training(), "seed": seed, "deterministic": params.train.deterministic}
    context = RunContext(folder, "resume", device, params.runtime, ranks, **options)
    set_tf32(params.train.tf32)
    try:
        with reporting_nondeterminism(context), _hinting_at_hydra(params):
            yield context
    except BaseException as error:
        context.close(error)
        raise
    context.close()


@contextmanager
def _hinting_at_hydra(params: TrainingParams) -> Iterator[None]:
    """A target may build such a mapping itself, so it is a mistake only if it is then used as an object."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        if keys := [key for key, _ in leaves(params.training()) if key.endswith("._target_")]:
            raise UserError(
                f"params.yaml: {keys[0].removesuffix('._target_')} was passed on as a plain mapping. "
                f"{HYDRA_HINT} The run failed with {type(error).__name__}: {error}"
            ) from error
        raise


def build_trainer(
    context: RunContext, params: TrainingParams, max_eval_batches: int | None = None
) -> Trainer:
    """Build a trainer that stands at the run's newest checkpoint, or at its beginning."""
    data = build_data(params, context.seed, context.ranks)
    if context.checkpointer.resumed:
        require_same_data(data, TaskRecord.read(context.folder), params)
    trainer = build_parts(context, params, context.batch_source(data, params.train), max_eval_batches)
    context.checkpointer.track(trainer.states())
    trainer.should_stop = trainer.validator.out_of_patience
    return trainer


def build_parts(
    context: RunContext,
    params: TrainingParams,
    batches: BatchSource,
    max_eval_batches: int | None = None,
    before_restoring: Callable[[Task], None] = lambda task: None,
) -> Trainer:
    """Build the task and give it its weights, and then build the other parts, which are not yet restored."""
    train, data = params.train, batches.data
    total_steps = batches.last_step(train.epochs, train.steps)
    trial = max_eval_batches is not None
    if not trial:
        require_useful_average(train, total_steps)
    in_use = SettingsCheck(context, params, trial=trial)
    context.config = in_use.watched(context.config)
    task, weighted, buffers = _build_task(context, params, batches, total_steps)
    before_restoring(task)
    _convert_layers(context, task, train)
    if train.compile:
        compile_networks(task, lambda: in_use.use(["train.compile"]))
    validator = Validator(context, task, train, max_eval_batches)
    try_monitors(context, task, params, validator)
    context.checkpointer.track({"task": task})
    task.step, context.loop.monitor = context.loop.step, train.monitor
    context.ranks.gather(None)  # A slow rank is awaited here, since a GPU's exchange would time out.
    replicas = Replicas(task, context.ranks)

    offered, built_in = offers(data.info, total_steps), train.loop is None
    optimizers = build_optimizers(task, params, offered) if built_in else []
    in_use.use(key for objective in optimizers for key in objective.settings_in_use)
    scaler = GradScaler(context.device.type, FIRST_SCALE) if built_in and train.precision == "fp16" else None
    schedulers = build_schedulers(optimizers, params, batches, task)
    # DDP needs one backward pass, a fixed set of trainable parameters, and weights that are known beforehand.
    fits_ddp = len(optimizers) == 1 and not weighted and all(each.requires_grad for each in task.parameters())
    ddp_loss = optimizers[0].loss if fits_ddp and context.ranks.size > 1 else None
    own_loop = _own_loop(train.loop, offered, in_use) if train.loop else None
    _describe_task(context, task, params, total_steps, buffers)
    return Trainer(
        context=context,
        settings=train,
        task=task,
        batches=batches,
        gradients=Gradients(context, task, train, scaler, ddp_loss),
        optimizers=optimizers,
        schedulers=schedulers,
        scaler=scaler,
        ema=Ema(task, train.ema) if train.ema else None,
        validator=validator,
        divergence=DivergenceCheck(context, scaler),
        replicas=replicas,
        in_use=in_use,
        own_loop=own_loop,
        trial=trial,
    )


def _build_task(
    context: RunContext, params: TrainingParams, batches: BatchSource, total_steps: int
) -> tuple[Task, bool, dict[str, int]]:
    """Return the task with its first weights, whether its loss gives a weight, and its buffers' checksums."""
    train, checkpointer, matrices = params.train, context.checkpointer, MatrixWatch()
    saves_all = train.save == "all"
    reseed(context.seed, "build", device=context.device)
    with nullcontext() if saves_all else matrices:
        task = build_task(params, batches.data.info, total_steps)
    task.to(context.device)
    task.run, task.data, task.step = run_handle(context, train), batches.data, 0
    switched_back = checkpointer.flags.pending.get("task", {})
    if spared := [name for name in enter_train_mode(task) if switched_back.get(f"{name}.training", True)]:
        checkpointer.require_current(f"put the frozen {spared[0]} in train mode")
    if train.precision != "fp32" and not autocast_cache_is_safe():
        checkpointer.require_current("could lose gradients under this torch's autocast")
    lazy = {name for name, value in plain_state(task).items() if is_lazy(value)}
    # `load` gives the warm start to the task as it is built, and the digests must come out the same.
    if is_half := bool(half_parameters(dict(task.named_parameters()))):
        checkpointer.require_current("trained 16-bit weights without float32 copies")
        context.log.info("The model was built in 16 bits, and is trained and saved in float32.")
        if not saves_all:
            apply_init(task, train, context.seed)
        upcast(task)
    weighted = try_loss(context, task, train, batches)
    require_savable(plain_state(task), WEIGHTS)  # It is better to fail now than after the last step.
    buffers = checksums(saved_buffers(task))
    if saves_all:
        if not checkpointer.resumed:
            apply_init(task, train, context.seed)
        _hint_at_saving_less(context, task)
    else:
        if not is_half:
            apply_init(task, train, context.seed)
        # `load` runs no batch, so it could not rebuild a lazy layer.
        built = {name: value for name, value in plain_state(task).items() if name not in lazy}
        checkpointer.as_built["task"] = AsBuilt(built, is_rounded=matrices.seen)
    return task, weighted, buffers


def _own_loop(spec: Target, offered: dict[str, Any], in_use: SettingsCheck) -> Callable[..., Any]:
    loop = resolve(spec.target, "params.yaml: train.loop")  # The plan is checked once all code is imported.
    if any(declares(loop, name) and name not in spec.params for name in LENGTHS):
        in_use.use_length()
    return partial(call, spec.target, spec.params, "train.loop", offers=offered)


def _describe_task(
    context: RunContext, task: Task, params: TrainingParams, total_steps: int, buffers: dict[str, int]
) -> None:
    """Write task.json, and put the parameter counts and the environment into the provenance."""
    if context.provenance is not None:
        data, table = describe_data(task.data), parameter_table(task)
        record = TaskRecord(goals=dict(task.goals), total_steps=total_steps, buffers=buffers, **data)
        record.write(context.folder)
        context.log.info("Parameters:\n%s", table, extra=FILE_ONLY)
        context.provenance.record.parameters = [asdict(row) for row in table.rows]
        context.provenance.note_environment(context.device, params.train.processes, params.training())


def _hint_at_saving_less(context: RunContext, task: Task) -> None:
    frozen = sum(each.nbytes for each in task.parameters() if not each.requires_grad)
    if frozen >= max(_WORTH_A_HINT, 0.8 * sum(each.nbytes for each in task.parameters())):
        context.log.info(
            "Most of the model is frozen, and each run stores those %.0f MB twice. With train.save: "
            "trainable it stores only what training changes.",
            frozen / 1e6,
        )


def _convert_layers(context: RunContext, task: Task, train: TrainParams) -> None:
    if train.sync_batchnorm and context.ranks.size > 1:
        if context.device.type != "cuda":
            raise UserError("params.yaml: train.sync_batchnorm needs CUDA GPUs. Set it to false.")
        sync_batch_norms(task)
    if train.memory_format == "channels_last":
        use_channels_last(task)
