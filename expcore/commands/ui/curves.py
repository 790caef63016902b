"""Turns histories into the lines of the live page's charts.

A line is smoothed whole, and only then cut to the zoom and thinned. Thinning keeps real points, the lowest
and the highest of each stretch, so every value is that of its own step at any zoom.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from expcore.commands.ui.rows import Row
from expcore.errors import UserError
from expcore.results.plots import load_curves
from expcore.runs.clock import read_times
from expcore.runs.folder import Files
from expcore.util.history import HistoryTail, Series, Values
from expcore.util.layout import PROVENANCE, TASK, TIMES
from expcore.util.records import read_json

_AXES = ("step", "epoch", "time")
_STRETCHES = 250

Marks = list[tuple[float, float]]
"""Steps with their places on an axis, between which it is linear."""
_STEPS: Marks = [(0, 0), (1, 1)]


@dataclass(frozen=True)
class View:
    axis: str = "step"
    smoothing: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    each_seed: bool = False

    @staticmethod
    def of(query: Mapping[str, str]) -> "View":
        with suppress(ValueError):
            axis, weight = query.get("x", "step"), float(query.get("smooth", 0))
            if axis in _AXES and 0 <= weight < 1:
                ends = float(query.get("from", "-inf")), float(query.get("to", "inf"))
                return View(axis, weight, *ends, each_seed="singly" in query)
        raise UserError("This link's axis, smoothing or zoom is invalid. Set it again with the controls.")


@dataclass(frozen=True)
class SeedCurves:
    """One seed's curves, or the mean curves that git has."""

    label: str
    is_trained: bool
    curves: Mapping[str, Series]
    marks: Marks


def row_lines(runs: Sequence[SeedCurves], view: View) -> dict[str, list[dict[str, Any]]]:
    """Map each metric to its lines. Only trained seeds are averaged, and each other has a line of its own."""
    merged = [run for run in runs if run.is_trained and not view.each_seed]
    groups = [merged, *([run] for run in runs if view.each_seed or not run.is_trained)]
    lines = defaultdict(list)
    for group in groups:
        for metric in dict.fromkeys(metric for run in group for metric in run.curves):
            if having := [run for run in group if metric in run.curves and len(run.curves[metric][0])]:
                label = having[0].label if len(having) == 1 else "mean"
                about = {"label": label, "dashed": len(runs) > 1 and not having[0].is_trained}
                lines[metric].append(about | _line(having, metric, view))
    return lines


def stored_run(root: Path, row: Row, axis: str) -> SeedCurves:
    """Return the mean curves in git, for a result whose runs this machine lacks."""
    assert row.result is not None
    curves = {}
    for metric, points in load_curves(root, row.result.revision).items():
        steps, means = np.array([(point.step, point.mean) for point in points], float).T
        curves[metric] = steps, means
    marks = {"step": _STEPS, "epoch": _epochs_by_size(row, row.result.summary.record.sizes)}
    return SeedCurves("mean", True, curves, marks.get(axis, []))


def seed_run(row: Row, seed: int, files: Files, tail: HistoryTail, axis: str) -> SeedCurves:
    marks = _STEPS
    if axis != "step":
        marks = []
        with suppress(KeyError, OSError, UserError):  # A trial that was pruned keeps few of its files.
            marks = _times(files, tail.step) if axis == "time" else _epochs(row, files, tail)
    curves = {name: tail.series(name) for name in tail.columns}
    return SeedCurves(f"seed {seed}", row.is_trained(seed), curves, marks)


def smoothed(values: Values, weight: float) -> Values:
    """Take a moving average with its start corrected, as TensorBoard does. It skips NaN and infinity."""
    result, finite = values.copy(), np.isfinite(values)
    sums, reach = values[finite], 1
    while reach < len(sums) and weight**reach > 1e-17:  # Each pass doubles how far back the sums reach.
        sums[reach:] += weight**reach * sums[:-reach]
        reach *= 2
    result[finite] = sums * (1 - weight) / (1 - weight ** np.arange(1, len(sums) + 1))
    return result


