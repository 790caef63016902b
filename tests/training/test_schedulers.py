import os
from statistics import fmean
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from expcore import Stopped
from expcore.commands.adopt import adopt
from expcore.config.schema import Ticking
from expcore.training.schedulers import Scheduler, replay
from tests.training.driving import column, interrupted, outcome, train_in

PARAMS = {"patience": 0, "factor": 0.9, "threshold": 0.5}
PLATEAU = {"target": "torch.optim.lr_scheduler.ReduceLROnPlateau", "params": PARAMS, "monitor": "train/loss"}


@pytest.mark.parametrize(("interval", "steps"), [(None, 1), ("epoch", 6)])
def test_a_scheduler_steps_on_the_training_loss_and_resumes(tmp_path, interval, steps):
    changes = {
        "scheduler": PLATEAU | {"interval": interval, "params": PARAMS | {"threshold": 0.9}},
        "data.params": {"val": 0},
        "train.monitor": None,
    }
    run = train_in(tmp_path / "whole", changes)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.05)
    plain, losses, rates = (
        ReduceLROnPlateau(optimizer, **changes["scheduler"]["params"]),
        column(run, "train/loss"),
        [],
    )
    for first in range(0, 18, steps):
        rates += [optimizer.param_groups[0]["lr"]] * steps
        plain.step(fmean(losses[first : first + steps]))
    assert column(run, "lr") == rates
    assert len(set(rates)) > 1
    resumed = interrupted(tmp_path / "cut", changes, 10, every=4)
    assert outcome(resumed.folder) == outcome(run.folder)
    best = torch.load(resumed.folder / "last.pt")["states"]["scheduler/loss"]["scheduler"]["best"]
    assert best == pytest.approx(plain.best)


@pytest.mark.parametrize("monitor", ["train/loss", "val/loss"])
def test_adopt_replays_a_plateau_up_to_and_with_the_checkpoints_step(tiny, monitor):
    tiny.set({"scheduler": PLATEAU | {"monitor": monitor}, "train.log_every": 5, "train.eval_every": 2})
    with patch.dict(os.environ, ZOO_TRIP="loss:7:SIGTERM"), pytest.raises(Stopped):
        tiny.stages()
    tiny.append("project/zoo.py", "FIXED = True\n")
    with tiny.entered():
        adopt([])
    tiny.stages()
    history = "runs/train/0/history.csv"
    assert tiny.starts()[-1] == 8
    assert tiny.outcome()[history] == tiny.uninterrupted()[history]


def test_a_replay_steps_two_schedulers_of_one_optimizer_in_turn():
    def chained():
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8, eta_min=0.1)
        return optimizer, [halving, cosine]

    trained, schedulers = chained()
    for _ in range(4):
        trained.step()
        for scheduler in schedulers:
            scheduler.step()
    replayed, schedulers = chained()
    wrapped = [Scheduler(own, replayed, Ticking(), None, "Task.optimizers") for own in schedulers]
    replay(wrapped, SimpleNamespace(shift=0, ends_epoch=lambda step: False), 4, {})
    assert replayed.param_groups[0]["lr"] == trained.param_groups[0]["lr"]
