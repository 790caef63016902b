"""Scores a task on a split, counting each example once."""

from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from expcore.data.datasets import Split
from expcore.data.loader import BatchReader, LoaderOptions, MicroBatch, load_batches, moved
from expcore.data.streams import chunks
from expcore.data.workers import KeptWorkers
from expcore.devices import autocast
from expcore.errors import UserError
from expcore.evaluation.stateful import StatefulMetrics
from expcore.task import Task, evaluating
from expcore.util.kernels import HeapTrimmer
from expcore.util.randomness import reseed
from expcore.util.ranks import Ranks

CONFUSION = "confusion"


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, Any]
    """These are floats, and the confusion matrix if the task has one."""
    per_example: dict[str, Any]
    """These outputs of `Task.evaluate` have one value of its own for each example."""
    row_shapes: dict[str, torch.Size] | None
    """If the metrics follow from `per_example` alone, these are the shapes in which they take its rows."""
    examples: int


class _Batch(NamedTuple):
    start: int
    examples: int
    outputs: dict[str, Any]
    not_per_example: set[str]


@dataclass(frozen=True)
class Scorer:
    task: Task
    seed: int
    batch_size: int
    precision: str
    options: LoaderOptions
    ranks: Ranks
    max_batches: int | None = None
    """`score` stops after this many batches, if the metrics can be computed from so few."""
    keeps_examples: bool = False
    workers: KeptWorkers | None = None

    def score(self, split: str, examples: Split) -> Scores:
        if self.max_batches is not None:
            with suppress(Exception):  # a real fault shows again on the whole split
                return self.score_batches(split, examples, self.max_batches)
        return self.score_batches(split, examples, None)

    def score_batches(self, split: str, examples: Split, most: int | None) -> Scores:
        ranks = self.ranks
        # A stream may turn out to have any number of batches.
        count = (
            0
            if isinstance(examples, IterableDataset)
            else len(range(0, len(examples), self.batch_size)[:most])
        )
        with evaluating(self.task, split), StatefulMetrics(self.task) as stateful:
            if stateful and count < ranks.size:
                # torchmetrics cannot join the state of a rank that had no batch, so each scores them all.
                stateful.keep_local()
                ranks = Ranks()
            # Whole batches go to the ranks, with randomness keyed by the batch, so their number is no matter.
            by_rank = ranks.gather(self._outputs(split, self._batches(split, examples, most, ranks)))
            batches = sorted((each for own in by_rank for each in own), key=lambda each: each.start)
            if not (total := sum(each.examples for each in batches)):
                raise UserError(
                    f"The {split} stream gave no example. Its __iter__ must start from the beginning each "
                    "time."
                )
            outputs = _joined([each.outputs for each in batches])
            per_example = _per_example(batches, outputs) if self.keeps_examples else {}
            shapes = {name: each.shape[1:] for name, each in outputs.items() if isinstance(each, Tensor)}
            is_whole = per_example.keys() == outputs.keys() and not stateful
            del by_rank, batches
            stateful.release_unused()
            reseed(self.seed, f"metrics/{split}", device=self.options.device)
            with torch.enable_grad():
                metrics = self.task.metrics(dict(outputs))
        # Every rank must come to the same decisions.
        agreed = self.ranks.gather(as_floats(metrics, f"{type(self.task).__name__}.metrics"))[0]
        return Scores(agreed, per_example, shapes if is_whole else None, total)

    def _batches(
        self, split: str, examples: Split, most: int | None, ranks: Ranks
    ) -> Generator[tuple[int, list[MicroBatch]]]:
        """Yield this rank's batches, each with the position of its first example."""
        size, collate, name = self.batch_size, self.task.data.collate, f"data/{split}"
        if isinstance(examples, IterableDataset):
            with closing(chunks(examples, size, self.seed, f"stream/{split}")) as found:
                for start, chunk in islice(found, ranks.rank, most, ranks.size):
                    job = start, list(range(len(chunk)))
                    yield (
                        start,
                        moved(
                            BatchReader(chunk, collate, self.seed, name).read(job, self.options.device),
                            self.options,
                        ),
                    )
            return
        starts = range(0, len(examples), size)[:most][ranks.rank :: ranks.size]
        jobs = ((start, torch.arange(start, min(start + size, len(examples)))) for start in starts)
        reader = BatchReader(examples, collate, self.seed, name)
        with closing(load_batches(reader, jobs, self.options, self.workers)) as batches:
            yield from zip(starts, batches, strict=False)

    def _outputs(self, split: str, batches: Generator[tuple[int, list[MicroBatch]]]) -> list[_Batch]:
        outputs, heap = [], HeapTrimmer()
        with closing(batches), torch.no_grad():
            for start, [(batch, count)] in batches:
                reseed(self.seed, f"evaluate/{split}", start, device=self.options.device)
                with autocast(self.precision, self.options.device)():
                    result = self.task.evaluate(batch)
                if not isinstance(result, Mapping):
                    raise UserError(
                        f"{type(self.task).__name__}.evaluate returned a {type(result).__name__}. "
                        'Return a dict of tensors, such as {"loss": losses}.'
                    )
                rows = {name: _rows(name, value, count) for name, value in result.items()}
                others = {name for name in rows if not _has_one_each(rows[name], count)}
                outputs.append(_Batch(start, count, rows, others))
                heap.trim_if_grown()
        return outputs


