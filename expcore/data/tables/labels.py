"""Reads the label column as classes or numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expcore.data.tables.arrays import flags
from expcore.data.tables.categories import known_codes, sort_categories, spelled_twice
from expcore.data.tables.numbers import read_numbers
from expcore.data.tables.sheet import Column, Sheet, log
from expcore.errors import UserError, listing
from expcore.util.text import counted

MOST_NUMBERED_CLASSES = 20
MOST_CLASSES = 10_000


@dataclass(frozen=True)
class Labels:
    values: list[NDArray[Any]]
    """Each file has an array of class numbers, or of unscaled values."""
    classes: list[str] | None


def labelled_rows(sheet: Sheet, name: str) -> Sheet:
    """Leave out the rows that have no label, and count them in a warning."""
    label = sheet.column(name, "data.params.label")
    if not label.cells.null_count:
        return sheet
    present = flags(label.cells.is_valid())
    hint = "If a word such as NA names a class, set data.params.missing: []."
    if not present.any():
        raise UserError(
            f"{sheet.source}: the label {label.name!r} is missing in every row. Fill it in. {hint}"
        )
    log.warning(
        f"{sheet.source}: the label {label.name!r} is missing in {counted(label.cells.null_count, 'row')} "
        f"of {len(sheet):,}. These rows are left out: {listing(label.rows[~present])}. {hint}"
    )
    return sheet.select(present)


def read_labels(
    columns: Sequence[Column], marks: Sequence[str], kind: str, *, numeric: bool, as_written: bool
) -> Labels:
    """Read the label column of each file. The training file comes first, and decides the kind."""
    if not numeric:
        classes = sort_categories({name for column in columns for name in column.categories[0]})
        if not as_written and (problem := spelled_twice(classes)):
            raise UserError(
                f"{columns[0].source}: the label {columns[0].name!r} {problem} "
                "If they are two classes, list the label in data.params.categories."
            )
        return _classes(columns[0], [known_codes(column, classes) for column in columns], classes)

    fix = "Correct the cell, or list the column in data.params.categories if its values name classes."
    if kind == "numbers":
        fix = "Correct the cell, or set data.params.kind: auto if the column names classes."
    values = [read_numbers(column, mark, fix) for column, mark in zip(columns, marks, strict=True)]
    if kind == "numbers" or (kind == "auto" and not _look_like_classes(values[0])):
        return Labels(values, None)
    distinct = np.unique(np.concatenate(values))
    classes = [str(int(each)) if each.is_integer() else repr(each) for each in distinct.tolist()]
    return _classes(columns[0], [np.searchsorted(distinct, each) for each in values], classes)


def _look_like_classes(values: NDArray[np.float64]) -> bool:
    distinct = np.unique(values)
    few = len(distinct) <= min(MOST_NUMBERED_CLASSES, len(values) / 2)
    return few and bool((distinct == distinct.round()).all())


def _classes(column: Column, numbers: list[NDArray[np.int64]], classes: list[str]) -> Labels:
    where = f"{column.source}: the label {column.name!r}"
    if len(classes) == 1:
        raise UserError(f"{where} is {classes[0]!r} in every row. Name another column in data.params.label.")
    if len(classes) > MOST_CLASSES:
        raise UserError(
            f"{where} has {len(classes):,} classes, and the most is {MOST_CLASSES:,}. "
            "Name another column in data.params.label, or set data.params.kind: numbers."
        )
    return Labels([each.astype(np.int64) for each in numbers], classes)
