"""Copies a run's state into staging buffers, so that training can go on while the copy is written."""

from collections import Counter
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor

from expcore.errors import UserError

StateKey = tuple[str, str]
"""This is the name of a tracked state, and a key in its state dict."""

_ARRAY = "__ndarray__"
_WORTH_SHARING = 2**20  # Fewer frozen bytes than this stay inside each checkpoint.
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def storable(value: Any, where: str, on_tensor: Callable[[Tensor, str], Any]) -> Any:
    """Convert `value` to the types that torch loads without running code."""
    if isinstance(value, Tensor):
        return on_tensor(value, where)
    if type(value) in _PLAIN:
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
    """Return `storable(value)` with its tensors on the CPU. Tied ones stay tied, and so are written once."""
    copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def move(tensor: Tensor, _: str) -> Tensor:
        if tensor.layout != torch.strided or (tensor.is_cpu and not copy):
            return tensor.detach().to("cpu", copy=copy)
        if (identity := identity_of(tensor)) not in copies:
            # The original is kept, since a freed tensor's address could be reused.
            copies[identity] = tensor, tensor.detach().to("cpu", copy=True)
        return copies[identity][1]

    return storable(value, "run", move)


def identity_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


class StagingBuffers:
    """Reuses its buffers for each copy, and knows which frozen tensors a shared file already holds."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._on_disk: dict[StateKey, tuple[str, Tensor]] = {}
        self._changing: set[StateKey] = set()

    def remember(self, checkpoint: Mapping[str, Any]) -> None:
        """Take the frozen tensors of a checkpoint that was just read as already written."""
        for file, keys in checkpoint["shared"].items():
            for state, key in keys:
                self._on_disk[state, key] = file, checkpoint["states"][state][key]

    def files(self) -> set[str]:
        return {file for file, _ in self._on_disk.values()}

    def stage(
        self, checkpoint: Mapping[str, Any], frozen: Set[StateKey], new_file: str
    ) -> tuple[dict[str, Any], dict[StateKey, Tensor]]:
        """Return the copy, with None for each shared tensor, and the tensors to write to `new_file` first."""
        states = {name: dict(state) for name, state in checkpoint["states"].items()}
        for entry, (_, written) in list(self._on_disk.items()):
            if entry[0] not in states:
                continue
            if entry not in frozen or not _same_bits(states[entry[0]][entry[1]], written):
                del self._on_disk[entry]
                self._changing.add(entry)
        unwritten = sorted(frozen - self._on_disk.keys() - self._changing)
        new = {(state, key): states[state][key] for state, key in unwritten}
        if sum(tensor.nbytes for tensor in new.values()) < _WORTH_SHARING:
            new = {}
        copied: dict[tuple[Any, ...], Tensor] = {}
        alive: list[Tensor] = []  # A freed tensor's address could be taken for another's.

        def copy(tensor: Tensor, where: str) -> Tensor:
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.detach().to("cpu", copy=True)
            identity = identity_of(tensor)
            if identity not in copied:  # Tied weights are copied, and written, once.
                copied[identity] = self._buffer(tensor, where).copy_(tensor.detach())
                alive.append(tensor)
            return copied[identity]

        for entry, tensor in new.items():
            new[entry] = copy(tensor, "shared")
            self._buffers.pop("shared", None)
            self._on_disk[entry] = new_file, new[entry]
        shared: dict[str, list[StateKey]] = {}
        for entry, (file, _) in self._on_disk.items():
            if entry[0] in states:
                shared.setdefault(file, []).append(entry)
                states[entry[0]][entry[1]] = None
        return storable({**checkpoint, "states": states, "shared": shared}, "run", copy), new

    def _buffer(self, like: Tensor, where: str) -> Tensor:
        buffer = self._buffers.get(where)
        if buffer is None or buffer.shape != like.shape or buffer.dtype != like.dtype:
            buffer = self._buffers[where] = torch.empty_like(like, device="cpu", requires_grad=False)
        return buffer


def _same_bits(live: Tensor, written: Tensor) -> bool:
    if live.shape != written.shape or live.dtype != written.dtype:
        return False
    # Comparing them as integers means that NaN equals itself and -0.0 differs from 0.0.
    whole = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(live.element_size(), torch.int64)
    first, second = (each.detach().cpu().reshape(-1).view(whole) for each in (live, written))
    return torch.equal(first, second)
