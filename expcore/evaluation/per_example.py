"""Saves the outputs of `Task.evaluate` that have one value for each example, as a Parquet file."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from torch import Tensor

from expcore.data.datasets import Split
from expcore.data.tables.arrays import array_of, text_of
from expcore.evaluation.blocks import groups_of
from expcore.evaluation.scoring import Scores
from expcore.task import Task
from expcore.tasks import example_columns
from expcore.util.atomic import replacing


def write_examples(path: Path, task: Task, examples: Split, scores: Scores) -> None:
    columns = example_columns(task, scores.per_example) | scores.per_example
    arrays = {"index": array_of(np.arange(scores.examples))}
    if groups := groups_of(examples, scores.examples):
        arrays["group"] = text_of(list(map(str, groups)))
    for name, values in columns.items():
        if (array := _array(values)) is not None:
            arrays.setdefault(name, array)
    about = {"format": 1, "classes": task.data.info.get("classes")}
    table = pa.Table.from_arrays(list(arrays.values()), list(arrays), metadata={"expcore": json.dumps(about)})
    with replacing(path, sync=False) as partial:
        parquet.write_table(table, partial)


def _array(values: Tensor | list[Any]) -> pa.Array | None:
    if isinstance(values, list):
        return text_of(values) if all(isinstance(each, str) for each in values) else None
    if values.is_complex():
        return None
    return array_of((values.to(torch.int8) if values.dtype == torch.bool else values).contiguous().numpy())
