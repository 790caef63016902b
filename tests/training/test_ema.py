import pytest
import torch
from torch import nn

from expcore.config.schema import EmaParams
from expcore.runs.metadata import Plan
from expcore.training.validation import Ema
from tests.training.driving import interrupted, outcome, train_in


def initial_share(steps, **settings):
    """The weight starts at 1 and is 0 from the first step on."""
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    ema = Ema(layer, EmaParams(**settings))
    nn.init.zeros_(layer.weight)
    for step in range(1, steps + 1):
        ema.update(step)
    return ema.state_dict()["weight"].item()


def test_the_warmup_ramps_by_updates_up_to_the_decay():
    assert initial_share(7, every=2, warmup=True) == pytest.approx(1 / 10 * 2 / 11 * 3 / 12)
    assert initial_share(3, decay=0.15, warmup=True) == pytest.approx(0.1 * 0.15 * 0.15)


def test_the_share_that_is_reported_is_the_real_one():
    assert EmaParams(decay=0.9, every=2, warmup=False).stale_share(21) == pytest.approx(
        initial_share(21, decay=0.9, every=2, warmup=False)
    )
    assert EmaParams(decay=0.9, warmup=False).stale_share(29) is None
    assert (
        EmaParams(every=5, warmup=False).stale_share(4) is None
    )  # The EMA is not used before its first update.


def test_a_warmup_resumes_exactly(tmp_path):
    changes = {"train.ema": {"warmup": True, "every": 2}}
    whole = train_in(tmp_path / "whole", changes)
    assert outcome(interrupted(tmp_path / "cut", changes, 9, every=7).folder) == outcome(whole.folder)
    states = torch.load(whole.folder / "last.pt")["states"]
    assert (states["ema"]["model.0.weight"] - states["task"]["model.0.weight"]).abs().max() < 0.1


def test_the_initial_weights_share_is_named_in_the_results(tiny):
    tiny.set({"train.ema": {"decay": 0.95, "warmup": False}})
    printed = tiny.stages()
    share = 0.95 ** tiny.json("results/record.json")["runs"][0]["best_step"]
    for text in (printed, (tiny / "results/report.md").read_text()):
        assert f"The initial weights make up {share:.0%} of the EMA that was scored for seed 0." in text


def test_the_default_is_a_warmup(tiny, caplog):
    tiny.set({"train.ema": {"decay": 0.99}})
    assert "initial weights" not in tiny.stages() + caplog.text
    assert tiny.json("results/record.json")["params"]["train.ema.warmup"] is True


def test_a_plan_leaves_out_the_old_default_and_reads_it_back(tiny):
    tiny.set({"train.ema": {"decay": 0.5, "warmup": False}})
    tiny.stages()
    assert tiny.json("runs/plan.json")["config"]["train"]["ema"] == {"decay": 0.5, "every": 1}
    assert Plan.read(tiny / "runs").config["train"]["ema"]["warmup"] is False
