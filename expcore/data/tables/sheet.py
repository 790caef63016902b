"""Stores a table's cells as text, whatever their source, with the row numbers that messages need."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from expcore.data.tables.arrays import array_of, flags, text_of, to_numpy
from expcore.data.tables.spelling import canonical, key
from expcore.errors import UserError, suggestion

log = logging.getLogger("expcore")

_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean", "summe", "gesamt", "totale")


@dataclass(frozen=True)
class Form:
    """The options that say how a file is written."""

    header: bool | list[str]
    missing: list[str]
    decimal: str | None
    trained_mark: str | None = None
    """The training file's decimal mark, which settles numbers that read both ways."""
    trained_delimiter: str | None = None
    new_rows: bool = False
    """Whether the rows are for a trained model. Empty rows are then kept, and no message mentions params."""


@dataclass(frozen=True)
class Column:
    source: str
    name: str
    cells: pa.Array
    """The trimmed text of each cell, or null where the value is missing."""
    rows: NDArray[np.int64]
    """Each cell's row number, as a spreadsheet shows it."""
    declared: str | None
    """The type that a Parquet file or a dataframe gives the column: "number" or "category"."""

    @cached_property
    def present(self) -> NDArray[np.bool_]:
        return flags(self.cells.is_valid())

    @cached_property
    def plain(self) -> NDArray[np.float64] | None:
        """Parse the cells if all are numbers as programs write them. This is much faster than a pattern."""
        try:
            self.cells[:16].cast(pa.float64())  # Arrow is slow to fail on a whole column.
            return to_numpy(self.cells.cast(pa.float64()), np.nan)
        except pa.ArrowInvalid:
            return None

    @cached_property
    def distinct(self) -> tuple[pa.Array, NDArray[np.int32]]:
        """Return the different cells, and each cell's index among them (-1 if it is missing)."""
        encoded = self.cells.dictionary_encode()
        return encoded.dictionary, to_numpy(encoded.indices, -1)

    @cached_property
    def categories(self) -> tuple[list[str], NDArray[np.int64]]:
        """Return the categories and each cell's index among them, merging the spellings of one text."""
        cells, places = self.distinct
        codes: dict[str, int] = {}
        merged = [codes.setdefault(canonical(name), len(codes)) for name in cells.to_pylist()]
        return list(codes), np.array([*merged, -1])[places]

    def require_filled(self, option: str) -> None:
        """Refuse a missing cell in the column that data.params.`option` names."""
        if self.cells.null_count:
            raise self.error(~self.present, f"is missing, and data.params.{option} needs it. Fill it in.")

    def error(self, wrong: NDArray[np.bool_], problem: str) -> UserError:
        """Make the error for the first of the `wrong` cells. `problem` follows the cell's text."""
        first, count = int(wrong.argmax()), int(wrong.sum())
        cell = self.cells[first].as_py()
        shown = "the value" if cell is None else repr(cell if len(cell) <= 40 else cell[:40] + "...")
        more = f" (and {count - 1:,} more)" if count > 1 else ""
        return UserError(
            f"{self.source}, row {self.rows[first]}{more}, column {self.name!r}: {shown} {problem}"
        )


@dataclass(frozen=True)
class Sheet:
    source: str
    columns: dict[str, Column]
    """The columns in the file's order, under the `key` of their names."""
    names: list[str]
    form: Form
    delimiter: str | None
    unreadable: frozenset[str] = frozenset()
    """The columns of new rows that contain lists or other objects, and so cannot be inputs."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def rows(self) -> NDArray[np.int64]:
        """Each row's number, as a spreadsheet shows it."""
        return next(iter(self.columns.values())).rows

    def select(self, keep: NDArray[np.bool_]) -> "Sheet":
        """Return a sheet with only the rows where `keep` is true."""
        mask = array_of(keep)
        rows = self.rows[keep]
        columns = {
            name: replace(column, cells=column.cells.filter(mask), rows=rows)
            for name, column in self.columns.items()
        }
        return replace(self, columns=columns)

    def column(self, name: str, why: str) -> Column:
        """Find a column by its name. `why` tells the user, in an error, what asked for it."""
        if key(name) in self.unreadable:
            raise UserError(f"{self.source}: column {name!r} ({why}) holds objects. Give it numbers or text.")
        if key(name) in self.columns:
            return self.columns[key(name)]
        are_numbers = 2 * sum(not title[:1].isalpha() for title in self.names) > len(self.names)
        if self.form.header is False:
            fix = f" Without a header, the columns are numbered from 1 to {len(self.names)}."
        elif are_numbers and not self.form.new_rows:
            fix = " If the file has no header, set data.params.header: false and give the column's number."
        else:
            fix = suggestion(name, self.names)
        raise UserError(f"{self.source} has no column {name!r} ({why}).{fix}")


