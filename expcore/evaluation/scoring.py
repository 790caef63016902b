"""Scores a task on a split, counting each example once."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from expcore.config.values import diff
from expcore.data.datasets import Split
from expcore.data.loader import BatchReader, LoaderOptions, MicroBatch, load_batches
from expcore.data.shards import using_workers
from expcore.data.streams import chunks
from expcore.data.workers import KeptWorkers
from expcore.devices import autocast
from expcore.errors import UserError
from expcore.evaluation.progress import SavedProgress, ScoredBatch
from expcore.evaluation.task_state import StatefulMetrics
from expcore.task import Task, defines, evaluating
from expcore.util.kernels import HeapTrimmer
from expcore.util.randomness import reseed
from expcore.util.ranks import Ranks

CONFUSION = "confusion"


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, Any]
    """Floats, and the confusion matrix if the task has one."""
    per_example: dict[str, Any]
    """The outputs of `Task.evaluate` that have one value for each example."""
    row_shapes: dict[str, torch.Size] | None
    """The shapes in which the metrics take the rows of `per_example`, if they follow from those alone."""
    examples: int


class Unshareable(Exception):
    """Raised on every rank if `Task.evaluate` has changed the task, so its batches must stay together."""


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
    lockstep: bool = False
    """Whether every rank must call the task equally often, as the ranks of a sharded model must."""
    progress: SavedProgress | None = None
    """Where the scored batches are saved, and found again after a kill."""
    memory: Callable[[Task], dict[str, Any]] | None = None
    """Summarizes what the task could remember of a batch. Once that changes, nothing is saved or shared."""
    block: int | None = None
    """The number of the split's block that is scored, if it is not the whole split."""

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
            # Whole batches go to the ranks, with randomness keyed by the batch, so any number will do.
            by_rank = ranks.gather(self._own_outputs(split, examples, most, ranks, stateful))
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
            # torchmetrics joins the ranks' states through the default group.
            with torch.enable_grad(), ranks.exposed() if stateful else nullcontext():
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
        self, split: str, examples: Split, most: int | None, ranks: Ranks, skipped: int = 0
    ) -> Generator[tuple[int, list[MicroBatch]]]:
        """Yield this rank's batches but the first `skipped`, each with the position of its first example."""
        first = ranks.rank + skipped * ranks.size
        data = self.task.data
        size, collate, name = self.batch_size, data.collates.get(split, data.collate), f"data/{split}"
        if isinstance(examples, IterableDataset):
            workers = using_workers(examples, self.options.workers, size * ranks.size)
            with workers, closing(chunks(examples, size, self.seed, f"stream/{split}")) as found:
                for start, chunk in islice(found, first, most, ranks.size):
                    yield start, BatchReader(chunk, collate, self.seed, name).read_all(start, self.options)
            return
        starts = range(0, len(examples), size)[:most][first :: ranks.size]
        jobs = ((start, torch.arange(start, min(start + size, len(examples)))) for start in starts)
        reader = BatchReader(examples, collate, self.seed, name)
        with closing(load_batches(reader, jobs, self.options, self.workers)) as batches:
            yield from zip(starts, batches, strict=False)

    def _own_outputs(
        self, split: str, examples: Split, most: int | None, ranks: Ranks, stateful: StatefulMetrics
    ) -> list[ScoredBatch]:
        """Score this rank's batches, continuing after those that were saved."""
        progress, name, heap = self.progress, f"{split}/{self.block}", HeapTrimmer()
        if self.lockstep and ranks.size == 1:  # The ranks must then all begin at the same batch.
            progress = None
        outputs = progress.begin(name, stateful) if progress else []
        is_watched = self.ranks.size > 1 or (progress and progress.is_on)
        before, handed = self.memory(self.task) if self.memory and is_watched else None, len(outputs)

        def hand_over(*, is_last: bool) -> str | None:
            """Give `progress` the new batches. If they have changed the task, name the change instead."""
            nonlocal handed
            now = self.memory(self.task) if self.memory and before is not None else None
            change = next(iter(diff(before or {}, now or {})), None)
            if progress and change:
                progress.end(f"Task.evaluate changes {change}")
            elif progress and progress.is_on:
                progress.add(name, outputs[handed:], stateful, is_last=is_last)
            handed = len(outputs)
            return change

        in_step = self.lockstep and ranks.size > 1
        with closing(self._batches(split, examples, most, ranks, len(outputs))) as batches, torch.no_grad():
            for start, [batch] in batches:
                if in_step:
                    ranks.any(True)
                outputs.append(self._evaluate(split, start, batch))
                heap.trim_if_grown()
                if progress and progress.is_due:
                    hand_over(is_last=False)
            change = hand_over(is_last=True)
            while in_step and ranks.any(False)[0]:
                self._keep_step(split, examples)
        if self.memory and (changes := list(filter(None, self.ranks.gather(change)))) and self.ranks.size > 1:
            raise Unshareable(changes[0])
        return outputs

    def _keep_step(self, split: str, examples: Split) -> None:
        """Score the split's first batch and discard it, while another rank still has a batch of its own."""
        alone = replace(self, options=replace(self.options, workers=0))
        with closing(alone._batches(split, examples, 1, Ranks())) as batches, StatefulMetrics(self.task):
            for start, [batch] in batches:
                self._evaluate(split, start, batch)

    def _evaluate(self, split: str, start: int, batch: MicroBatch) -> ScoredBatch:
        reseed(self.seed, f"evaluate/{split}", start, device=self.options.device)
        with autocast(self.precision, self.options.device)():
            result = self.task.evaluate(batch.batch)
        if not isinstance(result, Mapping):
            raise UserError(
                f"{type(self.task).__name__}.evaluate returned a {type(result).__name__}. "
                'Return a dict of tensors, such as {"loss": losses}.'
            )
        rows = {name: _rows(name, value, batch.examples) for name, value in result.items()}
        others = [name for name in rows if not _has_one_each(rows[name], batch.examples)]
        return ScoredBatch(start, batch.examples, rows, others)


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


def _per_example(batches: list[ScoredBatch], joined: Mapping[str, Any]) -> dict[str, Any]:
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
