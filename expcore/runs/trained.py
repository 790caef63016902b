"""Gives a task trained weights: its own run's, a warm start's, or as a parent through `expcore.trained`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import torch

from expcore.checkpoint.matching import load_weights
from expcore.checkpoint.warm_start import start_from, warm_start
from expcore.checkpoint.weights import plain_state, read_weights
from expcore.config.params import validate
from expcore.config.schema import TrainingParams, TrainParams
from expcore.config.values import thaw
from expcore.data.datasets import Data
from expcore.errors import UserError
from expcore.runs.context import read_config
from expcore.runs.factories import build_task, recorded_info
from expcore.runs.metadata import Provenance, TaskRecord
from expcore.runs.run import Run
from expcore.task import Task
from expcore.util.layout import CONFIG, WEIGHTS, stored_parents
from expcore.util.randomness import random_state, reseed, set_random_state
from expcore.util.secrets import without_hidden


class _Parents(NamedTuple):
    folders: Mapping[str, Path]
    device: torch.device
    root: Path
    """The folder from which the paths in their params count."""


_parents: ContextVar[_Parents | None] = ContextVar("parents", default=None)


def trained(name: str) -> Task:
    """Return the trained task of the configuration `name`, frozen, in eval mode, and on the run's device.

    Name it as a target in params.yaml, where expcore sees that the run builds on that one:

        task: {target: project.Distil, params: {teacher: {target: expcore.trained, params: {name: base}}}}
    """
    parents = _parents.get()
    if parents is None or name not in parents.folders:
        raise UserError(
            f"expcore.trained has no run of {name!r} here, since nothing would follow a change to it. Give "
            f"your code the argument {{target: expcore.trained, params: {{name: {name}}}}} in params.yaml. "
            "Outside the pipeline, use expcore.load."
        )
    state, run = random_state(), Run(parents.folders[name], read_only=True, device=parents.device)
    task = restore_task(run, stored_params(run.folder), str(run.folder / CONFIG), parents.root)
    set_random_state(state)
    return task.requires_grad_(False)


@contextmanager
def using_parents(folders: Mapping[str, Path], device: torch.device, root: Path = Path()) -> Iterator[None]:
    """Let `trained` and a warm start find these runs, by their configurations' names, during the block."""
    token = _parents.set(_Parents(folders, device, root))
    try:
        yield
    finally:
        _parents.reset(token)


@contextmanager
def parents_on_cpu() -> Iterator[None]:
    """Let `trained` build on the CPU during the block, for a task that is then sharded with its parents."""
    parents = _parents.get()
    token = _parents.set(parents and parents._replace(device=torch.device("cpu")))
    try:
        yield
    finally:
        _parents.reset(token)


def stored_params(folder: Path) -> TrainingParams:
    """Read the params of a pipeline's run, without those that were hidden as secrets."""
    return validate(TrainingParams, without_hidden(thaw(read_config(folder))), str(folder / CONFIG))


def restore_task(
    run: Run,
    params: TrainingParams,
    file: str = "params.yaml",
    root: Path = Path(),
    device: torch.device | None = None,
) -> Task:
    """Build a run's task from `params`, and load its selected weights. This checks none of its code."""
    record, device = TaskRecord.read(run.folder), device or run.device
    # Whatever is random but not in the state dict must come out as it did in training.
    reseed(run.seed, "build", device=run.device)
    info = recorded_info(record)
    with using_parents(stored_parents(run.folder.absolute()), device, root):
        task = build_task(params, info, record.total_steps, file)
        if params.train.save == "trainable":
            apply_init(task, params.train, run.seed, root)
    load_weights(task, read_weights(run.folder / WEIGHTS), source=str(run.folder / WEIGHTS))
    provenance = Provenance.read(run.folder)
    task.run, task.data, task.split = run, Data(train=(), info=info), "test"
    task.step = provenance.best.step if provenance.best else provenance.steps or 0
    return task.to(device).eval()


def apply_init(task: Task, train: TrainParams, seed: int, root: Path = Path()) -> None:
    """Give a task the weights that train.init names, if it names any."""
    if (init := train.init) is None:
        return
    options = init.model_dump(include={"part", "exclude", "partial"})
    if path := train.init_path(seed):
        warm_start(task, root / path, ema=init.ema, trust=init.trust, **options)
        return
    parents = _parents.get()
    assert parents is not None and init.parent is not None
    folder = parents.folders[init.parent]
    is_whole = stored_params(folder).train.save == "all"
    weights = read_weights(folder / WEIGHTS) if is_whole else plain_state(trained(init.parent))
    start_from(task, weights, f"the run of {init.parent}", **options)
