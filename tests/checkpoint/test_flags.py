import os
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch
from torch import nn

from expcore import Run, Stopped
from expcore.checkpoint.weights import read_weights
from expcore.commands.adopt import adopt
from tests import zoo
from tests.training.driving import interrupted, outcome, train_in


class Thawing(zoo.Classifier):
    def __init__(self, model):
        super().__init__(model)
        self.model[0].requires_grad_(False)

    def loss(self, batch):
        if self.training and self.step == 4:
            self.model[0].requires_grad_(True)
            self.model[1].requires_grad_(False).eval()
        return super().loss(batch)


class Choosy(Thawing):
    def objectives(self):
        return {"loss": ([each for each in self.parameters() if each.requires_grad], self.loss)}


def freezing_loop(run, task, data):
    task.model[0].requires_grad_(False)
    zoo.own_loop(run, task, data)


class ThawingLater(Thawing):
    __init__ = zoo.Classifier.__init__


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("Thawing", {"train.ema": {"decay": 0.5}}),
        ("Choosy", {}),
        ("ThawingLater", {"train.loop": {"target": f"{__name__}.freezing_loop"}}),
    ],
)
def test_layers_resume_as_training_left_them(tmp_path, task, changes):
    changes = changes | {"task.target": f"{__name__}.{task}", "train.monitor": None}
    with patch.dict(os.environ, ZOO_TRIP="loss:7:raise"), pytest.raises(zoo.Tripped):
        train_in(tmp_path / "cut", changes, {"checkpoint_steps": 5})
    twice = interrupted(tmp_path / "cut", changes, 12, every=5)
    assert outcome(twice.folder) == outcome(train_in(tmp_path / "whole", changes).folder)


def script(folder, *, loops, fail_at=None):
    """It freezes after tracking, within a phase and between two. Returns the flags of each step."""
    seen = {}
    with suppress(zoo.Tripped), Run(folder, resume=True, runtime={"checkpoint_steps": 1}) as run:
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        run.track(model=model)

        def take(step):
            if step == fail_at:
                raise zoo.Tripped
            if step == 2:
                model[0].weight.requires_grad_(not model[0].weight.requires_grad)
                model[0].eval()
            if step == 5:
                model[1].requires_grad_(True)
            seen[step] = [*(each.requires_grad for each in model.parameters()), model[0].training]

        if loops:
            model[0].requires_grad_(False)
            for until in (3, 7):
                for step in run.steps(until):
                    take(step)
                model[1].requires_grad_(False)
        else:
            for step in range(run.step + 1, 8):
                take(step)
                run.save(step)
    return seen


@pytest.mark.parametrize("loops", [True, False])
def test_a_script_resumes_with_its_flags_from_any_step(tmp_path, loops):
    whole, seen = script(tmp_path / "whole", loops=loops), {}
    for step in (*range(2, 8), None):
        seen |= script(tmp_path / "cut", loops=loops, fail_at=step)
    assert seen == whole
    assert len(whole) == 7


TASK = """
class Frozen(Classifier):
    def __init__(self, model):
        super().__init__(model)
        self.model[0].requires_grad_(False)
        self.model[{}].requires_grad_(False)

    def loss(self, batch):
        if self.step == 4:
            self.model[0].requires_grad_(True)
        return super().loss(batch)
"""


def test_adopting_takes_the_layers_that_todays_code_freezes(tiny, caplog):
    tiny.set({"task.target": "project.zoo.Frozen", "train.keep_every": 8, "train.monitor": None})
    tiny.append("project/zoo.py", TASK.format(1))
    with patch.dict(os.environ, ZOO_TRIP="loss:7:SIGTERM"), pytest.raises(Stopped):
        tiny.stages()
    tiny.append("project/zoo.py", TASK.format(4))
    with tiny.entered():
        adopt([])
    assert "Keeping what training had changed: model.0.weight.requires_grad is True" in caplog.text
    tiny.stages()
    before, after = map(read_weights, sorted((tiny / "runs/train/0/snapshots").iterdir()))
    moved = [not torch.equal(before[f"model.{n}.weight"], after[f"model.{n}.weight"]) for n in (0, 1, 4)]
    assert moved == [True, True, False]
