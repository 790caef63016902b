"""Finds a text table's delimiter and its first row, from the top of the file."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from expcore.data.tables.spelling import key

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

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def holds(self, names: Collection[str]) -> bool:
        return not {key(cell) for cell in self.cells}.isdisjoint(map(key, names))


def find_top_row(content: bytes, delimiters: str, *, header: bool, names: Collection[str]) -> TopRow | None:
    """Find the header, which should hold some of `names`, or else the first row of data."""
    lines = [match.group() for match in islice(_LINE.finditer(content), _LINES_SEEN)]
    # A cell of data could equal a name such as "7", so only names with letters mark a header.
    keys = {key(name) for name in names if any(letter.isalpha() for letter in name)}
    best, found = None, None
    for delimiter in delimiters:
        rows = _filled_rows(lines, delimiter)
        if not rows:
            continue
        widths = Counter(len(row.cells) for row in rows)
        width = max(widths, key=lambda each: (each > 1, widths[each], each))
        named = _named_row(rows, keys, width) if header else None
        score = (named is not None, named is not None and named.filled > 1, width > 1, widths[width])
        # A title has one cell. Without a header, any other short row is damage, and must be reported.
        least = min(width, max(2, width // 2 + 1) if header else 2)
        first = named or next((row for row in rows if row.filled >= least), rows[0])
        if best is None or score > best:
            best, found = score, first
    return found


def _named_row(rows: list[TopRow], keys: set[str], width: int) -> TopRow | None:
    alone = None
    for row in rows:
        if row.holds(keys):
            if row.filled > 1:
                return row
            alone = alone or row  # This is a title, unless no better row follows.
        elif row.filled >= width > 2:
            break  # The table has begun, so a name further down is a value.
    return alone


def _filled_rows(lines: list[bytes], delimiter: str) -> list[TopRow]:
    reader = csv.reader((line.decode() for line in lines), delimiter=delimiter, skipinitialspace=True)
    rows, start = [], 0
    with suppress(csv.Error):  # The wrong delimiter can make a cell longer than the csv module takes.
        for number, cells in enumerate(reader, 1):
            end = sum(map(len, lines[: reader.line_num]))
            rows.append(TopRow(delimiter, cells, number, start, end))
            start = end
    return [row for row in rows if row.filled]
