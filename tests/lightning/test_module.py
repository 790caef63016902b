"""Unchanged LightningModules, against Lightning's own Trainer and across a resume."""

import logging
import warnings

import lightning
import pytest
import torch

from expcore import UserError, build, load
from expcore.commands.adopt import adopt
from expcore.util.history import read_history
from tests.harness import REPOSITORY
from tests.lightning import modules
from tests.training.driving import column, outcome, train_in, weights
from tests.training.test_ranks import train_on


def settings(name, home=modules.__name__, data="Blobs", loader=None, **params):
    module = {"target": f"{home}.{data}", "params": loader or {}}
    return {
        "data": {"path": "data/digits.csv", "target": "expcore.lightning.data", "params": {"module": module}},
        "model": {"target": f"{home}.{name}", "params": params},
        "task": {"target": "expcore.lightning.Module"},
        "optimizer": None,
        "train.monitor": None,
    }


CASES = {
    "classifier": (settings("Classifier"), {}),
    "two schedulers, clipped": (
        settings("Classifier", form="lists") | {"train.clip_norm": 0.3},
        {"gradient_clip_val": 0.3},
    ),
    "closure": (settings("Classifier", form="closure"), {}),
    "bf16": (settings("Classifier", form="plain") | {"train.precision": "bf16"}, {"precision": "bf16-mixed"}),
    "accumulated": (
        settings("Classifier", loader={"batch_size": 2}) | {"train.batch_size": 4, "train.micro_batches": 2},
        {"accumulate_grad_batches": 2},
    ),
    "autoencoder": (settings("Autoencoder"), {}),
    "averaged": (settings("Averaged"), {}),
    "gan": (settings("Gan"), {}),
}


def by_lightning(changes, **options):
    module, data = build(changes["model"]), build(changes["data"]["params"]["module"])
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", **quiet, **options)
        trainer.fit(module, data)
    return module, trainer


def tensors(run):
    return {key.removeprefix("model."): value for key, value in weights(run).items() if key != "_extra_state"}


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_lightnings_and_a_resume_changes_no_byte(tmp_path, monkeypatch, case):
    changes, options = CASES[case]
    run = train_in(tmp_path / "whole", changes)
    torch.testing.assert_close(
        tensors(run), dict(by_lightning(changes, **options)[0].state_dict()), rtol=0, atol=0
    )
    for place in [(1, 0), (1, 4)]:
        monkeypatch.setattr(modules.Base, "fails_at", place)
        with pytest.raises(InterruptedError):
            train_in(tmp_path / "cut", changes, {"checkpoint_steps": 1})
    monkeypatch.setattr(modules.Base, "fails_at", None)
    train_in(tmp_path / "cut", changes)
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


def test_logged_values_are_reduced_as_lightning_reduces_them(tmp_path):
    run, (_, trainer) = (
        train_in(tmp_path / "run", settings("Classifier")),
        by_lightning(settings("Classifier")),
    )
    names = {"val/loss": "val_loss", "val/acc": "val_acc", "val/f1": "val_f1", "val/count": "val_count"}
    names |= {"val/best": "val/best", "train/acc_epoch": "train_acc", "train/worst_epoch": "worst"}
    names |= {"train/loss": "train_loss_step", "train/loss_epoch": "train_loss_epoch"}
    theirs = {ours: float(trainer.callback_metrics[name]) for ours, name in names.items()}
    assert {name: column(run, name)[-1] for name in names} == pytest.approx(theirs, rel=1e-6)
    assert (len(column(run, "train/loss")), column(run, "val/count")) == (18, [19] * 3)


@pytest.mark.dvc
def test_two_processes_give_the_weights_of_one(tmp_path):
    changes = settings("Classifier", norm=False)
    one, two = train_in(tmp_path / "one", changes), train_on(2, tmp_path / "two", changes)
    torch.testing.assert_close(tensors(two), tensors(one))
    assert column(two, "val/loss") == pytest.approx(column(one, "val/loss"), rel=1e-5)


