"""torchrun and several machines. tests/training/test_ranks.py has the arithmetic."""

import signal
from pathlib import Path

import pytest
import torch
from pyarrow import parquet

import expcore
from expcore.pipeline.prepare import prepare_run
from expcore.runs.factories import build_data
from expcore.runs.trained import stored_params
from tests.harness import is_gone, wait_for
from tests.training import shard_zoo

pytestmark = pytest.mark.dvc

TRAIN = ("python", "-m", "stages.train_wrapper", "--seed", "0")
RANK_1 = {"ZOO_RANK": "1"}


def plan(space, changes):
    space.set({"train.processes": 2, **changes})
    with space.entered():
        prepare_run()


def trained(space):
    return [(space / "runs/train/0" / name).read_bytes() for name in ("model.safetensors", "history.csv")]


def test_two_processes_outlive_a_dead_rank_and_a_signal_and_match_two_machines(tiny):
    plan(tiny, {"runtime.checkpoint_steps": 2})
    machines = tiny.copy(tiny.root.with_name("machines"))
    process = tiny.start_until("loss:5", *TRAIN, env=RANK_1)
    family = process.children(recursive=True)
    process.trainer.kill()
    assert process.wait(60) == 1
    assert all(map(is_gone, family))
    assert "A training process died" in process.log.read_text()

    process = tiny.start_until("loss:9", *TRAIN, env=RANK_1)
    process.trainer.send_signal(signal.SIGUSR1)
    process.go_on()
    assert process.wait(60) == 75
    assert "Stopped by SIGUSR1 after step 10" in process.log.read_text()
    tiny.run(*TRAIN)
    assert tiny.starts() == [0, 4, 10]

    try:
        machines.set({"runtime.nodes": 2})
        other = machines.start("expcore", "join", env={"GLOO_SOCKET_IFNAME": "lo"})
        machines.run(*TRAIN, env={"GLOO_SOCKET_IFNAME": "lo"})
        assert "Joining the training of run 0" in other.log.read_text()
    finally:
        machines.close()
    assert trained(machines) == trained(tiny)


def test_a_bug_in_one_rank_ends_the_stage_with_its_traceback(tiny):
    plan(tiny, {})
    done = tiny.run(*TRAIN, code=1, env={"ZOO_TRIP": "loss:3:raise", **RANK_1})
    assert "Rank 1 failed" in done.output
    assert done.output.count("Traceback") == 1
    assert [row["error"] for row in tiny.attempts()] == ["project.zoo.Tripped: tripped at loss:3"]


def test_the_ranks_save_and_end_when_their_launcher_is_killed(tiny):
    plan(tiny, {"task.params": {"pause": 0.1}, "train.epochs": 100})
    process = tiny.start_until("loss:3", *TRAIN)
    family = process.children(recursive=True)
    process.kill()
    process.wait()
    process.go_on()
    wait_for(lambda: all(map(is_gone, family)))
    assert [(row["status"], row["step"] > 3) for row in tiny.attempts()] == [("stopped", True)]


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_with_shared_batch_norm_resume_to_the_same_bytes(tiny):
    plan(tiny, {"train.device": "cuda", "train.sync_batchnorm": True})
    whole = tiny.copy(tiny.root.with_name("whole"))
    whole.run(*TRAIN)
    tiny.run(*TRAIN, code=75, env={"ZOO_TRIP": "loss:7:SIGTERM", **RANK_1})
    tiny.run(*TRAIN)
    assert trained(tiny) == trained(whole)


REENTRANT = """
from torch.utils.checkpoint import checkpoint
from project.zoo import Classifier

class Reentrant(Classifier):
    def loss(self, batch):
        return checkpoint(self.model, batch[0].requires_grad_(), use_reentrant=True).square().mean()
"""


def test_reentrant_checkpointing_gets_its_fix(tiny):
    tiny.write("project/reentrant.py", REENTRANT)
    plan(tiny, {"task.target": "project.reentrant.Reentrant"})
    assert "needs use_reentrant=False" in tiny.run(*TRAIN, code=2).output


SHARDED = {
    **shard_zoo.settings("project.shard_zoo"),
    "task.target": "project.shard_zoo.Generating",
    "train.shard": True,
    "train.ema": {"decay": 0.8},
    "evaluate.batch_size": 2,
    "runtime.checkpoint_steps": 2,
}


def test_a_sharded_run_is_killed_adopted_by_three_processes_and_loaded_by_one(tiny):
    shard_zoo.install(tiny)
    child = {"train": {"processes": 1, "shard": None, "init": {"from": "base"}, "epochs": 1}}
    plan(tiny, SHARDED | {"variants": {"child": child}})
    process = tiny.start_until("loss:9", *TRAIN, env=RANK_1)
    wait_for(lambda: tiny.attempts()[0]["step"] == 8)
    process.trainer.kill()
    assert process.wait(60) == 1

    tiny.set({"train.processes": 3})
    assert "another train.processes, so its bits will differ" in tiny.expcore("adopt").output
    tiny.stages()
    assert tiny.starts()[-1] == 8
    assert len(list((tiny / "runs/train/0/last.shards").glob("*-of-3.safetensors"))) == 3
    assert (tiny / "runs/variants/child/train/0/last.pt").exists()
    with tiny.entered():
        task = expcore.load("runs/train/0")
        tests = build_data(stored_params(Path("runs/train/0")), 0).test
        expected = task.evaluate(tests.tensors)["loss"].tolist()
        sample = f"{task.model(torch.tensor([1, 2])).mean():.4f}"
    scored = parquet.read_table(tiny / "runs/eval/0/examples/test.parquet")["loss"].to_pylist()
    assert scored == pytest.approx(expected, abs=1e-6)
    assert (tiny / "runs/eval/0/artifacts/sample.txt").read_text() == sample
