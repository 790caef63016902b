"""Every command takes a variant as `wide`, and a run as `wide-1` or `HEAD:wide-1`."""

import json
import logging
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from expcore import Experiment, UserError
from expcore.cli.main import app
from expcore.commands.verify.rerun import Options, open_rerun
from expcore.plan.attempts import Attempt
from expcore.plan.inputs import all_inputs
from expcore.plan.project import Project
from expcore.plan.run_id import RunId
from tests import zoo
from tests.harness import Workspace


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    changes = {"seeds": [0, 1], "train.epochs": 1, "variants": {"wide": {"model": {"params": {"width": 16}}}}}
    space = Workspace.create(tmp_path_factory.mktemp("names") / "project", zoo.PROJECT | changes)
    space.stages()
    space.commit()
    return space


@pytest.fixture
def study(trained, tmp_path):
    space = trained.copy(tmp_path / "project")
    with space.entered():
        yield space


def expcore(*args):
    result = CliRunner().invoke(app, args, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def attempts(*names):
    return sorted(
        (row["variant"] or "base", row["seed"]) for row in json.loads(expcore("attempts", "--json", *names))
    )


def test_a_bare_variant_is_the_workspaces(study):
    named = expcore("compare", "workspace:base", "workspace:wide", "--json")
    assert expcore("compare", "base", "wide", "--json") == named
    with pytest.raises(UserError, match=r"wide-1 is one run.*Name workspace:wide"):
        expcore("table", "wide-1")
    with pytest.raises(UserError, match="Did you mean 'wide'"):
        expcore("table", "wdie")


def test_a_revision_keeps_a_name_that_a_variant_has_too(study, caplog):
    study.git("branch", "wide")
    with caplog.at_level(logging.WARNING, "expcore"):
        assert Experiment("wide").result.revision.variant == "base"
    assert "write workspace:wide" in caplog.text


@pytest.mark.parametrize("name", ["wide-1", "HEAD:wide-1"])
def test_a_run_is_loaded_and_verified_by_its_name(study, name):
    run = Experiment(name)
    assert (run.result.revision.variant, list(run.metrics()["seed"])) == ("wide", [1])
    with pytest.raises(UserError, match="has no seed 0"):
        run.load(0)
    with open_rerun(study.root, name, Options(None, {}, None, print)) as rerun:
        assert ([result.name for result in rerun.results], rerun.options.seeds) == (["HEAD:wide"], [1])


def test_a_run_is_exported_by_its_name(study):
    expcore("export", "wide-1")
    assert study.json("export/info.json")["seed"] == 1


def test_attempts_are_listed_and_removed_by_their_runs(study):
    for inputs in all_inputs(Project.here()).values():
        for run in inputs.project.runs:
            Attempt.of(inputs.plan, run).begin(inputs.plan, run, 1)
    assert attempts("wide") == [("wide", 0), ("wide", 1)]
    assert attempts("workspace:1") == attempts("base-1") == [("base", 1)]
    expcore("clean", "--yes", "wide-1", "0")
    assert attempts() == [("base", 1), ("wide", 0)]


def test_one_run_is_adopted_by_its_name(study):
    study.set({"train.epochs": 2})
    expcore("adopt", "wide-1")
    assert attempts() == [("wide", 1)]


@pytest.mark.parametrize(
    ("name", "runs"), [("wide", "wide-0, wide-1"), ("workspace:wide-1", "wide-1"), ("base-0", "0")]
)
def test_jobs_are_cancelled_by_their_runs(study, monkeypatch, name, runs):
    ids = map(RunId.parse, ["0", "1", "wide-0", "wide-1"])
    sent = [SimpleNamespace(task=SimpleNamespace(run=str(run), run_id=run)) for run in ids]
    monkeypatch.setattr("expcore.commands.cancel.sent_tasks", lambda submissions: sent)
    monkeypatch.setattr("expcore.commands.cancel.read_queue", dict)
    monkeypatch.setattr("expcore.commands.cancel.cancel", lambda tasks, queue: tasks)
    assert expcore("cancel", name).startswith(f"Cancelled run {runs}.")
