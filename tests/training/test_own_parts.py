"""Tasks that bring their own optimizers, validation or data."""

import pytest
import torch
from torch import nn

from expcore import Task, UserError
from expcore.commands.adopt import adopt
from expcore.plan.declaring import declare_inputs
from expcore.plan.project import Project
from expcore.util.history import read_history
from tests import zoo
from tests.training.driving import column, interrupted, outcome, train_in, weights


def is_bias(parameter):
    return parameter.ndim == 1


class Filtered(torch.optim.SGD):
    def __init__(self, params, lr, spares=is_bias):
        super().__init__(params, lr, momentum=0.9)
        self.param_groups[0]["spares"] = spares

    def step(self):
        for each in self.param_groups[0]["params"]:
            each.grad.add_(each.detach(), alpha=0.0 if self.param_groups[0]["spares"](each) else 0.1)
        super().step()


class MayLookTwice(torch.optim.SGD):
    looks = 0

    def step(self, closure=None):
        MayLookTwice.looks += closure is not None and closure() is not None
        super().step()


class Insists(MayLookTwice):
    def step(self, closure=None):
        assert closure is not None
        super().step(closure)


class Own(zoo.Classifier):
    def __init__(self, model, form):
        super().__init__(model)
        self.form = form

    def optimizers(self):
        matrices = [each for each in self.parameters() if not is_bias(each)]
        whole, schedulers = torch.optim.AdamW(self.parameters(), 0.05, fused=True), torch.optim.lr_scheduler
        first, second = (
            torch.optim.SGD(matrices, 0.1),
            torch.optim.Adam(filter(is_bias, self.parameters()), 0.2),
        )
        return {
            "one": lambda: (whole, {"scheduler": schedulers.StepLR(whole, 1, 0.5), "interval": "epoch"}),
            "plateau": lambda: (whole, schedulers.ReduceLROnPlateau(whole, patience=0, threshold=0.9)),
            "two": lambda: ([first, second], [schedulers.ExponentialLR(second, 0.5)]),
            "stray": lambda: torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1),
            "named": lambda: {"los": whole},
            "slip": lambda: {"optimizer": whole, "lr_scheduler": None},
        }[self.form]()


def own(form):
    return {"task": {"target": f"{__name__}.Own", "params": {"form": form}}, "optimizer": None}


@pytest.mark.parametrize(
    ("form", "scheduler"),
    [
        (
            "one",
            {
                "target": "torch.optim.lr_scheduler.StepLR",
                "params": {"step_size": 1, "gamma": 0.5},
                "interval": "epoch",
            },
        ),
        (
            "plateau",
            {
                "target": "torch.optim.lr_scheduler.ReduceLROnPlateau",
                "params": {"patience": 0, "threshold": 0.9},
            },
        ),
    ],
)
def test_a_tasks_own_optimizers_train_as_those_of_params_do(tmp_path, form, scheduler):
    train_in(tmp_path / "params", {"scheduler": scheduler})
    assert len(set(column(interrupted(tmp_path / "own", own(form), 13, 2), "lr"))) > 1
    assert outcome(tmp_path / "own") == outcome(tmp_path / "params")


def test_two_optimizers_share_one_loss(tmp_path):
    run = train_in(tmp_path / "whole", own("two"))
    assert (column(run, "lr")[:2], column(run, "lr/1")[:2]) == ([0.1, 0.1], [0.2, 0.1])
    interrupted(tmp_path / "cut", own("two"), 7, 3)
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


RIVALS = {"task.target": "tests.zoo.Rivals"}


def test_each_objective_may_have_another_optimizer(tmp_path):
    own_kind = {"critic": {"target": "torch.optim.SGD", "params": {"lr": 0.01}}}
    changes = RIVALS | {"optimizer.params": {"eps": 0.1}, "optimizer.objectives": own_kind}
    run = interrupted(tmp_path / "run", changes, 7, 3)
    states = torch.load(run.folder / "last.pt")["states"]
    critic, model = (states[f"optimizer/{name}"]["param_groups"][0] for name in ("critic", "model"))
    assert (critic["lr"], critic["momentum"], model["lr"], model["eps"]) == (0.01, 0, 0.02, 0.1)
    own_kind["model"] = {"params": {"eps": 0.2}}
    with pytest.raises(UserError, match=r"sets optimizer\.params\.eps, which this run does not use"):
        train_in(tmp_path / "unused", changes)


def test_an_optimizer_with_a_function_among_its_settings_resumes(tmp_path):
    changes = {"optimizer.target": f"{__name__}.Filtered"}
    train_in(tmp_path / "whole", changes)
    interrupted(tmp_path / "cut", changes, 7, 3)
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("kind", "closure", "looks"),
    [("MayLookTwice", False, 0), ("MayLookTwice", True, 18), ("Insists", False, 18)],
)
def test_an_optional_closure_is_given_if_asked_for(tmp_path, monkeypatch, kind, closure, looks):
    monkeypatch.setattr(MayLookTwice, "looks", 0)
    train_in(tmp_path / "run", {"optimizer.target": f"{__name__}.{kind}", "optimizer.closure": closure})
    assert MayLookTwice.looks == looks


GUESSER = """
import torch
from torch import nn
from expcore import Task
from project.zoo import Classifier


class Guesser(Task):
    goals = {"error": "min"}

    def __init__(self):
        super().__init__()
        self.guess = nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        return (self.guess - 1 - torch.randn(())).square()

    def validate(self):
        return {"error": (self.guess - 1).abs() + torch.rand(()) / 100 + (self.split == "test")}


class Noisy(Classifier):
    def evaluate(self, batch):
        return super().evaluate([batch[0] + torch.randn_like(batch[0]), batch[1]])

    def validate(self):
        return {"draw": torch.rand(())}
"""
NO_DATA = {
    "data": None,
    "model": None,
    "train": {"steps": 40, "eval_every": 2, "monitor": "val/error", "patience": 3},
}


