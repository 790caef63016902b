"""What docs/scripts.md offers in place of a file of helpers, used together as a script would."""

import argparse
import json
import math
import pkgutil

import torch
from torch import nn

from expcore import Run, build, diagnostics, schedules


def test_a_namespace_with_overrides_builds_a_model_in_a_new_folder(tmp_path):
    args = argparse.Namespace(shuffle=True, tag="a", widths=[8], layer={"target": "torch.nn.Linear"})
    changes = ["shuffle=False", "tag=012", "widths=[4, 2]"]
    with Run(tmp_path / "ablation/{time}", config=args, overrides=changes, seed=1, device="cpu") as run:
        assert (run.config.shuffle, run.config.tag, run.config.widths) == (False, "012", (4, 2))
        assert pkgutil.resolve_name(run.config.layer.target) is nn.Linear
        assert build(run.config.layer, *run.config.widths).weight.shape == (2, 4)
        run.path("samples/first.txt").write_text("a file of your own")
    record = json.loads((run.folder / "provenance.json").read_text())
    assert record["command"]
    assert "torch" in record["environment"]["packages"]
    assert [path.name for path in tmp_path.rglob("*.txt")] == ["first.txt"]


def test_states_statistics_and_rates_are_read_back(tmp_path):
    model = nn.Linear(4, 2)
    with Run(tmp_path / "decay", replace=True) as run:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.8)
        schedule = schedules.StepDecay(optimizer, total_steps=4, every=1, factor=0.5, floor=0.15)
        run.track(model=nn.DataParallel(model), optimizer=optimizer, schedule=schedule)
        for epoch in run.steps(4):
            run.log_scalars({"lr": schedule.get_last_lr()[0]})
            optimizer.step()
            schedule.step()
            run.save_stats(epoch, {"epoch": torch.tensor(epoch)})
            run.save(keep=epoch % 2 == 0)
        run.save_stats("final test", {"accuracy": 0.9})
    run = Run(tmp_path / "decay", read_only=True)
    assert [row["lr"] for row in run.history()] == [0.8, 0.4, 0.2, 0.15]
    assert run.load(model=model) == run.load_stats()["epoch"] == 4
    assert run.load(step=2, model=model) == 2


def test_the_diagnostics_need_no_run():
    model, watch = nn.Sequential(nn.Linear(4, 2)), diagnostics.GradientWatch("abs")

    @diagnostics.timed
    @diagnostics.logged
    def total(inputs):
        return diagnostics.scale_gradient(watch("outputs", model(inputs)), 0.5).sum()

    total(torch.ones(3, 4)).backward()
    assert watch.means() == {"outputs": 0.5}
    assert diagnostics.parameter_table(model).rows[-1].trainable == 10
    assert diagnostics.gradient_norm(model, math.inf) == 1.5
    assert diagnostics.memory_size({"cache": [torch.zeros(1000)]}) > 4000
    assert diagnostics.format_duration(93784) == "1d 02h 03m 04s"
