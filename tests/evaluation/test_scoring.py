import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import TensorDataset

from expcore import Data, Task
from expcore.data.loader import LoaderOptions
from expcore.evaluation.scoring import Scorer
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
    batches = slicing._batches("val", TensorDataset(torch.arange(4.0)), None, Ranks())
    [(_, _, outputs, _)] = slicing._outputs("val", batches)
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
