"""Attempts among several experiments, processes and projects."""

import pytest

from expcore import UserError
from expcore.plan.attempts import all_attempts
from tests.harness import wait_for
from tests.plan.test_attempts import WEIGHTS, adopt_in, command, listed, stop_after

TRAIN = ("python", "-m", "stages.train_wrapper", "--seed", "0")


def stop_a_trial(space, name, lr, step):
    space.set({"optimizer.params.lr": lr})
    stop_after(space, step)
    with space.entered():
        all_attempts()[-1].update(experiment=name, in_copy=True)
    space.set({"optimizer.params.lr": 0.05})


def test_bare_adopt_takes_the_workspaces_own_run_and_a_name_takes_a_trial(tiny, caplog):
    stop_after(tiny, 8)
    stop_a_trial(tiny, "wild-idea", 0.5, 12)
    tiny.append("project/zoo.py", "FIXED = True\n")
    adopt_in(tiny)
    assert "Passing over the experiment wild-idea" in caplog.text
    tiny.stages()
    assert tiny.starts()[-1] == 8
    tiny.set({"optimizer.params.lr": 0.4})
    adopt_in(tiny, "wild-idea")
    tiny.stages()
    assert tiny.starts()[-1] == 12


def test_bare_adopt_takes_no_trial_with_other_params(tiny, caplog):
    stop_a_trial(tiny, "wild-idea", 0.5, 12)
    adopt_in(tiny)
    assert "There is nothing to adopt" in caplog.text


def test_projects_that_share_a_state_folder_keep_to_their_own_attempts(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("EXPCORE_STATE_DIR", str(tmp_path / "scratch"))
    other = tiny.copy(tmp_path / "other")
    other.set({"optimizer.params.lr": 0.01})
    stop_after(tiny, 8)
    [mine] = listed(tiny)
    assert listed(other) == []
    adopt_in(other)
    assert "There is nothing to adopt" in caplog.text
    with pytest.raises(UserError, match="is no attempt"):
        adopt_in(other, mine["name"])
    command(other, "clean", "--yes")
    assert listed(tiny) == [mine]


def test_a_second_run_of_the_same_training_waits_for_the_first_and_uses_its_work(tiny, tmp_path):
    shared = {"EXPCORE_STATE_DIR": str(tmp_path / "scratch")}
    tiny.run("python", "-m", "stages.prepare_run")
    other = tiny.copy(tmp_path / "other")
    first = tiny.start_until("loss:7", *TRAIN, env=shared)
    second = other.start(*TRAIN, env=shared | {"ZOO_TRIP": "loss:18:raise"})
    wait_for(lambda: "so this one waits" in second.log.read_text() or second.poll() is not None)
    first.go_on()
    assert (first.wait(), second.wait()) == (0, 0), second.log.read_text()
    other.close()
    assert (other / WEIGHTS).read_bytes() == (tiny / WEIGHTS).read_bytes()


@pytest.mark.dvc
def test_the_training_of_a_temporary_experiment_outlives_its_evaluation(tiny, tmp_path):
    tiny.dvc("cache", "dir", "--local", tmp_path / "cache")  # In a copy, DVC fails on the path's accent.
    tiny.write("project/evaluation.py", "def more(task, data, directory):\n    raise KeyError\n")
    tiny.set({"evaluate.target": "project.evaluation.more"})
    tiny.commit()
    assert "KeyError" in tiny.dvc("exp", "run", "--temp", "-n", "broken", code=None).output
    assert [(row["experiment"], row["status"]) for row in listed(tiny)] == [("broken", "finished")]

    tiny.write("project/evaluation.py", "def more(task, data, directory):\n    return {}\n")
    tiny.dvc("exp", "run", "--temp", "-n", "fixed", env={"ZOO_TRIP": "loss:1:raise"})
    assert listed(tiny) == []

    tiny.append("project/zoo.py", "FIXED = True\n")
    adopt_in(tiny, "fixed")
    assert [row["step"] for row in listed(tiny)] == [18]

    tiny.dvc("exp", "apply", "fixed")
    tiny.commit()
    tiny.git("clone", "-q", ".", tmp_path / "clone")
    clone = type(tiny)(tmp_path / "clone")
    assert "There is nothing to adopt" in clone.expcore("adopt").output
