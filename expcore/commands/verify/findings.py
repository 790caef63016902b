"""Finds how a rerun differs from the committed results, what can explain that, and how far it may."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import zip_longest
from pathlib import Path
from typing import Any

from expcore.config.values import diff, flatten
from expcore.errors import UserError
from expcore.results.comparability import record_differences
from expcore.results.statistics import noise_margin
from expcore.results.summary import METRICS, SEEDS, Summary
from expcore.results.writing import aggregates
from expcore.util.history import TracePoint, read_trace
from expcore.util.paths import overlaps
from expcore.util.secrets import HIDDEN

Aggregates = Mapping[tuple[str, str], float | None]
"""Maps a metric and a statistic, such as ("val/loss", "mean"), to the value in metrics.json."""

_LOSS_SHARE = 0.25
_SCORE_SHARE = 0.01
_LAST_DIGITS = 1e-6  # The record does not say which machine scored and averaged the weights.
_FALSE_ALARMS = 0.02  # Bonferroni's bound shares this rate among the metrics.


@dataclass(frozen=True)
class Tolerances:
    """Absolute tolerances by metric or pattern. The command line's come before params.yaml's."""

    options: Mapping[str, float] = field(default_factory=dict)
    params: Mapping[str, float] = field(default_factory=dict)
    rounding: bool = True
    """Whether rounding can explain a difference. If not, only a stated tolerance lets a metric move."""

    def stated(self, metric: str) -> float | None:
        """Return the user's own tolerance: by full name, by name without the split, or by longest pattern."""
        for given in (self.options, self.params):
            if patterns := [pattern for pattern in given if matches(pattern, metric)]:
                name = metric.partition("/")[2]
                return given[max(patterns, key=lambda key: (key == metric, key == name, len(key)))]
        return None

    def of(self, metric: str, goal: str | None, committed: float) -> float:
        """Return the stated tolerance, or else the default for the metric's goal and size."""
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


def unmatched(patterns: Iterable[str], summary: Summary) -> list[str]:
    """List the patterns that fit no metric."""
    return [pattern for pattern in patterns if not any(matches(pattern, name) for name in summary.scores)]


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
    """A metric that did not come out the same. An absent or non-finite value is None."""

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
    """Where a seed's history first differs: after the step `agrees_until`, and at `step` at the latest."""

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


@dataclass(frozen=True)
class Causes:
    """What the two records offer to explain a difference."""

    rounding: Sequence[str] = ()
    """The circumstances that can change the last bits."""
    edits: Sequence[str] = ()
    """The params, files, modules and environment variables that changed after the results were made."""
    files: Sequence[str] = ()
    """The files and modules that had other contents in the rerun, whether by an edit or not."""
    stale: Sequence[str] = ()
    """The params and files that the revision has otherwise than its results were made from."""

    @property
    def only_rounding(self) -> bool:
        return bool(self.rounding) and not self.edits


def changed_scores(
    before: Summary, after: Summary, seeds: Sequence[int], limits: Tolerances
) -> list[MetricChange]:
    """Compare two versions of seeds.csv, seed by seed."""
    changed = []
    for metric in {**before.scores, **after.scores}:
        old, new = (side.scores.get(metric, {}) for side in (before, after))
        for seed in _changed_keys(old, new, seeds):
            limit = limits.of(metric, before.goal(metric), old.get(seed) or 0.0)
            changed.append(MetricChange(SEEDS, metric, seed, None, old.get(seed), new.get(seed), limit))
    return changed


def changed_means(before: Summary, after: Summary, limits: Tolerances) -> list[MetricChange] | None:
    """Compare the means of two samples against the seeds' spread. Return None if the seeds are too few."""
    if len(before.seeds) + len(after.seeds) < 3:
        return None
    metrics, changed = {**before.scores, **after.scores}, []
    for metric in metrics:
        old, new = (side.estimate(metric).mean for side in (before, after))
        tolerance = limits.of(metric, before.goal(metric), old or 0.0)
        if old is not None and new is not None and limits.stated(metric) is None:
            xs, ys = ([value or 0.0 for value in side.scores[metric].values()] for side in (before, after))
            # Seeds can tie on an accuracy, so the tolerance for rounding is the least.
            tolerance = max(tolerance, noise_margin(xs, ys, _FALSE_ALARMS / len(metrics)))
        if old != new:
            changed.append(MetricChange(SEEDS, metric, None, "mean", old, new, tolerance))
    return changed


def changed_aggregates(
    old: Aggregates, new: Aggregates | None, summary: Summary, limits: Tolerances
) -> list[MetricChange]:
    """Compare metrics.json with a `new` one, or else with the one that follows from `summary`.

    A standard deviation has the tolerance of its mean.
    """
    new = flat_aggregates(aggregates(summary)) if new is None else new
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
    """Find where the history `rerun` leaves the trace: exactly, if `stored` is the traced history."""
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
            new += [pair for pair in changes(old.packages, run.packages) if pair.committed and pair.rerun]
            if old.kernels and run.kernels:
                new += changes(old.kernels, run.kernels)
            found += [change for change in new if change not in found]
    return found


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[SettingChange]:
    return [SettingChange(name, *values) for name, values in diff(before, after).items()]


def find_causes(
    root: Path,
    before: Summary,
    after: Summary,
    environment: Sequence[SettingChange],
    params: Sequence[SettingChange],
    made: Sequence[str],
) -> Causes:
    """Sort the records' differences into rounding and edits. The rerun made the files in `made` again."""
    # An absolute path into the workspace is recorded as a relative one there, but not in the checkout.
    inputs = {path.removeprefix(f"{root.as_posix()}/"): value for path, value in after.record.inputs.items()}
    found = record_differences(before.record, replace(after.record, inputs=inputs))
    files = [change.name for change in found if change.kind in ("input", "evaluation input")]
    modules = [change.name for change in found if change.kind == "module"]
    rerun = [run for run in before.record.runs if run.seed in after.seeds]
    stale = [
        *(param.name for param in params if HIDDEN not in f"{param.committed}{param.rerun}"),
        # An earlier stage may have made its output with other rounding.
        *(path for path in files if not overlaps(path.rstrip("/"), made)),
    ]
    variables = [change.name for change in found if change.kind == "variable"]
    resumed = [name for run in rerun for name in run.changed_on_resume.get("modules", ())]
    edits = list(dict.fromkeys([*stale, *modules, *variables, *resumed]))
    return Causes(_rounding(before, after, environment), edits, files + modules, stale)


def _rounding(before: Summary, after: Summary, environment: Sequence[SettingChange]) -> list[str]:
    runs = [run for run in (*before.record.runs, *after.record.runs) if run.seed in after.seeds]
    unchecked = before.record.params.get("train.deterministic") is False
    reasons = {
        "the missing record of the environment": not before.record.runs,
        "the change of environment": bool(environment) or any(run.mixed_packages for run in runs),
        "a resume in another environment": any(run.changed_on_resume.keys() - {"modules"} for run in runs),
        "nondeterministic operations": any(run.nondeterministic for run in runs),
        "train.deterministic: false": unchecked
        and any(run.environment.get("device") != "cpu" for run in runs),
    }
    return [reason for reason, applies in reasons.items() if applies]
