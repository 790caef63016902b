"""Reads an IterableDataset pass after pass, through a shuffle buffer, from a place that can be saved."""

import copy
import hashlib
import random
import weakref
from collections.abc import Generator, Iterator, Mapping
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from expcore.util.randomness import key, reseed

_SCALAR = "__numpy_scalar__"
_FIRST_STATES: dict[int, Any] = {}


def has_state(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def state_of(stream: Any) -> Any:
    return copy.deepcopy(stream.state_dict()) if has_state(stream) else None


def set_state(stream: Any, state: Any) -> None:
    if has_state(stream):
        stream.load_state_dict(copy.deepcopy(state))


def first_state(stream: Any) -> Any:
    """Return the state that a stream had when it was first seen.

    It is asked only once, since a Hugging Face stream reports its old place until it is next iterated.
    """
    if id(stream) not in _FIRST_STATES:
        _FIRST_STATES[id(stream)] = state_of(stream)
        weakref.finalize(stream, _FIRST_STATES.pop, id(stream))
    return _FIRST_STATES[id(stream)]


def chunks(stream: Any, size: int, seed: int, name: str) -> Generator[tuple[int, list[Any]]]:
    """Yield the first index and the examples of each batch of one pass, seeding each batch by that index."""
    set_state(stream, first_state(stream))
    try:
        reseed(seed, name)
        examples = iter(stream)
        for start in count(0, size):
            reseed(seed, name, start)
            if not (chunk := list(islice(examples, size))):
                return
            yield start, chunk
    finally:
        set_state(stream, first_state(stream))


class StreamReader:
    """Takes each step's examples from a stream, through a shuffle buffer.

    The stream's own randomness, and the buffer's, depend only on the seed, the step and the shard.
    """

    def __init__(self, stream: Any, buffer_size: int, seed: int, shard: int) -> None:
        self._stream, self._size, self._seed, self._shard = stream, buffer_size, seed, shard
        self._first_state = first_state(stream)
        self._examples: Iterator[Any] | None = None
        self._buffer: list[Any] = []
        self._epoch, self._has_ended = 0, False
        self.newest: list[Any] = []
        """The examples that the stream yielded for the latest step."""

    def begin_pass(self, epoch: int, *, from_first_state: bool) -> None:
        """Start a pass from the stream's first state, or from its current one if it moves on by itself.

        That state is loaded again, since a stream that was resumed must not differ from one that was not.
        """
        set_state(self._stream, self._first_state if from_first_state else state_of(self._stream))
        self._examples, self._buffer, self._epoch, self._has_ended = None, [], epoch, False

    def take(self, wanted: int, step: int) -> list[Any]:
        """Return `wanted` examples, or fewer at the end of the pass."""
        if self._examples is None and not self._has_ended:
            if hasattr(self._stream, "set_epoch"):
                self._stream.set_epoch(self._epoch)
            reseed(self._seed, "pass", self._epoch, self._shard)
            self._examples = iter(self._stream)
        reseed(self._seed, "stream", step, self._shard)
        if not self._size:
            return self._read(wanted)
        buffer = self._buffer
        taken: list[Any] = []
        buffer += self._read(self._size + wanted - len(buffer))
        choose = random.Random(key(self._seed, "shuffle", step, self._shard)).randrange
        while buffer and len(taken) < wanted:
            place = choose(len(buffer))
            buffer[place], buffer[-1] = buffer[-1], buffer[place]
            taken.append(buffer.pop())
        return taken

    def place(self) -> dict[str, Any] | None:
        """Return the reader's position, or None if the stream has no state. This runs at each step."""
        if not has_state(self._stream):
            return None
        ours = {"buffer": list(self._buffer), "epoch": self._epoch, "ended": self._has_ended}
        return {"stream": state_of(self._stream), **ours}

    def go_to(self, place: Mapping[str, Any]) -> None:
        set_state(self._stream, place["stream"])
        self._examples, self._buffer = None, list(place["buffer"])
        self._epoch, self._has_ended = place["epoch"], place["ended"]

    def rewind(self) -> None:
        self.begin_pass(0, from_first_state=True)

    def _read(self, wanted: int) -> list[Any]:
        self.newest = []
        if self._examples is not None and not self._has_ended:
            self.newest = list(islice(self._examples, wanted))
            self._has_ended = len(self.newest) < wanted
        return list(self.newest)


def content_digest(value: Any) -> str:
    """Hash the numbers and text in examples. Any other object counts only by its type."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = value.float() if value.is_floating_point() else value  # NumPy has no bfloat16.
    if isinstance(value, Mapping | list | tuple):
        parts = value.items() if isinstance(value, Mapping) else value
        content = "".join(map(content_digest, parts)).encode()
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        content = content_digest(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    else:
        content = ascii(value if isinstance(value, int | float | str | bytes) else type(value)).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def packed(value: Any) -> Any:
    """Prepare a place for a checkpoint. Raise TypeError if it would not come back from one as it is."""
    if type(value) is torch.Tensor:
        return value.detach().clone()  # A view would take its whole storage along.
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return {_SCALAR: np.array([value])}
    if type(value) is dict:
        return {packed(name): packed(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(packed, value))
    is_array = type(value) is np.ndarray and value.dtype.kind in "biufc"
    if is_array or value is None or type(value) in (bool, int, float, str, bytes, torch.dtype):
        return value
    raise TypeError(type(value).__name__)


def unpacked(value: Any) -> Any:
    """Undo `packed`."""
    if type(value) is dict:
        if _SCALAR in value:
            return value[_SCALAR][0]
        return {name: unpacked(item) for name, item in value.items()}
    return type(value)(map(unpacked, value)) if type(value) in (list, tuple) else value
