"""Interleaves the shards of a stream, in an order that does not depend on which process reads each.

The shards are dealt to a few lanes, and the lanes take turns to give an example. A lane reads its shards one
after another, in chunks that are seeded by their numbers. Its place is the shard's state before its current
chunk, so a resume reads one chunk of each lane again, and checks that it is the same.
"""

import copy
import logging
import random
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from expcore.data.streams import content_digest, packed, set_state, state_of, unpacked
from expcore.data.workers import IteratorWorkers, one_thread
from expcore.errors import UserError
from expcore.util.randomness import random_state, reseed, set_random_state

log = logging.getLogger("expcore")

_CHUNK = 16  # This is part of the order of random draws, and of the checkpoints.
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CHANGEABLE = (list, dict, set, deque, bytearray)

Shard = tuple[int, Callable[[], Any]]
"""A shard's number, and a function that makes it as it was at first."""


class Shards(IterableDataset[Any]):
    """A stream made of shards, which `runtime.workers` processes can read side by side.

    Give it a list of streams, or a Hugging Face `IterableDataset` of several shards. It takes one example
    from each of `at_once` shards in turn, so at most that many workers have work.

    Example: `Data(Shards([Lines(file) for file in sorted(path.glob("*.txt"))]))`.
    """

    def __init__(self, streams: Iterable[Any], at_once: int = 8) -> None:
        if type(at_once) is not int or at_once < 1:
            raise UserError(f"Shards needs a whole number from 1 up as at_once, not {at_once!r}.")
        shards = list(enumerate(_shard_makers(streams, at_once)))
        self._lanes = [shards[lane::at_once] for lane in range(min(at_once, len(shards)))]
        self._epoch, self._workers, self._ahead = 0, 0, 0
        self._open: Generator[Any] | None = None
        self._seed: int | None = None
        self._turn, self._places = 0, list[Any]([None] * len(self._lanes))

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed, "turn": self._turn, "lanes": [own and dict(own) for own in self._places]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a place, and end the workers. The state of another stream leads to the beginning."""
        self._close()
        self._rewind()
        if isinstance(state, Mapping) and len(state.get("lanes", ())) == len(self._lanes):
            self._seed, self._turn = state["seed"], state["turn"]
            self._places = [own and dict(own) for own in state["lanes"]]

    def __iter__(self) -> Iterator[Any]:
        self._close()
        if self._seed is None:  # The caller has seeded `random` by the run, the pass and the rank.
            self._seed = random.getrandbits(62)
        self._open = self._examples(self._seed)
        return self._open

    def _rewind(self) -> None:
        self._seed, self._turn, self._places = None, 0, [None] * len(self._lanes)

    def _close(self) -> None:
        if self._open is not None:
            self._open.close()
            self._open = None

    def _examples(self, seed: int) -> Generator[Any]:
        lanes, places = range(len(self._lanes)), self._places
        makers = [partial(_read_lane, self._lanes[lane], seed, self._epoch, places[lane]) for lane in lanes]
        skipped = [place["used"] if place else 0 for place in places]
        held, live = [deque[Any]() for _ in lanes], set(lanes)
        ahead = max(2, -(-self._ahead // (_CHUNK * len(lanes))))
        with closing(IteratorWorkers(makers, self._workers, ahead)) as chunks:
            while live:
                lane = self._turn
                while lane in live and not held[lane]:
                    if (chunk := chunks.next_of(lane)) is None:
                        live.remove(lane)
                        break
                    if chunk.was_replayed:
                        message = "Shard %d has no state that leads to its place, so it was read again."
                        log.info(message, chunk.place["shard"])
                    places[lane] = chunk.place | {"used": skipped[lane]}
                    held[lane] += chunk.examples[skipped[lane] :]
                    skipped[lane] = 0
                self._turn = (lane + 1) % len(lanes)
                if held[lane]:
                    places[lane]["used"] += 1
                    yield held[lane].popleft()
        self._rewind()


@contextmanager
def using_workers(stream: Any, workers: int, batch_size: int) -> Iterator[None]:
    """Let workers read a `Shards` during the block, two batches ahead. Any other stream is left alone."""
    if not isinstance(stream, Shards):
        yield
        return
    stream._workers, stream._ahead = workers, 2 * batch_size
    try:
        yield
    finally:
        stream._workers = 0


class _Chunk(NamedTuple):
    examples: list[Any]
    place: dict[str, Any]
    """What it takes to read this chunk again, and to recognize it."""
    was_replayed: bool = False


def _read_lane(shards: list[Shard], seed: int, epoch: int, place: Any) -> Iterator[_Chunk]:
    """Yield a lane's chunks, from the one at `place` on."""
    for shard in shards:
        if place is None or shard[0] > place["shard"]:
            yield from _read_shard(shard, seed, epoch)
        elif shard[0] == place["shard"]:
            if place["state"] is not None:
                with closing(_read_shard(shard, seed, epoch, place)) as chunks:
                    if (first := next(chunks, None)) and first.place["digest"] == place["digest"]:
                        yield first
                        yield from chunks
                        continue
            for index, chunk in enumerate(islice(_read_shard(shard, seed, epoch), place["chunk"], None)):
                yield chunk._replace(was_replayed=index == 0 and place["chunk"] > 0)


