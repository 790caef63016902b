"""The table's params, checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from expcore.errors import UserError

MISSING = ("NA", "N/A", "#N/A", "NaN", "null", "?")


def _is_name(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and bool(value.strip()))


def _is_split(value: Any) -> bool:
    return value is None or isinstance(value, str) or (isinstance(value, int | float) and 0 <= value < 1)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _are_names(value: Any) -> bool:
    return all(_is_name(each) for each in _listed(value))


_Rule = tuple[Callable[[Any], bool], str]
_SPLIT: _Rule = (_is_split, "a share of the rows from 0 to below 1, a file's name, or null")
_NAMES: _Rule = (_are_names, "a list of column names")
_RULES: dict[str, _Rule] = {
    "label": (_is_name, "the name of one column"),
    "kind": (lambda value: value in ("auto", "classes", "numbers"), "auto, classes or numbers"),
    "train": (lambda value: value is None or isinstance(value, str), "a file's name, or null"),
    "val": _SPLIT,
    "test": _SPLIT,
    "split_seed": (lambda value: type(value) is int and 0 <= value < 2**32, "a whole number below 2**32"),
    "scale": (lambda value: value in ("columns", "shared", "none", None), "columns, shared or none"),
    "drop": _NAMES,
    "categories": _NAMES,
    "header": (
        lambda value: isinstance(value, bool) or (isinstance(value, list | tuple) and _are_names(value)),
        "true, false or a list of column names",
    ),
    "missing": (
        lambda value: all(type(each) in (str, int, float) for each in _listed(value)),
        'a list of quoted words, such as ["NA", "null"]',
    ),
    "decimal": (lambda value: value in (".", ",", None), '".", "," or null'),
}


@dataclass(frozen=True)
class Form:
    """What a file cannot say about itself."""

    header: bool | tuple[str, ...]
    missing: tuple[str, ...]
    decimal: str | None
    new_rows: bool = False
    """For a trained model, whose params can no longer mend anything."""


@dataclass(frozen=True)
class Options:
    label: str
    kind: str
    train: str | None
    val: float | str
    test: float | str
    split_seed: int
    scale: str
    drop: tuple[str, ...]
    categories: tuple[str, ...]
    form: Form

    @classmethod
    def checked(cls, **given: Any) -> Self:
        for name, (holds, wanted) in _RULES.items():
            if not holds(given[name]):
                raise UserError(f"data.params.{name} is {given[name]!r}. Give {wanted}.")

        def texts(name: str) -> tuple[str, ...]:
            return tuple(str(each) for each in _listed(given[name]))

        header = given["header"] if isinstance(given["header"], bool) else texts("header")
        return cls(
            label=str(given["label"]),
            kind=given["kind"],
            train=given["train"],
            val=given["val"] or 0,
            test=given["test"] or 0,
            split_seed=given["split_seed"],
            scale=given["scale"] or "none",
            drop=texts("drop"),
            categories=texts("categories"),
            form=Form(header, texts("missing"), given["decimal"]),
        )
