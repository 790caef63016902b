"""Picks the examples that a run got most wrong."""

from typing import Any

import numpy as np

from expcore.results.examples import ExampleTable, read_examples
from expcore.results.run_files import Files
from expcore.results.summary.scores import in_order
from expcore.util.text import Table, number

_MOST_ROWS = 10
_SHOWN = ["index", "group", "target", "prediction", "loss"]


def worst_mistakes(evaluated: Files) -> dict[str, Table]:
    paths = {
        name.removeprefix("examples/").removesuffix(".parquet"): path
        for name, path in evaluated.items()
        if name.startswith("examples/")
    }
    tables = {split: _worst(read_examples(paths[split], [*_SHOWN, "accuracy"])) for split in in_order(paths)}
    return {split: table for split, table in tables.items() if table.rows}


def _worst(examples: ExampleTable) -> Table:
    """Order them by their loss, or else by their error. An example of the right class is no mistake."""
    columns, header = examples.columns, [name for name in _SHOWN if name in examples.columns]
    numbers = {
        name: values.astype(np.float64) for name, values in columns.items() if values.dtype.kind in "fiu"
    }
    if "loss" in numbers:
        badness = numbers["loss"]
    elif {"target", "prediction"} <= numbers.keys():
        badness = np.abs(numbers["target"] - numbers["prediction"])
    else:
        return Table(header, [])
    order = np.argsort(-np.nan_to_num(badness, nan=np.inf), kind="stable")
    if "accuracy" in numbers:
        order = order[numbers["accuracy"][order] < 1]

    def cell(name: str, value: Any) -> str:
        if isinstance(value, np.floating):
            return number(float(value))
        is_class = name in ("target", "prediction") and isinstance(value, np.integer)
        return str(
            examples.classes[value]
            if is_class and examples.classes and 0 <= value < len(examples.classes)
            else value
        )

    return Table(header, [[cell(name, columns[name][row]) for name in header] for row in order[:_MOST_ROWS]])
