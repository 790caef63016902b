"""Saves the attributes that a LightningModule changes in training, which its state dict leaves out."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from inspect import isroutine, unwrap
from types import CodeType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from expcore.checkpoint.contents import Contents
from expcore.checkpoint.store import storable
from expcore.checkpoint.weights import checksum
from expcore.errors import UserError
from expcore.lightning.hooks import lightning_base

_NOT_STATE = {
    *vars(nn.Module()),
    "_compiled_call_impl",
    "_trainer",
    "_current_fx_name",
    "_hparams_initial",
    "log",
}
_TRAINING_ONLY = re.compile("on_|configure_|training_step$|__init__$")
_LARGEST_WITH_WEIGHTS = 100_000


class Attributes:
    """Tracks each attribute that differs from what `__init__` and `setup` gave it, or that once did."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._changed = module, set[str]()
        self._holders: dict[str, Contents | None] = {}
        self._as_built = {path: _digest(_holder(path, value)) for path, (_, value) in self._all().items()}

    def begin(self) -> dict[str, Any]:
        """Note the objects that a resume builds again. Return those with a state dict, to be tracked."""
        self._holders = {path: _holder(path, value) for path, (_, value) in self._all().items()}
        self.state_dict()
        parts = (part for holder in self._holders.values() if holder for part in holder.parts.items())
        layers = set(map(id, self._module.modules()))
        return {path: part for path, part in parts if id(part) not in layers}

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for path, (_, value) in self._all().items():
            if holder := self._holder_of(path):  # One that had none at the start is written in C.
                holder.thing["value"] = value
                if path in self._changed or _digest(holder) != self._as_built.get(path):
                    self._changed.add(path)
                    state[path] = holder.read()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for path, (values, layout) in state.items():
            if holder := self._holder_of(path):
                holder.restore(values, layout)
                self._changed.add(path)
                self._set(path, holder.thing["value"])

    def for_weights(self) -> str:
        """Return, as JSON, the changed numbers and tensors that the module may use outside training."""
        found: dict[str, Any] = {}
        for path, (owner, value) in self._all().items():
            is_plain = isinstance(value, bool | int | float | str | Tensor) and not isinstance(
                value, nn.Parameter
            )
            if (
                not is_plain
                or _is_metric(owner)
                or path.rpartition(".")[2] not in _used_outside_training(cast(Any, type(owner)))
            ):
                continue
            if _digest(_holder(path, value)) != self._as_built.get(path):
                if isinstance(value, Tensor) and value.numel() > _LARGEST_WITH_WEIGHTS:
                    raise UserError(f"Training changes {path}, which is large, and no buffer. Make it one.")
                found[path] = [str(value.dtype), value.tolist()] if isinstance(value, Tensor) else value
        return json.dumps(found, sort_keys=True)

    def from_weights(self, text: str, device: torch.device) -> None:
        for path, value in json.loads(text).items():
            if isinstance(value, list):
                value = torch.tensor(
                    value[1], dtype=getattr(torch, value[0].removeprefix("torch.")), device=device
                )
            self._set(path, value)

    def _holder_of(self, path: str) -> Contents | None:
        if path not in self._holders:
            self._holders[path] = _holder(path, None)
        return self._holders[path]

    def _set(self, path: str, value: Any) -> None:
        layer, _, name = path.removeprefix("self.").rpartition(".")
        with suppress(AttributeError):  # After `adopt`, the layer may be gone.
            vars(self._module.get_submodule(layer))[name] = value

    def _all(self) -> dict[str, tuple[nn.Module, Any]]:
        """Map the path of each attribute to its layer and value. A library's layers keep only caches."""
        return {
            f"{path}.{name}": (layer, value)
            for path, layer in self._module.named_modules(prefix="self")
            if lightning_base(layer) or _is_metric(layer) or _is_users(type(layer))
            for name, value in vars(layer).items()
            if not (
                name in _NOT_STATE
                or isroutine(value)
                or isinstance(value, torch.device | Dataset | DataLoader)
            )
        }


def _holder(path: str, value: Any) -> Contents | None:
    with suppress(UserError):
        return Contents(path, {"value": value})
    return None


def _digest(holder: Contents | None) -> str | None:
    return repr(storable(holder.read()[0], holder.name, _summary)) if holder else None


def _summary(tensor: Tensor, _: str) -> object:
    return tuple(tensor.shape), checksum(tensor.detach().to_dense())


def _is_metric(layer: nn.Module) -> bool:
    return any(kind.__module__.startswith("torchmetrics.") for kind in type(layer).__mro__)


def _is_users(kind: type) -> bool:
    return not re.search(
        "(site|dist)-packages", getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    )


@cache
def _used_outside_training(layer: Any) -> set[str]:
    """Name the attributes that its other methods mention. A hook's timer must stay out of the weights."""
    kinds = [
        kind
        for kind in layer.__mro__
        if not kind.__module__.startswith(("torch.", "lightning.", "pytorch_lightning."))
    ]
    methods = [
        method for kind in kinds for name, method in vars(kind).items() if not _TRAINING_ONLY.match(name)
    ]
    functions = (unwrap(getattr(method, "fget", method)) for method in methods)
    return {name for function in functions for name in _names_in(getattr(function, "__code__", None))}


def _names_in(code: object) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant)
