"""Does `expcore table`: fills the cells, and marks the best on each dataset with its ties."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from expcore.errors import UserError, suggestion
from expcore.results.comparability import obstacle
from expcore.results.placing import NAME, Label, contests, place, short_name
from expcore.results.revisions import Result
from expcore.results.staleness import stale_notes
from expcore.results.statistics import Estimate
from expcore.results.summary import shared_parent_notes, training_caveats
from expcore.results.table_formats import Cell, Grid, Mark
from expcore.results.verdicts import MetricComparison, all_metrics, compare, describe_test, known_metric
from expcore.util.text import ABSENT, counted, number


@dataclass(frozen=True)
class _Judged:
    marks: Mapping[str, Mark] = field(default_factory=dict)
    """The mark of each result that has one, by its name."""
    problem: str | None = None
    """Why no result is the best."""
    comparisons: Sequence[MetricComparison] = ()
    overridden: Sequence[str] = ()


def make_grid(
    results: Sequence[Result],
    rows: Sequence[str],
    columns: Sequence[str],
    wanted: Sequence[str] | None,
    labels: Sequence[str],
    *,
    anyway: bool = False,
    named: bool = True,
) -> Grid:
    """Place the results by the axes or params `rows` and `columns`, with a column for each `wanted` metric.

    By default that is every metric, or with `columns` the one that chose the weights.
    Unless the user has `named` the results, a table by axes leaves out those that lie outside the grid.
    Each of `labels` is `OLD=NEW`.
    """
    rows = rows or [NAME]
    if not all_metrics(results):
        raise UserError("These results have no metrics: the data has no validation or test set.")
    chosen = list(dict.fromkeys(known_metric(metric, results) for metric in wanted or ()))
    if columns and not chosen:
        chosen = [_default_metric(results)]
    layout = place(results, rows, columns, chosen, named=named)
    results = list(layout.cells.values())
    metrics = chosen or all_metrics(results)
    only = metrics[0] if columns and len(metrics) == 1 else None  # The caption names it, and no heading does.
    warnings = [
        f"{short_name(result)}: {note}" for result in results for note in training_caveats(result.summary)
    ]
    notes, competing = stale_notes(results), contests(layout)
    tested: list[MetricComparison] = []
    marks: dict[str, dict[str, Mark]] = {name: {} for name in metrics}
    for name in metrics:
        if not (chosen or any(result.summary.goal(name) for result in results)):
            continue
        for label, places in competing.groups.items():
            judged = _judged([layout.cells[cell] for cell in places], name, anyway)
            marks[name] |= judged.marks
            tested += judged.comparisons
            where = f"{competing.within} {', '.join(label)}" if label else "the table"
            if judged.problem:
                warnings.append(f"{where[0].upper()}{where[1:]} has no best. {judged.problem}")
            notes += [f"Only --anyway gives {where} a best, since {why}." for why in judged.overridden[:1]]

    def cell(row: Label, column: Label, name: str) -> Cell | None:
        if (result := layout.cells.get((row, column))) is None:
            return None
        return replace(rounded(result.summary.estimate(name)), mark=marks[name].get(result.name))

    headers = list(dict.fromkeys(column for _, column in layout.cells))
    cells = {
        row: [cell(row, column, name) for column in headers for name in metrics] for row, _ in layout.cells
    }
    titles = headers if only else [(*column, name) for column in headers for name in metrics]
    parts = {*rows, *(part for label in (*cells, *titles) for part in label)}
    texts = dict(_split_label(option, parts) for option in labels)

    def renamed(label: Sequence[str]) -> Label:
        return tuple(texts.get(part, part) for part in label)

    shown = {renamed(row): line for row, line in cells.items()}
    if len(shown) < len(cells):
        raise UserError("--label gives two rows the same label. Give each its own.")
    keys, headings = renamed(rows), [", ".join(renamed(title)) for title in titles]
    header = [*filter(None, keys), *headings]  # The keys' headings may all be blank.
    for new in texts.values():
        if twice := [text for text in header if new in text and header.count(text) > 1]:
            raise UserError(f"--label gives two columns the same label, {twice[0]!r}. Give each its own.")
    caption = _caption(results, only, tested, competing.within, layout.notes)
    warnings, notes = list(dict.fromkeys([*warnings, *layout.notes])), list(dict.fromkeys(notes))
    return Grid(keys, headings, shown, caption, warnings, notes)


def _split_label(option: str, parts: Collection[str]) -> tuple[str, str]:
    """Split `OLD=NEW`, either of which may contain `=`, after the longest text that the table has."""
    if "=" not in option:
        raise UserError("--label takes the old text and the new, as in project.models.ConvNet=CNN.")
    if not (fitting := [part for part in parts if option.startswith(f"{part}=")]):
        old = option.partition("=")[0]
        raise UserError(f"--label: nothing in the table reads {old!r}.{suggestion(old, sorted(parts))}")
    old = max(fitting, key=len)
    return old, option[len(old) + 1 :]


def _default_metric(results: Sequence[Result]) -> str:
    """Return the metric that chose the weights, on the test split if there is one."""
    metrics, monitor = all_metrics(results), str(results[0].summary.record.params.get("train.monitor"))
    wanted = f"test/{monitor.removeprefix('val/')}"
    return min(metrics, key=lambda name: (name != wanted, name.startswith("val/"), name != monitor))


def _judged(rivals: Sequence[Result], metric: str, anyway: bool) -> _Judged:
    """Mark the best mean, and each result that the test does not call worse."""
    scored = [result for result in rivals if result.summary.estimate(metric).mean is not None]
    means = {result.name: result.summary.estimate(metric).mean or 0.0 for result in scored}
    if len(scored) < 2:
        return _Judged()
    goals = {result.summary.goal(metric) for result in scored}
    if len(goals) > 1 or None in goals:
        return _Judged(problem=f"Task.goals does not say one way in which {metric} is better.")
    best = (max if goals == {"max"} else min)(scored, key=lambda result: means[result.name])
    others = [result for result in scored if result is not best]
    compared = [row for (row,) in compare(best, others, [metric], anyway=anyway, base_is_best=True).values()]
    if refused := [row.note for row in compared if not row.comparable]:
        return _Judged(problem=refused[0])
    marks: dict[str, Mark] = {row.name: "tied" for row in compared if row.verdict != "worse"}
    for name in means:
        if means[name] == means[best.name]:
            marks[name] = "best"
    overridden = [reason for result in others if anyway and (reason := obstacle(best, result))]
    return _Judged(marks, None, compared, overridden)


def rounded(estimate: Estimate) -> Cell:
    """Round the standard deviation to two significant digits, and the mean to the same place."""
    mean, std = estimate.mean, estimate.std
    if mean is None:
        return Cell(ABSENT)
    if not std or std < 1e-7 * abs(mean):
        return Cell(number(mean), None if std is None else "0")
    decimals = 1 - math.floor(math.log10(float(f"{std:.2g}")))
    if abs(decimals) > 8:
        digits = max(0, decimals + math.floor(math.log10(abs(mean) or std)))
        return Cell(f"{mean:.{digits}e}", f"{std:.1e}")
    return Cell(*(f"{round(value, decimals) + 0.0:.{max(decimals, 0)}f}" for value in (mean, std)))  # type: ignore[arg-type]


def _caption(
    results: Sequence[Result],
    metric: str | None,
    tested: Sequence[MetricComparison],
    within: str,
    notes: Sequence[str],
) -> str:
    counts = sorted({len(result.summary.seeds) for result in results})
    seeds = counted(counts[0], "seed") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} seeds"
    sentences = [f"Mean and standard deviation{f' of {metric}' if metric else ''} over {seeds}.", *notes]
    sentences += shared_parent_notes(result.summary for result in results)
    if tested:
        sentences.append(f"The best of each {within} is tested against the rest, at 5%.")
        sentences.append(describe_test(tested, "pairs"))
    return " ".join(sentences)
