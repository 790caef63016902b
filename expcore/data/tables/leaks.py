"""Finds what would leak the label or the held-out rows: row counters, copied rows and groups of rows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expcore.data.splits import Rows, shuffled
from expcore.data.tables.columns import category_codes, content_of, known_codes
from expcore.data.tables.sheet import Column
from expcore.data.tables.spelling import category_finder, key

# pandas, R, Spark and databases give these names to a column of row numbers.
_INDEX = re.compile(r"unnamed: \d+(\.\d+)*|level_\d+|__index_level_\d+__|\.\.\.\d+|_c0|index|(row)?id")
_IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?(id|uid|uuid))|.*[a-z]I[Dd]")
_COUNTED = re.compile(r"\b(sample|row|record|case|obs\w*|serial|seq\w*|line|entry|item|n|no|nr|num\w*)\b|#")
_MEASURED = re.compile(r"year|\b(yr|age|temp\w*|celsius|deg\w*|height|weight|dose|[cmk]m|kg|mg)\b")
_FEW_ROWS = 10

Hashes = NDArray[np.uint64]
_SAMPLE = 100_000
_NUMBER = r"[ _.-]?(id|no|nr|number|name)?"
_PEOPLE = re.compile(r"(patient|subject|participant|speaker|user|customer|person)" + _NUMBER)
_SOURCES = re.compile(r"(animal|mouse|donor|writer|household|session|recording|clip|video|group)" + _NUMBER)
_PLAIN = re.compile(r"-?\d+(\.\d+)?")
_FEWEST_GROUPS = 10
_FEWEST_PEOPLE = 4
_MOST_WITHIN = 0.2
"""A column decides the label if less than this share of the label's variance lies within its values."""


def names_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(name))


def counts_rows(name: str, values: NDArray[np.float64]) -> bool:
    """Tell whether a column is a row counter or a numbered id, which reveals the label in a sorted file.

    It has whole numbers that go up or down by one, in the file's order or before it was shuffled.
    """
    if (values[:100] % 1 > 0).any():
        return False
    is_index = bool(_INDEX.fullmatch(key(name)))
    is_named = is_index or names_identifier(name)
    values = values[~np.isnan(values)]
    if len(values) <= _FEW_ROWS or (not is_named and np.ptp(values) < len(values) / 2) or (values % 1).any():
        return False
    steps, gaps = np.diff(values), np.diff(np.sort(values))
    # Rows that were dropped before the file was saved leave gaps in the count.
    steps_by_one = 2 * (np.abs(steps) == 1).sum() > len(steps)
    if is_named and 2 * np.count_nonzero(gaps) >= len(values):
        return True
    if is_index and steps_by_one and np.ptp(values) > _FEW_ROWS:  # Joined files start their index again.
        return True
    if not is_named and _starts_as_measurement(name, values.min()):
        return False
    if steps_by_one and ((steps >= 0).all() or (steps <= 0).all()):
        return True
    is_dense = gaps.all() and 2 * (gaps == 1).sum() > len(gaps)
    return bool(is_dense and (steps_by_one or 0 <= values.min() <= 1 or (gaps == 1).all()))


def _starts_as_measurement(name: str, lowest: float) -> bool:
    """Tell whether the name or the lowest value suggests a measurement. Counters start at 0, 1 or 100."""
    words = key(name).replace("_", " ")
    return not _COUNTED.search(words) and bool(_MEASURED.search(words) or lowest < 0 or 10 <= lowest < 100)


def find_copies(columns: Iterable[NDArray[np.float64]], *, certain: bool) -> Rows | None:
    """Give each row the number of its first copy, or return None if there are no copies.

    With `certain`, all equal rows are copies.
    """
    seen, hashes = [], np.zeros(1, np.uint64)
    for values in columns:
        seen.append(values)
        hashes = _mixed(hashes, values)
        # Two or three measurements tell most tables' rows apart, and the rest need not be read.
        if len(seen) in (2, 4, 8) and not _repeats(hashes):
            return None
    if not (repeats := _repeats(hashes)):
        return None
    total = len(hashes)
    has_few_kinds = total - repeats <= 2 * np.sqrt(total)
    if not certain and (has_few_kinds or not _exceeds_chance(hashes, seen)):
        return None
    _, first, kinds, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    is_common_case = sizes[kinds] > (total if certain else max(10, total / 10))  # such as a row of zeros
    return np.where(is_common_case, np.arange(total), first[kinds])


def _exceeds_chance(hashes: Hashes, columns: list[NDArray[np.float64]]) -> bool:
    """Tell whether rows repeat more than by chance, which is measured by shuffling each column alone."""
    rows, mixed = shuffled(len(hashes), 0)[:_SAMPLE], np.zeros(1, np.uint64)
    for place, values in enumerate(columns):
        mixed = _mixed(mixed, values[np.roll(rows, place)])
    by_chance = _repeats(mixed)
    return not by_chance or _repeats(hashes[rows]) > 2 * by_chance or any(map(_is_precise, columns))


