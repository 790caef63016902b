"""Decides what a column contains, and parses it as numbers, times or categories."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from expcore.data.splits import Rows
from expcore.data.tables.arrays import flags, to_numpy
from expcore.data.tables.sheet import Column, Sheet
from expcore.data.tables.spelling import key

_LARGEST = float(np.finfo(np.float32).max)
_GAP = r"\x{00a0}\x{202f}\x{2009} '\x{2019}"  # These separate thousands, with either decimal mark.
# This matches more than can be parsed, so that a column of "<5" or "(12)" is reported and not taken for text.
_NUMBER_LIKE = (
    rf"(?i)^[-+\x{{2212}}(<>~=\p{{Sc}}{_GAP}]*"
    rf"([.,]?\d[\d.,{_GAP}]*(e[-+]?\d+)?|inf|infinity)"
    rf"[-)%\p{{Sc}}{_GAP}]*$"
)
_DATE_OR_TIME = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?)([ T]\d.*|Z)?$|^\d\d?:\d\d"
# Codes such as "PC 17599" and "10.0.0.1" hold digits, but are no attempt at a number.
_CODE = r"^\pL.*\d|^\d+(\.\d+){2,}$"
_FEWEST_CODES = 5
_DECORATION = rf"[{_GAP}]*\p{{Sc}}[{_GAP}]*"

_TIME_FIX = "Give data.params.time a column of numbers, or of dates such as 2024-01-31 or 2024-01-31 17:30."


def _grammar(mark: str) -> str:
    """Return the pattern of a number with this decimal mark, and with or without thousands separators."""
    group = "," if mark == "." else "."
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}{_GAP}]\d{{3}})+)"
    return rf"^[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


def _matches(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return flags(pc.match_substring_regex(cells, pattern))


def content_of(column: Column) -> str:
    """Return "number" or "date" if half of the cells or different values look like one, or else "text"."""
    if column.declared:
        return "number" if column.declared == "number" else "text"
    if column.plain is not None:
        return "number"
    values, places = column.distinct
    weights = np.bincount(places + 1)[1:]
    if _is_common(_matches(values, _DATE_OR_TIME), weights):
        return "date"
    if _is_common(_matches(values, _NUMBER_LIKE), weights) and not _are_codes(values, weights):
        return "number"
    return "text"


def _is_common(alike: NDArray[np.bool_], weights: NDArray[np.int64]) -> bool:
    """Tell whether half of the different values, or half of the cells, are `alike`."""
    return bool(2 * alike.sum() >= len(alike) or 2 * weights[alike].sum() >= weights.sum())


def _are_codes(values: pa.Array, weights: NDArray[np.int64]) -> bool:
    """Tell whether the values are codes, many of which may be plain digits, and not numbers with typos."""
    codes = _matches(values, _CODE) & ~_matches(values, _grammar(","))
    if codes.sum() < _FEWEST_CODES or 10 * weights[codes].sum() < weights.sum():
        return False
    quantities = _matches(values, _NUMBER_LIKE) & ~_matches(values, r"^\d+$") & ~codes
    return not quantities.any()


def has_leading_zeros(column: Column) -> bool:
    cells = column.cells
    padded = cells.filter(pc.and_(pc.starts_with(cells, "0"), pc.ascii_is_decimal(cells)))
    return bool((to_numpy(pc.binary_length(padded), 0) > 1).any())


def shows(sheet: Sheet, names: Iterable[str], mark: str) -> bool:
    """Return whether a number of the named columns is written with the mark."""
    return any(pc.match_substring(column.cells, mark).true_count for column in _written(sheet, names))


def decimal_mark(sheet: Sheet, names: Sequence[str]) -> str:
    """Return the decimal mark that most numbers in the named columns use, or else the training file's."""
    form = sheet.form
    if form.decimal:
        return form.decimal
    if sheet.delimiter != ";" and form.trained_mark != "," and not shows(sheet, names, ","):
        return "."
    votes, ambiguity = {".": 0, ",": 0}, None
    for column in _written(sheet, names):
        cells = _strip_formatting(column.cells)
        point, comma = _matches(cells, _grammar(".")), _matches(cells, _grammar(","))
        votes["."] += int((point & ~comma).sum())
        votes[","] += int((comma & ~point).sum())
        if ambiguity is None and (either := point & comma & _matches(cells, "[.,]")).any():
            fix = "Pass --decimal, or decimal=, with " if form.new_rows else "Set data.params.decimal to "
            ambiguity = column.error(
                either, f'may have decimals or thousands. {fix}"." or ",", the decimal mark.'
            )
        if abs(votes["."] - votes[","]) > 1000:
            break
    if ambiguity is None or votes["."] != votes[","]:
        return max(votes, key=lambda mark: votes[mark])
    # Semicolons go with decimal commas, and commas with points, so a change of delimiter casts doubt.
    is_resaved = form.trained_delimiter not in (None, sheet.delimiter)
    if not form.trained_mark or (is_resaved and f"{sheet.delimiter}{form.trained_mark}" in (";.", ",,")):
        raise ambiguity
    return form.trained_mark


