"""The live page: its server's guards, what it lists, and the page itself in Chromium."""

import http.client
import json
import re
import shutil
import sys
import threading
from contextlib import contextmanager
from urllib.parse import urlencode

import numpy as np
import pytest

from expcore import save_images
from expcore.commands.ui.server import PageServer
from tests.harness import wait_for

pytestmark = pytest.mark.dvc

MARKUP = "<img src=x onerror=document.title=1><b>%{x}</b>"


@contextmanager
def serving(space):
    with space.entered(), PageServer(space.root, 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def get(path, host="localhost:9", token=server.token, **query):
            connection = http.client.HTTPConnection(*server.server_address)
            connection.request(
                "GET", f"{path}?{urlencode({'token': token, **query}, doseq=True)}", headers={"Host": host}
            )
            response = connection.getresponse()
            content = response.read()
            return response.status, json.loads(content) if "json" in response.headers[
                "Content-Type"
            ] else content

        get.address = server.server_address[0]
        try:
            yield get
        finally:
            server.shutdown()


def test_it_serves_only_its_own_user_and_only_the_runs(tiny, tmp_path):
    tiny.stages()
    save_images(tiny / "runs/train/0/images/own/step-000000001.png", np.zeros((2, 2)))
    save_images(tmp_path / "private.png", np.zeros((2, 2)))
    (tiny / "runs/train/0/images/link.png").symlink_to(tmp_path / "private.png")
    with serving(tiny) as get:
        assert get.address == "127.0.0.1"
        for path in ("/", "/page.js", "/api/table"):
            assert [get(path)[0], get(path, token="é")[0], get(path, host="localhost.example.com")[0]] == [
                200,
                403,
                403,
            ]
        assert get("/../params.yaml")[0] == 404
        run = {"row": "workspace", "seed": 0}
        assert get("/api/run", **run)[1]["images"] == {"own": ["train/images/own/step-000000001.png"]}
        assert get("/api/image", **run, name="train/images/own/step-000000001.png")[1].startswith(b"\x89PNG")
        for name in ("train/images/link.png", "train/../../../../private.png", "train/model.safetensors"):
            assert get("/api/image", **run, name=name)[0] == 404


def test_it_lists_results_variants_the_queue_and_failures_by_name(tiny, monkeypatch):
    tiny.set({"seeds": [0, 1], "variants": {"wide": {"model": {"params": {"width": 16}}}}})
    tiny.stages()
    tiny.commit()
    tiny.dvc("exp", "run", "--queue", "-n", "later", "-S", "train.epochs=9")
    tiny.set({"train.epochs": 4})
    monkeypatch.setenv("ZOO_TRIP", "loss:7:raise")
    with pytest.raises(Exception, match="tripped"):
        tiny.stages()
    with serving(tiny) as get:
        rows = {row["name"]: row for row in get("/api/table")[1]["rows"]}
        assert {name: row["status"] for name, row in rows.items()} == {
            **dict.fromkeys(["HEAD", "HEAD:wide"], "finished"),
            "workspace:wide": "stale",
            "workspace": "failed",
            "later": "queued",
        }
        assert rows["HEAD:wide"]["params"] == {"train.epochs": 3, "model.params.width": 16}
        assert rows["later"]["params"] == {"train.epochs": 9}
        assert rows["workspace"]["progress"] == 7 / 24 / 2
        assert rows["HEAD"]["metrics"]["val/loss"] == tiny.json("results/metrics.json")["val"]["loss"]["mean"]
        assert "Traceback" in get("/api/run", row="workspace", seed=0)[1]["log"]
        curves = get("/api/curves", row=["workspace:wide", "HEAD", "gone"])[1]["val/loss"]
        assert [(each["label"], each["x"]) for each in curves["workspace:wide"]] == [
            (f"seed {seed}", [6, 12, 18]) for seed in (0, 1)
        ]
        assert [each["label"] for each in curves["HEAD"]] == ["mean"]  # No cache has its runs.
        assert {"kind": "heading", "text": "HEAD:wide against HEAD"} in get(
            "/api/compare", row=["HEAD", "HEAD:wide"]
        )[1]


def test_chromium_follows_real_training(tiny):
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    tiny.append(
        "project/zoo.py",
        f"""
class Noisy(Classifier):
    def loss(self, batch):
        self.run.log.info({MARKUP.replace("%", "%%")!r} + "%s", "")
        self.run.log_images("samples", torch.rand(4, 1, 8, 8))
        return {{"loss": super().loss(batch), {MARKUP!r}: 1.0}}
""",
    )
    tiny.set({"task.target": "project.zoo.Noisy", "seeds": [0, 1], "runtime.checkpoint_steps": 1})
    server = tiny.start(sys.executable, "-X", "importtime", "-m", "expcore", "ui", "--no-browser")
    url = wait_for(lambda: re.search(r"http://\S+", server.log.read_text()))[0]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", problems.append)
        page.on(
            "request",
            lambda request: (
                request.url.startswith((url.partition("?")[0], "data:")) or problems.append(request.url)
            ),
        )
        page.goto(url)
        expect(page.locator("#empty")).to_contain_text("dvc repro")

        def wait_for_curve(last_step):
            script = "document.querySelector('.plot')?.data?.at(-1).x.at(-1)"
            wait_for(lambda: page.evaluate(script) == last_step)

        training = tiny.start_until("loss:8", "dvc", "exp", "run", "-n", "first", env={"ZOO_SEED": "0"})
        row = page.locator("tr[data-name=first]")
        expect(row).to_contain_text("running22%")
        wait_for_curve(8)
        training.go_on()
        assert training.wait() == 0, training.log.read_text()
        expect(row).to_contain_text("finished")

        page.fill("#filter", "firs")
        expect(page.locator("#runs tbody tr")).to_have_count(1)
        page.goto(f"{url}#row=first")
        wait_for_curve(18)
        page.check("#singly")
        page.check("#log")
        plot = page.locator(".plot").first
        box = plot.bounding_box()
        page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 80)
        expect(plot.locator(".hoverlayer")).to_contain_text("first, seed 1")
        page.mouse.down()
        page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 80, steps=4)
        page.mouse.up()
        expect(page).to_have_url(re.compile(r"#row=first&singly=1&log=1&from=\d+&to=\d+$"))
        page.reload()
        expect(page.locator("#log")).to_be_checked()
        expect(page.locator("#charts h2").filter(has_text=MARKUP)).not_to_have_count(0)

        row.get_by_role("button").click()
        expect(page.locator("#details pre")).to_contain_text(MARKUP)
        expect(page.locator("#details")).to_contain_text("Worst examples of test")
        wait_for(lambda: page.evaluate("document.querySelector('#details img').naturalWidth") == 18)
        page.goto(f"{url}#tab=compare&row=first&row=workspace")
        expect(page.locator("#details")).to_contain_text("workspace against first")
        assert page.title().endswith("expcore")
        assert problems == []
    assert not re.search(r"\| +torch$", server.log.read_text(), re.MULTILINE)
