"""The live page in Chromium, and the data that it is served."""

import base64
import io
import re
from contextlib import chdir
from html import unescape

import numpy as np
import optuna
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

from expcore import Experiment, save_images
from expcore.commands.attempts import clean
from expcore.commands.ui.catalog import Catalog
from expcore.pipeline.prepare import prepare_run
from expcore.pipeline.run import planned_run
from expcore.plan.run_id import EVALUATE, TRAIN, RunId
from expcore.results.report import write_report
from tests.harness import wait_for
from tests.results.fakes import run_command

pytestmark = pytest.mark.dvc


def row_of(page, name):
    return page.locator(f'tr[data-name="{name}"]')


def plot_of(page, title):
    return page.locator(".plot").filter(has=page.locator(f'svg[aria-label="{title}"]'))


def point_at(page, plot, share):
    """Move the pointer to this share of a chart's x axis."""
    box = plot.locator(".area").bounding_box()
    page.mouse.move(box["x"] + share * box["width"], box["y"] + 40)


def shows_the_end(log):
    return log.evaluate(
        "log => log.scrollTop > 0 && log.scrollTop + log.clientHeight >= log.scrollHeight - 2"
    )


def test_a_row_stays_from_the_queue_to_its_end(site):
    for statuses in site.queue_statuses.values():
        assert (statuses[0], statuses[-1]) == ("queued", "failed")
        assert set(statuses) <= {"queued", "running", "failed"}
    assert "running" in site.queue_statuses["broken"]


@pytest.mark.parametrize(
    ("name", "where", "reason", "setting"),
    [
        ("broken", "seed 0 failed in evaluate", "in artifacts", "project.zoo.Broken"),
        ("fp8", "failed in prepare-run", "train.precision must be", "fp8"),
        ("lost", "failed in prepare-run", "No such file or directory: 'data/none.csv'", "data/none.csv"),
    ],
)
def test_a_failure_in_the_queue_opens_on_its_reason_and_has_its_params(
    site, page, name, where, reason, setting
):
    page.goto(f"{site.url}#")
    expect(row_of(page, name).locator(".status")).to_have_text("failed")
    expect(row_of(page, name).locator("td").filter(has_text=setting).last).to_have_text(setting)
    row_of(page, name).get_by_role("button", name=where, exact=True).click()
    expect(page.locator("#heading .error")).to_contain_text(where)
    expect(page.locator("#logs pre").first).to_contain_text(reason)
    expect(page.locator("#logs pre").last).to_contain_text("ERROR: failed to reproduce")
    assert site.rows()[name]["updated"] is not None  # It is sorted by when it failed.


def test_it_follows_a_seed_through_a_crash_a_resume_and_a_kill(tiny, serve, page, monkeypatch):
    tiny.set({"seeds": [0, 1], "runtime.checkpoint_steps": 1})
    site = serve(tiny)
    page.goto(site.url)
    expect(page.locator("#empty")).to_contain_text("dvc repro")
    with monkeypatch.context() as patch, pytest.raises(Exception, match="tripped"):
        patch.setenv("ZOO_TRIP", "loss:4:raise")
        patch.setenv("ZOO_SEED", "1")
        tiny.stages()
    row, log = row_of(page, "workspace"), page.locator("#logs pre").first
    row.get_by_role("button", name="seed 1 failed in train-wrapper").click()
    expect(log).to_contain_text(re.compile(r"Run 1 on cpu.*Tripped: tripped at loss:4\s*$", re.DOTALL))
    assert shows_the_end(log)
    page.get_by_role("button", name="seed 0", exact=False).last.click()
    expect(log).to_contain_text("Trained 18 steps")
    expect(page.locator("#heading .error")).to_have_count(0)

    def ends():
        lines = site.get("curves", row="workspace")["metrics"]["train/loss"]
        return [(line["label"], line["dashed"], line["step"][-1]) for line in lines]

    assert ends() == [("seed 0", False, 18), ("seed 1", True, 4)]
    training = tiny.start_until("loss:8", "dvc", "repro", env={"ZOO_SEED": "1"})
    page.get_by_role("button", name="Curves").click()
    expect(row).to_contain_text("running72%, seed 1 at 8/18")
    expect(plot_of(page, "train/loss").locator(".trace.dashed")).to_have_count(1)
    assert ends() == [("seed 0", False, 18), ("seed 1", True, 8)]
    kept = tiny.json("runs/train/0/provenance.json")["best"]["value"]
    assert site.rows()["workspace"]["metrics"]["val/loss"] == kept

    training.trainer.kill()
    training.wait()
    row.get_by_role("button", name="seed 1 failed in train-wrapper").click()
    expect(page.locator("#heading .error")).to_contain_text("killed by signal 9")
    with tiny.entered():  # A kill of the whole job leaves no note.
        clean([], dry_run=False, confirm=lambda: False, say=print)
    assert "ended without a word" in site.rows()["workspace"]["failures"][0]["message"]

    link = page.url
    tiny.kill(site.process)
    assert serve(tiny).url == site.url
    page.goto("about:blank")
    page.goto(link)
    expect(page.locator("#heading .error")).to_contain_text("seed 1 failed")


