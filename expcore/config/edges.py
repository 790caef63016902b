"""Finds the keys by which a configuration builds on another, and what a continued run may change."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from expcore.config.values import differences, flatten

TRAINED = "expcore.trained"
INIT_FROM, CONTINUE_FROM = "train.init.from", "train.continue_from"
_OF_THE_LENGTH = ("train.epochs", "train.steps", CONTINUE_FROM, "scheduler.params.")


class Edge(NamedTuple):
    """A key whose value names a parent."""

    key: str
    parent: Any


def find_edges(sections: Mapping[str, Any]) -> list[Edge]:
    """List the edges in a configuration's sections, whether or not their parents exist."""
    train = sections["train"]
    keys = {INIT_FROM: (train["init"] or {}).get("from"), CONTINUE_FROM: train["continue_from"]}
    return [Edge(key, name) for key, name in keys.items() if name is not None] + list(_trained(sections, ""))


def changes_beyond_length(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Describe how two trainings differ, other than in their length and their schedule's arguments."""
    sides = (
        {key: value for key, value in flatten(side).items() if not key.startswith(_OF_THE_LENGTH)}
        for side in (before, after)
    )
    return differences(*sides)


def _trained(value: Any, key: str) -> Iterator[Edge]:
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _trained(item, f"{key}[{index}]")
    elif isinstance(value, Mapping) and value.get("target") == TRAINED:
        params = value.get("params")
        yield Edge(f"{key}.params.name", params.get("name") if isinstance(params, Mapping) else None)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _trained(item, f"{key}.{name}".lstrip("."))
