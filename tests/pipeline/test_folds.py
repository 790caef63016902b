import json
import math

import pytest
from scipy import stats

import expcore
from expcore import UserError
from expcore.results.summary import ResultRecord, Summary
from tests import zoo
from tests.harness import Workspace
from tests.results.fakes import run_command

FUNCTIONS = """
import torch
from torch.utils.data import Subset, TensorDataset

from expcore import Data
from project import zoo


def folded(path, fold, folds):
    rows = zoo.blobs(path, augment=False).train
    part = lambda held: Subset(rows, [n for n in range(45) if (n % folds == fold) == held])
    return Data(part(False), part(True), part(True), info={"fold": fold})


def fixed(path, fold, folds):
    return zoo.blobs(path)
"""


@pytest.fixture
def space(tmp_path):
    changes = {**zoo.PROJECT, "seeds": [0, 1, 2, 3], "data.folds": 2, "data.target": "project.folds.folded"}
    space = Workspace.create(tmp_path / "p", changes | {"train.epochs": 1})
    space.write("project/folds.py", FUNCTIONS)
    return space


def test_each_seed_holds_out_its_fold_and_the_tests_are_corrected(space):
    space.set({"variants": {"slow": {"optimizer": {"params": {"lr": 0.001}}}}})
    assert "Nadeau and Bengio" in space.stages()
    with space.entered():
        base, slow = expcore.Experiment(), expcore.Experiment("workspace:slow")
        assert [base.data(seed).info["fold"] for seed in range(4)] == [0, 1, 0, 1]
    gaps = slow.metrics()["test/loss"] - base.metrics()["test/loss"]
    error = gaps.std() * math.sqrt(1 / 4 + 1 / (2 - 1))
    answer = json.loads(run_command(space.root, "compare", "workspace", "workspace:slow", "--json").stdout)
    row = next(each for each in answer["comparisons"] if each["metric"] == "test/loss")
    assert row["p"] == pytest.approx(2 * stats.t.sf(abs(gaps.mean()) / error, 3))
    assert row["ci95"] == pytest.approx(stats.t.interval(0.95, 3, gaps.mean(), error))
    assert (row["corrected"], row["examples"]) == (True, None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seeds": [0, 1, 2]}, "must cover every fold equally"),
        ({"seeds": [0, 2]}, "must cover every fold equally"),
        ({"data.folds": 10**12}, "must cover every fold equally"),
        ({"data.folds": 1}, r"data\.folds must be greater than or equal to 2"),
        ({"data.target": "project.zoo.blobs"}, "takes no fold"),
        ({"data.params": {"fold": 1}}, r"Remove data\.params\.fold"),
        (
            {"data.target": "project.folds.fixed", "seeds": [0, 1]},
            "every fold was tested on the same examples",
        ),
        ({"data.target": "expcore.data.table", "data.params": {"test": "test.csv"}}, "a fixed test split"),
    ],
)
def test_folds_that_would_mislead_are_refused(space, changes, message):
    space.set(changes)
    with pytest.raises(UserError, match=message):
        space.stages()


def test_folds_in_time_order_count_as_more_alike():
    def overlap(**params):
        record = ResultRecord(
            params={"data.folds": 3, **params}, goals={}, inputs={}, data="", sizes={}, parameters=[], runs=()
        )
        return Summary(seeds=(0, 1, 2), scores={}, record=record).overlap

    assert (overlap(), overlap(**{"data.params.time": "day"})) == pytest.approx((1 / 2, 11 / 18))
