"""Finds the mappings in params.yaml whose order a target can see. DVC takes a new order for no change."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

KeyOrders = dict[str, list[str]]
"""This maps the dotted key of each mapping to the order of its keys."""


def key_orders(sections: Mapping[str, Any], takes_kwargs: Callable[[str], bool]) -> KeyOrders:
    """A target sees the order of a mapping among its params, and that of its params if it takes **kwargs."""

    def visit(value: Any, key: str, *, is_argument: bool) -> Iterator[tuple[str, list[str]]]:
        if isinstance(value, list | tuple):
            for index, item in enumerate(value):
                yield from visit(item, f"{key}[{index}]", is_argument=is_argument)
        elif isinstance(value, Mapping):
            is_seen = is_argument
            if value.get("target") and isinstance(arguments := value.get("params") or {}, Mapping):
                is_seen = len(arguments) > 1 and takes_kwargs(value["target"])
                value, key, is_argument = arguments, f"{key}.params", True
            if is_seen and len(value) > 1:
                yield key, [str(name) for name in value]
            for name, item in value.items():
                yield from visit(item, f"{key}.{name}".lstrip("."), is_argument=is_argument)

    return dict(visit(sections, "", is_argument=False))


def reordered(then: Mapping[str, list[str]], sections: Mapping[str, Any]) -> list[str]:
    """List the mappings whose keys `sections` gives in another order. Added and removed keys do not count."""
    now = key_orders(sections, lambda target: True)
    return [
        key
        for key, old in then.items()
        if [name for name in old if name in now.get(key, ())]
        != [name for name in now.get(key, ()) if name in old]
    ]
