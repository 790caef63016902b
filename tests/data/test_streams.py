"""Streams: every example once in a pass, and the same batches across any resume."""

import json
import logging
import os
import random
import weakref
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import IterableDataset

from expcore import Data, Run, UserError
from expcore.commands.adopt import adopt
from expcore.commands.check.command import check
from expcore.data.streams import chunks
from tests.training.driving import column, interrupted, outcome, train_in


class Plain(IterableDataset):
    """It has no state to save, and counts its passes in secret."""

    def __init__(self, size):
        self.size, self.passes, self.read = size, 0, 0

    def example(self, number):
        self.read += 1
        return number, np.float32(np.random.rand() + random.random()) + 0, torch.rand(1)

    def __iter__(self):
        self.passes += 1
        return map(self.example, random.Random(self.passes).sample(range(self.size), self.size))


class Stays(Plain):
    """It stays at its end."""

    position = 0

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)

    def __iter__(self):
        order = random.Random(self.passes).sample(range(self.size), self.size)
        while self.position < self.size:
            self.position += 1
            yield self.example(order[self.position - 1])


class MovesOn(Stays):
    def __iter__(self):
        yield from super().__iter__()
        self.position, self.passes = 0, self.passes + 1


class IsTold(Stays):
    def set_epoch(self, epoch):
        self.passes = epoch


class LoadsLate(IsTold):
    """As with Hugging Face, a loaded state applies from the next iteration, and only within its own epoch."""

    loaded = None

    def load_state_dict(self, state):
        self.loaded = state

    def __iter__(self):
        self.position = self.loaded["position"] if self.loaded and self.loaded["passes"] == self.passes else 0
        yield from super().__iter__()


def test_a_held_out_stream_starts_from_its_beginning_each_time():
    stream = LoadsLate(5)
    assert [[len(chunk) for _, chunk in chunks(stream, 2, 0, "val")] for _ in range(3)] == [[2, 2, 1]] * 3


def batches(folder, stream, steps, **options):
    with Run(folder, resume=True, runtime={"verbosity": "warning"}) as run:
        return [
            (run.epoch, [each.tolist() for each in batch], batch[1].dtype)
            for batch in run.batches(stream, steps=steps, **options)
        ]


@settings(max_examples=25)
@given(
    kind=st.sampled_from([Plain, Stays, MovesOn, IsTold, LoadsLate]),
    size=st.integers(3, 9),
    batch_size=st.integers(1, 3),
    buffer=st.sampled_from([None, 1, 4, 50]),
    drop_last=st.booleans(),
    stops=st.lists(st.integers(1, 11), max_size=2, unique=True),
)
def test_any_resume_gives_the_same_batches_and_each_example_once(
    tmp_path_factory, kind, size, batch_size, buffer, drop_last, stops
):
    folder, options = (
        tmp_path_factory.mktemp("runs"),
        {"batch_size": batch_size, "shuffle_buffer": buffer, "drop_last": drop_last},
    )
    whole = batches(folder / "whole", kind(size), 12, **options)
    assert whole == [
        batch
        for last in [*sorted(stops), 12]
        for batch in batches(folder / "parts", kind(size), last, **options)
    ]
    for epoch in range(1, whole[-1][0]):
        seen = [number for its_epoch, batch, _ in whole if its_epoch == epoch for number in batch[0]]
        assert len(seen) == len(set(seen)) == (size // batch_size * batch_size if drop_last else size)


@pytest.mark.parametrize(
    ("kind", "reshuffles"), [(Stays, False), (MovesOn, True), (IsTold, True), (Plain, True)]
)
def test_a_stream_may_order_each_pass_anew(tmp_path, kind, reshuffles):
    first, second = batches(tmp_path, kind(20), 2, batch_size=20)
    assert (first[1][0] != second[1][0]) == reshuffles


@dataclass
class Odd:
    number: int


class OddOnes(Stays):
    def example(self, number):
        return Odd(super().example(number)[0])


@pytest.mark.parametrize(("kind", "replays"), [(Stays, False), (Plain, True), (OddOnes, True)])
def test_only_a_stream_whose_place_cannot_be_saved_is_read_again(tmp_path, caplog, kind, replays):
    def numbers(folder, steps):
        stream = kind(1000)
        data = Data(
            stream,
            collate=lambda examples: [getattr(each, "number", None) or repr(each) for each in examples],
        )
        with Run(folder, resume=True) as run:
            return list(run.batches(data, steps=steps, batch_size=4, shuffle_buffer=8)), stream.read

    whole = numbers(tmp_path / "whole", 51)[0]
    numbers(tmp_path / "parts", 50)
    with caplog.at_level(logging.INFO):
        last, read = numbers(tmp_path / "parts", 51)
    assert last == whole[-1:]
    assert read == (8 + 4 * 52 if replays else 8)
    assert ("read again" in (tmp_path / "parts/train.log").read_text()) == replays


def test_the_buffer_shuffles_by_the_seed_and_holds_no_more_than_its_size(tmp_path):
    alive = weakref.WeakSet()

    class Endless(IterableDataset):
        def __iter__(self):
            for number in range(10**12):
                alive.add(example := torch.tensor(number))
                yield example

    orders = []
    for seed in (0, 1):
        with Run(tmp_path / str(seed), seed=seed) as run:
            orders.append([])
            for batch in run.batches(Endless(), steps=200, batch_size=5, shuffle_buffer=30):
                orders[-1] += batch.tolist()
                assert len(alive) <= 30 + 4 * 5
    assert sorted(orders[0]) != orders[0] != orders[1]


def test_a_second_loop_starts_its_own_stream(tmp_path):
    def phases(folder, last):
        with Run(folder, resume=True) as run:
            first = [batch[0].tolist() for batch in run.batches(Stays(9), steps=2, batch_size=3)]
            return first + [batch[0].tolist() for batch in run.batches(Stays(9), steps=last, batch_size=3)]

    whole = phases(tmp_path / "whole", 5)
    assert whole[2:4] == whole[:2]
    assert phases(tmp_path / "parts", 3) + phases(tmp_path / "parts", 5) == whole


class Once(IterableDataset):
    def __init__(self):
        self.examples = iter(range(3))

    def __iter__(self):
        return self.examples


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Stays(0), {"steps": 1}, "gives no batch of 2"),
        (Stays(5), {"epochs": 1}, "Set train.steps"),
        (Once(), {"steps": 5}, "no batch in pass 2"),
        (Data(Stays(2), weights=torch.ones(2)), {"steps": 1}, "cannot apply to a stream"),
    ],
)
def test_mistakes_are_named(tmp_path, data, options, message):
    with pytest.raises(UserError, match=message), Run(tmp_path) as run:
        list(run.batches(data, batch_size=2, **options))


