import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from expcore import Run, Stopped, UserError
from expcore.runs.metadata import RunStatus
from expcore.util.layout import saved_checkpoints
from tests import zoo


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def test_runs_started_at_once_get_separate_folders():
    with Run() as first, Run() as second, Run("runs/lr=0.1/{time}") as nested:
        assert first.folder != second.folder
        assert nested.folder.parent.name == "lr=0.1"


def test_new_resume_and_replace():
    with Run("a", config={"lr": 0.1}) as run:
        run.path("samples/one.txt").write_text("kept")
        with pytest.raises(UserError, match="open elsewhere"):
            Run("a", replace=True)
    with pytest.raises(UserError, match=r"exists\. Resume it"):
        Run("a")
    with pytest.raises(UserError, match="not two at once"):
        Run("a", resume=True, replace=True)
    with pytest.raises(UserError, match="no key 'rl'"):
        Run("a", config={"lr": 0.1}, overrides=["rl=1"], replace=True)
    with Run("a", resume=True) as run:
        assert (run.config.lr, run.path("samples/one.txt").read_text()) == (0.1, "kept")
    with Run("a", replace=True) as run:
        assert not run.config
        assert not (run.folder / "samples").exists()


@pytest.mark.parametrize("mode", ["replace", "resume"])
def test_a_folder_that_is_no_run_is_left_alone(tmp_path, mode):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/run.json").write_text('{"format": 1}')
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="is not a run"):
        Run("thesis", **{mode: True})
    assert snapshot(tmp_path) == before


def test_replace_spares_a_run_inside():
    Run("a").close()
    Run("a/b").close()
    with pytest.raises(UserError, match="would also remove the run"):
        Run("a", replace=True)


def test_read_only_reads_all_and_writes_nothing(tmp_path):
    model = nn.Linear(2, 2)
    with Run("a", config={"lr": 0.1}, seed=4) as run:
        run.track(model=nn.DataParallel(model))
        for epoch in (1, 2, 9, 10):
            nn.init.constant_(model.bias, epoch)
            run.save_stats(epoch, {"loss": torch.tensor(1 / epoch), "nan": np.float32("nan")})
            run.save(epoch, keep=epoch == 1)
        run.save_stats("test/../clean", {"counts": np.arange(2)})
    before = snapshot(tmp_path)
    with Run("a", read_only=True) as run:
        assert (run.step, run.seed, run.config.lr, run.latest_checkpoint.name) == (
            10,
            4,
            0.1,
            "step-000000010.pt",
        )
        assert run.load_stats() == {"loss": pytest.approx(0.1), "nan": None}
        assert (run.load_stats(2)["loss"], run.load_stats("test/../clean")) == (0.5, {"counts": [0, 1]})
        assert (run.load(model=model, step=1), model.bias[0].item()) == (1, 1)
        assert (run.load(model=model), model.bias[0].item()) == (10, 10)
        for mistake, message in [
            (lambda: run.load(model=model, step=2), r"It has: \[1, 9, 10\]"),
            (lambda: run.load(modle=model), "Did you mean 'model'"),
            (lambda: run.load(model=nn.Linear(2, 2, bias=False)), "Left over: bias"),
            (lambda: run.log_scalars({"a": 1}), "read_only"),
            (lambda: run.save(11), "read_only"),
        ]:
            with pytest.raises(UserError, match=message):
                mistake()
        assert run.load(model=nn.Linear(2, 2, bias=False), strict=False) == 10
        run.path("samples/x.png")
    assert snapshot(tmp_path) == before


def script(folder, crash_at=None, keyed=True):
    with Run(folder, resume=True, runtime={"checkpoint_steps": 4}) as run:
        model, counts, data = zoo.network(), {"seen": np.zeros(3)}, zoo.blobs(None).train
        optimizer = torch.optim.Adam(model.parameters())
        run.track(model=model, optimizer=optimizer, counts=counts)

        def learn(step, inputs, targets):
            if step == crash_at:
                raise zoo.Tripped
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            counts["seen"] += np.bincount(targets, minlength=3)
            run.log_scalars({"loss": loss, "seen": counts["seen"].sum()}, step)

        if keyed:
            for batch in run.batches(data, batch_size=9, epochs=2):
                learn(run.step, *batch)
        for step in range(run.step + 1, 11):
            learn(step, *next(iter(torch.utils.data.DataLoader(data, 9, shuffle=True))))
            if step % 4 == 0:
                run.save(step)
        run.log_scalars({"final": model[0].weight.sum()}, 10)
    return (run.folder / "history.csv").read_bytes()


