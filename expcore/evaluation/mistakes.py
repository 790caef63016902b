"""Ranks a split's mistakes by its saved outputs, and reads how those examples look. It needs no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from expcore.runs.folder import Files
from expcore.util.layout import examples_file, mistakes_file
from expcore.util.records import check_format, read_json
from expcore.util.text import number

_FACTS = ("target", "prediction", "confidence", "loss", "group")
_READ = ("index", "file", "row", "accuracy", *_FACTS)

Columns = Mapping[str, NDArray[Any]]


class Ranking(NamedTuple):
    order: NDArray[np.int64]
    """The indices of the mistakes, with the worst first."""
    by: str | None
    """What makes one worse than another, if the outputs tell."""


@dataclass(frozen=True)
class Mistake:
    where: str
    """Its file, with its row if that is a table, or else its index in the split."""
    facts: dict[str, str]
    picture: str | None
    """A PNG file in base64."""
    cells: dict[str, str]


@dataclass(frozen=True)
class Mistakes:
    ranked_by: str | None
    worst: list[Mistake]


def read_columns(path: Path) -> tuple[Columns, list[Any] | None]:
    """Return those columns of a split's saved outputs that describe a mistake, and the class names."""
    from pyarrow import parquet, types

    with parquet.ParquetFile(path) as file:
        classes = check_format(json.loads(file.schema_arrow.metadata[b"expcore"]), 1, path)["classes"]
        table = file.read([name for name in _READ if name in file.schema_arrow.names])
    columns = {  # `to_numpy` would import pandas, which takes 0.4 s.
        name: np.from_dlpack(column.combine_chunks())
        if types.is_primitive(column.type)
        else np.array(column.to_pylist(), object)
        for name, column in zip(table.column_names, table.columns, strict=True)
    }
    return columns, classes if isinstance(classes, list) else None


def rank_mistakes(columns: Columns, classes: list[Any] | None) -> Ranking:
    """Rank by the loss, or else by the confidence in a wrong class, or by the size of a number's error."""
    numbers = {name: values.astype(np.float64) for name, values in columns.items() if values.dtype != object}
    answers = [columns[name] for name in ("target", "prediction") if name in columns]
    has_both = len(answers) == 2
    are_classes = has_both and (bool(classes) or all(values.dtype.kind != "f" for values in answers))
    wrong = np.ones(len(columns["index"]), bool)
    if "accuracy" in numbers:
        wrong = numbers["accuracy"] < 1
    elif are_classes:
        wrong = answers[0] != answers[1]
    if "loss" in numbers:
        badness, by = numbers["loss"], "the loss"
    elif are_classes and "confidence" in numbers:
        badness, by = numbers["confidence"], "the confidence in the wrong answer"
    elif not are_classes and numbers.keys() >= {"target", "prediction"}:
        badness, by = np.abs(numbers["target"] - numbers["prediction"]), "the size of the error"
    else:
        return Ranking(np.flatnonzero(wrong & (are_classes or "accuracy" in numbers)), None)
    order = np.argsort(-np.nan_to_num(badness, nan=np.inf), kind="stable")
    return Ranking(order[wrong[order]], by)


def class_name(value: Any, classes: list[Any] | None) -> str:
    is_known = classes and isinstance(value, int | np.integer) and 0 <= value < len(classes)
    return str(classes[value] if classes and is_known else value)


def read_shown(evaluated: Files, split: str) -> dict[int, dict[str, Any]]:
    """Map the index of each of the worst mistakes to its `picture` or `cells`. An older run has none."""
    if (path := evaluated.get(mistakes_file(split))) is None:
        return {}
    return {int(index): shown for index, shown in check_format(read_json(path), 1, path)["examples"].items()}


def worst_mistakes(evaluated: Files, most: int) -> dict[str, Mistakes]:
    """Map each split that has mistakes to the worst of them. val comes first."""
    splits = [Path(name).stem for name in evaluated if name == examples_file(Path(name).stem)]
    found = {}
    for split in sorted(splits, key=lambda split: (split != "val", split != "test", split)):
        columns, classes = read_columns(evaluated[examples_file(split)])
        (order, by), shown = rank_mistakes(columns, classes), read_shown(evaluated, split)
        if worst := [_mistake(columns, classes, index, shown.get(index, {})) for index in order[:most]]:
            found[split] = Mistakes(by, worst)
    return found


def _mistake(columns: Columns, classes: list[Any] | None, index: int, shown: Mapping[str, Any]) -> Mistake:
    own = {name: values[index] for name, values in columns.items()}
    where = [str(own["file"])] if "file" in own else []
    where += [f"row {own['row']}"] if "row" in own else []
    facts = {
        name: number(float(own[name]))
        if isinstance(own[name], np.floating)
        else class_name(own[name], classes if name in ("target", "prediction") else None)
        for name in _FACTS
        if name in own
    }
    return Mistake(", ".join(where) or f"index {index}", facts, shown.get("picture"), shown.get("cells", {}))
