"""No run is recorded under a setting that it did not use."""

import math

import pytest
import torch
from torch import nn

from expcore import Task, UserError, build
from expcore.util.layout import saved_checkpoints
from tests import zoo
from tests.training.driving import column, interrupted, outcome, train_in

NO_RATE = {"optimizer.params": {}}
STEPS = {"train.epochs": None, "train.steps": 4}
STREAM = STEPS | {"data.target": "tests.zoo.streams"}
ONE_CYCLE = {"scheduler": {"target": "torch.optim.lr_scheduler.OneCycleLR", "params": {"max_lr": 0.1}}}


def loop(name, **params):
    return {"train.loop": {"target": f"{__name__}.{name}", "params": params}}


def task(name, **params):
    return {"task": {"target": f"{__name__}.{name}", "params": params}}


def batches_loop(run, task, data, **sizes):
    list(run.batches(data, **sizes))


def steps_loop(run, task, data, until=4):
    list(run.steps(until))


def stepless_loop(run, task, data):
    nn.init.zeros_(task.model[0].bias)


def own_sgd(run, task, data):
    run.track(optimizer=torch.optim.SGD(task.parameters(), run.config.optimizer.params.lr))
    for _ in run.batches(data):
        if run.step % 4 == 0:
            nn.utils.clip_grad_norm_(task.parameters(), run.config.train.clip_norm or 1)


def two_phases(run, task, data):
    optimizer = build(run.config.optimizer, task.parameters())
    run.track(optimizer=optimizer)
    for _ in run.steps(2):
        task.model[0].bias.data.clamp_(max=run.config.train.clip_norm)
    for batch in run.batches(data):
        optimizer.zero_grad()
        task.loss(batch).backward()
        optimizer.step()


class Grouped(zoo.Classifier):
    def __init__(self, model, rates, scaled=False):
        super().__init__(model)
        self.rates, self.scaled = rates, scaled

    def objectives(self):
        scale = self.run.config.optimizer.params.lr if self.scaled else 1
        groups = [{"params": layer.parameters()} for layer in (self.model[0], self.model[1:])]
        for group, rate in zip(groups, self.rates, strict=False):
            group["lr"] = rate * scale
        return {"loss": (groups, self.loss)}


class NeverCalled(Task):
    def loss(self, batch):
        return self.model[0].weight.square().mean()


class NeverFinite(zoo.Classifier):
    def metrics(self, outputs):
        return {"loss": math.nan}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (task("Grouped", rates=[0.1, 0.2]), "sets optimizer.params.lr, .* Every parameter group"),
        (ONE_CYCLE, "sets optimizer.params.lr, which .*OneCycleLR replaces"),
        (
            ONE_CYCLE | {"optimizer": {"target": "torch.optim.SGD", "params": {"momentum": 0.5}}},
            "sets optimizer.params.momentum, which",
        ),
        ({"train.shuffle_buffer": 10}, "sets train.shuffle_buffer,"),
        ({"train.eval_every": 2, "train.monitor": None, "data.params.val": 0}, "sets train.eval_every,"),
        (STEPS | {"train.patience": 2}, "sets train.patience, .* Set train.eval_every"),
        (task("NeverCalled") | {"train.compile": True}, "sets train.compile,"),
        ({"train.ema": {"every": 19}}, "has only 18 steps"),
        ({"train.ema": {"decay": 0.99, "warmup": False}}, "would still make up 83% of the EMA"),
        (loop("batches_loop"), "sets optimizer.params.lr, .* Read it from run.config"),
        (loop("own_sgd"), "sets optimizer.target,"),
        (loop("batches_loop") | {"optimizer": {"target": "torch.optim.SGD"}}, "sets optimizer.target,"),
        (loop("batches_loop") | NO_RATE | ONE_CYCLE, "sets scheduler.target, scheduler.params.max_lr,"),
        *(
            (loop("batches_loop") | NO_RATE | {f"train.{key}": value}, f"sets train.{key},")
            for key, value in {
                "precision": "bf16",
                "micro_batches": 2,
                "log_every": 5,
            }.items()
        ),
        (loop("batches_loop", batch_size=16) | NO_RATE, "sets train.batch_size,"),
        (loop("batches_loop", epochs=5) | NO_RATE, "sets train.epochs,"),
        (
            loop("batches_loop", drop_last=False) | NO_RATE | {"train.drop_last": True},
            "sets train.drop_last,",
        ),
        (
            loop("steps_loop") | NO_RATE | STEPS | {"train.monitor": "val/f1"},
            "sets train.monitor, .*eval_every",
        ),
        (loop("steps_loop") | NO_RATE | STEPS | {"train.patience": 1}, "sets train.patience, .*eval_every"),
    ],
)
def test_an_unused_setting_is_refused_by_the_first_step(tmp_path, changes, named):
    with pytest.raises(UserError, match=named):
        train_in(tmp_path, changes, {"checkpoint_steps": 1})
    assert not saved_checkpoints(tmp_path)


