"""One project, one `expcore ui` and one Chromium, which the page's tests share and leave as they are."""

import http.client
import json
import re
import shutil
import sys
import time
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest
from PIL import Image

from expcore.dvc.internals import queued_experiments
from expcore.plan.trials import Sweep, SweepRecord, Trial
from tests import zoo
from tests.harness import Workspace, wait_for

TASKS = """
class Noisy(Classifier):
    def loss(self, batch):
        if self.training and self.step == 1:
            self.run.log.info("%s", MARKUP)
            self.run.log_images("samples", torch.rand(4, 1, 8, 8))
        return {"loss": super().loss(batch), MARKUP: 1.0}


class Broken(Classifier):
    def artifacts(self, directory):
        raise KeyError("no samples")


def flat(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))
"""
MARKUP = "<img src=x onerror=document.title=1><b>%{x}</b>"
VARIANTS = {
    "slow": {"optimizer": {"params": {"lr": 0.01}}, "train": {"batch_size": 9}},
    "tuned": {"optimizer": {"params": {"lr": 0.01398}}, "train": {"init": {"from": "base"}}},
    "pictures": {
        "seeds": [0],
        "data": {"path": "data/pictures", "target": "expcore.data.images"},
        "model": {"target": "project.zoo.flat", "params": {"inputs": 16, "outputs": 2}},
    },
    "rows": {
        "seeds": [0],
        "data": {"path": "data/pets.csv", "target": "expcore.data.table", "params": {"label": "pet"}},
        "model": {"target": "project.zoo.flat", "params": {"inputs": 2, "outputs": 2}},
        "task": {"target": "expcore.tasks.Classification"},
    },
}


class Site:
    """A running `expcore ui`."""

    def __init__(self, space):
        self.space, self.markup = space, MARKUP
        self.process = space.start(sys.executable, "-X", "importtime", "-m", "expcore", "ui", "--no-browser")
        self.url = wait_for(lambda: re.search(r"http://\S+\n", self.process.log.read_text()))[0].strip()

    def request(self, path, host="localhost:9", **query):
        address = urlsplit(self.url)
        query = urlencode({"token": address.query.removeprefix("token="), **query}, doseq=True)
        connection = http.client.HTTPConnection(address.netloc)
        connection.request("GET", f"{path}?{query}", headers={"Host": host})
        response = connection.getresponse()
        content = response.read()
        return response.status, json.loads(content) if "json" in response.headers["Content-Type"] else content

    def get(self, name, /, **query):
        status, answer = self.request(f"/api/{name}", **query)
        assert status == 200, answer
        return answer

    def rows(self):
        return {row["name"]: row for row in self.get("table")["rows"]}


def fail_in_the_queue(site):
    """Return each status that the three experiments had meanwhile, with None for no row."""
    changes = {
        "fp8": "+train.precision=fp8",
        "lost": "data.path=data/none.csv",
        "broken": "task.target=project.zoo.Broken",
    }
    for name, change in changes.items():
        site.space.dvc("exp", "run", "--queue", "-n", name, "-S", change)
    seen = {name: [site.rows()[name]["status"]] for name in changes}
    site.space.start("dvc", "queue", "start")  # Its worker ends once the queue is empty.

    def look():
        time.sleep(0.5)
        has_ended, rows = len(queued_experiments(site.space.root, failed=True)) == 3, site.rows()
        for name, statuses in seen.items():
            statuses.append(rows.get(name, {}).get("status"))
        return has_ended

    wait_for(look, 240)
    return seen


def add_data(space):
    random = np.random.default_rng(0)
    for number in range(60):
        (folder := space / "data/pictures" / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (4, 4), np.uint8)).save(folder / f"{number}.png")
    lines = [
        f"{random.random():.4f},{random.random():.4f},{('cat', 'dog')[number % 2]}\n" for number in range(60)
    ]
    space.write("data/pets.csv", "".join(["size,age,pet\n", "\n", *lines]))


def add_sweep(space):
    """Only the rate matters, and the last three trials have diverged."""
    sweep = Sweep(space / ".expcore/sweeps/lr")
    dimensions = {
        "optimizer.params.lr": {"low": 1e-4, "high": 10.0, "log": True},
        "train.batch_size": [8, 16],
    }
    file = {"metric": "val/loss", "trials": 15, "space": dimensions}
    SweepRecord(project=".", file=file, settings={}, inputs={}).write(sweep.folder)
    for number, rate in enumerate(np.geomspace(1.5e-4, 9, 15).tolist()):
        params = {"optimizer.params.lr": rate, "train.batch_size": 8 + 8 * (number % 2)}
        end = (
            {"state": "complete", "value": 1.0 + number}
            if number < 12
            else {"state": "failed", "error": "NaN."}
        )
        sweep.save(Trial(name=f"lr-{number}", number=number, params=params, seeds=[0], goal="min", **end))


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """It has three failures from DVC's queue, a sweep, and a study in the workspace and in HEAD."""
    space = Workspace.create(tmp_path_factory.mktemp("page") / "my project", zoo.PROJECT)
    try:
        space.append("project/zoo.py", f"\nMARKUP = {MARKUP!r}\n{TASKS}")
        space.commit()
        site = Site(space)
        site.queue_statuses = fail_in_the_queue(site)
        add_data(space)
        add_sweep(space)
        space.set({"seeds": [0, 1], "task.target": "project.zoo.Noisy", "optimizer.params.lr": 0.005})
        space.set({"variants": VARIANTS})
        pipeline = (space / "dvc.yaml").read_text()
        space.write(
            "dvc.yaml",
            pipeline.replace(
                "- ${data.path}\n", "- ${data.path}\n      - data/pictures\n      - data/pets.csv\n"
            ),
        )
        space.stages()
        space.commit()
        site.rows()
        yield site
    finally:
        space.close()


@pytest.fixture
def serve():
    """Starts `expcore ui` in a test's own project, which stops it."""
    return Site


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def tab(browser):
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on(
        "request",
        lambda request: (
            request.url.startswith(("http://127.0.0.1:", "data:")) or problems.append(request.url)
        ),
    )
    return page, problems


@pytest.fixture
def page(tab):
    """A tab in which no script may fail, and nothing may be loaded from elsewhere."""
    page, problems = tab
    problems.clear()
    page.set_viewport_size({"width": 1280, "height": 900})
    yield page
    assert problems == []
