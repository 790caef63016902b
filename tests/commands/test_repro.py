"""`expcore repro -j`."""

import json
import os
import re
import shutil
import signal
import sys

import pytest

from expcore.config.yaml12 import read_yaml, to_yaml
from tests.harness import Workspace, is_gone, replace_unseen, wait_for

pytestmark = pytest.mark.dvc

REPRO = ("expcore", "repro", "-j", "2")


def recorded(space, stage):
    return stage in (space / "dvc.lock").read_text()


def is_clean(space):
    return json.loads(space.dvc("status", "--json").stdout) == {} and space.attempts() == []


def test_seeds_side_by_side_match_dvc_and_one_failure_discards_nothing(tiny):
    tiny.set({"seeds": [0, 1]})
    failed = tiny.run(*REPRO, code=1, env={"ZOO_TRIP": "loss:3:raise", "ZOO_SEED": "0"})
    assert "Not finished: run 0" in failed.output
    assert recorded(tiny, "evaluate@1")
    assert tiny.page_rows()["workspace"]["failures"] == [
        {"stage": "train-wrapper", "seed": 0, "message": "project.zoo.Tripped: tripped at loss:3"}
    ]
    fixed = tiny.run(*REPRO).output
    assert tiny.page_rows()["workspace"]["status"] == "finished"
    assert "Starting run 0 (1 at a time)" in fixed
    assert "WARNING" not in fixed
    assert "Running stage" not in tiny.dvc("repro").output
    assert tiny.attempts() == []
    assert tiny.outcome() == tiny.uninterrupted()


@pytest.mark.parametrize(("key", "value"), [("train.precision", "fp8"), ("data.path", "data/none.csv")])
def test_a_mistake_before_any_run_is_one_message_here_and_on_the_page(tiny, key, value):
    tiny.set({key: value})
    assert "Traceback" not in tiny.expcore("repro", code=None).output
    row = tiny.page_rows()["workspace"]
    assert (row["status"], row["failures"][0]["stage"]) == ("failed", "prepare-run")
    assert value in row["failures"][0]["message"]


def test_one_job_outlives_a_killed_seed_and_carries_nothing_over_to_the_next(tiny):
    tiny.set({"seeds": [2, 1, 0], "train.threads": 2, "runtime.workers": 1})
    failed = tiny.expcore("repro", code=1, env={"ZOO_TRIP": "loss:3:SIGKILL", "ZOO_SEED": "2"})
    assert "Not finished: run 2." in failed.output
    assert "killed by signal 9" in failed.output
    assert "[run 0] test: " in failed.output
    (failure,) = tiny.page_rows()["workspace"]["failures"]
    assert (failure["seed"], failure["stage"]) == (2, "train-wrapper")
    assert failure["message"].endswith("was killed by signal 9.")
    provenance = tiny.json("runs/train/0/provenance.json")
    assert provenance["command"].endswith(" -m stages.train_wrapper --seed 0")
    tiny.dvc("repro")
    assert tiny.outcome() == tiny.uninterrupted()


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_stop_leaves_no_process_and_loses_no_finished_run(tiny, name):
    tiny.set({"seeds": [0, 1], "task.params": {"pause": 0.1}})
    process = tiny.start_until("loss:3", *REPRO, env={"ZOO_SEED": "1"})
    wait_for(lambda: "[run 0] test: " in process.log.read_text())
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


def test_a_run_is_recorded_while_another_trains(tiny):
    tiny.set({"seeds": [0, 1]})
    eager = "from expcore.commands.repro import command as c; c._RECORD_SECONDS = 0; c.reproduce(2)"
    process = tiny.start_until("loss:3", sys.executable, "-c", eager, env={"ZOO_SEED": "1"})
    wait_for(lambda: recorded(tiny, "evaluate@0"))
    assert not recorded(tiny, "train-wrapper@1")
    assert "train-wrapper@0" not in tiny.dvc("status").output
    process.go_on()
    assert process.wait(90) == 0
    assert is_clean(tiny)


