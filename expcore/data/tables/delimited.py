"""Parses CSV and other delimited or space-aligned text into cells, and finds its delimiter and header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from expcore.data.tables.arrays import array_of, flags
from expcore.data.tables.sheet import Form, Sheet, given_names, log, make_sheet
from expcore.data.tables.spelling import key
from expcore.errors import UserError

_BLOCK_BYTES = 1 << 23  # No row can be longer than a block.
_ALIGNED_NUMBERS = re.compile(r"[-+.\d]+( {2,}[-+.\d]+){2}")

# Commas come last: a file that holds one of the others in every row may have commas within its numbers.
DELIMITERS = "\t;|,"
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n|\Z)")
_LINES_SEEN = 100


@dataclass(frozen=True)
class TopRow:
    """A row near the top of the file, with its number and its offsets in bytes."""

    delimiter: str
    cells: list[str]
    row: int
    start: int
    end: int

    @cached_property
    def filled(self) -> int:
        return len(self.cells) - list(map(str.strip, self.cells)).count("")

    def has_any(self, names: Collection[str]) -> bool:
        return not {key(name) for name in names}.isdisjoint(map(key, self.cells))


def read_text(source: str, content: bytes, form: Form, expected: Sequence[Sequence[str]]) -> Sheet:
    """Read UTF-8 text. Spaces separate the cells only where no other delimiter fits."""
    if form.new_rows:
        content = content.rstrip(b"\r\n") + b"\n"  # Empty lines count as rows, but not at the end.
    header, names = form.header is True, [name for choice in expected for name in choice]
    top = find_top_row(content, DELIMITERS, header=header, names=names)
    spaced = find_top_row(content, " ", header=header, names=names)
    # A wide table's line is too long to pass for one cell, so only its own delimiter finds a row.
    if spaced is None:
        return _read_delimited(source, content, top, form, expected)
    if top is None:
        aligned = True
    elif header:
        # Commas within aligned cells make a later row pass for the top of a CSV file.
        header_above = spaced.start < top.start and spaced.has_any(names)
        aligned = not top.has_any(names) and (len(top.cells) == 1 or header_above)
    else:
        one_cell = len(top.cells) == 1 and all(len(choice) > 1 for choice in expected)
        aligned = one_cell or bool(_ALIGNED_NUMBERS.match(top.cells[0]))
    if not aligned:
        return _read_delimited(source, content, top, form, expected)
    above = content[: spaced.start].splitlines()
    rows = aligned_rows(source, content[spaced.start :], len(above) + 1, header=header)
    if form.new_rows:  # A rule of dashes is no row to predict.
        rows = [row for row in rows if any(row)]
    return read_rows(source, [*([line.decode()] for line in above), *rows], form, expected)


def read_rows(
    source: str, rows: Iterable[Sequence[str]], form: Form, expected: Sequence[Sequence[str]]
) -> Sheet:
    """Read rows of cells by way of CSV, so that titles, totals and empty rows follow one set of rules."""
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    content, names = text.getvalue().encode(), [name for choice in expected for name in choice]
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
        places, is_read = array_of(np.searchsorted(rows, everything)), array_of(np.isin(everything, rows))
        table = table.take(pc.if_else(is_read, places, pa.nulls(1, pa.int64())[0]))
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
    """Refuse a cell that contains whole rows because of two stray quotes."""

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


def find_top_row(content: bytes, delimiters: str, *, header: bool, names: Collection[str]) -> TopRow | None:
    """Find the header, which should contain some of `names`, or else the first row of data."""
    lines = [match.group() for match in islice(_LINE.finditer(content), _LINES_SEEN)]
    # A cell of data could equal a name such as "7", so only names with letters mark a header.
    keys = {key(name) for name in names if any(letter.isalpha() for letter in name)}
    best, found = None, None
    for delimiter in delimiters:
        rows = _filled_rows(lines, delimiter)
        if not rows:
            continue
        widths = Counter(len(row.cells) for row in rows)
        width = max(widths, key=lambda size: (size > 1, widths[size], size))
        named = _named_row(rows, keys, width) if header else None
        score = (named is not None, named is not None and named.filled > 1, width > 1, widths[width])
        # A title has one cell. Without a header, any other short row is damage, and must be reported.
        least = min(width, max(2, width // 2 + 1) if header else 2)
        first = named or next((row for row in rows if row.filled >= least), rows[0])
        if best is None or score > best:
            best, found = score, first
    return found


def _named_row(rows: list[TopRow], keys: set[str], width: int) -> TopRow | None:
    """Find the row that contains one of the column names in `keys`, above the first row of data."""
    alone = None
    for row in rows:
        if row.has_any(keys):
            if row.filled > 1:
                return row
            alone = alone or row  # This is a title, unless no better row follows.
        elif row.filled >= width > 2:
            break  # The table has begun, so a name further down is a value.
    return alone


def _filled_rows(lines: list[bytes], delimiter: str) -> list[TopRow]:
    reader = csv.reader((line.decode() for line in lines), delimiter=delimiter, skipinitialspace=True)
    rows, start, ends = [], 0, list(accumulate(map(len, lines)))
    with suppress(csv.Error):  # The wrong delimiter can make a cell longer than the csv module takes.
        for number, cells in enumerate(reader, 1):
            end = ends[reader.line_num - 1]
            rows.append(TopRow(delimiter, cells, number, start, end))
            start = end
    return [row for row in rows if row.filled]


def aligned_rows(source: str, content: bytes, first_row: int, *, header: bool) -> list[list[str]]:
    """Split space-aligned lines into cells. An empty line, or a rule of dashes, has none."""
    lines = [line.decode().expandtabs().rstrip() for line in content.splitlines()]
    lines = ["" if re.fullmatch(r" *[-=]{3}[-= ]*", line) else line for line in lines]
    try:
        # Each line is parsed alone, so that an open quote cannot swallow the next.
        rows = [next(csv.reader([line], delimiter=" ", skipinitialspace=True)) for line in lines]
    except csv.Error as error:
        raise UserError(f"Cannot read {source}: {error}. Save the table as CSV or Parquet.") from error
    width = next((len(row) for row in rows if row), 0)
    ragged = next((place for place, row in enumerate(rows) if row and len(row) != width), None)
    if ragged is None:
        return rows
    # A lone space is first taken for part of a cell, as in "sale price", and then for a gap between columns.
    unbroken = [re.sub(r"(?<=\S) (?=\S)", "\xa0", line) for line in lines]
    if fixed := _fixed_width_rows(unbroken, header=header) or _fixed_width_rows(lines, header=header):
        return fixed
    raise UserError(
        f"{source}, row {first_row + ragged}: spaces separate {len(rows[ragged])} cells here and {width} in "
        f"row {first_row}, and the columns do not line up. Put quotes around a cell that is empty or holds "
        "a space, or save the table as CSV."
    )


def _fixed_width_rows(lines: list[str], *, header: bool) -> list[list[str]] | None:
    """Cut the lines by position, which allows empty cells and cells with spaces. None means a bad fit."""
    import pandas as pd

    if not any("  " in line for line in lines):
        return None
    text = io.StringIO("\n".join(lines))
    frame = pd.read_fwf(
        text, header=None, dtype=str, na_filter=False, skip_blank_lines=False, infer_nrows=len(lines)
    )
    rows: list[list[str]] = frame.to_numpy().tolist()
    # A line that is out of place joins two columns. A space at one position in every line splits a column.
    joined = any("  " in cell for row in rows for cell in row)
    split = header and not (all(rows[0][1:]) and (frame[1:] != "").any().all())
    return None if joined or split else rows
