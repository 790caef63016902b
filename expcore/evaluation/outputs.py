"""Writes a finished run's evaluation: the metrics, outputs and digests of every held-out split."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset

from expcore.config.schema import Params
from expcore.config.targets import call
from expcore.data.datasets import Data, HeldOutRows, Split, check_split_name
from expcore.data.streams import chunks
from expcore.data.tables.arrays import array_of, text_of
from expcore.devices import set_deterministic, set_tf32, use_channels_last
from expcore.errors import UserError
from expcore.evaluation.added_sets import read_test_sets
from expcore.evaluation.scoring import CONFUSION, Scorer, Scores, as_floats, block_deviations, groups_of
from expcore.evaluation.showing import origin_columns, write_mistakes
from expcore.plan.chain import METRICS
from expcore.runs.context import RunContext
from expcore.runs.factories import build_data, offers, recorded_info, require_same_data
from expcore.runs.images import save_images
from expcore.runs.metadata import TaskRecord
from expcore.runs.recorder import file_name, save_stats
from expcore.runs.run import Run, run_handle
from expcore.runs.trained import restore_task, using_parents
from expcore.task import Task, evaluating
from expcore.tasks import example_columns
from expcore.util.atomic import replacing, writing
from expcore.util.layout import examples_file, stored_parents
from expcore.util.randomness import random_state, reseed, set_random_state
from expcore.util.ranks import Ranks
from expcore.util.records import write_json

log = logging.getLogger("expcore")

ARTIFACTS = "artifacts"
_CHUNK = 256


@dataclass(frozen=True)
class _ArtifactRecorder:
    """Sends what a task logs to `folder`, and not into the trained run, which is DVC's output."""

    folder: Path

    def path(self, name: str | os.PathLike[str]) -> Path:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def log_scalars(self, values: Mapping[str, Any], step: int, epoch: int | None) -> None:
        """Drop the scalars, since the history is complete."""

    def log_images(self, name: str, images: Any, step: int, **options: Any) -> None:
        save_images(self.folder / f"{file_name(name)}.png", images, **options)

    def save_stats(self, key: int | str, values: Any) -> None:
        save_stats(self.folder, key, values)


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, dict[str, Any]]
    examples: dict[str, dict[str, str]]
    """The digests of each held-out split. A trial on a few batches has none."""
    blocks: dict[str, list[float]]
    """How each metric varies over blocks of the examples."""


def write_evaluation(
    trained: Path,
    output: Path,
    params: Params,
    device: torch.device,
    parents: Mapping[str, Path] | None = None,
    max_batches: int | None = None,
    on_loaded: Callable[[], None] = lambda: None,
) -> Evaluation:
    """Write metrics.json, confusion.json, examples/, mistakes/ and artifacts/ under `output`.

    `parents` are the runs that the evaluate section names.
    """
    with using_parents({**stored_parents(trained), **(parents or {})}, device):
        return _evaluate(trained, output, params, device, max_batches, on_loaded)


def _evaluate(
    trained: Path,
    output: Path,
    params: Params,
    device: torch.device,
    max_batches: int | None,
    on_loaded: Callable[[], None],
) -> Evaluation:
    train, artifacts = params.train, output / ARTIFACTS
    set_deterministic(train.deterministic, device)
    set_tf32(train.tf32)
    context = RunContext(trained, "read", device, params.runtime, Ranks())
    run = run_handle(context, train, recorder=_ArtifactRecorder(artifacts))
    record = TaskRecord.read(trained)
    data = build_data(params, run.seed)
    require_same_data(data, record, params)
    splits = data.held_out() | read_test_sets(params, data, recorded_info(record))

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
    # Noise is drawn by the batch, so only training's own batches give val the metrics that training saw.
    scorers = dict.fromkeys(splits, scorer) | {"val": replace(scorer, batch_size=train.micro_batch_size)}
    metrics, scores = {}, {}
    for split, examples in splits.items():
        scores[split] = scorers[split].score(split, examples)
        metrics[split] = dict(scores[split].metrics)
        if max_batches is None:
            write_examples(output / examples_file(split), task, examples, scores[split])
    for split in ("val", "test"):
        if own := scorer.with_own(split, metrics.get(split, {})):
            metrics[split] = own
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

        for split, examples in splits.items():
            blocks |= block_deviations(scorers[split], split, examples, scores[split], fresh_task)
    digests = example_digests(splits)
    for split, examples in splits.items():
        reseed(run.seed, f"mistakes/{split}")
        write_mistakes(output, split, examples)
    return Evaluation(metrics, digests, blocks)


