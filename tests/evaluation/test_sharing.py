"""An evaluation on several ranks, or in several starts, gives the bytes of one process in one go."""

import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

from expcore import Data, Task
from expcore.config.params import validate
from expcore.config.schema import Params
from expcore.data.loader import LoaderOptions
from expcore.evaluation.outputs import write_evaluation
from expcore.evaluation.progress import SavedProgress
from expcore.evaluation.scoring import Scorer
from expcore.evaluation.task_state import attributes
from expcore.util.ranks import Ranks
from tests import zoo
from tests.harness import with_changes
from tests.training.driving import train_in

CPU = torch.device("cpu")
CALLS, KILL_AT = "EVALUATION_CALLS", "EVALUATION_KILL_AT"


def note(what):
    """Note a call, and die if it is the one that is asked for."""
    if CALLS in os.environ:
        with Path(os.environ[CALLS]).open("a") as file:
            file.write(f"{what}\n")
        if len(Path(os.environ[CALLS]).read_text().split()) == int(os.environ.get(KILL_AT, 0)):
            os.kill(os.getpid(), signal.SIGKILL)


class Noisy(zoo.Classifier):
    def evaluate(self, batch):
        note(self.run.rank)
        return {**super().evaluate(batch), "text": [f"{torch.rand(()):.3f}" for _ in batch[1]]}

    def metrics(self, outputs):
        return super().metrics({name: rows for name, rows in outputs.items() if name != "text"})

    def validate(self):
        return {"draw": torch.rand(())}

    def artifacts(self, directory):
        (directory / "draw.txt").write_text(str(torch.rand(())))


class Means(zoo.Classifier):
    """Its batches give only their means, so the blocks take a second pass."""

    def evaluate(self, batch):
        note(self.run.rank)
        return {"loss": self.loss(batch) + torch.rand(())}

    metrics = Task.metrics


class Counted(zoo.Classifier):
    def __init__(self, model):
        import torchmetrics

        super().__init__(model)
        kinds = torchmetrics.Precision, torchmetrics.Recall, torchmetrics.AUROC
        self.scores = torchmetrics.MetricCollection([kind("multiclass", num_classes=3) for kind in kinds])
        self.count = torchmetrics.SumMetric()

    def evaluate(self, batch):
        note(self.run.rank)
        self.scores.update(self.model(batch[0]).softmax(1), batch[1])
        self.count.update(len(batch[1]))
        return {"loss": self.loss(batch)}

    def metrics(self, outputs):
        return {"loss": outputs["loss"].mean(), "count": self.count.compute(), **self.scores.compute()}


class Remembering(Means):
    def __init__(self, model):
        super().__init__(model)
        self.sizes = []

    def evaluate(self, batch):
        self.sizes.append(len(batch[1]))
        return super().evaluate(batch)

    def metrics(self, outputs):
        return {"loss": outputs["loss"].mean(), "count": sum(self.sizes)}


class Writing(Means):
    def evaluate(self, batch):
        if self.split == "test":
            self.run.path(f"{batch[0][0, 0]:.4f}.txt").write_text("seen")
        return super().evaluate(batch)


def total(task, data, directory):
    import torchmetrics

    return {"more": {"total": torchmetrics.SumMetric()(torch.ones(3))}}


def saliency(task, data, directory):
    inputs = data.test.tensors[0].requires_grad_()
    return {"test": {"saliency": torch.autograd.grad(task.model(inputs).sum(), inputs)[0].norm()}}


