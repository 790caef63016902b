"""Reads new rows into a trained model's inputs, as its training rows were read."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expcore.data.tables import features
from expcore.data.tables.numbers import decimal_mark
from expcore.data.tables.options import Form
from expcore.data.tables.sources import read_file, read_frame
from expcore.errors import UserError


def read_inputs(rows: Any, info: Mapping[str, Any], decimal: str | None) -> Tensor:
    if "columns" not in info or "reading" not in info:
        raise UserError("table_inputs needs task.data.info of a run whose data came from expcore.data.table.")
    if decimal not in (".", ",", None):
        raise UserError(f'decimal is {decimal!r}. Give ".", "," or None.')
    reading, encodings = info["reading"], info["columns"]
    trained = reading["decimal"] or reading.get("mark"), reading.get("delimiter")
    form = Form(reading["header"], reading["missing"], decimal, *trained, new_rows=True)
    names = reading["names"]
    expected = [names, [name for name in names if name != info["label"]]]
    if isinstance(rows, str | os.PathLike):
        sheet = read_file(Path(rows), form, expected)
    else:
        sheet = read_frame(rows, form, expected)
    mark = decimal_mark(sheet, [each["name"] for each in encodings if "fill" in each])
    (inputs,), _ = features.encode(sheet, mark, encodings, [np.arange(len(sheet))], respell=True)
    return torch.from_numpy(inputs)
