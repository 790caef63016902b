"""Computes Student-t intervals and tests for a handful of seeds.

Where the held-out examples are a sample too, two t-intervals are joined: one over the seeds, and one over
blocks of the examples. Their half-widths add in squares, and each keeps its own degrees of freedom, as in
Banerjee's conservative solution to the Behrens-Fisher problem.

The runs of a cross-validation share training rows, so their mean varies more than their spread suggests.
`overlap` is the ratio of test rows to training rows, which Nadeau and Bengio's corrected resampled t (Machine
Learning 52, 2003) adds to 1/n in the variance of the mean. It is 0 without folds.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy  # It imports scipy.special on first use, which one seed never needs.
from numpy.typing import NDArray

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000
_SMALLEST_P = 1e-100
_ROUNDING = 1e-12  # A spread below this share of the values is rounding, not seed noise.
_SHARES = {"accuracy", "acc", "f1", "precision", "recall", "auc", "auroc", "iou", "miou", "dice"}
_ERRORS = {"loss", "error", "mse", "rmse", "mae", "perplexity"}


@dataclass(frozen=True)
class Estimate:
    mean: float | None = None
    std: float | None = None
    ci95: tuple[float, float] | None = None


@dataclass(frozen=True)
class ExampleNoise:
    """The variance that the choice of examples gives a difference, in two parts."""

    lasting: float
    """The part that more seeds do not reduce."""
    per_seed: float
    """The part that is divided by the number of seeds."""
    freedom: int

    def error(self, seeds: int) -> float:
        return math.sqrt(self.lasting + self.per_seed / seeds)


@dataclass(frozen=True)
class Difference:
    """The other mean minus the base's. Without a spread, there is no interval or p-value."""

    value: float
    paired: bool
    seeds: int
    """The smaller of the two sides' numbers of seeds."""
    spread: float = 0.0
    """The standard error with one seed on each side."""
    terms: Sequence[tuple[float, float]] = ()
    """The standard error and the degrees of freedom of each source of noise."""
    examples: ExampleNoise | None = None

    @property
    def ci95(self) -> tuple[float, float] | None:
        half = _half_width(self.terms, ALPHA)
        return (self.value - half, self.value + half) if self.terms else None

    @cached_property
    def p(self) -> float | None:
        """The p-value: the level at which the interval just reaches zero."""
        if not self.terms:
            return None
        # It lies between the p-values that the whole error would give with each term's degrees of freedom.
        ratio = abs(self.value) / math.hypot(*(error for error, _ in self.terms))
        bounds = [2 * float(scipy.special.stdtr(freedom, -ratio)) for _, freedom in self.terms]
        low, high = min(bounds), max(bounds)
        while high > low * (1 + 1e-9) and high > _SMALLEST_P:
            middle = math.sqrt(max(low, _SMALLEST_P / 2) * high)
            low, high = (middle, high) if _half_width(self.terms, middle) > abs(self.value) else (low, middle)
        return high


def estimate(values: Iterable[float | None], overlap: float = 0.0) -> Estimate:
    """Return the mean, its spread and its interval. A failed seed empties them, as they would be biased."""
    given = list(values)
    finite = [value for value in given if value is not None]
    if not finite or len(finite) < len(given):
        return Estimate()
    if len(finite) == 1:
        return Estimate(finite[0])
    mean, std = _mean(finite), _std(finite)
    half = _half_width([(_error(std, len(finite), overlap), len(finite) - 1)], ALPHA)
    return Estimate(mean, std, (mean - half, mean + half))


def paired(base: Sequence[float], other: Sequence[float], overlap: float = 0.0) -> Difference:
    gaps = [after - before for before, after in zip(base, other, strict=True)]
    count, value, spread = len(gaps), _mean(gaps), _std(gaps)
    if _is_rounding(spread, [*base, *other]):
        return Difference(value, True, count)
    return Difference(value, True, count, spread, [(_error(spread, count, overlap), count - 1)])


def welch(base: Sequence[float], other: Sequence[float], overlap: float = 0.0) -> Difference:
    count, value = min(len(base), len(other)), _mean(other) - _mean(base)
    spread = math.hypot(_std(base), _std(other))
    if count < 2 or _is_rounding(spread, [*base, *other]):
        return Difference(value, False, count)
    errors = [(_error(_std(side), len(side), overlap), len(side)) for side in (base, other)]
    error = math.hypot(*(part for part, _ in errors))
    freedom = 1 / sum((part / error) ** 4 / (size - 1) for part, size in errors)
    return Difference(value, False, count, spread, [(error, freedom)])


