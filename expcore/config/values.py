"""Freezes, flattens and compares nested settings, and reads those of a script with their overrides."""

import dataclasses
import inspect
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

from expcore.config.yaml12 import parse_yaml, read_yaml
from expcore.errors import UserError, suggestion
from expcore.util.records import plain

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", list: "a list", dict: "a mapping"}


class Config(Mapping[Any, Any]):
    """Read-only settings: `config.train.lr` or `config["train"]["lr"]`. Lists become tuples."""

    _values: dict[Any, Any]

    def __init__(self, values: Mapping[Any, Any] | None = None) -> None:
        object.__setattr__(self, "_values", {key: _freeze(item) for key, item in (values or {}).items()})

    def __getitem__(self, key: Any) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __getattr__(self, name: str) -> Any:
        values = self.__dict__.get("_values", {})
        if name not in values:
            raise AttributeError(f"The config has no key {name!r}.{suggestion(name, values)}")
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A config cannot change once it is loaded. Give {name} as an override.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and bool(thaw(self) == thaw(other))

    def __repr__(self) -> str:
        return f"Config({thaw(self)!r})"


def _freeze(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Config(value)
    return tuple(map(_freeze, value)) if isinstance(value, list | tuple) else value


def thaw(value: Any) -> Any:
    """Return a copy made of plain dicts and lists."""
    if isinstance(value, Mapping):
        return {key: thaw(item) for key, item in value.items()}
    return [thaw(item) for item in value] if isinstance(value, list | tuple) else value


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Turn `{"a": {"b": 1}}` into `{"a.b": 1}`. Lists stay whole, and empty mappings are left out."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = thaw(value)
    return flat


def diff(*sides: Mapping[Any, Any], by: Callable[[Any], Any] = lambda value: value) -> dict[Any, list[Any]]:
    """Map each key on which the mappings disagree to its value in each, in order of first appearance.

    `diff({"a": 1, "b": 2}, {"b": 2})` is `{"a": [1, None]}`: an absent key counts as None. Values are
    compared by what `by` returns for them.
    """
    rows = {key: [side.get(key) for side in sides] for key in dict.fromkeys(chain(*sides))}
    return {key: row for key, row in rows.items() if any(by(value) != by(row[0]) for value in row[1:])}


def differences(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> list[str]:
    """Return a line such as `train.epochs: 15 -> 30` for each nested value that differs."""
    as_json = partial(json.dumps, ensure_ascii=False)
    changed = diff(flatten(old), flatten(new), by=as_json)
    return [f"{key}: {as_json(was)} -> {as_json(now)}" for key, (was, now) in sorted(changed.items())]


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each scalar with its dotted key, including those in lists."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from leaves(item, f"{key}[{index}]")
    else:
        yield key, value


def load_config(source: Any, overrides: Iterable[str] = ()) -> Config:
    """Read a YAML or JSON file, a mapping, a dataclass, an argparse namespace or a settings module."""
    if isinstance(overrides, str):
        raise UserError(f"overrides must be a list, such as [{overrides!r}].")
    values = {key: _plain(key, value) for key, value in _values(source).items()}
    for override in overrides:
        _apply_override(values, override)
    return Config(values)


def _values(source: Any) -> Mapping[Any, Any]:
    if isinstance(source, str | os.PathLike):
        loaded = read_yaml(Path(source)) or {}
        if not isinstance(loaded, Mapping):
            raise UserError(f"{source} must hold a mapping of keys to values.")
        return loaded
    if source is None or isinstance(source, Mapping):
        return source or {}
    if dataclasses.is_dataclass(source) and not isinstance(source, type):
        return dataclasses.asdict(source)
    if isinstance(source, ModuleType):
        return {
            key: value
            for key, value in vars(source).items()
            if not (key.startswith("_") or key == "annotations" or inspect.ismodule(value) or callable(value))
        }
    if not hasattr(source, "__dict__"):
        raise UserError(f"A config must be a file, a mapping, a namespace or a module, not {source!r}.")
    return dict(vars(source))


def _plain(key: str, value: Any) -> Any:
    if inspect.isroutine(value) or inspect.isclass(value):  # argparse's set_defaults(func=...) gives one.
        return f"{value.__module__}.{value.__qualname__}"
    try:
        return plain(value, strict=False)
    except UserError as error:
        raise UserError(f"The setting {key}: {error}") from None


def _apply_override(values: dict[Any, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"The override {override!r} has no value. Write it as key=value.")
    adding = dotted.startswith("+")
    parts = dotted.removeprefix("+").split(".")
    node: Any = values
    for depth, part in enumerate(parts, 1):
        key: Any = part
        if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            key = int(part)
        elif not isinstance(node, dict):
            raise UserError(f"The override {dotted}: {'.'.join(parts[: depth - 1])} has no part {part!r}.")
        elif part not in node and adding:
            node[part] = {} if depth < len(parts) else None
        elif part not in node:
            raise UserError(
                f"The override {dotted}: there is no key {part!r}.{suggestion(part, node)} "
                f"To add a key, write +{dotted}."
            )
        if depth == len(parts):
            node[key] = _parse_like(text, node[key], dotted)
        node = node[key]


def _parse_like(text: str, old: Any, key: str) -> Any:
    """Parse `text` as a value of the same type as `old`."""
    if isinstance(old, str):
        return text
    new = plain(parse_yaml(text.encode(), f"The override {key}"), strict=False)
    if old is None or new is None or type(new) is type(old):
        return new
    if type(old) is float and type(new) is int:
        return float(new)
    if type(old) is int and type(new) is float and new.is_integer():
        return int(new)
    raise UserError(f"The override {key} must be {_KINDS[type(old)]}, like {old!r}, not {text!r}.")