def make_sheet(
    source: str,
    names: Sequence[str],
    texts: Iterable[pa.Array],
    rows: NDArray[np.int64],
    form: Form,
    *,
    delimiter: str | None = None,
    declared: Sequence[str | None] | None = None,
) -> Sheet:
    """Trim the cells, and take out empty rows and nameless columns."""
    names = [" ".join(name.split()) for name in names]
    _refuse_repeats(source, names)
    trimmed = [pc.utf8_trim_whitespace(text) for text in texts]
    used = np.full(len(rows), delimiter is None or form.new_rows)  # These keep their empty rows.
    for place, (name, text) in enumerate(zip(names, trimmed, strict=True), 1):
        filled = flags(pc.binary_length(text).cast(pa.bool_()))
        used |= filled
        if not name and filled.any():
            log.warning(f"{source}: column {place} has no name, and is left out.")
    if not used.any() or not any(names):
        raise UserError(f"{source} has no rows of data.")

    missing = text_of(["", *(word for marker in form.missing for word in _spellings(marker))])
    lower = pc.ascii_lower if "".join(form.missing).isascii() else pc.utf8_lower  # The first is faster.
    nothing, rows = pa.nulls(1, pa.large_string())[0], rows[used]
    columns = {}
    for name, type_ in zip(names, declared or [None] * len(names), strict=True):
        text = trimmed.pop(0)  # This frees each column as the next is made.
        if name:
            text = text if used.all() else text.filter(array_of(used))
            absent = pc.is_in(lower(text), missing)
            cells = pc.if_else(absent, nothing, text) if absent.true_count else text
            columns[key(name)] = Column(source, name, cells, rows, type_)
    if delimiter:
        _refuse_totals(columns.values())
    return Sheet(source, columns, [name for name in names if name], form, delimiter)


def given_names(source: str, width: int, form: Form, choices: Sequence[Sequence[str]]) -> Sequence[str]:
    """Name the columns of a file without a header, from the first of `choices` that has the right length."""
    if not choices:
        return [str(place) for place in range(1, width + 1)]
    for names in choices:
        if len(names) == width:
            return names
    origin = "data.params.header names" if form.header and not form.new_rows else "the training file has"
    raise UserError(f"{source} has {width} columns, but {origin} {len(choices[0])}. Make them agree.")


def _spellings(marker: str) -> list[str]:
    """List the ways to write a word for missing. A program that stores -999 as a float writes -999.0."""
    marker = marker.strip().lower()
    if not (number := re.fullmatch(r"(-?\d+)(?:\.(\d*?)0*)?", marker)):
        return [marker]
    whole, fraction = number[1], number[2] or ""
    # Three decimals could be thousands.
    endings = [digits for zeros in range(7) if len(digits := fraction + "0" * zeros) != 3]
    return [marker, *(f"{whole}{mark}{ending}".rstrip(mark) for mark in ".," for ending in endings)]


def _refuse_totals(columns: Iterable[Column]) -> None:
    first = next((column for column in columns if column.cells[-1].is_valid), None)
    if first and len(first.cells) > 1 and key(first.cells[-1].as_py()).rstrip(":") in _TOTALS:
        same = flags(pc.equal(first.cells, first.cells[-1]))
        if same.sum() == 1:
            raise first.error(same, "starts a row of totals. Remove the row, or move it up if it is data.")


def _refuse_repeats(source: str, names: Sequence[str]) -> None:
    seen: dict[str, int] = {}
    for place, name in enumerate(names, 1):
        if name and (first := seen.setdefault(key(name), place)) != place:
            raise UserError(
                f"{source}: the header names both column {first} and column {place} {name!r}. "
                "Rename one, or set data.params.header: false if the file has no header."
            )