def with_examples(
    difference: Difference, base: Sequence[Sequence[float]], other: Sequence[Sequence[float]]
) -> Difference:
    """Add the examples' sampling error. Each side has a row for each seed, and a column for each block."""
    if difference.seeds < 2:
        return difference
    count = min(len(base[0]), len(other[0]))
    before, after = _joined(base, count), _joined(other, count)
    variance = float((after.mean(0) - before.mean(0)).var(ddof=1)) / count
    sides = [after - before] if difference.paired else [before, after]
    between_seeds = sum(float(side.var(0, ddof=1).mean()) / len(side) for side in sides)
    of_seeds = min(variance, between_seeds / (count - 1))
    noise = ExampleNoise(variance - of_seeds, of_seeds * difference.seeds, count - 1)
    is_rounding = _is_rounding(math.sqrt(variance), [difference.value, np.abs(before).max()])
    terms = [] if is_rounding else [(math.sqrt(variance), count - 1)]
    return replace(difference, terms=[*difference.terms, *terms], examples=noise)


def _joined(rows: Sequence[Sequence[float]], count: int) -> NDArray[np.float64]:
    """Join finer blocks into `count`, as evaluation would have dealt the examples into so many."""
    return np.array([np.bincount(np.arange(len(row)) % count, row) * count / len(row) for row in rows])


def noise_margin(first: Sequence[float], second: Sequence[float], alpha: float) -> float:
    """Return the gap between their means that two samples of one population pass with a chance of `alpha`."""
    freedom = len(first) + len(second) - 2
    pooled = sum(_std(side) ** 2 * (len(side) - 1) for side in (first, second)) / freedom
    return float(scipy.special.stdtrit(freedom, 1 - alpha / 2)) * math.sqrt(
        pooled * (1 / len(first) + 1 / len(second))
    )


def holm(p_values: Sequence[float | None], count: int = 0) -> list[float | None]:
    """Adjust each p-value for the number of tests, or for `count` if that is more. A None is no test."""
    tests = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(tests):
        highest = max(highest, min(1.0, p * (max(count, len(tests)) - rank)))
        adjusted[index] = highest
    return adjusted


def seeds_needed(difference: Difference, tests: int, overlap: float = 0.0) -> int | None:
    """Count the seeds that each side needs to show this difference, or return None if over MOST_SEEDS."""

    def enough(count: int) -> bool:
        terms = [(_error(difference.spread, count, overlap), (count - 1) * (1 if difference.paired else 2))]
        if noise := difference.examples:
            terms.append((noise.error(count), noise.freedom))
        detectable = _half_width(terms, ALPHA / tests) + _half_width(terms, 2 * (1 - POWER))
        return detectable <= abs(difference.value)

    counts = range(difference.seeds + 1, MOST_SEEDS + 1)
    index = bisect_left(counts, True, key=enough)
    return counts[index] if index < len(counts) else None


def _mean(values: Sequence[float]) -> float:
    # Summing the offsets from the first value gives equal values exactly that mean, and no spread.
    return values[0] + math.fsum(value / len(values) - values[0] / len(values) for value in values)


def _std(values: Sequence[float]) -> float:
    mean = _mean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(max(len(values) - 1, 1))


def _error(spread: float, count: int, overlap: float) -> float:
    return spread / math.sqrt(count) * math.sqrt(1 + count * overlap)


def _is_rounding(spread: float, values: Sequence[float]) -> bool:
    return spread <= _ROUNDING * max(map(abs, values))


def _half_width(terms: Iterable[tuple[float, float]], alpha: float) -> float:
    return math.hypot(*(float(scipy.special.stdtrit(freedom, alpha / 2)) * error for error, freedom in terms))


def natural_limits(metric: str, values: Sequence[float]) -> tuple[float, float]:
    """Return the range that a metric's name implies, if the values lie in it. A loss can be negative."""
    words = set(re.split(r"[^a-z0-9]+", metric.partition("/")[2].lower()))
    limits = [(0.0, math.inf)] if words & _ERRORS else [(-math.inf, 1.0)] if "r2" in words else []
    if words & _SHARES and not limits:
        limits = [(0.0, 1.0), (0.0, 100.0)]
    fitting = ((low, high) for low, high in limits if all(low <= value <= high for value in values))
    return next(fitting, (-math.inf, math.inf))


def clipped(bounds: tuple[float, float] | None, limits: tuple[float, float]) -> tuple[float, float] | None:
    return bounds and (max(bounds[0], limits[0]), min(bounds[1], limits[1]))
