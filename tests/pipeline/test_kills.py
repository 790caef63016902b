"""Real signals to real stages."""

import os
import pty
import select
import signal
import subprocess
from contextlib import suppress
from unittest.mock import patch

import pytest

from expcore import UserError
from expcore.pipeline.prepare import prepare_run
from expcore.plan.attempts import all_attempts
from tests.harness import is_gone, wait_for

pytestmark = pytest.mark.dvc

TRAIN = ("python", "-m", "stages.train_wrapper", "--seed", "0")


@pytest.fixture
def planned(tiny):
    with tiny.entered():
        prepare_run()
    return tiny


def test_killed_anywhere_the_same_command_ends_in_the_same_bytes(tiny):
    tiny.set({"runtime.checkpoint_steps": 2, "runtime.workers": 2, "train.ema": {"decay": 0.9}})
    pipeline = (tiny / "dvc.yaml").read_text()
    tiny.write("dvc.yaml", pipeline.replace("wrapper --seed ${item}", "wrapper --seed ${item} && $AFTER"))
    process = tiny.start_until("evaluate:12", "dvc", "repro")
    workers = process.trainer.children()
    process.trainer.kill()
    process.wait()
    wait_for(lambda: all(map(is_gone, workers)))
    assert workers

    # The stage has delivered its outputs, and dies with DVC before DVC has recorded them.
    tiny.set({"runtime.workers": 0})
    process = tiny.start("dvc", "repro", env={"AFTER": "kill -9 0"})
    assert process.wait() == -signal.SIGKILL
    assert "Resuming from the checkpoint of step 10" in process.log.read_text()

    done = tiny.dvc("repro", env={"AFTER": "true"})
    assert "continuing from the finished attempt" in done.output
    assert tiny.starts() == [0, 10]
    with patch.dict(os.environ, DVC_STAGE="train-wrapper@0"):  # Only DVC may start a command of one's own.
        assert tiny.outcome() == tiny.uninterrupted()

    tiny.dvc("repro", "--force", "--single-item", "train-wrapper@0", env={"AFTER": "true"})
    assert tiny.starts() == [0]


def test_the_death_of_dvc_saves_and_stops_its_stage(tiny):
    tiny.set({"task.params": {"pause": 0.1}, "train.epochs": 100})
    process = tiny.start_until("loss:4", "dvc", "repro")
    with tiny.entered(), pytest.raises(UserError, match="already training"), all_attempts()[0].held(0):
        pass
    process.terminate()
    process.wait()
    process.go_on()
    wait_for(lambda: is_gone(process.trainer))
    [row] = tiny.attempts()
    assert row["status"] == "stopped"
    assert row["error"] == f"Stopped by the end of the dvc process after step {row['step']}, which is saved."


def test_ctrl_c_finishes_the_step_and_leaves_no_worker(planned):
    planned.set({"runtime.workers": 2})
    process = planned.start_until("loss:4", *TRAIN)
    workers = process.trainer.children()
    os.killpg(process.pid, signal.SIGINT)
    wait_for(lambda: "Press Ctrl-C again" in process.log.read_text())
    process.go_on()
    assert process.wait() == 75
    assert "Stopped by SIGINT after step 5, which is saved." in process.log.read_text()
    assert "Traceback" not in process.log.read_text()
    assert [is_gone(worker) for worker in workers] == [True, True]


def test_a_second_ctrl_c_stops_at_once(planned):
    process = planned.start_until("loss:4", *TRAIN)
    process.send_signal(signal.SIGINT)
    wait_for(lambda: "Press Ctrl-C again" in process.log.read_text())
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130


POOLED = """
import multiprocessing, time
from project.zoo import Classifier

class Pooled(Classifier):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        for _ in range(20):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.apply_async(time.sleep, [600])
"""


def test_a_task_can_end_the_workers_of_its_own_pool(tiny):
    tiny.write("project/pooled.py", POOLED)
    tiny.set({"task.target": "project.pooled.Pooled"})
    tiny.run("python", "-m", "stages.prepare_run")
    process = tiny.start(*TRAIN, env={"ZOO_TRIP": "loss:3:SIGTERM"})
    assert process.wait(90) == 75  # its own handler is still in place


def test_a_mistake_exits_with_2_and_no_traceback(tiny):
    tiny.set({"train.epoch": 3})
    done = tiny.run("python", "-m", "stages.prepare_run", code=2)
    assert done.output.count("\n") == 1
    assert "Did you mean" in done.output


def test_a_terminal_shows_a_bar_with_loss_rate_and_time_left(planned):
    planned.set({"task.params": {"pause": 0.05}})
    with planned.entered():
        prepare_run()
    screen, terminal = pty.openpty()
    options = {"cwd": planned.root, "env": planned.env | {"COLUMNS": "150", "LINES": "24"}}
    subprocess.run(["stty", "cols", "150", "rows", "24"], stdin=terminal, check=True)
    with subprocess.Popen(TRAIN, stdout=terminal, stderr=terminal, **options):
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while select.select([screen], [], [], 120)[0] and (more := os.read(screen, 4096)):
                shown += more
    os.close(screen)
    assert any(
        b"/18 [00:0" in line and b"<00:0" in line and b"step/s, train/loss" in line
        for line in shown.split(b"\r")
    )
