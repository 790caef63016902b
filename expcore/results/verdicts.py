"""Tells a real difference between results from the luck of their seeds and their held-out examples.

Every verdict, every mark in a table and every claim of a paper is judged here, from results/ alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from expcore.errors import UserError, listing, suggestion
from expcore.results.comparability import comparability_warnings, incomparable_splits, obstacle, other_loss
from expcore.results.revisions import Result
from expcore.results.staleness import stale_notes
from expcore.results.statistics import (
    ALPHA,
    MOST_SEEDS,
    Difference,
    holm,
    paired,
    seeds_needed,
    welch,
    with_examples,
)
from expcore.results.summary import in_order, training_caveats
from expcore.util.text import number, seed_list

Verdict = Literal["better", "worse", "inconclusive"]
Pair = tuple[Result, Result, str]
"""A base, the result that is compared with it, and the metric."""


@dataclass(frozen=True)
class MetricComparison:
    """The comparison of one metric of the result `name` with the base's."""

    name: str
    metric: str
    difference: float | None = None
    ci95: tuple[float, float] | None = None
    p: float | None = None
    p_adjusted: float | None = None
    verdict: Verdict = "inconclusive"
    test: Literal["paired", "welch"] | None = None
    goal: str | None = None
    seeds_needed: int | None = None
    note: str = ""
    comparable: bool = True
    """False where the two results were scored on different data, or made with other software."""
    corrected: bool = False
    """Whether the test is the corrected resampled t, for folds."""
    covers_examples: bool = False
    """Whether the test treats the held-out examples as a sample, as it does the seeds."""
    tests: int = 0
    """The number of tests that Holm's correction ran over."""
    widest: float = math.inf
    """The largest possible difference of this metric, at which a shown interval is cut off."""

    def to_dict(self) -> dict[str, Any]:
        hidden = ("widest", "covers_examples")
        fields = {name: value for name, value in vars(self).items() if name not in hidden}
        test = {name: fields[name] for name in ("ci95", "p", "p_adjusted", "verdict")}
        return fields | {"examples": test if self.covers_examples else None}


def compare(
    base: Result,
    others: Sequence[Result],
    metrics: Sequence[str] = (),
    *,
    anyway: bool = False,
    base_is_best: bool = False,
) -> dict[str, list[MetricComparison]]:
    """Compare each of `others` with `base`, on `metrics` or on all. Holm's correction runs within a metric.

    A base that was chosen for being the best could have been any of them, so the correction is then over all
    pairs. With `anyway`, results from different environments get a verdict too.
    """
    rows: dict[str, list[MetricComparison]] = {other.name: [] for other in others}
    refusals = [_refusals(base, other, anyway) for other in others]
    for metric in metrics or all_metrics([base, *others]):
        pairs = [(base, other, metric) for other in others]
        judged = _judge_together(pairs, [refusal(metric) for refusal in refusals], every_pair=base_is_best)
        for other, row in zip(others, judged, strict=True):
            if metric in base.summary.scores or metric in other.summary.scores:
                rows[other.name].append(row)
    return rows


def compare_pairs(pairs: Sequence[Pair], *, anyway: bool = False) -> list[MetricComparison]:
    """Compare the results of each pair on its metric, with Holm's correction over all the pairs.

    A pair that is given twice, in either order, is one test.
    """
    return _judge_together(pairs, [_refusals(base, other, anyway)(metric) for base, other, metric in pairs])


def _refusals(base: Result, other: Result, anyway: bool) -> Callable[[str], str | None]:
    """Return a function that says why two results get no verdict on a metric, or None if they get one."""
    splits, reason = incomparable_splits(base, other), None if anyway else obstacle(base, other)
    reason = reason and f"{reason}, or give --anyway"
    return lambda metric: splits.get(metric.partition("/")[0]) or other_loss(base, other, metric) or reason


def _judge_together(
    pairs: Sequence[Pair], refusals: Sequence[str | None], *, every_pair: bool = False
) -> list[MetricComparison]:
    gaps = [_difference(*pair) for pair in pairs]
    keys = [(frozenset((base.name, other.name)), metric) for base, other, metric in pairs]
    p_values = {
        key: gap.p if gap and not refusal else None
        for key, gap, refusal in zip(keys, gaps, refusals, strict=True)
    }
    tests = sum(p is not None for p in p_values.values())
    tests = math.comb(tests + 1, 2) if every_pair else tests
    adjusted = dict(zip(p_values, holm(list(p_values.values()), tests), strict=True))
    rows = []
    for (base, other, metric), key, gap, refusal in zip(pairs, keys, gaps, refusals, strict=True):
        if gap and refusal:
            note, goal = f"There is no verdict, since {refusal}.", base.summary.goal(metric)
            rows.append(
                MetricComparison(other.name, metric, gap.value, goal=goal, note=note, comparable=False)
            )
        else:
            rows.append(_judge(base, other, metric, gap, adjusted[key], tests))
    return rows


