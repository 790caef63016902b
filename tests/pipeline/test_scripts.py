"""Which stage scripts count as shipped, and what that spares."""

import sys

import pytest

from expcore.pipeline.scripts import is_shipped
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, TRAIN

SCRIPT = "stages/train_wrapper.py"
LEAKS = """
TRAINED = []

class Leaking(Classifier):
    def loss(self, batch):
        TRAINED.append(self.training)
        return super().loss(batch)

    def artifacts(self, directory):
        (directory / "trained-here.txt").write_text(str(any(TRAINED)))
"""


@pytest.mark.parametrize(
    ("path", "old", "new", "shipped"),
    [
        (SCRIPT, "The seed to train.", "Which seed.", True),
        (SCRIPT, "Train one seed", "Fit one seed", True),
        (SCRIPT, "import typer", "import typer  # For the options.", True),
        (SCRIPT, "import typer", "import typer\nimport project.setup", False),
        (SCRIPT, "train_seed(seed, variant)", "train_seed(seed + 1, variant)", False),
        (SCRIPT, "def main(", "def main((", False),
        ("dvc.yaml", "python -m stages.train_wrapper", "python -O -m stages.train_wrapper", False),
    ],
)
def test_a_stage_is_shipped_until_what_it_runs_changes(tiny, path, old, new, shipped):
    text = (tiny / path).read_text()
    assert old in text
    tiny.write(path, text.replace(old, new))
    with tiny.entered():
        assert is_shipped(Project.here(), TRAIN) == shipped
        assert is_shipped(Project.here(), EVALUATE)


def test_code_in_the_scripts_package_changes_every_stage(tiny):
    tiny.write("stages/__init__.py", "import os\n")
    with tiny.entered():
        assert not is_shipped(Project.here(), EVALUATE)


@pytest.mark.dvc
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its stages")
def test_evaluate_needs_no_torch_after_training_and_saw_none_of_its_state(tiny):
    tiny.append("project/zoo.py", LEAKS)
    tiny.set({"task.target": "project.zoo.Leaking"})
    tiny.dvc("repro", "train-wrapper@0")
    evaluate = ("python", "-X", "importtime", "-m", "stages.evaluate", "--seed", "0")
    assert " torch\n" not in tiny.run(*evaluate).stderr
    assert (tiny / "runs/eval/0/artifacts/trained-here.txt").read_text() == "False"
    assert " torch\n" in tiny.run(*evaluate).stderr