def _times(files: Files, last: int) -> Marks:
    """Return a run's seconds of training. One from before times.csv is taken to have kept an even pace."""
    if TIMES in files:
        return [*read_times(files[TIMES])]
    return [(0, 0), (max(last, 1), read_json(files[PROVENANCE])["seconds"])]


def _epochs(row: Row, files: Files, history: HistoryTail) -> Marks:
    task = read_json(files[TASK]) if TASK in files else {}
    if (epochs := row.params.get("train.epochs")) and task.get("total_steps"):
        return [(0, 0), (task["total_steps"], epochs)]
    steps, numbers = history.series("epoch")
    ends = np.flatnonzero(np.diff(numbers))
    if len(ends):
        return [(0, 0), *zip(steps[ends].tolist(), numbers[ends].tolist(), strict=True)]
    return _epochs_by_size(row, task.get("sizes", {}))


def _epochs_by_size(row: Row, sizes: Mapping[str, int]) -> Marks:
    if not (sizes.get("train") and (batch := row.params.get("train.batch_size"))):
        return []
    whole = math.floor if row.params.get("train.drop_last") else math.ceil
    return [(0, 0), (max(1, whole(sizes["train"] / batch)), 1)]


def _placed(steps: Values, marks: Marks) -> Values:
    """Put steps on an axis, which goes on at its last pace after the last mark."""
    (before, then), (last, now) = marks[-2:]
    beyond = np.maximum(steps - last, 0) * (now - then) / (last - before)
    return np.asarray(np.interp(steps, *np.array(marks).T) + beyond)


def _line(runs: Sequence[SeedCurves], metric: str, view: View) -> dict[str, Any]:
    """Average the runs at each step that any of them has."""
    steps = np.unique(np.concatenate([run.curves[metric][0] for run in runs]))
    count, x, raw, y = np.zeros((4, len(steps)))
    low, high = np.full(len(steps), np.inf), np.full(len(steps), -np.inf)
    with np.errstate(all="ignore"):
        for run in runs:
            own, values = run.curves[metric]
            at, smooth = np.searchsorted(steps, own), smoothed(values, view.smoothing)
            for total, part in ((count, 1), (x, _placed(own, run.marks)), (raw, values), (y, smooth)):
                total[at] += part
            low[at], high[at] = np.minimum(low[at], smooth), np.maximum(high[at], smooth)
    columns = {"step": steps, "x": np.maximum.accumulate(x / count), "y": y / count}
    columns |= {"raw": raw / count} if view.smoothing else {}
    columns |= {"low": low, "high": high, "seeds": count} if len(runs) > 1 else {}
    # A point on each side of the zoom lets the line reach the edges.
    first = max(0, int(np.searchsorted(columns["x"], view.low)) - 1)
    end = int(np.searchsorted(columns["x"], view.high, "right")) + 1
    kept = first + _extremes([columns[name][first:end] for name in ("y", "raw") if name in columns])
    return {name: _as_json(values[kept]) for name, values in columns.items()}


def _extremes(series: Sequence[Values]) -> Any:
    """Return the places of both ends, and of each series' lowest and highest value in each stretch."""
    size = len(series[0])
    if size <= 4 * _STRETCHES:
        return np.arange(size)
    width = -(-size // _STRETCHES)
    stretches = [np.pad(values, (0, -size % width), "edge").reshape(-1, width) for values in series]
    starts = np.arange(0, size, width)
    places = [starts + find(rows, axis=1) for rows in stretches for find in (np.argmin, np.argmax)]
    return np.unique(np.concatenate([[0, size - 1], *places]))


def _as_json(values: Values) -> list[float | None]:
    listed: list[float | None] = values.tolist()
    for place in np.flatnonzero(~np.isfinite(values)):
        listed[place] = None
    return listed
