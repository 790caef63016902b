"""Stores each sweep and its trials in the state folder. docs/formats.md describes the records."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from expcore.config.variants import BASE
from expcore.plan.project import state_folder
from expcore.plan.run_id import RunId
from expcore.runs.stopping import Stopper
from expcore.util.atomic import keep_out_of_git, write_bytes
from expcore.util.layout import LOCK
from expcore.util.locks import is_locked
from expcore.util.records import Record, RecordFile, write_json

_TRIAL = Path(".expcore/trial")
"""The file that names the folder of the current trial, in a sweep's copy of the project."""


class SweepRecord(RecordFile):
    FILE = "sweep.json"
    project: str
    file: dict[str, Any]
    """The content of the sweep's file at its latest start."""
    settings: dict[str, Any]
    inputs: dict[str, str]
    """The files that all trials share. A change to them or to `settings` would mix two searches."""


class Validation(Record):
    step: int
    value: float | None


class Trial(RecordFile):
    FILE = "trial.json"
    name: str
    number: int | None
    """The place in the search, or None for the two runs that confirm the winner."""
    params: dict[str, Any]
    seeds: list[int]
    variant: str = BASE
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    goal: str | None = None
    validations: list[Validation] = []
    """The first seed's validations, each stored together with the decision on it."""
    value: float | None = None
    error: str | None = None


class Report(RecordFile):
    """A validation's metrics. Training waits until the trial's record has that step."""

    FILE = "report.json"
    attempt: str
    step: int
    metrics: dict[str, float | None]


@dataclass(frozen=True)
class Sweep:
    folder: Path

    @staticmethod
    def named(name: str) -> "Sweep":
        return Sweep(state_folder() / "sweeps" / name)

    @property
    def name(self) -> str:
        return self.folder.name

    def trial_folder(self, name: str) -> Path:
        return self.folder / "trials" / name

    def trials(self) -> list[Trial]:
        """List the trials of the search by their numbers, and then those that confirm it."""
        found = [Trial.read(path.parent) for path in self.folder.glob(f"trials/*/{Trial.FILE}")]
        return sorted(found, key=lambda trial: (trial.number is None, trial.number, trial.name))

    def search(self) -> list[Trial]:
        return [trial for trial in self.trials() if trial.number is not None]

    def best(self) -> Trial | None:
        """Return the best complete trial, and of equal ones the earliest."""
        complete = [trial for trial in self.search() if trial.state == "complete"]
        return min(
            complete, key=lambda trial: (trial.value or 0) * (-1 if trial.goal == "max" else 1), default=None
        )

    def save(self, trial: Trial) -> None:
        trial.write(self.trial_folder(trial.name))

    def is_live(self, trial: Trial) -> bool:
        return is_locked(self.trial_folder(trial.name) / LOCK)


def begin_trial(folder: Path) -> None:
    """Make the runs in the working directory belong to the trial in `folder`."""
    write_bytes(keep_out_of_git(_TRIAL.parent) / _TRIAL.name, os.fsencode(folder), sync=False)


def current_trial(variant: str | None = None) -> Path | None:
    """Return the folder of the trial that the working directory runs, if it searches over `variant`.

    The runs of its other configurations, such as a parent, belong to all trials.
    """
    folder = Path(os.fsdecode(_TRIAL.read_bytes())) if _TRIAL.exists() else None
    return folder if folder and variant in (None, Trial.read(folder).variant) else None


def report_validation(
    folder: Path, run: RunId, attempt: Path, stopper: Stopper, step: int, metrics: Mapping[str, float]
) -> None:
    """Report a validation of a trial's first seed, and wait for the sweep's decision. A pruned run stops."""
    trial = Trial.read(folder)
    if trial.number is None or trial.seeds[0] != run.seed:
        return
    report = Report(attempt=str(attempt), step=step, metrics=dict(metrics))
    began = time.monotonic()
    write_json(folder / Report.FILE, report.model_dump(), sync=False)
    while stopper.reason is None:
        trial = Trial.read(folder)
        if trial.state == "pruned":
            stopper.request("pruning")
        elif trial.validations and trial.validations[-1].step >= step:
            return
        elif time.monotonic() - began > 1:  # On a cluster, a run can outlive its sweep, or meet the next one.
            if not is_locked(folder / LOCK):
                stopper.request("the end of the sweep")
            began = time.monotonic()
            write_json(folder / Report.FILE, report.model_dump(), sync=False)
        time.sleep(0.005)


def all_sweeps() -> list[Sweep]:
    return [Sweep(path.parent) for path in sorted(state_folder().glob(f"sweeps/*/{SweepRecord.FILE}"))]
