"""Validates the table's options, which params.yaml gives under data.params."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from expcore.config.schema import Section

MISSING = ("NA", "N/A", "#N/A", "NaN", "null", "?")


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


# A name or a marker may be written as a number, and is kept as text.
Name = Annotated[
    str, BeforeValidator(lambda name: str(name) if type(name) is int else name), Field(pattern=r"\S")
]
Marker = Annotated[
    str, BeforeValidator(lambda marker: str(marker) if type(marker) in (int, float) else marker)
]
Names = Annotated[list[Name], BeforeValidator(_listed), Field(description="a list of column names")]
Split = Annotated[
    Annotated[float, Field(ge=0, lt=1)] | str,
    BeforeValidator(lambda value: 0 if value in (None, False, "") else value),
    Field(description="a share of the rows from 0 to below 1, a file's name, or null"),
]


class TableOptions(Section):
    model_config = ConfigDict(alias_generator=lambda name: f"data.params.{name}")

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


@dataclass(frozen=True)
class Form:
    """The options that say how a file is written."""

    header: bool | list[str]
    missing: list[str]
    decimal: str | None
    trained_mark: str | None = None
    """The training file's decimal mark settles numbers that read both ways."""
    trained_delimiter: str | None = None
    new_rows: bool = False
    """The rows are for a trained model: an empty one counts, and no message suggests a change to params."""
