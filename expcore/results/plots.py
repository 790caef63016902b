"""Makes the plots of results/: thins histories to curves, sums confusion matrices, and stores both as CSV.

DVC's templates and the HTML report read those files. Curves are also drawn here as SVG, with no library, so
that summarize stays quick and the same curves always give the same bytes.
"""

import csv
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from expcore.errors import UserError
from expcore.results.revisions import Revision, read_file
from expcore.results.summary import from_csv, in_order, parsing, to_csv
from expcore.util.history import AXES, Values, read_blocks
from expcore.util.text import printable

CURVES = "results/plots/curves.csv"
CONFUSION = "results/plots/confusion.csv"
_JOINER = "\u2060"
MOST_POINTS = 240
_ROWS_AT_ONCE = 4096
# Okabe and Ito's palette stays distinct to colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_DASHES = ("none", "6 3", "2 2")
_WIDTH, _HEIGHT = 340, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 326, 30, 184
_FLOOR = _BOTTOM - 6  # The lowest value stays clear of the axis.
_COLUMNS = 3
_LOG_RATIO = 100
_LARGEST = 1e300  # Differences of larger values overflow.


@dataclass(frozen=True)
class Point:
    """A range of steps in a curve. `low` and `high` span every seed's values there, so no spike is lost."""

    step: int
    mean: float
    low: float
    high: float


Curves = dict[str, list[Point]]


class Bins(NamedTuple):
    """A column's values, grouped into ranges of steps. Each array has an item for each range, in order."""

    first_step: Values
    step_sum: Values
    total: Values
    size: Values
    low: Values
    high: Values

    @staticmethod
    def of(steps: Values, values: Values) -> "Bins":
        return Bins(steps, steps, values, np.ones(len(steps)), values, values)

    def joined(self, other: "Bins") -> "Bins":
        order = np.argsort(np.concatenate([self.first_step, other.first_step]), kind="stable")
        return Bins(*(np.concatenate(pair)[order] for pair in zip(self, other, strict=True)))

    def widened(self, width: int) -> "Bins":
        """Merge the bins by `step // width`. Use powers of two, so that narrower bins fit into wider ones."""
        starts = np.flatnonzero(np.diff(np.floor(self.first_step / width), prepend=-np.inf))
        merges = (np.minimum, np.add, np.add, np.add, np.minimum, np.maximum)
        with np.errstate(over="ignore", invalid="ignore"):
            return Bins(*(merge.reduceat(array, starts) for merge, array in zip(merges, self, strict=True)))


def read_curves(histories: Iterable[Path]) -> Curves:
    """Make a curve for each column that has a finite number. Memory does not grow with the histories."""
    bins: dict[str, Bins] = defaultdict(lambda: Bins.of(np.empty(0), np.empty(0)))
    widths: dict[str, int] = defaultdict(lambda: 1)
    for path in histories:
        for name, block in _finite_blocks(path):
            joined = bins[name].joined(block)
            while len((merged := joined.widened(widths[name])).size) > MOST_POINTS:
                widths[name] *= 2
            bins[name] = merged
    return {name: _points(bins[name]) for name in sorted(bins, key=_place)}


def _place(name: str) -> int:
    return 0 if name == "train/loss" else {"val": 1, "train": 2}.get(name.partition("/")[0], 3)


def _finite_blocks(path: Path) -> Iterator[tuple[str, Bins]]:
    try:
        for columns in read_blocks(path, _ROWS_AT_ONCE):
            for name, (steps, values) in columns.items():
                if name not in AXES and (finite := np.isfinite(values)).any():
                    yield name, Bins.of(steps[finite], values[finite])
    except (OSError, KeyError, ValueError, csv.Error) as error:
        raise UserError(f"{path} is missing or damaged. `dvc checkout` restores it.") from error


def _points(bins: Bins) -> list[Point]:
    means = np.clip(np.nan_to_num(bins.total / bins.size), bins.low, bins.high)
    columns = (bins.step_sum / bins.size, means, bins.low, bins.high)
    # Six digits are more than a chart can show, and keep the committed file small.
    return [
        Point(round(step), *(float(f"{value:.6g}") for value in values))
        for step, *values in zip(*(column.tolist() for column in columns), strict=True)
    ]


