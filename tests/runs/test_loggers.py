import json
import posixpath
import re
import runpy
import signal
import subprocess
import sys

import pytest
import torch

from expcore import Run
from tests.harness import REPOSITORY

LOGGERS = """
import json, random, torch

class ToFile:
    def __init__(self, name, id, config, path):
        self.path, self.about = path, [name, id, config["optimizer.params.lr"]]

    def log_scalars(self, values, step):
        torch.rand(1), random.random()
        with open(self.path, "a") as file:
            print(json.dumps([*self.about, step, sorted(values)]), file=file)

class Broken:
    def log_scalars(self, values, step):
        raise SystemExit("The tracker is down.")
"""
RECEIVED = []


class Receiver:
    def log_scalars(self, values, step):
        RECEIVED.append((step, values, torch.rand(1).item())[:2])

    def log_image(self, name, pixels, step):
        RECEIVED.append((step, name, pixels.shape, torch.rand(1).item())[:3])

    def close(self):
        RECEIVED.append("closed")


def test_a_script_sends_each_step_once_and_keeps_its_random_numbers(tmp_path):
    def train(folder, loggers, fail_at=None):
        drawn = []
        with Run(tmp_path / folder, resume=True, runtime={"loggers": loggers, "checkpoint_steps": 2}) as run:
            for step in run.steps(4):
                run.log_images("noise", torch.zeros(3, 2, 2))
                run.log_scalars({"loss": 1 / step})
                drawn.append(torch.rand(1).item())
                if step == fail_at:
                    raise ZeroDivisionError
        return drawn

    sys.modules["receivers"] = sys.modules[__name__]
    loggers = [{"target": "receivers.Receiver"}]
    try:
        with pytest.raises(ZeroDivisionError):
            train("logged", loggers, fail_at=3)
        assert train("logged", loggers) == train("plain", [])[2:]
    finally:
        del sys.modules["receivers"]
    assert [each for each in RECEIVED if len(each) == 2] == [
        (step, {"loss": 1 / step}) for step in (1, 2, 3, 4)
    ]
    assert [each for each in RECEIVED if len(each) == 3] == [
        (step, "noise", (2, 2, 3)) for step in (1, 2, 3, 4)
    ]
    assert RECEIVED.count("closed") == 2


STOPPING = """
import os, signal, sys, torch, expcore
from pathlib import Path

class Tracker:
    def log_scalars(self, values, step):
        print(step, len(list(Path("run/checkpoints").glob("step-*.pt"))), flush=True)
        if step == 2 and stop:
            os.kill(os.getpid(), signal.SIGKILL)  # as the cluster does, when a tracker hangs

    def log_image(self, name, pixels, step):
        sys.exit(print("an image was sent first"))

stop = int(sys.argv[1])
with expcore.Run("run", resume=True, runtime={"loggers": [{"target": "__main__.Tracker"}]}) as run:
    for step in run.steps(6):
        if step == stop:
            os.kill(os.getpid(), signal.SIGUSR1)
            run.log_scalars({"x": 1}, 1), run.log_scalars({"x": 1}, 2), run.log_scalars({"x": 1}, 3)
            run.history()
            run.log_images("noise", torch.zeros(2, 2))
        if step >= 4:
            run.log_scalars({"x": 1})
"""


