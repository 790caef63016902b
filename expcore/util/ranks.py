"""Communicates among the processes of one run."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from expcore.errors import UserError

T = TypeVar("T")

SLOW_START = timedelta(days=1)
"""The time that a machine may take to join a run, or to load its data and its model."""
_BUCKET_BYTES = 32 * 2**20
_OF_TORCHRUN = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    control: Any = None
    """A gloo group through which the ranks agree on a flag without waiting for a GPU."""
    hidden: Any = None
    """torch's default group, while `hide` keeps it from all other code."""

    @staticmethod
    def current() -> "Ranks":
        if dist.is_available() and dist.is_initialized():
            control = (
                None if dist.get_backend() == "gloo" else dist.new_group(backend="gloo", timeout=SLOW_START)
            )
            return Ranks(dist.get_rank(), dist.get_world_size(), control)
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "TORCHELASTIC_RUN_ID" in os.environ:
            raise UserError(
                "Under torchrun, call torch.distributed.init_process_group() before opening a Run."
            )
        return Ranks()

    def hide(self) -> "Ranks":
        """Make this process look alone from now on. Only `gather` and `any` of the result reach the others.

        Code that finds a default group, as torchmetrics does, expects every rank to make the same calls.
        """
        group, dist.group.WORLD = dist.group.WORLD, None
        for name in _OF_TORCHRUN:
            os.environ.pop(name, None)
        return replace(self, control=self.control or group, hidden=group)

    @contextmanager
    def exposed(self) -> Iterator[None]:
        """Give torch its default group back for the block, if it is hidden."""
        if self.hidden is None:
            yield
            return
        before, dist.group.WORLD = dist.group.WORLD, self.hidden
        try:
            yield
        finally:
            dist.group.WORLD = before

    def gather(self, value: T) -> list[T]:
        """Return the values of all ranks, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self.exposed():
            dist.all_gather_object(values, value, group=self.control)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """Tell for each flag whether some rank has set it."""
        votes = torch.tensor(flags, dtype=torch.int32)
        with self.exposed():
            dist.all_reduce(votes, group=self.control)
        return [count > 0 for count in votes.tolist()]

    def all_reduce(self, tensors: Iterable[torch.Tensor]) -> None:
        """Replace each tensor by its sum over the ranks. The order of the additions is fixed."""
        self._in_buckets(tensors, dist.all_reduce)

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Replace each tensor by rank 0's tensor."""
        self._in_buckets(tensors, lambda flat: dist.broadcast(flat, 0))

    @torch.no_grad()
    def _in_buckets(self, tensors: Iterable[torch.Tensor], exchange: Any) -> None:
        if self.size == 1:
            return
        buckets: dict[torch.dtype, list[list[torch.Tensor]]] = {}
        filled: dict[torch.dtype, int] = {}
        for tensor in tensors:
            if filled.get(tensor.dtype, _BUCKET_BYTES) >= _BUCKET_BYTES:
                buckets.setdefault(tensor.dtype, []).append([])
                filled[tensor.dtype] = 0
            buckets[tensor.dtype][-1].append(tensor)
            filled[tensor.dtype] += tensor.nbytes
        for bucket in (bucket for same_type in buckets.values() for bucket in same_type):
            flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
            exchange(flat)
            for tensor, part in zip(bucket, flat.split([member.numel() for member in bucket]), strict=True):
                tensor.copy_(part.view(tensor.shape))