@pytest.mark.parametrize("keyed", [True, False], ids=["batches", "own-loader"])
@pytest.mark.parametrize("crash_at", [2, 7])
def test_a_plain_script_resumes_exactly(tmp_path, keyed, crash_at):
    with pytest.raises(zoo.Tripped):
        script("b", crash_at, keyed)
    assert RunStatus.read(tmp_path / "b").status == "failed"
    assert "Traceback" in (tmp_path / "b/train.log").read_text()
    assert script("b", keyed=keyed) == script("a", keyed=keyed) == script("b", keyed=keyed)


def test_a_state_that_the_checkpoint_lacks_is_not_started_afresh():
    script("a")
    with Run("a", resume=True) as run, pytest.raises(UserError, match="no state named 'models'"):
        run.track(models=zoo.network())


def test_a_changed_setting_survives_the_optimizer_being_restored(caplog):
    for step, lr in enumerate((0.1, 0.5), 1):
        with Run("a", resume=True, config={"lr": lr}) as run:
            optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), lr)
            run.track(model=model, optimizer=optimizer)
            run.save(step)
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert "Resuming with other settings: lr: 0.1 -> 0.5" in caplog.text


def test_a_state_that_needs_pickle_is_refused_at_once():
    with (
        Run("a") as run,
        pytest.raises(UserError, match=r"Cannot save things\.device_map: a range would have to be pickled"),
    ):
        run.track(things={"device_map": range(2)})


def test_save_inside_a_step_waits_for_its_end():
    state = {"done": 0}
    with Run("a") as run:
        run.track(state=state)
        for step in run.steps(5):
            if step == 2:
                run.save(keep=True)
            state["done"] = step
        run.load(state=state, step=2)
    assert state == {"done": 2}


def test_signals_are_caught_only_inside_the_loop_and_a_second_ctrl_c_is_not():
    before = signal.getsignal(signal.SIGINT)
    with Run("a") as run:
        with pytest.raises(Stopped, match="SIGINT after step 2"):
            for step in run.steps(5):
                if step == 2:
                    os.kill(os.getpid(), signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is before
        with pytest.raises(KeyboardInterrupt):
            for _ in run.steps(5):
                os.kill(os.getpid(), signal.SIGINT)
                os.kill(os.getpid(), signal.SIGINT)
    assert [path.stem for path in saved_checkpoints(run.folder)] == ["step-000000002"]


def test_images_reach_files_and_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with Run("a", runtime={"tensorboard": True}) as run:
        run.log_images("samples", torch.rand(4, 1, 5, 5), step=3)
    (event,) = EventAccumulator("a/tensorboard").Reload().Images("samples")
    assert (event.step, event.width, event.height) == (3, 12, 12)
    assert (tmp_path / "a/images/samples/step-000000003.png").exists()


def test_two_open_runs_keep_their_logs_apart(tmp_path):
    with Run("a") as first, Run("b", runtime={"verbosity": "debug"}) as second:
        first.log.info("for a")
        second.log.debug("for b")
    assert "INFO for a" in (tmp_path / "a/train.log").read_text()
    assert [line[24:] for line in (tmp_path / "b/train.log").read_text().splitlines()] == ["DEBUG for b"]


@pytest.mark.dvc
def test_a_script_that_never_closes_its_run_loses_nothing(tmp_path):
    code = "import expcore; run = expcore.Run('a'); [run.log_scalars({'x': n}, n) for n in (1, 2)]; 1 / 0"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 1
    assert (tmp_path / "a/history.csv").read_text() == "step,x\n1,1\n2,2\n"
    assert json.loads((tmp_path / "a/run.json").read_text())["error"] == "ZeroDivisionError: division by zero"
