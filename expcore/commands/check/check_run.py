"""Runs one trial: the real Trainer and the real evaluation, cut down to a few tiny batches and watched."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from expcore.checkpoint.store import read_checkpoint
from expcore.commands.check.observations import (
    Observation,
    digest,
    observe,
    observe_attributes,
    observe_tracked,
)
from expcore.config.schema import Params
from expcore.data.loader import MicroBatch
from expcore.data.streams import has_state
from expcore.errors import Stopped
from expcore.evaluation.outputs import ARTIFACTS, write_evaluation
from expcore.runs.factories import describe_data
from expcore.runs.provenance import DeclaredPaths
from expcore.runs.stopping import Stopper
from expcore.task import Task
from expcore.training.build import build_trainer, open_training
from expcore.training.schedulers import watched_metric
from expcore.training.trainer import Trainer
from expcore.util.history import read_history
from expcore.util.layout import HISTORY, LAST
from expcore.util.ranks import Ranks

_EVAL_BATCHES = 2


class _EnoughSteps(BaseException):
    """This is not an Exception, since a user's loop may catch those."""


@dataclass
class CheckRun:
    """A trial ends after `last_step`, or saves and raises `Stopped` after `stop_after`."""

    folder: Path
    params: Params
    device: torch.device
    last_step: int
    stop_after: int | None = None
    seen: list[Observation] = field(default_factory=list)
    tracked: list[Observation] = field(default_factory=list)
    """These are the tracked objects as the trial stopped, or as it resumed."""
    data_has_state: bool = False
    steps_taken: int = 0
    """This counts only the steps that were taken from the run, which a user's own loop need not do."""
    # A check has nothing to save on a signal, and a debugger needs Ctrl-C.
    _stopper: Stopper = field(default_factory=lambda: Stopper(signals=False))

    def train(self, on_built: Callable[[Task], None] = lambda task: None) -> None:
        params, seed = self.params, self.params.seeds[0]
        options = {"stopper": self._stopper, "declared": DeclaredPaths(["params.yaml"], [])}
        with open_training(self.folder, params, seed, self.device, Ranks(), **options) as context:
            trainer = build_trainer(context, params, _EVAL_BATCHES)
            trainer.on_step_start, self.data_has_state = [self._watch], has_state(trainer.task.data.train)
            if not context.checkpointer.resumed:
                for name, value in describe_data(trainer.task.data).items():
                    self.seen += observe("data", 0, name, value)
                self.seen += observe("start", 0, "task", trainer.task.state_dict())
            on_built(trainer.task)
            try:
                self._take_steps(trainer)
            except Stopped:
                self.tracked = observe_tracked(context.checkpointer.tracked)
                raise
            trainer.finish()
        for row in read_history(self.folder / HISTORY):
            self.seen += [Observation("logged", row["step"], name, repr(row[name])) for name in row]
        self.seen.sort(key=lambda each: each.step)  # A cause must come before its effects.
        for name, state in read_checkpoint(self.folder / LAST)["states"].items():
            self.seen += observe("state", context.loop.step, name, state)
        self.seen += observe_attributes(trainer.task, context.loop.step)

    def evaluate(self) -> None:
        output = self.folder / "evaluation"
        metrics = write_evaluation(self.folder, output, self.params, self.device, _EVAL_BATCHES).metrics
        for split, values in metrics.items():
            self.seen += [Observation("metric", 0, f"{split}/{name}", repr(values[name])) for name in values]
        for path in sorted(filter(Path.is_file, (output / ARTIFACTS).rglob("*"))):
            name = path.relative_to(output).as_posix()
            self.seen.append(Observation("file", 0, name, digest(path.read_bytes())))

    def _take_steps(self, trainer: Trainer) -> None:
        """A user's loop that takes no steps from the run is ended by counting its optimizer's."""
        updates = 0

        def count(*_: object) -> None:
            nonlocal updates
            updates += 1
            if updates >= self.last_step and not trainer.context.loop.started:
                raise _EnoughSteps

        with register_optimizer_step_post_hook(count), suppress(_EnoughSteps):
            trainer.train()

    def _watch(self, trainer: Trainer, batch: Any) -> None:
        step = self.steps_taken = trainer.context.loop.step
        if isinstance(batch, list) and batch and isinstance(batch[0], MicroBatch):
            batch = batch[0].batch if len(batch) == 1 else [each.batch for each in batch]
        self.seen += observe("batch", step, "batch", batch)
        if trainer.context.checkpointer.resumed and not self.tracked:
            self.tracked = observe_tracked(trainer.context.checkpointer.tracked)
        if step == self.stop_after:
            self._stopper.request("the check")
        trainer.should_stop = step >= self.last_step


def shrunk(params: Params, steps: int, batch_size: int) -> Params:
    """Make the batches tiny and all periodic work happen. The length stays, as schedules depend on it."""
    settings, scheduler = params.train, params.scheduler
    micro_batches = min(settings.micro_batches, 2)
    train = {
        "batch_size": min(settings.batch_size // settings.processes, batch_size * micro_batches),
        "micro_batches": micro_batches,
        "ema": settings.ema and settings.ema.model_copy(update={"every": 1}),
        "shuffle_buffer": settings.shuffle_buffer and 2,  # A large one would hide a wrong resume.
        "processes": 1,
        "compile": False,
        "log_every": 1,
        "eval_every": max(1, steps // 2),
        "patience": None,
        "keep_every": None,
    }
    if scheduler and scheduler.interval == "epoch" and settings.loop is None:
        interval = "eval" if watched_metric(scheduler, settings) else "step"
        scheduler = scheduler.model_copy(update={"interval": interval})
    runtime = dict.fromkeys(["checkpoint_seconds", "checkpoint_steps", "time_limit"], None)
    sections: dict[str, dict[str, Any]] = {
        "train": train,
        "evaluate": {"batch_size": min(params.evaluate.batch_size, batch_size)},
        "runtime": {**runtime, "workers": 0, "nodes": 1, "loggers": (), "verbosity": "warning"},
    }
    changed = {name: getattr(params, name).model_copy(update=keys) for name, keys in sections.items()}
    return params.model_copy(update={**changed, "scheduler": scheduler})
