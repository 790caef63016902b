"""An attempt that was killed under the release opens whole, and continues."""

import json

import pytest
from safetensors.torch import load_file

from expcore import Run
from tests.release.checks import (
    CLOSE,
    STATES,
    add_unknown_field,
    assert_history_starts_with,
    assert_loads,
    assert_same,
    assert_same_run,
    history,
    run_module,
    states,
)


def attempt_in(root):
    (folder,) = root.glob(".expcore/attempts/*")
    return folder


def assert_continued(space, stored):
    """Checks that seed 0 went on from the stored checkpoint, and ended as the uninterrupted run did."""
    run, attempt = space / "runs/train/0", attempt_in(stored / "killed")
    assert space.starts() == [0, 14]
    assert space.json("runs/plan.json")["fingerprint"].startswith(attempt.name.removesuffix("-0"))
    assert_history_starts_with(run, attempt, 14)
    assert_same(
        load_file(run / "model.safetensors"), states(attempt / "checkpoints/parts/best-12.pt")["task"]
    )
    assert_same_run(run, stored / "finished/runs/train/0")
    assert not any(space.root.glob(".expcore/attempts/*"))


def test_attempts_lists_it_and_shows_its_log(killed):
    folder = attempt_in(killed.root)
    (row,) = killed.attempts()
    assert (row["name"], row["seed"], row["status"], row["step"]) == (folder.name, 0, "killed", 14)
    assert (folder / "train.log").read_text() in killed.expcore("attempts", folder.name).stdout


@pytest.mark.parametrize("step", [7, 14])
def test_each_checkpoint_gives_every_state_with_its_frozen_tensors(stored, step):
    folder = attempt_in(stored / "killed")
    assert len(list(folder.glob("checkpoints/parts/frozen-*.pt"))) == 1
    assert assert_loads(folder, f"checkpoints/step-{step:09}.pt", STATES, step) == step


def test_it_opens_at_its_newest_checkpoint(stored):
    run = Run(attempt_in(stored / "killed"), read_only=True)
    assert run.step == 14
    assert run.history()[:14] == history(stored / "finished/runs/train/0")[:14]


def test_it_continues_to_the_end(killed, stored):
    killed.stages()
    assert_continued(killed, stored)


def test_it_continues_with_unknown_fields_in_its_records(killed, stored):
    for name in ("attempt.json", "run.json", "task.json", "provenance.json"):
        add_unknown_field(attempt_in(killed.root) / name)
    assert [(row["status"], row["step"]) for row in killed.attempts()] == [("killed", 14)]
    killed.stages()
    assert_continued(killed, stored)


def test_adopt_continues_it_with_a_new_learning_rate(killed, stored):
    killed.set({"seeds": [0], "optimizer.params.lr": 0.1})
    run_module(killed, "expcore", "adopt")
    killed.stages()
    assert killed.starts() == [0, 14, 14]
    assert_history_starts_with(killed / "runs/train/0", attempt_in(stored / "killed"), 14)
    doubled = [2 * row["lr"] for row in history(stored / "finished/runs/train/0")[14:]]
    assert [row["lr"] for row in history(killed / "runs/train/0")[14:]] == pytest.approx(doubled, rel=1e-12)


@pytest.mark.dvc
def test_dvc_repro_continues_it_with_the_old_stages(killed, stored):
    killed.set({"seeds": [0]})
    killed.dvc("repro")
    assert_continued(killed, stored)
    expected = json.loads((stored / "finished/runs/eval/0/metrics.json").read_bytes())
    assert_same(killed.json("runs/eval/0/metrics.json"), expected, CLOSE)


@pytest.mark.dvc
def test_repro_side_by_side_continues_it_and_trains_the_other_seed(killed, stored):
    killed.expcore("repro", "-j", 2)
    assert_continued(killed, stored)
    assert_same_run(killed / "runs/train/1", stored / "finished/runs/train/1")
    expected = json.loads((stored / "finished/results/metrics.json").read_bytes())
    assert_same(killed.json("results/metrics.json"), expected, CLOSE)
    assert json.loads(killed.dvc("status", "--json").stdout) == {}