def test_fp16_scales_the_loss_and_learns(tmp_path):
    losses = column(
        train_in(tmp_path / "run", settings("Classifier", form="plain") | {"train.precision": "fp16"}),
        "val/loss",
    )
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            settings("Saving"),
            "call Saving.configure_callbacks.* call Saving.on_save_checkpoint[^S]*subclass.$",
        ),
        (
            settings("Unsupported", what="self.trainer.checkpoint_callback"),
            "not support self.trainer.checkpoint_callback. It has",
        ),
        (
            settings("Unsupported", what="self.logger.experiment.add_figure"),
            "not support self.logger.experiment.add_figure",
        ),
        (
            settings("Unsupported", what="self.trainer.limit_val_batches = 0"),
            "setting self.trainer.limit_val",
        ),
        (
            settings("Unsupported", what="self.trainer.optimizers = self.trainer.optimizers * 2"),
            "changed its optimizers",
        ),
        (settings("Unsupported", what="self.trainer.datamodule.level = 2"), "changes Blobs.level, which"),
        (settings("Unsupported", what="self.more = iter([])"), "self.more is an iterator"),
        (settings("Growing"), "Growing.on_fit_start adds late.bias, late.weight"),
        (settings("Gan") | {"train.clip_norm": 1.0}, "Gan optimizes by itself, so train.clip_norm"),
        (settings("Classifier") | {"train.batch_size": 16}, "Blobs.train_dataloader has batches of 8"),
        (settings("Classifier", loader={"drop_last": True}), "has drop_last=True. Set train.drop_last"),
        (settings("Classifier", loader={"sampler": [3, 1]}), "not support the list of Blobs's train loader"),
        (
            settings("Classifier") | {"optimizer": {"target": "torch.optim.SGD", "params": {"lr": 1}}},
            "makes its own optim",
        ),
        (
            settings("OwnLoaders") | {"data": {"path": "a", "target": "tests.zoo.blobs"}},
            "call OwnLoaders.train_dataloader",
        ),
        (
            settings("Classifier") | {"model.target": "torch.nn.ReLU"},
            "gives a ReLU, and expcore.lightning.Module needs",
        ),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train_in(tmp_path / "run", changes)


def test_an_empty_validation_step_still_has_its_hooks_called(tmp_path):
    assert column(train_in(tmp_path / "run", settings("Sampling")), "val/samples") == [4] * 3


def test_a_module_can_be_its_own_data(tmp_path):
    own = train_in(tmp_path / "own", settings("OwnLoaders", data="OwnLoaders", form="plain"))
    torch.testing.assert_close(
        tensors(own), tensors(train_in(tmp_path / "two", settings("Classifier", form="plain")))
    )


def in_project(space, name, **options):
    space.write("project/lit.py", (REPOSITORY / "tests/lightning/modules.py").read_text())
    space.set(settings(name, "project.lit", **options) | {"train.monitor": "val/loss"})
    return space


@pytest.mark.parametrize("name", ["Classifier", "Averaged", "Autoencoder", "Gan"])
def test_evaluate_gives_the_kept_weights_the_value_that_chose_them(tiny, name):
    in_project(tiny, name).stages()
    losses = [row["val/loss"] for row in read_history(tiny / "runs/train/0/history.csv") if "val/loss" in row]
    metrics = tiny.json("runs/eval/0/metrics.json")
    assert metrics["val"]["loss"] == min(losses)
    assert metrics["test"].keys() == ({"acc", "f1"} if name in ("Classifier", "Averaged") else {"loss"})
    assert len(list((tiny / "runs/train/0").glob("images/weights/*.png"))) == 3 * (name == "Gan")


def test_a_run_is_loaded_adopted_and_built_on(tiny):
    in_project(tiny, "Classifier", data="Collated", form="lists")
    tiny.set(
        {
            "variants": {
                "tuned": {"train": {"init": {"from": "base"}}},
                "longer": {"train": {"continue_from": "base", "epochs": 4}},
            }
        }
    )
    tiny.stages()
    metrics, longer = tiny.json("runs/eval/0/metrics.json"), outcome(tiny / "runs/variants/longer/train/0")
    assert metrics["plain"]["acc"] > 0.5 > metrics["flipped"]["acc"]
    with tiny.entered():
        for run in ("runs/train/0", "runs/variants/tuned/train/0"):
            task = load(run)
            assert task.model.temperature == pytest.approx(2 * 0.8 ** (task.step // 6))
    tiny.set({"variants": {}, "train.epochs": 4})
    with tiny.entered():
        adopt(["runs/train/0"])
    tiny.stages()
    assert tiny.starts()[-1] == 18
    assert (
        outcome(tiny / "runs/train/0")
        == longer
        == outcome(
            train_in(
                tiny / "fresh",
                settings("Classifier", form="lists") | {"train.epochs": 4, "train.monitor": "val/loss"},
            ).folder
        )
    )
