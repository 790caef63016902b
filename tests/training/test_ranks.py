"""The loop on several ranks over gloo. They fork from one server, which spares each the import of torch."""

import multiprocessing
import os
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

from expcore import Run, Stopped, UserError
from tests.training.driving import column, outcome, train_in, weights
from tests.training.test_numerics import MASKED

pytestmark = pytest.mark.dvc

PLAIN = {
    "data.params": {"train": 41, "augment": False},  # the last batch of an epoch is one example
    "model.params": {"dropout": 0.0, "norm": False},
    "optimizer": {"target": "torch.optim.SGD", "params": {"lr": 0.1}},
}
TASKS = """
from tests.zoo import Classifier
from torch.nn import functional

class Weighted(Classifier):
    def loss(self, batch):
        weight = 1.0 + 9 * batch[1]
        each = functional.cross_entropy(self.model(batch[0]), batch[1], reduction="none")
        return {"loss": (each * weight).sum() / weight.sum(), "weight": weight.sum()}

class Caching(Classifier):
    def loss(self, batch):
        self.register_buffer("cache", batch[0].clone(), persistent=False)
        return super().loss(batch)

    def evaluate(self, batch):
        self.loss(batch)
        return super().evaluate(batch)

class Ranked(Classifier):
    def __init__(self, model):
        import torchmetrics

        super().__init__(model)
        self.auc = torchmetrics.AUROC("multiclass", num_classes=3)
        self.count = torchmetrics.SumMetric()

    def evaluate(self, batch):
        self.auc.update(batch[0][:, :3].softmax(1), batch[1])
        self.count.update(len(batch[1]))
        return {"loss": batch[0][:, 0]}

    def metrics(self, outputs):
        return {"loss": outputs["loss"].mean(), "auc": self.auc.compute(), "count": self.count.compute()}

class Counting(Classifier):
    def evaluate(self, batch):
        return {"loss": batch[0][:, 0], "one": batch[1] * 0 + 1}

    def metrics(self, outputs):
        return {"loss": outputs["loss"].mean(), "count": outputs["one"].sum()}
"""


def as_rank(rank, size, store, folder, changes, refusal, env):
    os.environ.update(env, GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(store), size), rank=rank, world_size=size)
    with pytest.raises((UserError, RuntimeError), match=refusal) if refusal else suppress(Stopped):
        train_in(folder, changes | {"train.processes": size})
    dist.barrier()
    os._exit(0)


def train_on(size, folder, changes, refusal=None, **env):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "tests.training.driving"])
    store = folder.with_name(f"store-{len(list(folder.parent.iterdir()))}-{len(env)}")
    ranks = [
        context.Process(target=as_rank, args=(n, size, store, folder, changes, refusal, env))
        for n in range(size)
    ]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(120)
        assert [rank.exitcode for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return Run(folder, read_only=True)


@pytest.fixture(autouse=True)
def _tasks(tmp_path, monkeypatch):
    (tmp_path / "rank_tasks.py").write_text(TASKS)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize(
    ("size", "changes"),
    [
        (2, {}),
        (3, {"train.micro_batches": 2, "train.clip_norm": 0.5}),
        (3, {"task.target": "rank_tasks.Weighted"}),
        (3, MASKED | {"data.params": {}, "train.batch_size": 3}),
        (2, {"task": {"target": "tests.zoo.Rivals", "params": {"noise": 0.0}}}),
    ],
)
def test_several_ranks_give_the_gradient_of_one(tmp_path, size, changes):
    one, many = (
        train_in(tmp_path / "one", PLAIN | changes),
        train_on(size, tmp_path / "many", PLAIN | changes),
    )
    for name in {name for row in one.history() for name in row}:
        assert column(many, name) == pytest.approx(column(one, name), rel=1e-4, abs=1e-6), name
    torch.testing.assert_close(weights(many), weights(one))


@pytest.mark.parametrize("examples", [5, 1])
def test_validation_counts_each_example_once(tmp_path, examples):
    changes = {"task.target": "rank_tasks.Counting", "data.params": {"val": examples, "augment": False}}
    one, two = train_in(tmp_path / "one", changes), train_on(2, tmp_path / "two", changes)
    assert column(two, "val/count") == [examples] * 3
    assert column(two, "val/loss") == column(one, "val/loss")


@pytest.mark.parametrize("examples", [19, 4])
def test_torchmetrics_give_the_values_of_one_process(tmp_path, examples):
    changes = {"task.target": "rank_tasks.Ranked", "data.params": {"val": examples, "augment": False}}
    one, two = train_in(tmp_path / "one", changes), train_on(2, tmp_path / "two", changes)
    assert column(two, "val/count") == [examples] * 3
    assert column(two, "val/auc") == column(one, "val/auc")


@pytest.mark.parametrize("changes", [{"train.ema": {"decay": 0.8}}, {"task.target": "tests.zoo.Rivals"}])
def test_a_signal_to_any_rank_stops_all_at_one_step_and_changes_no_byte(tmp_path, changes):
    train_on(3, tmp_path / "whole", changes)
    assert train_on(3, tmp_path / "cut", changes, ZOO_TRIP="loss:7:SIGUSR1", ZOO_RANK="2").step == 8
    train_on(3, tmp_path / "cut", changes)
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


def test_a_cache_may_have_another_size_on_each_rank(tmp_path):
    cached = train_on(2, tmp_path / "cached", {"task.target": "rank_tasks.Caching"})
    assert outcome(cached.folder) == outcome(train_on(2, tmp_path / "plain", {}).folder)
