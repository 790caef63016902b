"""Gives the live page each seed's curves, averaged down to what a chart can show."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from expcore.commands.ui.catalog import Catalog
from expcore.commands.ui.table_rows import Row
from expcore.errors import UserError
from expcore.results.histories import Series
from expcore.results.revisions import read_file
from expcore.results.summary.plots import CURVES, parse_curves
from expcore.util.layout import HISTORY

_MOST_POINTS = 500
_MOST_ROWS = 50


def curves(catalog: Catalog, names: Sequence[str], low: float, high: float) -> dict[str, dict[str, Any]]:
    """Map each metric and row to its seeds' points between the steps `low` and `high`."""
    if len(names) > _MOST_ROWS:
        raise UserError(f"The charts show at most {_MOST_ROWS} rows, and {len(names)} are selected.")
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in names:
        with suppress(UserError):  # A link may name a row that has since been removed.
            for metric, seeds in _series(catalog, catalog.row(name)).items():
                found[metric][name] = _points(
                    {seed: _between(each, low, high) for seed, each in seeds.items()}
                )
    return found


def _series(catalog: Catalog, row: Row) -> dict[str, dict[str, Series]]:
    found: dict[str, dict[str, Series]] = defaultdict(dict)
    for seed in row.seeds:
        if path := catalog.files(row, seed).get(HISTORY):
            history = catalog.history(path)
            for metric in history.columns:
                found[metric][f"seed {seed}"] = history.series(metric)
    if not found and row.result:  # This machine lacks the runs, so git's summary of them must do.
        content = read_file(catalog.root, row.result.revision, CURVES) or b"metric\n"
        for metric, points in parse_curves(content, row.name).items():
            steps, values = np.array([(point.step, point.mean) for point in points]).T
            found[metric]["mean"] = steps, values
    return found


def _between(series: Series, low: float, high: float) -> Series:
    """One more point on each side lets the line reach the chart's edges."""
    steps, values = series
    kept = slice(max(0, int(np.searchsorted(steps, low)) - 1), int(np.searchsorted(steps, high, "right")) + 1)
    return steps[kept], values[kept]


def _points(seeds: Mapping[str, Series]) -> list[dict[str, Any]]:
    """The seeds share their buckets, so that a band can be drawn across them."""
    seeds = {label: series for label, series in seeds.items() if len(series[0])}
    if any(len(steps) > _MOST_POINTS for steps, _ in seeds.values()):
        first = min(steps[0] for steps, _ in seeds.values())
        last = max(steps[-1] for steps, _ in seeds.values())
        width = 2 ** math.ceil(math.log2(max(1, (last - first) / _MOST_POINTS)))
        seeds = {label: _averaged(series, width, last) for label, series in seeds.items()}
    return [{"label": label, "x": steps, "y": values} for label, (steps, values) in seeds.items()]


def _averaged(series: Series, width: int, last: float) -> Series:
    steps, values = series
    buckets = steps.astype(np.int64) // width
    starts = np.flatnonzero(np.diff(buckets, prepend=buckets[0] - 1))
    with np.errstate(invalid="ignore", over="ignore"):
        means = np.add.reduceat(values, starts) / np.diff(starts, append=len(steps))
    return np.minimum(buckets[starts] * width + width // 2, last), means
