import json
import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import expcore
from expcore import Data, Task, UserError
from expcore.checkpoint.store import read_checkpoint
from expcore.checkpoint.weights import read_weights
from expcore.util.layout import saved_checkpoints, step_of
from tests import zoo
from tests.training.driving import column, outcome, train_in, weights

PLAIN = {"model.params": {"dropout": 0.0, "norm": False}, "data.params": {"augment": False}}
SGD = {"optimizer": {"target": "torch.optim.SGD", "params": {"lr": 0.1}}}


def here(name):
    return f"{__name__}.{name}"


def steps(count):
    return {"train.epochs": None, "train.steps": count}


def provenance(run):
    return json.loads((run.folder / "provenance.json").read_text())


def test_the_loop_matches_one_written_by_hand(tmp_path):
    changes = PLAIN | {
        "train.batch_size": 45,
        "train.epochs": 6,
        "train.clip_norm": 0.3,
        "train.monitor": None,
    }
    run = train_in(tmp_path, changes | {"train.ema": {"decay": 0.5, "warmup": False}})
    expcore.util.randomness.reseed(0, "splits")
    inputs, targets = zoo.blobs(None, augment=False).train.tensors
    expcore.util.randomness.reseed(0, "build")
    model = zoo.network(dropout=0.0, norm=False)
    optimizer, average, losses, norms = (
        torch.optim.AdamW(model.parameters(), 0.05),
        model[0].weight.detach().clone(),
        [],
        [],
    )
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(functional.cross_entropy(model(inputs), targets))
        losses[-1].backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())
        optimizer.step()
        average = (average + model[0].weight.detach()) / 2
    assert column(run, "train/loss") == pytest.approx([loss.item() for loss in losses], rel=1e-4)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    torch.testing.assert_close(weights(run)["model.0.weight"], average)
    last = torch.load(tmp_path / "last.pt", weights_only=True)
    torch.testing.assert_close(last["states"]["task"]["model.0.weight"], model[0].weight)


def test_seeds_repeat_and_differ(tmp_path):
    first, again, other = (
        train_in(tmp_path / name, seed=seed) for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    assert outcome(first.folder) == outcome(again.folder)
    assert not set(column(first, "train/loss")) & set(column(other, "train/loss"))


def test_validating_more_often_does_not_change_training(tmp_path):
    rare, often = (train_in(tmp_path / str(every), {"train.eval_every": every}) for every in (18, 1))
    assert column(rare, "train/loss") == column(often, "train/loss")


def test_the_history_has_its_columns_and_cadence(tmp_path):
    run = train_in(tmp_path, {"train.log_every": 5, "train.keep_every": 8})
    header = (tmp_path / "history.csv").read_text().partition("\n")[0]
    assert header == "step,epoch,train/loss,lr,grad_norm,val/loss,val/accuracy,val/f1"
    assert [(row["step"], row["epoch"]) for row in run.history()] == [
        (5, 1),
        (6, 1),
        (10, 2),
        (12, 2),
        (15, 3),
        (18, 3),
    ]
    assert sorted(map(step_of, (tmp_path / "snapshots").iterdir())) == [8, 16]


class Tokens(Task):
    """Examples of class 0 count as 10 tokens, those of class 1 as 100, and those of class 2 as none."""

    def loss(self, batch):
        tokens = torch.tensor([10.0, 100.0, 0.0])[batch[1]]
        losses = functional.cross_entropy(self.model(batch[0]), batch[1], reduction="none")
        return {"loss": (losses * tokens).sum() / tokens.sum(), "weight": tokens.sum(), "first": losses[0]}


@pytest.mark.parametrize("task", ["tests.zoo.Classifier", here("Tokens")])
@pytest.mark.parametrize("pieces", [3, 8])
def test_unequal_micro_batches_give_the_whole_batch(tmp_path, task, pieces):
    changes = PLAIN | SGD | {"task.target": task}
    whole, split = (
        train_in(tmp_path / "a", changes),
        train_in(tmp_path / "b", changes | {"train.micro_batches": pieces}),
    )
    for name in ("train/loss", "grad_norm", "val/loss"):
        assert column(split, name) == pytest.approx(column(whole, name), rel=1e-4)
    torch.testing.assert_close(weights(split), weights(whole))


def scored(path):
    scores = torch.tensor([0.7] * 256 + [0.8] * 256 + [0.9] * 10)
    return Data(TensorDataset(scores), val=TensorDataset(scores))


class MeanScore(Task):
    def loss(self, batch):
        return batch[0].mean() + 0 * self.model[0].weight.sum()


def test_a_short_evaluation_batch_counts_by_its_size(tmp_path):
    run = train_in(
        tmp_path, {"data.target": here("scored"), "task.target": here("MeanScore"), "train.batch_size": 256}
    )
    assert round(column(run, "val/loss")[0], 3) == 0.753


@pytest.mark.parametrize(
    "changes", [{"train.batch_size": 11}, {"train.batch_size": 3, "train.micro_batches": 2}]
)
def test_a_lone_example_trains_through_batch_norm(tmp_path, changes):
    run = train_in(tmp_path, changes | {"train.epochs": 1})
    assert run.step == math.ceil(45 / changes["train.batch_size"])
    assert all(norm > 0 for norm in column(run, "grad_norm"))
    assert weights(run)["model.1.num_batches_tracked"] == 45 // changes["train.batch_size"]


class Scripted(zoo.Classifier):
    goals = {"score": "max"}

    def metrics(self, outputs):
        return {"score": {6: math.nan, 12: 0.9, 18: 0.5}.get(self.step, 0.0), "plain": 1.0}


def test_a_nan_figure_is_never_the_best(tmp_path):
    run = train_in(tmp_path, {"task.target": here("Scripted"), "train.monitor": "val/score"})
    assert provenance(run)["best"] == {"step": 12, "value": 0.9}
    assert math.isnan(column(run, "val/score")[0])


class Diverging(zoo.Classifier):
    def loss(self, batch):
        return super().loss(batch) * (math.inf if self.step == 10 else 1)


class BadGradient(zoo.Classifier):
    def loss(self, batch):
        return (
            super().loss(batch) + (self.model[0].bias * 0).sum().sqrt()
            if self.step == 10
            else super().loss(batch)
        )


@pytest.mark.parametrize(
    ("task", "what"), [("Diverging", "training loss became inf"), ("BadGradient", "gradient became nan")]
)
def test_divergence_stops_and_keeps_the_last_good_checkpoint(tmp_path, task, what):
    with pytest.raises(UserError, match=f"{what} at step 11"):
        train_in(tmp_path, {"task.target": here(task), "train.log_every": 7}, {"checkpoint_steps": 1})
    checkpoint = read_checkpoint(saved_checkpoints(tmp_path)[-1])
    assert checkpoint["step"] == 10
    assert all(tensor.isfinite().all() for tensor in checkpoint["states"]["task"].values())


class Tied(Task):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(3, 6), nn.Linear(6, 3, bias=False)
        self.out.weight = self.embed.weight

    def loss(self, batch):
        return functional.cross_entropy(self.out(batch[0]), batch[1])


def test_tied_weights_stay_tied_and_count_once(tmp_path):
    run = train_in(tmp_path, {"model": None, "task.target": here("Tied"), "train.ema": {"decay": 0.5}})
    task = expcore.load(tmp_path)
    assert task.out.weight is task.embed.weight
    assert torch.equal(task.out.weight, weights(run)["out.weight"])
    assert provenance(run)["parameters"][-1]["total"] == 18


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3))


