"""`expcore repro -j`."""

import os
import re
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.harness import is_gone, replace_unseen, wait_for

pytestmark = pytest.mark.dvc

REPRO = ("expcore", "repro", "-j", "2")


def recorded(space, stage):
    return stage in (space / "dvc.lock").read_text()


def waits(process, module):
    """Whether DVC's stage is past its start, during which Python answers Ctrl-C with a traceback."""
    with suppress(psutil.Error):
        for stage in process.children(recursive=True):
            if module in stage.cmdline() and stage.status() == psutil.STATUS_SLEEPING:
                before = stage.cpu_times().user
                time.sleep(0.5)
                return before > 0 and stage.cpu_times().user - before < 0.03
    return False


def test_seeds_side_by_side_match_dvc_and_one_failure_discards_nothing(tiny):
    tiny.set({"seeds": [0, 1]})
    failed = tiny.run(*REPRO, code=1, env={"ZOO_TRIP": "loss:3:raise", "ZOO_SEED": "0"})
    assert "Not finished: seed 0" in failed.output
    assert recorded(tiny, "evaluate@1")
    fixed = tiny.run(*REPRO).output
    assert "Training seeds 0 (1 at a time)" in fixed
    assert "WARNING" not in fixed
    assert "Running stage" not in tiny.dvc("repro").output
    assert tiny.attempts() == []
    assert tiny.outcome() == tiny.uninterrupted()


@pytest.mark.slow
def test_one_job_outlives_a_killed_seed_and_carries_nothing_over_to_the_next(tiny):
    tiny.set({"seeds": [2, 1, 0], "train.threads": 2, "runtime.workers": 1})
    failed = tiny.expcore("repro", code=1, env={"ZOO_TRIP": "loss:3:SIGKILL", "ZOO_SEED": "2"})
    assert "Not finished: seed 2." in failed.output
    assert "[seed 0] test: " in failed.output
    provenance = tiny.json("runs/train/0/provenance.json")
    assert provenance["command"].endswith(" -m stages.train_wrapper --seed 0")
    tiny.dvc("repro")
    assert tiny.outcome() == tiny.uninterrupted()


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
@pytest.mark.slow
def test_a_seed_is_recorded_while_another_trains_and_a_stop_leaves_no_process(tiny, name):
    tiny.set({"seeds": [0, 1], "task.params": {"pause": 0.1}})
    process = tiny.start_until("loss:3", *REPRO, env={"ZOO_SEED": "1"})
    wait_for(lambda: "Running stage 'train-wrapper@1'" in process.log.read_text())
    assert recorded(tiny, "train-wrapper@0")
    wait_for(lambda: waits(process, "stages.train_wrapper"))
    family = process.children(recursive=True)
    if name == "SIGINT":
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    else:
        process.kill()
    process.go_on()
    assert process.wait(90) == (75 if name == "SIGINT" else -signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, family)))
    assert "Traceback" not in process.log.read_text()
    assert "Running stage 'evaluate" not in process.log.read_text()
    assert [row["status"] for row in tiny.attempts() if row["seed"] == 1] == ["stopped"]
    tiny.run(*REPRO)
    assert tiny.starts(0) == [0]
    assert tiny.starts(1)[1] >= 3
    assert tiny.outcome(1) == tiny.uninterrupted(1)


SLOW_EVALUATION = """
import os, time
from pathlib import Path

def wait(task, *args, **kwargs):
    flag = Path(os.environ["FLAGS"]) / f"evaluating-{task.run.seed}"
    flag.touch()
    while task.run.seed == 1 and flag.exists():
        time.sleep(0.01)
    return {}
"""


@pytest.mark.slow
def test_recording_a_seed_waits_for_its_evaluation_however_long(tiny, tmp_path):
    tiny.write("project/evaluation.py", SLOW_EVALUATION)
    tiny.set({"seeds": [0, 1], "evaluate.target": "project.evaluation.wait"})
    process = tiny.start_until("loss:3", *REPRO, env={"ZOO_SEED": "0", "FLAGS": str(tmp_path)})
    wait_for((tmp_path / "evaluating-1").exists)
    process.go_on()
    wait_for(lambda: "Running stage 'train-wrapper@1'" in process.log.read_text())
    time.sleep(13)  # past the wait for an attempt that a stranger holds
    (tmp_path / "evaluating-1").unlink()
    assert process.wait(90) == 0, process.log.read_text()


@pytest.mark.slow
def test_a_kill_during_an_evaluation_that_was_not_forked_leaves_no_process(tiny, tmp_path):
    tiny.write("project/evaluation.py", SLOW_EVALUATION)
    tiny.set({"seeds": [1], "evaluate.target": "project.evaluation.wait", "train.threads": "auto"})
    process = tiny.start(*REPRO, env={"FLAGS": str(tmp_path)})
    wait_for((tmp_path / "evaluating-1").exists)
    family = process.children(recursive=True)
    process.kill()
    wait_for(lambda: all(map(is_gone, family)))
    assert [row["status"] for row in tiny.attempts()] == ["finished"]


