"""The four stages in this process: what they refuse, what they warn of, and edits made while they run."""

import csv
import logging
import shutil

import pytest
import torch

import expcore
from expcore import UserError
from expcore.pipeline.evaluate import evaluate_seed
from expcore.pipeline.prepare import prepare_run
from expcore.pipeline.summarize import summarize_seeds
from expcore.pipeline.train import train_seed
from expcore.plan import digests

EDITOR = """
from pathlib import Path
from project.zoo import Classifier, blobs

def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new, 1))

def edits_while_loading(path):
    edit("project/models.py", "0.2", "0.3")
    return blobs(path)

class Edits(Classifier):
    def __init__(self, model, name, old, new):
        super().__init__(model)
        self.change = name, old, new

    def loss(self, batch):
        if self.step == 7:
            edit(*self.change)
        return super().loss(batch)
"""


def plan_of(space):
    with space.entered():
        return prepare_run().read_bytes()


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]


def test_the_outputs_are_those_of_the_design(project):
    project.set({"seeds": [0, 1], "evaluate.target": "project.evaluation.noisy_digits"})
    table = project.stages()
    names = {path.name for path in (project / "runs/train/1").iterdir()}
    assert {
        "model.safetensors",
        "last.pt",
        "history.csv",
        "provenance.json",
        "train.log",
        "code.patch",
    } <= names
    assert torch.load(project / "runs/train/1/last.pt", weights_only=True)["step"] == 38
    metrics = project.json("results/metrics.json")
    assert list(metrics) == ["val", "test", "noisy"]
    assert metrics["test"]["accuracy"]["mean"] > metrics["noisy"]["accuracy"]["mean"] > 0.5
    rows = list(csv.DictReader((project / "results/seeds.csv").read_text().splitlines()))
    assert float(rows[1]["test/accuracy"]) == project.json("runs/eval/1/metrics.json")["test"]["accuracy"]
    assert "noisy" in table


@pytest.mark.parametrize(
    "changes",
    [
        {"seeds": [4, 5]},
        {"evaluate.batch_size": 3},
        {"runtime.workers": 2, "runtime.checkpoint_steps": 1},
        {"verify.tolerances": {"loss": 1}},
        {"train.log_every": 1},
    ],
)
def test_the_plan_ignores_what_cannot_change_the_weights(tiny, changes):
    before = plan_of(tiny)
    tiny.set(changes)
    tiny.append("project/evaluation.py", "# a new metric\n")
    tiny.write("project/__pycache__/models.pyc", "bytecode")
    (tiny / "data/digits.csv").touch()
    assert plan_of(tiny) == before


@pytest.mark.parametrize("name", ["project/zoo.py", "data/digits.csv", "stages/train_wrapper.py"])
def test_the_plan_follows_each_dependency(tiny, name):
    before = plan_of(tiny)
    tiny.append(name, "1\n")
    assert plan_of(tiny) != before


def test_with_track_code_folder_the_plan_follows_every_byte_of_the_code(tiny):
    tiny.set({"train.track_code": "folder"})
    before = plan_of(tiny)
    tiny.append("project/models.py", "\n")
    assert plan_of(tiny) != before


def test_unchanged_data_is_read_for_hashing_once(tiny, monkeypatch):
    read, digest = [], digests._digest
    monkeypatch.setattr(digests, "_digest", lambda path: read.append(path.name) or digest(path))
    tiny.set({"seeds": [0, 1]})
    tiny.stages()
    assert read.count("digits.csv") == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.path": "data/digit.csv"}, "data/digit.csv does not exist. Did you mean 'digits.csv'?"),
        ({"evaluate.target": "project.evaluation.noisy_digit"}, "Did you mean 'noisy_digits'?"),
        ({"evaluate.target": "project.evaluatoin.f"}, "there is no project/evaluatoin.py"),
        ({"evaluate.target": "project.evaluation.noisy_digits", "evaluate.params": {"nois": 1}}, "'noise'"),
        ({"evaluate.path": "project"}, "Give evaluate.path a file or folder of its own"),
        ({"train.init": {"path": "runs/train/0"}}, "write `init: {from: base}`"),
        ({"train.init": {"path": "old/0.pt"}}, "Add `- old/0.pt  # used by params.yaml` to the deps"),
        ({"train.init": {"path": "old/{seed}.pt"}}, "Add `- old  # used by params.yaml` to"),
        ({"model.params.api_key": "k3y"}, "model.params.api_key looks like a secret"),
        ({"x-store": ["s3://me:hunter22@bucket"]}, "x-store[0] looks like a secret"),
        ({"variants": {"a": {"task": {"params": {"password": "x"}}}}}, "environment variable"),
        ({"train.processes": 3, "runtime.nodes": 2}, "must be a multiple of runtime.nodes"),
    ],
)
def test_prepare_run_names_a_mistake_and_writes_no_plan(tiny, changes, message):
    tiny.write("old/0.pt", "")
    tiny.set(changes)
    with pytest.raises(UserError) as error:
        plan_of(tiny)
    assert message in str(error.value)
    assert not (tiny / "runs/plan.json").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("changes", [{"train.device": "cuda"}, {"train.device": "auto", "runtime.gpus": [1]}])
