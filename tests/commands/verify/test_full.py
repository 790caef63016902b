import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from expcore.errors import UserError
from tests.harness import REPOSITORY
from tests.results.fakes import PARAMS, commit, git, new_repository, run_command, save_experiment

pytestmark = pytest.mark.dvc

PIPELINE = """
stages:
  all:
    cmd: python -m toy_stage
    deps: [toy_stage.py, data]
    params: [seeds, train.epochs]
    outs: [runs/train, runs/eval, results: {cache: false}]
"""


def dvc(root, *args):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    extra = {"PATH": path, "PYTHONPATH": str(REPOSITORY), "DVC_SITE_CACHE_DIR": str(root.parents[1] / "site")}
    subprocess.run([sys.executable, "-m", "dvc", *args], cwd=root, env=os.environ | extra, check=True)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """Its data is tracked by DVC, beside other data that no stage needs and no cache has."""
    root = new_repository(tmp_path_factory.mktemp("toy"))
    shutil.copy(Path(__file__).with_name("toy_stage.py"), root)
    (root / "params.yaml").write_text(PARAMS)
    (root / ".dvc").mkdir()
    (root / ".dvc/.gitignore").write_text("/config.local\n/tmp\n/cache\n")
    (root / ".dvc/config").write_text(
        "[core]\nanalytics = false\ncheck_update = false\nremote = store\n"
        "['remote \"store\"']\nurl = ../../../store\n"
    )
    (root / "dvc.yaml").write_text(PIPELINE)
    (root / "data").mkdir()
    (root / "data/value.txt").write_text("0.9")
    dvc(root, "add", "data/value.txt")
    dvc(root, "repro")
    (root / "unused.dvc").write_text(f"outs: [{{md5: {'a' * 32}, hash: md5, path: unused}}]\n")
    commit(root)
    return root


@pytest.fixture
def root(template, tmp_path, monkeypatch):
    shutil.copytree(template.parent, tmp_path / template.parent.name)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    return tmp_path / template.parent.name / template.name


def verified(root, *args):
    result = run_command(root, "verify", "--json", *args)
    return result.exit_code, json.loads(result.stdout)


def snapshot(root):
    return {path: path.read_bytes() for path in root.parent.rglob("*") if path.is_file()}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_rerun_lists_the_numbers_of_a_paper_that_move_and_an_edited_number_fails(root, monkeypatch):
    (root / "main.tex").write_text(r"\input{expcore} \result{base}{val/accuracy}")
    (root / "params.yaml").unlink()  # The toy's results record other params, and would be stale.
    run_command(root, "paper", "main.tex")
    git(root, "checkout", "params.yaml")
    # The rerun ends at summarize, so it needs no TeX.
    stages = PIPELINE.replace("all:", "summarize:") + "  pdf: {cmd: exit 1, deps: [results]}\n"
    (root / "dvc.yaml").write_text(stages)
    commit(root)
    monkeypatch.setenv("SHIFT", "0.003")
    code, answer = verified(root)
    assert (code, answer["verdict"]) == (0, "within tolerance")
    assert "is 0.910 ± 0.010, and 0.911 ± 0.010 in the rerun" in answer["papers"][0]["notes"][1]

    edit(root / "expcore.tex", "0.910", "0.950")
    commit(root)
    done = run_command(root, "verify")
    assert done.exit_code == 1
    assert "is 0.910 ± 0.010 by the results, but not in expcore.tex" in done.stdout


def test_reruns_the_commit_and_neither_reads_nor_changes_the_workspace(root, tmp_path, monkeypatch):
    for name in ("toy_stage.py", "data/value.txt", "params.yaml"):
        (root / name).write_text("broken")
    for name in ("DVC_ROOT", "EXPCORE_STATE_DIR", "DVC_EXP_NAME"):
        monkeypatch.setenv(name, str(root))
    monkeypatch.setenv("GIT_INDEX_FILE", str(root.parent / ".git/index"))
    before = snapshot(root)
    code, answer = verified(root, "--exact", "--summary", str(tmp_path / "summary.md"))
    assert (code, answer["verdict"], answer["stale"], answer["seeds"]) == (0, "identical", [], [0, 1, 2])
    assert "identical" in (tmp_path / "summary.md").read_text()
    assert snapshot(root) == before
    assert list((tmp_path / "scratch").iterdir()) == []


def test_a_difference_names_the_metric_seed_step_and_environment(root, monkeypatch):
    monkeypatch.setenv("SHIFT", "0.05")
    result = run_command(root, "verify")
    assert result.exit_code == 1
    text = " ".join(result.stdout.split())
    assert "seeds.csv val/accuracy seed 1 0.91 0.96 +0.05" in text
    assert "metrics.json val/accuracy mean" in text
    assert "Seed 1: the history first departs at step 100 (train/loss 1.0, now 1.05)" in text
    assert "cpu plain 0.05" in text
    assert "Seed 0" not in text


def test_a_shallow_clone_gets_data_from_the_remote_and_the_step_from_the_trace(root, tmp_path, monkeypatch):
    edit(root / "params.yaml", "tolerances: {}", "tolerances: {accuracy: 0.06}")
    commit(root)
    dvc(root, "push", "data/value.txt.dvc")
    git(tmp_path, "clone", "-q", "--depth", "1", root.parent.as_uri(), "clone")
    monkeypatch.setenv("SHIFT", "0.05")
    code, answer = verified(tmp_path / "clone" / root.name, "--seeds", "1")
    assert (code, answer["verdict"], answer["seeds"]) == (0, "within tolerance", [1])
    [departure] = answer["departures"]
    assert 80 < departure["agrees_until"] < 100 <= departure["step"] < 120


