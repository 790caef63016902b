"""Keeps what a trial saw in a form that can be compared between processes."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from expcore.checkpoint.contents import Contents
from expcore.checkpoint.objects import GENERATORS, generator_state
from expcore.checkpoint.states import state_of
from expcore.task import Task
from expcore.util.installed import is_installed

Kind = Literal["data", "start", "batch", "logged", "state", "attribute", "tracked", "metric", "file"]

_DEEPEST = 8
_SUBJECTS = {
    "data": "Data.{name}",
    "start": "{name}, before any step,",
    "batch": "{name} of step {step}",
    "logged": "{name} at step {step}",
    "state": "the saved {name} after step {step}",
    "attribute": "the attribute {name} after step {step}",
    "tracked": "{name}",
    "metric": "the final {name}",
    "file": "the file {name}",
}


class Observation(NamedTuple):
    kind: Kind
    step: int
    name: str
    value: str
    """A number or a text as it is, or a digest that starts with #."""


class Mismatch(NamedTuple):
    seen: Observation
    other: str

    def __str__(self) -> str:
        subject = _SUBJECTS[self.seen.kind].format(name=self.seen.name, step=self.seen.step)
        values = (self.seen.value, self.other)
        if any(value.startswith("#") or len(value) > 40 for value in values):
            return f"{subject} differs"
        return f"{subject} is {self.other}, not {self.seen.value}"


def first_mismatch(expected: list[Observation], found: list[Observation]) -> Mismatch | None:
    values = {seen[:3]: seen.value for seen in found}
    for seen in expected:
        if (value := values.pop(seen[:3], "absent")) != seen.value:
            return Mismatch(seen, value)
    extra = next((seen for seen in found if seen[:3] in values), None)
    return extra and Mismatch(extra._replace(value="absent"), extra.value)


def observe(kind: Kind, step: int, name: str, value: Any) -> list[Observation]:
    """Make an observation of each tensor, array, number and text inside `value`."""
    return [Observation(kind, step, *leaf) for leaf in _leaves(name, value, 0)]


def digest(content: Any) -> str:
    return "#" + blake2b(content, digest_size=12).hexdigest()


def _leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | complex | str | bytes | PurePath):
        yield name, repr(value)
    elif isinstance(value, Tensor):
        yield name, _tensor(value)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield name, digest(value.tobytes()) + str(value.shape)
    elif isinstance(value, GENERATORS):
        yield name, digest(repr(list(_leaves("", generator_state(value), 0))).encode())
    elif isinstance(value, set | frozenset):
        yield name, digest(repr(sorted(list(_leaves("", item, depth + 1)) for item in value)).encode())
    elif depth < _DEEPEST:
        for part, item in _parts(value):
            yield from _leaves(name + part, item, depth + 1)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", item) for key, item in value.items() if isinstance(key, str | int | tuple)]
    if isinstance(value, list | tuple | deque | np.ndarray):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if callable(value):  # a function or a module leads on to the whole program
        return []
    return [(f".{key}", item) for key, item in getattr(value, "__dict__", {}).items()]


def _tensor(tensor: Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "unshaped"
    tensor = tensor.detach().cpu()
    if tensor.is_nested:
        return digest(repr([_tensor(each) for each in tensor.unbind()]).encode())
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return _tensor(tensor.indices()) + _tensor(tensor.values())
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.dim() == 0:
        return repr(tensor.item())
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return digest(np.from_dlpack(flat.view(torch.uint8))) + str(tuple(tensor.shape))


def observe_attributes(task: Task, step: int) -> list[Observation]:
    """Observe a task's plain attributes, which reveals a counter that only matters at a later step."""
    observations = []
    for name, value in _attributes(task):
        inside = observe("attribute", step, name, value)
        whole = len(inside) == 1 and inside[0].name == name
        summary = Observation("attribute", step, name, digest(repr(inside).encode()))
        observations.append(inside[0] if whole else summary)
    return observations


def observe_tracked(things: Mapping[str, Any]) -> list[Observation]:
    """Observe each tracked object's state, and then the public attributes that its state may leave out."""
    seen = [each for name, thing in things.items() for each in observe("tracked", 0, name, state_of(thing))]
    for name, thing in things.items():
        if not isinstance(thing, nn.Module | Contents):  # `observe_attributes` sees those of a task.
            for key, value in getattr(thing, "__dict__", {}).items():
                if not key.startswith("_") and not any(value is other for other in things.values()):
                    seen += observe("tracked", 0, f"{name}.{key}", value)
    return seen


def _attributes(task: Task) -> Iterator[tuple[str, Any]]:
    inherited = {*vars(nn.Module()), "run", "data", "step", "split"}
    for path, module in task.named_modules(prefix="task"):
        if _is_users(module):
            yield from (
                (f"{path}.{key}", entry) for key, entry in vars(module).items() if key not in inherited
            )
    # A dataset's lists and dicts are its examples, or a cache of them.
    for key, value in getattr(task.data.train, "__dict__", {}).items():
        if isinstance(value, (int, float, *GENERATORS)):
            yield f"data.train.{key}", value


def _is_users(module: nn.Module) -> bool:
    """Tell whether a layer's class is the user's. A library's layers keep harmless caches."""
    file = getattr(sys.modules.get(type(module).__module__), "__file__", None) or ""
    return not is_installed(file)
