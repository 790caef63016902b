"""Formats the grid of `expcore table` as text, Markdown, LaTeX or CSV."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from expcore.results.placing import Label
from expcore.results.summary import to_csv
from expcore.util.latex import escape_latex
from expcore.util.text import Table, as_text, escape_markdown, printable

Mark = Literal["best", "tied"]


@dataclass(frozen=True)
class Cell:
    mean: str
    std: str | None = None
    mark: Mark | None = None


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
        return " & ".join([*map(escape_latex, labels), *cells]) + r" \\"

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
                rf"\multicolumn{{{width}}}{{p{{0.8\linewidth}}}}{{\textbf{{{escape_latex(mark)}}}}} \\"
                for mark in grid.marks
            ),
            r"\end{tabular}",
            "",
        ]
    )


FORMATS: dict[str, Callable[[Grid], str]] = {"text": _text, "md": _markdown, "latex": _latex, "csv": _csv}


def _plain_table(grid: Grid) -> Table:
    rows = [[*label, *map(_marked, cells)] for label, cells in grid.rows.items()]
    return Table([*grid.keys, *grid.columns], rows)


def _with_std(cell: Cell) -> str:
    return cell.mean if cell.std is None else f"{cell.mean} ± {cell.std}"


def _marked(cell: Cell | None) -> str:
    return "" if cell is None else _with_std(cell) + {"best": " *", "tied": " †"}.get(cell.mark or "", "")


def _legend(grid: Grid, beginning: str) -> str:
    is_marked = any(cell and cell.mark for cells in grid.rows.values() for cell in cells)
    return f" {beginning} marks those that the test cannot tell from it." if is_marked else ""