@pytest.mark.dvc
def test_after_a_signal_no_tracker_is_called_before_the_checkpoint_and_a_resume_sends_the_rest(tmp_path):
    def run(stop):
        command = [sys.executable, "-c", STOPPING, str(stop)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    killed = run(4)
    assert (killed.returncode, killed.stdout) == (-signal.SIGKILL, "1 1\n2 1\n")
    assert [line.split()[0] for line in run(0).stdout.splitlines()] == ["3", "4", "5", "6"]


@pytest.mark.dvc
def test_the_pipeline_sends_each_step_once_across_a_kill_and_outlasts_a_broken_logger(tiny, tmp_path):
    tiny.set({"train.track_code": "imports"})
    tiny.write("project/loggers.py", LOGGERS)
    expected, sent = tiny.uninterrupted(), tmp_path / "sent.jsonl"
    loggers = [{"target": f"project.loggers.{name}"} for name in ("Broken", "Absent", "ToFile")]
    loggers[2]["params"] = {"path": str(sent)}
    tiny.set({"runtime.loggers": loggers, "runtime.checkpoint_steps": 4, "runtime.tensorboard": True})
    tiny.run("python", "-m", "stages.prepare_run")
    kill = {"ZOO_TRIP": "loss:13:SIGKILL"}
    killed = tiny.run("python", "-m", "stages.train_wrapper", "--seed", 0, env=kill, code=1)
    assert "was killed by signal 9" in killed.output
    (attempt,) = tiny.root.glob(".expcore/attempts/*")
    for checkpoint in attempt.glob("checkpoints/step-*"):  # It must take the steps that it has sent again.
        checkpoint.unlink()
    tiny.stages()
    assert tiny.outcome() == expected
    lines = [json.loads(line) for line in sent.read_text().splitlines()]
    assert [line[3] for line in lines] == list(range(1, 19))
    assert {(name, lr) for name, _, lr, *_ in lines} == {("workspace/seed-0", 0.05)}
    assert len({line[1] for line in lines}) == 1
    assert "val/loss" in lines[11][4]
    assert "Broken failed" in (tiny / "runs/train/0/train.log").read_text()
    (events,) = (tiny / ".expcore/tensorboard/workspace/seed-0").iterdir()
    assert events.read_bytes() == (tiny / "runs/train/0/tensorboard" / events.name).read_bytes()


ODD_NAMES = ["recall@10", "recall_at_10", "a+b", "a*b", "/x", "x/", "x//y", "../x", "loss (é)", "n" * 300]


def test_names_that_mlflow_refuses_become_distinct_ones_that_it_takes():
    rename = runpy.run_path(REPOSITORY / "examples/loggers/loggers.py")["mlflow_name"]
    names = {rename(name) for name in ODD_NAMES}
    assert len(names) == len(ODD_NAMES)
    for name in names:
        assert re.fullmatch(r"\w[\w. /-]{0,249}", name)
        assert posixpath.normpath(name) == name
    assert rename("val/top-1 accuracy") == "val/top-1 accuracy"


@pytest.mark.parametrize("package", ["mlflow", "wandb"])
def test_the_recipes_work_offline(tmp_path, monkeypatch, package):
    for name, value in {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(name, value)
    tracker = pytest.importorskip(package)
    monkeypatch.syspath_prepend(REPOSITORY / "examples/loggers")
    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    logger = {
        "mlflow": {"target": "loggers.MLflow", "params": {"uri": uri, "experiment": "digits"}},
        "wandb": {"target": "loggers.WeightsAndBiases", "params": {"project": "digits", "mode": "offline"}},
    }[package]
    for last in (2, 4):
        with Run("run", config={"steps": last, "k@": 1}, resume=True, runtime={"loggers": [logger]}) as run:
            for step in run.steps(last):
                run.log_scalars({**dict.fromkeys(ODD_NAMES, 0.5), "train/loss": 1 / step})
                run.log_images("noise", torch.rand(4, 1, 8, 8))
    assert "failed" not in (tmp_path / "run/train.log").read_text()
    if package == "mlflow":
        client = tracker.MlflowClient(uri)
        (only,) = client.search_runs([client.get_experiment_by_name("digits").experiment_id])
        assert len(only.data.metrics) == len(ODD_NAMES) + 1
        history = client.get_metric_history(only.info.run_id, "train/loss")
        assert [(each.step, each.value) for each in history] == [(step, 1 / step) for step in (1, 2, 3, 4)]
    else:
        assert len({path.name for path in tmp_path.glob("wandb/offline-*/*.wandb")}) == 1
        assert len(list(tmp_path.glob("wandb/offline-*/files/media/images/*.png"))) == 4
