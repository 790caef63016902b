"""Unfinished work: continuing it, listing it, adopting it and removing it."""

import json
import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from expcore import Run, Stopped, UserError
from expcore.checkpoint.weights import read_weights
from expcore.cli.main import app
from expcore.commands.adopt import adopt
from expcore.launch.gpus import claim_least_used
from expcore.pipeline.prepare import prepare_run
from expcore.pipeline.train import train_seed
from expcore.plan.attempts import all_attempts

WEIGHTS, HISTORY = "runs/train/0/model.safetensors", "runs/train/0/history.csv"


@contextmanager
def tripping(cue):
    with patch.dict(os.environ, ZOO_TRIP=cue):
        yield


def stop_after(space, step):
    with tripping(f"loss:{step - 1}:SIGTERM"), pytest.raises(Stopped, match=f"after step {step},"):
        space.stages()


def command(space, *args, **options):
    with space.entered():
        return CliRunner().invoke(app, args, catch_exceptions=False, **options).output


def listed(space):
    return json.loads(command(space, "attempts", "--json"))


def adopt_in(space, *names, **options):
    with space.entered():
        adopt(names, **options)


def column(space, name):
    return [row[name] for row in Run(space / "runs/train/0", read_only=True).history()]


def test_a_stopped_attempt_is_continued_and_goes_once_evaluated(tiny, caplog):
    stop_after(tiny, 8)
    assert [(row["seed"], row["status"], row["step"]) for row in listed(tiny)] == [(0, "stopped", 8)]
    tiny.set({"runtime.workers": 1})
    tiny.stages()
    assert "Resuming from the checkpoint of step 8" in caplog.text
    assert tiny.outcome() == tiny.uninterrupted()
    assert listed(tiny) == []


def test_an_attempt_keeps_the_thread_count_that_it_began_with(tiny):
    tiny.set({"train.threads": "auto"})
    with patch("expcore.pipeline.run.thread_count", return_value=3):  # as on a larger machine
        stop_after(tiny, 8)
    tiny.stages()
    provenance = tiny.json("runs/train/0/provenance.json")
    assert (provenance["environment"]["threads"], provenance["starts"][1]["changes"]) == (3, [])


def test_a_failure_stays_visible_with_its_traceback(tiny):
    tiny.set({"runtime.checkpoint_steps": 4})
    with tripping("loss:9:raise"), pytest.raises(Exception, match="tripped"):
        tiny.stages()
    [row] = listed(tiny)
    assert (row["status"], row["step"], row["error"]) == (
        "failed",
        8,
        "project.zoo.Tripped: tripped at loss:9",
    )
    shown = command(tiny, "attempts", row["name"][:5])
    assert "Traceback" in shown
    assert "Run 0 on cpu" in shown


def test_changed_inputs_start_afresh_and_mention_the_earlier_work(tiny, caplog):
    stop_after(tiny, 8)
    [before] = listed(tiny)
    tiny.set({"optimizer.params.lr": 0.01})
    tiny.stages()
    assert tiny.starts() == [0]
    assert "reached step 8 with other inputs (optimizer.params.lr" in caplog.text
    assert f"`expcore adopt {before['name']}`" in caplog.text
    assert listed(tiny) == [before]


def test_adopting_after_a_harmless_edit_ends_as_if_uninterrupted(tiny, caplog):
    cosine = {"target": "torch.optim.lr_scheduler.CosineAnnealingLR", "params": {"T_max": 18}}
    tiny.set({"scheduler": cosine | {"interval": "step"}, "train.ema": {"decay": 0.9}})
    stop_after(tiny, 8)
    [original] = listed(tiny)
    tiny.append("project/zoo.py", "FIXED = True\n")
    adopt_in(tiny)
    assert "project/zoo.py: edited" in caplog.text
    tiny.stages()
    expected = tiny.uninterrupted()
    assert [tiny.outcome()[name] == expected[name] for name in (WEIGHTS, HISTORY)] == [True, True]
    assert tiny.starts()[-1] == 8
    assert tiny.json("runs/train/0/provenance.json")["adopted"][0]["differences"] == [
        "project/zoo.py: edited"
    ]
    assert "more than one version" in (tiny / "results/report.md").read_text()
    assert listed(tiny) == [original]


