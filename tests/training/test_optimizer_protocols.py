"""Optimizers that need more than a call to `step`, each against a loop in plain torch."""

import os
from unittest.mock import patch

import pytest
import schedulefree
import torch

from expcore import Stopped, UserError, build
from expcore.checkpoint.weights import read_weights
from expcore.commands.adopt import adopt
from expcore.muon import MuonWithAdamW
from tests import zoo
from tests.training.driving import column, interrupted, outcome, train_in, weights


class TwoSteps(torch.optim.Optimizer):
    """A SAM of the kind that people paste: it has no `step`, and its state dict lacks the base's momentum."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.base_optimizer = torch.optim.SGD(self.param_groups, lr=lr, momentum=0.9)
        self.param_groups = self.base_optimizer.param_groups

    @torch.no_grad()
    def first_step(self):
        for each in self.param_groups[0]["params"]:
            self.state[each]["before"] = each.clone()
            each.add_(each.grad, alpha=0.05)

    @torch.no_grad()
    def second_step(self):
        for each in self.param_groups[0]["params"]:
            each.copy_(self.state[each]["before"])
        self.base_optimizer.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base_optimizer.param_groups = self.param_groups


def wrapped(params):
    return schedulefree.ScheduleFreeWrapper(torch.optim.SGD(params, lr=0.05))


def sam(kind, base="torch.optim.SGD", **params):
    base = {"target": base, "partial": True}
    return {"target": f"pytorch_optimizer.{kind}", "params": {"base_optimizer": base, "lr": 0.1, **params}}


SCHEDULE_FREE = {"target": "schedulefree.AdamWScheduleFree", "params": {"lr": 0.05, "warmup_steps": 3}}
OPTIMIZERS = {
    "schedule-free": SCHEDULE_FREE,
    "schedule-free wrapper": {"target": f"{__name__}.wrapped"},
    "other schedule-free": {"target": "pytorch_optimizer.ScheduleFreeAdamW", "params": {"lr": 0.05}},
    "SAM": sam("SAM", momentum=0.9),
    "FriendlySAM": sam("FriendlySAM", momentum=0.9),
    "schedule-free SAM": sam("SAM", "schedulefree.SGDScheduleFree"),
    "pasted SAM": {"target": f"{__name__}.TwoSteps", "params": {"lr": 0.1}},
    "Muon": {"target": "expcore.muon.MuonWithAdamW", "params": {"lr": 0.05}},
}
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
MUON = pytest.param("Muon", marks=needs_muon)
PLAIN = {"model.params": {"dropout": 0.0}, "train.monitor": None}


def plain_loop(run, task, data):
    """It tracks no optimizer, so expcore leaves the modes to it."""
    optimizer = build(run.config.optimizer, task.parameters())
    modal = getattr(optimizer, "base_optimizer", optimizer)
    getattr(modal, "train", bool)()
    for batch in run.batches(data):
        task.zero_grad()
        task.loss(batch).backward()
        if hasattr(optimizer, "first_step"):
            optimizer.first_step()
            task.zero_grad()
            task.loss(batch).backward()
            optimizer.second_step()
        else:
            optimizer.step()
    getattr(modal, "eval", bool)()


@pytest.mark.parametrize("name", [MUON if name == "Muon" else name for name in OPTIMIZERS])
def test_it_trains_as_in_plain_torch_and_resumes_to_the_same_bytes(tmp_path, name):
    changes = PLAIN | {"optimizer": OPTIMIZERS[name]}
    whole = train_in(tmp_path / "whole", changes)
    plain = train_in(tmp_path / "plain", changes | {"train.loop": {"target": f"{__name__}.plain_loop"}})
    torch.testing.assert_close(weights(whole), weights(plain), rtol=0, atol=0)
    assert column(whole, "val/loss")[-1] == column(plain, "val/loss")[-1]
    for every in (4, 6):
        assert outcome(interrupted(tmp_path / str(every), changes, 9, every).folder) == outcome(whole.folder)


def test_the_best_weights_and_the_snapshots_are_those_of_eval_mode(tmp_path):
    run = train_in(tmp_path / "kept", {"optimizer": SCHEDULE_FREE, "train.keep_every": 6})
    losses = column(run, "val/loss")
    step = 6 * (1 + losses.index(min(losses)))
    short = {"train.epochs": None, "train.steps": step, "train.monitor": None}
    expected = weights(train_in(tmp_path / "short", {"optimizer": SCHEDULE_FREE} | short))
    snapshot = sorted((run.folder / "snapshots").iterdir())[step // 6 - 1]
    for found in (weights(run), read_weights(snapshot)):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def tracking_loop(run, task, data, ends_in_eval):
    optimizer = build(run.config.optimizer, task.parameters())
    run.track(optimizer=optimizer)
    optimizer.train()
    for batch in run.batches(data):
        optimizer.zero_grad()
        task.loss(batch).backward()
        optimizer.step()
    if ends_in_eval:
        optimizer.eval()


@pytest.mark.parametrize("ends_in_eval", [True, False])
@pytest.mark.parametrize("name", ["schedule-free", "schedule-free wrapper"])
def test_a_users_loop_has_its_tracked_optimizer_switched(tmp_path, name, ends_in_eval):
    changes = PLAIN | {"optimizer": OPTIMIZERS[name]}
    loop = {"target": f"{__name__}.tracking_loop", "params": {"ends_in_eval": ends_in_eval}}
    built_in = train_in(tmp_path / "built-in", changes)
    own = interrupted(tmp_path / "own", changes | {"train.loop": loop}, 9, every=4)
    assert column(own, "val/loss") == column(built_in, "val/loss")
    torch.testing.assert_close(weights(own), weights(built_in), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["schedule-free", "schedule-free wrapper", "SAM", "FriendlySAM", MUON])
def test_adopting_ends_as_if_uninterrupted(tiny, name):
    spec = OPTIMIZERS[name]
    tiny.append("project/zoo.py", WRAPPED)
    tiny.set({"optimizer": spec | {"target": spec["target"].replace(__name__, "project.zoo")}})
    with patch.dict(os.environ, ZOO_TRIP="loss:7:SIGTERM"), pytest.raises(Stopped):
        tiny.stages()
    tiny.append("project/zoo.py", "FIXED = True\n")
    with tiny.entered():
        adopt([])
    tiny.stages()
    history = "runs/train/0/history.csv"
    assert tiny.starts()[-1] == 8
    assert tiny.outcome()[history] == tiny.uninterrupted()[history]


WRAPPED = """
def wrapped(params):
    from schedulefree import ScheduleFreeWrapper
    return ScheduleFreeWrapper(torch.optim.SGD(params, lr=0.05))
"""


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        pytest.param(
            {"optimizer": {"target": "torch.optim.Muon"}},
            "not model.0.bias.*expcore.muon.MuonWithAdamW",
            marks=needs_muon,
        ),
        ({"optimizer": OPTIMIZERS["SAM"], "train.precision": "fp16"}, "cannot work in fp16"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_to_do_it(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train_in(tmp_path, changes)


@needs_muon
def test_muon_with_adamw_steps_as_the_two_do_apart():
    ours, theirs = zoo.network(norm=False).eval(), zoo.network(norm=False).eval()
    theirs.load_state_dict(ours.state_dict())
    groups = [{"params": ours[0].parameters()}, {"params": ours[-1].parameters(), "muon": False}]
    optimizers = [
        MuonWithAdamW(groups, lr=0.01, weight_decay=0.1, adamw={"lr": 0.02}),
        torch.optim.Muon([theirs[0].weight], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs[0].bias, *theirs[-1].parameters()], lr=0.02, weight_decay=0.1),
    ]
    for inputs in torch.randn(3, 4, 6):
        (ours(inputs).square().sum() + theirs(inputs).square().sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