def test_lazy_layers_are_counted_trained_and_resumed(tmp_path, monkeypatch):
    changes = {"model.target": here("lazy"), "train.monitor": None}
    run = train_in(tmp_path / "a", changes)
    assert provenance(run)["parameters"][-1]["trainable"] == 56 + 16 + 27
    assert column(run, "val/loss")[-1] < 0.6
    assert weights(run)["model.1.num_batches_tracked"] == 18
    with monkeypatch.context() as patch, pytest.raises(expcore.Stopped):
        patch.setenv("ZOO_TRIP", "loss:7:SIGTERM")
        train_in(tmp_path / "b", changes)
    train_in(tmp_path / "b", changes)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "a")
    assert expcore.load(tmp_path / "a")(torch.zeros(1, 6)).shape == (1, 3)


def test_the_gradient_norm_under_fp16_is_unscaled(tmp_path):
    full, half = (
        train_in(tmp_path / each, PLAIN | SGD | {"train.precision": each}) for each in ("fp32", "fp16")
    )
    assert column(half, "grad_norm")[:3] == pytest.approx(column(full, "grad_norm")[:3], rel=0.02)
    assert column(half, "train/loss") != column(full, "train/loss")


class Counting(zoo.Classifier):
    """Changes a buffer whenever it sees a batch, in eval mode too."""

    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("seen", torch.tensor(0))

    def evaluate(self, batch):
        self.seen += 1
        self.run.log_scalars({"evaluated": 1})
        return super().evaluate(batch)


def test_the_dry_pass_leaves_no_trace(tmp_path):
    changes = {"task.target": here("Counting"), "train.epochs": 1}
    checked, unchecked = (
        train_in(tmp_path / "a", changes),
        train_in(tmp_path / "b", changes | {"train.monitor": None}),
    )
    assert outcome(checked.folder) == outcome(unchecked.folder)


@dataclass
class Bundle:
    inputs: torch.Tensor
    targets: torch.Tensor
    moved: bool = False

    def to(self, device):
        return Bundle(self.inputs.to(device), self.targets.to(device), True)