def test_finished_weights_outlive_an_edit_and_train_on(tiny):
    tiny.stages()
    before = tiny.outcome()
    tiny.append("project/zoo.py", "UNUSED = 1\n")
    adopt_in(tiny)
    with tripping("loss:0:raise"):
        tiny.stages()
    assert [tiny.outcome()[name] == before[name] for name in (WEIGHTS, HISTORY)] == [True, True]
    tiny.set({"train.epochs": 5})
    adopt_in(tiny)
    with tripping("loss:17:raise"):
        tiny.stages()
    expected = tiny.uninterrupted()
    assert [tiny.outcome()[name] == expected[name] for name in (WEIGHTS, HISTORY)] == [True, True]


def test_adopting_applies_a_new_learning_rate_and_batch_size(tiny):
    stop_after(tiny, 6)
    tiny.set({"optimizer.params.lr": 0.001, "train.batch_size": 15})
    adopt_in(tiny, listed(tiny)[0]["name"])
    tiny.stages()
    assert column(tiny, "lr") == [0.05] * 6 + [0.001] * 6
    assert column(tiny, "epoch") == [1] * 6 + [2] * 3 + [3] * 3


def test_a_run_that_began_after_the_edit_gives_way_and_is_kept(tiny):
    stop_after(tiny, 12)
    tiny.append("project/zoo.py", "FIXED = True\n")
    stop_after(tiny, 2)
    adopt_in(tiny)
    adopt_in(tiny)  # a second time changes nothing
    assert sorted(row["step"] for row in listed(tiny)) == [2, 12, 12]
    tiny.stages()
    assert tiny.starts()[-1] == 12


def test_the_work_of_a_users_own_loop_is_adopted(tiny):
    tiny.set({"train.loop": {"target": "project.zoo.own_loop"}})
    stop_after(tiny, 8)
    tiny.append("project/zoo.py", "FIXED = True\n")
    adopt_in(tiny)
    tiny.stages()
    assert tiny.starts()[-1] == 8
    assert tiny.outcome()[WEIGHTS] == tiny.uninterrupted()[WEIGHTS]


CONSTANTS = """
import torch
from project.zoo import Classifier

class Constants(Classifier):
    def __init__(self, model, level):
        super().__init__(model)
        self.register_buffer("constant", torch.tensor(level))
        self.register_buffer("drawn", level * torch.rand(2))
        self.model[1].running_mean.fill_(level)
"""


def test_adopting_applies_an_edited_constant_and_keeps_what_was_drawn_or_learned(tiny, caplog):
    tiny.write("project/constants.py", CONSTANTS)
    tiny.set({"task": {"target": "project.constants.Constants", "params": {"level": 1.0}}})
    tiny.stages()
    before = {name: each.tolist() for name, each in read_weights(tiny / WEIGHTS).items()}
    tiny.set({"task.params.level": 50.0})
    adopt_in(tiny)
    tiny.stages()
    after = {name: each.tolist() for name, each in read_weights(tiny / WEIGHTS).items()}
    assert after == before | {"constant": 50.0}
    assert "Keeping the saved value of drawn, model.1.running_mean" in caplog.text


def test_adopting_across_other_data_is_refused_and_with_anyway_marked(tiny):
    tiny.stages()
    tiny.commit()
    tiny.set({"data.params": {"train": 48}})
    with pytest.raises(UserError, match=r"held-out splits may now hold.*--anyway"):
        adopt_in(tiny)
    assert listed(tiny) == []
    adopt_in(tiny, anyway=True)
    tiny.stages()
    assert "held-out examples may have been trained on" in (tiny / "results/report.md").read_text()


