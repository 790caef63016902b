import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from expcore import Data, Task
from expcore.data.loader import LoaderOptions
from expcore.evaluation.outputs import write_examples
from expcore.evaluation.scoring import Scorer
from expcore.results.report import worst_mistakes
from expcore.tasks import Classification, Regression
from expcore.util.ranks import Ranks


def written(folder, task, *tensors, info=None):
    task.data, examples = Data((), info=info or {}), TensorDataset(*tensors)
    scorer = Scorer(task, 0, 4, "fp32", LoaderOptions(torch.device("cpu")), Ranks(), keeps_examples=True)
    write_examples(folder / "test.parquet", task, examples, scorer.score("test", examples))
    return pd.read_parquet(folder / "test.parquet")


class Everything(Task):
    def evaluate(self, batch):
        (values,) = batch
        return {
            "own": values,
            "column": values[:, None],
            "right": values > 0.2,
            "text": [f"={each:.1f}" for each in values],
            "mean": values.mean(),
            "filled": torch.full_like(values, values.mean()),
            "vector": values[:, None].repeat(1, 2),
            "some": values[:2],
        }

    def metrics(self, outputs):
        means = {name: outputs[name].double().mean() for name in ("own", "right", "mean", "filled")}
        return {**means, "column": outputs["column"].max()}


def test_only_values_of_an_examples_own_are_saved(tmp_path):
    values = torch.arange(9) / 10  # The last batch has one example.
    frame = written(tmp_path, Everything(), values)
    assert list(frame) == ["index", "own", "column", "right", "text"]
    assert frame.iloc[3].to_dict() == pytest.approx(
        {"index": 3, "own": 0.3, "column": 0.3, "right": 1, "text": "=0.3"}
    )


def test_classes_and_the_worst_mistakes(tmp_path):
    logits, targets = (
        torch.tensor([[0.0, 1], [3, 0], [0, 9], [0, 0.1], [5, 0]]),
        torch.tensor([1, 1, 0, 1, 0]),
    )
    frame = written(
        tmp_path, Classification(nn.Identity()), logits, targets, info={"classes": ["cat", "dog"]}
    )
    assert frame[["target", "prediction", "accuracy"]].T.values.tolist() == [
        [1, 1, 0, 1, 0],
        [1, 0, 1, 1, 0],
        [1, 0, 0, 1, 1],
    ]
    worst = worst_mistakes({"examples/test.parquet": tmp_path / "test.parquet"})["test"]
    assert worst.rows == [["2", "cat", "dog", "9.000"], ["1", "dog", "cat", "3.049"]]


def test_numbers_are_saved_in_their_own_units(tmp_path):
    info = {"target_mean": 100, "target_scale": 10}
    frame = written(
        tmp_path, Regression(nn.Identity()), torch.tensor([0.5, 1]), torch.tensor([0.0, 2]), info=info
    )
    assert frame[["target", "prediction"]].values.tolist() == [[100, 105], [120, 110]]
