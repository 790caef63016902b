"""Fills in the keys that a stored config leaves out.

A plan omits these keys at these values, and older runs and results lack them altogether. So a new key of
params.yaml gets a line here, with the value that runs had before it existed, and then retrains nothing. The
values are part of the stored formats, and stay as they are when a default changes.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from expcore.config.values import thaw

OMITTED = {
    "data.folds": None,
    "train.ema.warmup": False,
    "train.track_code": "folder",
    "train.portable": False,
    "train.tf32": None,
    "train.save": "all",
    "train.shuffle_buffer": None,
}


def filled(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a stored config with every key."""
    copy = thaw(config)
    for section, key, value in _places(copy):
        section.setdefault(key, value)
    return dict(copy)


def filled_flat(params: Mapping[str, Any]) -> dict[str, Any]:
    """Do the same for a mapping of dotted keys."""
    sections = {key.rpartition(".")[0] for key in params}
    absent = {key: value for key, value in OMITTED.items() if key not in params}
    return {**params, **{key: value for key, value in absent.items() if key.rpartition(".")[0] in sections}}


def shortened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy without the keys that `filled` would put back."""
    copy = thaw(config)
    for section, key, value in _places(copy):
        if key in section and section[key] == value:
            del section[key]
    return dict(copy)


def _places(config: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Yield the section, name and value of each omitted key whose section the config has."""
    for dotted, value in OMITTED.items():
        *parents, key = dotted.split(".")
        section: Any = config
        for name in parents:
            section = section.get(name) if isinstance(section, dict) else None
        if isinstance(section, dict):
            yield section, key, value
