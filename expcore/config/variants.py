"""Merges each variant of params.yaml over the base configuration."""

import re
from collections.abc import Mapping
from typing import Any

from expcore.errors import UserError, suggestion

BASE = "base"
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
"""A variant's name. It goes into paths, stage names and a command, and `-S` cannot reach one with a dot."""
SECTIONS = ("data", "model", "task", "optimizer", "scheduler", "train", "evaluate")

# These keys of a section do not belong to its target, so they outlast a change of it.
_KEPT = {"data": ("path", "folds"), "evaluate": ("path", "batch_size")}


def check_variants(variants: Mapping[Any, Any]) -> None:
    """Refuse a bad name, or a section that no variant may change."""
    seen: dict[str, str] = {}
    for name, changes in variants.items():
        if not isinstance(name, str):
            raise UserError(f'params.yaml: variants: the name {name} must be text. Quote it: "{name}".')
        if not NAME.fullmatch(name):
            raise UserError(
                f"params.yaml: variants: {name[:80]!r} cannot be a name. Use up to 64 letters, digits, - "
                "and _, and begin with a letter or a digit."
            )
        if name.lower() == BASE:
            raise UserError(f"params.yaml: variants.{name}: {BASE} names the base itself. Use another name.")
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise UserError(
                f"params.yaml: variants.{name} and variants.{other} would share a folder on macOS and "
                "Windows. Rename one."
            )
        if not isinstance(changes, Mapping):
            raise UserError(
                f"params.yaml: variants.{name} must be a mapping, such as {{train: {{epochs: 30}}}}."
            )
        for key in changes:
            if key not in SECTIONS:
                raise UserError(f"params.yaml: variants.{name}.{key}: {_why_not(str(key))}")


def merge_variant(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for section, value in changes.items():
        merged[section] = _merge(base.get(section), value, _KEPT.get(section, ()))
    if isinstance(train := changes.get("train"), Mapping):
        for given, other in (("steps", "epochs"), ("epochs", "steps")):
            if train.get(given) is not None and other not in train:
                merged["train"][other] = None
    return merged


def _merge(old: Any, new: Any, kept: tuple[str, ...] = ()) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return dict(new) if isinstance(new, Mapping) else new
    if "target" in new and new["target"] != old.get("target"):
        old = {key: old[key] for key in kept if key in old}
    return {**old, **{key: _merge(old.get(key), value) for key, value in new.items()}}


def _why_not(key: str) -> str:
    """Explain why a variant cannot have this key."""
    if key.partition(".")[0] in SECTIONS:
        nested = "VALUE"
        for part in reversed(key.split(".")):
            nested = f"{{{part}: {nested}}}"
        return f"a variant takes no dotted keys. Write {nested}."
    if key in ("seeds", "code", "runtime", "verify", "variants"):
        return f"all variants share {key}. Set it at the top level."
    return f"there is no such section.{suggestion(key, SECTIONS)}"
