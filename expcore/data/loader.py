"""Reads batches onto a device, in this process or in workers, with the same result."""

import copy
import dataclasses
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from expcore.data.order import LONGEST_LIST
from expcore.data.workers import KeptWorkers, Workers, one_thread
from expcore.util.randomness import reseed


class MicroBatch(NamedTuple):
    """A part of a batch. `examples` is 0 for a dummy, which a rank gets if a short batch leaves it none."""

    batch: Any
    examples: int


@dataclasses.dataclass(frozen=True)
class LoaderOptions:
    device: torch.device
    workers: int = 0
    slice_tensors: bool = True
    channels_last: bool = False


@dataclasses.dataclass(frozen=True)
class BatchReader(Dataset[list[MicroBatch]]):
    """Maps (number, indices) to this rank's micro-batches. The number seeds their randomness."""

    dataset: Any
    collate: Callable[[list[Any]], Any] | None
    seed: int
    stream: str
    micro_batches: int = 1
    rank: int = 0
    ranks: int = 1

    def __getitem__(self, job: tuple[int, list[int]]) -> list[MicroBatch]:
        return self.read(job, None)  # a worker cannot use a GPU

    def read(self, job: tuple[int, list[int]], device: torch.device | None) -> list[MicroBatch]:
        return self.read_parts(job[0], self.parts(job[1]), device)

    def read_all(self, number: int, options: LoaderOptions) -> list[MicroBatch]:
        """Read the whole dataset, which is a stream's examples, as one batch on the device."""
        return moved(self.read((number, list(range(len(self.dataset)))), options.device), options)

    def read_parts(
        self, number: int, parts: list[tuple[Any, int]], device: torch.device | None
    ) -> list[MicroBatch]:
        reseed(self.seed, self.stream, number, self.rank, device)
        return [MicroBatch(self._read(indices), examples) for indices, examples in parts]

    def parts(self, indices: Any) -> list[tuple[Any, int]]:
        """Return the indices and the number of real examples of each of this rank's micro-batches."""
        if self.micro_batches == self.ranks == 1:
            return [(indices, len(indices))]
        share = part(indices, self.rank, self.ranks)
        # Every rank takes as many micro-batches as rank 0, since SyncBatchNorm syncs in each forward pass.
        count = min(self.micro_batches, len(part(indices, 0, self.ranks)))
        parts = (part(share, index, count) for index in range(count))
        return [(own if len(own) else indices[:1], len(own)) for own in parts]

    def _read(self, indices: list[int]) -> Any:
        many = getattr(self.dataset, "__getitems__", None)
        examples = many(indices) if many else [self.dataset[index] for index in indices]
        return (self.collate or default_collate)(examples)


def load_batches(
    reader: BatchReader,
    jobs: Iterable[tuple[int, Tensor]],
    options: LoaderOptions,
    kept: KeptWorkers | None = None,
) -> Generator[list[MicroBatch]]:
    """Yield the micro-batches of each job, on the device. Close the generator to end its workers."""
    sliceable = _tensors(reader.dataset) if options.slice_tensors and reader.collate is None else None
    listed = ((number, indices.tolist()) for number, indices in jobs)
    if sliceable:
        source: Generator[list[MicroBatch]] = _sliced(reader, jobs, *sliceable)
    elif options.workers:
        pin = options.device.type == "cuda"
        workers = Workers(reader, options.workers, _pinnable if pin else list, pin=pin)
        source = kept.read(workers, listed) if kept else workers.read_once(listed)
    else:
        source = _in_this_process(reader, listed, options.device)
    with closing(source):
        if sliceable and options.device.type == "cpu" and not options.channels_last:
            yield from source
            return
        for micro_batches in source:
            yield moved(micro_batches, options)


def moved(micro_batches: list[MicroBatch], options: LoaderOptions) -> list[MicroBatch]:
    return [
        MicroBatch(move(batch, options.device, options.channels_last), examples)
        for batch, examples in micro_batches
    ]


def _pinnable(micro_batches: list[MicroBatch]) -> list[MicroBatch]:
    return [MicroBatch(unexpanded(batch), examples) for batch, examples in micro_batches]


