import sys

import pytest

from expcore import UserError
from expcore.commands.check.command import check
from tests import zoo

FAULTS = """
import time

import gymnasium
import numpy as np
import torch

from expcore import Data, build
from project import zoo

SHARED = np.random.default_rng(0)


class Counting(zoo.Classifier):
    def __init__(self, model, after=0):
        super().__init__(model)
        self.calls, self.after = 0, after

    def loss(self, batch):
        self.calls += self.training
        return super().loss(batch) * max(1, self.calls - self.after)


class Buffered(zoo.Classifier):
    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("calls", torch.zeros(()))
        self.began = time.perf_counter()

    def loss(self, batch):
        self.calls += self.training
        return super().loss(batch) * (1 + self.calls + self.step)


class Drawing(zoo.Classifier):
    def __init__(self, model):
        super().__init__(model)
        self.source = torch.Generator().manual_seed(0)

    def loss(self, batch):
        return super().loss(batch) * torch.rand((), generator=self.source)


class Playing(zoo.Classifier):
    def __init__(self, model, tracks):
        super().__init__(model)
        self.env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
        self.env.reset(seed=0)
        if tracks:
            self.track("env")

    def loss(self, batch):
        return super().loss(batch) * (float(self.env.step(0)[0][1]) if self.training else 1)


class Decay:
    def __init__(self):
        self.rate = 0.1

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class HalfLoadedDecay(Decay):
    def state_dict(self):
        return {"rate": self.rate}


def decaying_loop(run, task, data, saves):
    optimizer = build(run.config.optimizer, task.parameters())
    decay = HalfLoadedDecay() if saves else Decay()
    run.track(optimizer=optimizer, decay=decay)
    for batch in run.batches(data):
        optimizer.zero_grad()
        (task.loss(batch) * decay.rate).backward()
        optimizer.step()
        decay.rate /= 2


class Sampling(zoo.Classifier):
    def artifacts(self, directory):
        (directory / "sample.txt").write_text(str(np.random.default_rng().random()))


class WholeSplit(zoo.Classifier):
    def metrics(self, outputs):
        assert all(len(each) in (9, 11) for each in outputs.values())
        return super().metrics(outputs)


class Broken(zoo.Classifier):
    def loss(self, batch):
        if self.training and self.step == 0:
            clue = 6 * 7
            breakpoint()
        return super().loss(batch)

    def artifacts(self, directory):
        answer = 6 * 9
        raise ValueError("no samples")


class Noisy(zoo.Augmented):
    def __getitem__(self, index):
        source = {"unseeded": np.random.default_rng(), "kept": self.source, "shared": SHARED}[self.kind]
        return self.inputs[index] + source.random(), self.targets[index]


def noisy(path, kind):
    data = zoo.blobs(path)
    data.train = Noisy(data.train.inputs, data.train.targets)
    data.train.kind, data.train.source = kind, np.random.default_rng(0)
    return data


def words(path):
    data = zoo.blobs(path)
    codes = {word: code for code, word in enumerate({f"word{number}" for number in range(45)})}
    data.train.inputs += torch.tensor([codes[f"word{number}"] for number in range(45)])[:, None]
    return data


def forgetful_loop(run, task, data):
    optimizer = build(run.config.optimizer, task.parameters())
    for _ in run.steps(10**9):
        optimizer.zero_grad()
        loss = task.loss([data.train.inputs, data.train.targets])
        loss.backward()
        optimizer.step()
        run.log_scalars({"train/loss": loss})


def endless_loop(run, task, data):
    optimizer = torch.optim.SGD(task.parameters(), lr=0.1)
    while True:
        task.loss([data.train.inputs, data.train.targets]).backward()
        optimizer.step()


def extra(task, data, directory, seed=0):
    return {"extra": {"draw": np.random.default_rng(seed).random()}}
"""


@pytest.fixture
def space(project):
    project.write("project/faults.py", FAULTS)
    project.set(zoo.settings("project.zoo"))
    return project


def checked(space, changes):
    """The verdict, and the lines before it."""
    space.set(changes)
    lines = []
    with space.entered():
        return check(second_process=False, say=lines.append), "\n".join(lines)


def files(space):
    found = (
        path for path in space.root.rglob("*") if not {".git", "__pycache__", "written-1"} & set(path.parts)
    )
    return {path: path.is_file() and path.read_bytes() for path in found}


@pytest.mark.dvc
def test_the_shipped_project_passes_and_nothing_is_touched(project, tmp_path):
    project.set({"evaluate.target": "project.evaluation.noisy_digits"})
    project.stages()
    project.set({"train.processes": 2, "train.epochs": 10**6, "runtime.workers": 2})
    before, temporary = files(project), tmp_path / "temporary"
    temporary.mkdir()

    output = project.expcore("check", env={"TMPDIR": str(temporary)}).output

    for said in (
        "on one process",
        "trainable",
        "4 steps",
        "second run",
        "another process",
        "across a resume",
    ):
        assert said in output
    assert files(project) == before
    assert not list(temporary.glob("expcore-*"))


@pytest.mark.dvc
def test_the_order_of_a_set_is_caught_and_exits_with_1(space):
    space.set({"data.target": "project.faults.words"})
    output = space.expcore("check", code=1).output
    assert "ok  the same in a second run" in output
    assert "In another process, batch[0] of step 1 differs." in output
    assert "sorted(set(...))" in output


