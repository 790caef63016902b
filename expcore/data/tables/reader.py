"""Reads a table's files into datasets, and new rows into a trained model's inputs."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from expcore.data.datasets import Data, HeldOutRows, RowOrigin
from expcore.data.splits import Rows, Splits
from expcore.data.tables import TableOptions
from expcore.data.tables.arrays import array_of, text_of, to_numpy
from expcore.data.tables.columns import content_of, decimal_mark, has_leading_zeros, read_numbers, shows
from expcore.data.tables.encoding import (
    FIX,
    Encoding,
    Labels,
    encode_inputs,
    fit_encodings,
    input_width,
    labelled_rows,
    read_labels,
)
from expcore.data.tables.holdout import (
    Files,
    copies_of,
    refuse_likely_groups,
    refuse_mixed_splits,
    split_table,
)
from expcore.data.tables.leaks import counts_rows
from expcore.data.tables.sheet import Column, Form, Sheet, log
from expcore.data.tables.sources import read_file, read_frame, read_sheets
from expcore.errors import UserError, listing

Inputs = list[tuple[Column, str]]


class TrainingRows(TensorDataset):
    """A table's training rows, with their origin, against which a later test set is checked for leaks."""

    def __init__(self, *tensors: Tensor, path: Path, options: TableOptions, seen: Rows) -> None:
        super().__init__(*tensors)
        self.path, self.options = path, options
        self.seen = seen
        """The numbers of the training and validation rows, which run on from one file to the next."""


def read_data(path: Path, options: TableOptions) -> Data:
    refuse_mixed_splits(options)
    data = _read_data(path, options)
    # Arrow would keep the cells' memory, several times the tensors', for the whole of training.
    pa.default_memory_pool().release_unused()
    return data


def _read_data(path: Path, options: TableOptions) -> Data:
    sheets = labelled_sheets(path, options)
    first = sheets["train"]
    label = first.column(options.label, "data.params.label")
    categories, kept = _named(first, options, "categories"), _named(first, options, "keep")
    inputs = _inputs(first, options, label, categories)
    is_text = label.name in categories
    numeric = options.kind == "numbers" or (
        content_of(label) == "number" and not (is_text or has_leading_zeros(label))
    )
    numbers = [column.name for column, content in inputs if content == "number"] + [label.name] * numeric
    files, shown = with_marks(sheets, numbers)
    mark = files.marks["train"]
    label_columns = files.columns(label.name, "data.params.label")
    labels = read_labels(
        label_columns, [*files.marks.values()], options.kind, numeric=numeric, as_written=is_text
    )

    distinct = np.arange(len(first))
    inputs = _without_counters(inputs, mark, kept, slice(None))
    if (copies := copies_of(files, inputs, options)) is not None:
        distinct = distinct[copies[distinct] == distinct]
        inputs = _without_counters(inputs, mark, kept, distinct)  # Copied rows repeat a counter's values.
    splits, adjusted, groups = split_table(files, labels, copies, options)
    if options.group is None and len(splits) > 1:
        time = options.time and first.column(options.time, "data.params.time")
        columns = [column for column in first.columns.values() if column is not label and column is not time]
        refuse_likely_groups(files, columns, labels, distinct, splits)

    encodings = fit_encodings(inputs, mark, splits["train"], scale=options.scale)
    if not encodings:
        raise UserError(
            f"{first.source} has no column left to learn from. "
            "Take one out of data.params.drop, or list one in data.params.categories or keep."
        )
    targets, target_info = _targets(label, labels, splits["train"])
    target = f"{label.name} as {target_info['kind']}"
    read_again = partial(_sheet_of, path, options)
    datasets, respelled = _datasets(files, splits, encodings, targets, target, groups, read_again)
    respelled += sum(
        files.marks[name] == "," and shows(sheet, numbers, ".") and not shows(sheet, numbers, ",")
        for name, sheet in sheets.items()
        if name != "train" and not options.decimal
    )
    reading = {"names": first.names, **options.model_dump(include={"header", "missing", "decimal"})}
    info = {
        "label": label.name,
        "features": input_width(encodings),
        **target_info,
        "columns": encodings,
        "reading": reading | ({"mark": shown, "delimiter": first.delimiter} if shown else {}),
    }
    if adjusted := adjusted | ({"columns_respelled": respelled} if respelled else {}):
        info["adjusted"] = adjusted
    seen = np.concatenate([rows for name, rows in splits.items() if name != "test"])
    train = TrainingRows(*datasets["train"].tensors, path=path, options=options, seen=seen)
    return Data(train, datasets.get("val"), datasets.get("test"), info=info)