FETCH = """stages:
  fetch:
    cmd: sleep 4 && cp data/digits.csv data/made.csv
    always_changed: true
    outs: [data/made.csv]
"""


@pytest.mark.slow
def test_an_edit_with_the_old_size_and_mtime_retrains(tiny):
    tiny.expcore("repro")
    before = tiny.outcome()["runs/train/0/model.safetensors"]
    replace_unseen(tiny / "project/zoo.py", "width=8", "width=5")
    tiny.expcore("repro")
    assert tiny.outcome()["runs/train/0/model.safetensors"] != before


@pytest.mark.slow
def test_training_waits_for_a_stage_that_dvc_runs_every_time(tiny):
    tiny.write("dvc.yaml", (tiny / "dvc.yaml").read_text().replace("stages:\n", FETCH, 1))
    tiny.set({"data.path": "data/made.csv"})
    tiny.run(*REPRO)
    assert recorded(tiny, "summarize")


def test_an_edited_stage_script_runs_before_torch_is_imported(tiny):
    script = (tiny / "stages/train_wrapper.py").read_text()
    tiny.write("stages/train_wrapper.py", f"import sys\nassert 'torch' not in sys.modules\n{script}")
    tiny.run(*REPRO)
    assert recorded(tiny, "summarize")


def test_a_command_of_ones_own_is_run_by_dvc(tiny):
    tiny.append("project/zoo.py", "assert os.environ['WIDTH'] == '64'\n")
    pipeline = (tiny / "dvc.yaml").read_text()
    tiny.write("dvc.yaml", re.sub(r"cmd: (python -m stages\.\w+ --seed)", r"cmd: WIDTH=64 \1", pipeline))
    assert "gives train-wrapper a command of your own" in tiny.run(*REPRO).output
    assert tiny.json("results/record.json")["runs"][0]["variables"] == {"WIDTH": ["64"]}
    tiny.write("lr.yaml", "trials: 1\nspace: {train.epochs: [1]}")
    assert "a sweep runs only the stage's script" in tiny.expcore("sweep", "lr.yaml", code=2).output


SETS_UP = """
import atexit, os, sys
from pathlib import Path

def train_seed(seed, variant, train=train_seed):
    {change}
    had_torch = "torch" in sys.modules
    train(seed, variant)
    if "torch" in sys.modules:
        atexit.register(Path("had-torch.txt").write_text, str(had_torch))

def main("""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its stages")
@pytest.mark.parametrize(("change", "forked"), [("pass", True), ("os.environ['MKL_CBWR'] = 'AUTO'", False)])
def test_an_edited_stage_script_is_forked_unless_it_sets_a_variable(tiny, change, forked):
    script = (tiny / "stages/train_wrapper.py").read_text()
    tiny.write("stages/train_wrapper.py", script.replace("def main(", SETS_UP.format(change=change)))
    tiny.run(*REPRO)
    assert (tiny / "had-torch.txt").read_text() == str(forked)


def test_a_warning_of_prepare_run_is_shown_once_and_the_first_passs_failures_are_not(tiny):
    tiny.append("params.yaml", "x-a: &a 1\nx-b: *a\n")
    output = tiny.run(*REPRO).output
    assert output.count("WARNING") == output.count("WARNING: params.yaml uses the alias") == 1
    assert "ERROR" not in output


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its stages")
def test_what_the_stages_are_forked_from_has_not_asked_for_a_gpu(tiny):
    """Even a query starts CUDA's runtime, which a fork then cannot use."""
    tiny.set({"train.device": "auto"})
    tiny.run(
        *(sys.executable, "-c"),
        "import torch; torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None\n"
        "torch.accelerator.current_accelerator = lambda: torch.device('cuda')\n"
        "import expcore.launch.preload, sys; assert 'expcore.launch.worker' in sys.modules",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its stages")
@pytest.mark.slow
def test_each_seed_keeps_to_its_core_and_the_fork_servers_death_fails_none(tiny):
    tiny.set({"seeds": [0, 1, 2]})
    process = tiny.start_until("loss:3", *REPRO, env={"ZOO_SEED": "0"})
    assert len(process.trainer.cpu_affinity()) == max(1, len(process.cpu_affinity()) // 2)
    server = process.trainer.parent()
    assert "multiprocessing.forkserver" in " ".join(server.cmdline())
    server.kill()
    wait_for(lambda: is_gone(server))
    process.go_on()
    assert process.wait(90) == 0, process.log.read_text()
    assert "[seed 0] test: " in process.log.read_text()


@pytest.mark.cuda
def test_seeds_side_by_side_on_gpus_match_dvc(tiny):
    tiny.set({"seeds": [0, 1], "train.device": "cuda"})
    tiny.run(*REPRO)
    assert tiny.outcome() == tiny.uninterrupted()
