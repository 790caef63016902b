"""The example studies, and a project that starts from another project's weights."""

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


def test_the_transfer_example_pretrains_fine_tunes_distils_and_scores_a_shifted_set(project):
    shutil.copy(REPOSITORY / "examples/transfer/params.yaml", project.root)
    shutil.copy(REPOSITORY / "examples/transfer/transfer.py", project / "project")
    project.expcore("repro", "-j", "2")
    assert "up to date" in project.dvc("status").stdout
    results = {name: project.json(f"results/variants/{name}/metrics.json") for name in ("tuned", "student")}
    for own in results.values():
        assert own["test"]["accuracy"]["mean"] == pytest.approx(0.83, abs=0.03)
        assert own["shifted"]["accuracy"]["mean"] == pytest.approx(0.38, abs=0.06)
    assert "The seeds of tuned, student share one run of pretrain" in " ".join(
        project.expcore("table").stdout.split()
    )
    report = (project / "results/report.md").read_text()
    assert "pretrain: There is no verdict, since each of the two tasks has a loss of its own" in report

    commit = project.commit()
    project.set({"variants.pretrain.train.steps": 100})
    dry = project.expcore("repro", "--dry").stdout
    assert re.search(r"^pretrain-0 +train +train.steps: 2000 -> 100 +\d", dry, re.M)
    assert re.search(r"^student-2 +train +its parent tuned +\d", dry, re.M)
    assert "7 runs of 10 would train" in dry
    shutil.rmtree(project / "runs")
    project.expcore("export", f"{commit}:student", "-o", "exported")
    assert (project / "exported/model.pt2").exists()
    checked = " ".join(project.expcore("verify", "--quick", "HEAD:student", "--seeds", "1").stdout.split())
    assert re.search(r"steps 1 to \d+ of 600 of run student-1, bit for bit", checked)
    assert "the metrics of run student-1, scored again from its weights, bit for bit" in checked


def test_a_project_starts_from_the_runs_of_another(tmp_path):
    top = Workspace(tmp_path / "repository")
    top.root.mkdir()
    top.git("init", "-q")
    top.dvc("init")
    pretrain, finetune = (Workspace(top / name) for name in ("pretrain", "finetune"))
    for phase in (pretrain, finetune):
        init_project(phase.root)
        phase.set(QUICK)
    path = "../pretrain/runs/train/{seed}/model.safetensors"
    finetune.set({"train.init": {"path": path}, "train.epochs": 1, "optimizer.params.lr": 1e-9})
    add_dependency(finetune, "- ../pretrain/runs/train")
    assert "WARNING" not in finetune.dvc("repro").output
    first, second = (load_file(phase / "runs/train/0/model.safetensors") for phase in (pretrain, finetune))
    torch.testing.assert_close(second["model.head.2.weight"], first["model.head.2.weight"])
    assert finetune.json("results/metrics.json")["test"]["accuracy"]["mean"] > 0.8