def _read_shard(shard: Shard, seed: int, epoch: int, place: Any = None) -> Generator[_Chunk]:
    number, make = shard
    with _as_in_a_worker(seed, f"open/{number}", 0):
        stream = make()
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        if place:
            set_state(stream, unpacked(place["state"]))
        examples = iter(stream)
    # A Hugging Face stream does not report a new state before its first example.
    state = place and place["state"]
    for index in count(place["chunk"] if place else 0):
        with _as_in_a_worker(seed, f"shard/{number}", index):
            chunk = list(islice(examples, _CHUNK))
        if chunk:
            digest = content_digest([chunk[0], chunk[-1]])
            yield _Chunk(chunk, {"shard": number, "chunk": index, "state": state, "digest": digest})
        if len(chunk) < _CHUNK:
            return
        try:
            state = packed(state_of(stream))
        except TypeError:
            state = None


@contextmanager
def _as_in_a_worker(seed: int, name: str, index: int) -> Iterator[None]:
    """Give the block one thread and random numbers of its own, since both can change an example's bits."""
    state = random_state()
    reseed(seed, name, index)
    try:
        with one_thread():
            yield
    finally:
        set_random_state(state)


def _shard_makers(streams: Any, at_once: int) -> list[Callable[[], Any]]:
    if isinstance(streams, IterableDataset):
        if not (hasattr(streams, "num_shards") and hasattr(streams, "shard")):
            raise UserError(
                f"Shards cannot split a {type(streams).__name__}. Give it a list with one stream for each "
                "shard, or a Hugging Face IterableDataset."
            )
        if _skips_or_takes(state_of(streams)):
            raise UserError(
                "Shards cannot split a stream after skip() or take(), which would then apply to each shard, "
                "so that held-out examples could be trained on. Split the data by its files, or by filter()."
            )
        total = min(at_once, streams.num_shards)
        return [partial(streams.shard, total, index, contiguous=False) for index in range(total)]
    listed = list(streams)
    if not listed or not all(isinstance(stream, IterableDataset) for stream in listed):
        raise UserError("Shards needs one or more streams, each an IterableDataset.")
    return [partial(_fresh, stream, state_of(stream)) for stream in listed]


def _skips_or_takes(state: Any) -> bool:
    """Tell by a Hugging Face stream's state whether it has one of those steps."""
    if isinstance(state, Mapping):
        kinds = ("SkipExamplesIterable", "TakeExamplesIterable")
        return state.get("type") in kinds or any(map(_skips_or_takes, state.values()))
    return isinstance(state, list) and any(map(_skips_or_takes, state))


def _fresh(stream: Any, first_state: Any) -> Any:
    """Copy a stream, so that a pass in this process leaves no more trace on it than one in a worker does.

    A deep copy would read a mapped file into memory.
    """

    def own(value: Any) -> Any:
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            return copy.deepcopy(value)
        return copy.copy(value) if isinstance(value, _CHANGEABLE) else value

    fresh = copy.copy(stream)
    fresh.__dict__ = {name: own(value) for name, value in vars(fresh).items()}
    set_state(fresh, first_state)
    return fresh