def labelled_sheets(path: Path, options: TableOptions) -> dict[str, Sheet]:
    return {name: labelled_rows(sheet, options.label) for name, sheet in read_sheets(path, options).items()}


def with_marks(sheets: Mapping[str, Sheet], numbers: Sequence[str]) -> tuple[Files, str | None]:
    """Find each file's decimal mark in the columns `numbers`. Also return the one that training's shows."""
    first = sheets["train"]
    mark = decimal_mark(first, numbers)
    shown = mark if mark == "," or shows(first, numbers, ".") else None
    form = replace(first.form, trained_mark=shown, trained_delimiter=first.delimiter)
    # A workbook's numbers have been written out with a point, whatever the training file's mark.
    marks = {
        name: decimal_mark(sheet if sheet.delimiter == " " else replace(sheet, form=form), numbers)
        for name, sheet in sheets.items()
        if name != "train"
    }
    return Files(sheets, {"train": mark} | marks), shown


def _named(sheet: Sheet, options: TableOptions, option: str) -> set[str]:
    """Return the sheet's own names of the columns that an option lists or names."""
    value = getattr(options, option) or []
    names = value if isinstance(value, list) else [value]
    return {sheet.column(name, f"data.params.{option}").name for name in names}


def _inputs(sheet: Sheet, options: TableOptions, label: Column, categories: set[str]) -> Inputs:
    """Pair each input column with its content. The group and the time are left out, as are dates."""
    dropped = {label.name}.union(*(_named(sheet, options, option) for option in ("drop", "group", "time")))
    inputs = []
    for column in sheet.columns.values():
        if column.name in dropped:
            continue
        content = "category" if column.name in categories else content_of(column)
        if content == "date":
            log.warning(
                f"{column.source}: column {column.name!r} holds dates or times, and is left out. "
                "To use it, turn it into numbers or list it in data.params.categories."
            )
        else:
            inputs.append((column, content))
    return inputs


def _without_counters(inputs: Inputs, mark: str, kept: set[str], rows: Rows | slice) -> Inputs:
    """Leave out each column that only counts or identifies the rows, unless it is `kept`."""
    left = []
    for column, content in inputs:
        is_candidate = content == "number" and column.name not in kept
        if is_candidate and counts_rows(column.name, read_numbers(column, mark, FIX)[rows]):
            log.warning(
                f"{column.source}: column {column.name!r} counts or identifies the rows, and is left out. "
                "If it is a measurement, list it in data.params.keep."
            )
        else:
            left.append((column, content))
    return left


def _datasets(
    files: Files,
    splits: Splits,
    encodings: Sequence[Encoding],
    targets: Sequence[Any],
    target: str,
    groups: list[str] | None,
    read: Callable[[str], Sheet],
) -> tuple[dict[str, TensorDataset], int]:
    """Encode each split's rows, and count the columns that another file spells in its own way."""
    datasets: dict[str, TensorDataset] = {}
    start, respelled = 0, 0
    for (name, sheet), values in zip(files.sheets.items(), targets, strict=True):
        own = {split: rows - start for split, rows in splits.items() if 0 <= rows[0] - start < len(sheet)}
        matrices, count = encode_inputs(
            sheet, files.marks[name], encodings, list(own.values()), respell=name != "train"
        )
        for (split, rows), matrix in zip(own.items(), matrices, strict=True):
            tensors = torch.from_numpy(matrix), torch.from_numpy(values[rows])
            if split == "train":
                datasets[split] = TensorDataset(*tensors)
            else:
                names = groups and [groups[row] for row in splits[split].tolist()]
                digest = rows_digest(sheet, rows, target)
                origin = RowOrigin(sheet.source, sheet.rows[rows], partial(read, name))
                datasets[split] = HeldOutRows(*tensors, digest=digest, groups=names, origin=origin)
        start, respelled = start + len(sheet), respelled + count
    return datasets, respelled


