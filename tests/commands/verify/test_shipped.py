import json

import pytest

from expcore.commands.verify.findings import Tolerances, changed_scores
from expcore.results.summary import RECORD, SEEDS, parse_summary
from tests.harness import Workspace

pytestmark = pytest.mark.dvc


def test_default_tolerances_pass_another_cpu_and_catch_a_tenth_of_the_learning_rate(tmp_path):
    project = Workspace.create(tmp_path / "digits", {"seeds": [2], "train.device": "cpu"})

    def results():
        project.stages()
        return parse_summary((project / SEEDS).read_bytes(), (project / RECORD).read_bytes(), "workspace")

    shipped = results()
    project.commit()
    summary, other_cpu = tmp_path / "summary.md", {"ATEN_CPU_CAPABILITY": "default"}
    answer = json.loads(project.expcore("verify", "--json", "--summary", summary, env=other_cpu).stdout)
    assert answer["stale"] == ["dvc.lock is not committed"]
    if shipped.run(2).environment["cpu_capability"].startswith("AVX"):
        assert answer["verdict"] == "within tolerance"
        assert [change["name"] for change in answer["environment"]] == [
            "cpu_capability",
            "ATEN_CPU_CAPABILITY",
        ]
        assert "train.portable: true" in summary.read_text()

    project.set({"optimizer.params.lr": shipped.record.params["optimizer.params.lr"] / 10})
    beyond = {
        each.metric for each in changed_scores(shipped, results(), [2], Tolerances()) if not each.within
    }
    assert {"val/loss", "test/loss"} <= beyond


def test_a_small_move_that_changed_params_explain_is_a_difference(tiny):
    tiny.stages()
    tiny.set({"optimizer.params.lr": 0.052})
    tiny.commit()
    answer = json.loads(tiny.expcore("verify", "--json", code=1).stdout)
    assert all(abs(each["rerun"] / each["committed"] - 1) < 0.25 for each in answer["differences"])
