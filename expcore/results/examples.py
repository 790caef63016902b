"""Reads the per-example outputs that evaluation saved."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from expcore.util.records import check_format


@dataclass(frozen=True)
class ExampleTable:
    columns: Mapping[str, NDArray[Any]]
    classes: list[Any] | None


def read_examples(path: Path, names: list[str]) -> ExampleTable:
    """Read those of the named columns that the file has."""
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        about = check_format(json.loads(file.schema_arrow.metadata[b"expcore"]), 1, path)
        table = file.read([name for name in dict.fromkeys(names) if name in file.schema_arrow.names])
    return ExampleTable({name: table[name].to_numpy() for name in table.column_names}, about["classes"])
