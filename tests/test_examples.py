"""Each example, briefly, through a real kill and a resume."""

import csv
import runpy
import shutil
import signal
import sys
from contextlib import chdir

import pytest
from PIL import Image

from expcore import Run, load
from expcore.pipeline.prepare import prepare_run
from expcore.plan.declaring import declare_inputs
from expcore.plan.project import Project
from expcore.runs.modules import local_modules
from tests.harness import REPOSITORY, Workspace

pytestmark = pytest.mark.dvc

EXAMPLES = REPOSITORY / "examples"
BRIEF = {
    "train.epochs": None,
    "train.steps": 12,
    "train.log_every": 1,
    "train.eval_every": 3,
    "train.device": "cpu",
    "runtime.checkpoint_steps": 2,
}
SMALLER = {
    "diffusion": {"task.params.sampling_steps": 4, "train.eval_every": None},
    "image_fit": {"data.params.size": 20},
    "gan": {"train.eval_every": None},
    "lightning": {},
    "ppo": {"task.params.episodes": 1, "train.loop.params": {"envs": 2, "length": 10, "passes": 1}},
    "text_stream": {
        "data.path": "text.txt",
        "data.params": {"context": 8, "val_every": 4},
        "model.params": {"width": 8},
        "train.shuffle_buffer": 5,
        "train.batch_size": 16,
        "task.params.sample_length": 20,
    },
    "language_model": {
        "data.path": "text.txt",
        "data.params.context": 16,
        "model.params": {"layers": 1, "heads": 2, "width": 16, "dropout": 0.1},
        "task.params.sample_length": 20,
        "scheduler.params.warmup": 2,
    },
}
ARTIFACTS = {
    "diffusion": "samples.csv",
    "image_fit": "fit.png",
    "gan": "samples.png",
    "text_stream": "sample.txt",
    "language_model": "sample.txt",
}

# Runs a file or module as it is, and sends the process SIGKILL within an optimizer step.
KILLED = """
import itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

_, fatal, *sys.argv = sys.argv
calls = itertools.count(1)

def hook(*_):
    if next(calls) == int(fatal):
        os.kill(os.getpid(), signal.SIGKILL)

register_optimizer_step_post_hook(hook)
(runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module)(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(autouse=True)
def only_the_examples_code(monkeypatch):
    """Or a run in this process would record the tests' packages, and one in another would not."""
    for name in local_modules().keys() - {"__main__"}:
        monkeypatch.delitem(sys.modules, name)


def with_example(project, name):
    shutil.copy(EXAMPLES / name / "params.yaml", project.root)
    shutil.copy(next((EXAMPLES / name).glob("*.py")), project / "project")
    shutil.copy(REPOSITORY / "LICENSE", project / "text.txt")
    project.set(BRIEF | SMALLER[name])
    with project.entered():
        declare_inputs(Project.here())
    return project


def images(space):
    return {path.name: path.read_bytes() for path in (space / "runs/train/0").glob("images/*/*.png")}


def test_every_example_is_tested_and_listed():
    folders = {path.parent.name for path in EXAMPLES.glob("*/*.yaml")}
    assert folders == {*SMALLER, "script", "study", "transfer", "paper"}  # Other files run the last three.
    assert all(f"[{name}]({name})" in (EXAMPLES / "README.md").read_text() for name in folders)


@pytest.mark.parametrize("name", SMALLER)
def test_a_killed_example_ends_in_the_same_bytes(project, tmp_path, name):
    killed = with_example(project, name).copy(tmp_path / "killed")
    project.stages()

    with killed.entered():
        prepare_run()
    fatal = 15 if name == "gan" else 8  # in step 8, either way
    killed.run(sys.executable, "-c", KILLED, fatal, "stages.train_wrapper", "--seed", 0, code=-signal.SIGKILL)
    killed.stages()

    assert [start["step"] for start in killed.json("runs/train/0/provenance.json")["starts"]] in (
        [0, 4],
        [0, 6],
    )
    assert killed.outcome() == project.outcome()
    assert images(killed) == images(project)
    written = f"artifacts/{ARTIFACTS[name]}" if name in ARTIFACTS else "metrics.json"
    assert (project / "runs/eval/0" / written).stat().st_size > 0


def test_the_image_fit_learns_a_picture_from_a_file(project):
    Image.linear_gradient("L").save(project / "data/picture.png")
    with_example(project, "image_fit").set({"data.path": "data/picture.png", "train.steps": 60})
    project.stages()

    assert project.json("runs/eval/0/metrics.json")["val"]["psnr"] > 20
    assert len(images(project)) == 20
    with (project / "runs/train/0/history.csv").open() as file:
        shares = [float(row["train/coarse_share"]) for row in csv.DictReader(file)]
    assert (shares[0], shares[15], shares[-1]) == (1, 0.5, 0)


def test_a_trained_example_loads_where_the_path_has_another_project(project):
    with_example(project, "gan").stages()
    with project.entered(), chdir(project.root.parent):
        sys.path[0] = str(REPOSITORY)
        assert load(project / "runs/train/0").sample(3).shape == (3, 64)
        assert sys.path[0] == str(REPOSITORY)


def test_the_killed_script_ends_in_the_same_bytes(tmp_path, monkeypatch):
    tmp_path = tmp_path / "work"
    tmp_path.mkdir()
    space, script = Workspace(tmp_path), str(EXAMPLES / "script/train.py")
    monkeypatch.chdir(tmp_path)

    def main(*arguments):
        monkeypatch.setattr(sys, "argv", [script, "steps=1100", *arguments])
        runpy.run_path(script, run_name="__main__")

    main("--folder", "whole")
    space.run(
        sys.executable, "-c", KILLED, 1050, script, "steps=1100", "--folder", "cut", code=-signal.SIGKILL
    )
    main("--folder", "cut", "--resume")

    assert space.json("cut/provenance.json")["starts"][-1]["step"] in (500, 1000)
    for name in ("history.csv", "stats/weights.json"):
        assert (tmp_path / "cut" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert Run("cut", read_only=True).load_stats("weights")["weight"][0] == pytest.approx(range(8), abs=0.1)
