"""A project that the release ran to its end opens whole."""

import csv
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import expcore
from tests.release.checks import (
    CLOSE,
    STATES,
    add_unknown_field,
    assert_history_starts_with,
    assert_loads,
    assert_same,
    history,
    run_module,
)


def scores(space):
    with (space / "results/seeds.csv").open() as file:
        return [{key: float(cell) for key, cell in row.items()} for row in csv.DictReader(file)]


def assert_results_as_stored(space, stored):
    """Today's record.json has other fields. The first release's report had no caveats or limits."""
    for path in filter(lambda path: path.is_file(), (stored / "finished/results").rglob("*")):
        today = space / path.relative_to(stored / "finished")
        if path.name == "record.json":
            assert_holds(json.loads(today.read_bytes()), json.loads(path.read_bytes()))
        elif path.name == "metrics.json":  # Its means and deviations can round differently on another CPU.
            assert_same(json.loads(today.read_bytes()), json.loads(path.read_bytes()), CLOSE)
        elif path.name == "report.md":
            assert "The initial weights make up" in today.read_text()
            assert (
                today.read_text().partition("## Each seed")[1:]
                == path.read_text().partition("## Each seed")[1:]
            )
        else:
            assert today.read_bytes() == path.read_bytes(), path.name


def assert_holds(actual, expected):
    if isinstance(expected, dict):
        for key in expected.keys() - {"means"}:
            assert_holds(actual[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_holds(*pair)
    else:
        assert actual == expected


def test_load_gives_the_selected_weights_and_their_stored_score(finished):
    with finished.entered():
        task = expcore.load("runs/train/0")
        data = expcore.data.table(finished / "data/homes.csv", label="heating")
    assert_same(task.state_dict(), load_file(finished / "runs/train/0/model.safetensors"))
    assert (task.step, task.training) == (12, False)
    assert task.data.info == finished.json("runs/train/0/task.json")["info"]
    loss = task.loss(torch.utils.data.default_collate(list(data.test)))
    assert loss.item() == pytest.approx(finished.json("runs/eval/0/metrics.json")["test"]["loss"], rel=1e-5)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_run_gives_its_config_history_and_every_state(stored, seed):
    folder = stored / f"finished/runs/train/{seed}"
    run = expcore.Run(folder, read_only=True)
    assert (run.seed, run.step, run.config.train.ema.decay) == (seed, 18, 0.8)
    assert run.history() == history(folder)
    assert [row["step"] for row in run.history()] == list(range(1, 19))
    assert assert_loads(folder, "last.pt", STATES) == 18


def test_summarize_writes_the_stored_results_from_the_stored_runs(finished, stored):
    shutil.rmtree(finished / "results")
    run_module(finished, "stages.summarize")
    assert_results_as_stored(finished, stored)


def test_evaluate_gives_the_stored_metrics_from_the_stored_weights(finished):
    names = ["runs/eval/1/metrics.json", "runs/eval/1/confusion.json"]
    expected = [finished.json(name) for name in names]
    shutil.rmtree(finished / "runs/eval/1")
    run_module(finished, "stages.prepare_run")
    run_module(finished, "stages.evaluate", "--seed", "1")
    assert_same([finished.json(name) for name in names], expected, CLOSE)


def test_compare_sets_the_stored_results_against_new_ones(finished):
    before = scores(finished)
    finished.set({"optimizer.params.lr": 0.01})
    finished.stages()
    output = json.loads(finished.expcore("compare", "HEAD", "workspace", "--json").stdout)
    assert list(output["params"]["workspace"]) == ["optimizer.params.lr"]
    expected = {
        metric: sum(new[metric] - old[metric] for old, new in zip(before, scores(finished), strict=True)) / 2
        for metric in before[0].keys() - {"seed"}
    }
    assert {row["metric"]: row["difference"] for row in output["comparisons"]} == pytest.approx(expected)


def test_report_shows_the_stored_metrics_params_and_provenance(finished):
    finished.expcore("report")
    page = (finished / "report.html").read_text(encoding="utf-8")
    provenance = finished.json("runs/train/0/provenance.json")
    assert f"{finished.json('results/metrics.json')['test']['loss']['mean']:.4g}" in page
    assert "project.frozen.PartlyFrozen" in page
    assert provenance["starts"][0]["time"] in page
    assert "<svg" in page


def test_adopt_trains_a_finished_run_for_longer(finished, stored):
    finished.set({"seeds": [0], "train.epochs": 4})
    run_module(finished, "expcore", "adopt")
    finished.stages()
    assert_history_starts_with(finished / "runs/train/0", stored / "finished/runs/train/0", 18)
    assert finished.starts() == [0, 18, 18]
    assert history(finished / "runs/train/0")[-1]["step"] == 24


def test_a_run_with_unknown_fields_opens_and_is_summarized(finished, stored):
    for name in ("run.json", "task.json", "provenance.json"):
        add_unknown_field(finished / "runs/train/0" / name)
    with finished.entered():
        task = expcore.load("runs/train/0")
    assert_same(task.state_dict(), load_file(finished / "runs/train/0/model.safetensors"))
    shutil.rmtree(finished / "results")
    run_module(finished, "stages.summarize")
    assert_results_as_stored(finished, stored)


def test_results_with_unknown_fields_are_compared(finished):
    add_unknown_field(finished / "results/record.json")
    output = json.loads(finished.expcore("compare", "HEAD", "workspace", "--json").stdout)
    assert [row["difference"] for row in output["comparisons"]] == [0] * 6
    assert not output["params"]["workspace"]


def test_the_fixtures_name_no_host_or_absolute_path(stored):
    records, logs = list(stored.rglob("provenance.json")), list(stored.rglob("train.log"))
    assert len(records) == len(logs) >= 5
    for path in records:
        assert set(re.findall(r'"host": "(.*)"', path.read_text())) == {"host"}
    for path in [*records, *logs]:
        assert not re.search(r"""[\s"']/\w""", path.read_text()), path


def test_verify_names_the_release_for_a_pipeline_that_this_one_cannot_run(finished):
    finished.write("dvc.yaml", (finished / "dvc.yaml").read_text().replace("train-variant:", "other:"))
    finished.commit()
    assert "Install expcore 0.1.0" in finished.expcore("verify", code=2).output
