"""What reruns when, and DVC's own commands, with real dvc."""

import json
import re

import pytest

from expcore.config.yaml12 import read_yaml
from tests.harness import Workspace, wait_for

pytestmark = pytest.mark.dvc


def ran(done):
    return re.findall(r"Running stage '(.*)':", done.output)


@pytest.fixture
def queueing(tiny, tmp_path):
    """DVC cannot run an experiment in a copy while the path of its cache has an accent."""
    tiny.dvc("cache", "dir", "--local", tmp_path / "cache")
    tiny.set({"runtime.checkpoint_steps": 1})
    tiny.commit()
    return tiny


def test_only_what_a_change_affects_runs_again(tiny, tmp_path):
    assert ran(tiny.dvc("repro")) == ["prepare-run", "train-wrapper@0", "evaluate@0", "summarize"]
    one_seed = tiny.outcome()
    tiny.dvc("remote", "add", "--default", "folder", tmp_path / "remote")
    tiny.commit()
    tiny.set({"runtime.checkpoint_steps": 2})
    assert ran(tiny.dvc("repro")) == ["prepare-run"]  # It tracks the whole file, for the sake of `variants`.

    tiny.set({"seeds": [0, 1], "evaluate.batch_size": 5})
    stages = ran(tiny.dvc("repro"))
    assert sorted(stages) == ["evaluate@0", "evaluate@1", "prepare-run", "summarize", "train-wrapper@1"]
    assert "test.loss.mean" in tiny.dvc("metrics", "diff").stdout
    assert "evaluate.batch_size" in tiny.dvc("params", "diff").stdout

    tiny.set({"seeds": [0], "evaluate.batch_size": 256})
    tiny.append("project/evaluation.py", "ANOTHER_METRIC = 1\n")
    assert ran(tiny.dvc("repro")) == ["prepare-run", "evaluate@0", "summarize"]
    before, one_seed = one_seed, tiny.outcome()
    assert [name for name in before | one_seed if before[name] != one_seed[name]] == [
        "runs/eval/0/evaluation.json",
        "results/record.json",
    ]
    assert [path.name for path in (tiny / "runs/train").iterdir()] == ["0"]
    plots = tiny.dvc("plots", "show", "--json")
    assert "WARNING" not in plots.stderr
    drawn = json.loads(plots.stdout)["data"]
    assert all(
        drawn[f"results/plots/{name}.csv"][0]["content"]["data"]["values"] for name in ("curves", "confusion")
    )

    tiny.commit()
    tiny.dvc("push")
    tiny.git("clone", "-q", ".", tmp_path / "clone")
    clone = Workspace(tmp_path / "clone")
    clone.dvc("pull")
    assert ran(clone.dvc("repro")) == ["prepare-run"]
    assert clone.outcome() == one_seed
    assert clone.git("status", "--porcelain") == ""


def test_an_edit_during_training_is_fixed_by_a_plain_repro(tiny):
    first = tiny.start_until("loss:5", "dvc", "repro")
    tiny.write("project/zoo.py", (tiny / "project/zoo.py").read_text().replace("dropout=0.2", "dropout=0.5"))
    first.go_on()
    assert first.wait() != 0
    assert "project/zoo.py: edited" in first.log.read_text()
    assert not (tiny / "results/metrics.json").exists()
    tiny.dvc("repro")
    assert tiny.outcome() == tiny.uninterrupted()


def test_a_killed_experiment_continues_in_a_temporary_copy_and_in_the_workspace(queueing):
    tiny = queueing
    experiment = ("dvc", "exp", "run", "-S", "optimizer.params.lr=1e-5")
    tiny.kill(tiny.start_until("loss:5", *experiment, "--temp", "-n", "first"))
    assert [(row["experiment"], row["status"]) for row in tiny.attempts()] == [("first", "killed")]
    tiny.run(*experiment, "-n", "slow")
    assert read_yaml(tiny / "params.yaml")["optimizer"]["params"]["lr"] == 1e-5
    assert tiny.starts()[1] in (4, 5)  # the newest checkpoint may still have been on its way
    assert tiny.json("runs/train/0/provenance.json")["starts"][1]["experiment"] == "slow"
    assert tiny.outcome() == tiny.uninterrupted()
    assert re.search(r"slow.*,1e-05,", tiny.dvc("exp", "show", "--csv").stdout)


def test_a_killed_sweep_queued_again_continues_its_runs(queueing):
    tiny = queueing
    tiny.set({"task.params": {"pause": 0.1}})
    tiny.commit()
    sweep = ("exp", "run", "--queue", "-S", "optimizer.params.lr=1e-3,3e-3")
    flag = tiny.root.parent / "flag"

    def is_idle():
        return "0 active, 0 idle" in tiny.dvc("queue", "status").stdout

    try:
        tiny.dvc(*sweep, "-n", "a")
        # Not through a pipe, which the workers would hold open.
        cue = {"ZOO_TRIP": "loss:5:wait", "ZOO_FLAG": str(flag)}
        assert tiny.start("dvc", "queue", "start", "-j", "2", env=cue).wait() == 0
        wait_for(lambda: len(list((tiny / ".expcore").glob("attempts/*/checkpoints/step-*5.pt"))) == 2)
        tiny.dvc("queue", "stop", "--kill")
        wait_for(is_idle)  # DVC has deleted both copies, under the stages that still wait in step 6
        flag.unlink()
        wait_for(lambda: all(row["status"] != "running" for row in tiny.attempts()))
        cut = tiny.attempts()
        assert sorted(row["experiment"] for row in cut) == ["a-1", "a-2"]
        assert all(row["status"] == "stopped" and 6 <= row["step"] < 18 for row in cut)
        tiny.dvc(*sweep, "-n", "b")
        tiny.dvc("exp", "run", "--run-all", "-j", "2")
    finally:
        flag.unlink(missing_ok=True)
        tiny.dvc("queue", "stop", "--kill")
    assert tiny.attempts() == []
    ranking = tiny.expcore("compare").stdout
    assert ranking.index("b-2") < ranking.index("b-1")
    tiny.dvc("exp", "apply", "b-2")
    assert tiny.starts()[1] >= 6
    assert tiny.outcome() == tiny.uninterrupted()