def test_a_studys_graph_follows_a_failed_evaluation_and_its_repair(tiny):
    broken = (
        "\nclass Broken(Classifier):\n    def artifacts(self, directory):\n        raise KeyError('none')\n"
    )
    tiny.append("project/zoo.py", broken)
    tiny.set(
        {"variants": {"tuned": {"train": {"init": {"from": "base"}}}, "other": {"train": {"epochs": 1}}}}
    )

    def graph():
        with chdir(tiny.root):
            nodes = Catalog(tiny.root).answer("/api/study", {"name": ["workspace"]})
        return [node["status"] for node in nodes]

    assert graph() == ["not run"] * 3
    tiny.set({"task.target": "project.zoo.Broken"})
    with pytest.raises(KeyError):
        tiny.stages()
    assert tiny.page_rows()["workspace"]["failures"] == [
        {"stage": "evaluate", "seed": 0, "message": "KeyError: 'none'"}
    ]
    assert graph()[:2] == ["failed", "blocked"]

    tiny.set({"task.target": "project.zoo.Classifier"})
    tiny.stages()
    assert graph() == ["finished"] * 3
    tiny.set({"evaluate.batch_size": 5})
    with tiny.entered():
        prepare_run()
        with planned_run(RunId(seed=0), EVALUATE).attempt.held():
            assert graph() == ["running", "waiting", "waiting"]
    tiny.set({"evaluate.batch_size": 256, "train.epochs": 2})
    assert graph() == ["stale", "stale", "finished"]

    with tiny.entered():
        prepare_run()
        run = planned_run(RunId(seed=0), TRAIN)
        with run.attempt.held():
            run.attempt.begin(run.inputs.plan, run.id, 1, [0])
            assert graph() == ["running", "waiting", "finished"]


def test_the_graph_is_drawn_with_each_child_after_its_parent(site, page):
    page.goto(f"{site.url}#tab=study")
    expect(page.locator(".edge title")).to_have_text(["tuned builds on base, by train.init.from"])
    base, tuned = (page.locator(".node", has_text=name).bounding_box() for name in ("base", "tuned"))
    assert base["x"] + base["width"] < tuned["x"]
    expect(page.locator(".node .finished")).to_have_count(5)


