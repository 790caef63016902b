"""Reads and restores the state of each kind of object that a run can track."""

import inspect
import logging
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Adafactor, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from expcore.checkpoint.contents import Contents, Layout
from expcore.checkpoint.matching import load_weights
from expcore.checkpoint.objects import has_state_dict
from expcore.checkpoint.sharded import is_sharded, sharded_like
from expcore.checkpoint.staging import StateKey
from expcore.checkpoint.storable import storable
from expcore.checkpoint.weights import is_dense, plain_state
from expcore.errors import UserError

log = logging.getLogger("expcore")

Settings = list[dict[str, Any]]
"""The settings of each of an optimizer's parameter groups."""
Shapes = list[list[int] | None]
"""The shape of each of an optimizer's parameters, or None for a lazy one."""

_BASE = "expcore.base_optimizer"
_TRAIN_MODE = "expcore.train_mode"


def state_of(thing: Any) -> dict[str, Any]:
    if isinstance(thing, nn.Module):
        return {key: value for key, value in plain_state(thing).items() if not is_lazy(value)}
    if isinstance(thing, Tensor):
        return {"tensor": thing}
    if isinstance(thing, torch.Generator):
        return {"generator": thing.get_state()}
    if is_optimizer(thing):
        return optimizer_state(thing)
    return thing.read()[0] if isinstance(thing, Contents) else dict(thing.state_dict())


def trackable(things: Mapping[str, Any], tracked: Mapping[str, Any]) -> dict[str, Any]:
    """Wrap each thing that has no state of its own in `Contents`, and add the parts inside those that do.

    A part is named by its path, and left out if it is among the things or the `tracked` already.
    """
    found = dict(things)
    for name, thing in things.items():
        if isinstance(known := tracked.get(name), Contents) and known.thing is thing:
            found[name] = known
        elif not (isinstance(thing, Tensor | torch.Generator | Contents) or has_state_dict(thing)):
            found[name] = Contents(name, thing)
    for contents in [thing for thing in found.values() if isinstance(thing, Contents)]:
        for path, part in contents.parts.items():
            others = [*found.values(), *(thing for name, thing in tracked.items() if name != path)]
            layers = (layer for thing in others if isinstance(thing, nn.Module) for layer in thing.modules())
            if not any(part is other for other in chain(others, layers)):
                found[path] = part
    return found


def untracked_parameters(optimizers: Iterable[Any], things: Mapping[str, Any]) -> list[Tensor]:
    """List the tensors that the optimizers train, and that are part of none of the tracked `things`."""
    modules = [thing for thing in things.values() if isinstance(thing, nn.Module)]
    in_modules = {id(parameter) for module in modules for parameter in module.parameters()}
    trained = (
        parameter
        for optimizer in optimizers
        for parameter in parameters_of(optimizer)
        if parameter.requires_grad
    )
    others = [parameter for parameter in trained if id(parameter) not in in_modules]
    places: set[int] = set()
    for name, thing in things.items() if others else ():
        storable(state_of(thing), name, lambda tensor, _: places.add(_place(tensor)))
    return [parameter for parameter in others if _place(parameter) not in places]


def _place(tensor: Tensor) -> int:
    return tensor.data_ptr() if is_dense(tensor) else id(tensor)


def frozen_keys(things: Mapping[str, Any], states: Mapping[str, Mapping[str, Any]]) -> set[StateKey]:
    """Find the tensors in `states` that no gradient changes."""
    frozen = set()
    for name, thing in things.items():
        if isinstance(thing, nn.Module):
            tensors = chain(thing.parameters(), thing.buffers())
            addresses = {
                tensor.data_ptr() for tensor in tensors if is_dense(tensor) and not tensor.requires_grad
            }
            for key, value in states[name].items():
                if is_dense(value) and value.data_ptr() in addresses:
                    frozen.add((name, key))
    return frozen


def restore(
    name: str,
    thing: Any,
    state: Mapping[str, Any],
    *,
    strict: bool,
    source: str,
    shapes: Shapes | None = None,
    layout: Layout | None = None,
) -> None:
    """Load `state` into `thing`. An optimizer's was saved with these `shapes`, and contents with `layout`."""
    if isinstance(thing, Contents) and layout is None and isinstance(thing.thing, dict):
        thing = thing.thing  # The state is an earlier release's, or a module's.
    if isinstance(thing, nn.Module):
        if (own := plain_state(thing)) or state:
            state = {key: sharded_like(own.get(key), value) for key, value in state.items()}
            fit = load_weights(thing, state, strict=strict, source=source)
            if fit.faults():
                log.warning("Loaded only part of %s from %s. %s", name, source, fit.faults(20))
        return
    try:
        if isinstance(thing, Tensor):
            if thing.shape != state["tensor"].shape:
                raise ValueError(f"its shape is {tuple(state['tensor'].shape)}")
            thing.detach().copy_(state["tensor"])
        elif isinstance(thing, torch.Generator):
            thing.set_state(state["generator"])
        elif isinstance(thing, Contents):
            thing.restore(state, layout or {})
        elif isinstance(thing, dict):
            moved = _in_place_of(dict(state), thing)
            thing.clear()
            thing.update(moved)
        elif is_optimizer(thing):
            _load_optimizer_state(thing, state, shapes)
        else:
            thing.load_state_dict(state)
    except (KeyError, ValueError) as error:
        kind = type(thing.thing if isinstance(thing, Contents) else thing).__name__
        raise UserError(f"The saved {name} in {source} does not fit this {kind}: {error}") from error


