import errno
import logging
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from expcore import Stopped, UserError
from expcore.runs.metadata import RunStatus
from expcore.util.layout import saved_checkpoints, step_of
from tests import zoo
from tests.training.driving import column, outcome, train_in

SCHEDULERS = [
    None,
    {"target": "expcore.schedules.WarmupCosine", "params": {"warmup": 3}},
    {"target": "expcore.schedules.StepDecay", "params": {"every": 1, "factor": 0.5}, "interval": "epoch"},
    {"target": "torch.optim.lr_scheduler.CosineAnnealingLR", "params": {"T_max": 18}},
    {"target": "torch.optim.lr_scheduler.OneCycleLR", "params": {"max_lr": 0.05}},
    {"target": "torch.optim.lr_scheduler.MultiStepLR", "params": {"milestones": [4, 9]}},
    {"target": "torch.optim.lr_scheduler.ReduceLROnPlateau", "params": {"patience": 0, "threshold": 0.3}},
]
CONFIGURATIONS = st.fixed_dictionaries(
    {
        "scheduler": st.sampled_from(SCHEDULERS),
        "task.target": st.sampled_from(["tests.zoo.Classifier", "tests.zoo.Rivals"]),
        "data.params": st.fixed_dictionaries({"augment": st.booleans(), "weighted": st.booleans()}),
        "train.batch_size": st.sampled_from([8, 11]),
        "train.micro_batches": st.sampled_from([1, 3]),
        "train.ema": st.sampled_from([None, {"decay": 0.8, "every": 2}]),
        "train.precision": st.sampled_from(["fp32", "bf16", "fp16"]),
        "train.clip_norm": st.sampled_from([None, 0.5]),
        "train.eval_every": st.sampled_from([None, 4]),
        "train.log_every": st.sampled_from([1, 5]),
        "train.patience": st.sampled_from([None, 1]),
        "train.drop_last": st.booleans(),
    }
)
INTERRUPTIONS = st.lists(
    st.tuples(
        st.sampled_from(["loss", "evaluate", "metrics"]),
        st.integers(1, 18),
        st.sampled_from(["raise", "SIGTERM"]),
        st.fixed_dictionaries({"checkpoint_steps": st.integers(1, 7), "slice_tensors": st.booleans()}),
    ),
    min_size=1,
    max_size=3,
)


def interrupt(monkeypatch, folder, cue, changes=None, runtime=None):
    with monkeypatch.context() as patch, pytest.raises((zoo.Tripped, Stopped)):
        patch.setenv("ZOO_TRIP", cue)
        train_in(folder, changes, runtime)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(CONFIGURATIONS, INTERRUPTIONS)
def test_any_interruptions_end_in_the_same_bytes(monkeypatch, tmp_path, changes, interruptions):
    monkeypatch.chdir(tmp_path)
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    train_in(folder / "whole", changes)
    for where, step, what, runtime in interruptions:
        with monkeypatch.context() as patch:
            patch.setenv("ZOO_TRIP", f"{where}:{step}:{what}")
            try:
                train_in(folder / "broken", changes, runtime)
            except (zoo.Tripped, Stopped):
                continue
    train_in(folder / "broken", changes)
    assert outcome(folder / "broken") == outcome(folder / "whole")


@pytest.mark.parametrize("scheduler", SCHEDULERS[1:], ids=lambda spec: spec["target"].rpartition(".")[2])
def test_each_scheduler_resumes_to_the_same_rates(monkeypatch, tmp_path, scheduler):
    whole = train_in(tmp_path / "whole", {"scheduler": scheduler, "train.eval_every": 2})
    interrupt(
        monkeypatch,
        tmp_path / "b",
        "loss:9:raise",
        {"scheduler": scheduler, "train.eval_every": 2},
        {"checkpoint_steps": 7},
    )
    resumed = train_in(tmp_path / "b", {"scheduler": scheduler, "train.eval_every": 2})
    assert column(resumed, "lr") == column(whole, "lr")
    assert len(set(column(whole, "lr"))) > 1


@pytest.mark.parametrize("step", [5, 6, 7, 18], ids=["before", "at-epoch-end", "after", "last"])
@pytest.mark.parametrize("loop", [None, {"target": "tests.zoo.own_loop"}], ids=["built-in", "own"])
def test_a_signal_loses_no_step_and_repeats_none(monkeypatch, tmp_path, caplog, step, loop):
    train_in(tmp_path / "whole", {"train.loop": loop})
    interrupt(monkeypatch, tmp_path / "b", f"loss:{step - 1}:SIGUSR1", {"train.loop": loop})
    assert RunStatus.read(tmp_path / "b").status == "stopped"
    with caplog.at_level(logging.INFO):
        run = train_in(tmp_path / "b", {"train.loop": loop})
    assert f"Resuming from the checkpoint of step {step}." in caplog.text
    assert column(run, "step") == list(range(1, 19))
    assert outcome(tmp_path / "b") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("threads", [1, 2])
