"""Gives each training step its batch, of a dataset or a stream. Only this knows how steps make up epochs."""

import logging
from bisect import bisect_left
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from expcore.data.datasets import Data
from expcore.data.loader import BatchReader, LoaderOptions, MicroBatch, load_batches, moved, part
from expcore.data.order import LONGEST_LIST, ComputedOrder, epoch_order
from expcore.data.shards import Shards, using_workers
from expcore.data.streams import StreamReader, content_digest, packed, unpacked
from expcore.errors import UserError
from expcore.util.ranks import Ranks

log = logging.getLogger("expcore")


@dataclass
class _Source:
    """What the three kinds of source share. Steps and epochs count from 1."""

    data: Data
    seed: int
    batch_size: int
    drop_last: bool
    micro_batches: int
    ranks: Ranks
    options: LoaderOptions
    shift: int = field(default=0, kw_only=True)
    """What to add to a step to get its batch's number. Only `IndexedSource.keep_epochs` makes it nonzero."""

    def epochs_in(self, steps: int) -> int | None:
        """Count the epochs that this many steps begin, if an epoch's length is known."""
        return None

    def sync(self) -> None:
        """Collect the ranks' places in the data for a checkpoint, if they differ. Every rank must call it."""

    def _batch_reader(self, examples: Any) -> BatchReader:
        split = self.micro_batches, self.ranks.rank, self.ranks.size
        return BatchReader(examples, self.data.collate, self.seed, "data", *split)


