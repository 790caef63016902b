"""Finds how a rerun differs from the committed results, and how far each metric may move."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import zip_longest
from pathlib import Path
from typing import Any

from expcore.config.values import diff, flatten
from expcore.errors import UserError
from expcore.results.summary import METRICS, SEEDS, Summary
from expcore.util.history import TracePoint, read_trace

Aggregates = Mapping[tuple[str, str], float | None]
"""Maps a metric and a statistic, such as ("val/loss", "mean"), to the value in metrics.json."""

_LOSS_SHARE = 0.25
_SCORE_SHARE = 0.01
_LAST_DIGITS = 1e-6  # The record does not say which machine scored and averaged the weights.


@dataclass(frozen=True)
class Tolerances:
    """Holds absolute tolerances by metric or pattern. The command line's come before params.yaml's."""

    options: Mapping[str, float] = field(default_factory=dict)
    params: Mapping[str, float] = field(default_factory=dict)
    rounding: bool = True
    """Unless rounding can explain a difference, a metric with no stated tolerance must come out again."""

    def stated(self, metric: str) -> float | None:
        for given in (self.options, self.params):
            if patterns := [pattern for pattern in given if matches(pattern, metric)]:
                name = metric.partition("/")[2]
                return given[max(patterns, key=lambda each: (each == metric, each == name, len(each)))]
        return None

    def of(self, metric: str, goal: str | None, committed: float) -> float:
        if (stated := self.stated(metric)) is not None:
            return stated
        if not self.rounding:
            return _LAST_DIGITS * abs(committed)
        # A loss near zero moves by a good share of itself, but a quarter of an accuracy is no accident.
        loose = _LOSS_SHARE * abs(committed)
        return loose if goal == "min" else min(loose, _SCORE_SHARE * max(1.0, abs(committed)))


def matches(pattern: str, metric: str) -> bool:
    """Tell whether `pattern` fits the metric, with or without its split."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in (metric, metric.partition("/")[2]))


def parse_tolerances(options: Sequence[str]) -> dict[str, float]:
    """Parse each `METRIC=NUMBER`. A number alone applies to every metric."""
    tolerances = {}
    for option in options:
        pattern, _, text = option.rpartition("=")
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise UserError(
                f"--tolerance {option}: give a metric and a number of at least 0, as in test/accuracy=0.01."
            )
        tolerances[pattern or "*"] = value
    return tolerances


@dataclass(frozen=True)
class MetricChange:
    """Describes a metric that did not come out the same. An absent or non-finite value is None."""

    file: str
    metric: str
    seed: int | None
    statistic: str | None
    committed: float | None
    rerun: float | None
    tolerance: float

    @property
    def within(self) -> bool:
        old, new = self.committed, self.rerun
        return old is not None and new is not None and abs(new - old) <= self.tolerance


@dataclass(frozen=True)
class Departure:
    """A seed's history first differs after the step `agrees_until`, and at `step` at the latest."""

    seed: int
    step: int
    exact: bool
    agrees_until: int | None
    committed_loss: float | None
    rerun_loss: float | None


@dataclass(frozen=True)
class SettingChange:
    name: str
    committed: Any
    rerun: Any


def changed_scores(
    before: Summary, after: Summary, seeds: Sequence[int], limits: Tolerances
) -> list[MetricChange]:
    changed = []
    for metric in {**before.scores, **after.scores}:
        old, new = (side.scores.get(metric, {}) for side in (before, after))
        for seed in _changed_keys(old, new, seeds):
            limit = limits.of(metric, before.goal(metric), old.get(seed) or 0.0)
            changed.append(MetricChange(SEEDS, metric, seed, None, old.get(seed), new.get(seed), limit))
    return changed


def changed_aggregates(
    old: Aggregates, new: Aggregates, summary: Summary, limits: Tolerances
) -> list[MetricChange]:
    """Compare two versions of metrics.json. A standard deviation has the tolerance of its mean."""
    changed = []
    for key in _changed_keys(old, new, {**old, **new}):
        metric, statistic = key
        limit = limits.of(metric, summary.goal(metric), old.get((metric, "mean")) or 0.0)
        changed.append(MetricChange(METRICS, metric, None, statistic, old.get(key), new.get(key), limit))
    return changed


def _changed_keys(old: Mapping[Any, Any], new: Mapping[Any, Any], keys: Iterable[Any]) -> list[Any]:
    return [key for key in keys if key not in old or key not in new or old[key] != new[key]]


def flat_aggregates(content: Mapping[str, Any]) -> Aggregates:
    return {
        (f"{split}/{name}", statistic): None if value is None else float(value)
        for split, metrics in content.items()
        for name, statistics in metrics.items()
        for statistic, value in statistics.items()
    }


def departure(seed: int, trace: Sequence[TracePoint], stored: Path | None, rerun: Path) -> Departure | None:
    """Bracket the step with the trace, then find it exactly if `stored` is the history that was traced."""
    rows = [point.row for point in trace]
    agreed, old, new = _first_difference(trace, read_trace(rerun, [*rows, rows[-1] + 1]))
    if (first := old or new) is None:
        return None
    start = agreed.row if agreed else 0
    if old and old.row > start + 1 and stored and read_trace(stored, rows) == list(trace):
        between = range(max(start, 1), old.row + 1)
        agreed, old, new = _first_difference(read_trace(stored, between), read_trace(rerun, between))
        first, start = old or first, agreed.row if agreed else 0
    losses = (point.loss if point and point.row == first.row else None for point in (old, new))
    return Departure(seed, first.step, first.row == start + 1, agreed.step if agreed else None, *losses)


def _first_difference(
    before: Sequence[TracePoint], after: Sequence[TracePoint]
) -> tuple[TracePoint | None, TracePoint | None, TracePoint | None]:
    """Return the last point that two traces share, and the next point of each."""
    agreed = None
    for old, new in zip_longest(before, after):
        if old is None or new is None or old.digest != new.digest:
            return agreed, old, new
        agreed = old
    return agreed, None, None


def environment_changes(before: Summary, after: Summary) -> list[SettingChange]:
    found: list[SettingChange] = []
    for run in after.record.runs:
        if old := before.run(run.seed):
            new = changes(flatten(old.environment), flatten(run.environment))
            new += [each for each in changes(old.packages, run.packages) if each.committed and each.rerun]
            if old.kernels and run.kernels:
                new += changes(old.kernels, run.kernels)
            found += [each for each in new if each not in found]
    return found


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[SettingChange]:
    return [SettingChange(name, *values) for name, values in diff(before, after).items()]
