"""Copies a run's state aside, so that training can go on while a thread writes the copy."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Set
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from expcore.checkpoint.storable import once_each, storable
from expcore.checkpoint.weights import identity_of, is_dense
from expcore.util.atomic import writing

_WORTH_SHARING = 2**20  # Fewer frozen bytes than this stay inside each checkpoint.
StateKey = tuple[str, str]
"""The name of a tracked state, and a key in its state dict."""


class BackgroundWriter:
    """Runs one job at a time. A job's error stays in `error` until `wait` raises it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, job: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                with writing(self._folder):
                    job()
            except BaseException as error:
                self.error = error

        self._thread = threading.Thread(target=guarded, name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        error, self.error = self.error, None
        if error is not None:
            raise error


class StagingBuffers:
    """Copies states into reused buffers, and leaves out frozen tensors that a part already contains."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._on_disk: dict[StateKey, tuple[str, Tensor]] = {}
        self._changing: set[StateKey] = set()
        self.reserved: dict[object, list[Tensor]] = {}

    def remember(self, checkpoint: Mapping[str, Any]) -> None:
        """Take the frozen tensors of a checkpoint that was just read as already written."""
        for file, keys in checkpoint["shared"].items():
            for state, key in keys:
                self._on_disk[state, key] = file, checkpoint["states"][state][key]

    def files(self) -> set[str]:
        return {file for file, _ in self._on_disk.values()}

    def reserve(self, states: Mapping[str, Mapping[str, Any]]) -> list[Tensor]:
        """Allocate the buffers that a copy of `states` still lacks, and return them, untouched."""
        wanted: dict[object, Tensor] = {}
        for name, state in states.items():
            unwritten = [value for key, value in state.items() if (name, key) not in self._on_disk]
            storable(unwritten, name, lambda tensor, _: wanted.setdefault(identity_of(tensor), tensor))
        unclaimed, new = Counter(map(_form, chain(self._buffers.values(), *self.reserved.values()))), []
        for tensor in filter(is_dense, wanted.values()):
            unclaimed[form := _form(tensor)] -= 1
            # A subclass may own no memory.
            if unclaimed[form] < 0 and type(tensor) in (Tensor, nn.Parameter):
                new.append(torch.empty_like(tensor, device="cpu", requires_grad=False))
                self.reserved.setdefault(form, []).append(new[-1])
        return new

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
        copy = once_each(self._copy)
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

    def _copy(self, tensor: Tensor, where: str) -> Tensor:
        if not is_dense(tensor):
            return tensor.detach().to("cpu", copy=True)
        buffer = self._buffers.get(where)
        if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
            spare = self.reserved.get(_form(tensor))
            buffer = spare.pop() if spare else torch.empty_like(tensor, device="cpu", requires_grad=False)
            self._buffers[where] = buffer
        return buffer.copy_(tensor.detach())


def _form(tensor: Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()


def _same_bits(live: Tensor, written: Tensor) -> bool:
    if live.shape != written.shape or live.dtype != written.dtype:
        return False
    # Comparing them as integers means that NaN equals itself and -0.0 differs from 0.0.
    whole = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(live.element_size(), torch.int64)
    first, second = (tensor.detach().cpu().reshape(-1).view(whole) for tensor in (live, written))
    return torch.equal(first, second)