@dataclass
class IndexedSource(_Source):
    """Takes batches from a dataset with a length."""

    always_lists: bool = False
    """Whether the run began under a release that listed the order of any length, so that it still must."""

    def __post_init__(self) -> None:
        examples, batch_size = len(self.data.train), self.batch_size
        self.steps_per_epoch = examples // batch_size if self.drop_last else -(-examples // batch_size)
        if self.steps_per_epoch == 0:
            raise UserError(
                f"The training split has {examples} examples, which make no batch of {batch_size}. "
                "Lower train.batch_size, or set train.drop_last to false."
            )

    def last_step(self, epochs: int | None, steps: int | None) -> int:
        return steps if steps is not None else (epochs or 0) * self.steps_per_epoch - self.shift

    def epochs_in(self, steps: int) -> int:
        return -(-steps // self.steps_per_epoch)

    def epoch(self, step: int) -> int:
        return (step + self.shift - 1) // self.steps_per_epoch + 1

    def ends_epoch(self, step: int) -> bool:
        return step + self.shift > 0 and (step + self.shift) % self.steps_per_epoch == 0

    def batches(self, first: int, last: int) -> Generator[list[MicroBatch]]:
        """Yield this rank's micro-batches for steps `first` to `last`. Close it to end the workers."""
        return load_batches(self._batch_reader(self.data.train), self._indices(first, last), self.options)

    def peek(self, step: int) -> Any:
        """Read one micro-batch of a step, which is the same on every rank, without starting workers."""
        parts, options = self.micro_batches * self.ranks.size, replace(self.options, workers=0)
        alone = replace(self, micro_batches=parts, ranks=Ranks(), options=options)
        with closing(alone.batches(step, step)) as batches:
            return next(batches)[0].batch

    def state_dict(self) -> dict[str, Any]:
        state = {"shift": self.shift, "per_epoch": self.steps_per_epoch}
        return state | {"computed": True} if self._computes_order else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.shift = state["shift"]
        self.always_lists = state.get("per_epoch") == self.steps_per_epoch and "computed" not in state

    def keep_epochs(self, state: Mapping[str, Any], step: int) -> None:
        """Count as many epochs as in `state`, whose epoch's length differed."""
        done = (step + state["shift"]) * self.steps_per_epoch // state.get("per_epoch", self.steps_per_epoch)
        self.shift = done - step

    @property
    def _computes_order(self) -> bool:
        return len(self.data.train) > LONGEST_LIST and self.data.weights is None and not self.always_lists

    def _order(self, epoch: int) -> Tensor | ComputedOrder:
        if self._computes_order:
            return ComputedOrder(self.seed, epoch, len(self.data.train))
        return epoch_order(self.seed, epoch, len(self.data.train), self.data.weights)

    def _indices(self, first: int, last: int) -> Iterator[tuple[int, Tensor]]:
        current = None
        for step in range(first, last + 1):
            epoch, position = divmod(step + self.shift - 1, self.steps_per_epoch)
            if epoch != current:
                current, indices = epoch, self._order(epoch)
            start = position * self.batch_size
            end = min(start + self.batch_size, len(self.data.train))
            yield step, indices[start:end] if self.data.shuffle else torch.arange(start, end)


@dataclass(frozen=True)
class _Step:
    """The examples that this rank has read for a step."""

    examples: list[Any]
    longest: int
    """The most examples that any rank has for the step."""
    is_dummy: bool = False
    """Whether its example is another rank's, which counts for nothing."""


@dataclass
class StreamSource(_Source):
    """Takes batches from a stream, and reads one step ahead to know whether a step ends its epoch.

    Every rank reads all of a stream and takes its share of each batch, unless `Data.sharded` is set.
    """

    shuffle_buffer: int | None

    def __post_init__(self) -> None:
        self._shards = self.ranks if self.data.sharded else Ranks()
        self._reader = StreamReader(self.data.train, self.shuffle_buffer or 0, self.seed, self._shards.rank)
        self._layout = [self.batch_size, self.drop_last, self.shuffle_buffer, self._shards.size]
        self._ends: list[int] = []
        self._origin: int | None = None  # The stream has been read in this layout since after this step.
        self._place: dict[str, Any] | None = None
        self._places: list[Any] | None = None
        self._next: list[Any] = []  # The stream yields these from that place on.

    def last_step(self, epochs: int | None, steps: int | None) -> int:
        if steps is None:
            raise UserError(
                "The training split is a stream, whose length is not known. Set train.steps, and set "
                "train.epochs to null."
            )
        return steps

    def epoch(self, step: int) -> int:
        return bisect_left(self._ends, step) + 1

    def ends_epoch(self, step: int) -> bool:
        return self._ends[self.epoch(step) - 1 :][:1] == [step]

    def batches(self, first: int, last: int) -> Generator[list[MicroBatch]]:
        """Yield this rank's micro-batches for steps `first` to `last`. Closing it rewinds the stream."""
        if self.options.workers and not isinstance(self.data.train, Shards):
            log.info("runtime.workers read a stream only if it is given as an expcore.data.Shards.")
        try:
            with using_workers(self.data.train, self.options.workers, self.batch_size // self._shards.size):
                ahead = self._resume(first) if first <= last else _Step([], 0)
                for step in range(first, last + 1):
                    current, self._place, self._places = ahead, self._reader.place(), None
                    ahead, self._next = self._read(step + 1), self._reader.newest
                    yield self._micro_batches(current, step)
        finally:
            self._reader.rewind()

    def peek(self, step: int) -> Any:
        """Read one micro-batch from the stream's start, which is the same on every rank."""
        examples = self._reader.take(-(-self.batch_size // (self.micro_batches * self.ranks.size)), 0)
        self._reader.rewind()
        if not (examples := next(filter(None, self._shards.gather(examples)), [])):
            raise self._empty()
        return BatchReader(examples, self.data.collate, self.seed, "data").read_all(0, self.options)[0].batch

    def sync(self) -> None:
        if self._shards.size > 1 and self._places is None:
            self._places = self._shards.gather(self._storable_place())

    def state_dict(self) -> dict[str, Any]:
        alone = [self._storable_place()] if self._shards.size == 1 else None
        places = self._places or alone or [None]
        state = {"layout": self._layout, "origin": self._origin, "ends": list(self._ends)}
        return {"shift": 0, "stream": state | {"places": None if None in places else places}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the stream's place. With another batch size, buffer or shard count, a new pass begins."""
        if saved := state.get("stream"):
            self._ends = list(saved["ends"])
            if saved["layout"] == self._layout:
                self._origin, self._places = saved["origin"], saved["places"]

    def keep_epochs(self, state: Mapping[str, Any], step: int) -> None:
        if self._origin is None and step:
            log.warning("The stream is read in another way than before, so it starts a new pass.")

    def _storable_place(self) -> Any:
        try:
            return self._place and packed(self._place) | {"next": content_digest(self._next)}
        except TypeError:
            return None

    def _resume(self, first: int) -> _Step:
        """Bring the stream to where it stood after step `first - 1`, and read the next step."""
        if self._origin is None:
            self._origin = first - 1
            self._ends += [first - 1] if first > 1 and not self.ends_epoch(first - 1) else []
        earlier = [end for end in self._ends if end <= self._origin]
        if self._places is not None:
            place = unpacked(self._places[self._shards.rank])
            self._ends = [end for end in self._ends if end < first - 1]
            self._reader.go_to(place)
            found = self._read(first)
            # A state may lack something, as that of a Hugging Face stream lacks the buffer of its shuffle.
            if all(self._shards.gather(place.get("next") == content_digest(self._reader.newest))):
                return found
        self._ends = earlier
        self._reader.begin_pass(len(self._ends), from_first_state=True)
        if first - 1 > self._origin:
            log.info(
                "The checkpoint could not hold the stream's place, so its %d steps are read again first. "
                "That takes state_dict and load_state_dict, with plain values and tensors in the state and "
                "the shuffle buffer, and a state that leads to the same next examples.",
                first - 1 - self._origin,
            )
        for step in range(self._origin + 1, first):
            self._read(step)
        return self._read(first)

    def _read(self, step: int) -> _Step:
        """Read a step's examples, and begin the next pass if the stream has ended."""
        found = self._take(step)
        if not found.longest and step - 1 > (self._ends[-1] if self._ends else 0):
            self._ends.append(step - 1)
            # A stream that has ended, and that does not start again by itself, goes back to its first state.
            for from_first_state in (False, True):
                if not found.longest:
                    self._reader.begin_pass(len(self._ends), from_first_state=from_first_state)
                    found = self._take(step)
        if not found.longest:
            raise self._empty()
        return found

    def _take(self, step: int) -> _Step:
        wanted = len(part(range(self.batch_size), self._shards.rank, self._shards.size))
        examples = self._reader.take(wanted, step)
        if self.drop_last and len(examples) < wanted:
            examples = []
        counts = self._shards.gather(len(examples))
        if any(counts) and not all(counts):  # A rank whose shard has ended computes on a dummy.
            dummy = next(filter(None, self._shards.gather(examples[:1])))
            if not examples:
                return _Step(dummy, max(counts), is_dummy=True)
        return _Step(examples, max(counts))

    def _micro_batches(self, found: _Step, step: int) -> list[MicroBatch]:
        reader = self._batch_reader(found.examples)
        if self._shards.size == 1:
            return reader.read_all(step, self.options)
        # Every rank takes as many micro-batches, since SyncBatchNorm syncs in each forward pass.
        count = min(self.micro_batches, found.longest)
        real = [] if found.is_dummy else list(range(len(found.examples)))
        parts = [(own or [0], len(own)) for own in (part(real, index, count) for index in range(count))]
        return moved(reader.read_parts(step, parts, self.options.device), self.options)

    def _empty(self) -> UserError:
        if self._ends:
            return UserError(
                f"The training stream gave no batch in pass {len(self._ends) + 1}. Its __iter__ must start "
                "from the beginning each time, so it cannot return a generator that was made once."
            )
        fix = "Lower train.batch_size, or set train.drop_last to false."
        fix = fix if self.drop_last else "Give it examples."
        return UserError(f"The training stream gives no batch of {self.batch_size}. {fix}")


@dataclass
class StepSource(_Source):
    """Gives each step the batch None, for a task that makes its own data. There are no epochs."""

    def last_step(self, epochs: int | None, steps: int | None) -> int:
        return steps or 0

    def epoch(self, step: int) -> None: ...

    def ends_epoch(self, step: int) -> bool:
        return False

    def batches(self, first: int, last: int) -> Generator[list[MicroBatch]]:
        return ([MicroBatch(None, self.batch_size)] * self.micro_batches for _ in range(first, last + 1))

    def peek(self, step: int) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {"shift": 0}

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def keep_epochs(self, state: Mapping[str, Any], step: int) -> None: ...


BatchSource = IndexedSource | StreamSource | StepSource
