import json
import math
import shutil
import sys

import pandas as pd
import pytest
import torch
from scipy import stats

from expcore import Experiment, UserError
from tests.harness import QUICK, Workspace
from tests.results.fakes import run_command

pytestmark = pytest.mark.dvc

OWN = """
import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split

from expcore import Data


def digits(path):
    table = torch.from_numpy(np.loadtxt(path, delimiter=",", skiprows=1, dtype=np.float32))
    rows = TensorDataset(table[:, :64] / 16, table[:, 64].long())
    return Data(*random_split(rows, [0.7, 0.15, 0.15]), info={"file": path.as_posix()})


def network():
    return nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10))
"""


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The branch `first` has a network with tanh, and HEAD one with ReLU."""
    changes = {"seeds": [0, 1], "data": {"path": "data/digits.csv", "target": "project.own.digits"}}
    space = Workspace.create(tmp_path_factory.mktemp("history") / "p", QUICK | changes)
    space.set({"model": {"target": "project.own.network"}})
    for name, code in {"first": OWN, "second": OWN.replace("Tanh", "ReLU")}.items():
        space.write("project/own.py", code)
        space.stages()
        space.dvc("commit", "--force")
        space.commit()
        space.git("branch", name)
    return space


@pytest.fixture
def space(history, tmp_path):
    space = history.copy(tmp_path / "p")
    with space.entered():
        yield space


def test_the_frames_need_no_torch_and_work_from_a_subfolder(history):
    script = (
        "import os, sys, expcore; os.chdir('project'); first = "
        "expcore.Experiment('first');print(first.params['optimizer']['params']['lr'], "
        "first.params['train.epochs'], "
        "first.metrics().shape,first.history().groupby('seed').step.max().tolist(), "
        "first.examples().shape[0], 'torch' in sys.modules)"
    )
    assert history.run("python", "-c", script).stdout == "0.005 2 (2, 7) [40, 40] 538 False\n"


def test_the_metrics_are_those_of_seeds_csv_and_the_means_of_the_examples(space):
    now = Experiment()
    pd.testing.assert_frame_equal(now.metrics(), pd.read_csv("results/seeds.csv", engine="pyarrow"))
    assert (
        now.examples("val").groupby("seed").accuracy.mean().tolist() == now.metrics()["val/accuracy"].tolist()
    )
    with pytest.raises(UserError, match="Did you mean 'val'"):
        now.examples("vall")


def test_each_revision_is_loaded_with_its_own_code_and_its_very_splits(space):
    for name, layer in {"second": "ReLU", "first": "Tanh", "workspace": "ReLU"}.items():
        experiment, drawn = Experiment(name), torch.get_rng_state()
        task, data = experiment.load(1), experiment.data(1)
        assert torch.equal(drawn, torch.get_rng_state())
        assert type(task.model[1]).__name__ == layer
        pixels = torch.stack([each for each, _ in data.test])
        assert task.predict(pixels) == experiment.examples().query("seed == 1").prediction.tolist()
    assert sys.modules["project.own"].__file__.startswith(str(space.root))


def test_edited_code_or_data_never_passes_for_the_runs(space):
    space.write("project/own.py", OWN.replace("Tanh", "GELU"))
    space.append("data/digits.csv", "0," * 64 + "1\n")
    assert type(Experiment().load().model[1]).__name__ == "ReLU"  # HEAD still has the run's code.
    space.git("commit", "-qam", "Edit")
    with pytest.raises(UserError, match=r"code of workspace is not on hand: project/own\.py has changed"):
        Experiment().load()
    with pytest.raises(UserError, match=r"data of workspace is not on hand: data/digits\.csv has changed"):
        Experiment().data()
    assert type(Experiment("HEAD~1").load().model[1]).__name__ == "ReLU"
    assert len(Experiment("HEAD~1").data().train) == 1258


def test_changed_data_that_git_lacks_is_refused_with_no_checkout(space, monkeypatch):
    space.git("rm", "-q", "--cached", "data/digits.csv")
    space.git("commit", "-qm", "Keep the data out of git")
    space.append("data/digits.csv", "0," * 64 + "1\n")
    monkeypatch.setattr(
        "expcore.evaluation.loading.check_out_until_exit", lambda *_: pytest.fail("checked out")
    )
    with pytest.raises(UserError, match=r"data/digits\.csv has changed"):
        Experiment().data()


def test_runs_that_a_checkout_left_behind_are_not_taken_for_its_results(space):
    expected = Experiment("first").history()
    space.git("checkout", "-q", "first")
    pd.testing.assert_frame_equal(Experiment().history(), expected)
    shutil.rmtree(".dvc/cache")
    with pytest.raises(UserError, match="is not on this machine"):
        Experiment().history()


def test_compare_covers_the_examples_whether_or_not_the_runs_are_at_hand(space):
    def tests():
        answer = json.loads(run_command(space.root, "compare", "first", "second", "--json").stdout)
        return {row["metric"]: row["examples"] for row in answer["comparisons"]}

    sides = [
        Experiment(name).examples().pivot(index="seed", columns="index", values="loss")
        for name in ("first", "second")
    ]
    gaps, found = (sides[1] - sides[0]).to_numpy(float), tests()
    halves = [stats.t.ppf(0.975, len(means) - 1) * stats.sem(means) for means in (gaps.mean(1), gaps.mean(0))]
    low, high = found["test/loss"]["ci95"]
    assert (low + high) / 2 == pytest.approx(gaps.mean(), rel=1e-4)
    assert (high - low) / 2 == pytest.approx(math.hypot(*halves), rel=0.1)
    assert found["test/f1"] is not None
    run_command(space.root, "report", "first", "second")
    assert "Worst mistakes of seed 0 on test" in (space / "report.html").read_text()
    shutil.rmtree(".dvc/cache")
    assert tests() == found
