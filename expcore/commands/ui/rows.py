"""Defines a row of the live page's table, and turns the rows into JSON."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from expcore.config.params import parse_params, variant_params
from expcore.config.schema import TrainingParams
from expcore.config.values import diff, flatten
from expcore.config.variants import BASE
from expcore.errors import UserError
from expcore.plan.failures import Failure
from expcore.results.revisions import Result
from expcore.results.staleness import stale_notes
from expcore.results.summary import NO_RECORD
from expcore.util.secrets import redact_settings

State = Literal["running", "queued", "stopped", "failed", "pruned", "trained", "stale", "finished"]
"""A row's status. `trained` means that its seeds are trained, and its results yet to be written."""
SeedState = Literal["training", "evaluating", "trained", "queued", "stopped", "failed"]

_NOT_SERVED = ("result", "folders", "commit", "output", "has_defaults")


@dataclass(frozen=True)
class SeedProgress:
    status: SeedState
    step: int = 0
    total: int | None = None
    is_trained: bool = False


@dataclass
class Row:
    """A result, or the runs that are on their way to one."""

    name: str
    status: State
    params: Mapping[str, Any]
    seeds: Sequence[int] = ()
    updated: float | None = None
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    deviations: Mapping[str, float | None] = field(default_factory=dict)
    measured: str | None = None
    """Where the metrics come from, while there is no result."""
    progress: float | None = None
    seconds_left: float | None = None
    note: str | None = None
    """Why the row is stale or stopped."""
    failures: Sequence[Failure] = ()
    runs: Mapping[int, SeedProgress] = field(default_factory=dict)
    result: Result | None = None
    folders: Mapping[int, Path] = field(default_factory=dict)
    """Each seed's folder, while there is no result."""
    commit: str | None = None
    """The commit with the params, unless they are the workspace's."""
    output: Path | None = None
    """The file with all that a queued experiment or a failed trial has printed."""
    has_defaults: bool = True
    """Whether `params` has the defaults filled in. Invalid params are only as they were written."""

    @property
    def is_live(self) -> bool:
        return any(run.status in ("training", "evaluating") for run in self.runs.values())

    def is_trained(self, seed: int) -> bool:
        run = self.runs.get(seed)
        return self.result is not None or (run is not None and run.is_trained)

    @staticmethod
    def of(result: Result, updated: float | None, *, anyway: bool = False) -> "Row":
        """Make a result's row. A stale one gives the reason, and has numbers only with `anyway`."""
        summary, is_shown = result.summary, anyway or not result.stale
        estimates = {metric: summary.estimate(metric) for metric in summary.scores if is_shown}
        advice = "" if anyway else " Run `expcore repro`, or start the page with --anyway to see them."
        return Row(
            result.name,
            "stale" if result.stale else "finished",
            summary.record.params,
            summary.seeds,
            updated,
            metrics={metric: estimate.mean for metric, estimate in estimates.items()},
            deviations={metric: estimate.std for metric, estimate in estimates.items()},
            note=stale_notes([result])[0] + advice if result.stale else None,
            result=result,
            commit=result.revision.commit,
        )

    @staticmethod
    def planned(name: str, status: State, written: Mapping[str, Any], variant: str = BASE) -> "Row":
        """Make a row from the content of a params.yaml, which may be invalid."""
        with suppress(UserError):
            params = parse_params(written, "params.yaml")
            params = variant_params(params, variant) if variant in params.variants else params
            return Row(name, status, flatten(redact_settings(params.training())), params.seeds)
        sections = {key: written[key] for key in (*TrainingParams.model_fields, "evaluate") if key in written}
        return Row(name, status, flatten(redact_settings(sections)), has_defaults=False)


def table_json(rows: Sequence[Row]) -> dict[str, Any]:
    """Return the rows with only the axes and params that differ, and apart from them the `common` params.

    Only results have axes and their targets' defaults, and a run in progress lacks the params of `evaluate`.
    """
    known = [row for row in rows if row.params]
    usual = next((row.params for row in known if row.has_defaults), {})
    varied = diff(*(row.params if row.has_defaults else {**usual, **row.params} for row in known), by=repr)
    evaluations = diff(*(row.params for row in known if "evaluate.path" in row.params), by=repr)
    axes = diff(*(row.result.summary.record.position.axes for row in known if row.result))
    differing = [*axes, *(key for key in varied if key in evaluations or not key.startswith("evaluate."))]

    def served(row: Row) -> dict[str, Any]:
        record = row.result.summary.record if row.result else NO_RECORD
        values = {**record.defaults, **row.params, **record.position.axes}
        return {name: value for name, value in vars(row).items() if name not in _NOT_SERVED} | {
            "params": {key: values[key] for key in differing if key in values},
            "failures": [
                {"stage": failure.stage, "seed": failure.seed, "message": failure.message}
                for failure in row.failures
            ],
            "comparable": row.result is not None,
        }

    common = {key: value for row in known for key, value in row.params.items() if key not in differing}
    return {"rows": list(map(served, rows)), "common": common}


def modified(paths: Iterable[Path]) -> float | None:
    """Return the time of the latest change to any of these files that exist."""
    times = []
    for path in paths:
        with suppress(OSError):
            times.append(path.stat().st_mtime)
    return max(times, default=None)