ONCE = NO_RATE | loop("stepless_loop") | {"train.epochs": 1, "train.batch_size": 64}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (loop("batches_loop", epochs=2) | NO_RATE, "sets train.epochs,"),
        (loop("batches_loop") | NO_RATE | {"train.clip_norm": 1}, "sets train.clip_norm,"),
        (STREAM | {"train.patience": 2}, "sets train.patience,"),
        (ONCE | {"train.keep_every": 2}, "sets train.keep_every,"),
        (ONCE | {"train.ema": {"warmup": True}}, "train.ema was never updated"),
        (task("NeverFinite"), "val/loss was never finite"),
    ],
)
def test_what_only_the_end_shows_is_refused_before_weights_are_written(tmp_path, changes, named):
    with pytest.raises(UserError, match=named):
        train_in(tmp_path, changes)
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        (ONCE, 0),
        (loop("own_sgd") | {"optimizer.target": "torch.optim.SGD", "train.clip_norm": 1}, 18),
        (loop("steps_loop") | NO_RATE | STEPS | {"train.batch_size": 64}, 4),
        (loop("batches_loop", batch_size=8, steps=18) | NO_RATE, 18),
        (STREAM | {"train.steps": 8, "train.patience": 2}, 8),
        ({"train.epochs": 1, "train.patience": 5, "train.keep_every": 100}, 6),
        (ONE_CYCLE | {"optimizer.params.lr": 0.1}, 18),
    ],
)
def test_ordinary_work_is_not_refused(tmp_path, changes, steps):
    assert train_in(tmp_path, changes).step == steps


@pytest.mark.parametrize(
    ("params", "rates"),
    [
        ({"rates": [0.1]}, (0.1, 0.05)),
        ({"rates": [0.05, 0.2]}, (0.05, 0.2)),
        ({"rates": [0.5, 2], "scaled": True}, (0.025, 0.1)),
    ],
)
def test_a_rate_that_reaches_some_group_is_used(tmp_path, params, rates):
    run = train_in(tmp_path, task("Grouped", **params))
    assert (column(run, "lr")[0], column(run, "lr/1")[0]) == rates


def test_a_resume_remembers_what_an_earlier_phase_read(tmp_path):
    changes = loop("two_phases") | {"train.clip_norm": 0.1, "train.patience": 9}
    resumed = interrupted(tmp_path / "cut", changes, 9, every=4)
    assert outcome(resumed.folder) == outcome(train_in(tmp_path / "whole", changes).folder)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_a_rate_that_both_halves_of_muon_override_is_refused(tmp_path):
    params = {"lr": 0.05, "muon": {"lr": 0.1}, "adamw": {"lr": 0.01}}
    with pytest.raises(UserError, match="lr does nothing"):
        train_in(tmp_path, {"optimizer": {"target": "expcore.muon.MuonWithAdamW", "params": params}})
