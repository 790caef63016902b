"""Results that were made under other variables or package versions get no verdict."""

import json
import sys

import pytest

from expcore import UserError
from expcore.pipeline.evaluate import evaluate_seed
from tests.plan.test_attempts import stop_after
from tests.results.fakes import run_command

MODEL = """
import os
from os import getenv

from project import zoo

WIDTH = int(os.environ.get("NET_" + "WIDTH", 8))


def network(unused=0, login=None):
    getenv("NET_TOKEN"), "NET_UNSET" in os.environ, os.environ.get("SLURM_JOB_ID"), dict(os.environ)
    os.environ.setdefault("NET_OWN", "a"), os.environ["NET_OWN"]
    return zoo.network(width=WIDTH)
"""
SECRET = "made-up-value-123"


@pytest.fixture
def space(tiny, monkeypatch):
    monkeypatch.delenv("NET_OWN", raising=False)
    monkeypatch.setattr("os.putenv", lambda name, value: None)
    monkeypatch.setattr("os.unsetenv", lambda name: None)  # Otherwise `patch.dict` would lose PATH for good.
    monkeypatch.setenv("NET_OWN", "b")
    tiny.write("project/own.py", MODEL)
    tiny.set({"model": {"target": "project.own.network"}, "seeds": [0, 1]})
    return tiny


def verdicts(space, *options):
    answer = json.loads(run_command(space.root, "compare", "HEAD", "workspace", "--json", *options).stdout)
    return answer["comparisons"], " ".join(answer["warnings"])


def test_each_variable_that_the_code_reads_is_recorded_and_a_secret_is_hashed(space, monkeypatch):
    for name, value in {
        "NET_WIDTH": "5",
        "NET_TOKEN": SECRET,
        "SLURM_JOB_ID": "7",
        "NET_LOGIN": "me",
    }.items():
        monkeypatch.setenv(name, value)
    space.append(
        "stages/train_wrapper.py", "def later():\n    import os\n    return os.environ['NET_EARLY']\n"
    )
    space.set({"model.params.login": {"target": "os.getenv", "params": {"key": "NET_LOGIN"}}})
    space.stages()
    recorded = space.json("results/record.json")["runs"][0]["variables"]
    assert recorded.pop("NET_TOKEN")[0].startswith("hash:")
    unset = {"NET_EARLY": [None], "NET_UNSET": [None]}
    assert recorded == {"NET_LOGIN": ["me"], "NET_OWN": ["b"], "NET_WIDTH": ["5"], **unset}
    assert space.json("runs/train/0/provenance.json")["variables"]["SLURM_JOB_ID"] == ["7"]
    assert not [
        path for path in space.root.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]


def test_another_value_gets_no_verdict_without_anyway(space, monkeypatch):
    space.stages()
    space.commit()
    space.set({"optimizer.params.lr": 0.01})
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    space.stages()
    assert all(row["comparable"] for row in verdicts(space)[0])

    monkeypatch.setenv("NET_WIDTH", "5")
    space.stages()
    rows, _ = verdicts(space)
    assert {(row["comparable"], row["p"]) for row in rows} == {(False, None)}
    assert "NET_WIDTH: unset -> 5" in rows[0]["note"]
    assert "`dvc repro -f`" in rows[0]["note"]
    rows, warnings = verdicts(space, "--anyway")
    assert rows[0]["p"] is not None
    assert "Only --anyway" in warnings

    table = ["table", "HEAD", "workspace", "--rows", "data.path", "--columns", "name", "--format", "csv"]
    assert "*" not in run_command(space.root, *table).stdout
    assert " *" in (marked := run_command(space.root, *table, "--anyway").stdout)
    assert "NET_WIDTH" in marked


def test_a_resume_under_another_value_gets_no_verdict(space, monkeypatch):
    space.stages()
    space.commit()
    space.set({"optimizer.params.lr": 0.01})
    stop_after(space, 8)
    monkeypatch.setenv("NET_UNSET", "1")
    assert "more than one value of NET_UNSET" in space.stages()
    assert not any(row["comparable"] for row in verdicts(space)[0])


def test_weights_are_not_scored_under_another_value_than_they_were_trained_with(space, monkeypatch):
    monkeypatch.setenv("NET_UNSET", "1")
    space.stages()
    monkeypatch.setenv("NET_TOKEN", SECRET)
    with space.entered():
        evaluate_seed(0)
    monkeypatch.setenv("NET_UNSET", "2")
    with space.entered(), pytest.raises(UserError, match="Run 0 was trained with NET_UNSET=1"):
        evaluate_seed(0)


@pytest.mark.parametrize(("upgraded", "has_verdict"), [("layers", False), ("needed", False), ("idle", True)])
def test_only_a_package_that_the_run_used_takes_the_verdict_away(space, monkeypatch, upgraded, has_verdict):
    site = space.root.parent / "site-packages"
    for name in ("layers", "needed", "idle"):
        (site / f"{name}-1.0.dist-info").mkdir(parents=True)
        requires = "Requires-Dist: needed\nRequires-Dist: idle; extra == 'all'\n" * (name == "layers")
        (site / f"{name}-1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.0\n{requires}")
        (site / f"{name}.py").touch()
    monkeypatch.setattr(sys, "path", [*sys.path, str(site)])
    space.append("project/own.py", "def later():\n    import layers\n")
    space.stages()
    space.commit()
    (site / f"{upgraded}-1.0.dist-info").rename(site / f"{upgraded}-2.0.dist-info")
    space.set({"model.params.unused": 1})
    space.stages()
    rows, _ = verdicts(space)
    assert {row["comparable"] for row in rows} == {has_verdict}
    assert (f"{upgraded}: 1.0 -> 2.0" in rows[0]["note"]) != has_verdict


@pytest.mark.parametrize("folder", ["../lib", "lib"])
def test_a_package_on_the_import_path_counts_by_its_version(space, monkeypatch, folder):
    space.write(f"{folder}/extras-1.0.dist-info/METADATA", "Name: extras\nVersion: 1.0\n")
    space.write(f"{folder}/extras-1.0.dist-info/RECORD", "extras/__init__.py,,\nextras/part.py,,\n")
    space.write(f"{folder}/extras/__init__.py", "from extras import part\n")
    space.write(f"{folder}/extras/part.py", "SIZE = 1\n")
    space.write("../lib/loose.py", "SIZE = 2\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(space / folder), str(space / "../lib")])
    space.append("project/own.py", "import extras\nimport loose\n")
    space.stages()
    del sys.modules["extras"], sys.modules["extras.part"]
    run = space.json("results/record.json")["runs"][0]
    assert (run["packages"]["extras"], list(run["modules"])) == ("1.0", ["loose"])