def test_a_smoothed_value_is_the_same_after_a_zoom_with_the_raw_line_behind(site, page):
    page.goto(f"{site.url}#row=workspace&smooth=0.9")
    plot, tooltip = plot_of(page, "train/loss"), page.locator("#tooltip")
    losses = [pd.read_csv(site.space / f"runs/train/{seed}/history.csv")["train/loss"] for seed in (0, 1)]
    mean = sum(losses) / 2
    expected = f"{mean.ewm(alpha=0.1).mean()[13]:.4g}raw {mean[13]:.4g}step 14"
    expect(plot.locator(".raw")).to_have_count(1)
    point_at(page, plot, 13 / 17)
    expect(tooltip).to_have_text(f"workspace, mean of 2{expected}")
    point_at(page, plot, 11 / 17)
    page.mouse.down()
    point_at(page, plot, 15 / 17)
    page.mouse.up()
    expect(plot.locator("text.x").first).to_have_text(re.compile("^12"))
    point_at(page, plot, 0.5)
    expect(tooltip).to_contain_text(expected)
    plot.dblclick()
    expect(page).not_to_have_url(re.compile("from="))


def test_a_tooltip_gives_each_values_own_step(site, page):
    page.goto(f"{site.url}#row=workspace&row=workspace:slow")
    expect(plot_of(page, "val/loss").locator(".trace")).to_have_count(2)
    point_at(page, plot_of(page, "val/loss"), 6 / 13)
    assert sorted(page.locator("#tooltip td:last-child").all_inner_texts()) == ["step 10", "step 12"]


def test_a_constant_rate_has_an_axis_of_its_own_size(site, page):
    page.goto(f"{site.url}#row=workspace&metric=lr")
    expect(page.locator("#charts .card")).to_have_count(1)
    expect(plot_of(page, "lr").locator("text.y").first).to_be_visible()
    ticks = [float(tick) for tick in plot_of(page, "lr").locator("text.y").all_text_contents()]
    assert 0.004 < min(ticks) < 0.005 < max(ticks) < 0.006


def test_curves_go_by_steps_epochs_or_time(site):
    def line(**query):
        return site.get("curves", row=["workspace", "gone"], **query)["metrics"]["val/loss"][0]

    assert (line()["x"], line(x="epoch")["x"]) == ([6, 12, 18], [1, 2, 3])
    seconds = line(x="time", singly=1)["x"]
    assert (
        0 < seconds[0] < seconds[1] < seconds[2] < site.space.json("runs/train/0/provenance.json")["seconds"]
    )
    # No cache has HEAD's runs, so it has only git's mean curves, which have no times.
    assert site.get("curves", row="HEAD", x="epoch")["metrics"]["val/loss"][0]["x"] == [1, 2, 3]
    assert site.get("curves", row="HEAD", x="time") == {"metrics": {}, "left_out": ["HEAD"]}


def test_a_chart_can_be_found_enlarged_and_put_on_another_axis_and_back_undoes_each(site, page):
    page.goto(f"{site.url}#row=workspace")
    titles, plot = page.locator("#charts h2"), plot_of(page, "val/accuracy")
    expect(titles.filter(has_text=site.markup)).to_have_count(2)
    count = titles.count()
    page.get_by_label("Search the metrics").press_sequentially("val acc")
    expect(titles).to_have_count(1)
    page.get_by_label("Enlarge val/accuracy").click()
    wait_for(lambda: plot.locator(".area").bounding_box()["width"] > 1000)
    page.select_option("#x", "epoch")
    expect(plot.locator(".title")).to_have_text("epoch")
    page.go_back()
    expect(plot.locator(".title")).to_have_text("step")
    page.go_back()
    expect(page.locator(".large")).to_have_count(0)
    page.go_back()
    expect(titles).to_have_count(count)


def test_a_run_keeps_its_colour(site, page):
    page.goto(f"{site.url}#row=workspace&row=workspace:slow")
    traces = plot_of(page, "train/loss").locator(".trace")
    expect(traces).to_have_count(2)
    first, second = (trace.get_attribute("stroke") for trace in traces.all())
    assert first != second
    page.get_by_label("Select workspace", exact=True).click()
    page.reload()
    expect(traces).to_have_count(1)
    expect(traces).to_have_attribute("stroke", second)


