"""Converts states to and from the types that a checkpoint stores, none of which needs a pickled class."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expcore.checkpoint.shard_files import ROWS
from expcore.checkpoint.sharded import is_sharded, local
from expcore.checkpoint.weights import identity_of
from expcore.errors import UserError

_ARRAY = "__ndarray__"
PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def storable(
    value: Any, where: str, on_tensor: Callable[[Tensor, str], Any] = lambda tensor, _: tensor
) -> Any:
    """Convert `value` to the types that torch loads without running code."""
    if is_sharded(value):
        return {ROWS: (on_tensor(local(value), where), len(value))}
    if isinstance(value, Tensor):
        return on_tensor(value, where)
    if type(value) in PLAIN:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {_ARRAY: on_tensor(torch.from_numpy(value.copy()), where)}
    if isinstance(value, Mapping):
        items = {
            storable(key, where, on_tensor): storable(item, f"{where}.{key}", on_tensor)
            for key, item in value.items()
        }
        return Counter(items) if isinstance(value, Counter) else items
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(storable(item, f"{where}[{index}]", on_tensor) for index, item in enumerate(value))
    raise UserError(
        f"Cannot save {where}: a {type(value).__name__} would have to be pickled. "
        "Have state_dict() return only tensors, arrays, numbers, text, lists and dicts."
    )


def restored(value: Any) -> Any:
    """Undo `storable`."""
    if type(value) is dict and _ARRAY in value:
        return value[_ARRAY].numpy()
    if type(value) is dict:
        return {key: restored(item) for key, item in value.items()}
    return type(value)(map(restored, value)) if type(value) in (list, tuple) else value


def on_cpu(value: Any, *, copy: bool) -> Any:
    """Return `storable(value)` with its tensors on the CPU."""
    copier = once_each(lambda tensor, _: tensor.detach().to("cpu", copy=True))
    return storable(
        value,
        "run",
        lambda tensor, where: copier(tensor, where) if copy or not tensor.is_cpu else tensor.detach(),
    )


def once_each(copy: Callable[[Tensor, str], Tensor]) -> Callable[[Tensor, str], Tensor]:
    """Wrap `copy` so that tied tensors share one copy, and so are written once."""
    copies: dict[object, tuple[Tensor, Tensor]] = {}

    def cached(tensor: Tensor, where: str) -> Tensor:
        if (identity := identity_of(tensor)) not in copies:
            # The original is kept, since a freed tensor's address could be reused.
            copies[identity] = tensor, copy(tensor, where)
        return copies[identity][1]

    return cached