def collated(path, kind):
    def collate(examples):
        inputs, targets = map(torch.stack, zip(*examples, strict=True))
        return (
            Bundle(inputs, targets)
            if kind == "object"
            else {"x": inputs, "more": {"y": targets}, "ids": ["a"]}
        )

    data = zoo.blobs(path)
    return Data(data.train, data.val, collate=collate)


class AnyBatch(Task):
    def loss(self, batch):
        assert isinstance(batch, dict) or batch.moved
        inputs, targets = (
            (batch["x"], batch["more"]["y"]) if isinstance(batch, dict) else (batch.inputs, batch.targets)
        )
        return functional.cross_entropy(self.model(inputs), targets)


@pytest.mark.parametrize("kind", ["dict", "object"])
def test_batches_may_be_dicts_or_objects(tmp_path, kind):
    changes = {
        "data.target": here("collated"),
        "data.params": {"kind": kind},
        "task.target": here("AnyBatch"),
    }
    run, tuples = train_in(tmp_path / "a", changes), train_in(tmp_path / "b")
    assert column(run, "train/loss") == column(tuples, "train/loss")


def test_the_test_split_has_no_say(tmp_path):
    with_test, without = train_in(tmp_path / "a"), train_in(tmp_path / "b", {"data.params": {"test": 0}})
    assert outcome(with_test.folder) == outcome(without.folder)


def test_several_objectives_each_have_an_optimizer(tmp_path):
    run = train_in(tmp_path, {"task.target": "tests.zoo.Rivals"})
    row = run.history()[5]
    assert (row["lr/critic"], row["lr/model"]) == (0.05, 0.02)
    assert row["train/loss"] == row["train/critic/loss"] + row["train/model/loss"]
    assert {"train/model/score", "grad_norm/critic", "val/critic/loss"} <= row.keys()


@pytest.mark.parametrize(
    ("target", "params"),
    [
        ("SGD", {"lr": 0.2, "momentum": 0.9}),
        ("RMSprop", {}),
        ("LBFGS", {"lr": 0.1, "max_iter": 3}),
        ("Adam", {"lr": 0.05, "betas": [0.8, 0.9], "fused": False}),
    ],
)
def test_any_torch_optimizer_learns(tmp_path, target, params):
    changes = {"optimizer": {"target": f"torch.optim.{target}", "params": params}, "train.batch_size": 45}
    losses = column(train_in(tmp_path, PLAIN | changes | steps(12)), "train/loss")
    assert losses[-1] < losses[0] * 0.7


class Halving:
    """No torch scheduler, and no state dict."""

    def __init__(self, optimizer, num_training_steps):
        self.optimizer, self.left = optimizer, num_training_steps

    def step(self):
        self.left -= 1
        self.optimizer.param_groups[0]["lr"] = self.left / 100


def test_a_scheduler_by_duck_type_knows_the_length_in_its_own_interval(tmp_path):
    run = train_in(tmp_path, {"scheduler": {"target": here("Halving"), "interval": "epoch"}})
    assert column(run, "lr") == [0.05] * 6 + [0.02] * 6 + [0.01] * 6


def test_a_plateau_scheduler_takes_its_direction_from_the_goals(tmp_path):
    scheduler = {"target": "torch.optim.lr_scheduler.ReduceLROnPlateau", "params": {"patience": 0}}
    changes = {
        "task.target": here("Scripted"),
        "train.monitor": "val/score",
        "scheduler": scheduler,
        "train.epochs": 4,
    }
    assert column(train_in(tmp_path, changes), "lr")[::6] == pytest.approx([0.05, 0.005, 0.005, 0.0005])


class Differentiating(Task):
    def loss(self, batch):
        return self.model(batch[0]).square().mean()

    def evaluate(self, batch):
        with torch.enable_grad():
            inputs = batch[0].clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.model(inputs).sum(), inputs)
        return {"loss": slope.norm(dim=1), "on_val": torch.tensor(self.split == "val")}


def test_evaluate_may_turn_gradients_on(tmp_path):
    run = train_in(tmp_path, {"task.target": here("Differentiating")})
    assert column(run, "val/on_val") == [1.0] * 3
    assert min(column(run, "val/loss")) > 0


class Unrepeatable(zoo.Classifier):
    def loss(self, batch):
        torch.zeros(3).put_(torch.tensor([0]), torch.tensor([1.0]))
        return super().loss(batch)