def test_clean_spares_finished_work_until_it_is_recorded_or_named(tiny):
    with tiny.entered():
        prepare_run()
        train_seed(0)
    [finished] = listed(tiny)
    assert "not yet recorded" in command(tiny, "clean", "--yes")
    assert listed(tiny) == [finished]
    command(tiny, "clean", "--yes", finished["name"])
    assert listed(tiny) == []


def test_work_is_not_continued_or_begun_under_another_command(tiny, monkeypatch):
    stop_after(tiny, 8)
    pipeline = (tiny / "dvc.yaml").read_text()
    tiny.write("dvc.yaml", pipeline.replace("cmd: python -m stages.train_wrapper --s", "cmd: A=1 python --s"))
    with pytest.raises(UserError, match="gives train-wrapper a command of your own"):
        tiny.stages()
    monkeypatch.setenv("DVC_STAGE", "train-wrapper@0")
    tiny.stages()
    assert tiny.starts() == [0]


def test_divergence_before_any_checkpoint_does_not_lead_to_older_work_unawares(tiny, caplog):
    tiny.stages()
    tiny.set({"optimizer.params.lr": 1e38})
    with pytest.raises(UserError, match=r"became .* and run `dvc repro`\.$"):
        tiny.stages()
    adopt_in(tiny)
    assert f"Passing over the newer attempt {listed(tiny)[0]['name']}" in caplog.text


def test_adopt_does_not_speak_of_another_projects_attempt(tiny, caplog):
    tiny.stages()
    tiny.set({"optimizer.params.lr": 1e38})
    with pytest.raises(UserError, match="became"):
        tiny.stages()
    with tiny.entered():
        all_attempts()[-1].update(project="another")
    adopt_in(tiny)
    assert "adopting runs/train/0" in caplog.text
    assert "Passing over" not in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.params": {"width": 9}}, "model.0.weight"),
        ({"optimizer.target": "torch.optim.SGD"}, "not that of a SGD"),
        ({"optimizer.target": "torch.optim.Adamax"}, "not that of a Adamax"),
        ({"optimizer.params.amsgrad": True}, "train.init"),
        ({"train.epochs": 1}, "asks for only 1. Raise train.epochs"),
        ({"task.target": "project.zoo.Rivals"}, "critic"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_kept(tiny, changes, message):
    stop_after(tiny, 8)
    before = listed(tiny)
    tiny.set(changes)
    with pytest.raises(UserError, match="Cannot adopt") as error:
        adopt_in(tiny)
    assert message in str(error.value)
    assert listed(tiny) == before


def test_clean_says_what_it_will_remove_and_leaves_a_live_attempt(tiny):
    for rate in (0.1, 0.2):
        tiny.set({"optimizer.params.lr": rate})
        stop_after(tiny, 3)
    with tiny.entered():
        idle, live = all_attempts()
    assert idle.name in command(tiny, "clean", input="n\n")
    assert idle.name in command(tiny, "clean", "--dry-run")
    assert len(listed(tiny)) == 2
    with tiny.entered(), live.held():
        said = command(tiny, "clean", "--yes")
    assert said.index(f"Leaving {live.name}") < said.index("To remove") < said.index(f"Removed {idle.name}")
    assert [row["name"] for row in listed(tiny)] == [live.name]


def test_the_state_folder_can_be_moved(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("EXPCORE_STATE_DIR", str(tmp_path / "scratch"))
    stop_after(tiny, 3)
    assert len(list((tmp_path / "scratch/attempts").iterdir())) == 1
    assert not (tiny / ".expcore/attempts").exists()


def test_runs_spread_over_the_devices_that_the_fewest_hold(tmp_path):
    claims = [claim_least_used(["a", "b"], tmp_path) for _ in range(3)]
    assert [position for position, _ in claims] == [0, 1, 0]
    claims[1][1].release()
    assert claim_least_used(["a", "b"], tmp_path)[0] == 1
