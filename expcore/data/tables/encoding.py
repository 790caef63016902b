"""Encodes columns as a model's inputs, fitted on the training rows, and the label as its targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expcore.data.splits import Rows
from expcore.data.tables.columns import (
    category_codes,
    has_leading_zeros,
    known_codes,
    read_numbers,
    sort_categories,
    spelled_twice,
)
from expcore.data.tables.sheet import Column, Sheet, log
from expcore.data.tables.spelling import category_finder
from expcore.errors import UserError, listing
from expcore.util.text import counted

MOST_CATEGORIES = 100
MOST_VALUES = 10**9
_FEW_CATEGORIES = 10
_FURTHEST = 10.0  # A scaled input is at most this far from 0.
FIX = "Correct the cell, add it to data.params.missing, or list the column in data.params.categories or drop."

Encoding = dict[str, Any]
"""A column's `name`, and either its `categories` or its `fill`, `center`, `factor` and perhaps `limit`."""

MOST_NUMBERED_CLASSES = 20
MOST_CLASSES = 10_000


@dataclass(frozen=True)
class Labels:
    values: list[NDArray[Any]]
    """For each file, the class numbers or the unscaled values."""
    classes: list[str] | None


def fit_encodings(
    columns: Sequence[tuple[Column, str]], mark: str, train: Rows, *, scale: str | None
) -> list[Encoding]:
    """Fit the encodings. Each column comes with its content: "number", "text" or "category"."""
    encodings, spreads = [], []
    for column, content in columns:
        if content == "number":
            values = read_numbers(column, mark, FIX)
            if has_leading_zeros(column):
                log.warning(
                    f"{column.source}: column {column.name!r} has leading zeros, and is read as numbers. "
                    "If they are codes, list it in data.params.categories."
                )
            encoding, spread = _fit_numbers(column.name, values[train], standardise=scale == "columns")
            encodings.append(encoding)
            spreads.append(spread)
        elif categories := _fit_categories(column, train, wanted=content == "category"):
            encodings.append({"name": column.name, "categories": categories})

    if scale == "shared" and spreads:
        numbers = [fitted for fitted in encodings if "fill" in fitted]
        means = np.array([fitted["fill"] for fitted in numbers])
        deviation = float(np.sqrt(np.mean(np.square(spreads)) + means.var()))
        for fitted in numbers:
            fitted.update(center=float(means.mean()), factor=1 / deviation if deviation else 0.0)
    return encodings


def input_width(encodings: Sequence[Mapping[str, Any]]) -> int:
    return sum(len(encoding["categories"]) if "categories" in encoding else 1 for encoding in encodings)


def encode_inputs(
    sheet: Sheet, mark: str, encodings: Sequence[Mapping[str, Any]], parts: Sequence[Rows], *, respell: bool
) -> tuple[list[NDArray[np.float32]], int]:
    """Return a matrix of inputs for each list of rows in `parts`.

    With `respell`, a category also matches another program's spelling of it, such as 7.0 for 7. The number of
    columns that needed this is returned too.
    """
    features = input_width(encodings)
    if len(sheet) * features > MOST_VALUES:
        widest = max(encodings, key=lambda candidate: input_width([candidate]))["name"]
        raise UserError(
            f"{sheet.source}: {len(sheet):,} rows of {features:,} inputs take more than "
            f"{4 * MOST_VALUES / 1e9:g} GB. List columns such as {widest!r} in data.params.drop."
        )
    matrices = [np.zeros((len(rows), features), np.float32) for rows in parts]
    missing, unknown, clipped = {}, {}, {}
    start, respelled = 0, 0
    for encoding in encodings:
        column = sheet.column(encoding["name"], "the model's input")
        missing[column.name] = column.cells.null_count
        if "categories" in encoding:
            numbers = exact = known_codes(column, encoding["categories"])
            if respell:
                numbers = category_codes(column, category_finder(encoding["categories"]))
                respelled += bool((numbers != exact).any())
            unknown[column.name] = int((numbers < 0).sum()) - column.cells.null_count
            for matrix, rows in zip(matrices, parts, strict=True):
                own = numbers[rows]
                known = np.flatnonzero(own >= 0)
                matrix[known, start + own[known]] = 1
        else:
            fix = "Correct the cell, or empty it." if sheet.form.new_rows else FIX
            values = read_numbers(column, mark, fix, booleans=sheet.form.new_rows)
            values = np.where(np.isnan(values), encoding["fill"], values)
            values = (values - encoding["center"]) * encoding["factor"]
            if limit := encoding.get("limit"):
                clipped[column.name] = int((np.abs(values) > limit * 1.000001).sum())
                values = values.clip(-limit, limit)
            for matrix, rows in zip(matrices, parts, strict=True):
                matrix[:, start] = values[rows]
        start += input_width([encoding])
    _warn_of_counts(sheet, missing, "missing values, which take the training mean, or no category")
    _warn_of_counts(sheet, unknown, "values that are rare or new to the model, which take no category")
    _warn_of_counts(sheet, clipped, "values far outside the training rows' range, which are clipped")
    return matrices, respelled