def test_an_operation_that_cannot_repeat_is_recorded_or_refused(tmp_path, caplog):
    changes = {"task.target": here("Unrepeatable")}
    assert provenance(train_in(tmp_path / "a", changes))["nondeterministic"] == ["put_"]
    assert caplog.text.count("put_ is not deterministic") == 1
    with pytest.raises(UserError, match="strict, and put_ cannot repeat"):
        train_in(tmp_path / "b", changes | {"train.deterministic": "strict"})
    assert (
        provenance(train_in(tmp_path / "c", changes | {"train.deterministic": False}))["nondeterministic"]
        == []
    )


def images(path):
    return Data(TensorDataset(torch.randn(24, 3, 4, 4), torch.arange(24) % 3))


class SeesLayout(zoo.Classifier):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 3)))

    def loss(self, batch):
        return {"loss": super().loss(batch), "stride": batch[0].stride(1) + self.model[0].weight.stride(1)}


def test_channels_last_changes_the_layout_and_not_the_arithmetic(tmp_path):
    changes = {
        "data.target": here("images"),
        "model": None,
        "task.target": here("SeesLayout"),
        "train.monitor": None,
    }
    plain, last = (
        train_in(tmp_path / "a", changes),
        train_in(tmp_path / "b", changes | {"train.memory_format": "channels_last"}),
    )
    assert (column(plain, "train/stride")[0], column(last, "train/stride")[0]) == (25, 2)
    torch.testing.assert_close(weights(last), weights(plain), atol=1e-4, rtol=1e-3)


def wrapped():
    model = zoo.network()
    model[0] = torch.compile(model[0], backend="eager")
    return model


def test_a_compiled_submodule_is_saved_under_plain_names(tmp_path):
    train_in(tmp_path, {"model.target": here("wrapped")} | steps(2))
    zoo.Classifier(zoo.network()).load_state_dict(read_weights(tmp_path / "model.safetensors"))
    assert expcore.load(tmp_path).step == 2


def test_train_compile_compiles_the_networks(tmp_path):
    graphs = []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph.forward):
        run = train_in(tmp_path / "a", {"train.compile": True, "model.target": here("Wrapper")} | steps(2))
    assert graphs
    assert outcome(run.folder) == outcome(
        train_in(tmp_path / "b", {"model.target": here("Wrapper")} | steps(2)).folder
    )


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)

    def forward(self, inputs):
        return self.layer(inputs)


def test_a_warm_start_begins_from_the_file_for_its_seed(tmp_path):
    first = train_in(tmp_path / "from-1", seed=1)
    warm = train_in(tmp_path / "warm", {"train.init": {"path": f"{tmp_path}/from-{{seed}}"}}, seed=1)
    assert column(warm, "train/loss")[0] < column(first, "train/loss")[0] / 2


class AssignsLoss(Task):
    def __init__(self, model):
        super().__init__(model)
        self.loss = nn.MSELoss()


class PerExample(Task):
    def loss(self, batch):
        return self.model(batch[0]).sum(1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.monitor": "val/acuracy"}, "does not report. Did you mean 'val/accuracy'"),
        ({"data.params": {"val": 0}}, "no validation set. Set train.monitor to null"),
        ({"task.target": here("Scripted"), "train.monitor": "val/plain"}, "goals does not say which way"),
        ({"task.target": here("AssignsLoss")}, "assigns self.loss.*self.criterion"),
        ({"task.target": here("PerExample")}, r"shape \(8,\). Return one mean"),
        ({"task.target": "expcore.Task"}, "has no loss"),
        ({"task.target": "torch.nn.Sequential"}, "must subclass expcore.Task"),
        ({"model": None}, r"cannot call tests.zoo.Classifier\(\): missing a required argument: 'model'"),
        ({"model.params": {"widht": 3}}, "model.params.widht.*Did you mean 'width'.*-S merges"),
        ({"optimizer.params": {"lr": -1}}, "optimizer.params.*Invalid learning rate"),
        ({"optimizer.params": {"lr": "fast"}}, "optimizer.params.*'fast'"),
        ({"train.batch_size": 64, "train.drop_last": True}, "45 examples, which make no batch of 64"),
        ({"data.target": "tests.zoo.network"}, "data: cannot call"),
        (
            {"scheduler": {"target": "torch.optim.lr_scheduler.ReduceLROnPlateau", "interval": "step"}},
            "steps on a metric",
        ),
        pytest.param(
            {"train.device": "mps"},
            "train.device is mps, but torch .* finds only",
            marks=pytest.mark.skipif(torch.backends.mps.is_available(), reason="the device is there"),
        ),
    ],
)
def test_mistakes_are_named_before_any_training(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train_in(tmp_path, changes, {"checkpoint_steps": 1})
    assert not saved_checkpoints(tmp_path)


def test_the_progress_line_shows_the_monitored_metric(tmp_path):
    train_in(tmp_path, {"train.monitor": "val/accuracy"})
    lines = (tmp_path / "train.log").read_text().splitlines()
    assert "val/accuracy" in next(line for line in lines if "step 18/18" in line)
