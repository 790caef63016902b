"""Scores a task on a split, counting each example once, and measures how each metric varies over it."""

import logging
import math
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import IterableDataset, Subset

from expcore.data.datasets import Split
from expcore.data.loader import BatchReader, LoaderOptions, MicroBatch, load_batches, moved
from expcore.data.streams import chunks
from expcore.data.workers import KeptWorkers
from expcore.devices import autocast
from expcore.errors import UserError
from expcore.task import Task, defines, evaluating
from expcore.util.kernels import HeapTrimmer
from expcore.util.randomness import reseed
from expcore.util.ranks import Ranks

log = logging.getLogger("expcore")

CONFUSION = "confusion"
_JACKKNIFE_BLOCKS = 100
_SCORED_BLOCKS = 20  # This divides the other, so that the finer blocks can be joined into these.


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, Any]
    """Floats, and the confusion matrix if the task has one."""
    per_example: dict[str, Any]
    """The outputs of `Task.evaluate` that have one value for each example."""
    row_shapes: dict[str, torch.Size] | None
    """The shapes in which the metrics take the rows of `per_example`, if they follow from those alone."""
    examples: int


class _Batch(NamedTuple):
    start: int
    examples: int
    outputs: dict[str, Any]
    not_per_example: set[str]


@dataclass(frozen=True)
class Scorer:
    """Runs `Task.evaluate` over a split's batches, and `Task.metrics` on the joined outputs."""

    task: Task
    seed: int
    batch_size: int
    precision: str
    options: LoaderOptions
    ranks: Ranks
    max_batches: int | None = None
    """The batches after which `score` stops, if the metrics can be computed from so few."""
    keeps_examples: bool = False
    workers: KeptWorkers | None = None

    def score(self, split: str, examples: Split) -> Scores:
        if self.max_batches is not None:
            with suppress(Exception):  # a real fault shows again on the whole split
                return self.score_batches(split, examples, self.max_batches)
        return self.score_batches(split, examples, None)

    def score_batches(self, split: str, examples: Split, most: int | None) -> Scores:
        """Score the first `most` batches of a split, or all of them."""
        if (own := self.task.data.batch_sizes.get(split, self.batch_size)) != self.batch_size:
            return replace(self, batch_size=own).score_batches(split, examples, most)
        if hasattr(self.task, "score_split"):
            return self._scored_by_task(split, examples, most)
        # A stream may turn out to have any number of batches.
        size = 0 if isinstance(examples, IterableDataset) else len(examples)
        ranks, count = self.ranks, len(range(0, size, self.batch_size)[:most])
        with evaluating(self.task, split), StatefulMetrics(self.task) as stateful:
            if stateful and count < ranks.size:
                # torchmetrics cannot join the state of a rank that had no batch, so each scores them all.
                stateful.keep_local()
                ranks = Ranks()
            # Whole batches go to the ranks, with randomness keyed by the batch, so their number is no matter.
            by_rank = ranks.gather(self._outputs(split, self._batches(split, examples, most, ranks)))
            batches = sorted((batch for own in by_rank for batch in own), key=lambda batch: batch.start)
            if not (total := sum(batch.examples for batch in batches)):
                raise _empty_stream(split)
            outputs = _joined([batch.outputs for batch in batches])
            per_example = _per_example(batches, outputs) if self.keeps_examples else {}
            shapes = {name: rows.shape[1:] for name, rows in outputs.items() if isinstance(rows, Tensor)}
            is_whole = per_example.keys() == outputs.keys() and not stateful
            del by_rank, batches
            stateful.release_unused()
            reseed(self.seed, f"metrics/{split}", device=self.options.device)
            with torch.enable_grad():
                metrics = self.task.metrics(dict(outputs))
        # Every rank must come to the same decisions.
        agreed = self.ranks.gather(as_floats(metrics, f"{type(self.task).__name__}.metrics"))[0]
        return Scores(agreed, per_example, shapes if is_whole else None, total)

    def _scored_by_task(self, split: str, examples: Split, most: int | None) -> Scores:
        """Give every batch, in order and on each rank, to a task that has its own loop over them."""
        task: Any = self.task
        counts, device = [], self.options.device

        def seeded(batches: Iterator[tuple[int, list[MicroBatch]]]) -> Generator[MicroBatch]:
            for start, [micro_batch] in batches:
                reseed(self.seed, f"evaluate/{split}", start, device=device)
                counts.append(micro_batch.examples)
                with autocast(self.precision, device)():
                    yield micro_batch
            if not counts:
                raise _empty_stream(split)
            reseed(self.seed, f"metrics/{split}", device=device)

        reseed(self.seed, f"start/{split}", device=device)
        with (
            evaluating(task, split),
            torch.no_grad(),
            closing(self._batches(split, examples, most, Ranks())) as read,
            closing(seeded(read)) as batches,
        ):
            metrics = task.score_split(batches)
        return Scores(self.ranks.gather(as_floats(metrics, "self.log"))[0], {}, None, sum(counts))

    def with_own(self, split: str, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Add the metrics of `Task.validate` to those that the split's examples gave."""
        if not defines(self.task, "validate"):
            return dict(metrics)
        source, device = f"{type(self.task).__name__}.validate", self.options.device
        reseed(self.seed, f"validate/{split}", device=device)
        with evaluating(self.task, split), torch.no_grad(), autocast(self.precision, device)():
            own = self.ranks.gather(as_floats(self.task.validate(), source))[0]
        if taken := own.keys() & metrics.keys():
            raise UserError(
                f"{source} gives {min(taken)}, which the {split} split gives too. Use another name."
            )
        return {**metrics, **own}

    def _batches(
        self, split: str, examples: Split, most: int | None, ranks: Ranks
    ) -> Generator[tuple[int, list[MicroBatch]]]:
        """Yield this rank's batches, each with the position of its first example."""
        data = self.task.data
        size, collate, name = self.batch_size, data.collates.get(split, data.collate), f"data/{split}"
        if isinstance(examples, IterableDataset):
            with closing(chunks(examples, size, self.seed, f"stream/{split}")) as found:
                for start, chunk in islice(found, ranks.rank, most, ranks.size):
                    reader, job = (
                        BatchReader(chunk, collate, self.seed, name),
                        (start, list(range(len(chunk)))),
                    )
                    yield start, moved(reader.read(job, self.options.device), self.options)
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


def _empty_stream(split: str) -> UserError:
    return UserError(
        f"The {split} stream gave no example. Its __iter__ must start from the beginning each time."
    )


def as_floats(metrics: object, source: str) -> dict[str, Any]:
    """Turn each metric into a float, and a confusion matrix into lists. Errors name `source`."""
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
    """Turn one output of a batch of `count` examples into rows on the CPU."""
    if isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
        return [_own_copy(item) if isinstance(item, Tensor) else item for item in value]  # text, for instance
    rows = _own_copy(torch.as_tensor(value))
    if rows.dtype in (torch.float16, torch.bfloat16):
        rows = rows.float()
    if rows.dim() > 0:
        return rows
    return (rows.double() / count if name == "weight" else rows).expand(count)


def _own_copy(tensor: Tensor) -> Tensor:
    """Copy to the CPU. A slice would keep its whole tensor in memory, and a buffer may be written again."""
    return tensor.detach().to("cpu", copy=True)


def _has_one_each(rows: Any, count: int) -> bool:
    """Tell whether each example has its own value. An expanded single number has no stride."""
    if not isinstance(rows, Tensor):
        return len(rows) == count
    return len(rows) == rows.numel() == count and (count == 1 or rows.stride(0) != 0)


def _per_example(batches: list[_Batch], joined: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, values in joined.items():
        if not all(name in batch.outputs and name not in batch.not_per_example for batch in batches):
            continue
        if not isinstance(values, Tensor):
            found[name] = list(values)
        elif not _repeats_means([batch.outputs[name] for batch in batches]):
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


class StatefulMetrics:
    """Empties a task's torchmetrics for a `with` block, since they add up whatever they are shown."""

    def __init__(self, task: nn.Module) -> None:
        kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        self._metrics: list[Any] = [module for module in task.modules() if isinstance(module, kind)]
        self._saved: dict[Any, tuple[Any, dict[str, Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def __enter__(self) -> "StatefulMetrics":
        for metric in self._metrics:  # `reset` empties a list in place.
            state = {key: list(part) if type(part) is list else part for key, part in vars(metric).items()}
            self._saved[id(metric)] = metric, state
        for metric in self._metrics:
            metric.reset()
        return self

    def __exit__(self, *_: object) -> None:
        for metric, state in self._saved.values():
            vars(metric).update(state)

    def keep_local(self) -> None:
        """Stop `compute` from adding up the states of all ranks."""
        for metric in self._metrics:
            metric.distributed_available_fn = lambda: False

    def release_unused(self) -> None:
        """Give its state back for good to each metric that saw no batch, such as the best value so far."""
        for metric in self._metrics:
            if not any(getattr(part, "update_called", False) for part in metric.modules()):
                vars(metric).update(self._saved.pop(id(metric))[1])


def block_deviations(
    scorer: Scorer, split: str, examples: Split, scores: Scores, fresh_task: Callable[[], Task]
) -> dict[str, list[float]]:
    """Measure how much each metric owes to the choice of examples, as a deviation for each block of them.

    The blocks are the same for every run, and a group stays in one. The deviations are scaled so that the
    variance of their mean is the metric's. Where the task gives one number for each example, they are
    jackknife pseudo-values over 100 blocks. Other metrics may be slow, so each of 20 blocks is scored by
    itself: from its outputs if they are per example, and otherwise by one more pass with `fresh_task()`,
    which gives the task as it was when it was scored.
    """
    if (
        scores.examples < 2
        or (units := shuffled_units(scores.examples, groups_of(examples, scores.examples))).max() == 0
    ):
        return {}
    outputs, from_outputs = scores.per_example.values(), partial(_metrics_of, scorer.task, split, scores)
    try:
        if scores.row_shapes is not None and all(isinstance(values, Tensor) for values in outputs):
            blocks = units % _JACKKNIFE_BLOCKS
            rows = [from_outputs(np.flatnonzero(blocks != block)) for block in np.unique(blocks)]
            weights = np.full(len(rows), 1.0 - len(rows))
        else:
            blocks = units % _SCORED_BLOCKS
            parts = [np.flatnonzero(blocks == block) for block in np.unique(blocks)]
            if scores.row_shapes is not None:
                rows, sizes = list(map(from_outputs, parts)), list(map(len, parts))
            else:
                alone = replace(scorer, task=fresh_task(), options=replace(scorer.options, workers=0))
                scored = [alone.score(split, part) for part in _splits(examples, parts, scorer.seed, split)]
                rows, sizes = [part.metrics for part in scored], [part.examples for part in scored]
            weights = np.array(sizes) / np.mean(sizes)
    except Exception as error:  # A metric may be undefined on a part of the split, as an AUC on one class is.
        log.info("The metrics of %s cannot be computed on a part of its examples: %r", split, error)
        return {}
    found = {}
    for name, whole in scores.metrics.items():
        values = [row.get(name) for row in rows]
        if all(isinstance(value, float) and math.isfinite(value) for value in (whole, *values)):
            deviations = weights * (np.array(values) - np.average(np.array(values), weights=weights))
            found[f"{split}/{name}"] = [float(f"{value + 0.0:.3g}") for value in deviations]
    return found


def groups_of(examples: Split, size: int) -> list[Any] | None:
    """Return each example's group, where the split has a list of them in `groups`."""
    groups = getattr(examples, "groups", None)
    return groups if isinstance(groups, list) and len(groups) == size else None


def shuffled_units(size: int, groups: list[Any] | None = None) -> NDArray[np.int64]:
    """Number the examples, or their groups, in a fixed random order. A split's own may follow its labels."""
    units = np.unique(groups, return_inverse=True)[1] if groups else np.arange(size)
    return np.asarray(np.random.RandomState(0).permutation(units.max() + 1)[units])


def _metrics_of(task: Task, split: str, scores: Scores, chosen: NDArray[np.int64]) -> dict[str, Any]:
    """Compute the metrics from the outputs of some of the examples."""
    shapes = scores.row_shapes or {}
    outputs: dict[str, Any] = {
        name: values[chosen].view(-1, *shapes[name]) if name in shapes else [values[row] for row in chosen]
        for name, values in scores.per_example.items()
    }
    with evaluating(task, split), torch.enable_grad():
        metrics = task.metrics(outputs)
    return as_floats({name: metrics[name] for name in metrics if name != CONFUSION}, "Task.metrics")


def _splits(examples: Any, parts: Sequence[NDArray[np.int64]], seed: int, split: str) -> Iterator[Any]:
    """Yield each block as a split. A stream cannot skip, so its blocks are runs of examples."""
    if isinstance(examples, IterableDataset):
        with closing(chunks(examples, max(map(len, parts)), seed, f"stream/{split}")) as found:
            yield from (chunk for _, chunk in found)
    else:
        yield from (Subset(examples, part.tolist()) for part in parts)
