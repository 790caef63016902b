"""Tells which results of a study are on the same dataset, since only those compete."""

from collections.abc import Sequence
from itertools import combinations

from expcore.results.comparability import incomparable_splits
from expcore.results.revisions import Result
from expcore.results.settings import differing_axes
from expcore.util.text import setting

DATASET = "dataset"
"""An axis of this name tells datasets apart even if they share their held-out examples."""
_NAMING_PARAMS = ("data.path", "data.params.label")


def separates_datasets(key: str, results: Sequence[Result], values: Sequence[object]) -> bool:
    """Tell whether an axis or a param, which has `values` in `results`, has one value for each dataset."""
    pairs = combinations(zip(results, values, strict=True), 2)
    return key == DATASET or all(
        _share_no_examples(first, second) for (first, one), (second, other) in pairs if one != other
    )


def by_dataset(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Group results under their datasets' names. Another split of the same file is no other dataset."""
    axes = {
        axis: names
        for axis, names in differing_axes(results).items()
        if separates_datasets(axis, results, names)
    }
    if DATASET in axes:
        axes = {DATASET: axes[DATASET]}
    params = [[result.summary.record.params.get(key) for result in results] for key in _NAMING_PARAMS]
    groups: list[list[int]] = []

    def are_apart(first: int, second: int) -> bool:
        if any(names[first] and names[second] and names[first] != names[second] for names in axes.values()):
            return True
        is_renamed = any(values[first] != values[second] for values in params)
        return is_renamed and _share_no_examples(results[first], results[second])

    for index in range(len(results)):
        if group := next((group for group in groups if not are_apart(group[0], index)), None):
            group.append(index)
        else:
            groups.append([index])
    named: dict[str, list[Result]] = {}
    for group in groups:
        first = group[0]
        short = ", ".join(filter(None, (names[first] for names in axes.values())))
        short = short or setting(params[0][first] or "no data")
        name = f"{short} ({results[first].name})" if short in named else short
        named[name] = [results[index] for index in group]
    return named


def _share_no_examples(first: Result, second: Result) -> bool:
    if len({"data.path" in side.summary.record.params for side in (first, second)}) > 1:
        return True
    shared = {"val", "test"}.intersection(
        *({metric.partition("/")[0] for metric in side.summary.scores} for side in (first, second))
    )
    if not shared:
        return first.summary.record.data != second.summary.record.data
    return shared <= incomparable_splits(first, second).keys()
