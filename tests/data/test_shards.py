"""A stream of shards gives the same batches with any number of workers, and across any resume."""

import json
import multiprocessing
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from expcore import Run, UserError
from expcore.data import Shards
from expcore.data.shards import using_workers
from expcore.errors import ChildFailed
from expcore.pipeline.prepare import prepare_run
from tests import zoo
from tests.harness import is_gone, wait_for

SPANS = [range(0, 50), range(50, 50), range(50, 55), range(55, 87), range(87, 120)]


class Secretive(zoo.Stream):
    """It has a generator of its own, and would split itself among a DataLoader's workers."""

    def __init__(self, numbers):
        super().__init__(numbers)
        self.source = random.Random(0)

    def __iter__(self):
        assert get_worker_info() is None
        return map(self.example, self.source.sample(self.numbers, len(self.numbers)))


KINDS = {
    "stateful": zoo.StatefulStream,
    "stateless": Secretive,
    "with a buffer outside its state": lambda span: zoo.StatefulStream(span, ahead=3),
}


def batches(folder, stream, steps, workers, seed=0, buffer=None):
    with Run(folder, resume=True, seed=seed, runtime={"workers": workers}) as run:
        found = [
            (run.epoch, np.asarray(batch["x"] if isinstance(batch, dict) else batch[0]).tolist())
            for batch in run.batches(stream, steps=steps, batch_size=11, shuffle_buffer=buffer)
        ]
    assert not multiprocessing.active_children()
    return found


def assert_exact(folder, make, buffer):
    whole = batches(folder / "whole", make(), 24, 0, buffer=buffer)
    starts = [(1, 2), (6, 3), (7, 0), (11, 1), (12, 9), (20, 0), (24, 2)]
    assert whole == [
        batch
        for last, workers in starts
        for batch in batches(folder / "parts", make(), last, workers, 0, buffer)
    ]
    for epoch in (1, 2):
        numbers = [round(row[0] * 100) for its_epoch, rows in whole if its_epoch == epoch for row in rows]
        assert Counter(numbers) == Counter(range(120))
    return whole


@pytest.mark.parametrize("buffer", [None, 20])
@pytest.mark.parametrize("kind", KINDS)
def test_workers_and_resumes_change_no_batch_and_each_example_comes_once(tmp_path, kind, buffer):
    assert_exact(tmp_path, lambda: Shards(map(KINDS[kind], SPANS), at_once=3), buffer)
    log = (tmp_path / "parts/train.log").read_text()
    assert ("so it was read again" in log) == (kind != "stateful")
    assert "could not hold" not in log


def test_the_draws_follow_the_seed_the_pass_and_the_shard(tmp_path):
    runs = [batches(tmp_path / str(seed), Shards([zoo.Stream(range(11))] * 2), 4, 0, seed) for seed in (0, 1)]
    assert len({row[1] for run in runs for _, rows in run for row in rows}) == 88


class Given(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        for example in self.examples:
            if isinstance(example, Exception):
                raise example
            yield example


def read(examples):
    with using_workers(stream := Shards([Given(examples)]), 1, 1):
        return list(stream)


def test_an_example_keeps_its_layout_and_leaves_its_storage_behind():
    image, large = torch.rand(4, 5, 3).permute(2, 0, 1), torch.arange(10**5)
    tensor, array, row, half = read([image, image.numpy(), large[5:7], image.bfloat16()])
    assert (tensor.stride(), array.strides) == (image.stride(), image.numpy().strides)
    assert (
        torch.equal(tensor, image) and (array == image.numpy()).all() and torch.equal(half, image.bfloat16())
    )
    assert (row.tolist(), row.untyped_storage().nbytes()) == ([5, 6], 16)


@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [
        (ValueError("bad row"), ChildFailed, "(?s)__iter__.*bad row"),
        (UserError("Fix it."), UserError, "^Fix it"),
    ],
)
def test_a_workers_error_reaches_the_reader(error, kind, message):
    with pytest.raises(kind, match=message):
        read([1, error])
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "one or more"),
        (([[1]],), "each an"),
        ((Given([]),), "cannot split"),
        (([Given([])], 0), "at_once"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        Shards(*arguments)


@pytest.mark.parametrize("step", ["plain", "map", "batched", "shuffle"])
def test_a_hugging_face_stream_is_split_by_its_shards(tmp_path, step):
    datasets = pytest.importorskip("datasets")
    files = [tmp_path / f"{number}.jsonl" for number, span in enumerate(SPANS) if span]
    for file, span in zip(files, filter(None, SPANS), strict=True):
        file.write_text("".join(json.dumps({"x": [number / 100]}) + "\n" for number in span))

    def stream():
        options = {"split": "train", "streaming": True, "cache_dir": str(tmp_path / "cache")}
        rows = datasets.load_dataset("json", data_files=list(map(str, files)), **options)
        if step == "map":
            rows = rows.map(lambda row: {"x": [*row["x"], random.random()]})
        elif step == "batched":
            rows = rows.map(lambda rows: {"x": [[*x, random.random()] for x in rows["x"]]}, batched=True)
        elif step == "shuffle":
            rows = rows.shuffle(seed=0, buffer_size=7)
        return rows.with_format("torch")

    assert_exact(tmp_path, lambda: Shards(stream(), at_once=3), None)
    assert step in ("batched", "shuffle") or "read again" not in (tmp_path / "parts/train.log").read_text()
    with pytest.raises(UserError, match="after skip"):
        Shards(stream().skip(3))


SHARDED = """
from expcore.data import Shards

def sharded(path):
    spans = [range(start, start + 40) for start in (0, 40, 80)]
    return Data(Shards(map(StatefulStream, spans)), Shards([Stream(range(5)), Stream(range(5, 11))]))
"""


@pytest.mark.dvc
def test_kills_of_the_trainer_and_of_a_worker_end_in_the_same_bytes(tiny):
    tiny.append("project/zoo.py", SHARDED)
    tiny.set({"data.target": "project.zoo.sharded", "train.epochs": None, "train.steps": 20})
    tiny.set({"train.shuffle_buffer": 10, "runtime.checkpoint_steps": 2})
    whole = tiny.uninterrupted()

    def start_until(step, workers):
        tiny.set({"runtime.workers": workers})
        with tiny.entered():
            prepare_run()
        process = tiny.start_until(f"loss:{step}", "python", "-m", "stages.train_wrapper", "--seed", "0")
        assert len(process.trainer.children()) == workers
        return process, process.trainer.children()

    process, workers = start_until(4, 2)
    process.trainer.kill()
    process.wait()
    wait_for(lambda: all(map(is_gone, workers)))

    process, workers = start_until(7, 3)
    workers[0].kill()
    process.go_on()
    assert process.wait(60) == 1
    assert "A data worker was ended by SIGKILL" in process.log.read_text()

    tiny.set({"runtime.workers": 1})
    tiny.stages()
    assert len(set(tiny.starts())) == 3
    assert tiny.outcome() == whole
