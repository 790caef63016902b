"""Measures how each metric of a split varies over blocks of its examples."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from expcore.data.datasets import Split
from expcore.data.splits import Rows, shuffled
from expcore.data.streams import chunks
from expcore.evaluation.scoring import CONFUSION, Scorer, Scores, as_floats
from expcore.task import Task, evaluating
from expcore.util.ranks import Ranks

log = logging.getLogger("expcore")

_JACKKNIFE_BLOCKS = 100
_SCORED_BLOCKS = 20  # This divides the other, so that the finer blocks can be joined into these.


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
    if scores.examples < 2:
        return {}
    units = shuffled_units(scores.examples, groups_of(examples, scores.examples))
    if units.max() == 0:
        return {}
    are_numbers = all(isinstance(values, Tensor) for values in scores.per_example.values())
    try:
        if scores.row_shapes is not None and are_numbers:
            blocks = units % _JACKKNIFE_BLOCKS
            rests = (np.flatnonzero(blocks != block) for block in np.unique(blocks))
            rows = _metrics_of(scorer.task, split, scores, rests)
            weights = np.full(len(rows), 1.0 - len(rows))
        else:
            blocks = units % _SCORED_BLOCKS
            parts = [np.flatnonzero(blocks == block) for block in np.unique(blocks)]
            if scores.row_shapes is not None:
                rows, sizes = _metrics_of(scorer.task, split, scores, parts), list(map(len, parts))
            else:
                scored = _score_blocks(scorer, split, examples, parts, fresh_task)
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


def _score_blocks(
    scorer: Scorer, split: str, examples: Split, parts: Sequence[Rows], fresh_task: Callable[[], Task]
) -> list[Scores]:
    """Score each block by itself. The ranks take whole blocks, unless they must keep in step."""
    takers, sharers = (Ranks(), scorer.ranks) if scorer.lockstep else (scorer.ranks, Ranks())
    options, own = replace(scorer.options, workers=0), dict[int, Scores]()
    try:
        # The whole split has already shown whether the task remembers its batches.
        scorer = replace(
            scorer, task=fresh_task(), options=options, ranks=sharers, keeps_examples=False, memory=None
        )
        for block, part in enumerate(_splits(examples, parts, scorer.seed, split)):
            if block % takers.size == takers.rank:
                own[block] = replace(scorer, block=block).score(split, part)
    except Exception:
        takers.gather(None)
        raise
    if None in (by_rank := takers.gather(own)):
        raise ValueError("They failed in another process.")
    scored = {block: scores for found in by_rank for block, scores in found.items()}
    return [scored[block] for block in sorted(scored)]


def groups_of(examples: Split, size: int) -> list[Any] | None:
    """Return each example's group, where the split has a list of them in `groups`."""
    groups = getattr(examples, "groups", None)
    return groups if isinstance(groups, list) and len(groups) == size else None


def shuffled_units(size: int, groups: list[Any] | None = None) -> Rows:
    """Number the examples, or their groups, in a fixed random order. A split's own may follow its labels."""
    units = np.unique(groups, return_inverse=True)[1] if groups else np.arange(size)
    return shuffled(units.max() + 1, 0)[units]


def _metrics_of(task: Task, split: str, scores: Scores, parts: Iterable[Rows]) -> list[dict[str, Any]]:
    """Compute the metrics of each part of the examples, from their outputs."""
    shapes, found = scores.row_shapes or {}, []
    with evaluating(task, split), torch.enable_grad():
        for part in parts:
            outputs: dict[str, Any] = {
                name: values[part].view(-1, *shapes[name])
                if name in shapes
                else [values[row] for row in part]
                for name, values in scores.per_example.items()
            }
            metrics = {name: value for name, value in task.metrics(outputs).items() if name != CONFUSION}
            found.append(as_floats(metrics, "Task.metrics"))
    return found


def _splits(examples: Any, parts: Sequence[Rows], seed: int, split: str) -> Iterator[Any]:
    """Yield each block as a split. A stream cannot skip, so its blocks are runs of examples."""
    if isinstance(examples, IterableDataset):
        with closing(chunks(examples, max(map(len, parts)), seed, f"stream/{split}")) as found:
            yield from (chunk for _, chunk in found)
    else:
        yield from (Subset(examples, part.tolist()) for part in parts)
