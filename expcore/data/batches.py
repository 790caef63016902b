"""Gives each training step its batch. Nothing else knows how steps make up epochs."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from expcore.data.datasets import Data
from expcore.data.loader import BatchReader, LoaderOptions, MicroBatch, load_batches
from expcore.data.stream_batches import StreamSource
from expcore.errors import UserError
from expcore.util.randomness import generator
from expcore.util.ranks import Ranks


@dataclass(frozen=True)
class Sampler:
    """An epoch's order depends only on the seed and the epoch, so a resume replays nothing."""

    seed: int
    examples: int
    weights: Tensor | None = None

    def indices(self, epoch: int) -> Tensor:
        source = generator(self.seed, "order", epoch)
        if self.weights is None:
            return torch.randperm(self.examples, generator=source, device="cpu")
        # torch.multinomial takes at most 2**24 examples.
        bounds = torch.as_tensor(self.weights, dtype=torch.float64, device="cpu").cumsum(0)
        draws = torch.rand(self.examples, generator=source, dtype=torch.float64, device="cpu") * bounds[-1]
        return torch.searchsorted(bounds, draws, right=True).clamp_(max=self.examples - 1)


@dataclass
class IndexedSource:
    """Takes batches from a dataset with a length. Steps and epochs count from 1."""

    data: Data
    seed: int
    batch_size: int
    drop_last: bool
    micro_batches: int
    ranks: Ranks
    options: LoaderOptions
    shift: int = 0
    """Adding this to a step gives its batch's number. Only `keep_epochs` makes it other than 0."""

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
        """Count the epochs that this many steps begin."""
        return -(-steps // self.steps_per_epoch)

    def epoch(self, step: int) -> int:
        return (step + self.shift - 1) // self.steps_per_epoch + 1

    def ends_epoch(self, step: int) -> bool:
        return step + self.shift > 0 and (step + self.shift) % self.steps_per_epoch == 0

    def batches(self, first: int, last: int) -> Generator[list[MicroBatch]]:
        """Yield this rank's micro-batches for steps `first` to `last`. Close it to end the workers."""
        split = self.micro_batches, self.ranks.rank, self.ranks.size
        reader = BatchReader(self.data.train, self.data.collate, self.seed, "data", *split)
        return load_batches(reader, self._indices(first, last), self.options)

    def peek(self, step: int) -> Any:
        """Read one micro-batch of a step, which is the same on every rank, without starting workers."""
        parts, options = self.micro_batches * self.ranks.size, replace(self.options, workers=0)
        alone = replace(self, micro_batches=parts, ranks=Ranks(), options=options)
        with closing(alone.batches(step, step)) as batches:
            return next(batches)[0].batch

    def sync(self) -> None:
        """The ranks share one place in the data, so there is nothing to collect for a checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        return {"shift": self.shift, "per_epoch": self.steps_per_epoch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.shift = state["shift"]

    def keep_epochs(self, state: Mapping[str, Any], step: int) -> None:
        """Continue after as many epochs as `state` had done at `step`, though an epoch had another length."""
        done = (step + state["shift"]) * self.steps_per_epoch // state.get("per_epoch", self.steps_per_epoch)
        self.shift = done - step

    def _indices(self, first: int, last: int) -> Iterator[tuple[int, Tensor]]:
        sampler = Sampler(self.seed, len(self.data.train), self.data.weights)
        current, indices = None, torch.empty(0)
        for step in range(first, last + 1):
            epoch, position = divmod(step + self.shift - 1, self.steps_per_epoch)
            if epoch != current:
                current, indices = epoch, sampler.indices(epoch)
            start = position * self.batch_size
            yield step, indices[start : start + self.batch_size]


BatchSource = IndexedSource | StreamSource
