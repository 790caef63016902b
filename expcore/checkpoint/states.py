"""Reads the state of each kind of object that a run can track, and restores it."""

import logging
import warnings
from collections.abc import Iterable, Mapping
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from expcore.checkpoint.optimizer_state import (
    Shapes,
    is_optimizer,
    load_optimizer_state,
    optimizer_state,
    parameters_of,
    place_steps,
)
from expcore.checkpoint.staging import StateKey, storable
from expcore.checkpoint.weights import load_weights, plain_state
from expcore.errors import UserError

log = logging.getLogger("expcore")

Settings = list[dict[str, Any]]
"""This holds the settings of each of an optimizer's parameter groups."""


def state_of(name: str, thing: Any) -> dict[str, Any]:
    if isinstance(thing, nn.Module):
        return {key: value for key, value in plain_state(thing).items() if not is_lazy(value)}
    if isinstance(thing, Tensor):
        return {"tensor": thing}
    if isinstance(thing, torch.Generator):
        return {"generator": thing.get_state()}
    if is_optimizer(thing):
        return optimizer_state(thing)
    if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
        return dict(thing.state_dict())
    if isinstance(thing, dict):
        return thing
    raise UserError(
        f"Cannot track {name}, a {type(thing).__name__}. Give a module, a tensor, a dict that you change in "
        "place, or an object with state_dict and load_state_dict."
    )


def check_storable(name: str, thing: Any) -> None:
    storable(state_of(name, thing), name, lambda tensor, _: tensor)


def untracked_parameters(optimizers: Iterable[Any], things: Mapping[str, Any]) -> list[Tensor]:
    """List the tensors that the optimizers train, and that are part of none of the tracked `things`."""
    modules = [thing for thing in things.values() if isinstance(thing, nn.Module)]
    in_modules = {id(parameter) for module in modules for parameter in module.parameters()}
    trained = (each for optimizer in optimizers for each in parameters_of(optimizer) if each.requires_grad)
    others = [parameter for parameter in trained if id(parameter) not in in_modules]
    places: set[int] = set()
    for name, thing in things.items() if others else ():
        storable(state_of(name, thing), name, lambda tensor, _: places.add(_place(tensor)))
    return [parameter for parameter in others if _place(parameter) not in places]


def _place(tensor: Tensor) -> int:
    return tensor.data_ptr() if _dense(tensor) else id(tensor)


def frozen_keys(things: Mapping[str, Any], states: Mapping[str, Mapping[str, Any]]) -> set[StateKey]:
    """Find the tensors in `states` that no gradient changes."""
    frozen = set()
    for name, thing in things.items():
        if isinstance(thing, nn.Module):
            tensors = chain(thing.parameters(), thing.buffers())
            addresses = {each.data_ptr() for each in tensors if _dense(each) and not each.requires_grad}
            for key, value in states[name].items():
                if _dense(value) and value.data_ptr() in addresses:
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
) -> None:
    """Load `state` into `thing`. An optimizer's state was saved for parameters of these `shapes`."""
    if isinstance(thing, nn.Module):
        if state or plain_state(thing):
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
        elif isinstance(thing, dict):
            moved = _in_place_of(dict(state), thing)
            thing.clear()
            thing.update(moved)
        elif is_optimizer(thing):
            load_optimizer_state(thing, state, shapes)
        else:
            thing.load_state_dict(state)
    except (KeyError, ValueError) as error:
        raise UserError(
            f"The saved {name} in {source} does not fit this {type(thing).__name__}: {error}"
        ) from error


def in_restoring_order(things: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Modules shape the parameters of optimizers, and optimizers give schedulers their rates."""
    return sorted(
        things.items(), key=lambda item: (not isinstance(item[1], nn.Module), not is_optimizer(item[1]))
    )


def _in_place_of(saved: Any, live: Any) -> Any:
    """Move each tensor in `saved` to the device of the one that it replaces, or into it if that trains."""
    if isinstance(saved, Tensor) and isinstance(live, Tensor):
        if live.requires_grad and live.is_leaf and live.shape == saved.shape:  # An optimizer holds this one.
            live.detach().copy_(saved)
            return live
        return saved.to(live.device)
    if type(saved) is dict and isinstance(live, dict):
        return {key: _in_place_of(value, live.get(key)) for key, value in saved.items()}
    if type(saved) in (list, tuple) and isinstance(live, list | tuple) and live:
        further = live[-1].detach() if isinstance(live[-1], Tensor) else live[-1]
        return type(saved)(map(_in_place_of, saved, chain(live, repeat(further))))
    return saved


def _dense(value: Any) -> bool:
    if not isinstance(value, Tensor) or is_lazy(value):
        return False
    return value.layout == torch.strided and not value.is_quantized


def settings_of(optimizer: Optimizer) -> Settings:
    groups = [
        {key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups
    ]
    return list(storable(groups, "optimizer", lambda tensor, _: tensor.tolist()))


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