def history(space, name):
    return [row[name] for row in read_history(space / "runs/train/0/history.csv") if name in row]


@pytest.mark.dvc
def test_a_task_with_no_data_is_monitored_stopped_early_and_swept(tiny):
    tiny.write("project/guesser.py", GUESSER)
    tiny.set(NO_DATA | {"task": {"target": "project.guesser.Guesser"}, "optimizer.params.lr": 0.3})
    tiny.expcore("repro")
    assert "data.path" not in (tiny / "dvc.yaml").read_text()
    errors, metrics = history(tiny, "val/error"), tiny.json("runs/eval/0/metrics.json")
    assert errors[-4] == min(errors) == metrics["val"]["error"] < 1 < metrics["test"]["error"]
    tiny.commit()
    tiny.write("lr.yaml", "trials: 2\nmetric: val/error\nspace: {optimizer.params.lr: [0.0001, 0.2]}\n")
    assert "dvc exp run -S optimizer.params.lr=0.2" in tiny.expcore("sweep", "lr.yaml").output
    tiny.set(zoo.PROJECT)
    with tiny.entered():
        assert declare_inputs(Project.here())[1] == [
            "dvc.yaml: the deps of prepare-run now have `- ${data.path}`."
        ]


def test_a_variant_with_no_data_is_not_listed_under_the_bases_dataset(tiny):
    tiny.write("project/guesser.py", GUESSER)
    tiny.set(
        {
            "train.batch_size": 64,
            "variants": {"guess": NO_DATA | {"task": {"target": "project.guesser.Guesser"}}},
        }
    )
    assert "no data" in tiny.stages()


def test_a_metric_that_samples_noise_is_the_same_in_training_and_in_evaluate(tiny):
    tiny.write("project/guesser.py", GUESSER)
    tiny.set({"task.target": "project.guesser.Noisy"})
    tiny.stages()
    metrics = tiny.json("runs/eval/0/metrics.json")
    assert (metrics["val"]["loss"], metrics["val"]["draw"]) == (
        min(history(tiny, "val/loss")),
        history(tiny, "val/draw")[0],
    )


OWN_ADAM = """
import torch
from project.zoo import Classifier

class Own(Classifier):
    def optimizers(self):
        return torch.optim.Adam(self.parameters(), {})
"""


def test_own_optimizers_are_adopted_with_a_new_rate(tiny):
    tiny.write("project/own.py", OWN_ADAM.format(0.05))
    tiny.set({"task.target": "project.own.Own", "optimizer": None})
    tiny.stages()
    tiny.write("project/own.py", OWN_ADAM.format(0.001))
    tiny.set({"train.epochs": 4})
    with tiny.entered():
        adopt(["runs/train/0"])
    tiny.stages()
    assert history(tiny, "lr") == [0.05] * 18 + [0.001] * 6


class Showing(zoo.Classifier):
    def on_validation(self):
        assert not self.training
        self.run.log_scalars({"shown": sum(each.sum() for each in self.parameters()), "draw": torch.rand(())})


def test_on_validation_sees_each_validations_weights_and_changes_no_step(tmp_path):
    ema = {"train.ema": {"decay": 0.8}, "train.monitor": None}
    run = train_in(tmp_path / "shown", ema | {"task.target": f"{__name__}.Showing"})
    assert [row["step"] for row in run.history() if "shown" in row] == [6, 12, 18]
    kept = sum(value.sum() for key, value in weights(run).items() if key.endswith(("weight", "bias")))
    assert column(run, "shown")[-1] == pytest.approx(float(kept), abs=1e-5)
    torch.testing.assert_close(weights(run), weights(train_in(tmp_path / "plain", ema)), rtol=0, atol=0)


def test_on_validation_is_called_with_nothing_to_score(tmp_path):
    changes = {"task.target": f"{__name__}.Showing", "data.params.val": 0, "train.monitor": None}
    assert len(column(train_in(tmp_path / "run", changes | {"train.eval_every": 9}), "shown")) == 2


class Idle(Task):
    def __init__(self):
        super().__init__(nn.Linear(1, 1))

    def loss(self, batch):
        return self.model.weight.square().sum()


IDLE = {
    "data": None,
    "model": None,
    "task.target": f"{__name__}.Idle",
    "train": {"steps": 2, "monitor": None},
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (own("stray"), "optimizes 1 tensors that are no part of the task"),
        (own("named"), "names of the objectives: loss"),
        (own("slip"), "unknown key 'lr_scheduler'. Did you mean"),
        (
            own("one") | {"optimizer": {"target": "torch.optim.SGD", "params": {"lr": 1}}},
            "makes its own optimizers",
        ),
        ({"optimizer": None}, "optimizer is null"),
        ({"optimizer.objectives": {"los": {}}}, "no objective 'los'. Did you mean"),
        (IDLE | {"train": {"epochs": 1}}, "has no data, and so no epochs"),
        (IDLE | {"train.batch_size": 8}, "train.batch_size, which this run does not use. With no data"),
        (IDLE | {"train.monitor": "val/loss"}, "or give the task a `validate` method"),
    ],
)
def test_a_mistake_is_named(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train_in(tmp_path / "run", changes)
