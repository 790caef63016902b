"""Writes a finished run's evaluation: the metrics, outputs and digests of every held-out split."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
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
from expcore.evaluation.blocks import block_deviations, groups_of
from expcore.evaluation.progress import SavedProgress
from expcore.evaluation.scoring import CONFUSION, Scorer, Scores, Unshareable, as_floats
from expcore.evaluation.showing import origin_columns, write_mistakes
from expcore.evaluation.task_state import attributes
from expcore.plan.chain import METRICS
from expcore.runs.context import RunContext
from expcore.runs.factories import build_data, offers, recorded_info, require_same_data
from expcore.runs.images import save_images
from expcore.runs.lockstep import NeedsWholeModel
from expcore.runs.metadata import TaskRecord
from expcore.runs.recorder import file_name, save_stats
from expcore.runs.run import run_handle
from expcore.runs.sharded_task import ShardedTask, with_weights
from expcore.runs.trained import restore_task, using_parents
from expcore.task import Task, evaluating
from expcore.tasks import example_columns
from expcore.util.atomic import remove, replacing, writing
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
    written: list[object] = field(default_factory=list)

    def path(self, name: str | os.PathLike[str]) -> Path:
        self.written.append(name)
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / name

    def log_scalars(self, values: Mapping[str, Any], step: int, epoch: int | None) -> None:
        """Drop the scalars, since the history is complete."""

    def log_images(self, name: str, images: Any, step: int, **options: Any) -> None:
        self.written.append(name)
        save_images(self.folder / f"{file_name(name)}.png", images, **options)

    def save_stats(self, key: int | str, values: Any) -> None:
        self.written.append(key)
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
    ranks: Ranks | None = None,
    progress: SavedProgress | None = None,
) -> Evaluation:
    """Write metrics.json, confusion.json, examples/, mistakes/ and artifacts/ under `output`.

    `parents` are the runs that the evaluate section names. All `ranks` call this and share the batches. Only
    rank 0 writes, and only its result counts.
    """
    ranks, train = ranks or Ranks(), params.train
    set_deterministic(train.deterministic, device)
    set_tf32(train.tf32)
    with (
        using_parents({**stored_parents(trained), **(parents or {})}, device),
        TemporaryDirectory() as scratch,
    ):
        context = RunContext(trained, "read", device, params.runtime, ranks, sharded=bool(train.shard))
        record = TaskRecord.read(trained)
        data = build_data(params, context.seed)
        require_same_data(data, record, params)
        splits = data.held_out() | read_test_sets(params, data, recorded_info(record))
        output = output if ranks.rank == 0 else Path(scratch, "output")
        work = _Work(context, params, data, splits, output, Path(scratch, "discarded"))
        scorer = work.scorer(max_batches, progress)
        on_loaded()
        try:
            if hasattr(scorer.task, "score_split"):  # Its own loop takes all the batches.
                return work.write_unshared(scorer)
            try:
                return work.write(scorer)
            except Unshareable as change:
                log.info("The processes cannot share the batches, since Task.evaluate changes %s.", change)
            del scorer  # The device may have room for only one task.
            return work.write_unshared(work.scorer(max_batches, None))
        except NeedsWholeModel:
            log.info("This evaluation cannot run on shards, so one process loads the whole model.")
        context.shards = None
        if ranks.rank > 0:
            return Evaluation({}, {}, {})
        return work.write_unshared(work.scorer(max_batches, None))


@dataclass(frozen=True)
class _Work:
    """One rank's part of an evaluation."""

    context: RunContext
    params: Params
    data: Data
    splits: dict[str, Split]
    output: Path
    discarded: Path

    def load_task(self, recorder: _ArtifactRecorder) -> Task:
        """Load this rank's task. Every rank that scores comes here at the same points."""
        context, train = self.context, self.params.train
        run = run_handle(context, train, recorder=recorder)
        if context.shards:
            sharded = ShardedTask(context.shards, context.device)
            with sharded.building() as device:
                task = restore_task(run, self.params, device=device)
                sharded.shard(task, train.shard, train.precision)
        else:
            task = restore_task(run, self.params)
        task.data = self.data
        if train.memory_format == "channels_last":
            use_channels_last(task)
        return task

    def scorer(self, max_batches: int | None, progress: SavedProgress | None) -> Scorer:
        """Make a scorer with a newly loaded task."""
        context, train, recorder = self.context, self.params.train, _ArtifactRecorder(self.output / ARTIFACTS)
        lockstep = context.shards is not None

        def memory(task: Task) -> dict[str, Any]:
            # A sharded model swaps its parameters as it runs.
            return attributes(task, with_parameters=not lockstep) | {"the run's files": len(recorder.written)}

        return Scorer(
            self.load_task(recorder),
            context.seed,
            self.params.evaluate.batch_size,
            train.precision,
            context.loader_options(train),
            context.ranks,
            max_batches,
            keeps_examples=True,
            lockstep=lockstep,
            progress=progress,
            memory=memory,
        )

    def write_unshared(self, scorer: Scorer) -> Evaluation:
        """Let rank 0 score every batch, and the others too if they must keep in step with it."""
        if scorer.ranks.rank > 0 and not scorer.lockstep:
            return Evaluation({}, {}, {})
        with writing(self.output):
            remove(self.output / ARTIFACTS)
        return self.write(replace(scorer, ranks=Ranks(), progress=None))

    def write(self, scorer: Scorer) -> Evaluation:
        task, splits, is_first = scorer.task, self.splits, self.context.ranks.rank == 0
        with writing(self.output):
            (self.output / ARTIFACTS).mkdir(parents=True, exist_ok=True)
        # Noise is drawn by the batch, so only training's own batches give val the metrics that training saw.
        of_val = replace(scorer, batch_size=self.params.train.micro_batch_size)
        scorers, scores, metrics = dict.fromkeys(splits, scorer) | {"val": of_val}, {}, {}
        for split, examples in splits.items():
            scores[split] = scorers[split].score(split, examples)
            metrics[split] = dict(scores[split].metrics)
            if is_first and scorer.max_batches is None:
                write_examples(self.output / examples_file(split), task, examples, scores[split])
        if is_first or scorer.lockstep:
            self._call_hooks(replace(scorer, ranks=Ranks()), metrics)
            self._write_metrics(metrics)
        if scorer.max_batches is not None:
            return Evaluation(metrics, {}, {})
        # The rest comes last, so that no state in a dataset or the task changes a result.
        blocks: dict[str, list[float]] = {}
        task.run = run_handle(self.context, self.params.train, recorder=_ArtifactRecorder(self.discarded))

        @cache
        def fresh_task() -> Task:
            if not scorer.lockstep:
                task.to("cpu")  # The device may have room for only one whole model.
            return self.load_task(_ArtifactRecorder(self.discarded))

        for split, examples in splits.items():
            blocks |= block_deviations(scorers[split], split, examples, scores[split], fresh_task)
        if not is_first:
            return Evaluation(metrics, {}, blocks)
        digests = example_digests(splits)
        for split, examples in splits.items():
            reseed(scorer.seed, f"mistakes/{split}")
            write_mistakes(self.output, split, examples)
        return Evaluation(metrics, digests, blocks)

    def _call_hooks(self, scorer: Scorer, metrics: dict[str, dict[str, Any]]) -> None:
        """Call `Task.validate`, `Task.artifacts` and `evaluate.target`, and add their metrics."""
        task, spec, artifacts = scorer.task, self.params.evaluate, self.output / ARTIFACTS
        for split in ("val", "test"):
            if own := scorer.with_own(split, metrics.get(split, {})):
                metrics[split] = own
        reseed(scorer.seed, "artifacts", device=self.context.device)
        with evaluating(task, "test"):
            task.artifacts(artifacts)
        if spec.target is not None:
            reseed(scorer.seed, "evaluate.target", device=self.context.device)
            given = offers(self.data.info, TaskRecord.read(self.context.folder).total_steps)
            target = partial(
                call, spec.target, spec.params, "evaluate", task, self.data, artifacts, offers=given
            )
            more = with_weights(task, target)
            _add(metrics, {} if more is None else more, spec.target)

    def _write_metrics(self, metrics: dict[str, dict[str, Any]]) -> None:
        if matrices := _take_confusions(metrics, self.data):
            write_json(self.output / "confusion.json", matrices)
        write_json(self.output / METRICS, dict(sorted(metrics.items(), key=lambda item: item[0] != "val")))
        # DVC's cache keeps no empty folder, so a restored output would differ from a fresh one.
        artifacts = self.output / ARTIFACTS
        for folder in sorted([artifacts, *artifacts.rglob("*")], reverse=True):
            if folder.is_dir() and not any(folder.iterdir()):
                folder.rmdir()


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
        arrays["group"] = text_of(map(str, groups))
    for name, values in columns.items():
        if (array := _array(values)) is not None:
            arrays.setdefault(name, array)
    arrays |= {name: array for name, array in origin_columns(examples).items() if name not in arrays}
    about = {"format": 1, "classes": task.data.info.get("classes")}
    table = pa.Table.from_arrays(list(arrays.values()), list(arrays), metadata={"expcore": json.dumps(about)})
    with replacing(path, sync=False) as draft:
        parquet.write_table(table, draft)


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
