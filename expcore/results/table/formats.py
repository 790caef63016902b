"""Writes a table's grid as text, Markdown, LaTeX or CSV."""

import re
from collections.abc import Callable

from expcore.results.summary.scores import to_csv
from expcore.results.table.grid import Cell, Grid
from expcore.util.text import Table, as_text, escape_markdown, printable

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


def _text(grid: Grid) -> str:
    return (
        as_text([_plain_table(grid), grid.caption + _legend(grid, "* marks the best, and †"), *grid.marks])
        + "\n"
    )


def _csv(grid: Grid) -> str:
    table = _plain_table(grid)
    marks = [[mark, *[""] * (len(table.header) - 1)] for mark in grid.marks]
    return to_csv(table.header, [*table.rows, *marks])


def _markdown(grid: Grid) -> str:
    def shown(cell: Cell | None) -> str:
        return f"**{_value(cell)}**" if cell and cell.mark == "best" else _marked(cell)

    header = [escape_markdown(each) for each in (*grid.keys, *grid.columns)]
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


def _value(cell: Cell) -> str:
    return cell.mean if cell.std is None else f"{cell.mean} ± {cell.std}"


def _marked(cell: Cell | None) -> str:
    return "" if cell is None else _value(cell) + {"best": " *", "tied": " †"}.get(cell.mark or "", "")


def _legend(grid: Grid, beginning: str) -> str:
    is_marked = any(cell and cell.mark for cells in grid.rows.values() for cell in cells)
    return f" {beginning} {_TIED}" if is_marked else ""
