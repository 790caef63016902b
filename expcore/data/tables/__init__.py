"""The built-in table reader: its public functions and their options.

A file becomes a sheet of text cells, and its columns become tensors. Arrow is imported late, because every
data function imports this module.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, field_validator
from torch import Tensor

from expcore.config.params import validate
from expcore.config.schema import Section
from expcore.data.datasets import Data

if TYPE_CHECKING:
    from pandas import DataFrame

MISSING = ("NA", "N/A", "#N/A", "NaN", "null", "?")

# A name or a marker may be written as a number, and is kept as text.
Name = Annotated[
    str, BeforeValidator(lambda name: str(name) if type(name) is int else name), Field(pattern=r"\S")
]
Marker = Annotated[
    str, BeforeValidator(lambda marker: str(marker) if type(marker) in (int, float) else marker)
]
Split = Annotated[
    Annotated[float, Field(ge=0, lt=1)] | str,
    BeforeValidator(lambda value: 0 if value in (None, False, "") else value),
    Field(description="a share of the rows from 0 to below 1, a file's name, or null"),
]


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


Names = Annotated[list[Name], BeforeValidator(_listed), Field(description="a list of column names")]


class TableOptions(Section):
    """The validated arguments of `table`, which params.yaml gives under data.params."""

    label: Name = Field(description="the name of one column")
    kind: Literal["auto", "classes", "numbers"] = Field(description="auto, classes or numbers")
    train: str | None = Field(description="a file's name, or null")
    val: Split
    test: Split
    split_seed: int = Field(ge=0, lt=2**32, description="a whole number below 2**32")
    scale: Literal["columns", "shared", "none"] | None = Field(description="columns, shared or none")
    drop: Names
    categories: Names
    keep: Names
    header: bool | Annotated[list[Name], Field(strict=False)] = Field(
        description="true, false or a list of column names"
    )
    missing: Annotated[list[Marker], BeforeValidator(_listed)] = Field(
        description='a list of quoted words, such as ["NA", "null"]'
    )
    decimal: Literal[".", ","] | None = Field(description='".", "," or null')
    group: Name | Literal[False] | None = Field(description="the name of one column, false or null")
    copies: bool | None = Field(description="true, false or null")
    time: Name | None = Field(description="the name of one column, or null")
    fold: Annotated[int, Field(ge=0)] | None = Field(description="a whole number below folds")
    folds: Annotated[int, Field(ge=2)] | None = Field(description="a whole number from 2 up")

    @field_validator("*", mode="wrap")
    @classmethod
    def _explain(cls, value: Any, validate: Any, info: Any) -> Any:
        """Give one message for an option, where pydantic gives one for each member of a union."""
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"is {value!r}. Give {cls.model_fields[info.field_name].description}") from None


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
    """Read a CSV, Parquet or Excel file as `(inputs, target)` examples. See docs/data.md.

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

    The label contains classes if it is text, or whole numbers with at most 20 different values and at least
    twice as many rows. Every class keeps a row for training. Classes such as `cat` and `Cat.` are refused,
    unless the label is in `categories`.

    A column is:
    - numbers, if at least half of its cells, or of its different values, look like numbers. Any other cell is
      then an error. "columns" keeps it within 10 deviations: it widens the deviation until the training rows
      fit, clips other rows, and makes a constant 0.
    - codes, and so text, if a tenth of its cells and five different values are like `PC 17599` or `10.0.0.1`,
      and its numbers are all plain digits.
    - an identifier, if it is text with over 10 different values, and over half as many as rows.
    - a row counter, if it has whole numbers that go up or down by one, also if shuffled, or mostly different
      ones under a name such as `index` or `order_id`. Columns named like `year` or `age`, and counts that
      start below 0 or from 10 to 99, are measurements unless they have a name such as `sample` or `no`.
    - a group, if its values repeat across splits, and it has a name such as `patient_id`, or a label of its
      own for each of ten or more values.

    Equal rows are no copies if the n rows have at most 2 * sqrt(n) kinds, if shuffling each column gives half
    as many repeats, or if one row makes up a tenth of the table.

    All of these forms give the same tensors:
    - UTF-8 with or without a BOM, UTF-16, UTF-32 with a BOM, and Windows-1252, with any line ends.
    - Commas, semicolons, tabs, bars, or else spaces. Lines that differ in their number of cells are then cut
      by position, with `pandas.read_fwf`.
    - A title within 100 lines above the header, empty rows, spaces around cells, and quotes.
    - `1234.5`, `1,234.5`, `1.234,5`, `1 234,5`, `1.2345e3` and `$1,234.50`. `12%` is 0.12.
    - A workbook's first visible sheet that names the label, or else the first with any cells. A formula gives
      its saved value. An error, and all but the first of merged cells, are missing.

    A ragged row, a stray quote, repeated column names, a last row of totals, infinity, and mixed decimal
    marks or currencies are errors. Decimal commas take about three times as long to read, and each column
    costs about 1 ms.
    """
    given = {name: value for name, value in locals().items() if name != "path"}
    from expcore.data.tables.reader import read_data

    return read_data(Path(path), validate(TableOptions, given, "expcore.data.table", prefix="data.params."))


def table_inputs(
    rows: Path | str | DataFrame, info: Mapping[str, Any], *, decimal: str | None = None
) -> Tensor:
    """Encode new rows, from a file or a dataframe, with the columns and scaling that `info` records.

    A category is also found under another program's spelling, such as `7.0` for `007` or `1` for `true`.
    Numbers that all read both ways take the training file's decimal mark. They are refused if it had none, or
    if the new delimiter speaks against it.
    """
    from expcore.data.tables.reader import read_inputs

    return read_inputs(rows, info, decimal)
