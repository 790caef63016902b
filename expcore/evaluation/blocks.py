"""Measures how much each metric owes to the choice of held-out examples.

A split is cut into blocks, the same for every run, and a group stays in one block. Each block gets a
deviation, scaled so that the variance of their mean is the metric's. Where the task gives one number for each
example, they are jackknife pseudo-values over 100 blocks. Other metrics may be slow, so each of 20 blocks is
scored by itself: from its outputs if they are per example, and otherwise by one more pass over the split.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, Subset

from expcore.data.datasets import Split
from expcore.data.streams import chunks
from expcore.evaluation.scoring import CONFUSION, Scorer, Scores, as_floats
from expcore.task import Task, evaluating

log = logging.getLogger("expcore")

_JACKKNIFE_BLOCKS = 100
_SCORED_BLOCKS = 20  # This divides the other, so that the finer blocks can be joined into these.


def block_deviations(
    scorer: Scorer, split: str, examples: Split, scores: Scores, fresh_task: Callable[[], Task]
) -> dict[str, list[float]]:
    """Map each metric to its blocks' deviations. `fresh_task` gives the task as it was when it was scored."""
    units = shuffled_units(scores.examples, groups_of(examples, scores.examples))
    if units.max() == 0:
        return {}
    outputs, from_outputs = scores.per_example.values(), partial(_metrics_of, scorer.task, split, scores)
    try:
        if scores.row_shapes is not None and all(isinstance(each, torch.Tensor) for each in outputs):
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
                rows, sizes = [each.metrics for each in scored], [each.examples for each in scored]
            weights = np.array(sizes) / np.mean(sizes)
    except Exception as error:  # A metric may be undefined on a part of the split, as an AUC on one class is.
        log.info("The metrics of %s cannot be computed on a part of its examples: %r", split, error)
        return {}
    found = {}
    for name, whole in scores.metrics.items():
        values = [row.get(name) for row in rows]
        if all(isinstance(value, float) and math.isfinite(value) for value in (whole, *values)):
            deviations = weights * (np.array(values) - np.average(np.array(values), weights=weights))
            found[f"{split}/{name}"] = [float(f"{each + 0.0:.3g}") for each in deviations]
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
        name: values[chosen].view(-1, *shapes[name])
        if name in shapes
        else [values[index] for index in chosen]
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