def test_the_tables_columns_and_height_are_chosen_and_kept_in_the_link(site, page):
    page.goto(f"{site.url}#")
    page.get_by_text("Columns").click()
    page.get_by_role("checkbox", name="val/f1").uncheck()
    page.get_by_label("train.micro_batches").check()
    page.locator("h1").click()
    page.locator("#splitter").hover()
    page.mouse.down()
    page.mouse.move(600, 600, steps=2)
    page.mouse.up()
    page.reload()
    expect(page.get_by_title("Sort by train.micro_batches")).to_have_count(1)
    expect(page.get_by_title("Sort by val/f1")).to_have_count(0)
    assert page.locator("#splitter").bounding_box()["y"] == pytest.approx(595, abs=3)


def test_the_filter_compares_numbers_as_numbers(site, page):
    page.goto(f"{site.url}#")
    for words, names in {
        "lr=0.01": ["workspace:slow"],
        "lr=5e-3 path=digits": ["workspace"],
        "lr > 0.01": ["workspace:tuned"],
        "micro_batches=1.0 batch_size!=8": ["workspace:slow"],
    }.items():
        page.fill("#filter", f"workspace {words}")
        expect(page.locator("#runs td:first-child")).to_have_text(names)


def test_compare_shows_all_that_the_command_says_and_names_what_it_left_out(site, page):
    def words(text):
        return re.sub(r"\s+", "", text)

    names = ["HEAD", "HEAD:slow", "HEAD:tuned"]
    said = run_command(site.space.root, "compare", *names).stdout
    page.goto(f"{site.url}#tab=compare&row=HEAD&row=broken&row=HEAD:slow&row=HEAD:tuned")
    expect(page.locator("#compare .warning")).to_have_text(
        "broken is left out. It has no results, and is marked failed."
    )
    assert words("".join(page.locator("#compare .card").all_inner_texts())) == words(said)
    page.get_by_label("Base").select_option("HEAD:slow")
    expect(page.locator("#compare")).to_contain_text("HEAD against HEAD:slow")
    page.goto(f"{site.url}#tab=compare&row=HEAD")
    expect(page.locator("#compare")).to_contain_text("5 results by val/loss")


@pytest.mark.parametrize(
    "view", ["tab=compare&row=HEAD&row=HEAD:slow", "tab=run&run=workspace:rows", "tab=sweeps"]
)
def test_at_700_pixels_no_number_breaks(site, page, view):
    page.set_viewport_size({"width": 700, "height": 900})
    page.goto(f"{site.url}#{view}")
    expect(page.locator("#panel section:visible .card table").last).to_be_visible()
    broken = """() => {
      const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), found = [];
      const numbers = /-?\\d+\\.\\d+(e[-+]\\d+)?/g;
      while (texts.nextNode()) for (const number of texts.currentNode.data.matchAll(numbers)) {
        const range = new Range();
        range.setStart(texts.currentNode, number.index);
        range.setEnd(texts.currentNode, number.index + number[0].length);
        if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) found.push(number[0]);
      }
      return [found, document.documentElement.scrollWidth];
    }"""
    assert page.evaluate(broken) == [[], 700]


def test_a_sweep_names_its_best_trial_and_shows_failed_ones_at_their_params(site, page):
    page.goto(f"{site.url}#tab=sweeps")
    expect(page.locator("p.best")).to_contain_text(
        "The best is lr-0, with val/loss 1 at optimizer.params.lr=0.00015"
    )
    plot = plot_of(page, "lr: val/loss by optimizer.params.lr")
    expect(plot.locator(".dot.failed")).to_have_count(3)
    places = [dot.bounding_box()["x"] for dot in plot.locator(".dot").all()]
    assert np.diff(places) == pytest.approx([places[1] - places[0]] * 14, abs=0.5)
    expect(page.locator(".shares td:first-child")).to_have_text(["optimizer.params.lr", "train.batch_size"])
    plot.locator(".dot.failed").last.click()
    expect(page.locator("#heading")).to_contain_text(re.compile("lr-14.*failed: NaN."))


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_the_importances_are_optunas(site):
    space = {
        "optimizer.params.lr": optuna.distributions.FloatDistribution(1e-4, 10, log=True),
        "train.batch_size": optuna.distributions.CategoricalDistribution([8, 16]),
    }
    study = optuna.create_study()
    for trial in site.get("table")["sweeps"][0]["trials"][:12]:
        study.add_trial(
            optuna.create_trial(params=trial["params"], distributions=space, value=trial["value"])
        )
    expected = optuna.importance.get_param_importances(
        study, evaluator=optuna.importance.PedAnovaImportanceEvaluator()
    )
    assert site.get("importances", name="lr")["shares"] == pytest.approx(expected)


