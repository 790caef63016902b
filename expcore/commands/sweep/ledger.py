"""Decides what each job of a sweep runs next, and stores every decision before anything acts on it."""

import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock

from expcore.commands.sweep import search
from expcore.commands.sweep.spec import SweepFile
from expcore.errors import UserError
from expcore.plan.attempts import all_attempts
from expcore.plan.trials import Sweep, Trial, Validation
from expcore.runs.metadata import TaskRecord
from expcore.util.atomic import writing
from expcore.util.layout import HISTORY, LOCK, LOG, TASK, TIMES
from expcore.util.locks import holding, try_lock


def confirmations(sweep: Sweep, spec: SweepFile) -> list[Trial]:
    """Describe the runs of the base and of the winner on the fresh seeds, in that order."""
    if not spec.confirm or (best := sweep.best()) is None:
        return []
    seeds = list(spec.confirm)
    return [
        Trial(name=f"{sweep.name}-base", number=None, params={}, seeds=seeds, variant=spec.variant),
        Trial(
            name=f"{best.name}-confirm", number=None, params=best.params, seeds=seeds, variant=spec.variant
        ),
    ]


def archive_attempts(sweep: Sweep, trial: Trial) -> None:
    """Remove the attempts of a trial that has ended. One with no experiment keeps its curves and logs."""
    for attempt in all_attempts(f"*@{trial.name}"):
        with attempt.held():
            kept = sweep.trial_folder(trial.name) / "runs" / str(attempt.record.seed)
            for name in (HISTORY, LOG, TASK, TIMES) if trial.state != "complete" else ():
                if (attempt.folder / name).exists():
                    with writing(kept):
                        kept.mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(attempt.folder / name, kept / name)
            attempt.discard()


class Ledger:
    """Hands out a sweep's trials, and judges them. The jobs share it through the sweep's folder."""

    def __init__(self, sweep: Sweep, spec: SweepFile) -> None:
        self._sweep, self._spec = sweep, spec

    @property
    def has_work(self) -> bool:
        """Tell whether a trial is unfinished or yet to begin, whichever job has it."""
        return bool(self._open_trials()) or self._may_sample(self._sweep.search())

    @contextmanager
    def next_trial(self) -> Iterator[Trial | None]:
        """Lock an unfinished trial that no job has, or else a new one. Yield None if there is neither."""
        with holding(self._sweep.folder / "ledger.lock"):
            trial, lock = self._claim()
        try:
            yield trial
        finally:
            if lock:
                lock.release()

    def judge(self, trial: Trial, step: int, value: float | None, task: TaskRecord) -> None:
        """Store a validation of the first seed, and whether it prunes the trial. A repeat changes nothing."""
        if trial.state != "running" or (trial.validations and trial.validations[-1].step >= step):
            return
        trial.goal = goal_of(self._spec.metric, task)
        finite = value if value is not None and math.isfinite(value) else None
        trial.validations = [*trial.validations, Validation(step=step, value=finite)]
        may_prune = self._spec.prune and step != task.total_steps
        if may_prune and search.should_prune(self._spec, self._sweep.search(), trial):
            values = [validation.value for validation in trial.validations if validation.value is not None]
            trial.state, trial.value = "pruned", (max if trial.goal == "max" else min)(values, default=None)
        self._sweep.save(trial)

    def _claim(self) -> tuple[Trial | None, BaseFileLock | None]:
        for trial in self._open_trials():
            # A reader takes the lock for an instant, to see whether the trial is live.
            if lock := try_lock(self._lock_file(trial.name), 0.2):
                if trial in self._open_trials():  # Its job may have ended it meanwhile.
                    self._sweep.save(trial)
                    return trial, lock
                lock.release()
        earlier = self._sweep.search()
        if not self._may_sample(earlier):
            return None, None
        number = len(earlier)
        params, seeds = search.suggest(self._spec, earlier), list(self._spec.seeds)
        trial = Trial(
            name=f"{self._sweep.name}-{number}",
            number=number,
            params=params,
            seeds=seeds,
            variant=self._spec.variant,
        )
        lock = try_lock(self._lock_file(trial.name), -1)
        self._sweep.save(trial)
        return trial, lock

    def _open_trials(self) -> list[Trial]:
        trials = self._sweep.search()
        running = [trial for trial in trials if trial.state == "running"]
        if running or self._may_sample(trials):
            return running
        stored = {(trial.name, tuple(trial.seeds)): trial for trial in self._sweep.trials()}
        wanted = [
            stored.get((trial.name, tuple(trial.seeds)), trial)
            for trial in confirmations(self._sweep, self._spec)
        ]
        return [trial for trial in wanted if trial.state == "running"]

    def _may_sample(self, trials: Sequence[Trial]) -> bool:
        """Tell whether the sweep wants another trial, and the space has params that none has had."""
        return len(trials) < self._spec.trials and len(search.tried(trials)) < self._spec.size

    def _lock_file(self, name: str) -> Path:
        return self._sweep.trial_folder(name) / LOCK


def goal_of(metric: str, task: TaskRecord) -> str:
    name = metric.removeprefix("val/")
    if (goal := task.goals.get(metric) or task.goals.get(name)) is None:
        raise UserError(
            f"The sweep's metric is {metric}, but the task's goals do not say which way is good. "
            f'Add {name!r}: "min" or "max" to them.'
        )
    return goal