def in_restoring_order(things: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Sort modules first, optimizers next and the rest last, since each kind depends on those before."""
    return sorted(
        things.items(), key=lambda item: (not isinstance(item[1], nn.Module), not is_optimizer(item[1]))
    )


def _in_place_of(saved: Any, live: Any) -> Any:
    """Move each tensor in `saved` to the device of the one that it replaces, or into it if that trains."""
    if isinstance(saved, Tensor) and isinstance(live, Tensor):
        if live.requires_grad and live.is_leaf and live.shape == saved.shape:  # An optimizer refers to it.
            live.detach().copy_(saved)
            return live
        return saved.to(live.device)
    if type(saved) is dict and isinstance(live, dict):
        return {key: _in_place_of(value, live.get(key)) for key, value in saved.items()}
    if type(saved) in (list, tuple) and isinstance(live, list | tuple) and live:
        further = live[-1].detach() if isinstance(live[-1], Tensor) else live[-1]
        return type(saved)(map(_in_place_of, saved, chain(live, repeat(further))))
    return saved


def settings_of(optimizer: Optimizer) -> Settings:
    groups = [
        {key: value for key, value in group.items() if key != "params" and not _is_code(value)}
        for group in optimizer.param_groups
    ]
    return list(storable(groups, "optimizer", lambda tensor, _: tensor.tolist()))


def differing_settings(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Map each setting on which two parameter groups differ to its plain value in each, or None if absent.

    This runs at every step of a replay, so it converts only values that are not the same object. `==` on
    the groups would not do, since it rounds a float to the precision of a tensor.
    """
    differing = {}
    for key in {**first, **second}:
        if first.get(key) is not second.get(key) and key != "params":
            was, now = _plain_setting(key, first.get(key)), _plain_setting(key, second.get(key))
            if was != now:
                differing[key] = was, now
    return differing


def _plain_setting(key: str, value: Any) -> Any:
    """Turn a setting's tensors into numbers, and a function into None."""
    # A rate and a pair of betas are the usual cases, and the last line is slow.
    if type(value) is float or (type(value) is tuple and set(map(type, value)) == {float}):
        return value
    return None if _is_code(value) else storable(value, f"optimizer.{key}", lambda tensor, _: tensor.tolist())


def arguments_of(scheduler: Any) -> dict[str, Any]:
    """Return the settings of a torch scheduler that has not stepped, without its rates."""
    if not isinstance(scheduler, LRScheduler) or getattr(scheduler, "last_epoch", 0) > 0:
        return {}
    state = storable(scheduler.state_dict(), "scheduler", lambda tensor, _: tensor.tolist())
    return {key: value for key, value in state.items() if not key.startswith(("_", "base_lrs"))}


def restore_optimizer(
    name: str,
    optimizer: Optimizer,
    state: Mapping[str, Any],
    then: Settings,
    now: Settings,
    source: str,
    shapes: Shapes | None = None,
) -> bool:
    """Load `state`, and return whether the user has changed a learning rate.

    The saved run began with the settings `then`, and this optimizer with `now`. A setting keeps its present
    value if those differ, or if a schedule has moved it since. Any other comes from `state`.
    """
    present = settings_of(optimizer)
    restore(name, optimizer, state, strict=True, source=source, shapes=shapes)
    new_rate = False
    for group, old, new, values in zip(optimizer.param_groups, then, now, present, strict=False):
        for key, value in new.items():
            if changed := old.get(key, value) != value:
                log.info("%s: %s is now %s, where the saved run began with %s.", name, key, value, old[key])
                new_rate = new_rate or key in ("lr", "initial_lr")
            if changed or values[key] != value:
                group[key] = values[key]
    place_steps(optimizer)
    return new_rate


def rewind_rates(optimizer: Optimizer, now: Settings) -> None:
    """Put each scheduled group back at its first learning rate, from which `replay` goes on."""
    for group, new in zip(optimizer.param_groups, now, strict=False):
        if "initial_lr" in group:
            group["lr"], group["initial_lr"] = new["lr"], new.get("initial_lr", new["lr"])


def replay(scheduler: Any, state: Mapping[str, Any]) -> bool:
    """Step a new scheduler to where the saved one stood, and return whether that was possible."""
    counts_steps = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
    if not counts_steps or "last_epoch" not in state:
        return False
    # torch warns of a scheduler that steps before its optimizer.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for _ in range(state["last_epoch"]):
            scheduler.step()
    return True


def is_optimizer(thing: Any) -> bool:
    """Tell whether `thing` has an optimizer's interface. A wrapper need not subclass torch's Optimizer."""
    return all(hasattr(thing, name) for name in ("param_groups", "step", "state_dict", "load_state_dict"))


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def shapes_of(optimizer: Any) -> Shapes:
    return [None if is_lazy(parameter) else list(parameter.shape) for parameter in parameters_of(optimizer)]


def optimizer_state(optimizer: Any) -> dict[str, Any]:
    """Return the state dict, with the two things that common wrappers leave out of theirs.

    SAM may leave out the state of its `base_optimizer`, and a schedule-free wrapper its `train_mode`.
    """
    state = _without_code(optimizer.state_dict())
    base = vars(optimizer).get("base_optimizer")
    shared = getattr(base, "state", None) is getattr(optimizer, "state", None)
    if is_optimizer(base) and not shared and "base_optimizer" not in state:
        state[_BASE] = _without_code(optimizer.base_optimizer.state_dict())
    if isinstance(mode := vars(optimizer).get("train_mode"), bool):
        state[_TRAIN_MODE] = mode
    return state


def _load_optimizer_state(optimizer: Any, state: Mapping[str, Any], shapes: Shapes | None) -> None:
    """Load a state that was saved for parameters of these `shapes`, or raise ValueError."""
    _require_fit(optimizer, state, shapes)
    if any(map(is_sharded, parameters := parameters_of(optimizer))):
        entries = {
            index: {key: sharded_like(parameters[index], value) for key, value in entry.items()}
            for index, entry in state["state"].items()
        }
        state = {**state, "state": entries}
    _load_keeping_code(
        optimizer, {key: value for key, value in state.items() if key not in (_BASE, _TRAIN_MODE)}
    )
    if _BASE in state:
        base = optimizer.base_optimizer
        linked = base.param_groups is optimizer.param_groups
        _load_keeping_code(base, state[_BASE])
        if linked:  # Loading has replaced the list through which a scheduler reaches both.
            optimizer.param_groups = base.param_groups
        _match_layouts(base)
    if _TRAIN_MODE in state:
        optimizer.train_mode = state[_TRAIN_MODE]
    _match_layouts(optimizer)


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, type | partial)


