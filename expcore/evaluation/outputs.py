"""Scores a finished run's selected weights on every held-out split."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from expcore.config.schema import Params
from expcore.config.targets import call
from expcore.data.datasets import Data, check_split_name
from expcore.devices import set_deterministic, set_tf32, use_channels_last
from expcore.errors import UserError
from expcore.evaluation.blocks import block_deviations
from expcore.evaluation.loading import restore_task
from expcore.evaluation.per_example import write_examples
from expcore.evaluation.scoring import CONFUSION, Scorer, as_floats
from expcore.evaluation.split_digests import example_digests
from expcore.plan.chain import METRICS
from expcore.runs.context import RunContext
from expcore.runs.factories import build_data, offers, require_same_data
from expcore.runs.images import save_images
from expcore.runs.metadata import TaskRecord
from expcore.runs.recorder import file_name, save_stats
from expcore.runs.run import Run, run_handle
from expcore.task import Task, evaluating
from expcore.util.atomic import writing
from expcore.util.layout import examples_file
from expcore.util.randomness import reseed
from expcore.util.ranks import Ranks
from expcore.util.records import write_json

ARTIFACTS = "artifacts"


@dataclass(frozen=True)
class _ArtifactRecorder:
    """A task that logs as it validates must not write into the trained run, which is DVC's output."""

    folder: Path

    def path(self, name: str | os.PathLike[str]) -> Path:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def log_scalars(self, values: Mapping[str, Any], step: int, epoch: int | None) -> None:
        """Scalars are dropped, since the history is complete."""

    def log_images(self, name: str, images: Any, step: int, **options: Any) -> None:
        save_images(self.folder / f"{file_name(name)}.png", images, **options)

    def save_stats(self, key: int | str, values: Any) -> None:
        save_stats(self.folder, key, values)


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, dict[str, Any]]
    examples: dict[str, dict[str, str]]
    """These are the digests of each held-out split. A trial on a few batches has none."""
    blocks: dict[str, list[float]]
    """These say how each metric varies over blocks of the examples."""


def write_evaluation(
    trained: Path,
    output: Path,
    params: Params,
    device: torch.device,
    max_batches: int | None = None,
    on_loaded: Callable[[], None] = lambda: None,
) -> Evaluation:
    """Write metrics.json, confusion.json, examples/ and artifacts/ under `output`."""
    train, artifacts = params.train, output / ARTIFACTS
    set_deterministic(train.deterministic, device)
    set_tf32(train.tf32)
    context = RunContext(trained, "read", device, params.runtime, Ranks())
    run = run_handle(context, train, recorder=_ArtifactRecorder(artifacts))
    record = TaskRecord.read(trained)
    data = build_data(params, run.seed)
    require_same_data(data, record, params)

    def trained_task(handle: Run) -> Task:
        task = restore_task(handle, params)
        task.data = data
        if train.memory_format == "channels_last":
            use_channels_last(task)
        return task

    task = trained_task(run)
    on_loaded()
    with writing(artifacts):
        artifacts.mkdir(parents=True, exist_ok=True)

    options, batch_size = context.loader_options(train), params.evaluate.batch_size
    scorer = Scorer(
        task, run.seed, batch_size, train.precision, options, Ranks(), max_batches, keeps_examples=True
    )
    metrics, scores = {}, {}
    for split, examples in data.held_out().items():
        scores[split] = scorer.score(split, examples)
        metrics[split] = dict(scores[split].metrics)
        if max_batches is None:
            write_examples(output / examples_file(split), task, examples, scores[split])
    reseed(run.seed, "artifacts", device=device)
    with evaluating(task, "test"):
        task.artifacts(artifacts)
    if params.evaluate.target is not None:
        reseed(run.seed, "evaluate.target", device=device)
        spec, given = params.evaluate, offers(data.info, record.total_steps)
        more = call(params.evaluate.target, spec.params, "evaluate", task, data, artifacts, offers=given)
        _add(metrics, {} if more is None else more, params.evaluate.target)
    if matrices := _take_confusions(metrics, data):
        write_json(output / "confusion.json", matrices)
    write_json(output / METRICS, dict(sorted(metrics.items(), key=lambda item: item[0] != "val")))
    # DVC's cache keeps no empty folder, so a restored output would differ from a fresh one.
    for folder in sorted([artifacts, *artifacts.rglob("*")], reverse=True):
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
    if max_batches is not None:
        return Evaluation(metrics, {}, {})
    # The rest comes last, so that no state in a dataset or the task changes a result.
    blocks: dict[str, list[float]] = {}
    with TemporaryDirectory() as discarded:
        task.run = run_handle(context, train, recorder=_ArtifactRecorder(Path(discarded)))

        @cache
        def fresh_task() -> Task:
            task.to("cpu")  # The device may have room for only one.
            return trained_task(task.run)

        for split, examples in data.held_out().items():
            blocks |= block_deviations(scorer, split, examples, scores[split], fresh_task)
    return Evaluation(metrics, example_digests(data), blocks)


def _add(metrics: dict[str, dict[str, Any]], more: object, source: str) -> None:
    if not isinstance(more, Mapping) or not all(isinstance(values, Mapping) for values in more.values()):
        raise UserError(f'{source} must return metrics by split, such as {{"test": {{"top5": 0.9}}}}.')
    for split, values in more.items():
        check_split_name(split, source)
        if taken := metrics.setdefault(split, {}).keys() & values.keys():
            raise UserError(
                f"{source} gives {split}/{min(taken)}, which the task gives too. Use another name."
            )
        metrics[split] |= as_floats(values, source)


def _take_confusions(metrics: dict[str, dict[str, Any]], data: Data) -> dict[str, Any]:
    matrices = {}
    for split, values in metrics.items():
        if isinstance(values.get(CONFUSION), list):
            counts, names = values.pop(CONFUSION), data.info.get("classes")
            labels = names if isinstance(names, list) and len(names) == len(counts) else range(len(counts))
            matrices[split] = {"labels": [str(label) for label in labels], "counts": counts}
    return matrices