def _is_precise(values: NDArray[np.float64]) -> bool:
    """Tell whether a column has too many digits to repeat by chance, which a shuffle cannot show."""
    if not (values[:100] % 1 > 0).any():
        return False
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) <= 2 * np.sqrt(len(values)):
        return False
    digits = int(np.ceil(-np.log10(np.median(np.diff(distinct))))) + 1
    return bool((distinct.round(max(digits, 2)) != distinct).mean() > 0.5)


def _mixed(hashes: Hashes, values: NDArray[np.float64]) -> Hashes:
    """Mix a column's bits into the rows' hashes."""
    mixed = hashes ^ values.view(np.uint64)
    mixed ^= mixed >> np.uint64(32)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    return mixed


def _repeats(hashes: Hashes) -> int:
    """Count the rows whose hash an earlier row has."""
    ordered = np.sort(hashes)
    return int((ordered[1:] == ordered[:-1]).sum())


def read_groups(columns: Sequence[Column]) -> tuple[list[str], Rows]:
    """Return the groups' names, and the index among them of each row of each file."""
    for column in columns:
        column.require_filled("group")
    names = sorted(columns[0].categories[0])
    parts = [known_codes(columns[0], names)]
    for column in columns[1:]:
        index_of = category_finder(names)
        names += [name for name in column.categories[0] if index_of(name) < 0]
        parts.append(category_codes(column, category_finder(names)))
    return names, np.concatenate(parts)


def likely_groups(columns: Sequence[Column], labels: NDArray[Any], rows: Rows) -> list[Column]:
    """List the columns that look like groups in `rows`, those named so first. Integer labels are classes."""
    sample = np.sort(rows[shuffled(len(rows), 0)[:_SAMPLE]])
    found = [column for column in columns if _looks_like_groups(column, labels, rows, sample)]
    return sorted(found, key=lambda column: not _has_name_of_group(column))


def _has_name_of_group(column: Column) -> bool:
    return names_identifier(column.name) or any(
        pattern.fullmatch(key(column.name)) for pattern in (_PEOPLE, _SOURCES)
    )


def _looks_like_groups(column: Column, labels: NDArray[Any], rows: Rows, sample: Rows) -> bool:
    """Tell whether a column's values repeat, and it is named like a group or decides the label."""
    fewest = _FEWEST_PEOPLE if _PEOPLE.fullmatch(key(column.name)) else _FEWEST_GROUPS
    # A copy of the column does the counting for numbers, so that their million values are not kept.
    cells, codes = (column if column.plain is None else replace(column)).distinct
    if len(cells) < fewest:
        return False
    rows = sample if 100 * len(cells) < len(sample) else rows  # A sample shows so few values well enough.
    rows = rows[codes[rows] >= 0]
    present = np.bincount(codes[rows]) > 0
    count = int(present.sum())
    if count < fewest:
        return False
    if _has_name_of_group(column):
        return count <= len(rows) * 0.95
    if count > len(rows) / 2:
        return False
    groups, labels = (np.cumsum(present) - 1)[codes[rows]], labels[rows]
    chance = _variance(np.zeros_like(groups), labels)
    if not _variance(groups, labels) < _MOST_WITHIN * chance:
        return False
    if content_of(column) != "number":
        return True
    # A measurement that decides the label gives near values the same one. An identifier does not.
    texts = (text.replace(",", ".") for text in cells.to_pylist())
    values = np.array([float(text) if _PLAIN.fullmatch(text) else 0.0 for text in texts])
    values = values[np.flatnonzero(present)]
    if 0 <= values[0] <= 1 and (np.diff(values) == 1).all() and (np.diff(groups) >= 0).all():
        return True  # It numbers blocks of rows, which may have been sorted by their label.
    in_order = labels[np.unique(groups, return_index=True)[1]][np.argsort(values, kind="stable")]
    return bool(values.any()) and _variance(np.arange(count) // 2, in_order) > chance / 2


def _variance(groups: NDArray[np.int64], labels: NDArray[Any]) -> float:
    """Estimate the labels' variance within groups. That of classes is the sum over their indicators."""
    sizes = np.bincount(groups)
    if labels.dtype.kind == "f":
        squares = np.square(labels - (np.bincount(groups, labels) / sizes)[groups]).sum()
    else:
        width = labels.max() + 1
        cells, counts = np.unique(groups * width + labels, return_counts=True)
        squares = len(labels) - (np.square(counts) / sizes[cells // width]).sum()
    return float(squares / (len(labels) - len(sizes)))
