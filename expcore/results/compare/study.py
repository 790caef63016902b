"""Puts the variants beside the base, for report.md and the summary that the pipeline prints."""

from collections.abc import Sequence

from expcore.results.compare.command import footnotes, verdict_cell
from expcore.results.compare.comparability import comparability_warnings, incomparable_splits
from expcore.results.compare.comparison import all_metrics, compare
from expcore.results.revisions import Result, Revision
from expcore.results.summary.caveats import training_caveats
from expcore.results.summary.scores import Summary, score_caveats
from expcore.util.text import Block, Heading, Table, interval, number


def study_blocks(summary: Summary, variants: Sequence[Summary]) -> list[Block]:
    if not variants:
        return []
    base, *others = (
        Result(Revision(each.variant, variant=each.variant), each) for each in (summary, *variants)
    )
    compared = compare(base, others)
    rows = {(row.name, row.metric): row for each in compared.values() for row in each}
    blocks: list[Block] = []
    for metric in all_metrics([base, *others]):
        cells = []
        for each in (base, *others):
            estimate, row = each.summary.estimate(metric), rows.get((each.name, metric))
            judged = ["", "", ""]
            if row is not None and not row.comparable:
                judged[2] = verdict_cell(row)
            elif row is not None:
                judged = [number(row.difference, "+"), interval(row.shown(row.ci95), "+"), verdict_cell(row)]
            cells.append([each.name, number(estimate.mean), number(estimate.std), *judged])
        header = ["variant", "mean", "std", "difference", "95% interval", "verdict"]
        blocks += [Heading(f"Variants: {metric}"), Table(header, cells)]
    caveats = [
        f"{each.name}: {note}"
        for each in others
        for note in score_caveats(each.summary) + training_caveats(each.summary)
        if note not in score_caveats(summary) + training_caveats(summary)
    ]
    # The warnings already name each variant that was scored on other examples.
    unlike = {each.name: incomparable_splits(base, each) for each in others}
    explained = [row for row in rows.values() if row.metric.partition("/")[0] not in unlike[row.name]]
    return [*blocks, *comparability_warnings(base, others), *caveats, *footnotes(explained, by_name=True)]