def test_an_absent_device_is_named(tiny, changes):
    tiny.set(changes)
    with pytest.raises(UserError, match="finds only: cpu"):
        tiny.stages()


def test_replacing_the_file_of_a_warm_start_changes_the_plan(tiny):
    tiny.stages()
    shutil.copytree(tiny / "runs/train/0", tiny / "old")
    tiny.write("dvc.yaml", (tiny / "dvc.yaml").read_text().replace("- ${code}", "- ${code}\n      - old"))
    tiny.set({"train.init": {"path": "old"}})
    cold = float(next(csv.DictReader((tiny / "old/history.csv").read_text().splitlines()))["train/loss"])
    tiny.stages()
    assert expcore.Run(tiny / "runs/train/0", read_only=True).history()[0]["train/loss"] < cold / 2
    before = plan_of(tiny)
    shutil.copyfile(tiny / "runs/train/0/model.safetensors", tiny / "old/model.safetensors")
    assert plan_of(tiny) != before


@pytest.mark.parametrize("plan", ["{", '{"format": 99}', '{"format": 1}', None])
def test_a_plan_that_cannot_be_used_is_removed_so_that_dvc_makes_it_again(tiny, plan):
    plan_of(tiny)
    tiny.write("runs/plan.json", plan) if plan else tiny.set({"optimizer.params.lr": 1})
    with tiny.entered(), pytest.raises(UserError, match="Run `dvc repro` again"):
        train_seed(0)
    assert not (tiny / "runs/plan.json").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"data.target": "project.editor.edits_while_loading"},
            "project/models.py changed while this stage ran",
        ),
        (
            {"task.params": {"name": "data/digits.csv", "old": "0,0", "new": "0,1"}},
            "digits.csv changed while",
        ),
        ({"task.params": {"name": "project/zoo.py", "old": "=0.2", "new": "=0.3"}}, "project/zoo.py: edited"),
        (
            {"task.params": {"name": "params.yaml", "old": "0.05\nsched", "new": "1\nsched"}},
            "optimizer.params.lr",
        ),
    ],
)
def test_an_edit_during_training_never_reaches_the_results(tiny, changes, message):
    tiny.write("project/editor.py", EDITOR)
    tiny.set(changes | ({"task.target": "project.editor.Edits"} if "task.params" in changes else {}))
    with pytest.raises(UserError, match=message):
        tiny.stages()
    assert not (tiny / "results").exists()
    assert not (tiny / "runs/plan.json").exists()


def test_an_edit_to_the_evaluation_while_it_runs_is_refused(tiny):
    source = "def more(task, data, directory):\n    with open(__file__, 'a') as f:\n        f.write('#')\n"
    tiny.write("project/evaluation.py", source)
    tiny.set({"evaluate.target": "project.evaluation.more"})
    with pytest.raises(UserError, match="changed while this stage ran"):
        tiny.stages()


def test_weights_of_other_inputs_are_neither_scored_nor_summarized(tiny):
    tiny.stages()
    tiny.set({"train.epochs": 4})
    for stage in (lambda: evaluate_seed(0), summarize_seeds):
        with tiny.entered(), pytest.raises(UserError, match=r"since run 0 was trained \(train\.epochs"):
            stage()


def test_settings_that_only_resemble_secrets_are_not_refused(tiny):
    tiny.set(
        {"x-": {"url": "ssh://git@example.invalid/a", "pad_token": "<pad>", "password": "", "token": "cls"}}
    )
    assert plan_of(tiny)