def _add(metrics: dict[str, dict[str, Any]], more: object, source: str) -> None:
    """Add the metrics that `evaluate.target` returned."""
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
    """Remove each split's confusion matrix from `metrics`, and return them with their labels."""
    matrices = {}
    for split, values in metrics.items():
        if isinstance(values.get(CONFUSION), list):
            counts, names = values.pop(CONFUSION), data.info.get("classes")
            labels = names if isinstance(names, list) and len(names) == len(counts) else range(len(counts))
            matrices[split] = {"labels": [str(label) for label in labels], "counts": counts}
    return matrices


def write_examples(path: Path, task: Task, examples: Split, scores: Scores) -> None:
    """Save the outputs of `Task.evaluate` that have one value for each example, as a Parquet file."""
    columns = example_columns(task, scores.per_example)
    arrays = {"index": array_of(np.arange(scores.examples))}
    if groups := groups_of(examples, scores.examples):
        arrays["group"] = text_of(list(map(str, groups)))
    for name, values in columns.items():
        if (array := _array(values)) is not None:
            arrays.setdefault(name, array)
    arrays |= {name: array for name, array in origin_columns(examples).items() if name not in arrays}
    about = {"format": 1, "classes": task.data.info.get("classes")}
    table = pa.Table.from_arrays(list(arrays.values()), list(arrays), metadata={"expcore": json.dumps(about)})
    with replacing(path, sync=False) as partial:
        parquet.write_table(table, partial)


def _array(values: Tensor | list[Any]) -> pa.Array | None:
    if isinstance(values, list):
        return text_of(values) if all(isinstance(value, str) for value in values) else None
    if values.is_complex():
        return None
    return array_of((values.to(torch.int8) if values.dtype == torch.bool else values).contiguous().numpy())


def example_digests(splits: Mapping[str, Split]) -> dict[str, dict[str, str]]:
    """Hash each held-out split, so that compare can tell whether two results share it.

    A split gets a digest of `all` its examples, and a table's also one of its `rows` as the file has them.
    """
    found: dict[str, dict[str, str]] = {}
    state = random_state()
    for split, examples in splits.items():
        try:
            found[split] = {"rows": examples.digest} if isinstance(examples, HeldOutRows) else {}
            found[split]["all"] = _digest(examples)
        except Exception as error:  # An example can be any object, and the metrics do not need its digest.
            log.debug("The examples of %s have no digest: %r", split, error)
    set_random_state(state)
    return found


def _digest(examples: Split) -> str:
    digest = hashlib.sha256()
    for chunk in _chunks(examples):
        for part in _parts(chunk):
            digest.update(len(part).to_bytes(8) + part)
    return digest.hexdigest()[:32]


def _chunks(examples: Split) -> Iterator[Any]:
    """Yield all the examples, seeded so that a random transform gives every run the same."""
    if isinstance(examples, IterableDataset):
        yield from (example for _, chunk in chunks(examples, _CHUNK, 0, "examples") for example in chunk)
    elif isinstance(examples, TensorDataset) and type(examples).__getitem__ is TensorDataset.__getitem__:
        yield examples.tensors
    else:
        reseed(0, "examples")
        yield from (examples[index] for index in range(len(examples)))


def _parts(value: Any) -> Iterator[bytes]:
    """Yield a value's content. Pickle would add memory addresses, and a tensor's whole storage."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        yield from _parts((dense.float() if dense.dtype == torch.bfloat16 else dense).numpy())
    elif isinstance(value, str | PurePath):
        # A temporary experiment has the same files in another folder.
        yield str(value).removeprefix(str(Path.cwd())).encode(errors="surrogatepass")
    elif hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield f"{array.dtype}{array.shape}".encode()
        yield from _parts(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
    elif value is None or isinstance(value, int | float | bytes):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield from _parts([(name, value[name]) for name in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}]".encode()
        for item in value:
            yield from _parts(item)
    else:
        yield from _parts(vars(value))
