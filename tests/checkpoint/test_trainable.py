"""`train.save: trainable` stores what training changed, and digests of the rest."""

import os

import pytest
import torch

from expcore import UserError, load, warm_start
from expcore.checkpoint.weights import read_weights, save_weights
from expcore.commands.adopt import adopt
from tests.training.driving import train_in

ADAPTER = """
def adapted(width=600):
    body = nn.Sequential(nn.Linear(6, width), nn.Linear(width, width), nn.BatchNorm1d(width))
    if path := os.environ.get("PRETRAINED"):
        body[1].weight.data += float(path)
    return nn.Sequential(body.requires_grad_(False), nn.Dropout(0.1), nn.LazyLinear(3))


class Thawing(Classifier):
    def loss(self, batch):
        self.model[0][0].bias.requires_grad_(self.step >= 8)
        self.model[0][1].bias.data.mul_(0.99 if self.training else 1)
        return super().loss(batch)
"""


@pytest.fixture
def adapter(tiny):
    tiny.append("project/zoo.py", ADAPTER)
    tiny.set(
        {"model.target": "project.zoo.adapted", "task.target": "project.zoo.Thawing", "train.keep_every": 9}
    )
    tiny.set({"train.ema": {"decay": 0.5}, "runtime.checkpoint_steps": 4, "train.save": "trainable"})
    return tiny


def state(space):
    with space.entered():
        return load(space / "runs/train/0").state_dict()


def stop_midway(space, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Exception, match="tripped"):
        patch.setenv("ZOO_TRIP", "loss:13:raise")
        space.stages()


@pytest.mark.parametrize("init", [False, True])
def test_it_is_small_resumes_and_loads_as_the_whole_model(adapter, tmp_path, monkeypatch, init):
    if init:
        save_weights(adapter / "project/body.safetensors", {"0.1.weight": torch.randn(600, 600) / 30})
        adapter.set({"train.init": {"path": "project/body.safetensors", "partial": True}})
    whole = adapter.copy(tmp_path / "whole")
    whole.set({"train.save": "all"})
    whole.stages()
    assert "With train.save: trainable" in (whole / "runs/train/0/train.log").read_text()

    stop_midway(adapter, monkeypatch)
    assert sum(path.stat().st_size for path in (adapter / ".expcore").rglob("*")) < 600 * 600 * 4 / 2
    adapter.stages()
    assert adapter.starts() == [0, 12]
    assert adapter.outcome() == adapter.uninterrupted()
    assert sum(path.stat().st_size for path in (adapter / "runs/train").rglob("*")) < 600 * 600 * 4 / 2
    assert (adapter / "results/seeds.csv").read_text() == (whole / "results/seeds.csv").read_text()
    torch.testing.assert_close(state(adapter), state(whole), rtol=0, atol=0)
    kept = {
        name
        for name, value in read_weights(adapter / "runs/train/0/model.safetensors").items()
        if torch.is_tensor(value)
    }
    assert {"model.0.1.bias", "model.0.2.running_mean", "model.2.weight"} <= kept
    assert "model.0.1.weight" not in kept


def test_another_frozen_part_is_refused_everywhere(adapter, monkeypatch):
    def refused():
        return pytest.raises(
            UserError, match=r"frozen part that is built now is not.*model\.0\.1\.weight differs"
        )

    stop_midway(adapter, monkeypatch)
    with monkeypatch.context() as patch, refused():
        patch.setenv("PRETRAINED", "0.001")
        adapter.stages()
    adapter.stages()
    monkeypatch.setenv("PRETRAINED", "0.001")
    with refused():
        state(adapter)
    with adapter.entered(), refused():
        from expcore.pipeline.evaluate import evaluate_seed

        evaluate_seed(0)


def test_it_can_be_adopted_and_can_warm_start_the_same_model(adapter):
    adapter.set({"task.target": "project.zoo.Classifier"})
    adapter.stages()
    with adapter.entered():
        task = load("runs/train/0")
        trained = task.model[2].weight.clone()
        torch.nn.init.zeros_(task.model[2].weight)
        warm_start(task, "runs/train/0")
        assert torch.equal(task.model[2].weight, trained)
    adapter.set({"train.epochs": 4})
    with adapter.entered():
        adopt(["runs/train/0"])
    adapter.stages()
    assert adapter.starts()[-1] == 18


def factored():
    """It takes the largest singular value out of a frozen matrix, as PiSSA does."""
    body = torch.nn.Linear(6, 300)
    middle = torch.nn.Linear(300, 300).requires_grad_(False)
    left, values, right = torch.linalg.svd(middle.weight)
    middle.weight -= left[:, :1] * values[0] @ right[:1]
    middle.weight *= float(os.environ.get("SCALE", "1"))
    return torch.nn.Sequential(body, middle, torch.nn.Linear(300, 3))


def test_a_frozen_part_that_is_computed_loads_up_to_rounding_and_no_further(tmp_path, monkeypatch):
    train_in(tmp_path, {"model.target": f"{__name__}.factored", "train.save": "trainable"})
    expected, threads = load(tmp_path).state_dict(), torch.get_num_threads()
    assert not torch.is_tensor(read_weights(tmp_path / "model.safetensors")["model.1.weight"])
    monkeypatch.setenv("SCALE", "1.000001")  # Not every CPU rounds otherwise with more threads.
    torch.set_num_threads(threads + 1)
    try:
        torch.testing.assert_close(load(tmp_path).state_dict(), expected)
    finally:
        torch.set_num_threads(threads)
    monkeypatch.setenv("SCALE", "1.001")
    with pytest.raises(UserError, match=r"model\.1\.weight differs"):
        load(tmp_path)
