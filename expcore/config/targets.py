"""Objects from `{target, params}`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from expcore.config.values import thaw
from expcore.errors import UserError, suggestion

_KEYS = ("target", "params", "partial")


def build(spec: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `spec["target"]` with `args`, `spec["params"]` and `kwargs`.

    A value inside `params` that has a `target` is built first. With `partial: true` the target is not
    called, but returned with its arguments bound. Other keys beside `target` are left for the caller.
    """
    if not isinstance(spec, Mapping) or "target" not in spec:
        raise UserError(f"build needs a mapping with a target, such as {{target: torch.nn.ReLU}}: {spec!r}")
    known = {key: item for key, item in spec.items() if "Did you" in suggestion(key, _KEYS)}
    return _build(known, "config", args, kwargs, {})


def call(
    target: str,
    params: Mapping[str, Any],
    key: str,
    *args: Any,
    given: Mapping[str, Any] | None = None,
    offers: Mapping[str, Any] | None = None,
) -> Any:
    """Call the target of the params.yaml section `key`.

    It always gets `args` and `given`. It and the targets inside `params` get each of `offers` that they
    declare, unless their own params give it.
    """
    return _build(
        {"target": target, "params": params}, f"params.yaml: {key}", args, given or {}, offers or {}
    )


def resolve(target: str, where: str) -> Callable[..., Any]:
    """Import a dotted name. An error inside the imported code keeps its traceback."""
    if not isinstance(target, str) or not all(part.isidentifier() for part in target.split(".")):
        raise UserError(
            f"{where}.target must be a dotted import path, such as torch.nn.ReLU, not {target!r}."
        )
    parts = target.split(".")
    failure = f"{where}.target: cannot import {target}:"
    found: Any = None
    for count, part in enumerate(parts, 1):
        name, parent = ".".join(parts[:count]), found
        if parent is not None and hasattr(parent, part):
            found = getattr(parent, part)
            continue
        try:
            found = import_module(name) if parent is None or hasattr(parent, "__path__") else None
        except ModuleNotFoundError as error:
            if error.name != name:
                raise UserError(
                    f"{failure} {name} imports {error.name!r}, which is not installed. Install it."
                ) from error
            found = None
        if found is None and parent is None:
            raise UserError(f"{failure} there is no module {name!r}. Mend the name, or install the package.")
        if found is None:
            known = _public_names(parent)
            raise UserError(
                f"{failure} {'.'.join(parts[: count - 1])} has no {part!r}.{suggestion(part, known)}"
            )
    if not callable(found):
        raise UserError(f"{where}.target: {target} is not a class or a function. Name one inside it.")
    return found  # type: ignore[no-any-return]


def declares(function: Callable[..., Any], name: str) -> bool:
    signature = _signature(function)
    return signature is not None and name in _named(signature)


def unknown_argument(where: str, target: str, name: str, known: Sequence[str]) -> UserError:
    mistake = f"{where}.params.{name}: {target} takes no argument {name!r}.{suggestion(name, known)}"
    file, _, section = where.rpartition(" ")
    if not file:  # a script's own config, which DVC does not set
        return UserError(mistake)
    return UserError(
        f"{mistake} If you changed the target with -S, note that -S merges, so the old params stay: "
        f"drop this one with -S '~{section}.params.{name}'."
    )


def _public_names(parent: Any) -> list[str]:
    import pkgutil

    modules = [module.name for module in pkgutil.iter_modules(getattr(parent, "__path__", []))]
    return sorted({name for name in [*dir(parent), *modules] if not name.startswith("_")})


def _build(
    spec: Mapping[str, Any],
    where: str,
    args: Sequence[Any],
    given: Mapping[str, Any],
    offers: Mapping[str, Any],
) -> Any:
    for key in spec:
        if key not in _KEYS:
            raise UserError(f"{where}.{key} is no key of a target.{suggestion(key, _KEYS)}")
    params = spec.get("params") or {}
    if not isinstance(params, Mapping):
        raise UserError(f"{where}.params must be a mapping of names to values, not {params!r}.")
    function = resolve(spec["target"], where)
    signature = _signature(function)
    offered: dict[str, Any] = {}
    if signature is not None:
        free = _named(signature, skip=len(args))
        offered = {name: offers[name] for name in free if name in offers and name not in params}
        _check_arguments(signature, spec, where, args, {**offered, **given})
    arguments = {**offered, **_build_inside(params, f"{where}.params", offers), **given}
    if spec.get("partial"):
        return functools.partial(function, *args, **arguments)
    try:
        return function(*args, **arguments)
    except TypeError as error:
        # A target that passes **kwargs on to its base class shows a wrong argument only now.
        for name in params:
            if f"unexpected keyword argument '{name}'" in str(error):
                raise unknown_argument(where, spec["target"], name, []) from error
        raise


def _build_inside(value: Any, where: str, offers: Mapping[str, Any], *, top: bool = True) -> Any:
    if isinstance(value, Mapping):
        if "target" in value and not top:
            return _build(value, where, (), {}, offers)
        # Sorted, because building draws random numbers, and DVC sees no change when keys are reordered.
        built = {
            key: _build_inside(value[key], f"{where}.{key}", offers, top=False)
            for key in sorted(value, key=str)
        }
        return {key: built[key] for key in value}
    if isinstance(value, list | tuple):
        return [
            _build_inside(item, f"{where}[{index}]", offers, top=False) for index, item in enumerate(value)
        ]
    return thaw(value)


def _check_arguments(
    signature: inspect.Signature,
    spec: Mapping[str, Any],
    where: str,
    args: Sequence[Any],
    given: Mapping[str, Any],
) -> None:
    params = spec.get("params") or {}
    free = _named(signature, skip=len(args))
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    for name in params:
        if name not in free and not takes_any:
            raise unknown_argument(where, spec["target"], name, [each for each in free if each not in given])
    try:
        (signature.bind_partial if spec.get("partial") else signature.bind)(*args, **{**params, **given})
    except TypeError as error:
        call = ", ".join(
            [*(f"<{type(arg).__name__}>" for arg in args), *(f"{name}=..." for name in {**given, **params})]
        )
        raise UserError(
            f"{where}: cannot call {spec['target']}({call}): {error}. Mend its params or its signature."
        ) from None


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # some built-ins have none
        return None


def _named(signature: inspect.Signature, skip: int = 0) -> list[str]:
    """The arguments that can be given by name, once `skip` are given by position."""
    return [
        each.name
        for index, each in enumerate(signature.parameters.values())
        if each.kind is each.KEYWORD_ONLY or (each.kind is each.POSITIONAL_OR_KEYWORD and index >= skip)
    ]