def worst_of(site, name):
    with site.space.entered():
        write_report(site.space.root, [name], report := site.space.root.with_name("report.html"))
        return Experiment(name).examples("test").query("mistake == 1").iloc[0], unescape(report.read_text())


def test_a_mistake_shows_its_picture_and_its_file(site, page):
    worst, report = worst_of(site, "workspace:pictures")
    stored = np.asarray(Image.open(site.space / worst.file))
    assert worst.file.startswith(f"data/pictures/{worst.target_name}/")
    assert {worst.target_name, worst.prediction_name} == {"cat", "dog"}
    assert np.array_equal(worst.picture, stored)
    page.goto(f"{site.url}#tab=run&run=workspace:pictures")
    shown = page.locator("#mistakes .card", has_text="on test, by the confidence").locator("figure").first
    expect(shown).to_contain_text(
        f"{worst.file}target {worst.target_name} prediction {worst.prediction_name}"
    )
    source = shown.locator("img").get_attribute("src")
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))), stored)
    assert source in report
    assert worst.file in report


def test_a_mistake_shows_its_row_and_its_number(site, page):
    worst, report = worst_of(site, "workspace:rows")
    size, age, pet = (site.space / "data/pets.csv").read_text().splitlines()[worst.row - 1].split(",")
    assert (worst.cells, worst.target_name) == ({"size": size, "age": age, "pet": pet}, pet)
    page.goto(f"{site.url}#tab=run&run=workspace:rows")
    shown = page.locator("#mistakes .card", has_text="on test, by the loss").locator("figure").first
    expect(shown).to_contain_text(f"data/pets.csv, row {worst.row}target {pet}")
    expect(shown).to_contain_text(f"size={size} age={age}")
    assert f"data/pets.csv, row {worst.row}" in report
    assert f"size={size}" in report


def test_a_users_text_stays_text_and_logged_images_are_shown(site, page):
    page.goto(f"{site.url}#tab=run&run=workspace")
    expect(page.locator("#logs pre").first).to_contain_text(site.markup)
    wait_for(lambda: page.evaluate("document.querySelector('#images img')?.naturalWidth") == 18)
    assert page.title().endswith("expcore")


def test_it_serves_only_whoever_has_the_token_and_only_the_runs(site, tmp_path):
    assert site.url.startswith("http://127.0.0.1:")
    for path in ("/", "/page.js", "/api/table"):
        asked = (
            site.request(path),
            site.request(path, token="é"),
            site.request(path, host="localhost.example.com"),
        )
        assert [status for status, _ in asked] == [200, 403, 403]
    assert site.request("/../params.yaml")[0] == 404
    save_images(tmp_path / "private.png", np.zeros((2, 2)))
    (site.space / "runs/train/1/images/link.png").symlink_to(tmp_path / "private.png")
    run, own = {"row": "workspace", "seed": 1}, "train/images/samples/step-000000002.png"
    assert site.get("run", **run)["images"] == {"samples": [own]}
    assert site.get("image", **run, name=own).startswith(b"\x89PNG")
    for name in ("train/images/link.png", "train/../../../../private.png", "train/model.safetensors"):
        assert site.request("/api/image", **run, name=name)[0] == 404
    assert not re.search(r"\| +torch$", site.process.log.read_text(), re.MULTILINE)
