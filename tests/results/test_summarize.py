import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from expcore.errors import UserError
from expcore.results.plots import MOST_POINTS, Point, chart, load_confusions, load_curves, read_curves
from expcore.results.revisions import WORKSPACE, Revision
from expcore.results.summary import parse_summary
from tests.results.fakes import PARAMS, git, history_of, summarize, write_results, write_seed

REPOSITORY = Path(__file__).parents[2]
MARKUP = "=x|</script><b>[a](b)\x1b"


def contents(root):
    files = (path for path in (root / "results").rglob("*") if path.is_file())
    return {path.relative_to(root / "results").as_posix(): path.read_bytes() for path in files}


def test_every_file_gives_the_same_metrics(tmp_path):
    for seed, value in [(4, 0.1 + 0.2), (1, 0.5)]:
        write_seed(tmp_path, seed, {"noisy": {"a/b": 1}, "test": {"accuracy": value}, "val": {"loss": 2}})
    table = summarize(tmp_path, [4, 1])
    files = contents(tmp_path)
    metrics = json.loads(files["metrics.json"])
    assert list(metrics) == ["val", "test", "noisy"]
    assert metrics["test"] == {"accuracy": pytest.approx({"mean": 0.4, "std": 0.02**0.5})}
    assert files["seeds.csv"].decode().splitlines() == [
        "seed,val/loss,test/accuracy,noisy/a/b",
        "4,2.0,0.30000000000000004,1.0",
        "1,2.0,0.5,1.0",
    ]
    assert "test/accuracy  0.4000  0.1414  [0, 1.000]" in table
    assert "| test/accuracy | 0.4000 | 0.1414 | [0, 1.000] |" in files["report.md"].decode()


def test_one_seed_has_no_interval_and_a_failed_seed_leaves_no_mean(tmp_path):
    assert "One seed gives no" in write_results(tmp_path, [0.9])
    assert json.loads(contents(tmp_path)["metrics.json"])["val"]["accuracy"] == {"mean": 0.9, "std": None}
    assert "no finite value for seed 1" in write_results(tmp_path, [0.9, None, 0.8])
    assert json.loads(contents(tmp_path)["metrics.json"])["val"]["accuracy"] == {"mean": None, "std": None}


def test_the_bytes_do_not_depend_on_when_where_or_how_often_a_run_started(tmp_path):
    write_results(tmp_path / "a", [0.9, 0.8], host="one", seconds=1, starts=[{"time": "1"}], git=None)
    starts = [{"time": "2"}, {"time": "3", "step": 1}]
    unstable = {"git": {"commit": "abc"}, "experiment": "x", "command": "y", "installed": {"z": "1"}}
    write_results(tmp_path / "b", [0.9, 0.8], host="two", seconds=9, starts=starts, **unstable)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_adopted_inputs_are_declared_and_secrets_are_not(tmp_path):
    adopted = [{"fingerprint": "f", "step": 7, "differences": ["train.epochs: 1 -> 2"]}]
    write_results(tmp_path, [0.9], adopted=adopted, config={"data": {"params": {"api_key": "hunter2"}}})
    files = contents(tmp_path)
    assert b"more than one version of the inputs" in files["report.md"]
    assert b"hunter2" not in b"".join(files.values())


def test_a_folder_of_many_inputs_has_one_digest(tmp_path):
    def recorded(last):
        inputs = {"project/a.py": "1", **{f"images/{index}": "2" for index in range(50)}, "images/z": last}
        write_results(tmp_path, [0.9], plan={"fingerprint": "f", "config": {}, "inputs": inputs, "data": "d"})
        return json.loads(contents(tmp_path)["record.json"])["inputs"]

    assert list(recorded("3")) == ["images/", "project/a.py"]
    assert recorded("3") != recorded("4")


