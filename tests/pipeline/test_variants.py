import json
import re
import shutil

import pytest

import expcore
from expcore import UserError
from expcore.commands.adopt import adopt
from expcore.commands.check.command import check
from expcore.pipeline.evaluate import evaluate_seed
from expcore.pipeline.prepare import prepare_run
from expcore.pipeline.train import train_seed
from expcore.plan.inputs import read_plan
from tests import zoo
from tests.harness import Workspace

WIDE = {"model": {"params": {"width": 16}}}
SLOW = {"optimizer": {"params": {"lr": 0.001}}}


def ran(done):
    return sorted(re.findall(r"Running stage '(.*)':", done.output))


def stages_of(name):
    return [f"evaluate-variant@{name}-0", "prepare-run", "summarize", f"train-variant@{name}-0"]


def fingerprints(space):
    with space.entered():
        prepare_run()
    names = ["base", *(path.parent.name for path in space.root.glob("runs/plans/*/plan.json"))]
    return {name: read_plan(space.root, name).fingerprint for name in names}


def track(space, path):
    space.write(
        "dvc.yaml", (space / "dvc.yaml").read_text().replace("- ${code}\n", f"- ${{code}}\n      - {path}\n")
    )


@pytest.mark.dvc
def test_only_the_variant_that_changes_trains(tiny, tmp_path):
    tiny.dvc("cache", "dir", "--local", tmp_path / "cache")
    two_threads = {"train": {"threads": 2}}
    tiny.set({"variants": {"wide": WIDE, "threads": two_threads}})
    side_by_side = tiny.expcore("repro", "-j", "2").output
    assert "Starting run 0, wide-0, threads-0 (2 at a time)" in side_by_side
    assert "WARNING" not in side_by_side
    assert tiny.json("results/variants/threads/record.json")["runs"][0]["environment"]["threads"] == 2
    assert tiny.outcome() == tiny.uninterrupted()

    tiny.set({"variants": {"wide": WIDE}})
    assert ran(tiny.dvc("repro")) == ["prepare-run", "summarize"]
    for folder in ("results/variants", "runs/variants"):
        assert [path.name for path in (tiny / folder).glob("[!.]*")] == ["wide"]
    tiny.commit()

    trial = tiny.dvc("exp", "run", "--temp", "-n", "wider", "-S", "variants.wide.model.params.width=32")
    assert ran(trial) == stages_of("wide")
    answer = json.loads(tiny.expcore("compare", "HEAD:wide", "wider:wide", "--json").stdout)
    assert answer["params"] == {"wider:wide": {"model.params.width": [16, 32]}}
    with tiny.entered():
        assert expcore.Experiment("wider:wide").load().model[0].out_features == 32

    tiny.write("results/variants/wide/metrics.json", (tiny / "results/metrics.json").read_text())
    tiny.set({"runtime.verbosity": "warning"})
    tiny.commit()
    answer = json.loads(tiny.expcore("verify", "--json", code=1).stdout)
    assert (answer["verdict"], answer["variants"]["wide"]["other_weights"]) == ("differs", [])
    assert {each["file"] for each in answer["differences"]} == {"results/variants/wide/metrics.json"}
    assert answer["stale"] == ["summarize: results/variants"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    changes = {**zoo.PROJECT, "seeds": [0, 1], "variants": {"wide": WIDE, "slow": SLOW}}
    space = Workspace.create(tmp_path_factory.mktemp("study") / "p", changes)
    space.printed = space.stages()
    space.commit()
    return space


def test_a_variant_has_the_results_that_its_params_would_give_the_base(study, tmp_path):
    alone = Workspace.create(tmp_path / "p", {**zoo.PROJECT, "seeds": [0, 1], "model.params.width": 16})
    alone.stages()
    files = [path for path in (alone / "results").rglob("*.*") if path.name != ".gitkeep"]
    assert len(files) == 8
    for path in files:
        assert (
            study / "results/variants/wide" / path.relative_to(alone / "results")
        ).read_bytes() == path.read_bytes()


def test_the_summary_and_the_reports_put_the_variants_beside_the_base(study):
    for text in (study.printed, (study / "results/report.md").read_text().replace("|", "")):
        assert re.search(
            r"Variants: test/loss\s.*?\n *base .*\n *wide .*\n *slow .* (worse|inconclusive)", text, re.DOTALL
        )
    study.expcore("report")
    assert "workspace:slow against workspace" in (study / "report.html").read_text()


@pytest.mark.dvc
def test_verify_takes_one_variant_and_one_seed(study):
    done = study.expcore("verify", "HEAD:slow", "--seeds", "1", "--json")
    assert json.loads(done.stdout)["verdict"] == "identical"
    assert ran(done) == ["evaluate-variant@slow-1", "prepare-run", "train-variant@slow-1"]


def test_a_variant_resumes_exactly_and_is_adopted(study, tmp_path, monkeypatch):
    space = study.copy(tmp_path / "p", without=("runs", "results"))
    space.set({"runtime.checkpoint_steps": 4})
    with (
        space.entered(),
        monkeypatch.context() as tripping,
        pytest.raises(zoo.Tripped.__base__, match="tripped"),
    ):
        tripping.setenv("ZOO_TRIP", "loss:9:raise")
        prepare_run()
        train_seed(1, "wide")
    assert [(row["variant"], row["seed"], row["step"]) for row in space.attempts()] == [("wide", 1, 8)]
    space.stages()
    assert space.outcome() == study.outcome()

    space.set({"variants.wide.train": {"epochs": 4}})
    with space.entered():
        adopt([])
    assert [(row["variant"], row["step"]) for row in space.attempts()] == [("wide", 18)] * 2


def test_check_runs_each_variant(tiny):
    tiny.set({"variants": {"wide": WIDE, "odd": {"optimizer": {"params": {"betas": [2, 2]}}}}})
    said = []
    with tiny.entered():
        assert check(variant="wide", second_process=False, say=said.append) is None
        with pytest.raises(UserError, match="beta"):
            check(second_process=False, say=said.append)
    assert [line.strip() for line in said if "==" in line] == ["== wide", "== base", "== wide", "== odd"]


def test_other_data_is_refused_until_it_is_tracked_and_then_retrains_its_own_variant(tiny):
    tiny.write("data/first.csv", "a")
    tiny.set({"data.path": "data/first.csv"})
    alone = fingerprints(tiny)
    tiny.write("data/other.csv", "a")
    tiny.set({"variants": {"other": {"data": {"path": "data/other.csv"}}, "wide": WIDE}})
    with pytest.raises(UserError, match=r"variants\.other\.data\.path: .* Add `- data/other\.csv "):
        fingerprints(tiny)
    track(tiny, "data/other.csv")
    before = fingerprints(tiny)
    assert before["base"] == alone["base"]
    for path, changed in {"data/other.csv": ["other"], "data/first.csv": ["base", "wide"]}.items():
        tiny.append(path, "b")
        after = fingerprints(tiny)
        assert [name for name in ("base", "other", "wide") if before[name] != after[name]] == changed
        before = after


@pytest.mark.parametrize("named_in", ["params", "code"])
def test_data_that_the_base_names_too_stays_its_input(tiny, named_in):
    tiny.write("data/other.csv", "a")
    tiny.set({"variants": {"other": {"data": {"path": "data/other.csv"}}}})
    track(tiny, "data/other.csv")
    if named_in == "params":
        tiny.set({"data.params.weighted": "data/other.csv"})
    else:
        tiny.append("project/zoo.py", "EXTRA = Path('data') / 'other.csv'\n")
    before = fingerprints(tiny)
    tiny.append("data/other.csv", "b")
    assert fingerprints(tiny)["base"] != before["base"]


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"model": {"params": {"widht": 3}}}, r"variants\.v\.model\.params\.widht: .* Did you mean 'width'"),
        ({"model": {"target": "project.zoo.netwrok"}}, "Did you mean 'network'"),
        ({"model": {"target": "project.zo.network"}}, r"there is no project/zo\.py"),
        ({"model": {"target": "expcore.models.MLP", "params": {"hiden": 3}}}, "Did you mean 'hidden'"),
        ({"data": {"target": "expcore.data.table", "params": {"lable": "y"}}}, "Did you mean 'label'"),
        ({"optimizer": {"target": "troch.optim.SGD"}}, "there is no module 'troch'"),
        ({"train": {"batch_size": 0}}, r"variants\.v\.train\.batch_size"),
    ],
)
def test_a_slip_in_a_variant_is_found_before_any_training(tiny, variant, message):
    tiny.set({"variants": {"v": variant}})
    with pytest.raises(UserError, match=message):
        fingerprints(tiny)


def test_what_only_the_bases_evaluation_tracks_is_refused(tiny):
    tiny.set({"variants": {"wide": WIDE}})
    plan = "- runs/plans/base/evaluation.json\n"
    tiny.write("dvc.yaml", (tiny / "dvc.yaml").read_text().replace(plan, f"{plan}        - data/README.md\n"))
    with pytest.raises(UserError, match="Add it to the deps of evaluate-variant too"):
        fingerprints(tiny)


def test_an_evaluation_is_never_recorded_under_an_older_plan(study, tmp_path):
    space = study.copy(tmp_path / "p")
    space.set({"variants.wide.evaluate": {"batch_size": 3}})
    with space.entered(), pytest.raises(UserError, match="has changed since prepare-run"):
        evaluate_seed(0, "wide")
    assert not (space / "runs/plan.json").exists()


def test_the_last_variant_leaves_nothing_behind(study, tmp_path):
    space = study.copy(tmp_path / "p")
    space.set({"variants": {}})
    shutil.rmtree(space / "runs/train")
    assert "ariant" not in space.stages()
    assert [path.name for path in space.root.glob("r*/variants/*")] == [".gitkeep"] * 2
