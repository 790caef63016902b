"""Opens a training run, and builds the Trainer's parts from params.yaml."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from expcore.checkpoint.contents import Contents
from expcore.config.params import HYDRA_HINT
from expcore.config.schema import Params, Target, TrainingParams, TrainParams
from expcore.config.targets import call, declares, resolve
from expcore.config.values import leaves
from expcore.data.batches import BatchSource
from expcore.devices import set_tf32
from expcore.diagnostics import parameter_table
from expcore.errors import UserError
from expcore.runs.context import RunContext
from expcore.runs.factories import LENGTHS, build_data, describe_data, offers, require_same_data
from expcore.runs.log import FILE_ONLY
from expcore.runs.metadata import TaskRecord
from expcore.task import Task, defines
from expcore.training.backward import FIRST_SCALE, DivergenceCheck, Gradients
from expcore.training.compiling import compile_networks
from expcore.training.continuing import MADE_BY, apply_schedules, exact_schedules
from expcore.training.objectives import build_objectives
from expcore.training.preparing import convert_layers, prepare_task, try_monitors
from expcore.training.schedulers import watched_metric
from expcore.training.settings import SettingsCheck
from expcore.training.sharding import FullySharded, require_no_closure
from expcore.training.strategies import DataParallel, Strategy
from expcore.training.trainer import Trainer
from expcore.training.validation import Ema, Validator, require_useful_average
from expcore.util.ranks import Ranks

# torch names the operation only in the text of a plain UserWarning or RuntimeError. A test pins that text.
_OPERATION = re.compile(r"(\S.*?) (does not have a deterministic implementation|defaults to a non-determ)")


@contextmanager
def open_training(
    folder: Path, params: Params, seed: int, device: torch.device, ranks: Ranks, **options: Any
) -> Iterator[RunContext]:
    """Start the run in `folder`, or resume it. The `options` are those of RunContext."""
    options |= {"config": params.training(), "seed": seed, "deterministic": params.train.deterministic}
    options["sharded"] = bool(params.train.shard)
    context = RunContext(folder, "resume", device, params.runtime, ranks, **options)
    set_tf32(params.train.tf32)
    try:
        with _reporting_nondeterminism(context), _hinting_at_hydra(params):
            yield context
    except BaseException as error:
        context.close(error)
        raise
    context.close()


@contextmanager
def _hinting_at_hydra(params: TrainingParams) -> Iterator[None]:
    """Explain a TypeError or AttributeError by a Hydra-style `_target_` in params.yaml, if there is one.

    Such a mapping is not refused earlier, since a target may build it itself.
    """
    try:
        yield
    except (TypeError, AttributeError) as error:
        if keys := [key for key, _ in leaves(params.training()) if key.endswith("._target_")]:
            raise UserError(
                f"params.yaml: {keys[0].removesuffix('._target_')} was passed on as a plain mapping. "
                f"{HYDRA_HINT} The run failed with {type(error).__name__}: {error}"
            ) from error
        raise


@contextmanager
def _reporting_nondeterminism(context: RunContext) -> Iterator[None]:
    """Warn once of each operation that torch cannot repeat exactly, and name it in the provenance."""
    show = warnings.showwarning

    def intercept(message: Warning | str, *details: Any) -> None:
        if not (found := _OPERATION.match(str(message))):
            show(message, *details)
        elif context.provenance and found[1] not in context.provenance.record.nondeterministic:
            context.provenance.record.nondeterministic.append(found[1])
            context.log.warning(
                "%s is not deterministic on this device, so this run may not repeat exactly.", found[1]
            )

    with warnings.catch_warnings():
        warnings.showwarning = intercept  # type: ignore[assignment]
        try:
            yield
        except RuntimeError as error:
            if found := _OPERATION.match(str(error)):
                raise UserError(
                    f"train.deterministic is strict, and {found[1]} cannot repeat exactly on this device. "
                    "Replace that operation, or set train.deterministic to true."
                ) from error
            raise


def build_trainer(
    context: RunContext, params: TrainingParams, max_eval_batches: int | None = None
) -> Trainer:
    """Build a trainer, and restore it from the run's newest checkpoint if there is one."""
    data = build_data(params, context.seed, context.ranks)
    if context.checkpointer.resumed:
        require_same_data(data, TaskRecord.read(context.folder), params)
    trainer = build_parts(context, params, context.batch_source(data, params.train), max_eval_batches)
    made_by = context.checkpointer.notes.pop(MADE_BY, None)
    schedules = exact_schedules(trainer, params, made_by) if made_by else []
    context.checkpointer.track(trainer.states())
    apply_schedules(trainer, schedules)
    trainer.should_stop |= trainer.validator.out_of_patience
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
    strategy = _choose_strategy(context, train)
    with strategy.building() as device:
        task, weighted, buffers = prepare_task(context, params, batches, total_steps, device)
        data.require_fit(task, train, trial=trial)
        before_restoring(task)
        convert_layers(context, task, train)
        strategy.place(task)
    if train.compile:
        compile_networks(task, lambda: in_use.use(["train.compile"]))
    validator = Validator(context, task, train, max_eval_batches)
    # A task that wraps another framework's module brings a Trainer that takes the steps in its way.
    kind: type[Trainer] = Trainer if train.loop else getattr(task, "trainer_class", Trainer)
    if kind is Trainer:
        spec = None if train.loop else params.scheduler
        needs = watched_metric(spec, train), spec.interval if spec else None
        try_monitors(context, task, validator, train.monitor, *needs)
    context.checkpointer.track({"task": task})
    if task._tracked_names:  # Only `adopt` can resume code that did not track them.
        context.track({"self": Contents("self", task, task._tracked_names)}, may_be_new=True)
    task.step, context.loop.monitor = context.loop.step, train.monitor
    context.ranks.gather(None)  # A slow rank is awaited here, since a GPU's exchange would time out.

    offered, built_in = offers(data.info, total_steps), train.loop is None
    objectives = build_objectives(task, params, batches) if built_in and kind is Trainer else []
    if defines(task, "optimizers") or kind is not Trainer:
        in_use.has_own_optimizers = True
        for scheduler in (each for objective in objectives for each in objective.schedulers.values()):
            try_monitors(context, task, validator, None, scheduler.monitor, scheduler.interval)
    elif built_in:
        in_use.use_sections(key for objective in objectives for key in objective.settings_in_use)
    scaler = GradScaler(context.device.type, FIRST_SCALE) if built_in and train.precision == "fp16" else None
    if train.shard:
        require_no_closure(objectives)
    strategy.start(objectives, weighted=weighted)
    own_loop = _own_loop(train.loop, offered, in_use) if train.loop else None
    _describe_task(context, task, params, total_steps, buffers)
    return kind(
        context=context,
        settings=train,
        task=task,
        batches=batches,
        gradients=Gradients(strategy, train, scaler),
        objectives=objectives,
        scaler=scaler,
        ema=Ema(task, train.ema) if train.ema else None,
        validator=validator,
        divergence=DivergenceCheck(context, scaler),
        strategy=strategy,
        in_use=in_use,
        own_loop=own_loop,
        trial=trial,
    )


def _choose_strategy(context: RunContext, train: TrainParams) -> Strategy:
    if context.shards:
        return FullySharded(context, train)
    return DataParallel(context) if context.ranks.size > 1 else Strategy(context)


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
