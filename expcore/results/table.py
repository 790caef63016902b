"""Does `expcore table`: places results by their params, marks each row's best, and formats the grid."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from expcore.config.variants import BASE
from expcore.errors import UserError, listing, suggestion
from expcore.results.comparability import differing_params, obstacle, record_differences
from expcore.results.revisions import WORKSPACE, Result, split_name
from expcore.results.staleness import stale_notes
from expcore.results.statistics import Estimate
from expcore.results.summary import to_csv, training_caveats
from expcore.results.verdicts import (
    MetricComparison,
    all_metrics,
    compare,
    describe_test,
    known_metric,
)
from expcore.util.text import ABSENT, Table, as_text, counted, escape_markdown, number, printable, setting

NAME = "name"
Label = tuple[str, ...]
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After a line break, LaTeX would take these for its arguments.
    **{character: f"{{{character}}}" for character in "[]*"},
}
_TIED = "marks those that the test cannot tell from it."


@dataclass(frozen=True)
class Cell:
    mean: str
    std: str | None = None
    mark: Literal["best", "tied"] | None = None


@dataclass(frozen=True)
class Grid:
    keys: Sequence[str]
    """The names of the parts of each row's label."""
    columns: Sequence[str]
    rows: Mapping[Label, Sequence[Cell | None]]
    caption: str
    warnings: Sequence[str]
    marks: Sequence[str] = ()
    """Notes on what --anyway has overridden, which every format shows."""


@dataclass(frozen=True)
class _JudgedRow:
    cells: Sequence[Cell | None]
    problem: str | None = None
    """Why no cell is the best."""
    comparisons: Sequence[MetricComparison] = ()
    overridden: Sequence[str] = ()


def make_grid(
    results: Sequence[Result],
    rows: Sequence[str],
    columns: Sequence[str],
    metric: str | None,
    labels: Mapping[str, str],
    *,
    anyway: bool = False,
) -> Grid:
    """Place the results by the params `rows` and `columns`.

    Without `columns`, each metric gets a column, and nothing is tested.
    """
    rows = rows or [NAME]
    if not (metrics := all_metrics(results)):
        raise UserError("These results have no metrics: the data has no validation or test set.")
    if metric is not None or columns:
        metrics = [known_metric(metric, results) if metric else _default_metric(results)]
    placed = _place(results, rows, columns)
    headers = list(dict.fromkeys(column for _, column in placed))
    warnings = [
        f"{short_name(result)}: {note}" for result in results for note in training_caveats(result.summary)
    ]
    marks = stale_notes(results)
    tested: list[MetricComparison] = []
    cells: dict[Label, Sequence[Cell | None]] = {}
    for row in dict.fromkeys(row for row, _ in placed):
        if columns:
            line = [placed.get((row, column)) for column in headers]
            judged = _judged_row(line, metrics[0], anyway)
            cells[row] = judged.cells
            tested += judged.comparisons
            warnings += [f"Row {', '.join(row)} has no best. {judged.problem}"] if judged.problem else []
            marks += [
                f"Only --anyway gives row {', '.join(row)} a best, since {reason}."
                for reason in judged.overridden[:1]
            ]
        else:
            cells[row] = [_cell(placed[row, ()].summary.estimate(name)) for name in metrics]
    titles = headers if columns else [(name,) for name in metrics]
    if unused := labels.keys() - {*rows, *(part for label in (*cells, *titles) for part in label)}:
        raise UserError(f"--label: nothing in the table reads {min(unused)!r}.")

    def renamed(label: Sequence[str]) -> Label:
        return tuple(labels.get(part, part) for part in label)

    shown = {renamed(row): line for row, line in cells.items()}
    if len(shown) < len(cells):
        raise UserError("--label gives two rows the same label. Give each its own.")
    caption = _caption(results, metrics[0] if columns else None, tested)
    return Grid(
        renamed(rows), [", ".join(renamed(title)) for title in titles], shown, caption, warnings, marks
    )