def test_a_stale_lock_is_reported_and_fails_only_under_exact(root):
    edit(root / "toy_stage.py", "seeds = ", "seeds =  ")
    edit(root / "params.yaml", "epochs: ", "epochs: 1")
    save_experiment(root, "stale")
    code, answer = verified(root, "stale", "--exact")
    assert (code, answer["verdict"]) == (1, "identical")
    assert sorted(answer["stale"]) == ["all: params.yaml (train.epochs)", "all: toy_stage.py"]


@pytest.mark.parametrize(
    ("other_cpu", "edited", "verdict"), [(1, 0, "within tolerance"), (0, 1, "differs"), (1, 1, "differs")]
)
def test_a_tolerance_is_only_for_what_the_environment_explains(root, monkeypatch, other_cpu, edited, verdict):
    if other_cpu:
        monkeypatch.setenv("SHIFT", "0.001")
    if edited:
        edit(root / "toy_stage.py", "seed / 100", "seed / 100 + 0.001")
        edit(root / "toy_stage.py", "        history=", "        data='edited',\n        history=")
        commit(root)
    answer = verified(root)[1]
    assert (answer["verdict"], answer["causes"]["edits"]) == (verdict, ["data"] * edited)


@pytest.mark.parametrize("outside", [False, True])
def test_data_that_neither_git_nor_dvc_stores_is_borrowed(root, tmp_path, outside):
    extra = root / "data/extra.txt"
    if outside:
        extra.symlink_to(os.path.relpath(tmp_path / "extra.txt", extra.parent))
    else:
        (root.parent / ".gitignore").write_text("extra.txt\n")
    extra.write_text("0.05")
    dvc(root, "repro")
    commit(root)
    code, answer = verified(root, "--exact")
    assert (code, answer["verdict"]) == (0, "identical")
    extra.write_text("0.06")
    code, answer = verified(root)
    assert (code, answer["stale"]) == (1, ["all: data"])


def test_an_edited_mean_is_caught_even_by_a_subset(root):
    edit(root / "results/metrics.json", '"mean": 0.91', '"mean": 0.99')
    commit(root)
    code, answer = verified(root, "--seeds", "0,2")
    assert code == 1
    assert [(each["file"], each["statistic"]) for each in answer["differences"]] == [
        ("results/metrics.json", "mean")
    ]


def test_a_failed_rerun_is_not_a_difference_and_shows_no_secret(root, monkeypatch):
    monkeypatch.setenv("FAIL", "cannot reach https://me:hunter2@example.invalid")
    result = run_command(root, "verify", catch=True)
    assert isinstance(result.exception, UserError)
    assert "The rerun failed" in str(result.exception)
    assert "cannot reach https://***@" in result.stderr


def test_a_revisions_images_reach_the_report_from_the_cache(root):
    shutil.rmtree(root / "runs")
    run_command(root, "report", "HEAD", "--anyway")  # The toy stage records other params than it has.
    assert 'alt="sample.png"' in (root / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("source", ["there", "gone", "needed"])
def test_imported_data_comes_from_the_cache_or_else_from_its_source(root, source):
    shelf = root.parents[1] / "shelf"
    shelf.mkdir()
    (shelf / "more.txt").write_text("0.01")
    git(shelf, "init", "-q")
    commit(shelf)
    dvc(root, "import", "../../shelf", "more.txt", "-o", "data/more.txt")
    dvc(root, "repro")
    commit(root)
    (root / "data/more.txt").unlink()
    if source != "there":
        shutil.rmtree(shelf if source == "gone" else root / ".dvc/cache")
    code, outcome = verified(root)
    assert (code, outcome["verdict"]) == (0, "identical")


def test_data_that_is_nowhere(root):
    shutil.rmtree(root / ".dvc/cache")
    assert verified(root)[1]["borrowed"] == [{"path": "data", "copied": True, "as_recorded": True}]
    (root / "data/value.txt").unlink()
    with pytest.raises(UserError, match=r"value\.txt\.dvc is in neither the cache nor the remote"):
        verified(root)


def test_an_unforeseen_failure_exits_with_2(root, tmp_path):
    (tmp_path / "scratch").rmdir()
    assert run_command(root, "verify").exit_code == 2


def test_sigterm_ends_the_stage_and_removes_the_checkout(root, tmp_path):
    marker = tmp_path / "pid"
    environment = os.environ | {"HANG": str(marker), "TMPDIR": str(tmp_path / "scratch")}
    command = [sys.executable, "-c", "from expcore.cli.main import main; main()", "verify"]
    with subprocess.Popen(command, cwd=root, env=environment) as process:
        while process.poll() is None and not (marker.exists() and marker.read_text()):
            time.sleep(0.05)
        stage = psutil.Process(int(marker.read_text()))
        process.terminate()
        assert process.wait() == 2
    _, alive = psutil.wait_procs([stage], timeout=5)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    assert list((tmp_path / "scratch").iterdir()) == []


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["workspace"], "needs a commit"),
        (["nothing"], "No commit or DVC experiment"),
        (["--seeds", "7"], "no results for seed 7"),
        (["--seeds", "a"], "whole numbers"),
        (["--tolerance", "accuracy=-1"], "at least 0"),
        (["--tolerance", "val/acuracy=1"], "Did you mean 'val/accuracy'"),
        (["--summary", "no/such/file"], "cannot write"),
    ],
)
def test_mistakes_are_found_before_anything_runs(root, args, message):
    with pytest.raises(UserError, match=message):
        verified(root, *args)