@dataclass(frozen=True)
class Confusion:
    counts: Mapping[tuple[str, str], int]
    """The count for each pair of actual and predicted label. Empty cells off the diagonal are left out."""

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(actual for actual, _ in self.counts))

    def row(self, actual: str) -> list[int]:
        return [self.counts.get((actual, predicted), 0) for predicted in self.labels]


def sum_confusions(per_seed: Iterable[Mapping[str, Any]]) -> dict[str, Confusion]:
    """Sum the seeds' confusion.json into one matrix for each split."""
    totals: dict[str, Counter[tuple[str, str]]] = {}
    for splits in per_seed:
        for split, matrix in splits.items():
            total = totals.setdefault(split, Counter())
            labels = [str(label) for label in matrix["labels"]]
            for actual, row in zip(labels, matrix["counts"], strict=True):
                for predicted, count in zip(labels, row, strict=True):
                    if count or actual == predicted:
                        total[actual, predicted] += count
    return {split: Confusion(totals[split]) for split in in_order(totals)}


def curves_csv(curves: Curves) -> str:
    rows = [(name, *astuple(point)) for name, points in curves.items() for point in points]
    return _plot_csv(["metric", "step", "mean", "low", "high"], rows)


def confusion_csv(confusions: Mapping[str, Confusion]) -> str:
    rows = [
        (split, *pair, count) for split, matrix in confusions.items() for pair, count in matrix.counts.items()
    ]
    return _plot_csv(["split", "actual", "predicted", "count"], rows)


def _plot_csv(header: list[str], rows: list[Any]) -> str:
    # DVC warns of a plot without rows. The templates drop this blank one.
    text = to_csv(header, rows or [[None] * len(header)])
    # DVC pastes cells into a script element, which "</script>" would end.
    return re.sub("<(?=[/!])", f"<{_JOINER}", text)


def load_curves(root: Path, revision: Revision) -> Curves:
    """Read the curves that a revision's results/ has, if any."""
    curves: Curves = {}
    with parsing(CURVES, revision.name):
        for metric, step, *values in _rows(read_file(root, revision, CURVES)):
            curves.setdefault(metric, []).append(Point(int(step), *map(float, values)))
    return curves


def load_confusions(root: Path, revision: Revision) -> dict[str, Confusion]:
    """Read each split's confusion matrix from a revision's results/, if it has any."""
    totals: dict[str, dict[tuple[str, str], int]] = {}
    with parsing(CONFUSION, revision.name):
        for split, actual, predicted, count in _rows(read_file(root, revision, CONFUSION)):
            totals.setdefault(split, {})[actual, predicted] = int(count)
    return {split: Confusion(counts) for split, counts in totals.items()}


def _rows(content: bytes | None) -> list[list[str]]:
    rows = from_csv(content.replace(f"<{_JOINER}".encode(), b"<")) if content else []
    return [list(row.values()) for row in rows if any(row.values())]


@dataclass(frozen=True)
class _Axis:
    place: Callable[[float], float]
    ticks: Sequence[float]


def line_style(index: int) -> str:
    """Return the SVG attributes for the line of the `index`th result."""
    lap, colour = divmod(index, len(COLOURS))
    return f'stroke="{COLOURS[colour]}" stroke-dasharray="{_DASHES[lap % len(_DASHES)]}"'


def chart(title: str, series: Mapping[int, Sequence[Point]]) -> str:
    """Return one metric's chart as SVG. The keys of `series` number the results, and choose their colours."""
    return _svg(_WIDTH, _HEIGHT, title, _panel(title, series))


def chart_grid(curves: Curves) -> str:
    """Return results/curves.svg, which has a panel for each curve."""
    panels = [
        f'<g transform="translate({index % _COLUMNS * _WIDTH} {index // _COLUMNS * _HEIGHT})">\n'
        f"{_panel(name, {0: points})}\n</g>"
        for index, (name, points) in enumerate(curves.items())
    ]
    if not panels:
        return _svg(_WIDTH, 40, "No curves", _label(12, 24, "Nothing was logged.", "start")) + "\n"
    width, height = min(len(panels), _COLUMNS) * _WIDTH, math.ceil(len(panels) / _COLUMNS) * _HEIGHT
    return _svg(width, height, "Learning curves", "\n".join(panels)) + "\n"


def _svg(width: int, height: int, title: str, body: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" role="img" font-family="system-ui, sans-serif" font-size="10" fill="#59636e">\n'
        f"<title>{escape(printable(title))}</title>\n"
        f'<rect width="{width}" height="{height}" fill="#fff"/>\n{body}\n</svg>'
    )