def is_identifier(column: Column, rows: Rows | slice = slice(None)) -> bool:
    """Tell whether most of the column's cells are different, so that it is useless as a category."""
    different, filled = _count_values(column, rows)
    return different > max(_FEW_CATEGORIES, filled / 2)


def _count_values(column: Column, rows: Rows | slice) -> tuple[int, int]:
    """Count the different and the filled cells, without making a million identifiers Python strings."""
    counts = np.bincount(column.distinct[1][rows] + 1)[1:]
    return int(np.count_nonzero(counts)), int(counts.sum())


def _fit_numbers(name: str, values: NDArray[np.float64], *, standardise: bool) -> tuple[Encoding, float]:
    """Return a column's encoding, and its standard deviation."""
    values = values[~np.isnan(values)]
    mean = float(values.mean()) if len(values) else 0.0
    # The deviation of a constant such as 0.1 is rounding noise, not zero.
    spread = float(values.std()) if len(values) and values.min() < values.max() else 0.0
    encoding = {"name": name, "fill": mean, "center": 0.0, "factor": 1.0}
    if standardise:
        # A column that is nearly always 0 has a tiny deviation, which would make its other values huge.
        factor = 1 / max(spread, float(np.abs(values - mean).max()) / _FURTHEST) if spread else 0.0
        encoding.update(center=mean, factor=factor, limit=_FURTHEST)
    return encoding, spread


def _fit_categories(column: Column, train: Rows, *, wanted: bool) -> list[str]:
    """List the commonest categories in the training rows, or none if the column is left out."""
    different, filled = _count_values(column, train)
    where = f"{column.source}: column {column.name!r}"
    if not different:
        log.warning(f"{where} is empty in the training rows, and is left out.")
        return []
    if not wanted and is_identifier(column, train):
        log.warning(
            f"{where} has {different:,} different values in {filled:,} training rows, like an "
            "identifier, and is left out. List it in data.params.drop, or in categories to keep it."
        )
        return []
    categories, codes = column.categories
    counts = np.bincount(codes[train] + 1, minlength=len(categories) + 1)[1:]
    seen = np.flatnonzero(counts).tolist()
    common = sorted(seen, key=lambda place: (-counts[place], categories[place]))[:MOST_CATEGORIES]
    kept = f", of which the commonest {len(common)} are kept" if len(common) < len(seen) else ""
    log.info(f"{where} is read as text, with {len(seen):,} categories{kept}.")
    ordered = sort_categories(categories[place] for place in common)
    if problem := spelled_twice(ordered):
        log.warning(f"{where} {problem}")
    return ordered


def _warn_of_counts(sheet: Sheet, counts: Mapping[str, int], what: str) -> None:
    if found := [f"{name} ({count:,})" for name, count in counts.items() if count]:
        log.warning(f"{sheet.source} has {what}: {listing(found, 10)}.")


def labelled_rows(sheet: Sheet, name: str, section: str = "data") -> Sheet:
    """Leave out the rows that have no label, and count them in a warning."""
    label = sheet.column(name, "data.params.label")
    if not label.cells.null_count:
        return sheet
    hint = f"If a word such as NA names a class, set {section}.params.missing: []."
    if not label.present.any():
        raise UserError(
            f"{sheet.source}: the label {label.name!r} is missing in every row. Fill it in. {hint}"
        )
    log.warning(
        f"{sheet.source}: the label {label.name!r} is missing in {counted(label.cells.null_count, 'row')} "
        f"of {len(sheet):,}. These rows are left out: {listing(label.rows[~label.present])}. {hint}"
    )
    return sheet.select(label.present)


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
    classes = [str(int(value)) if value.is_integer() else repr(value) for value in distinct.tolist()]
    return _classes(columns[0], [np.searchsorted(distinct, part) for part in values], classes)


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
    return Labels([part.astype(np.int64) for part in numbers], classes)
