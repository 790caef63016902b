"""Reads the column whose rows stay together, and notices one that should."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expcore.data.folds import Rows, shuffled
from expcore.data.tables.arrays import flags
from expcore.data.tables.categories import category_codes, known_codes
from expcore.data.tables.counters import names_identifier
from expcore.data.tables.numbers import content_of
from expcore.data.tables.sheet import Column
from expcore.data.tables.spelling import category_finder, key

_NUMBER = r"[ _.-]?(id|no|nr|number|name)?"
_PEOPLE = re.compile(r"(patient|subject|participant|speaker|user|customer|person)" + _NUMBER)
_SOURCES = re.compile(r"(animal|mouse|donor|writer|household|session|recording|clip|video|group)" + _NUMBER)
_PLAIN = re.compile(r"-?\d+(\.\d+)?")
_FEWEST_GROUPS = 10
_FEWEST_PEOPLE = 4
_SAMPLE = 100_000
_MOST_WITHIN = 0.2
"""A label that varies by less than this share of its variance within a value is that value's own."""


def read_groups(columns: Sequence[Column]) -> tuple[list[str], Rows]:
    """Return the groups' names, and the index among them of each row of each file."""
    for column in columns:
        if column.cells.null_count:
            raise column.error(
                flags(column.cells.is_null()), "is missing, and data.params.group needs it. Fill it in."
            )
    names = sorted(columns[0].categories[0])
    parts = [known_codes(columns[0], names)]
    for column in columns[1:]:
        index_of = category_finder(names)
        names += [name for name in column.categories[0] if index_of(name) < 0]
        parts.append(category_codes(column, category_finder(names)))
    return names, np.concatenate(parts)


def likely_groups(columns: Sequence[Column], labels: NDArray[Any], rows: Rows) -> list[Column]:
    """List the columns that look like groups in `rows`, with the named ones first. Integers are classes."""
    sample = np.sort(rows[shuffled(len(rows), 0)[:_SAMPLE]])
    found = [column for column in columns if _looks_like_groups(column, labels, rows, sample)]
    return sorted(found, key=lambda column: not _has_name_of_group(column))


def _has_name_of_group(column: Column) -> bool:
    return names_identifier(column.name) or any(
        each.fullmatch(key(column.name)) for each in (_PEOPLE, _SOURCES)
    )


def _looks_like_groups(column: Column, labels: NDArray[Any], rows: Rows, sample: Rows) -> bool:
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