@pytest.mark.parametrize(
    ("module", "advice"),
    [
        ("stray_helpers", "Add `- stray_helpers.py` to the deps"),
        ("project.evaluation", "move what training needs"),
    ],
)
def test_with_track_code_folder_an_import_that_would_rerun_nothing_is_refused(tiny, module, advice):
    tiny.set({"train.track_code": "folder"})
    tiny.write("stray_helpers.py", "WIDTH = 8\n")
    tiny.append("project/zoo.py", f"import {module}\n")
    with pytest.raises(UserError, match=advice):
        tiny.stages()
    assert not (tiny / "runs/train/0").exists()


def test_load_needs_only_the_run_and_names_its_commit_after_an_edit(project, caplog):
    project.stages()
    commit = project.git("rev-parse", "HEAD")
    for name in ("params.yaml", "runs/plan.json", "data/digits.csv"):
        (project / name).unlink()
    with project.entered():
        task = expcore.load("runs/train/0")
    assert not task.training
    assert task(torch.zeros(2, 64)).shape == (2, 10)
    project.append("project/models.py", "# A comment changes no meaning.\n")
    with project.entered():
        expcore.load("runs/train/0")
    assert warnings_in(caplog) == []
    project.append("project/models.py", "EDITED = True\n")
    with project.entered():
        expcore.load("runs/train/0")
    assert commit in warnings_in(caplog)[0]
    project.append("project/models.py", "ConvNet.forward = lambda self, inputs: inputs\n")
    with project.entered():
        with pytest.raises(UserError, match=f"changed since this run.*{commit}.*anyway=True"):
            expcore.load("runs/train/0")
        assert expcore.load("runs/train/0", anyway=True)(torch.zeros(2, 64)).shape == (2, 64)
    project.write("project/models.py", "")
    with project.entered(), pytest.raises(UserError, match=f"config.yaml: model.*ConvNet.*{commit}"):
        expcore.load("runs/train/0")


def test_data_without_held_out_splits_goes_through(tiny):
    tiny.set({"data.params": {"val": 0, "test": 0}, "train.monitor": None})
    tiny.stages()
    assert tiny.json("results/metrics.json") == {}
    assert (tiny / "results/plots/curves.csv").read_text().count("train/loss") == 18


@pytest.mark.dvc
def test_the_light_stages_import_no_torch(tiny):
    tiny.stages()
    for command in (["-m", "stages.prepare_run"], ["-m", "stages.summarize"], ["-m", "expcore", "attempts"]):
        imported = tiny.run("python", "-X", "importtime", *command).stderr
        assert " expcore.errors\n" in imported
        assert " torch\n" not in imported


FOURIER = """
import torch

class Fourier(torch.nn.Linear):
    def __init__(self, token="mean", api_key=None):
        super().__init__(6, 3)
        self.token = token
        self.register_buffer("basis", torch.randn(6, 6), persistent=False)

    def forward(self, inputs):
        torch.save(self.basis, "basis.pt") if self.training else None
        return super().forward(inputs @ self.basis)
"""


def test_load_builds_the_model_that_was_trained(tiny):
    tiny.write("project/fourier.py", FOURIER)
    tiny.set({"model": {"target": "project.fourier.Fourier", "params": {"token": "last"}}})
    tiny.stages()
    state = torch.manual_seed(5).get_state()
    with tiny.entered():
        model = expcore.load("runs/train/0").model
    assert torch.equal(model.basis, torch.load(tiny / "basis.pt"))
    assert model.token == "last"
    assert torch.equal(torch.get_rng_state(), state)


def test_a_linked_folder_is_refused_until_it_is_a_dependency(tiny, tmp_path):
    (tmp_path / "shard").mkdir()
    (tmp_path / "shard/a.txt").write_text("a")
    (tiny / "data/shard").symlink_to(tmp_path / "shard")
    tiny.set({"data.path": "data"})
    with pytest.raises(UserError, match="does not follow the link data/shard"):
        plan_of(tiny)
    tiny.write(
        "dvc.yaml", (tiny / "dvc.yaml").read_text().replace("deps:\n", "deps:\n      - data/shard\n", 1)
    )
    tiny.dvc("repro", "prepare-run")
    (tmp_path / "shard/a.txt").write_text("b")
    before = tiny.json("runs/plan.json")
    assert "WARNING" not in tiny.dvc("repro", "prepare-run").output
    assert tiny.json("runs/plan.json") != before