def test_an_edit_while_a_run_trains_records_nothing_and_keeps_the_run(tiny):
    process = tiny.start_until("loss:3", *REPRO)
    tiny.set({"train.epochs": 4})
    process.go_on()
    assert process.wait(90) == 2
    assert "train.epochs: 3 -> 4" in process.log.read_text()
    assert not recorded(tiny, "train-wrapper@0")
    tiny.set({"train.epochs": 3})
    assert "Trained" not in tiny.run(*REPRO).output
    assert tiny.starts() == [0]
    assert is_clean(tiny)


def test_an_edit_while_dvc_hashes_a_run_does_not_record_it(tiny):
    editing = (
        "from expcore.commands.repro.command import reproduce\n"
        "from expcore.dvc.stages import Stages\n"
        "hash = Stages.hash\n"
        "def edit(stages, name):\n"
        "    if name == 'evaluate@0':\n"
        "        open('stages/evaluate.py', 'a').write('EDITED = 1\\n')\n"
        "    hash(stages, name)\n"
        "Stages.hash = edit\n"
        "reproduce(1)"
    )
    assert "Running stage 'evaluate@0'" in tiny.run(sys.executable, "-c", editing).output
    assert tiny.starts() == [0]
    assert is_clean(tiny)


SCORE = "def score(task, data, directory):\n    return {'extra': {'value': 1.0}}\n"


@pytest.mark.parametrize("command", [REPRO, ("dvc", "repro")])
def test_an_edit_to_the_evaluation_during_training_that_is_undone_leaves_no_trace(tiny, command):
    tiny.write("project/evaluation.py", SCORE)
    tiny.set({"evaluate.target": "project.evaluation.score"})
    process = tiny.start_until("loss:3", *command)
    tiny.write("project/evaluation.py", SCORE.replace("1.0", "2.0"))
    process.go_on()
    assert process.wait(90)
    assert "has changed since prepare-run" in process.log.read_text()
    assert recorded(tiny, "train-wrapper@0")
    tiny.write("project/evaluation.py", SCORE)
    tiny.run(*command)
    assert tiny.json("runs/eval/0/metrics.json")["extra"] == {"value": 1.0}
    assert tiny.starts() == [0]


@pytest.mark.parametrize("command", [REPRO, ("dvc", "repro")])
def test_an_evaluate_script_that_is_edited_during_training_is_run(tiny, command):
    process = tiny.start_until("loss:3", *command)
    script = (tiny / "stages/evaluate.py").read_text()
    patch = "from project import zoo\nzoo.Classifier.metrics = lambda self, outputs: {'loss': 9.0}\n"
    tiny.write("stages/evaluate.py", patch + script)
    process.go_on()
    process.wait(90)
    tiny.run(*command)
    assert tiny.json("runs/eval/0/metrics.json")["test"]["loss"] == 9


def dry(space):
    """What `--dry` says of each run: the action, the reason and the time."""
    lines = space.expcore("repro", "--dry").stdout.splitlines()[1:]
    return {run: rest for run, *rest in (re.split(" {2,}", line) for line in lines[: lines.index("")])}


def test_dry_foretells_a_variant_whose_data_dvc_yaml_still_lacks(tiny):
    tiny.run(*REPRO)
    tiny.write("other/rows.csv", "a\n1\n")
    tiny.set({"variants": {"other": {"data": {"path": "other/rows.csv"}}}})
    before = [(tiny / name).read_bytes() for name in ("dvc.yaml", "runs/plan.json")]
    assert {run: action for run, (action, *_) in dry(tiny).items()} == {"0": "nothing", "other-0": "train"}
    assert [(tiny / name).read_bytes() for name in ("dvc.yaml", "runs/plan.json")] == before