@pytest.mark.dvc
def test_a_generator_made_on_import_is_told_from_an_unseeded_one(space):
    space.set({"data.target": "project.faults.noisy", "data.params.kind": "shared"})
    assert "a generator made on import" in space.expcore("check", code=1).output


@pytest.mark.dvc
def test_the_debugger_opens_at_a_breakpoint_and_at_a_failure(space):
    space.set({"task.target": "project.faults.Broken"})
    done = space.expcore(
        "check", "--pdb", code=1, stdin="p clue\nc\np answer\nq\n", env={"PYTHONBREAKPOINT": ""}
    )
    assert "(Pdb) 42" in done.stdout
    assert "(Pdb) 54" in done.stdout
    assert "ValueError: no samples" in done.stderr


@pytest.mark.dvc
def test_a_mistake_exits_with_2(project):
    project.set({"data.path": "data/digit.csv"})
    output = project.expcore("check", code=2).output
    assert "data.path" in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    "changes",
    [
        {"task.target": "project.faults.Buffered"},
        {"task.target": "project.faults.WholeSplit"},
        {"task.target": "project.faults.Playing", "task.params.tracks": True},
        {"task.target": "project.zoo.Rivals"},
        {"train.micro_batches": 4, "train.ema": {"every": 100}, "train.patience": 1},
        {"scheduler": {"target": "expcore.schedules.StepDecay", "interval": "epoch"}},
        {"scheduler": {"target": "torch.optim.lr_scheduler.ReduceLROnPlateau", "interval": "epoch"}},
        {"scheduler": {"target": "torch.optim.lr_scheduler.OneCycleLR", "params": {"max_lr": 0.05}}},
        {"train.loop": {"target": "project.zoo.own_loop"}},
        {"train.epochs": None, "train.steps": 2},
        {"evaluate.target": "project.faults.extra"},
    ],
    ids=str,
)
def test_sound_code_passes(space, changes):
    verdict, output = checked(space, changes)
    assert verdict is None
    assert "ok  the same across a resume" in output


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            {"task.target": "project.faults.Counting"},
            ["resume from step 2, train/loss at step 3 is", "task.calls after step 4 is 2, not 4"],
        ),
        (
            {"task.target": "project.faults.Counting", "task.params.after": 1000},
            ["resume from step 2, the attribute task.calls after step 4 is 2, not 4", "register_buffer"],
        ),
        ({"task.target": "project.faults.Drawing"}, ["train/loss at step 3", "attribute task.source"]),
        (
            {"data.target": "project.faults.noisy", "data.params.kind": "unseeded"},
            [
                "In a second run, batch[0] of step 1 differs",
                "default_rng() or random.Random() without a seed",
            ],
        ),
        (
            {"data.target": "project.faults.noisy", "data.params.kind": "kept"},
            ["resume from step 2, batch[0] of step 3 differs", "data.train.source"],
        ),
        ({"train.loop": {"target": "project.faults.forgetful_loop"}}, ["train/loss at step 4", "run.track"]),
        (
            {"task.target": "project.faults.Playing", "task.params.tracks": False},
            ["environment", "self.track"],
        ),
        ({"task.target": "project.faults.Sampling"}, ["the file artifacts/sample.txt differs"]),
        ({"evaluate.target": "project.faults.extra", "evaluate.params.seed": None}, ["the final extra/draw"]),
    ],
    ids=[
        "counter",
        "late counter",
        "task rng",
        "unseeded",
        "dataset rng",
        "untracked",
        "env",
        "artifact",
        "target",
    ],
)
def test_the_first_difference_is_named(space, changes, said):
    verdict, _ = checked(space, changes)
    for words in said:
        assert words in verdict


@pytest.mark.parametrize(("saves", "name"), [(True, "decay['rate']"), (False, "decay.rate")])
def test_the_tracked_object_that_does_not_survive_a_reload_is_named(space, saves, name):
    loop = {"target": "project.faults.decaying_loop", "params": {"saves": saves}}
    verdict, _ = checked(space, {"train.loop": loop})
    assert f"The tracked decay does not survive a reload: {name} is 0.1, not 0.025." in verdict


def test_a_loop_that_counts_its_own_steps_is_cut_short(space):
    verdict, output = checked(space, {"train.loop": {"target": "project.faults.endless_loop"}})
    assert verdict is None
    assert "no resume was tried" in output


def test_a_setting_that_the_loop_ignores_is_refused(space):
    with pytest.raises(UserError, match=r"sets train\.micro_batches, which this run does not use"):
        checked(space, {"train.loop": {"target": "project.zoo.own_loop"}, "train.micro_batches": 2})


def test_a_wrong_argument_of_the_loop_is_named_by_its_key(space):
    with pytest.raises(UserError, match=r"train\.loop\.params\.lrr"):
        checked(space, {"train.loop": {"target": "project.zoo.own_loop", "params": {"lrr": 1}}})


def test_a_breakpoint_stops_in_the_first_trial_only(space, monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(1))
    space.append("project/faults.py", "\nBroken.artifacts = zoo.Classifier.artifacts\n")
    assert checked(space, {"task.target": "project.faults.Broken"})[0] is None
    assert stops == [1]