def _without_code(state: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the functions among an optimizer's settings. A resume builds those again."""
    groups = [
        {key: value for key, value in group.items() if not _is_code(value)}
        for group in state.get("param_groups", ())
    ]
    return {**state, "param_groups": groups} if groups else dict(state)


def _load_keeping_code(optimizer: Any, state: Mapping[str, Any]) -> None:
    code = [
        {key: value for key, value in group.items() if _is_code(value)} for group in optimizer.param_groups
    ]
    optimizer.load_state_dict(state)
    for group, functions in zip(optimizer.param_groups, code, strict=False):
        group.update(functions)


def place_steps(optimizer: Any) -> None:
    """Move a fused optimizer's step counts to the parameters' device. torch goes by the saved settings."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") or group.get("capturable") else ():
            if isinstance(step := optimizer.state.get(parameter, {}).get("step"), Tensor):
                optimizer.state[parameter]["step"] = step.to(parameter.device)


def _require_fit(optimizer: Any, state: Mapping[str, Any], shapes: Shapes | None) -> None:
    """Raise ValueError if the state was saved for parameters of other shapes.

    torch checks only the number of parameters, and a fused step would write past a smaller state's end.
    """
    saved = [index for group in state.get("param_groups", []) for index in group["params"]]
    present = shapes_of(optimizer)
    if len(saved) != len(present):
        return  # The optimizer refuses this itself.
    for position, (index, now) in enumerate(zip(saved, present, strict=True)):
        entry = state.get("state", {}).get(index)
        # LBFGS keeps the state of all its parameters under the first.
        if now is None or not (entry or isinstance(optimizer, LBFGS)):
            continue
        then = shapes[position] if shapes else None
        if (then := _implied_shape(optimizer, entry, now) if then is None else then) != now:
            raise ValueError(
                f"its parameter {position} has the shape {tuple(now)}, and the saved state is for one of "
                f"{tuple(then)}. Give it the parameters that it was saved with, in the same order."
            )


def _implied_shape(optimizer: Any, entry: Any, shape: list[int]) -> list[int]:
    """Infer a parameter's shape from its state in one of torch's optimizers, or else return `shape`."""
    if isinstance(optimizer, LBFGS) or not type(optimizer).step.__module__.startswith("torch.optim."):
        return shape
    if isinstance(optimizer, Adafactor) and "row_var" in entry:
        return [*entry["row_var"].shape[:-1], entry["col_var"].shape[-1]]
    tensors = (value for value in entry.values() if isinstance(value, Tensor) and value.dim())
    return next((list(tensor.shape) for tensor in tensors if list(tensor.shape) != shape), shape)


def _match_layouts(optimizer: Any) -> None:
    """Give each state tensor its parameter's strides, which a fused step assumes without checking."""
    for parameter, state in getattr(optimizer, "state", {}).items():
        if not isinstance(parameter, Tensor) or is_lazy(parameter):
            continue
        for key, value in state.items():
            if is_dense(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
