"""Scores the validation split, keeps the best weights, and counts the patience for early stopping."""

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from expcore.config.schema import TrainParams
from expcore.data.workers import KeptWorkers
from expcore.errors import UserError, suggestion
from expcore.evaluation.scoring import CONFUSION, Scorer
from expcore.runs.context import RunContext
from expcore.task import Task

NO_SELECTION = {"value": None, "step": None, "waited": 0, "validated": None}
"""A selection holds the best value, its step, the validations since then, and the latest one's step."""


class Validator:
    def __init__(self, context: RunContext, task: Task, train: TrainParams, max_batches: int | None) -> None:
        self._context, self._task, self._train = context, task, train
        batch_size = -(-train.batch_size // (train.processes * train.micro_batches))
        options, ranks = context.loader_options(train), context.ranks
        self._scorer = Scorer(
            task,
            context.seed,
            batch_size,
            train.precision,
            options,
            ranks,
            max_batches,
            workers=context.at_close.enter_context(closing(KeptWorkers())),
        )
        self.selection: dict[str, Any] = dict(NO_SELECTION)

    @property
    def out_of_patience(self) -> bool:
        return self._train.patience is not None and self.selection["waited"] >= self._train.patience

    def validate(self) -> dict[str, float]:
        """Log the metrics of the weights that the task holds, and keep those weights if they are the best."""
        loop, monitor = self._context.loop, self._train.monitor
        metrics = self.measure()
        self._context.recorder.set_scalars(metrics, loop.step, loop.epoch)
        if monitor:
            self._select(loop.step, monitor, metrics[monitor])
        self.selection["validated"] = loop.step
        return metrics

    def measure(self) -> dict[str, float]:
        assert self._task.data.val is not None
        metrics = _as_logged(self._scorer.score("val", self._task.data.val).metrics)
        if self._train.monitor:
            _require_reported("train.monitor", self._train.monitor, metrics)
        return metrics

    def best_weights(self) -> dict[str, Any]:
        store = self._context.checkpointer.store
        return dict(store.read_part(store.needs[0])["task"])

    def require_metrics(self, monitors: Mapping[str, str]) -> None:
        """Check on as few batches as possible that the task reports the metric that each key names."""
        assert self._task.data.val is not None
        scorer = replace(self._scorer, options=replace(self._scorer.options, workers=0))
        try:
            metrics = _as_logged(scorer.score_batches("val", self._task.data.val, 1).metrics)
        except UserError:
            raise
        except Exception:
            metrics = {}
        if not set(monitors.values()) <= metrics.keys():  # A metric such as AUC may need more than one batch.
            metrics = _as_logged(scorer.score("val", self._task.data.val).metrics)
        for key, name in monitors.items():
            _require_reported(key, name, metrics)
            if name.removeprefix("val/") not in self._task.goals:
                raise UserError(
                    f"params.yaml: {key} is {name}, but {type(self._task).__name__}.goals does not say "
                    f'which way is good. Add {name.removeprefix("val/")!r}: "min" or "max" to goals, '
                    "or set it to null."
                )

    def _select(self, step: int, monitor: str, value: float) -> None:
        selection, was_waiting = self.selection, not self.out_of_patience
        again = selection["validated"] == step
        sign = 1 if self._task.goals[monitor.removeprefix("val/")] == "min" else -1
        if math.isfinite(value) and (selection["value"] is None or sign * value < sign * selection["value"]):
            selection.update(value=value, step=step, waited=0)
            self._context.checkpointer.save_part(f"best-{step}{'-again' * again}.pt", "task")
        elif not again:
            selection["waited"] += 1
        if was_waiting and self.out_of_patience:
            message = "Stopping early at step %d: %s has not improved since step %s."
            self._context.log.info(message, step, monitor, selection["step"])


def _as_logged(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {f"val/{name}": value for name, value in metrics.items() if name != CONFUSION}


def _require_reported(key: str, monitor: str, metrics: Mapping[str, float]) -> None:
    if monitor not in metrics:
        raise UserError(
            f"params.yaml: {key} is {monitor}, which the task does not report.{suggestion(monitor, metrics)} "
            "Or set it to null."
        )
