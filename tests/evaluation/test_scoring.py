import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from expcore import Data, Task
from expcore.data.loader import LoaderOptions
from expcore.evaluation.blocks import block_deviations
from expcore.evaluation.outputs import example_digests
from expcore.evaluation.scoring import Scorer
from expcore.tasks import Classification
from expcore.util.ranks import Ranks


def scorer(task):
    task.data = Data(())
    return Scorer(task, 0, 4, "fp32", LoaderOptions(torch.device("cpu")), Ranks())


class Slicing(Task):
    def evaluate(self, batch):
        self.hidden = batch[0][:, None].repeat(1, 1000)
        return {"rows": self.hidden[:, 0], "mean": self.hidden[0, 0], "ragged": list(self.hidden[:, :2])}


def test_only_the_values_are_kept_and_not_the_tensors_behind_them():
    slicing = scorer(Slicing())
    [(start, [batch])] = slicing._batches("val", TensorDataset(torch.arange(4.0)), None, Ranks())
    outputs = slicing._evaluate("val", start, batch).outputs
    tensors = [outputs["rows"], outputs["mean"], outputs["ragged"][0]]
    assert [each.untyped_storage().nbytes() for each in tensors] == [16, 4, 8]


class Reusing(Task):
    buffer = torch.zeros(4)

    def evaluate(self, batch):
        return {"loss": self.buffer.copy_(batch[0])}


def test_a_buffer_that_each_batch_writes_again():
    assert scorer(Reusing()).score("val", TensorDataset(torch.arange(8.0))).metrics == {"loss": 3.5}


class Stateful(Task):
    def __init__(self):
        super().__init__()
        options = {"task": "multiclass", "num_classes": 2}
        self.joined = torchmetrics.CatMetric()
        self.best = torchmetrics.MaxMetric()
        self.several = torchmetrics.MetricCollection(
            {"precision": torchmetrics.Precision(**options), "recall": torchmetrics.Recall(**options)}
        )
        self.by_class = nn.ModuleList(
            [torchmetrics.ClasswiseWrapper(torchmetrics.Recall(**options, average=None))]
        )

    def evaluate(self, batch):
        self.joined.update(batch[0].float())
        for metric in (self.several, self.by_class[0]):
            metric.update(batch[0], torch.ones_like(batch[0]))
        return {}

    def metrics(self, outputs):
        mean = self.joined.compute().mean()
        self.best.update(mean)
        recall = self.by_class[0].compute()["multiclassrecall_1"]
        return {"mean": mean, "best": self.best.compute(), "class": recall, **self.several.compute()}


def test_torchmetrics_start_each_split_empty_and_get_their_training_state_back():
    task = Stateful()
    task.joined.update(torch.tensor([7.0]))
    for right, best in [(6, 0.75), (2, 0.75), (8, 1.0)]:
        metrics = scorer(task).score("val", TensorDataset((torch.arange(8) < right).long())).metrics
        same = dict.fromkeys(["mean", "class", "precision", "recall"], right / 8)
        assert metrics == pytest.approx({"best": best, **same})
    assert task.joined.compute().item() == 7


class BatchMean(Task):
    def evaluate(self, batch):
        return {"value": batch[0].mean()}


class Texts(Task):
    def evaluate(self, batch):
        return {"text": [str(each) for each in batch[0].tolist()]}

    def metrics(self, outputs):
        return {"value": np.mean([float(each) for each in outputs["text"]])}


class Stream(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return ((value,) for value in self.values)


def measured(task, examples, metric):
    """The metric, and its standard error by the blocks."""
    task.data = Data(())
    scorer = Scorer(task, 0, 256, "fp32", LoaderOptions(torch.device("cpu")), Ranks(), keeps_examples=True)
    scores = scorer.score("test", examples)
    deviations = block_deviations(scorer, "test", examples, scores, lambda: task).get(f"test/{metric}")
    return scores.metrics[metric], deviations and np.std(deviations, ddof=1) / len(deviations) ** 0.5


def test_an_f1_varies_over_test_sets_as_the_blocks_say():
    source, found = torch.Generator().manual_seed(0), []
    for _ in range(60):
        targets = torch.multinomial(torch.tensor([0.8, 0.15, 0.05]), 300, True, generator=source)
        logits = 2 * nn.functional.one_hot(targets, 3) + torch.randn(300, 3, generator=source)
        found.append(measured(Classification(nn.Identity()), TensorDataset(logits, targets), "f1"))
    values, errors = zip(*found, strict=True)
    assert np.mean(errors) == pytest.approx(np.std(values), rel=0.2)


@pytest.mark.parametrize(
    ("task", "kind"), [(BatchMean, TensorDataset), (Texts, TensorDataset), (BatchMean, Stream)]
)
def test_a_task_with_no_number_for_each_example_is_scored_block_by_block(task, kind):
    source = torch.Generator().manual_seed(0)
    errors = [measured(task(), kind(torch.randn(100, generator=source)), "value")[1] for _ in range(15)]
    assert np.mean(errors) == pytest.approx(0.1, rel=0.15)


def test_a_group_counts_as_one_example():
    values = torch.randn(15, generator=torch.Generator().manual_seed(0))
    examples = TensorDataset(values.repeat(8))
    examples.groups = [str(index) for index in range(15)] * 8
    assert measured(BatchMean(), examples, "value")[1] == pytest.approx(
        values.std().item() / 15**0.5, rel=0.01
    )


def test_a_metric_that_a_block_cannot_give_has_no_deviations():
    class Picky(Texts):
        def metrics(self, outputs):
            return {"value": float(outputs["text"][30])}

    assert measured(Picky(), TensorDataset(torch.arange(40.0)), "value") == (30, None)


@pytest.mark.parametrize("kind", [TensorDataset, Stream, list])
def test_a_splits_digest_follows_every_example(kind):
    values = torch.arange(1000.0)
    edits = [
        values,
        values.clone(),
        *(values.index_fill(0, torch.tensor(index), -1) for index in (1, 502, 998)),
    ]
    digests = [example_digests({"test": kind(each)})["test"]["all"] for each in edits]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4