def _sheet_of(path: Path, options: TableOptions, split: str) -> Sheet:
    return read_sheets(path, options)[split]


def _targets(label: Column, labels: Labels, train: Rows) -> tuple[list[Any], dict[str, Any]]:
    """Return each file's targets, and the fields of `Data.info` that describe them."""
    seen = labels.values[0][train]
    if labels.classes is None:
        mean, scale = float(seen.mean()), float(seen.std()) if seen.min() < seen.max() else 1.0
        # Scaling the data, not the model's output, keeps a user's own loss in step with the metrics.
        targets = [((values - mean) / scale).astype(np.float32) for values in labels.values]
        return targets, {"kind": "numbers", "outputs": 1, "target_mean": mean, "target_scale": scale}

    counts = np.bincount(seen, minlength=len(labels.classes))
    if rare := [repr(name) for name, count in zip(labels.classes, counts, strict=True) if count < 2]:
        log.warning(
            f"{label.source}: the label {label.name!r} has one training row or none for {listing(rare)}."
        )
    return labels.values, {"kind": "classes", "outputs": len(labels.classes), "classes": labels.classes}


def read_inputs(rows: Any, info: Mapping[str, Any], decimal: str | None) -> Tensor:
    """Read a file or a dataframe, and encode it as the training rows in `info` were."""
    if "columns" not in info or "reading" not in info:
        raise UserError("table_inputs needs task.data.info of a run whose data came from expcore.data.table.")
    if decimal not in (".", ",", None):
        raise UserError(f'decimal is {decimal!r}. Give ".", "," or None.')
    reading, encodings = info["reading"], info["columns"]
    form, names = new_rows_form(reading, decimal), reading["names"]
    expected = [names, [name for name in names if name != info["label"]]]
    if isinstance(rows, str | os.PathLike):
        sheet = read_file(Path(rows), form, expected)
    else:
        sheet = read_frame(rows, form, expected)
    mark = decimal_mark(sheet, [column["name"] for column in encodings if "fill" in column])
    (inputs,), _ = encode_inputs(sheet, mark, encodings, [np.arange(len(sheet))], respell=True)
    return torch.from_numpy(inputs)


def new_rows_form(reading: Mapping[str, Any], decimal: str | None) -> Form:
    """Return the form of a file for a trained model, from the `reading` that its `Data.info` records."""
    trained = reading["decimal"] or reading.get("mark"), reading.get("delimiter")
    return Form(reading["header"], reading["missing"], decimal, *trained, new_rows=True)


def rows_digest(sheet: Sheet, rows: NDArray[np.int64], target: str) -> str:
    """Hash every cell of the rows, in dropped columns too, with `target`, which says what is predicted.

    Their tensors could not identify held-out rows, since they change with the training rows' scaling.
    """
    chosen = np.bincount(rows, minlength=len(sheet)) > 0
    digest, mask, separator = hashlib.sha256(target.encode()), array_of(chosen), text_of([""])[0]
    for _, column in sorted(sheet.columns.items()):
        text = column.cells.filter(mask).drop_null()
        lengths = to_numpy(pc.binary_length(text), 0).astype("<i8")
        digest.update(column.present[chosen].tobytes() + lengths.tobytes())
        as_one_list = pa.LargeListArray.from_arrays(array_of(np.array([0, len(text)])), text)
        digest.update(pc.binary_join(as_one_list, separator)[0].as_buffer())
    return digest.hexdigest()[:32]
