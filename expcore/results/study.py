"""Puts a study's configurations side by side, for report.md and the summary that the pipeline prints."""

from collections.abc import Sequence

from expcore.results.comparability import comparability_warnings, incomparable_splits
from expcore.results.compare import cells_of, footnotes, table_of
from expcore.results.datasets import by_dataset
from expcore.results.revisions import Result, Revision
from expcore.results.settings import differing_axes, differing_values
from expcore.results.summary import Summary, score_caveats, shared_parent_notes, training_caveats
from expcore.results.verdicts import MetricComparison, all_metrics, compare
from expcore.util.text import Block, Heading

_REFERENCE = "On each dataset, the reference is the configuration that is most like the base."


def study_blocks(summary: Summary, variants: Sequence[Summary]) -> list[Block]:
    """Compare each variant with the base, or with the configuration most like it on the same dataset."""
    if not variants:
        return []
    results = [Result(Revision(own.variant, variant=own.variant), own) for own in (summary, *variants)]
    datasets = {name: _reference_first(results[0], group) for name, group in by_dataset(results).items()}
    is_grid, has_own_seeds = len(datasets) > 1, any(set(own.seeds) != set(summary.seeds) for own in variants)
    columns = [*["dataset"] * is_grid, "name", *["seeds"] * has_own_seeds, "mean", "std"]
    columns += ["difference", "95% interval", "verdict"]
    blocks: list[Block] = []
    explained: list[MetricComparison] = []
    for metric in all_metrics(results):
        lines = []
        for dataset, group in datasets.items():
            if not (scored := [result for result in group if metric in result.summary.scores]):
                continue
            reference, *others = scored
            verdict = "reference" if others and (is_grid or reference is not results[0]) else ""
            lines.append(cells_of(reference, metric, None) | {"dataset": dataset, "verdict": verdict})
            for other, (row,) in zip(others, compare(reference, others, [metric]).values(), strict=True):
                hidden = {} if row.comparable else {"difference": "", "95% interval": ""}
                lines.append(cells_of(other, metric, row) | {"dataset": dataset} | hidden)
                # The warnings already name each variant that was scored on other examples.
                if row.comparable or metric.partition("/")[0] not in incomparable_splits(reference, other):
                    explained.append(row)
        blocks += [Heading(f"Variants: {metric}"), table_of(lines, columns, name="variant")]
    names = [result.name for result in results]
    explained.sort(key=lambda row: names.index(row.name))
    return [
        *blocks,
        *[_REFERENCE] * is_grid,
        *(note for first, *rest in datasets.values() for note in comparability_warnings(first, rest)),
        *_caveats(summary, variants),
        *footnotes(explained, by_name=True),
    ]


def _reference_first(base: Result, group: Sequence[Result]) -> list[Result]:
    def distance(result: Result) -> tuple[int, ...]:
        lacking = base.summary.scores.keys() - result.summary.scores.keys()
        return len(lacking), len(differing_axes([base, result])), len(differing_values([base, result]))

    reference = min(group, key=distance)
    return [reference, *(result for result in group if result is not reference)]


def _caveats(base: Summary, variants: Sequence[Summary]) -> list[str]:
    """List the variants' caveats that the base does not share. One seed of its own is a variant's choice."""
    shared = score_caveats(base) + training_caveats(base)
    return shared_parent_notes(variants) + [
        f"{variant.variant}: {note}"
        for variant in variants
        for note in score_caveats(variant, asks_for_seeds=False) + training_caveats(variant)
        if note not in shared + shared_parent_notes([variant])
    ]