def _written(sheet: Sheet, names: Iterable[str]) -> list[Column]:
    """Return those of the named columns that came as text, and so have a decimal mark."""
    columns = [sheet.columns[key(name)] for name in names if key(name) in sheet.columns]
    return [column for column in columns if column.declared is None]


def read_numbers(column: Column, mark: str, fix: str, *, booleans: bool = False) -> NDArray[np.float64]:
    """Parse the column, with NaN for a missing value. `fix` ends the message about a cell of text.

    With `booleans`, true is 1 and false is 0.
    """
    mark = "." if column.declared == "number" else mark
    values = column.plain if mark == "." else None
    if values is None:
        _refuse_two_currencies(column)
        cells = _strip_formatting(column.cells)
        if booleans:
            cells = pc.replace_substring_regex(cells, "(?i)^true$", "1")
            cells = pc.replace_substring_regex(cells, "(?i)^false$", "0")
        if (wrong := column.present & ~_matches(cells, _grammar(mark))).any():
            other = "," if mark == "." else "."
            if _matches(cells, _grammar(other))[wrong.argmax()]:
                raise column.error(wrong, f"is not a number with the decimal mark {mark!r}. Use one mark.")
            raise column.error(wrong, f"is not a number. {fix}")
        cells = pc.replace_substring_regex(cells, rf"[{',' if mark == '.' else '.'}{_GAP}]", "")
        values = to_numpy(pc.replace_substring(cells, mark, ".").cast(pa.float64()), np.nan)
    if (wrong := column.present & ~(np.abs(values) <= _LARGEST)).any():
        raise column.error(wrong, "is not a finite float32. Correct the cell, or empty it.")
    return values


def _strip_formatting(cells: pa.Array) -> pa.Array:
    """Remove currency signs, and rewrite percent and typographic minus signs so that Arrow parses them."""
    if not _matches(cells, r"[%\x{2212}\p{Sc}]").any():
        return cells
    cells = pc.replace_substring(cells, "\u2212", "-")
    cells = pc.replace_substring_regex(cells, rf"^([-+]?){_DECORATION}|{_DECORATION}$", r"\1")
    return pc.replace_substring_regex(cells, rf"[{_GAP}]*%$", "e-2")


def _refuse_two_currencies(column: Column) -> None:
    marked = column.cells.filter(pc.match_substring_regex(column.cells, r"\p{Sc}"))
    signs = pc.extract_regex(marked, r"(?P<sign>\p{Sc})").field("sign").unique().to_pylist()
    if len(signs) > 1:
        raise column.error(
            flags(pc.match_substring(column.cells, signs[1])),
            f"is in another currency than the cells with {signs[0]}. Convert them to one.",
        )


def read_times(column: Column, mark: str) -> NDArray[Any]:
    """Parse the column into values that sort by time. An ambiguous date such as 03/04/2024 is refused."""
    column.require_filled("time")
    if content_of(column) == "number":
        return read_numbers(column, mark, _TIME_FIX)
    import pandas as pd

    times = pd.to_datetime(column.cells.to_pandas(), format="ISO8601", utc=True, errors="coerce")
    if times.isna().any():
        raise column.error(times.isna().to_numpy(), f"is no date with the year first. {_TIME_FIX}")
    return np.asarray(times.dt.tz_localize(None))


def category_codes(column: Column, index_of: Callable[[str], int]) -> Rows:
    """Return the index that `index_of` gives each cell's category, and -1 for a missing cell."""
    categories, codes = column.categories
    return np.array([*map(index_of, categories), -1])[codes]


def known_codes(column: Column, known: Sequence[str]) -> Rows:
    """Return each cell's index in `known`, or -1 if it is missing or unknown."""
    numbers = {name: number for number, name in enumerate(known)}
    return category_codes(column, lambda name: numbers.get(name, -1))


def sort_categories(categories: Iterable[str]) -> list[str]:
    return sorted(categories, key=lambda name: (name.casefold(), name))


def spelled_twice(categories: Iterable[str]) -> str | None:
    """Describe the first two categories that look like spellings of one. `a` and `A` may well be two."""
    seen: dict[str, str] = {}
    for name in categories:
        plain = {"true": "1", "false": "0"}.get(name, key(name).rstrip("."))
        if (similar := seen.setdefault(plain, name)) != name and len(name + similar) > 2:
            return f"has both {similar!r} and {name!r}. If they mean the same, spell them alike."
    return None
