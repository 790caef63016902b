"""Builds objects from `{target, params}` mappings, and finds the orders of keys that a target can see."""

import functools
import inspect
import math
import pkgutil
import traceback
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from expcore.config.values import flatten, leaves, thaw
from expcore.errors import UserError, closest, suggestion

_KEYS = ("target", "params", "partial")

KeyOrders = dict[str, list[str]]
"""The order of each mapping's keys, by the mapping's dotted key."""


def build(spec: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `spec["target"]` with `args`, `spec["params"]` and `kwargs`.

    A value inside `params` that has a `target` is built first. With `partial: true` the target is not
    called, but returned with its arguments bound. Other keys beside `target` are left for the caller,
    unless they look like a slip for `params` or `partial`.

    Example: `build({"target": "torch.nn.Linear", "params": {"out_features": 2}}, 8)` is `Linear(8, 2)`.
    """
    if not isinstance(spec, Mapping) or "target" not in spec:
        raise UserError(f"build needs a mapping with a target, such as {{target: torch.nn.ReLU}}: {spec!r}")
    ours = [key for key in spec if key in ("target", "args") or closest(key, ("params", "partial"), 0.75)]
    return _Builder("", {}).build({key: spec[key] for key in ours}, "config", args, kwargs)


def call(
    target: str,
    params: Mapping[str, Any],
    key: str,
    *args: Any,
    given: Mapping[str, Any] | None = None,
    offers: Mapping[str, Any] | None = None,
    file: str = "params.yaml",
) -> Any:
    """Call the target of the params.yaml section `key`.

    It always gets `args` and `given`. It and the targets inside `params` get each of `offers` that they
    declare, unless their own params give it.
    """
    builder = _Builder(f"{file}: ", offers or {})
    return builder.build({"target": target, "params": params}, key, args, given or {})


def resolve(target: str, where: str) -> Callable[..., Any]:
    """Import a dotted name. An error inside the imported code keeps its traceback."""
    if not isinstance(target, str) or not all(part.isidentifier() for part in target.split(".")):
        raise UserError(
            f"{where}.target must be a dotted import path, such as torch.nn.ReLU, not {target!r}."
        )
    failure = f"{where}.target: cannot import {target}:"
    name, *parts = target.split(".")
    found = _import(name, failure)
    if found is None:
        raise UserError(f"{failure} there is no module {name!r}. Fix the name, or install the package.")
    for part in parts:
        parent, found = found, getattr(found, part, None)
        if found is None and hasattr(parent, "__path__"):
            found = _import(f"{name}.{part}", failure)
        if found is None:
            raise UserError(f"{failure} {name} has no {part!r}.{suggestion(part, _public_names(parent))}")
        name += f".{part}"
    if not callable(found):
        raise UserError(f"{where}.target: {target} is not a class or a function. Name one inside it.")
    return found  # type: ignore[no-any-return]


def named_targets(config: Mapping[str, Any]) -> list[str]:
    """List the dotted name of every target in a config, at any depth."""
    return [value for key, value in leaves(config) if key.endswith("target") and isinstance(value, str)]


def call_sites(value: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the name and the params of every target in a section, at any depth."""
    if isinstance(value, Mapping) and "target" in value:
        yield value["target"], value.get("params") or {}
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from call_sites(item)


def declares(function: Callable[..., Any], name: str) -> bool:
    """Tell whether a function has an argument of this name."""
    signature = _signature(function)
    return signature is not None and name in _named(signature)


def takes_kwargs(target: str) -> bool:
    """Tell whether a target may take **kwargs."""
    try:
        signature = _signature(resolve(target, ""))
    except UserError:  # A user's own loop need not build every section.
        return False
    return signature is None or _takes_any(signature)


def default_arguments(sections: Mapping[str, Any], skip: Container[str]) -> dict[str, Any]:
    """Map the dotted key of each argument of the targets in `sections` to its default, if that is plain."""
    flat, defaults = flatten(sections), {}
    for key, target in flat.items():
        section, _, last = key.rpartition(".")
        is_argument = section.endswith(".params") and f"{section.removesuffix('.params')}.target" in flat
        # Whoever calls a partial target may give it more arguments.
        if last == "target" and not (is_argument or flat.get(f"{section}.partial")):
            with suppress(UserError):  # A user's own loop need not build every section.
                signature = _signature(resolve(target, ""))
                for name, argument in signature.parameters.items() if signature else ():
                    if name not in skip and _is_plain(argument.default):
                        defaults[f"{section}.params.{name}"] = thaw(argument.default)
    return defaults


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return math.isfinite(value) if type(value) is float else value is None or type(value) in (bool, int, str)


def unknown_argument(where: str, target: str, name: str, known: Sequence[str], key: str = "") -> UserError:
    """Describe an argument that `target` lacks. `key` is its section of params.yaml, if it has one."""
    message = f"{where}.params.{name}: {target} takes no argument {name!r}.{suggestion(name, known)}"
    if key:
        message += (
            " If you changed the target with -S, note that -S merges, so the old params stay: "
            f"drop this one with -S '~{key}.params.{name}'."
        )
    return UserError(message)


def _import(name: str, failure: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name == name:
            return None
        raise UserError(f"{failure} {name} imports {error.name!r}, {_why_absent(str(error.name))}") from error


def _why_absent(module: str) -> str:
    top = module.partition(".")[0]
    moved = [path for pattern in (f"[!.]*/{top}.py", f"[!.]*/{top}/*.py") for path in Path().glob(pattern)]
    if Path(top).is_dir() and top != module:
        return f"which {top}/ does not hold. Fix that import."
    if not moved:
        return "which is not installed. Install it."
    path = "/".join(moved[0].parts[:2])
    return (
        f"which is {path}. Import it as {moved[0].parts[0]}.{module}. Or move it back to the top of the "
        "project, and list it under the deps of prepare-run in dvc.yaml."
    )


def _public_names(parent: Any) -> list[str]:
    modules = [module.name for module in pkgutil.iter_modules(getattr(parent, "__path__", []))]
    return sorted({name for name in [*dir(parent), *modules] if not name.startswith("_")})


class _Builder:
    """Builds a target and those nested in it. `file` starts each message, and a script's config has none."""

    def __init__(self, file: str, offers: Mapping[str, Any]) -> None:
        self.file, self.offers = file, offers

    def build(self, spec: Mapping[str, Any], key: str, args: Sequence[Any], given: Mapping[str, Any]) -> Any:
        where, target, params = self.file + key, spec["target"], spec.get("params") or {}
        for name in spec:
            if name not in _KEYS:
                raise UserError(f"{where}.{name} is no key of a target.{suggestion(name, _KEYS)}")
        if not isinstance(params, Mapping):
            raise UserError(f"{where}.params must be a mapping of names to values, not {params!r}.")
        function = resolve(target, where)
        unknown = functools.partial(unknown_argument, where, target, key=key if self.file else "")
        offered: dict[str, Any] = {}
        if (signature := _signature(function)) is not None:
            free = _named(signature, skip=len(args))
            offered = {name: self.offers[name] for name in free if name in self.offers and name not in params}
            for name in params:
                if name not in free and not _takes_any(signature):
                    raise unknown(name, [known for known in free if known not in {**offered, **given}])
            bind = signature.bind_partial if spec.get("partial") else signature.bind
            _check_call(bind, target, where, args, {**offered, **given, **params})
        arguments = {**offered, **self._build_values(params, f"{key}.params"), **given}
        if spec.get("partial"):
            return functools.partial(function, *args, **arguments)
        try:
            return function(*args, **arguments)
        except TypeError as error:
            if rejected := [name for name in _rejected_by_bases(function, error) if name in params]:
                raise unknown(rejected[0], []) from error
            raise

    def _build_values(self, values: Mapping[Any, Any], key: str) -> dict[Any, Any]:
        # Keys are sorted because building uses random numbers, and DVC sees no change in their order.
        built = {name: self._build_value(values[name], f"{key}.{name}") for name in sorted(values, key=str)}
        return {name: built[name] for name in values}

    def _build_value(self, value: Any, key: str) -> Any:
        if isinstance(value, Mapping):
            return self.build(value, key, (), {}) if "target" in value else self._build_values(value, key)
        if isinstance(value, list | tuple):
            return [self._build_value(item, f"{key}[{index}]") for index, item in enumerate(value)]
        return value


def _check_call(bind: Callable[..., Any], target: str, where: str, args: Sequence[Any], kwargs: Any) -> None:
    try:
        bind(*args, **kwargs)
    except TypeError as error:
        shown = [*(f"<{type(arg).__name__}>" for arg in args), *(f"{name}=..." for name in kwargs)]
        call = f"{target}({', '.join(shown)})"
        raise UserError(f"{where}: cannot call {call}: {error}. Fix its params or its signature.") from None


def _rejected_by_bases(function: Callable[..., Any], error: TypeError) -> list[str]:
    """Return the `**kwargs` that a class was passing to its bases when it failed, and that none declares."""
    if not inspect.isclass(function) or function.__bases__ == (object,):
        return []
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    _, _, kwargs, variables = inspect.getargvalues(frame)
    instance = variables.get("self")
    # An object with attributes may be past its base's __init__, and then the error is its own bug.
    if kwargs is None or not isinstance(instance, function) or getattr(instance, "__dict__", None):
        return []
    constructors = [vars(base)["__init__"] for base in function.__mro__ if "__init__" in vars(base)]
    return [name for name in variables[kwargs] if not any(declares(init, name) for init in constructors)]


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # Some built-ins have no signature.
        return None


def _takes_any(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def _named(signature: inspect.Signature, skip: int = 0) -> list[str]:
    """List the arguments that can be given by name, once `skip` are given by position."""
    return [
        argument.name
        for index, argument in enumerate(signature.parameters.values())
        if argument.kind is argument.KEYWORD_ONLY
        or (argument.kind is argument.POSITIONAL_OR_KEYWORD and index >= skip)
    ]


def key_orders(sections: Mapping[str, Any], takes_kwargs: Callable[[str], bool]) -> KeyOrders:
    """Return the order of each mapping that a target can see. DVC takes a new order for no change.

    A target sees the order of a mapping among its params, and that of its params if it takes **kwargs.
    """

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
