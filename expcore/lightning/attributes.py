"""Saves the attributes that a LightningModule changes in training, which its state dict leaves out."""

import dis
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from inspect import isroutine, unwrap
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from expcore.checkpoint.contents import Contents
from expcore.checkpoint.states import is_optimizer, state_of
from expcore.checkpoint.storable import storable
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
_TRAINING_ONLY = re.compile(
    "on_(?!validation|test|.*transfer)|configure_|optimizer_|training_step$|__init__$"
)
_BEGINS_SCORING = re.compile("on_(validation|test).*_start$")
_LIBRARIES = ("torch.", "lightning.", "pytorch_lightning.")


class Attributes:
    """Tracks each attribute that differs from what `__init__` and `setup` gave it, or that once did."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._changed = module, set[str]()
        self.begin()
        self._as_built = {path: _digest(holder) for path, holder in self._current()}

    def begin(self) -> None:
        """Note the objects that there are now. A resume builds them again, and fills them in place."""
        self._holders = {path: _holder(path, value) for path, (_, value) in self._all().items()}

    @property
    def parts(self) -> dict[str, Any]:
        """Return the helpers that have a state dict of their own, by their paths."""
        found = (part for holder in self._holders.values() if holder for part in holder.parts.items())
        layers = set(map(id, self._module.modules()))
        return {path: part for path, part in found if id(part) not in layers}

    def state_dict(self) -> dict[str, Any]:
        holders = dict(self._current())
        self._changed |= {path for path in holders.keys() - self._changed if self._differs(holders[path])}
        return {path: holder.read() for path, holder in holders.items() if path in self._changed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for path, (values, layout) in state.items():
            layer, _, name = path.removeprefix("self.").rpartition(".")
            if holder := self._holder_of(path):
                holder.restore(values, layout)
                self._changed.add(path)
                with suppress(AttributeError):  # After `adopt`, the layer may be gone.
                    vars(self._module.get_submodule(layer))[name] = holder.thing["value"]

    def for_weights(self) -> dict[str, Any]:
        """Return the changed attributes and the helpers that the module may use outside training."""
        needed = {path for path, (layer, _) in self._all().items() if self._is_needed(path, layer)}
        holders = [holder for path, holder in self._current() if path in needed]
        inside = {path for holder in holders for path in holder.parts}
        parts = {path: part for path, part in self.parts.items() if path in inside and not is_optimizer(part)}
        return {
            "values": {holder.name: holder.read() for holder in holders if self._differs(holder)},
            "parts": {path: state_of(part) for path, part in parts.items()},
        }

    def from_weights(self, state: Mapping[str, Any], *, strict: bool) -> None:
        """Restore what `for_weights` returned. Unless `strict`, skip what only the fit's hooks would make."""
        self.begin()
        for path, saved in state["values"].items():
            with suppress(*() if strict else (ValueError, UserError)):
                self.load_state_dict({path: saved})
        for path, part in self.parts.items():
            if path in state["parts"]:
                part.load_state_dict(state["parts"][path])

    def _current(self) -> Iterator[tuple[str, Contents]]:
        """Yield each attribute in its holder. One with none, such as a tokenizer, is written in C."""
        for path, (_, value) in self._all().items():
            if isinstance(value, Iterator):
                raise UserError(
                    f"{path} is an iterator, whose place no checkpoint can store. Choose the examples by "
                    "self.global_step, or make them a part of the training dataset."
                )
            if holder := self._holder_of(path):
                holder.thing["value"] = value
                yield path, holder

    def _differs(self, holder: Contents) -> bool:
        return _digest(holder) != self._as_built.get(holder.name)

    def _holder_of(self, path: str) -> Contents | None:
        if path not in self._holders:
            self._holders[path] = _holder(path, None)
        return self._holders[path]

    def _all(self) -> dict[str, tuple[nn.Module, Any]]:
        """Map the path of each attribute to its layer and value. A library's layers have only caches."""
        found = {}
        for path, layer in self._module.named_modules(prefix="self"):
            is_open = lightning_base(layer) or _is_metric(layer) or _is_users(type(layer))
            for name, value in vars(layer).items() if is_open or _is_torchs(layer) else ():
                is_fixed = isroutine(value) or isinstance(value, torch.device | Dataset | DataLoader)
                if name not in _NOT_STATE and not is_fixed and (is_open or isinstance(value, int | float)):
                    found[f"{path}.{name}"] = layer, value
        return found

    def _is_needed(self, path: str, layer: nn.Module) -> bool:
        return _is_torchs(layer) or (
            not _is_metric(layer) and path.rpartition(".")[2].lstrip("_") in self._read
        )

    @cached_property
    def _read(self) -> set[str]:
        """Name what a method outside training reads before it assigns it. A timer must not be among them."""
        kinds = {
            kind for layer, _ in self._all().values() if not _is_metric(layer) for kind in type(layer).__mro__
        }
        read, assigned = set[str](), set[str]()
        for kind in (kind for kind in kinds if not kind.__module__.startswith(_LIBRARIES)):
            for name, method in vars(kind).items():
                code = getattr(unwrap(getattr(method, "fget", method)), "__code__", None)
                for attribute, is_read in _first_uses(None if _TRAINING_ONLY.match(name) else code).items():
                    if is_read or _BEGINS_SCORING.match(name):
                        (read if is_read else assigned).add(attribute.lstrip("_"))
        return read - assigned


def _first_uses(code: object) -> dict[str, bool]:
    """Map each attribute that the code names to whether it reads it first."""
    uses: dict[str, bool] = {}
    for step in dis.get_instructions(code) if isinstance(code, CodeType) else ():
        if step.opname.endswith(("_ATTR", "_METHOD")) and isinstance(step.argval, str):
            uses.setdefault(step.argval, step.opname.startswith("LOAD"))
        uses = _first_uses(step.argval) | uses
    return uses


def _holder(path: str, value: Any) -> Contents | None:
    with suppress(UserError):
        return Contents(path, {"value": value})
    return None


def _digest(holder: Contents) -> str:
    return repr(storable(holder.read()[0], holder.name, _summary))


def _summary(tensor: Tensor, _: str) -> object:
    return tuple(tensor.shape), checksum(tensor.detach().to_dense())


def _is_metric(layer: nn.Module) -> bool:
    return any(kind.__module__.startswith("torchmetrics.") for kind in type(layer).__mro__)


def _is_torchs(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.nn.")


def _is_users(kind: type) -> bool:
    return not re.search(
        "(site|dist)-packages", getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    )
