"""The evaluate stage under torchrun, and after a kill. tests/evaluation has the arithmetic."""

import os
import shutil

import pytest
import torch

from expcore import devices
from expcore.config.params import validate
from expcore.config.schema import Params
from expcore.pipeline import evaluation
from expcore.pipeline.evaluate import evaluate_seed
from expcore.pipeline.prepare import prepare_run
from tests import zoo
from tests.harness import is_gone, wait_for, with_changes

EVALUATE = ("python", "-m", "stages.evaluate", "--seed", "0")
TASK = """
import os
from project.zoo import Classifier, trip

class Late(Classifier):
    def evaluate(self, batch):
        if self.split == "test":
            trip("test", self)
        else:
            os.environ.get("FLAVOUR")
        return super().evaluate(batch)
"""
LATE = {"task.target": "project.late.Late", "train.epochs": 1, "runtime.checkpoint_seconds": 0}


def evaluated(space):
    folder = space / "runs/eval/0"
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.dvc
def test_two_processes_continue_after_a_kill_and_give_the_bytes_of_one(tiny, monkeypatch):
    tiny.write("project/late.py", TASK)
    tiny.set(LATE | {"train.processes": 2, "evaluate.batch_size": 2})
    monkeypatch.setattr(evaluation, "_usable_devices", lambda *_: 1)
    tiny.stages()
    alone = evaluated(tiny)
    shutil.rmtree(tiny / "runs/eval")

    process = tiny.start_until("test:6", *EVALUATE, env={"ZOO_RANK": "1"})
    family = process.children(recursive=True)
    process.kill()
    wait_for(lambda: all(map(is_gone, family)))
    assert "Continuing the evaluation" in tiny.run(*EVALUATE).output
    assert evaluated(tiny) == alone
    assert not list(tiny.root.glob(".expcore/attempts/*"))


@pytest.mark.parametrize("change", [None, "params", "code", "variable"])
def test_progress_outlasts_a_failure_but_no_change(tiny, monkeypatch, caplog, change):
    tiny.write("project/late.py", TASK)
    tiny.write("project/evaluation.py", "def score(*_):\n    return {}\n")
    tiny.set(LATE | {"evaluate.target": "project.evaluation.score", "train.monitor": None})
    with monkeypatch.context() as tripping, pytest.raises(Exception, match="tripped"):
        tripping.setenv("ZOO_TRIP", "test:6:raise")
        tiny.stages()
    if change == "params":
        tiny.set({"evaluate.batch_size": 3})
    elif change == "code":
        tiny.write("project/evaluation.py", "def score(*_):\n    return None\n")
    elif change == "variable":  # Training has read it too, which is checked by the recorded value.
        for head in tiny.root.glob(".expcore/attempts/*/scored/0/head.pt"):
            saved = torch.load(head, weights_only=True)
            assert saved["notes"]["FLAVOUR"] == [os.environ.get("FLAVOUR")]
            torch.save(saved | {"notes": {"FLAVOUR": ["other"]}}, head)
    with tiny.entered():
        prepare_run()
        evaluate_seed(0)
    assert ("Continuing the evaluation" in caplog.text) == (change is None)
    assert "FLAVOUR" in tiny.json("runs/eval/0/evaluation.json")["variables"]


@pytest.mark.parametrize(("gpus", "expected"), [(8, 4), (3, 3), (1, 1), (0, 0)])
def test_a_machine_with_fewer_gpus_uses_those_that_it_has(tmp_path, monkeypatch, gpus, expected):
    monkeypatch.setenv("EXPCORE_STATE_DIR", str(tmp_path))
    monkeypatch.setattr(devices, "usable_gpus", lambda: list(range(gpus)))
    changes = {"seeds": [0], "train.processes": 4, "train.device": "auto", "train.portable": False}
    params = validate(Params, with_changes(zoo.settings(), changes), "params.yaml")
    environment = {"device": "cuda", "threads": torch.get_num_threads()}
    assert evaluation._usable_devices(params, environment) == expected
