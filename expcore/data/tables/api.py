"""Defines the public functions. They import Arrow late, because every data function imports this module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from expcore.config.params import validate
from expcore.data.datasets import Data
from expcore.data.tables.options import MISSING, TableOptions

if TYPE_CHECKING:
    from pandas import DataFrame


def table(
    path: Path | str,
    *,
    label: str | int,
    kind: str = "auto",
    train: str | None = None,
    val: float | str | None = 0.15,
    test: float | str | None = 0.2,
    split_seed: int = 0,
    scale: str | None = "columns",
    drop: Sequence[str | int] = (),
    categories: Sequence[str | int] = (),
    keep: Sequence[str | int] = (),
    header: bool | Sequence[str] = True,
    missing: Sequence[str | float] = MISSING,
    decimal: str | None = None,
    group: str | int | None = None,
    copies: bool | None = None,
    time: str | int | None = None,
    fold: int | None = None,
    folds: int | None = None,
) -> Data:
    """Read a CSV, Parquet or Excel file as `(inputs, target)` examples. docs/tables.md has the rules.

    Args:
        label: The column to predict.
        kind: Whether the label holds "classes" or "numbers".
        train: The training file, where `path` is a folder.
        val, test: A share of the rows, a file in the folder, or None.
        scale: "columns" standardises each column of numbers, "shared" all of them as one, "none" none.
        drop: Columns to leave out.
        categories: Columns to one-hot encode even if they hold numbers or dates.
        keep: Columns that are inputs even if they count the rows, such as consecutive days.
        header: False numbers the columns from 1, and a list names them.
        missing: The words that mean the same as an empty cell.
        decimal: "." or ",", for a file that does not show which it uses.
        group: A column whose rows stay in one split, such as a patient's. False says that there is none.
        copies: Whether rows with equal inputs are copies. By default they are if chance cannot explain them.
        time: A column by which train comes before val, and val before test.
        fold, folds: The test split is this one of so many folds. data.folds gives each run its own.
    """
    given = {f"data.params.{name}": value for name, value in locals().items() if name != "path"}
    from expcore.data.tables.reader import read_data

    return read_data(Path(path), validate(TableOptions, given, "expcore.data.table"))


def table_inputs(
    rows: Path | str | DataFrame, info: Mapping[str, Any], *, decimal: str | None = None
) -> Tensor:
    """Encode new rows, from a file or a dataframe, with the columns and scaling that `info` records."""
    from expcore.data.tables.new_rows import read_inputs

    return read_inputs(rows, info, decimal)
