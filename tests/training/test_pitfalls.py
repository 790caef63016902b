"""Honest code that could train, and silently give the wrong thing."""

import pytest
import torch
from torch.optim import lr_scheduler

from expcore import Run, Task, UserError
from tests import zoo
from tests.training.driving import column, train_in


class OneElement(Task):
    def loss(self, batch):
        loss = self.model(batch[0]).square().mean()
        return {"loss": loss.reshape(1), "same": loss}


def test_a_loss_of_one_element_is_weighed_by_its_batch(tmp_path):
    run = train_in(tmp_path, {"task.target": f"{__name__}.OneElement"})
    assert column(run, "val/loss") == column(run, "val/same")


class Odd(zoo.Classifier):
    def __init__(self, model, step=0, sparse=False):
        super().__init__(model)
        self.step = step
        self.register_buffer("graph", torch.eye(2).to_sparse() if sparse else torch.eye(2))


def scheduler(name, **params):
    target = f"torch.optim.lr_scheduler.{name}"
    return {"scheduler": {"target": target, "params": params}, "optimizer.params": {}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": {"target": f"{__name__}.Odd", "params": {"step": 0.01}}}, "assigns self.step"),
        ({"task": {"target": f"{__name__}.Odd", "params": {"sparse": True}}}, "Cannot save graph"),
        (scheduler("OneCycleLR", max_lr=0.1, pct_start=30), "scheduler.params: .*pct_start"),
        (scheduler("CosineAnnealingLR", T_max="ten"), "scheduler.params: .*ten"),
    ],
)
def test_what_would_go_wrong_later_is_refused_by_the_first_step(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train_in(tmp_path, changes)
    assert len(Run(tmp_path, read_only=True).history()) <= 1


def test_a_loop_for_each_epoch_is_refused_but_phases_are_not(tmp_path):
    for _ in range(2):  # the second time, every phase is done already
        with Run(tmp_path, resume=True) as run:
            for until in (2, 4, 6):
                list(run.steps(until))
            assert run.step == 6
            with pytest.raises(UserError, match="would take none"):
                list(run.steps(6))


@pytest.mark.parametrize("tracked_first", [False, True])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
        lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    ],
)
def test_a_new_rate_holds_under_a_tracked_scheduler(tmp_path, schedule, tracked_first):
    def rates(folder, lr, until):
        with Run(tmp_path / folder, resume=True) as run:
            optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
            if tracked_first:
                run.track(optimizer=optimizer)
            scheduler = schedule(optimizer)
            run.track(scheduler=scheduler, **({} if tracked_first else {"optimizer": optimizer}))
            for _ in run.steps(until):
                run.log_scalars({"lr": optimizer.param_groups[0]["lr"]})
                optimizer.step()
                scheduler.step()
            return column(run, "lr")

    rates("changed", 1.0, 3)
    assert rates("changed", 0.1, 8)[3:] == rates("whole", 0.1, 8)[3:]
