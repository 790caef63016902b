"""Reads a further test file as a run's training table was read, and refuses one that training has seen."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from expcore.config.params import validate
from expcore.data.datasets import HeldOutRows, RowOrigin
from expcore.data.splits import Rows
from expcore.data.tables import TableOptions
from expcore.data.tables.columns import category_codes, decimal_mark, read_numbers
from expcore.data.tables.encoding import encode_inputs, labelled_rows
from expcore.data.tables.holdout import Files, copies_of, times_of
from expcore.data.tables.leaks import read_groups
from expcore.data.tables.reader import TrainingRows, labelled_sheets, new_rows_form, rows_digest, with_marks
from expcore.data.tables.sheet import Column, Sheet
from expcore.data.tables.sources import read_file
from expcore.data.tables.spelling import category_finder
from expcore.data.tables.spelling import key as column_key
from expcore.errors import UserError, listing
from expcore.util.text import counted

_ADDED = "added"


def read_test_rows(
    path: Path, changes: Mapping[str, Any], train: TrainingRows, info: Mapping[str, Any], key: str
) -> HeldOutRows:
    """Encode a file's rows and labels by `info`. `changes` are the options that the section `key` sets."""
    options = validate(TableOptions, {**dict(train.options), **changes}, "params.yaml", f"{key}.params.")
    reading = {**info["reading"], "header": options.header, "missing": options.missing}
    form = new_rows_form(reading, changes.get("decimal"))
    names = options.header if isinstance(options.header, list) else reading["names"]
    read = partial(read_file, path, form, [names])
    sheet = read()
    label = sheet.column(info["label"], "the label")
    sheet = labelled_rows(sheet, label.name, key)

    numbers = [encoding["name"] for encoding in info["columns"] if "fill" in encoding]
    numbers += [info["label"]] * (info["kind"] == "numbers")
    mark, rows = decimal_mark(sheet, numbers), np.arange(len(sheet))
    (inputs,), _ = encode_inputs(sheet, mark, info["columns"], [rows], respell=True)
    targets = _targets(sheet.column(info["label"], "the label"), mark, info)

    known, _ = with_marks(labelled_sheets(train.path, train.options), numbers)
    files = Files({**known.sheets, _ADDED: sheet}, {**known.marks, _ADDED: mark})
    groups = _unseen_groups(files, train.seen, options.group, key) if options.group else None
    if options.time is not None:
        _require_later(files, train.seen, options.time, key)
    _refuse_copies(files, train.seen, info, options, key)
    digest = rows_digest(sheet, rows, f"{info['label']} as {info['kind']}")
    tensors, origin = map(torch.from_numpy, (inputs, targets)), RowOrigin(sheet.source, sheet.rows, read)
    return HeldOutRows(*tensors, digest=digest, groups=groups, origin=origin)


def _targets(label: Column, mark: str, info: Mapping[str, Any]) -> NDArray[Any]:
    if info["kind"] == "numbers":
        values = read_numbers(label, mark, "Correct the cell, or empty it.")
        return np.asarray((values - info["target_mean"]) / info["target_scale"], np.float32)
    codes = category_codes(label, category_finder(info["classes"]))
    if (codes < 0).any():
        classes = listing(info["classes"], 10)
        raise label.error(
            codes < 0, f"is none of the model's classes ({classes}). Correct or remove the row."
        )
    return codes.astype(np.int64)


def _require_column(sheet: Sheet, name: str, option: str, way_out: str) -> None:
    if column_key(name) not in sheet.columns:
        raise UserError(
            f"{sheet.source} has no column {name!r}, by which data.params.{option} keeps the splits apart. "
            f"Add it, or set {way_out}."
        )


def _unseen_groups(files: Files, seen: Rows, name: str, key: str) -> list[str]:
    """Return the group of each added row, unless training or validation had one of those groups."""
    sheet, way_out = files.sheets[_ADDED], f"{key}.params.group to false"
    _require_column(sheet, name, "group", way_out)
    names, groups = read_groups(files.columns(name, "data.params.group"))
    own = groups[files.rows[_ADDED]]
    if len(shared := np.intersect1d(own, groups[seen])):
        raise UserError(
            f"{sheet.source} shares {counted(len(shared), 'group')} of {name!r} with training or validation "
            f"({listing(names[group] for group in shared)}), so the metrics would be too good. Remove their "
            f"rows from it, or set {way_out}."
        )
    return [names[group] for group in own]


def _require_later(files: Files, seen: Rows, name: str, key: str) -> None:
    sheet, way_out = files.sheets[_ADDED], f"{key}.params.time to null"
    _require_column(sheet, name, "time", way_out)
    times = times_of(files, name)
    if times[files.rows[_ADDED]].min() < times[seen].max():
        raise UserError(
            f"{sheet.source} begins before training and validation end, by {name!r}, so the model has seen "
            f"its future. Remove the earlier rows from it, or set {way_out}."
        )


def _refuse_copies(
    files: Files, seen: Rows, info: Mapping[str, Any], options: TableOptions, key: str
) -> None:
    """Refuse copies of rows that the run has seen. It is too late to drop those from training."""
    first, sheet = files.sheets["train"], files.sheets[_ADDED]
    inputs = [
        (first.column(encoding["name"], "the model's input"), "number" if "fill" in encoding else "category")
        for encoding in info["columns"]
    ]
    if (copies := copies_of(files, inputs, options)) is None:
        return
    if len(rows := sheet.rows[np.isin(copies[files.rows[_ADDED]], copies[seen])]):
        raise UserError(
            f"{sheet.source} repeats training or validation examples in {counted(len(rows), 'row')} "
            f"({listing(rows, 10)}), so the metrics would be too good. Remove those rows from it. If equal "
            f"rows are different cases, set {key}.params.copies to false."
        )