def as_rank(rank, size, folder, output, changes, env):
    os.environ.update(env, GLOO_SOCKET_IFNAME="lo")
    ranks = Ranks()
    if size > 1:
        store = dist.FileStore(str(output.with_suffix(".store")), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        ranks = Ranks.current().hide()
    settings = {"seeds": [0], **zoo.settings(), "evaluate": {"batch_size": 2, "target": f"{__name__}.total"}}
    params = validate(Params, with_changes(settings, changes), "params.yaml")
    progress = SavedProgress(output.with_suffix(f".{rank}"), 0, "key")
    write_evaluation(folder, output, params, CPU, ranks=ranks, progress=progress)
    ranks.gather(None)
    os._exit(0)


def on_ranks(size, work, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "torch.distributed.fsdp", "tests.training.driving", "torchmetrics", __name__]
    )
    ranks = [context.Process(target=work, args=(rank, size, *arguments)) for rank in range(size)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(120)
        return [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


class Evaluated:
    """A trained run, whose test split is 9 examples in 5 batches."""

    def __init__(self, folder, task, changes=None):
        self.changes = {"task.target": f"{__name__}.{task}", "train.epochs": 1, **(changes or {})}
        self.folder = folder
        train_in(folder / "run", self.changes)

    def __call__(self, name, size=1, kill_at=0):
        """The files that are written, and the rank of each call of `evaluate`."""
        output, calls = self.folder / name, self.folder / "calls"
        calls.write_text("")
        shutil.rmtree(output, ignore_errors=True)
        output.with_suffix(".store").unlink(missing_ok=True)
        env = {CALLS: str(calls), KILL_AT: str(kill_at)}
        codes = on_ranks(size, as_rank, self.folder / "run", output, self.changes, env)
        assert -signal.SIGKILL in codes if kill_at else codes == [0] * size
        files = {path.relative_to(output): path.read_bytes() for path in output.rglob("*") if path.is_file()}
        return files, calls.read_text().split()


STREAMS = {"data.target": "tests.zoo.streams", "train.epochs": None, "train.steps": 2}


@pytest.mark.parametrize(
    ("task", "changes"), [("Noisy", {}), ("Noisy", STREAMS), ("Means", {}), ("Counted", {})]
)
def test_three_ranks_share_the_batches_and_any_kill_ends_in_the_same_bytes(tmp_path, task, changes):
    evaluate = Evaluated(tmp_path, task, changes)
    files, calls = evaluate("one")
    shared, shared_calls = evaluate("three", 3)
    assert shared == files
    assert set(shared_calls) == {"0", "1", "2"}
    # torchmetrics needs a batch on each rank, so all three score the two of val.
    assert len(shared_calls) == len(calls) + 4 * (task == "Counted")

    evaluate("cut", kill_at=5)
    resumed, rest = evaluate("cut")
    assert (resumed, len(rest)) == (files, len(calls) - 4)


def test_the_second_pass_and_several_ranks_continue_too(tmp_path):
    evaluate = Evaluated(tmp_path, "Means")
    files, calls = evaluate("one")
    evaluate("cut", 2, kill_at=14)
    resumed, rest = evaluate("cut", 2)
    assert resumed == files
    assert len(rest) <= len(calls) - 12


@pytest.mark.parametrize("task", ["Remembering", "Writing"])
def test_a_task_that_remembers_its_batches_gets_all_of_them(tmp_path, task):
    evaluate = Evaluated(tmp_path, task)
    files, _ = evaluate("one")
    assert evaluate("two", 2)[0] == files
    evaluate("cut", kill_at=5)
    assert evaluate("cut")[0] == files


class Echo(Task):
    calls = 0

    def evaluate(self, batch):
        type(self).calls += 1
        return {"loss": batch[0]}


def calls_to_score(folder, key="key", seconds=0, task=None):
    task, Echo.calls = task or Echo(), 0
    task.data = Data(None)
    scorer = Scorer(
        task, 0, 2, "fp32", LoaderOptions(CPU), Ranks(), progress=SavedProgress(folder, seconds, key)
    )
    assert scorer.score("test", TensorDataset(torch.arange(5.0))).metrics == {"loss": 2.0}
    return Echo.calls


def test_progress_is_dropped_under_another_key_or_when_damaged(tmp_path):
    assert [calls_to_score(tmp_path, key) for key in ("key", "key", "other", "other")] == [3, 0, 3, 0]
    part = tmp_path / "1.pt"
    part.write_bytes(part.read_bytes().replace(torch.tensor([2.0, 3.0]).numpy().tobytes(), bytes(8)))
    assert calls_to_score(tmp_path, "other") == 3


@pytest.mark.parametrize("seconds", [60, None])
def test_a_short_evaluation_writes_nothing(tmp_path, seconds):
    calls_to_score(tmp_path / "progress", seconds=seconds)
    assert not list(tmp_path.iterdir())


def test_outputs_that_would_need_a_pickle_are_not_saved(tmp_path):
    class Odd(Echo):
        def evaluate(self, batch):
            return {"loss": batch[0], "things": [object() for _ in batch[0]]}

        def metrics(self, outputs):
            return {"loss": outputs["loss"].mean()}

    calls_to_score(tmp_path / "progress", task=Odd())
    assert not list(tmp_path.iterdir())


def test_a_large_total_that_is_replaced_shows_as_a_change():
    task = Task(torch.nn.LSTM(2, 2))
    task.total = torch.zeros(2**17)
    before = attributes(task, with_parameters=True)
    task(torch.ones(3, 2))
    assert attributes(task, with_parameters=True) == before
    for _ in range(2):
        task.total = task.total + 1
        assert attributes(task, with_parameters=True) != before


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("Means", {"data.params": {"val": 1}}),
        ("Counted", {}),
        ("Remembering", {}),
        ("Noisy", {"evaluate.target": f"{__name__}.saliency", "data.params": {"augment": False}}),
    ],
)
def test_three_shards_give_the_bytes_of_the_whole_model(tmp_path, task, changes):
    evaluate = Evaluated(tmp_path, task, {"train.shard": True, **changes})
    shared, calls = evaluate("three", 3)
    assert shared == evaluate("one")[0]
    assert set(calls) == {"0", "1", "2"}


def test_shards_that_each_score_a_whole_stream_begin_together_after_a_kill(tmp_path):
    evaluate = Evaluated(tmp_path, "Counted", STREAMS | {"train.shard": True})
    evaluate("cut", 2, kill_at=5)
    shutil.rmtree(tmp_path / "cut.1", ignore_errors=True)  # Each rank saves by its own clock.
    assert evaluate("cut", 2)[0] == evaluate("one")[0]
