"""Defines a row of the live page's table: a result, or the runs that are on their way to one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from expcore.config.values import diff
from expcore.results.revisions import Result
from expcore.results.staleness import stale_notes

State = Literal["running", "queued", "stopped", "failed", "pruned", "trained", "stale", "finished"]
"""A row is `trained` when its seeds are, and its results are yet to be written."""


@dataclass
class Row:
    name: str
    status: State
    params: Mapping[str, Any]
    seeds: Sequence[int] = ()
    updated: float | None = None
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    deviations: Mapping[str, float | None] = field(default_factory=dict)
    progress: float | None = None
    seconds_left: float | None = None
    error: str | None = None
    result: Result | None = None
    folders: Mapping[int, Path] = field(default_factory=dict)
    """Without a result, each seed's files are in one of these."""
    output: Path | None = None
    """A failed trial keeps its pipeline's output here."""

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
            metrics={metric: each.mean for metric, each in estimates.items()},
            deviations={metric: each.std for metric, each in estimates.items()},
            error=stale_notes([result])[0] + advice if result.stale else None,
            result=result,
        )


def table_json(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Keep only the params that differ. A run in progress says nothing of its evaluation's."""
    known = [row for row in rows if row.params]
    finished = diff(*(row.params for row in known if row.result), by=repr)
    varied = diff(*(row.params for row in known), by=repr)
    differing = [key for key in varied if key in finished or not key.startswith("evaluate.")]
    shown = (
        "name",
        "status",
        "seeds",
        "updated",
        "metrics",
        "deviations",
        "progress",
        "seconds_left",
        "error",
    )
    return [
        {name: getattr(row, name) for name in shown}
        | {"params": {key: row.params[key] for key in differing if key in row.params}}
        | {"comparable": row.result is not None}
        for row in rows
    ]