STREAM = {
    "data.target": "tests.zoo.streams",
    "train.epochs": None,
    "train.steps": 16,
    "train.shuffle_buffer": 10,
    "train.micro_batches": 2,
    "scheduler": {
        "target": "torch.optim.lr_scheduler.StepLR",
        "params": {"step_size": 1},
        "interval": "epoch",
    },
}


@pytest.mark.parametrize("stateful", [True, False])
def test_training_validates_each_pass_and_resumes_to_the_same_bytes(tmp_path, stateful):
    changes = STREAM | {"data.params": {"stateful": stateful}}
    run = train_in(tmp_path / "whole", changes, {"workers": 2})
    assert [row["step"] for row in run.history() if "val/loss" in row] == [6, 12, 16]
    assert sorted(Counter(column(run, "lr")).values()) == [4, 6, 6]
    for step in (7, 10):
        interrupted(tmp_path / str(step), changes, step, 3)
        assert outcome(tmp_path / str(step)) == outcome(tmp_path / "whole")


def test_a_schedule_over_epochs_needs_its_length(tmp_path):
    changes = STREAM | {"scheduler": {"target": "expcore.schedules.WarmupCosine", "interval": "epoch"}}
    with pytest.raises(UserError, match="a stream has no known number of epochs"):
        train_in(tmp_path, changes)


def test_the_pipeline_scores_streams_and_adopts_a_longer_run(tiny):
    tiny.set(STREAM | {"data.target": "project.zoo.streams", "train.monitor": None})
    tiny.stages()
    assert len(pd.read_parquet(tiny / "runs/eval/0/examples/test.parquet")) == 9
    assert set(tiny.json("results/record.json")["examples"]) == {"val", "test"}
    tiny.set({"train.steps": 20})
    with tiny.entered():
        adopt(["runs/train/0"])
    tiny.stages()
    assert tiny.starts()[-1] == 16
    assert (
        tiny.outcome()["runs/train/0/model.safetensors"]
        == tiny.uninterrupted()["runs/train/0/model.safetensors"]
    )


@pytest.mark.parametrize("buffer", [None, 10])
def test_a_resume_loses_nothing_of_a_buffer_that_the_stream_does_not_save(tmp_path, buffer):
    changes = STREAM | {
        "data.target": "tests.zoo.streams",
        "data.params": {"ahead": 6},
        "train.shuffle_buffer": buffer,
    }
    train_in(tmp_path / "whole", changes)
    interrupted(tmp_path / "parts", changes, step=3, every=2)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert "read again" in (tmp_path / "parts/train.log").read_text()


def test_check_passes_a_stream_that_resumes_exactly(tiny):
    tiny.set(STREAM | {"data.target": "project.zoo.streams", "data.params": {"ahead": 6}})
    with tiny.entered():
        assert check(second_process=False, say=lambda _: None) is None


@pytest.mark.dvc
@pytest.mark.parametrize("target", ["streams", "shards"])
def test_two_processes_see_each_example_once_and_resume(tiny, tmp_path, target):
    tiny.append("project/zoo.py", NOTING)
    tiny.set(
        STREAM
        | {"data.target": f"project.zoo.{target}", "task.target": "project.zoo.Noting", "train.processes": 2}
    )
    tiny.set({"runtime.checkpoint_steps": 2, "train.steps": 12})
    other = tiny.copy(tmp_path / "other")
    for space in (tiny, other):
        space.run("python", "-m", "stages.prepare_run")
    train = ("python", "-m", "stages.train_wrapper", "--seed", 0)
    other.run(*train, env={"SEEN": str(tmp_path / "seen")})
    rows = [json.loads(line) for line in (tmp_path / "seen").read_text().splitlines()]
    first_pass = Counter(number for epoch, numbers in rows if epoch == 1 for number in numbers)
    # A rank with nothing left computes on a copy of one example, which counts for nothing.
    assert sorted(first_pass) == list(range(45))
    assert sum(first_pass.values()) - 45 == {"streams": 0, "shards": 8}[target]
    tiny.run(*train, env={"ZOO_TRIP": "loss:6:SIGTERM", "SEEN": os.devnull}, code=75)
    assert "read again" not in tiny.run(*train, env={"SEEN": os.devnull}).output
    assert outcome(tiny / "runs/train/0") == outcome(other / "runs/train/0")


NOTING = """
class Noting(Classifier):
    def loss(self, batch):
        if self.training:
            with open(os.environ["SEEN"], "a") as file:
                file.write(f"[{self.run.epoch}, {batch[0][:, 0].mul(100).round().long().tolist()}]\\n")
        return super().loss(batch)
"""
