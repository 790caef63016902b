"""Checks the variants and presets of params.yaml, and merges each variant over the base configuration."""

import re
from collections.abc import Mapping
from typing import Any

from expcore.errors import UserError, suggestion

BASE = "base"
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
"""A variant's name. It goes into paths, stage names and a command, and `-S` cannot reach one with a dot."""
SECTIONS = ("data", "model", "task", "optimizer", "scheduler", "train", "evaluate")
_KEYS = (*SECTIONS, "runtime", "seeds")
"""The keys that a variant or a preset may change."""

# These keys of a section do not belong to its target, so they outlast a change of it.
_KEPT = {
    "data": ("path", "folds"),
    "evaluate": ("path", "batch_size", "data"),
    r"evaluate\.data\.[^.]+": ("path",),
}


def check_variants(variants: Mapping[Any, Any]) -> None:
    """Refuse a bad name, or a section that no variant may change."""
    seen: dict[str, str] = {}
    for name, changes in variants.items():
        _check_name("variants", name)
        if name.lower() == BASE:
            raise UserError(f"params.yaml: variants.{name}: {BASE} names the base itself. Use another name.")
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise UserError(
                f"params.yaml: variants.{name} and variants.{other} would share a folder on macOS and "
                "Windows. Rename one."
            )
        _check_changes(f"variants.{name}", changes, (*_KEYS, "use"))


def check_presets(presets: Mapping[Any, Any]) -> None:
    for axis, choices in presets.items():
        _check_name("presets", axis)
        if not isinstance(choices, Mapping):
            raise UserError(
                f"params.yaml: presets.{axis} must map names to changes, such as {{long: {{train: "
                "{epochs: 30}}}."
            )
        for name, changes in choices.items():
            _check_name(f"presets.{axis}", name)
            _check_changes(f"presets.{axis}.{name}", changes, _KEYS)


def variant_layers(
    name: str, variants: Mapping[str, Any], presets: Mapping[str, Any]
) -> dict[str, Mapping[str, Any]]:
    """Map the key of each preset that a variant uses, and then its own key, to the changes there."""
    changes, where = dict(variants[name]), f"params.yaml: variants.{name}.use"
    if not isinstance(use := changes.pop("use", None) or {}, Mapping):
        raise UserError(f"{where} must map axes of presets to names, such as {{dataset: digits}}.")
    layers = {}
    for axis, choice in use.items():
        if axis not in presets:
            raise UserError(f"{where}: presets has no axis {axis!r}.{suggestion(axis, presets)}")
        if not isinstance(choice, str) or choice not in presets[axis]:
            raise UserError(
                f"{where}.{axis}: presets.{axis} has no {choice!r}.{suggestion(choice, presets[axis])}"
            )
        layers[f"presets.{axis}.{choice}"] = presets[axis][choice]
    return layers | {f"variants.{name}": changes}


def merge_variant(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for section, value in changes.items():
        merged[section] = _merge(base.get(section), value, section)
    if isinstance(train := changes.get("train"), Mapping):
        _clear_alternative(merged["train"], train, "steps", "epochs")
        if isinstance(init := train.get("init"), Mapping):
            _clear_alternative(merged["train"]["init"], init, "path", "from")
    return merged


def _clear_alternative(merged: dict[str, Any], changes: Mapping[str, Any], *keys: str) -> None:
    """Clear one of two keys that exclude each other, if `changes` sets only the other."""
    for given, other in (keys, reversed(keys)):
        if changes.get(given) is not None and other not in changes:
            merged[other] = None


def _merge(old: Any, new: Any, where: str) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return dict(new) if isinstance(new, Mapping) else new
    if "target" in new and new["target"] != old.get("target"):
        kept = next((keys for pattern, keys in _KEPT.items() if re.fullmatch(pattern, where)), ())
        old = {key: old[key] for key in kept if key in old}
    return {**old, **{key: _merge(old.get(key), value, f"{where}.{key}") for key, value in new.items()}}


def _check_name(key: str, name: Any) -> None:
    if not isinstance(name, str):
        raise UserError(f'params.yaml: {key}: the name {name} must be text. Quote it: "{name}".')
    if not NAME.fullmatch(name):
        raise UserError(
            f"params.yaml: {key}: {name[:80]!r} cannot be a name. Use up to 64 letters, digits, - and _, and "
            "begin with a letter or a digit."
        )


def _check_changes(key: str, changes: Any, allowed: tuple[str, ...]) -> None:
    if not isinstance(changes, Mapping):
        raise UserError(f"params.yaml: {key} must be a mapping, such as {{train: {{epochs: 30}}}}, or {{}}.")
    for name in changes:
        if name not in allowed:
            raise UserError(f"params.yaml: {key}.{name}: {_why_not(str(name), allowed)}")


def _why_not(key: str, allowed: tuple[str, ...]) -> str:
    """Explain why a variant or a preset cannot have this key."""
    if key.partition(".")[0] in allowed:
        nested = "VALUE"
        for part in reversed(key.split(".")):
            nested = f"{{{part}: {nested}}}"
        return f"dotted keys do not work here. Write {nested}."
    if key in ("code", "verify", "variants", "presets"):
        return f"all variants share {key}. Set it at the top level."
    if key == "use":
        return "a preset cannot use another. List both under the variant's `use`."
    return f"there is no such section.{suggestion(key, allowed)}"
