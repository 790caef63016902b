import base64
import io

import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from expcore import Data, Task
from expcore.data.loader import LoaderOptions
from expcore.evaluation.mistakes import worst_mistakes
from expcore.evaluation.outputs import write_examples
from expcore.evaluation.scoring import Scorer
from expcore.evaluation.showing import write_mistakes
from expcore.runs.folder import files_in
from expcore.tasks import Classification, Regression
from expcore.util.ranks import Ranks


def written(folder, task, *tensors, info=None):
    task.data, examples = Data((), info=info or {}), TensorDataset(*tensors)
    scorer = Scorer(task, 0, 4, "fp32", LoaderOptions(torch.device("cpu")), Ranks(), keeps_examples=True)
    write_examples(folder / "examples/test.parquet", task, examples, scorer.score("test", examples))
    write_mistakes(folder, "test", examples)
    return pd.read_parquet(folder / "examples/test.parquet")


def worst(folder):
    found = worst_mistakes(files_in(folder), 10)["test"]
    return found.ranked_by, [[mistake.where, *mistake.facts.values()] for mistake in found.worst]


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
    assert worst(tmp_path) == (
        "the loss",
        [["index 2", "cat", "dog", "9.000"], ["index 1", "dog", "cat", "3.049"]],
    )


class OwnLoss(Classification):
    def loss(self, batch):
        return 2 * super().loss(batch)


def test_with_no_loss_for_each_example_the_most_confident_mistake_is_the_worst(tmp_path):
    logits, targets = torch.tensor([[0.0, 0, 0.1], [0, 5, 0], [9, 0, 0]]), torch.tensor([0, 0, 0])
    task = OwnLoss(nn.Identity())
    written(tmp_path, task, logits, targets, info={"classes": ["ant", "bee", "cat"]})
    assert worst(tmp_path) == (
        "the confidence in the wrong answer",
        [["index 1", "ant", "bee", "0.9867"], ["index 0", "ant", "cat", "0.3559"]],
    )
    outputs = task.evaluate((logits, targets))
    assert list(task.metrics({**outputs, "loss": outputs["loss"].expand(3)})) == [
        "loss",
        "accuracy",
        "f1",
        "confusion",
    ]


class Guesses(Task):
    def evaluate(self, batch):
        return {"target": batch[1], "prediction": batch[2]}


def test_classes_are_never_ranked_by_their_distance_and_a_tensor_is_shown_as_a_picture(tmp_path):
    written(tmp_path, Guesses(), torch.rand(3, 3, 5, 4), torch.tensor([0, 0, 0]), torch.tensor([1, 0, 9]))
    assert worst(tmp_path) == (None, [["index 0", "0", "1"], ["index 2", "0", "9"]])
    picture = worst_mistakes(files_in(tmp_path), 1)["test"].worst[0].picture
    assert Image.open(io.BytesIO(base64.b64decode(picture))).size == (4, 5)


def test_numbers_are_saved_in_their_own_units(tmp_path):
    info = {"target_mean": 100, "target_scale": 10}
    frame = written(
        tmp_path, Regression(nn.Identity()), torch.tensor([0.5, 1]), torch.tensor([0.0, 2]), info=info
    )
    assert frame[["target", "prediction"]].values.tolist() == [[100, 105], [120, 110]]