def test_dry_foretells_training_evaluating_and_restoring_and_changes_nothing(tiny):
    tiny.set({"variants": {"wide": {"model": {"params": {"width": 16}}}}})
    assert dry(tiny)["0"] == ["train", "runs/train/0 does not exist", "-"]
    tiny.run(*REPRO)
    first, params = tiny.outcome(), (tiny / "params.yaml").read_text()
    assert {action for action, *_ in dry(tiny).values()} == {"nothing"}

    tiny.set({"variants.wide.model.params.width": 12, "evaluate.batch_size": 7})
    files = [*tiny.root.glob("runs/**/*.*"), *tiny.root.glob(".dvc/cache/**/*"), *tiny.root.glob("dvc.*")]
    before, said = [path.stat().st_mtime_ns for path in files], dry(tiny)
    assert [path.stat().st_mtime_ns for path in files] == before
    assert said["0"][:2] == ["evaluate", "the evaluate section"]
    assert said["wide-0"][:2] == ["train", "model.params.width: 16 -> 12"]
    assert "-" not in (said["0"][2], said["wide-0"][2])
    output = tiny.run(*REPRO).output
    assert "[run wide-0] Trained" in output
    assert "[run 0] Trained" not in output

    tiny.write("params.yaml", params)
    assert {action for action, *_ in dry(tiny).values()} == {"restore"}
    output = tiny.run(*REPRO).output
    assert "Restoring run 0, wide-0" in output
    assert "Starting run" not in output
    assert tiny.outcome() == first
    assert is_clean(tiny)


def test_plain_dvc_restores_what_was_recorded_in_bulk(tiny):
    tiny.run(*REPRO)
    shutil.rmtree(tiny / "runs")
    (tiny / "dvc.lock").unlink()
    output = tiny.dvc("repro").output
    assert "'train-wrapper@0' is cached" in output
    assert "'evaluate@0' is cached" in output


def test_a_stage_of_ones_own_between_training_and_evaluation_runs_in_its_turn(tiny):
    pipeline = read_yaml(tiny / "dvc.yaml")
    pipeline["stages"]["size"] = {
        "cmd": "wc -c runs/train/0/model.safetensors > size.txt",
        "deps": ["runs/train/0"],
        "outs": ["size.txt"],
    }
    pipeline["stages"]["evaluate"]["do"]["deps"].append("size.txt")
    tiny.write("dvc.yaml", to_yaml(pipeline))
    output = tiny.run(*REPRO).output
    assert "[run 0] Trained" in output
    assert re.findall("Running stage '(.*)'", output) == ["prepare-run", "size", "evaluate@0", "summarize"]
    assert is_clean(tiny)


@pytest.mark.parametrize("command", [REPRO, ("dvc", "repro")])
def test_an_evaluation_with_an_output_of_ones_own_runs_in_its_stage(tiny, command):
    writer = "def write(task, data, directory):\n    open('note.txt', 'w').close()\n    return {}\n"
    tiny.write("project/evaluation.py", writer)
    tiny.set({"evaluate.target": "project.evaluation.write"})
    pipeline = read_yaml(tiny / "dvc.yaml")
    pipeline["stages"]["evaluate"]["do"]["outs"].append("note.txt")
    tiny.write("dvc.yaml", to_yaml(pipeline))
    tiny.run(*command)
    assert is_clean(tiny)


@pytest.mark.parametrize("edit", ["", "EDITED = True\n"])
def test_a_kill_during_an_evaluation_leaves_no_process(tiny, tmp_path, edit):
    tiny.append("stages/evaluate.py", edit)
    tiny.write("project/evaluation.py", SLOW_EVALUATION)
    tiny.set({"seeds": [1], "evaluate.target": "project.evaluation.wait", "train.threads": "auto"})
    process = tiny.start(*REPRO, env={"FLAGS": str(tmp_path)})
    wait_for((tmp_path / "evaluating-1").exists)
    family = process.children(recursive=True)
    assert tiny.page_rows()["workspace"]["runs"][1]["status"] == "evaluating"
    process.kill()
    wait_for(lambda: all(map(is_gone, family)))
    assert [row["status"] for row in tiny.attempts()] == ["finished"]
    assert tiny.page_rows()["workspace"]["failures"][0]["stage"] == "evaluate"


FETCH = """stages:
  fetch:
    cmd: sleep 4 && cp data/digits.csv data/made.csv
    always_changed: true
    outs: [data/made.csv]
"""


def test_an_edit_with_the_old_size_and_mtime_retrains(tiny):
    tiny.expcore("repro")
    before = tiny.outcome()["runs/train/0/model.safetensors"]
    replace_unseen(tiny / "project/zoo.py", "width=8", "width=5")
    tiny.expcore("repro")
    assert tiny.outcome()["runs/train/0/model.safetensors"] != before


def test_training_waits_for_a_stage_that_dvc_runs_every_time(tiny):
    tiny.write("dvc.yaml", (tiny / "dvc.yaml").read_text().replace("stages:\n", FETCH, 1))
    tiny.set({"data.path": "data/made.csv"})
    tiny.run(*REPRO)
    assert recorded(tiny, "summarize")