def part(indices: Any, index: int, count: int) -> Any:
    """Split `indices` into `count` nearly equal parts, the longer ones first, and return one."""
    length, longer = divmod(len(indices), count)
    start = index * length + min(index, longer)
    return indices[start : start + length + (index < longer)]


def _tensors(dataset: Any) -> tuple[tuple[Tensor, ...], Tensor | None] | None:
    """Return a dataset's tensors and its rows of them, if slicing those gives what its examples would."""
    if type(dataset) is Subset and (inner := _tensors(dataset.dataset)):
        tensors, rows = inner
        if len(tensors[0]) > LONGEST_LIST:
            return None
        chosen = torch.as_tensor(dataset.indices, dtype=torch.int64, device="cpu")
        return tensors, (torch.arange(len(tensors[0])) if rows is None else rows)[chosen]
    if getattr(type(dataset), "__getitem__", None) is not TensorDataset.__getitem__:
        return None
    if hasattr(dataset, "__getitems__"):
        return None
    ordinary = all(
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not tensor.requires_grad
        for tensor in dataset.tensors
    )
    # Stacking keeps the layout of examples that are not contiguous, and a layout can change the last bits.
    sliceable = ordinary and all(tensor[0].is_contiguous() for tensor in dataset.tensors)
    return (dataset.tensors, None) if sliceable else None


def _sliced(
    reader: BatchReader, jobs: Iterable[tuple[int, Tensor]], tensors: tuple[Tensor, ...], rows: Tensor | None
) -> Generator[list[MicroBatch]]:
    for _, indices in jobs:
        yield [
            MicroBatch([tensor.index_select(0, chosen) for tensor in tensors], examples)
            for chosen, examples in reader.parts(indices if rows is None else rows[indices])
        ]


def _in_this_process(
    reader: BatchReader, jobs: Iterable[tuple[int, list[int]]], device: torch.device
) -> Generator[list[MicroBatch]]:
    for job in jobs:
        with one_thread():
            micro_batches = reader.read(job, device)
        yield micro_batches


def move(batch: Any, device: torch.device, channels_last: bool = False) -> Any:
    """Move a batch of any structure to a device."""

    def on_device(thing: Any) -> Any:
        if not isinstance(thing, Tensor):
            result = thing.to(device)
            return thing if result is None else result  # Some objects move in place.
        if thing.device != device:
            thing = _send(thing, device)
        if channels_last and thing.dim() == 4:  # On the host, this would be slow, and would undo the pinning.
            return thing.contiguous(memory_format=torch.channels_last)
        return thing

    return _map(batch, on_device)


def unexpanded(batch: Any) -> Any:
    """Copy each expanded tensor of a batch into memory of its own, since it could not be pinned."""

    def own_memory(thing: Any) -> Any:
        is_expanded = isinstance(thing, Tensor) and thing.layout == torch.strided and 0 in thing.stride()
        return thing.contiguous() if is_expanded else thing

    return _map(batch, own_memory, inside_movable=True)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        pinned: Tensor = unexpanded(tensor).pin_memory()
        return pinned.to(device, non_blocking=True)
    # MPS has no float64, which is what a Python float collates to.
    if device.type == "mps" and tensor.dtype == torch.float64:
        tensor = tensor.float()
    return tensor.to(device)


def _map(batch: Any, change: Callable[[Any], Any], inside_movable: bool = False) -> Any:
    """Apply `change` to each tensor, and to each object with a `to` method unless told to look inside it."""
    if type(batch) is list:  # Lists are the commonest batches, so they come first.
        return [_map(item, change, inside_movable) for item in batch]
    if isinstance(batch, Tensor) or (not inside_movable and callable(getattr(batch, "to", None))):
        return change(batch)
    if isinstance(batch, list | tuple):
        items = [_map(item, change, inside_movable) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        entries = {key: _map(item, change, inside_movable) for key, item in batch.items()}
        if type(batch) is dict or not hasattr(batch, "update"):
            return entries
        same_kind: Any = copy.copy(batch)
        same_kind.update(entries)
        return same_kind
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        changed = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(changed, field.name, _map(getattr(batch, field.name), change, inside_movable))
        return changed
    return batch
