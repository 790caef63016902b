"""A study that the latest release made opens whole, and its project runs with no edit."""

import json

import pytest

import expcore
from expcore import UserError
from expcore.commands.export import export
from expcore.commands.ui.catalog import Catalog
from expcore.pipeline.prepare import prepare_run
from expcore.plan.trials import Sweep
from tests.release.conftest import committed_copy
from tests.results.fakes import run_command


def plans(space):
    paths = [space / "runs/plan.json", *space.root.glob("runs/plans/*/*")]
    return {path.relative_to(space.root).as_posix(): path.read_bytes() for path in paths}


def test_only_the_plan_whose_default_has_changed_is_new(study):
    before = plans(study)
    with study.entered():
        prepare_run()
    after = plans(study)
    assert [name for name in before if before[name] != after[name]] == ["runs/plans/averaged/plan.json"]
    study.set({"variants.averaged.train.ema.warmup": False})
    with study.entered():
        prepare_run()
    assert plans(study) == before


def test_a_stored_config_reads_as_the_values_that_it_ran_with(study):
    config = expcore.Run(study / "runs/variants/averaged/train/0", read_only=True).config
    with study.entered():
        result = expcore.Experiment("HEAD:averaged")
        assert len(result.examples()) == 2 * study.json("results/record.json")["sizes"]["test"]
    assert (config.train.ema.warmup, config.train.portable) == (False, False)
    assert (result.params["train.ema.warmup"], result.stale) == (False, [])


def test_results_under_the_old_default_are_stale_in_the_workspace(study):
    assert run_command(study.root, "table", "workspace").exit_code == 0
    with pytest.raises(
        UserError, match=r"averaged are stale \(train\.ema\.warmup: false -> true, a new default"
    ):
        run_command(study.root, "table")


def test_a_killed_attempt_never_continues_under_a_new_default(latest, tmp_path):
    killed = committed_copy(latest / "killed", tmp_path)
    killed.set({"seeds": [0], "train.ema": {"decay": 0.8}})
    killed.stages()
    assert killed.starts() == [0]
    assert [row["step"] for row in killed.attempts()] == [14]


def test_its_sweep_and_its_export_open(study):
    with study.entered():
        trials = Sweep.named("lr").trials()
        (listed,) = Catalog(study.root).table()["sweeps"]
        assert "weights.safetensors" in export("workspace", 0, study / "export", onnx=False)
    assert [(each.state, each.value > 0) for each in trials] == [("complete", True)] * 2
    assert [each["params"] for each in listed["trials"]] == [each.params for each in trials]


@pytest.mark.parametrize("options", [[], ["--quick"]])
def test_verify_names_the_release_that_a_changed_default_needs(study, options):
    with pytest.raises(UserError, match=r"train\.ema\.warmup has changed\. Install expcore 0\.1\.0"):
        run_command(study.root, "verify", *options)


@pytest.mark.dvc
def test_expcore_repro_retrains_what_a_new_default_changes_and_nothing_else(study):
    before = study.json("runs/train/0/provenance.json")
    study.expcore("repro")
    assert study.json("runs/train/0/provenance.json") == before
    assert study.json("results/variants/averaged/record.json")["params"]["train.ema.warmup"] is True
    assert json.loads(study.dvc("status", "--json").stdout) == {}
    assert "expcore: 0.1.0 -> 0.2.0" in (study / "results/report.md").read_text().replace("&gt;", ">")