def test_workers_may_change_between_starts(monkeypatch, tmp_path, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        train_in(tmp_path / "whole")
        interrupt(monkeypatch, tmp_path / "b", "loss:3:SIGINT", runtime={"workers": 2})
        interrupt(monkeypatch, tmp_path / "b", "loss:9:SIGTERM")
        train_in(tmp_path / "b", runtime={"workers": 1})
    finally:
        torch.set_num_threads(before)
    assert outcome(tmp_path / "b") == outcome(tmp_path / "whole")


def test_the_time_limit_makes_progress_however_short(tmp_path):
    for step in (1, 2):
        with pytest.raises(Stopped, match=f"time_limit after step {step},") as stop:
            train_in(tmp_path, runtime={"time_limit": 1e-6})
    assert stop.value.code == 75


class Worsening(zoo.Classifier):
    def metrics(self, outputs):
        return {"loss": float(abs(self.step - 2))}


def test_the_best_and_the_patience_outlive_a_resume(monkeypatch, tmp_path):
    changes = {"task.target": f"{__name__}.Worsening", "train.eval_every": 2, "train.patience": 3}
    whole = train_in(tmp_path / "whole", changes)
    interrupt(monkeypatch, tmp_path / "b", "loss:4:SIGTERM", changes)
    assert train_in(tmp_path / "b", changes).step == whole.step == 8
    at_best = train_in(tmp_path / "best", {"train.epochs": None, "train.steps": 2, "train.monitor": None})
    assert outcome(tmp_path / "b")["model.safetensors"] == outcome(at_best.folder)["model.safetensors"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(b"model.0.weight") + 3] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: os.truncate(path, 900), lambda path: path.write_bytes(b"")]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(monkeypatch, tmp_path, caplog, damage):
    train_in(tmp_path / "whole")
    interrupt(monkeypatch, tmp_path / "b", "loss:15:raise", runtime={"checkpoint_steps": 5})
    assert [step_of(path) for path in saved_checkpoints(tmp_path / "b")] == [10, 15]
    damage(saved_checkpoints(tmp_path / "b")[-1])
    train_in(tmp_path / "b")
    assert "Falling back to the checkpoint of step 10" in caplog.text
    assert outcome(tmp_path / "b") == outcome(tmp_path / "whole")


def test_with_every_checkpoint_damaged_nothing_starts_again_by_itself(monkeypatch, tmp_path):
    interrupt(monkeypatch, tmp_path, "loss:15:raise", runtime={"checkpoint_steps": 5})
    for path in saved_checkpoints(tmp_path):
        flip_a_bit(path)
    for _ in range(2):
        with pytest.raises(UserError, match="To start again, delete"):
            train_in(tmp_path)


def test_a_failed_write_is_reported_and_leaves_the_previous_checkpoint(monkeypatch, tmp_path):
    train_in(tmp_path / "whole")
    interrupt(monkeypatch, tmp_path / "b", "loss:4:SIGTERM")
    sync = os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size > saved_checkpoints(tmp_path / "b")[
            0
        ].stat().st_size * 0.9 and os.path.samestat(
            os.fstat(descriptor), next((tmp_path / "b/checkpoints").glob(".step-*"), tmp_path).stat()
        ):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"step-000000010\.pt: No space left"):
        patch.setattr(os, "fsync", full)
        train_in(tmp_path / "b", runtime={"checkpoint_steps": 10})
    assert [path.name for path in (tmp_path / "b/checkpoints").glob("*step*")] == ["step-000000005.pt"]
    train_in(tmp_path / "b")
    assert outcome(tmp_path / "b") == outcome(tmp_path / "whole")


def test_a_checkpoint_does_not_grow_with_the_steps(monkeypatch, tmp_path):
    changes = {"train.epochs": 100, "train.eval_every": 20}
    sizes = []
    for step in (10, 30, 330):  # a resumed run pickles a few more names, so compare two of those
        interrupt(monkeypatch, tmp_path, f"loss:{step}:SIGTERM", changes)
        sizes.append(saved_checkpoints(tmp_path)[-1].stat().st_size)
    assert sizes[2] <= sizes[1] + 128
    assert len(list((tmp_path / "checkpoints").rglob("*.pt"))) <= 4


def test_a_late_resume_reads_no_skipped_example(monkeypatch, tmp_path):
    changes = {"data.params": {"train": 400, "val": 0}, "train.epochs": 1, "train.monitor": None}
    interrupt(monkeypatch, tmp_path, "loss:47:SIGTERM", changes)
    read, original = [], zoo.Augmented.__getitem__
    monkeypatch.setattr(
        zoo.Augmented, "__getitem__", lambda self, index: read.append(index) or original(self, index)
    )
    train_in(tmp_path, changes)
    assert len(read) == 16


def test_tensorboard_has_each_step_once_after_a_crash(monkeypatch, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    interrupt(monkeypatch, tmp_path, "loss:15:raise", runtime={"checkpoint_steps": 10, "tensorboard": True})
    run = train_in(tmp_path, runtime={"tensorboard": True})
    events = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 19))
    assert [event.value for event in events.Scalars("val/loss")] == pytest.approx(column(run, "val/loss"))


def unrepeatable(path):
    data = zoo.blobs(path)
    data.info["token_ids"] = list(os.urandom(8))
    return data


def test_data_that_comes_out_differently_is_not_resumed_on(monkeypatch, tmp_path):
    changes = {"data.target": f"{__name__}.unrepeatable"}
    interrupt(monkeypatch, tmp_path, "loss:3:SIGTERM", changes)
    with pytest.raises(UserError, match=r"other data .* info\['token_ids'\]"):
        train_in(tmp_path, changes)