def describe_test(rows: Sequence[MetricComparison], corrected_over: str = "candidates") -> str:
    """Name the tests that gave these rows their verdicts, and the correction that was applied."""
    if not (tested := [row for row in rows if row.test]):
        return "No test was possible."
    titles = {"paired": "paired t-test (same seeds)", "welch": "Welch's t-test (different seeds)"}
    used = {row.test for row in tested}
    text = "Test: " + " or ".join(title for test, title in titles.items() if test in used)
    fewest, most = min(row.tests for row in tested), max(row.tests for row in tested)
    if most > 1:
        count = most if fewest == most else f"up to {most}"
        text += f", with Holm's correction over {count} {corrected_over}"
    text += "."
    if any(row.corrected for row in tested):
        text += " Folds share training rows, so it is the corrected resampled t of Nadeau and Bengio."
    if any(row.covers_examples for row in tested):
        text += " It allows for the luck of both the seeds and the held-out examples."
    if alone := dict.fromkeys(row.metric for row in tested if not (row.covers_examples or row.corrected)):
        text += f" For {listing(alone)} it covers the seeds alone, on whatever examples were scored."
    return text


def all_metrics(results: Sequence[Result]) -> list[str]:
    return in_order(metric for result in results for metric in result.summary.scores)


def known_metric(metric: str, found: Sequence[Result]) -> str:
    """Return the full name of `metric`. A name without a split means the validation split."""
    known = all_metrics(found)
    for name in (metric, f"val/{metric}"):
        if name in known:
            return name
    raise UserError(f"--metric: no results have {metric!r}.{suggestion(metric, known)}")


def warnings(base: Result, others: Sequence[Result], *, anyway: bool = False) -> list[str]:
    """List what a reader of these results' comparison must know first."""
    notes = stale_notes([base, *others]) + comparability_warnings(base, others, anyway=anyway)
    return notes + [
        f"{result.name}: {note}" for result in (base, *others) for note in training_caveats(result.summary)
    ]


def _overlap(base: Result, other: Result) -> float:
    return max(base.summary.overlap, other.summary.overlap)


def _difference(base: Result, other: Result, metric: str) -> Difference | None:
    """Estimate the other mean minus the base's, paired by seed where both have the same seeds."""
    before, after = (
        {seed: value for seed, value in side.summary.scores.get(metric, {}).items() if value is not None}
        for side in (base, other)
    )
    if not before or not after:
        return None
    shared, overlap = sorted(before.keys() & after.keys()), _overlap(base, other)
    if shared and set(base.summary.seeds) == set(other.summary.seeds):
        before, after = ({seed: side[seed] for seed in shared} for side in (before, after))
        gap = paired(list(before.values()), list(after.values()), overlap)
    else:
        gap = welch(list(before.values()), list(after.values()), overlap)
    blocks = base.summary.blocks(metric, before), other.summary.blocks(metric, after)
    # Each fold has examples of its own, so the spread over the runs already covers them.
    return with_examples(gap, *blocks) if all(blocks) and not overlap else gap


def _judge(
    base: Result, other: Result, metric: str, gap: Difference | None, p: float | None, tests: int
) -> MetricComparison:
    """Turn a difference and its adjusted p-value into a verdict, with a note if it is inconclusive."""
    goals = {goal for side in (base, other) if (goal := side.summary.goal(metric))}
    goal = next(iter(goals)) if len(goals) == 1 else None
    notes = [note for side in (base, other) if (note := _missing(side, metric))]
    if gap is None:
        return MetricComparison(other.name, metric, goal=goal, note=" ".join(notes))

    verdict: Verdict = "inconclusive"
    needed = None
    if notes:
        notes.append("The comparison uses the other seeds, which may flatter it, so there is no verdict.")
    elif p is None:
        notes.append(_untestable(gap))
    elif p >= ALPHA:
        needed = seeds_needed(gap, tests, _overlap(base, other))
        amount = f"about {needed} seeds each" if needed else f"over {MOST_SEEDS:,} seeds each"
        is_capped = needed is None and gap.examples and gap.examples.lasting
        notes.append(f"A difference of this size needs {'more held-out examples' if is_capped else amount}.")
    elif goal is None:
        notes.append(f"It is {'higher' if gap.value > 0 else 'lower'} by more than chance explains.")
    else:
        verdict = "better" if (gap.value > 0) == (goal == "max") else "worse"
    if goal is None:
        cause = "the two tasks' goals disagree" if goals else "it is not in Task.goals"
        notes.append(f"Which way is good is unknown: {cause}.")
    (low, _), (_, high) = sorted(side.summary.limits(metric) for side in (base, other))
    row = MetricComparison(other.name, metric, gap.value, gap.ci95, gap.p, p, verdict, None, goal, needed)
    row = replace(row, note=" ".join(notes), widest=high - low)
    if p is None:
        return row
    return replace(
        row,
        test="paired" if gap.paired else "welch",
        corrected=bool(_overlap(base, other)),
        covers_examples=gap.examples is not None,
        tests=tests,
    )


def _missing(side: Result, metric: str) -> str | None:
    if metric not in side.summary.scores:
        return f"{side.name} does not report this metric."
    failed = side.summary.failed_seeds(metric)
    return f"{side.name} has no finite value for {seed_list(failed)}, which failed." if failed else None


def _untestable(gap: Difference) -> str:
    if gap.seeds < 2:
        return "One seed cannot measure seed noise, whichever side has it. Run at least 3 seeds each."
    finding = f"Every seed differs by {number(gap.value, '+')}" if gap.value else "Every seed ties"
    return f"{finding}, so there is no variance to test against."
