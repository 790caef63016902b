"""A sweep against the same trials through DVC's queue, and the live page over a large project."""

import json
import re
import shutil
import time
from functools import partial
from pathlib import Path

from benchmarks.measuring import interleaved, ratio, show, target
from benchmarks.pipelines import seconds, shipped
from expcore.dvc.internals import experiment_ref
from tests.harness import Workspace, wait_for

SWEEP = """
trials: 20
space:
  optimizer.params.lr: {low: 1e-4, high: 1e-1, log: true}
  train.batch_size: [32, 64, 128]
"""


def sweep(folder: Path, rounds: int) -> None:
    """Filling the queue is not timed."""
    spaces = {name: shipped(folder / name) for name in ("pruned", "whole", "queue")}
    taken = {}
    for name, label, more in (
        ("pruned", "expcore sweep", ""),
        ("whole", "with prune: false", "prune: false"),
    ):
        spaces[name].write("lr.yaml", SWEEP + more)
        taken[label] = [seconds(spaces[name], "expcore", "sweep", "lr.yaml", "-j", "2")]
    trials = json.loads(spaces["pruned"].expcore("sweep", "lr.yaml", "--json").stdout)["trials"]
    queue = spaces["queue"]
    for trial in trials:
        settings = [word for key, value in trial["params"].items() for word in ("-S", f"{key}={value}")]
        queue.dvc("exp", "run", "--queue", "-n", trial["name"], "-S", "seeds=[0]", *settings)
    began = time.perf_counter()
    queue.dvc("queue", "start", "-j", "2")
    wait_for(lambda: len(list(queue.root.glob(".git/refs/exps/??/*/lr-*"))) == len(trials), 3600)
    taken = {"dvc queue start": [time.perf_counter() - began], **taken}
    queue.dvc("queue", "stop")
    pruned = sum(trial["state"] == "pruned" for trial in trials)
    show(f"20 trials, two at a time, of which the sweep prunes {pruned}", "s", taken)
    target("over the queue", ratio(taken, "expcore sweep", "dvc queue start"), 0.3)


def _with_experiments(folder: Path, count: int) -> Workspace:
    space = Workspace.create(folder)
    space.dvc("repro")
    head, record = space.commit(), (space / "results/record.json").read_text()
    for number in range(count):
        space.write("results/record.json", record.replace('lr": 0.005', f'lr": {number + 1}e-4'))
        space.git("add", "results")
        commit = space.git("commit-tree", "-p", head, "-m", "An experiment", space.git("write-tree"))
        space.git("update-ref", experiment_ref(f"trial-{number}", head), commit)
    space.git("reset", "--hard")
    return space


def page(folder: Path, rounds: int) -> None:
    from playwright.sync_api import sync_playwright

    from expcore.util.history import HistoryTail

    space = _with_experiments(folder / "project", 200)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def opening(selector: str) -> float:
            tab, began = browser.new_page(), time.perf_counter()
            server = space.start("expcore", "ui", "--no-browser")
            tab.goto(
                wait_for(lambda: re.search(r"http://\S+", server.log.read_text()))[0], wait_until="commit"
            )
            tab.wait_for_function(f"() => document.querySelector('{selector}')")
            taken = time.perf_counter() - began
            tab.close()
            space.kill(server)
            return taken

        ends = {"the table": "#runs td", "the curves": ".plot .trace"}
        samples = interleaved({name: partial(opening, each) for name, each in ends.items()}, rounds)
    show("From the command to the page, with 200 experiments", "s", samples)
    target("seconds to the table", sorted(samples["the table"])[rounds // 2], 2)

    path = folder / "history.csv"
    path.write_text("step,loss,lr\n" + "".join(f"{step},{1 / step},0.001\n" for step in range(1, 10**6)))
    tail = HistoryTail(path)

    def reading(*, anew: bool) -> float:
        with path.open("a") as file:
            file.write(f"{tail.step + 1},0.0,0.001\n")
        began = time.perf_counter()
        HistoryTail(path) if anew else tail.refresh()
        return time.perf_counter() - began

    contenders = {"read whole": partial(reading, anew=True), "followed": partial(reading, anew=False)}
    show("A new step in a history of a million", "s", interleaved(contenders, rounds))
