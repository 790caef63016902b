"""Runs that could end well without having learned what they should."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import expcore
from expcore import Data, Task, UserError
from expcore.checkpoint.store import read_checkpoint, write_checkpoint
from expcore.devices import autocast
from expcore.training.preparing import enter_train_mode, sync_batch_norms
from expcore.util.layout import saved_checkpoints
from tests import zoo
from tests.training.driving import column, interrupted, outcome, train_in, weights


def here(name):
    return f"{__name__}.{name}"


def pretrained(half=True, frozen=1):
    """Either way, it has the values of a checkpoint in bf16."""
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 3)).bfloat16()
    model[:frozen].requires_grad_(False)
    return model if half else model.float()


class Tuning(zoo.Classifier):
    def forward(self, inputs):
        return self.model(inputs.to(self.model[0].weight.dtype))


HALF = {"model.target": here("pretrained"), "task.target": here("Tuning"), "optimizer.params.lr": 2e-5}


@pytest.mark.parametrize("changes", [{}, {"train.precision": "bf16"}, {"train.save": "trainable"}], ids=str)
def test_a_model_in_bf16_trains_resumes_and_loads_as_in_fp32(tmp_path, changes):
    full = train_in(tmp_path / "full", HALF | changes | {"model.params.half": False})
    half = interrupted(tmp_path / "half", HALF | changes, 9, every=4)
    assert outcome(half.folder) == outcome(full.folder)
    loaded, expected = (expcore.load(run.folder).state_dict() for run in (half, full))
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


class Thawing(Task):
    def __init__(self, step):
        super().__init__(pretrained(frozen=3))
        self.head, self.thaws_at = nn.Linear(3, 3), step

    def loss(self, batch):
        self.model.requires_grad_(self.step >= self.thaws_at)
        return functional.cross_entropy(self.head(self.model(batch[0].bfloat16()).float()), batch[1])


def test_a_frozen_part_stays_in_bf16_and_cannot_begin_to_train_so(tmp_path):
    changes = {"model": None, "task.target": here("Thawing")}
    run = train_in(tmp_path / "frozen", changes | {"task.params.step": 100})
    assert weights(run)["model.0.weight"].dtype == torch.bfloat16
    with pytest.raises(UserError, match=r"model\.0\.weight.* began to train in bfloat16"):
        train_in(tmp_path / "thawed", changes | {"task.params.step": 4}, {"checkpoint_steps": 1})
    assert read_checkpoint(saved_checkpoints(tmp_path / "thawed")[-1])["step"] == 4


class Overflowing(zoo.Classifier):
    def __init__(self, model, first=0, last=math.inf):
        super().__init__(model)
        self.first, self.last = first, last

    def loss(self, batch):
        is_bad = self.first <= self.step < self.last
        return super().loss(batch) + ((self.model[0].bias * 0).sum().sqrt() if is_bad else 0)


FP16 = {"task.target": here("Overflowing"), "train.precision": "fp16"}


@pytest.mark.parametrize("changes", [{}, {"task.params.first": 5, "train.epochs": 100}], ids=str)
def test_a_run_whose_fp16_updates_are_all_skipped_fails(tmp_path, changes):
    with pytest.raises(UserError, match=r"updates are being skipped.* by step (18|42)\."):
        train_in(tmp_path, FP16 | changes)
    assert not (tmp_path / "model.safetensors").exists()


def test_the_loss_scale_is_logged_and_a_few_skips_are_fine(tmp_path):
    run = train_in(tmp_path, FP16 | {"task.params.last": 6})
    assert column(run, "loss_scale") == [2.0 ** max(16 - step, 10) for step in range(18)]


class Distilling(zoo.Classifier):
    def __init__(self, model):
        super().__init__(model.eval())  # as from_pretrained leaves it
        self.teacher = zoo.network().requires_grad_(False).eval()

    def loss(self, batch):
        same = torch.equal(self.teacher(batch[0]), self.teacher(batch[0]))
        return {"loss": super().loss(batch), "same": same, "drops": self.model[3].training}


def test_a_frozen_teacher_stays_in_eval_mode_and_the_student_trains(tmp_path):
    run = interrupted(tmp_path, {"task.target": here("Distilling")}, 9, every=4)
    assert column(run, "train/same") == column(run, "train/drops") == [1] * 18
    assert weights(run)["teacher.1.num_batches_tracked"] == 0


def test_the_layers_that_peft_froze_get_their_dropout():
    base = nn.Sequential(zoo.network().requires_grad_(False), nn.Linear(3, 3)).eval()
    base.peft_config = {}
    assert enter_train_mode(Task(base)) == []
    assert base[0][3].training


def masked(path):
    targets = torch.tensor([0, 1, 2, *[-100] * 9])
    return Data(TensorDataset(torch.randn(12, 6), targets))


MASKED = {
    "data.target": here("masked"),
    "model.params": {"norm": False, "dropout": 0.0},
    "task": {"target": "expcore.tasks.Classification", "params": {"ignore_index": -100}},
    "train.batch_size": 2,
    "train.monitor": None,
}


class Recording:
    def __init__(self, optimizer):
        self.seen = []

    def step(self, metrics):
        self.seen.append(metrics)


@pytest.mark.parametrize("changes", [{}, {"train.micro_batches": 2}, {"train.precision": "fp16"}], ids=str)
def test_a_batch_with_no_weight_has_no_loss_and_updates_nothing(tmp_path, changes):
    scheduler = {"scheduler": {"target": here("Recording"), "monitor": "train/loss"}}
    run = train_in(tmp_path, MASKED | scheduler | changes)
    losses, states = column(run, "train/loss"), read_checkpoint(tmp_path / "last.pt")["states"]
    assert 6 <= len(losses) <= 9
    assert min(losses) > 0
    assert states["scheduler/loss"]["scheduler"]["seen"] == losses
    updates = sum(map(math.isfinite, column(run, "grad_norm")))
    assert states["optimizer/loss"]["state"][0]["step"] == updates


def stop_as_an_earlier_release(folder, changes):
    """Leave a checkpoint with no notes."""
    with pytest.raises(expcore.Stopped):
        train_in(folder, changes, {"time_limit": 1e-6})
    (path,) = saved_checkpoints(folder)
    write_checkpoint(path, {key: value for key, value in read_checkpoint(path).items() if key != "notes"})


@pytest.mark.parametrize(
    ("changes", "fault"),
    [(HALF, "16-bit weights"), ({"task.target": here("Distilling")}, "teacher.1"), (MASKED, "no weight")],
)
def test_an_earlier_releases_attempt_does_not_continue_across_a_fix(tmp_path, changes, fault):
    stop_as_an_earlier_release(tmp_path, changes)
    with pytest.raises(UserError, match=f"began under an earlier expcore, which .*{fault}"):
        train_in(tmp_path, changes)


def test_an_earlier_releases_attempt_that_no_fix_concerns_continues(tmp_path):
    stop_as_an_earlier_release(tmp_path / "old", {})
    assert outcome(train_in(tmp_path / "old").folder) == outcome(train_in(tmp_path / "new").folder)


class WithActivation(nn.BatchNorm1d):
    def forward(self, inputs):
        return super().forward(inputs).relu()


class SyncWithActivation(nn.SyncBatchNorm):
    def forward(self, inputs):
        return super().forward(inputs).relu()


class Slow(nn.BatchNorm1d):
    def extra_repr(self):
        return "slow"


def test_synced_batch_norms_keep_their_hooks_and_subclasses():
    model = nn.Sequential(nn.BatchNorm1d(3), Slow(3), SyncWithActivation(3))
    model[0].register_forward_hook(lambda layer, inputs, outputs: outputs.square())
    before = model(inputs := torch.randn(5, 3))
    sync_batch_norms(model)
    assert all(isinstance(layer, nn.SyncBatchNorm) for layer in model)
    assert torch.equal(model(inputs), before)
    assert model[1].extra_repr() == "slow"


def test_a_batch_norm_with_its_own_forward_is_not_synced_but_refused():
    with pytest.raises(UserError, match="cannot convert 0, a WithActivation"):
        sync_batch_norms(nn.Sequential(WithActivation(3)))


def test_a_pass_under_no_grad_does_not_cost_the_next_its_gradients():
    layer, inputs = nn.Linear(2, 2), torch.ones(1, 2, requires_grad=True)
    with autocast("bf16", torch.device("cpu"))():
        with torch.no_grad():
            layer(inputs)
        layer(inputs).sum().backward()
    assert torch.equal(layer.weight.grad, torch.ones(2, 2))
