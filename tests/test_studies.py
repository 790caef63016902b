"""The example study and two-phase training, as docs/studies.md gives them."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from expcore.commands.init import init_project
from tests.harness import QUICK, REPOSITORY, Workspace

pytestmark = pytest.mark.dvc

MANUAL = (REPOSITORY / "docs/studies.md").read_text(encoding="utf-8")


def add_dependency(space, line):
    space.write(
        "dvc.yaml", (space / "dvc.yaml").read_text().replace("- ${code}\n", f"- ${{code}}\n      {line}\n")
    )


def test_the_example_study_rebuilds_its_table(project):
    shutil.copy(REPOSITORY / "examples/study/params.yaml", project.root)
    shutil.copy(REPOSITORY / "examples/study/spirals.csv", project / "data")
    add_dependency(project, "- data/spirals.csv")
    stage = re.search(r"```yaml\n(  table:\n.*?)```", MANUAL, re.DOTALL)[1]
    project.write(
        "dvc.yaml", (project / "dvc.yaml").read_text().replace("\nplots:\n", f"\n{stage}\nplots:\n")
    )
    project.stages()
    project.dvc("repro", "--single-item", "table")
    rows = [
        line.split(" & ") for line in (project / "paper/table.tex").read_text().splitlines() if "pm" in line
    ]
    means = {name: [float(re.search(r"[\d.]+", cell)[0]) for cell in cells] for name, *cells in rows}
    assert means == {
        "linear": [pytest.approx(0.964, abs=0.02), pytest.approx(0.653, abs=0.04)],
        "shallow": [pytest.approx(0.979, abs=0.02), pytest.approx(0.886, abs=0.04)],
        "deep": [pytest.approx(0.962, abs=0.02), pytest.approx(0.967, abs=0.04)],
    }
    assert [spirals.startswith(r"\textbf") for _, _, spirals in rows] == [False, False, True]


def test_one_repro_pretrains_and_then_fine_tunes(tmp_path):
    top = Workspace(tmp_path / "repository")
    top.root.mkdir()
    top.git("init", "-q")
    top.dvc("init")
    pretrain, finetune = (Workspace(top / name) for name in ("pretrain", "finetune"))
    for phase in (pretrain, finetune):
        init_project(phase.root)
        phase.set(QUICK)
    path = re.search(r'`init: \{path: "(.*?)"\}`', MANUAL)[1]
    finetune.set({"train.init": {"path": path}, "train.epochs": 1, "optimizer.params.lr": 1e-9})
    add_dependency(finetune, re.search(r"`(- \.\./pretrain\S*)`", MANUAL)[1])
    assert "WARNING" not in finetune.dvc("repro").output
    first, second = (load_file(phase / "runs/train/0/model.safetensors") for phase in (pretrain, finetune))
    torch.testing.assert_close(second["model.head.2.weight"], first["model.head.2.weight"])
    assert finetune.json("results/metrics.json")["test"]["accuracy"]["mean"] > 0.8
