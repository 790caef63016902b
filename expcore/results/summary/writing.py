"""Writes results/. The same inputs give the same bytes, so no time, host or commit goes in."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from expcore.plan.run_id import result_path
from expcore.results.summary import scores
from expcore.results.summary.caveats import training_caveats
from expcore.results.summary.curves import chart_grid, read_curves
from expcore.results.summary.plots import CONFUSION, CURVES, confusion_csv, curves_csv, sum_confusions
from expcore.results.summary.scores import FORMAT, METRICS, RECORD, SEEDS, Summary, to_csv
from expcore.results.summary.trace import TRACE, read_trace, trace_csv
from expcore.util.atomic import write_text
from expcore.util.layout import HISTORY
from expcore.util.records import read_json, to_json
from expcore.util.text import Block, Heading, Table, as_markdown, as_text, counted, number

_MOST_CHARTS = 12


def write_results(root: Path, summary: Summary, variants: Sequence[Block] = ()) -> str:
    """Write the base's or a variant's results from its summary and its runs, and return the final table."""
    runs = summary.run_ids
    histories = {run.seed: root / run.train_folder / HISTORY for run in runs}
    curves = read_curves(histories.values())
    matrices = (root / run.eval_folder / "confusion.json" for run in runs)
    rows = ([seed, *(values[seed] for values in summary.scores.values())] for seed in summary.seeds)
    files = {
        METRICS: to_json(aggregates(summary)),
        SEEDS: to_csv(["seed", *summary.scores], rows),
        RECORD: to_json({"format": FORMAT, **vars(summary.record)}),
        TRACE: trace_csv({seed: read_trace(path) for seed, path in histories.items()}),
        CURVES: curves_csv(curves),
        CONFUSION: confusion_csv(sum_confusions(read_json(path) for path in matrices if path.exists())),
        "results/curves.svg": chart_grid(dict(islice(curves.items(), _MOST_CHARTS))),
        "results/report.md": _report(summary, len(curves), variants),
    }
    for name, text in files.items():
        write_text(root / result_path(name, summary.variant), text, sync=False)
    return as_text([*_overview(summary), *variants])


def aggregates(summary: Summary) -> dict[str, dict[str, dict[str, float | None]]]:
    """Return the content of metrics.json."""
    splits: dict[str, dict[str, dict[str, float | None]]] = {}
    for metric in summary.scores:
        split, _, name = metric.partition("/")
        each = summary.estimate(metric)
        splits.setdefault(split, {})[name] = {"mean": each.mean, "std": each.std}
    return splits


def _overview(summary: Summary) -> list[Block]:
    estimates = {metric: summary.estimate(metric) for metric in summary.scores}
    rows = [
        [name, number(each.mean), number(each.std), summary.shown_interval(name)]
        for name, each in estimates.items()
    ]
    table = [Table(["metric", "mean", "std", "95% interval"], rows)] if rows else []
    caveats = scores.score_caveats(summary) + training_caveats(summary)
    return [Heading(f"Mean over {counted(len(summary.seeds), 'seed')}"), *table, *caveats]


def _report(summary: Summary, curves: int, variants: Sequence[Block]) -> str:
    blocks = _overview(summary)
    if summary.scores:
        blocks += [
            "Intervals are Student-t intervals for the mean. They cover the choice of seed"
            + (" and of fold." if summary.folds else ", not of data."),
            *variants,
            Heading("Each seed"),
            scores.seeds_table(summary),
        ]
    caption = "The line is the mean over seeds, and the band spans every logged value."
    if curves > _MOST_CHARTS:
        caption += f" These are {_MOST_CHARTS} of {curves} curves; `expcore report` draws all."
    parts = [
        "# Results",
        as_markdown(blocks),
        f"## Curves\n\n![Learning curves](curves.svg)\n\n{caption}",
        as_markdown([Heading("Parameters"), scores.parameters_table(summary)]),
    ]
    return "\n\n".join(parts) + "\n"
