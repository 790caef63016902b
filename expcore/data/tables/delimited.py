"""Parses CSV and other delimited text into cells, with Arrow."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from expcore.data.tables.aligned import aligned_rows
from expcore.data.tables.arrays import array_of, flags, mask_of
from expcore.data.tables.header import DELIMITERS, TopRow, find_top_row
from expcore.data.tables.options import Form
from expcore.data.tables.sheet import Sheet, given_names, log, make_sheet
from expcore.data.tables.spelling import key
from expcore.errors import UserError

_BLOCK_BYTES = 1 << 23  # No row can be longer than a block.
_ALIGNED_NUMBERS = re.compile(r"[-+.\d]+( {2,}[-+.\d]+){2}")


def read_text(source: str, content: bytes, form: Form, expected: Sequence[Sequence[str]]) -> Sheet:
    """Read UTF-8 text. Spaces separate the cells only where no other delimiter fits."""
    if form.new_rows:
        content = content.rstrip(b"\r\n") + b"\n"  # Empty lines count as rows, but not at the end.
    header, names = form.header is True, [name for each in expected for name in each]
    top = find_top_row(content, DELIMITERS, header=header, names=names)
    spaced = find_top_row(content, " ", header=header, names=names)
    if top is None or spaced is None:
        raise UserError(f"{source} has no rows of data.")
    if header:
        # Commas within aligned cells make a later row pass for the top of a CSV file.
        header_above = spaced.start < top.start and spaced.holds(names)
        aligned = not top.holds(names) and (len(top.cells) == 1 or header_above)
    else:
        one_cell = len(top.cells) == 1 and all(len(each) > 1 for each in expected)
        aligned = one_cell or bool(_ALIGNED_NUMBERS.match(top.cells[0]))
    if not aligned:
        return _read_delimited(source, content, top, form, expected)
    above = content[: spaced.start].splitlines()
    rows = aligned_rows(source, content[spaced.start :], len(above) + 1, header=header)
    if form.new_rows:  # A rule of dashes needs no answer.
        rows = [row for row in rows if any(row)]
    return read_rows(source, [*([line.decode()] for line in above), *rows], form, expected)


def read_rows(
    source: str, rows: Iterable[Sequence[str]], form: Form, expected: Sequence[Sequence[str]]
) -> Sheet:
    """Read rows of cells by way of CSV, so that titles, totals and empty rows follow one set of rules."""
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    content, names = text.getvalue().encode(), [name for each in expected for name in each]
    top = find_top_row(content, ",", header=form.header is True, names=names)
    return replace(_read_delimited(source, content, top, form, expected), delimiter=" ")


def _read_delimited(
    source: str, content: bytes, top: TopRow | None, form: Form, expected: Sequence[Sequence[str]]
) -> Sheet:
    header = form.header is True
    if top and form.new_rows and isinstance(form.header, list):  # pandas writes the names that it was given.
        header = {key(cell) for cell in top.cells} <= {"", *map(key, form.header)}
    if top is None or (header and top.end == len(content)):
        raise UserError(f"{source} has no rows of data.")
    if len(top.cells) == 1 and not form.new_rows:
        raise UserError(
            f"{source} has only one column. Separate the cells with commas, semicolons, tabs, bars or spaces."
        )
    start, first_row = (top.end, top.row + 1) if header else (top.start, top.row)
    above = content[: top.start]
    if form.new_rows and not header and (top.delimiter.encode() in above or above.startswith(b'""')):
        start, first_row = 0, 1  # These are rows with empty cells, and no title.
    elif above.strip(b" \t\r\n,;|"):
        log.info(f"{source}: the table starts in row {top.row}, and the text above it is left out.")

    names = top.cells if header else given_names(source, len(top.cells), form, expected)
    table, skipped = _parse(source, pa.py_buffer(content).slice(start), top, names, first_row)
    rows = np.delete(np.arange(table.num_rows + len(skipped)), skipped) + first_row
    quotes = content.count(b'"', start)
    if quotes % 2:
        _refuse_open_quote(source, table, names, rows)
    if quotes:
        _refuse_swallowed_rows(source, table, names, rows, top.delimiter)
    if form.new_rows and skipped:
        everything = np.arange(len(rows) + len(skipped)) + first_row
        places = array_of(np.searchsorted(rows, everything))
        table = table.take(pc.if_else(mask_of(np.isin(everything, rows)), places, pa.nulls(1, pa.int64())[0]))
        rows = everything
    arrays = table.columns
    del table
    # Each column is freed as it is copied, which keeps one copy of the table in memory.
    texts = (arrays.pop(0).combine_chunks() for _ in names)
    if f'{top.delimiter} "'.encode() in content:
        # Arrow takes a quote that follows a space for part of the text.
        texts = (pc.replace_substring_regex(text, r'^ +"([^"]*)" *$', r"\1") for text in texts)
    return make_sheet(source, names, texts, rows, form, delimiter=top.delimiter)


def _parse(
    source: str, body: pa.Buffer, top: TopRow, names: Sequence[str], first_row: int
) -> tuple[pa.Table, list[int]]:
    """Return the cells, and the indices of the empty rows that were skipped."""
    skipped, ragged = [], []

    def on_ragged(row: Any) -> str:
        if row.text.strip(f' \t\xa0"{top.delimiter}'):
            ragged.append(row)
            return "error"
        skipped.append(row.number - 1)
        return "skip"

    places = [str(place) for place in range(len(names))]
    try:
        table = arrow_csv.read_csv(
            body,
            # Arrow numbers rows only when it reads on one thread.
            arrow_csv.ReadOptions(column_names=places, use_threads=False, block_size=_BLOCK_BYTES),
            arrow_csv.ParseOptions(
                delimiter=top.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(places, pa.large_string()), check_utf8=False),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise UserError(f"Cannot read {source}: {error}. Look for a quote that is not closed.") from error
        row = ragged[0]
        if row.actual_columns < len(names):
            problem = f"it ends before column {names[row.actual_columns].strip()!r}"
            fix = "Close any open quote, and complete or remove the row."
        else:
            problem = f"it runs past the last column, {names[-1].strip()!r}"
            fix = f"Remove the extra cells, or put quotes around a cell that holds {top.delimiter!r}."
        raise UserError(
            f"{source}, row {first_row + row.number - 1}: {problem}, with {row.actual_columns} "
            f"of {len(names)} cells. {fix}"
        ) from None
    return table, skipped


def _refuse_open_quote(source: str, table: pa.Table, names: Sequence[str], rows: Any) -> None:
    # In the last column an open quote swallows the rows after it, and leaves no ragged row to show for it.
    swallowing = flags(pc.match_substring_regex(table.columns[-1].combine_chunks(), r"[\r\n]"))
    if len(rows) and swallowing[-1]:
        raise UserError(f"{source}, row {rows[-1]}, column {names[-1]!r}: a quote is not closed. Close it.")


def _refuse_swallowed_rows(
    source: str, table: pa.Table, names: Sequence[str], rows: Any, delimiter: str
) -> None:
    """Refuse a cell that two stray quotes have made of the rows between them."""

    @cache
    def known(column: int) -> set[str]:
        return set(pc.replace_substring_regex(table.columns[column], r"\d+", "0").unique().to_pylist())

    for column, (name, text) in enumerate(zip(names, table.columns, strict=True)):
        for place in np.flatnonzero(flags(pc.match_substring(text, "\n").combine_chunks())).tolist():
            lines = (delimiter * column + text[place].as_py()).splitlines()
            lines[-1] += delimiter * (len(names) - 1 - column)
            cells = [re.sub(r"\d+", "0", line).split(delimiter) for line in lines]
            if any(len(line) != len(names) for line in cells):
                continue
            # Prose may have as many commas by chance, but its parts are not like the other columns' cells.
            parts = [*enumerate(cells[0])][column + 1 :] + [*enumerate(cells[-1])][:column]
            if parts and 2 * sum(part in known(other) for other, part in parts) >= len(parts):
                raise UserError(
                    f"{source}, row {rows[place]}, column {name!r}: the cell seems to hold the next rows. "
                    "If it does, remove its opening quote. If not, save the table as Parquet."
                )