def as_floats(metrics: object, source: str) -> dict[str, Any]:
    if not isinstance(metrics, Mapping):
        raise UserError(f"{source} must give a dict of metrics, not a {type(metrics).__name__}.")
    found: dict[str, Any] = {}
    for name, value in metrics.items():
        try:
            tensor = torch.as_tensor(value, dtype=None if hasattr(value, "dtype") else torch.float64).detach()
        except (TypeError, ValueError, RuntimeError):
            tensor = torch.empty(0)
        if name == CONFUSION and tensor.dim() == 2 and tensor.shape[0] == tensor.shape[1]:
            found[name] = tensor.long().tolist()
        elif tensor.numel() == 1 and isinstance(name, str) and name.isprintable():
            found[name] = float(tensor)
        else:
            raise UserError(
                f"{source} gives {name!r}, which is not one number under a one-line name. "
                "Reduce it, or save it in Task.artifacts."
            )
    return found


def _rows(name: str, value: Any, count: int) -> Any:
    if isinstance(value, list | tuple) and not all(isinstance(each, int | float) for each in value):
        return [_own_copy(each) if isinstance(each, Tensor) else each for each in value]  # text, for instance
    rows = _own_copy(torch.as_tensor(value))
    if rows.dtype in (torch.float16, torch.bfloat16):
        rows = rows.float()
    if rows.dim() > 0:
        return rows
    return (rows.double() / count if name == "weight" else rows).expand(count)


def _own_copy(tensor: Tensor) -> Tensor:
    """A slice would keep the whole tensor behind it in memory, and a buffer may be written again."""
    return tensor.detach().to("cpu", copy=True)


def _has_one_each(rows: Any, count: int) -> bool:
    """A single number has been expanded, with no stride. For a batch of one, it is that example's too."""
    if not isinstance(rows, Tensor):
        return len(rows) == count
    return len(rows) == rows.numel() == count and (count == 1 or rows.stride(0) != 0)


def _per_example(batches: list[_Batch], joined: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, values in joined.items():
        if not all(name in each.outputs and name not in each.not_per_example for each in batches):
            continue
        if not isinstance(values, Tensor):
            found[name] = list(values)
        elif not _repeats_means([each.outputs[name] for each in batches]):
            found[name] = values.flatten().clone()  # `Task.metrics` may change its own in place.
    return found


def _repeats_means(parts: list[Tensor]) -> bool:
    """Tell whether a task has filled each batch with its mean. Equal whole numbers are probably real."""
    several = [part.flatten() for part in parts if len(part) > 1]
    constant = bool(several) and all(bool((part == part[0]).all()) for part in several)
    return constant and several[0].is_floating_point() and any(float(part[0]) % 1 for part in several)


def _joined(batches: list[dict[str, Any]]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for name in dict.fromkeys(name for outputs in batches for name in outputs):
        parts = [outputs[name] for outputs in batches if name in outputs]
        if not isinstance(parts[0], Tensor):
            joined[name] = [item for part in parts for item in part]
        elif len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
            raise UserError(
                f"Task.evaluate gives {name!r} rows of different shapes, {sorted(shapes)[:2]}. "
                "Reduce it to one value per example, or flatten it."
            )
        else:
            joined[name] = torch.cat(parts)
    return joined
