"""Places a configuration on the axes of `presets`, also on those that its `use` does not name."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from expcore.config.params import validate, variant_params
from expcore.config.schema import Params
from expcore.config.values import diff, flatten, thaw
from expcore.config.variants import BASE, SECTIONS, merge_variant
from expcore.errors import UserError

_Flat = dict[str, Any]


@dataclass(frozen=True)
class Position:
    """Where a configuration lies in the grid of presets. It is empty if there are none."""

    axes: Mapping[str, str | None] = field(default_factory=dict)
    """The preset on each axis, or None if none describes the configuration."""
    own_changes: Sequence[str] = ()
    """The dotted keys in which it differs from what those presets give."""


def position_of(base: Params, variant: str) -> Position:
    """Take each axis from the variant's `use`, or else from the preset that gives the values that it has."""
    if not base.presets:
        return Position()
    use = {} if variant == BASE else dict(base.variants[variant].get("use") or {})
    params = _flat(base if variant == BASE else variant_params(base, variant))
    used = [base.presets[axis][name] for axis, name in use.items()]
    start = _merged(base, used)
    axes, explained = {}, [start]
    for axis, presets in base.presets.items():
        axes[axis] = use.get(axis)
        # Presets of two axes may set the same key, and then their order counts.
        for is_last in (True, False):
            if axes[axis] is None:
                options = {
                    name: _merged(base, [*used, changes] if is_last else [changes, *used])
                    for name, changes in presets.items()
                }
                axes[axis] = name = _describing(params, start, options)
                explained += [options[name]] if name else []
    changed = [diff(params, other) for other in explained]
    own = [key for key in changed[0] if all(key in keys for keys in changed)]
    return Position(axes, [key for key in own if key.partition(".")[0] in SECTIONS])


def _describing(params: _Flat, start: _Flat, options: Mapping[str, _Flat]) -> str | None:
    """Name the closest option that agrees with `params` on every key that any option changes in `start`."""
    valid = {name: option for name, option in options.items() if option}
    keys = [key for key in diff(start, *valid.values()) if key.partition(".")[0] in SECTIONS]
    if "data.path" in keys:  # A dataset stays itself under other settings than those that come with it.
        keys = [key for key in keys if key.startswith("data.")]
    differing = {name: diff(params, option).keys() for name, option in valid.items()}
    agreeing = [name for name in valid if differing[name].isdisjoint(keys)]
    return min(agreeing, key=lambda name: len(differing[name]), default=None)


def _merged(base: Params, layers: Sequence[Mapping[str, Any]]) -> _Flat:
    """Merge presets over the base. The result is empty if they make no valid configuration by themselves."""
    merged = base.model_dump(exclude={"variants", "presets"})
    for changes in layers:
        merged = merge_variant(merged, thaw(changes))
    with suppress(UserError):
        return _flat(validate(Params, merged, "params.yaml"))
    return {}


def _flat(params: Params) -> _Flat:
    return flatten(params.model_dump(exclude={"variants", "presets"}))
