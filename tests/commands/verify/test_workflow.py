import shutil
import subprocess
from pathlib import Path

import pytest

from expcore.config.yaml12 import read_yaml
from tests.harness import Workspace
from tests.results.fakes import commit, new_repository, write_results

WORKFLOW = Path(__file__).parents[3] / ".github/workflows/reproduce.yml"


def test_actionlint_accepts_the_workflow():
    actionlint = shutil.which("actionlint") or pytest.skip("actionlint is not on PATH")
    done = subprocess.run([actionlint, str(WORKFLOW)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_pull_request_gets_its_comparison_with_the_base_branch(tmp_path):
    root, summary = new_repository(tmp_path), tmp_path / "summary.md"
    steps = read_yaml(WORKFLOW)["jobs"]["verify"]["steps"]
    script = next(step["run"] for step in steps if step.get("name") == "Compare with the base branch")
    commit(root)
    for accuracies in ([0.5, 0.52, 0.51], [0.9, 0.91, 0.93]):
        write_results(root, accuracies)
        commit(root)
        Workspace(root).run("bash", "-ec", script, env={"GITHUB_STEP_SUMMARY": str(summary)})
    assert summary.read_text().startswith(
        "There are no current results on both branches to compare.\n## HEAD against base-branch"
    )
    assert "| better |" in summary.read_text()
