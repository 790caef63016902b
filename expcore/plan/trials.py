"""Stores each sweep and its trials in the state folder. docs/formats.md describes the records."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from expcore.plan.project import state_folder
from expcore.util.layout import LOCK
from expcore.util.locks import is_locked
from expcore.util.records import Record, RecordFile

TRIAL = "EXPCORE_TRIAL"
"""This variable names a trial's folder to the stages that run it."""


class SweepRecord(RecordFile):
    FILE = "sweep.json"
    project: str
    file: dict[str, Any]
    """This is the content of the sweep's file at its latest start."""
    settings: dict[str, Any]
    inputs: dict[str, str]
    """The trials share these settings and files, so a change to them would mix two searches."""


class Validation(Record):
    step: int
    value: float | None


class Trial(RecordFile):
    FILE = "trial.json"
    name: str
    number: int | None
    """The two runs that confirm the winner have no number."""
    params: dict[str, Any]
    seeds: list[int]
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    goal: str | None = None
    validations: list[Validation] = []
    """Each of the first seed's validations is stored here together with the decision on it."""
    value: float | None = None
    error: str | None = None


class Report(RecordFile):
    """Training writes this at each validation, and waits until the trial's record has that step."""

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
        """Of equal trials, the earliest is the best."""
        complete = [trial for trial in self.search() if trial.state == "complete"]
        return min(
            complete, key=lambda trial: (trial.value or 0) * (-1 if trial.goal == "max" else 1), default=None
        )

    def save(self, trial: Trial) -> None:
        trial.write(self.trial_folder(trial.name))

    def is_live(self, trial: Trial) -> bool:
        return is_locked(self.trial_folder(trial.name) / LOCK)


def all_sweeps() -> list[Sweep]:
    return [Sweep(path.parent) for path in sorted(state_folder().glob(f"sweeps/*/{SweepRecord.FILE}"))]