def test_the_stages_of_another_project_run_first_if_this_one_needs_them(tiny):
    child = Workspace(tiny / "child")
    for name in ("stages", "project", "data"):
        shutil.copytree(tiny / name, child / name)
    child.write("params.yaml", (tiny / "params.yaml").read_text())
    child.set({"train.init": {"path": "../runs/train/0/model.safetensors"}})
    line = "      - ${data.path}\n"
    child.write("dvc.yaml", (tiny / "dvc.yaml").read_text().replace(line, f"{line}      - ../runs/train/0\n"))
    assert "DVC first updates" in child.expcore("repro", "--dry").stdout
    child.run(*REPRO)
    assert recorded(tiny, "train-wrapper@0")
    assert recorded(child, "summarize")


def test_an_edited_stage_script_runs_before_torch_is_imported(tiny):
    script = (tiny / "stages/train_wrapper.py").read_text()
    tiny.write("stages/train_wrapper.py", f"import sys\nassert 'torch' not in sys.modules\n{script}")
    tiny.run(*REPRO)
    assert recorded(tiny, "summarize")


def test_a_command_of_ones_own_is_run_by_dvc(tiny):
    tiny.append("project/zoo.py", "assert os.environ['WIDTH'] == '64'\n")
    pipeline = (tiny / "dvc.yaml").read_text()
    tiny.write("dvc.yaml", re.sub(r"cmd: (python -m stages\.\w+ --seed)", r"cmd: WIDTH=64 \1", pipeline))
    assert "gives train-wrapper a command or outputs of your own" in tiny.run(*REPRO).output
    assert tiny.json("results/record.json")["runs"][0]["variables"] == {"WIDTH": ["64"]}
    tiny.write("lr.yaml", "trials: 1\nspace: {train.epochs: [1]}")
    assert "a sweep runs only the stage's script" in tiny.expcore("sweep", "lr.yaml", code=2).output


def test_what_an_edited_script_does_after_its_stage_is_recorded(tiny):
    script = (tiny / "stages/evaluate.py").read_text()
    call = "    evaluate_seed(seed, variant)\n"
    tiny.write("stages/evaluate.py", script.replace(call, f"{call}    open('runs/eval/0/after', 'x')\n"))
    counting = "def count(task, data, directory):\n    print('EVALUATED')\n    return {}\n"
    tiny.write("project/evaluation.py", counting)
    tiny.set({"evaluate.target": "project.evaluation.count"})
    assert tiny.run(*REPRO).output.count("EVALUATED") == 1
    assert (tiny / "runs/eval/0/after").exists()
    assert is_clean(tiny)


def test_a_variant_with_other_kernels_than_the_base_gets_its_own(tiny):
    tiny.set({"train.portable": True, "variants": {"native": {"train": {"portable": False}}}})
    tiny.run(*REPRO)
    assert "MKL_CBWR" not in tiny.json("runs/variants/native/train/0/provenance.json")["kernels"]


def test_a_warning_of_prepare_run_is_shown_once(tiny):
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
        "import expcore.pipeline.preload, sys; assert 'expcore.pipeline.job' in sys.modules",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its stages")
def test_each_seed_keeps_to_its_core_and_the_fork_servers_death_fails_none(tiny):
    tiny.set({"seeds": [0, 1, 2]})
    process = tiny.start_until("loss:3", *REPRO, env={"ZOO_SEED": "0"})
    assert len(process.trainer.cpu_affinity()) == max(1, len(process.cpu_affinity()) // 2)
    server = process.trainer.parent().parent()
    assert "multiprocessing.forkserver" in " ".join(server.cmdline())
    server.kill()
    wait_for(lambda: is_gone(server))
    process.go_on()
    assert process.wait(90) == 0, process.log.read_text()
    assert "[run 0] test: " in process.log.read_text()


@pytest.mark.cuda
def test_seeds_side_by_side_on_gpus_match_dvc(tiny):
    tiny.set({"seeds": [0, 1], "train.device": "cuda"})
    tiny.run(*REPRO)
    assert tiny.outcome() == tiny.uninterrupted()