def short_name(result: Result) -> str:
    revision, variant = split_name(result.name)
    return (variant or BASE) if revision == WORKSPACE else result.name


def _default_metric(results: Sequence[Result]) -> str:
    """Return the metric that chose the weights, on the test split if there is one."""
    metrics, monitor = all_metrics(results), str(results[0].summary.record.params.get("train.monitor"))
    wanted = f"test/{monitor.removeprefix('val/')}"
    return min(metrics, key=lambda name: (name != wanted, name.startswith("val/"), name != monitor))


def _place(
    results: Sequence[Result], rows: Sequence[str], columns: Sequence[str]
) -> dict[tuple[Label, Label], Result]:
    known = list(dict.fromkeys([NAME, *(key for result in results for key in result.summary.record.params)]))
    for option, keys in (("--rows", rows), ("--columns", columns)):
        for key in keys:
            if not any(name == key or name.startswith(f"{key}.") for name in known):
                raise UserError(f"{option}: no result has the param {key!r}.{suggestion(key, known)}")
    placed: dict[tuple[Label, Label], Result] = {}
    for result in results:
        row, column = (tuple(_value(result, key) for key in keys) for keys in (rows, columns))
        if (other := placed.setdefault((row, column), result)) is not result:
            raise _two_in_one_cell(other, result, [*row, *column])
    return placed


def _value(result: Result, key: str) -> str:
    if key == NAME:
        return short_name(result)
    params: Mapping[str, Any] = result.summary.record.params
    if key in params:
        return setting(params[key])
    inside = [
        f"{name[len(key) + 1 :]}={setting(params[name])}" for name in params if name.startswith(f"{key}.")
    ]
    return " ".join(inside) or "default"


def _two_in_one_cell(first: Result, second: Result, cell: Sequence[str]) -> UserError:
    where = f"{short_name(first)} and {short_name(second)} fall into one cell ({', '.join(cell)})."
    if keys := [key for key in differing_params([first, second]) if key != "seeds"]:
        return UserError(
            f"{where} They differ in {listing(keys)}. Add that to --rows or --columns, or name fewer results."
        )
    others = [found.name for found in record_differences(first.summary.record, second.summary.record)]
    others += list(differing_params([first, second]))
    differ = (
        f"They differ in {listing(others)}, which is no param." if others else "They have the same params."
    )
    return UserError(f"{where} {differ} Add {NAME} to --rows or --columns, or name fewer results.")


def _judged_row(line: Sequence[Result | None], metric: str, anyway: bool) -> _JudgedRow:
    """Mark the best mean, and each result that the test does not call worse."""
    cells = [None if result is None else _cell(result.summary.estimate(metric)) for result in line]
    scored = [result for result in line if result and result.summary.estimate(metric).mean is not None]
    means = {result.name: result.summary.estimate(metric).mean or 0.0 for result in scored}
    if len(scored) < 2:
        return _JudgedRow(cells)
    goals = {result.summary.goal(metric) for result in scored}
    if len(goals) > 1 or None in goals:
        return _JudgedRow(cells, f"Task.goals does not say one way in which {metric} is better.")
    best = (max if goals == {"max"} else min)(scored, key=lambda result: means[result.name])
    others = [result for result in scored if result is not best]
    compared = {
        name: own
        for name, (own,) in compare(best, others, [metric], anyway=anyway, base_is_best=True).items()
    }
    if refused := [row.note for row in compared.values() if not row.comparable]:
        return _JudgedRow(cells, refused[0])
    for place, (result, cell) in enumerate(zip(line, cells, strict=True)):
        if result and cell and result.name in means:
            if means[result.name] == means[best.name]:
                cells[place] = replace(cell, mark="best")
            elif compared[result.name].verdict != "worse":
                cells[place] = replace(cell, mark="tied")
    overridden = [reason for result in others if anyway and (reason := obstacle(best, result))]
    return _JudgedRow(cells, None, list(compared.values()), overridden)