def test_names_stay_text_in_every_format(tmp_path):
    confusion = {"val": {"labels": [MARKUP, "-1"], "counts": [[1, 0], [2, 0]]}}
    for seed in (0, 1):
        history = f"step,'{MARKUP}\n1,3\n"
        write_seed(tmp_path, seed, {"=s": {MARKUP: 1}}, history=history, confusion=confusion)
    assert "\x1b" not in summarize(tmp_path, [0, 1])
    files = contents(tmp_path)
    for name in ("seeds.csv", "plots/curves.csv", "plots/confusion.csv"):
        cells = [cell for row in csv.reader(files[name].decode().splitlines()) for cell in row]
        assert not any(cell.startswith(("=", "-")) for cell in cells)
    assert b"</script" not in files["plots/curves.csv"] + files["plots/confusion.csv"]
    assert rb"=x\|&lt;/script&gt;&lt;b&gt;[a]\(b)" in files["report.md"]
    assert "=x|</script><b>" in "".join(ElementTree.fromstring(files["curves.svg"]).itertext())
    assert list(parse_summary(files["seeds.csv"], None, "").scores) == [f"=s/{MARKUP}"]
    assert list(load_curves(tmp_path, Revision(WORKSPACE))) == [MARKUP]
    matrix = load_confusions(tmp_path, Revision(WORKSPACE))["val"]
    assert (matrix.labels, matrix.row("-1")) == ((MARKUP, "-1"), [4, 0])


def test_thinning_keeps_spikes_and_takes_histories_of_unequal_length(tmp_path):
    long, short = [1.0] * 20_000, [3.0] * 900
    long[12_345], long[777], long[15_000] = 50.0, -8.0, float("nan")
    for name, losses in [("long", long), ("short", short)]:
        (tmp_path / name).write_text(history_of(losses))
    points = read_curves([tmp_path / "short", tmp_path / "long"])["train/loss"]
    assert MOST_POINTS / 2 <= len(points) <= MOST_POINTS
    assert [point.step for point in points if point.high == 50] == [pytest.approx(12_346, abs=128)]
    assert min(point.low for point in points) == -8
    assert (points[0].mean, points[0].low, points[0].high, points[-1].mean) == (2, 1, 3, 1)


@pytest.mark.parametrize(
    "values", [[0.0], [5.0, 5.0], [1e-320, 1e308], [-1e308, 1e308], [0.0, 5e-324], [1e308], [1.0, 1.00001]]
)
def test_any_finite_values_can_be_drawn(values):
    svg = chart("x", {0: [Point(step, value, value, value) for step, value in enumerate(values)]})
    corners = ElementTree.fromstring(svg).find("{*}polyline").get("points").split()
    assert all(0 <= float(corner.split(",")[1]) <= 220 for corner in corners)


@pytest.mark.parametrize(
    ("seeds", "record", "message"),
    [
        (b"", None, "damaged"),
        (b"seed,a\n0,x\n", None, "damaged"),
        (b"seed,a\n0,1\n0,2\n", None, "damaged"),
        (b"seed,a\n0\n", None, "damaged"),
        (b"seed\n0\n", b'{"format": 1}', "damaged"),
        (b"seed\n0\n", b'{"format": 2}', "Upgrade expcore"),
    ],
)
def test_unreadable_results_are_named(seeds, record, message):
    with pytest.raises(UserError, match=f"in old .*{message}"):
        parse_summary(seeds, record, "old")


@pytest.mark.dvc
def test_a_run_with_nothing_to_show_writes_the_same_files_and_dvc_plots_them(tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "site"))
    full, bare = tmp_path / "full", tmp_path / "bare"
    write_results(full, [0.9, 0.8])
    write_seed(bare, 0, {}, history="step\n", best=None)
    assert "No split was scored" in summarize(bare, [0])
    assert contents(bare).keys() == contents(full).keys()

    git(bare, "init", "-q")
    for name in ("dvc.yaml", ".dvc/config"):
        (bare / name).parent.mkdir(exist_ok=True)
        shutil.copy(REPOSITORY / name, bare / name)
    (bare / "params.yaml").write_text(PARAMS)
    shutil.copytree(REPOSITORY / "stages", bare / "stages")
    done = subprocess.run([sys.executable, "-m", "dvc", "plots", "show"], cwd=bare, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert (bare / "dvc_plots/index.html").read_text().count("vegaEmbed(") == 2


def test_summarize_and_compare_import_nothing_heavy():
    modules = "expcore.results.writing, expcore.results.compare, expcore.cli.results"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "pandas", "scipy.stats", "matplotlib", "dvc"} & set(loaded)


@pytest.mark.parametrize("history", ["step,loss\n1,x\n", "step,loss\n1,2\n2", "loss\n1\n"])
def test_a_damaged_history_is_named(tmp_path, history):
    (tmp_path / "history.csv").write_text(history)
    with pytest.raises(UserError, match=r"history\.csv is missing or damaged"):
        read_curves([tmp_path / "history.csv"])
