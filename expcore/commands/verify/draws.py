"""Judges a rerun that drew other random numbers by the spread of the seeds."""

from expcore.commands.verify.findings import MetricChange, Tolerances
from expcore.results.statistics import noise_margin
from expcore.results.summary import SEEDS, Summary

_FALSE_ALARMS = 0.02
"""Bonferroni's bound shares this rate among the metrics."""


def changed_means(before: Summary, after: Summary, limits: Tolerances) -> list[MetricChange] | None:
    """Return None if the seeds are too few to show their spread."""
    if len(before.seeds) + len(after.seeds) < 3:
        return None
    metrics, changed = {**before.scores, **after.scores}, []
    for metric in metrics:
        old, new = (side.estimate(metric).mean for side in (before, after))
        tolerance = limits.of(metric, before.goal(metric), old or 0.0)
        if old is not None and new is not None and limits.stated(metric) is None:
            first, second = (
                [each or 0.0 for each in side.scores[metric].values()] for side in (before, after)
            )
            # Seeds can tie on an accuracy, so the tolerance for rounding is the least.
            tolerance = max(tolerance, noise_margin(first, second, _FALSE_ALARMS / len(metrics)))
        if old != new:
            changed.append(MetricChange(SEEDS, metric, None, "mean", old, new, tolerance))
    return changed