def _cell(estimate: Estimate) -> Cell:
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


def _caption(results: Sequence[Result], metric: str | None, tested: Sequence[MetricComparison]) -> str:
    counts = sorted({len(result.summary.seeds) for result in results})
    seeds = counted(counts[0], "seed") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} seeds"
    caption = f"Mean and standard deviation{f' of {metric}' if metric else ''} over {seeds}."
    if not tested:
        return caption
    return (
        f"{caption} The best of each row is tested against the rest, at 5%. {describe_test(tested, 'pairs')}"
    )


def _text(grid: Grid) -> str:
    caption = grid.caption + _legend(grid, "* marks the best, and †")
    return as_text([_plain_table(grid), caption, *grid.marks]) + "\n"


def _csv(grid: Grid) -> str:
    table = _plain_table(grid)
    marks = [[mark, *[""] * (len(table.header) - 1)] for mark in grid.marks]
    return to_csv(table.header, [*table.rows, *marks])


def _markdown(grid: Grid) -> str:
    def shown(cell: Cell | None) -> str:
        return f"**{_with_std(cell)}**" if cell and cell.mark == "best" else _marked(cell)

    header = [escape_markdown(title) for title in (*grid.keys, *grid.columns)]
    rule = ["---"] * len(grid.keys) + ["---:"] * len(grid.columns)
    rows = [[*map(escape_markdown, label), *map(shown, cells)] for label, cells in grid.rows.items()]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    notes = [grid.caption + _legend(grid, "The best is bold, and †"), *grid.marks]
    return "\n\n".join(["\n".join(lines), *map(escape_markdown, notes)]) + "\n"


def _latex(grid: Grid) -> str:
    def shown(cell: Cell | None) -> str:
        if cell is None:
            return "--"
        text = r" $\pm$ ".join(part.replace("-", "$-$") for part in (cell.mean, cell.std) if part)
        return {"best": rf"\textbf{{{text}}}", "tied": rf"{text}$^\dagger$"}.get(cell.mark or "", text)

    def line(labels: list[str], cells: list[str]) -> str:
        return " & ".join([*map(_escape_latex, labels), *cells]) + r" \\"

    width = len(grid.keys) + len(grid.columns)
    caption = printable(grid.caption + _legend(grid, "The best is bold, and a dagger"))
    return "\n".join(
        [
            rf"% {caption}",
            r"% It needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{{'l' * len(grid.keys)}{'c' * len(grid.columns)}}}",
            r"\toprule",
            line([*grid.keys, *grid.columns], []),
            r"\midrule",
            *(line(list(label), [shown(cell) for cell in cells]) for label, cells in grid.rows.items()),
            r"\bottomrule",
            *(
                rf"\multicolumn{{{width}}}{{p{{0.8\linewidth}}}}{{\textbf{{{_escape_latex(mark)}}}}} \\"
                for mark in grid.marks
            ),
            r"\end{tabular}",
            "",
        ]
    )


FORMATS: dict[str, Callable[[Grid], str]] = {"text": _text, "md": _markdown, "latex": _latex, "csv": _csv}


def _escape_latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in printable(text))
    return re.sub("-(?=-)", "-{}", escaped)


def _plain_table(grid: Grid) -> Table:
    rows = [[*label, *map(_marked, cells)] for label, cells in grid.rows.items()]
    return Table([*grid.keys, *grid.columns], rows)


def _with_std(cell: Cell) -> str:
    return cell.mean if cell.std is None else f"{cell.mean} ± {cell.std}"


def _marked(cell: Cell | None) -> str:
    return "" if cell is None else _with_std(cell) + {"best": " *", "tied": " †"}.get(cell.mark or "", "")


def _legend(grid: Grid, beginning: str) -> str:
    is_marked = any(cell and cell.mark for cells in grid.rows.values() for cell in cells)
    return f" {beginning} {_TIED}" if is_marked else ""