def is_logarithmic(name: str, points: Sequence[Point]) -> bool:
    """Tell whether the values call for a log axis. A learning rate never does, as it may decay to zero."""
    low, high = min(point.low for point in points), max(point.high for point in points)
    return low > 0 and high > _LOG_RATIO * low and "lr" not in name.split("/")


def _panel(title: str, series: Mapping[int, Sequence[Point]]) -> str:
    points = [point for curve in series.values() for point in curve]
    low, high = min(point.low for point in points), max(point.high for point in points)
    logarithmic = is_logarithmic(title, points)
    y = _log_axis(low, high) if logarithmic else _linear_axis(low, high, _FLOOR, _TOP)
    x = _linear_axis(0, max(1, *(point.step for point in points)), _LEFT, _RIGHT)
    shown = title if len(title) <= 36 else title[:35] + "…"
    parts = [_label(_LEFT, 18, shown, "start", ' font-size="12" font-weight="600" fill="#1f2328"')]
    if logarithmic:
        parts.append(_label(_RIGHT, 18, "log scale", "end"))
    for tick in y.ticks:
        parts.append(f'<path d="M{_LEFT} {y.place(tick):.1f}H{_RIGHT}" stroke="#e6e9ec"/>')
        parts.append(_label(_LEFT - 6, y.place(tick) + 3.5, f"{tick:.6g}", "end"))
    parts += [_label(x.place(tick), _BOTTOM + 14, _steps(tick)) for tick in x.ticks if tick == int(tick)]
    parts.append(f'<path d="M{_LEFT} {_BOTTOM}H{_RIGHT}" stroke="#9aa4ae"/>')
    parts.append(_label((_LEFT + _RIGHT) / 2, _BOTTOM + 27, "step"))
    parts += [_band(index, curve, x, y) for index, curve in series.items()]
    parts += [_line(index, curve, x, y) for index, curve in series.items()]
    return "\n".join(parts)


def _band(index: int, points: Sequence[Point], x: _Axis, y: _Axis) -> str:
    edge = [(p.step, p.high) for p in points] + [(p.step, p.low) for p in reversed(points)]
    colour = COLOURS[index % len(COLOURS)]
    # The outline keeps a spike visible when it is thinner than a pixel.
    return (
        f'<polygon points="{_path(edge, x, y)}" fill="{colour}" fill-opacity=".16" '
        f'stroke="{colour}" stroke-opacity=".3" stroke-width=".5"/>'
    )


def _line(index: int, points: Sequence[Point], x: _Axis, y: _Axis) -> str:
    # A round cap draws a lone point, given twice, as a dot.
    means, width = [(point.step, point.mean) for point in points], 1.5
    if len(means) == 1:
        means, width = means * 2, 6
    return (
        f'<polyline points="{_path(means, x, y)}" fill="none" {line_style(index)} '
        f'stroke-width="{width}" stroke-linejoin="round" stroke-linecap="round"/>'
    )


def _path(corners: Sequence[tuple[int, float]], x: _Axis, y: _Axis) -> str:
    return " ".join(f"{x.place(step):.1f},{y.place(value):.1f}" for step, value in corners)


def _label(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{style}>{escape(printable(text))}</text>'


def _steps(step: float) -> str:
    return f"{step / 1e6:g}M" if step >= 1e6 else f"{step / 1e3:g}k" if step >= 1e3 else f"{step:g}"


def _bounded(value: float) -> float:
    return max(-_LARGEST, min(_LARGEST, value))


def _linear_axis(low: float, high: float, start: float, end: float) -> _Axis:
    low, high = _bounded(low), _bounded(high)
    if high - low < 1 / _LARGEST:
        margin = max(abs(low) / 10, 1 / _LARGEST) if low else 1
        low, high = low - margin, high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (unit * factor) <= 6)
    ticks = [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]
    return _Axis(lambda value: start + (_bounded(value) - low) / (high - low) * (end - start), ticks)


def _log_axis(low: float, high: float) -> _Axis:
    bottom, top = math.log10(low), math.log10(high)
    powers = range(math.ceil(bottom), math.floor(top) + 1)
    return _Axis(
        lambda value: _FLOOR + (math.log10(value) - bottom) / (top - bottom) * (_TOP - _FLOOR),
        [10.0**power for power in powers[:: math.ceil(len(powers) / 6)]],
    )
