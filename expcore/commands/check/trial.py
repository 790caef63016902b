"""Runs a configuration as the stages do, cut down to a few tiny batches, and observes each step."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from expcore.checkpoint.contents import live_paths
from expcore.checkpoint.store import read_checkpoint
from expcore.commands.check.observations import (
    Observation,
    digest,
    observe,
    observe_attributes,
    observe_tracked,
)
from expcore.config.edges import CONTINUE_FROM
from expcore.config.params import FIT
from expcore.config.schema import Target
from expcore.data.loader import MicroBatch
from expcore.data.streams import has_state
from expcore.errors import Stopped
from expcore.evaluation.outputs import ARTIFACTS
from expcore.pipeline.edge_checks import cannot_continue
from expcore.pipeline.run import RunOptions, execute_run
from expcore.plan.attempts import EVALUATED, Attempt, PlannedRun
from expcore.plan.chain import METRICS
from expcore.plan.inputs import Inputs
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, TRAIN
from expcore.results.writing import read_metrics
from expcore.runs.factories import describe_data
from expcore.runs.stopping import StepLimit, Stopper
from expcore.training.continuing import NotExact, length_of, same_start
from expcore.training.schedulers import watched_metric
from expcore.training.trainer import Trainer
from expcore.util.history import read_history
from expcore.util.layout import HISTORY, LAST

FIRST = "first"
_EVAL_BATCHES, _FITTED_EXAMPLES = 2, 1000


class CheckRun:
    """Runs a configuration's first seed in a temporary attempt, and collects what can be observed of it."""

    def __init__(self, inputs: Inputs, folder: Path, name: str, limit: StepLimit) -> None:
        """A parent's first trial stands in for it. A run that continues another is tried from nothing."""
        project = inputs.project
        self.attempt = _attempt(folder, project.variant, name)
        parents = {
            edge.parent: _attempt(folder, edge.parent, FIRST).folder
            for edge in project.edges
            if edge.key != CONTINUE_FROM
        }
        self._run = PlannedRun(project.runs[0], project, inputs, self.attempt, strict=False, parents=parents)
        self._limit, self.has_own_loop = limit, inputs.project.params.train.loop is not None
        self.seen: list[Observation] = []
        self.tracked: list[Observation] = []
        """The tracked objects as the run stopped, or as it resumed."""
        self.device, self.data_has_state = "cpu", False
        self.steps_taken = 0
        """The steps that were taken from the run, which a user's own loop need not do."""

    def train(self, on_built: Callable[[Trainer], None] = lambda trainer: None) -> None:
        built: list[Trainer] = []

        def attach(trainer: Trainer) -> None:
            built.append(trainer)
            self._observe_start(trainer)
            on_built(trainer)

        options = RunOptions((TRAIN,), limit=self._limit, eval_batches=_EVAL_BATCHES, on_built=attach)
        try:
            # A check has nothing to save on a signal, and a debugger needs Ctrl-C.
            execute_run(self._run, options, Stopper(signals=False))
        except Stopped:
            if self._limit.finish:
                raise
            self.tracked = observe_tracked(built[0].context.checkpointer.tracked)
        else:
            self._observe_end(built[0])

    def evaluate(self) -> None:
        execute_run(self._run, RunOptions((EVALUATE,), eval_batches=_EVAL_BATCHES))
        output = self._run.attempt.folder / EVALUATED
        metrics = read_metrics(output / METRICS)
        self.seen += [Observation("metric", 0, name, repr(value)) for name, value in metrics.items()]
        for path in sorted(filter(Path.is_file, (output / ARTIFACTS).rglob("*"))):
            name = path.relative_to(output).as_posix()
            self.seen.append(Observation("file", 0, name, digest(path.read_bytes())))

    def _observe_start(self, trainer: Trainer) -> None:
        trainer.on_step_start = [self._observe_step]
        self.device, self.data_has_state = str(trainer.context.device), has_state(trainer.task.data.train)
        if not trainer.context.checkpointer.resumed:
            for name, value in describe_data(trainer.task.data).items():
                self.seen += observe("data", 0, name, value)
            self.seen += observe("start", 0, "task", trainer.task.state_dict())

    def _observe_step(self, trainer: Trainer, batch: Any) -> None:
        step = self.steps_taken = trainer.context.loop.step
        if isinstance(batch, list) and batch and isinstance(batch[0], MicroBatch):
            batch = batch[0].batch if len(batch) == 1 else [part.batch for part in batch]
        self.seen += observe("batch", step, "batch", batch)
        if trainer.context.checkpointer.resumed and not self.tracked:
            self.tracked = observe_tracked(trainer.context.checkpointer.tracked)

    def _observe_end(self, trainer: Trainer) -> None:
        folder, step = self._run.attempt.folder, trainer.context.loop.step
        for row in read_history(folder / HISTORY):
            self.seen += [Observation("logged", row["step"], name, repr(row[name])) for name in row]
        self.seen.sort(key=lambda seen: seen.step)  # A cause must come before its effects.
        last = read_checkpoint(folder / LAST)
        for name, state in last["states"].items():
            # An object may keep the time, or an unseeded generator that nothing uses, as gymnasium's do.
            is_loose = name == "attributes" or live_paths(last["layouts"].get(name, {}))
            self.seen += observe("attribute" if is_loose else "state", step, name, state)
        self.seen += observe_attributes(trainer.task, step)


def require_continuable(project: Project, trainer: Trainer) -> None:
    """Check, at their real lengths, that the configuration begins as the one that it continues."""
    if (name := project.params.train.continue_from) is not None:
        before, params = project.select(name).params, project.params
        batches = trainer.context.batch_source(trainer.task.data, params.train)
        step = batches.last_step(before.train.epochs, before.train.steps)
        try:
            same_start(trainer.task, batches, params, length_of(before.training()), step, {})
        except NotExact as obstacle:
            raise cannot_continue(project, obstacle) from None


def _attempt(folder: Path, variant: str, name: str) -> Attempt:
    return Attempt(folder / variant / "attempts" / name)


def shrunk(project: Project, steps: int, batch_size: int) -> Inputs:
    """Make the batches tiny and all periodic work happen. The length stays, as schedules depend on it."""
    params = project.params
    settings, scheduler = params.train, params.scheduler
    micro_batches = min(settings.micro_batches, 2)
    train: dict[str, Any] = {
        "batch_size": min(settings.batch_size // settings.processes, batch_size * micro_batches),
        "micro_batches": micro_batches,
        "ema": settings.ema and settings.ema.model_copy(update={"every": 1}),
        "shuffle_buffer": settings.shuffle_buffer and 2,  # A large one would hide a wrong resume.
        "processes": 1,
        "compile": False,
        "portable": False,  # Both processes have chosen their kernels already.
        "log_every": 1,
        "eval_every": max(1, steps // 2),
        "patience": None,
        "keep_every": None,
    }
    if settings.shard and settings.processes > 1:  # The whole model may fit no GPU.
        train["device"] = "cpu"
    if settings.loop and settings.loop.target == FIT:
        train["loop"] = Target.model_validate({"target": FIT, "params": {"most": _FITTED_EXAMPLES}})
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
    return Inputs(replace(project, params=params.model_copy(update={**changed, "scheduler": scheduler})))
