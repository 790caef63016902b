"""`runtime.executor` on a real SLURM cluster of two nodes. Each test starts its own, and stops it again."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests import zoo
from tests.clusters import CHAIN, page_statuses, release_until, results, slurm_cluster, waiting_trainer
from tests.harness import Workspace, wait_for

pytestmark = pytest.mark.slurm


@pytest.fixture(scope="module")
def unrun(tmp_path_factory):
    return Workspace.create(tmp_path_factory.mktemp("slurm") / "unrun", {**zoo.PROJECT, "variants": CHAIN})


@pytest.fixture(scope="module")
def by_dvc(unrun):
    space = unrun.copy(unrun.root.with_name("by dvc"))
    space.dvc("repro")
    return results(space)


@pytest.fixture
def start(unrun, tmp_path):
    """Start a cluster, and return a study on it. With `waits`, its pretraining waits in step 8."""
    with ExitStack() as stack:

        def started(settings="", accounting=False, waits=False, **params):
            space = unrun.copy(tmp_path / "my projet é")
            space.cluster = stack.enter_context(slurm_cluster(settings, accounting))
            space.flag = tmp_path / "flag"
            cue = {"ZOO_TRIP": "loss:7:wait", "ZOO_FLAG": str(space.flag), "ZOO_LR": "0.02"}
            space.env = space.cluster.env | (cue if waits else {})
            space.set(
                {
                    "runtime.executor": {
                        "target": "expcore.executors.Slurm",
                        "params": {"memory": "2G", **params},
                    }
                }
            )
            stack.callback(space.flag.unlink, missing_ok=True)
            stack.callback(space.close)
            return space

        yield started


def job_of(space):
    """The id of the job whose run waits at the cue."""
    variables = waiting_trainer(space.flag).environ()
    index = variables.get("SLURM_ARRAY_TASK_ID")
    return f"{variables['SLURM_ARRAY_JOB_ID']}_{index}" if index else variables["SLURM_JOB_ID"]


def logs(space):
    return "".join(path.read_text() for path in space.root.glob(".expcore/submissions/*/*/*_log.out"))


def finish_the_step_once_told(space, times=1):
    wait_for(lambda: logs(space).count("Asked to stop") >= times, 240)
    space.flag.unlink()


def all_jobs(space):
    return space.run("squeue", "--noheader", "--array", "--states=all", "--format=%i").stdout.split()


def assert_recorded(space, by_dvc):
    assert results(space) == by_dvc
    assert "up to date" in space.dvc("status").stdout


def starts(space):
    return [start["step"] for start in space.json("runs/variants/pretrain/train/0/provenance.json")["starts"]]


def test_a_detached_study_leaves_no_process_runs_frozen_code_and_is_never_submitted_twice(start, by_dvc):
    space = start(waits=True)
    space.set({"variants.tuned.runtime.executor.params.memory": "3G"})
    space.expcore("repro", "--detach")
    commands = [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(space.root)]
    assert commands == []
    job = job_of(space)
    assert "3G" in space.run("squeue", "--noheader", "--states=pending", "--format=%m %r").stdout
    assert page_statuses(space)["workspace:pretrain"] == "running"
    assert page_statuses(space)["workspace:tuned"] == "queued"
    assert "1 pending (Dependency)" in space.expcore("repro", "--detach").output

    attached = space.start("expcore", "repro")
    wait_for(lambda: "Starting run" in attached.log.read_text())
    space.kill(attached)
    space.run("scontrol", "requeue", job)
    finish_the_step_once_told(space)
    code = (space / "project/zoo.py").read_text()
    space.write("project/zoo.py", "half an edit (")
    wait_for(lambda: not space.run("squeue", "--noheader").stdout, 240)
    space.write("project/zoo.py", code)
    assert "Submitted" not in space.expcore("repro", "--detach").output
    assert len(all_jobs(space)) == 3
    assert starts(space) == [0, 8]
    assert_recorded(space, by_dvc)


def test_the_time_limit_saves_and_requeues(start, by_dvc):
    space = start(waits=True, time="2m")
    command = space.start("expcore", "repro")
    waiting_trainer(space.flag)
    finish_the_step_once_told(space)
    assert command.wait(240) == 0, command.log.read_text()
    assert starts(space) == [0, 8]
    assert_recorded(space, by_dvc)


@pytest.mark.parametrize("partition", ["usual", "graceful"])
def test_a_preempted_run_saves_and_continues(start, by_dvc, partition):
    space = start(waits=True, partition=partition)
    command = space.start("expcore", "repro")
    waiting_trainer(space.flag)
    space.run("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    finish_the_step_once_told(space)
    assert command.wait(300) == 0, command.log.read_text()
    assert starts(space) == [0, 8]
    assert_recorded(space, by_dvc)


def test_a_cancelled_or_killed_run_names_its_reason_and_the_same_command_continues(start, by_dvc):
    space = start(waits=True)
    command = space.start("expcore", "repro")
    waiting_trainer(space.flag).kill()
    space.flag.unlink()
    assert command.wait(120) == 1
    output = command.log.read_text()
    assert "was killed by signal 9" in output
    assert Path(re.search(r"Run pretrain-0 failed. Its log is (.*)", output)[1]).is_file()
    assert "Skipped, since they need one of those: run tuned-0" in output

    command = space.start("expcore", "repro")
    space.run("scancel", job_of(space))
    finish_the_step_once_told(space)
    assert command.wait(120) == 75
    assert "Run pretrain-0 was cancelled" in command.log.read_text()
    space.expcore("repro")
    assert starts(space) == [0, 8]
    assert_recorded(space, by_dvc)


def test_work_of_earlier_inputs_is_kept_and_not_recorded_and_can_be_cancelled(start):
    space = start(waits=True)
    space.expcore("repro", "--detach")
    waiting_trainer(space.flag)
    space.set({"variants.pretrain.optimizer.params.lr": 0.03})
    assert (
        "still has run pretrain-0, tuned-0 with earlier inputs" in space.expcore("repro", "--detach").output
    )
    assert "Cancelled run pretrain-0, tuned-0." in space.expcore("cancel", "--outdated").stdout
    finish_the_step_once_told(space)
    space.set({"evaluate.batch_size": 4})
    space.expcore("repro")
    assert space.json("results/variants/pretrain/record.json")["params"]["optimizer.params.lr"] == 0.03
    assert [(row["variant"], row["status"], row["step"]) for row in space.attempts()] == [
        ("pretrain", "stopped", 8)
    ]
    assert "up to date" in space.dvc("status").stdout


def test_where_requeueing_is_off_the_command_submits_the_run_and_its_child_again(start, by_dvc):
    space = start(waits=True, options={"no-requeue": True})
    command = space.start("expcore", "repro")
    space.run("scancel", "--signal=USR2", job_of(space))
    finish_the_step_once_told(space)
    assert command.wait(240) == 0, command.log.read_text()
    assert starts(space) == [0, 8]
    assert_recorded(space, by_dvc)


def test_a_run_that_makes_no_progress_is_not_requeued_for_ever(start):
    space = start()
    space.write(
        "project/evaluation.py",
        "import time\n\ndef endless(*_):\n    print('evaluating')\n    time.sleep(600)\n",
    )
    space.set({"variants": {}, "evaluate.target": "project.evaluation.endless"})
    command = space.start("expcore", "repro")
    for times in range(1, 5):  # The first job trains, which is progress.
        wait_for(lambda: logs(space).count("evaluating") == times, 120)  # noqa: B023
        space.run("scancel", "--signal=USR2", *all_jobs(space))
    assert command.wait(120) == 1
    assert "got no further in 3 jobs in a row" in command.log.read_text()


def test_too_little_memory_a_lost_node_and_a_refusal_each_give_their_reason(start):
    space = start(waits=True, options={"no-requeue": True})
    space.set({"variants.small.runtime.executor.params.memory": "50M", "variants.small.train.epochs": 10_000})
    command = space.start("expcore", "repro")
    node = waiting_trainer(space.flag).environ()["SLURMD_NODENAME"]
    wait_for(lambda: "Run small-0" in command.log.read_text())
    space.run("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    wait_for(lambda: "Run pretrain-0 " in command.log.read_text() or space.flag.unlink(missing_ok=True), 120)
    assert command.wait(120) == 1
    output = command.log.read_text()
    assert re.search(r"Run small-0 ran out of memory.*Its log is .*_log.out", output), output
    assert re.search(r"Run pretrain-0 lost its node. Its log is .*_log.out", output), output
    space.set({"runtime.executor.params.partition": "none"})
    output = space.expcore("repro", code=2).output
    assert re.search(r"SLURM refuses run pretrain-0: .*invalid partition.* The script is .*\.sh", output), (
        output
    )


def test_a_sites_limits_on_arrays_and_queued_jobs_hold_with_accounting(start):
    space = start("MaxArraySize=2\n", accounting=True)
    space.run("sacctmgr", "-i", "modify", "user", "root", "set", "MaxSubmitJobs=3")
    space.set({"seeds": [0, 1, 2]})
    output = space.expcore("repro", "--detach").output
    assert "This site lets you queue 3 jobs" in output
    assert "4 runs found no room in the queue" in output
    space.expcore("repro")
    assert len(all_jobs(space)) == 7
    assert "up to date" in space.dvc("status").stdout


def test_a_run_spans_two_nodes_and_continues_after_the_time_limit(start):
    space = start(waits=True)
    space.set({"variants": {}, "optimizer.params.lr": 0.02, "train.processes": 2, "task.params.pause": 0.3})
    alone = space.copy(space.root.with_name("alone"))
    alone.dvc("repro")
    space.set({"runtime.nodes": 2})
    command = space.start("expcore", "repro")
    space.run("scancel", "--signal=USR2", job_of(space))
    wait_for(lambda: list(space.root.glob(".expcore/launches/*/stop")))
    assert space.run("squeue", "--noheader", "--format=%N").stdout.strip() == "one,two"
    space.flag.unlink()
    assert command.wait(240) == 0, command.log.read_text()
    first, second = space.starts()
    assert first == 0
    assert 8 <= second < 18  # The ranks look for the word to stop only now and then.
    assert results(space) == results(alone)


def test_a_killed_sweep_continues_its_trials(start):
    space = start(waits=True)
    space.set({"variants": {}})
    space.commit()
    space.write("lr.yaml", "trials: 2\nspace: {optimizer.params.lr: [0.02, 0.1]}\n")
    command = space.start("expcore", "sweep", "lr.yaml", "-j", "2")
    waiting_trainer(space.flag)
    space.kill(command)
    command = space.start("expcore", "sweep", "lr.yaml", "-j", "2", "--json")
    release_until(space.flag, lambda: command.poll() is not None)
    assert command.returncode == 0, command.log.read_text()
    output = command.log.read_text()
    assert [trial["state"] for trial in json.loads(output[output.index("{\n") :])["trials"]] == [
        "complete"
    ] * 2
