"""`runtime.executor` on a real Dask scheduler with two workers."""

import json

import pytest

from expcore import UserError
from expcore.launch.dask import unfitness
from expcore.pipeline.prepare import prepare_run
from tests.clusters import CHAIN, dask_cluster, page_statuses, release_until, results, waiting_trainer
from tests.harness import is_gone, wait_for

DASK, SLURM = "expcore.executors.Dask", "expcore.executors.Slurm"


def log_of(space, run):
    return next(space.root.glob(f".expcore/submissions/*/logs/*-{run}.log")).read_text()


@pytest.fixture
def flag(tmp_path):
    return tmp_path / "flag"


@pytest.fixture
def cluster(tmp_path, tiny, flag):
    with dask_cluster(
        tmp_path, {"ZOO_TRIP": "loss:7:wait", "ZOO_FLAG": str(flag), "ZOO_LR": "0.02"}
    ) as space:
        tiny.set({"runtime.executor": {"target": DASK, "params": {"address": space.address}}})
        yield space
        flag.unlink(missing_ok=True)


@pytest.mark.dvc
def test_a_chain_outlasts_a_lost_worker_an_edit_and_a_killed_command(tiny, cluster, flag):
    tiny.set({"variants": CHAIN, "data.path": str(tiny / "data/digits.csv")})
    reference = tiny.copy(tiny.root.with_name("reference"))
    tiny.commit()
    command = tiny.start("expcore", "repro")
    trainer = waiting_trainer(flag)  # Only the pretraining waits.
    assert page_statuses(tiny)["workspace:pretrain"] == "running"
    assert page_statuses(tiny)["workspace:tuned"] == "queued"

    code = (tiny / "project/zoo.py").read_text()
    tiny.write("project/zoo.py", "half an edit (")
    next(worker for worker in cluster.workers.values() if worker in trainer.parents()).kill()
    wait_for(lambda: "another process is working on the attempt" in log_of(tiny, "pretrain-0"))
    release_until(flag, lambda: [row for row in tiny.attempts() if row["variant"] == "tuned"])
    tiny.kill(command)
    assert is_gone(trainer)

    tiny.write("project/zoo.py", code)
    tiny.expcore("repro")
    assert "up to date" in tiny.dvc("status").stdout
    provenance = tiny.json("runs/variants/pretrain/train/0/provenance.json")
    assert provenance["git"]["commit"] == tiny.git("rev-parse", "HEAD")
    assert not provenance["git"]["dirty"]
    assert [start["step"] for start in provenance["starts"]] == [0, 8]
    reference.set({"data.path": str(reference / "data/digits.csv")})
    reference.stages()
    expected = {
        name: text.replace(b"/reference/", f"/{tiny.root.name}/".encode())
        for name, text in results(reference).items()
    }
    assert results(tiny) == expected


@pytest.mark.dvc
def test_a_stop_saves_the_runs_and_a_failure_shows_its_log(tiny, cluster, flag):
    tiny.set({"variants": {"slow": CHAIN["pretrain"], "broken": {"task": {"params": {"pause": "long"}}}}})
    command = tiny.start("expcore", "repro")
    waiting_trainer(flag)
    wait_for(lambda: "Run broken-0 failed. Its log is" in command.log.read_text())
    assert "[run broken-0] TypeError" in command.log.read_text()
    assert tiny.page_rows()["workspace:broken"]["failures"][0]["message"].startswith("TypeError")
    command.terminate()
    wait_for(lambda: "Asked to stop" in log_of(tiny, "slow-0"))
    flag.unlink()
    assert command.wait() == 75
    assert [row["status"] for row in tiny.attempts() if row["variant"] == "slow"] == ["stopped"]


@pytest.mark.dvc
def test_a_sweep_runs_its_trials_on_the_workers_and_one_with_other_packages_is_refused(
    tiny, cluster, tmp_path
):
    tiny.commit()
    tiny.write("lr.yaml", "trials: 2\nspace: {optimizer.params.lr: [0.1, 0.01]}\n")
    found = json.loads(tiny.expcore("sweep", "lr.yaml", "--json", "-j", "2").stdout)
    assert [trial["state"] for trial in found["trials"]] == ["complete"] * 2
    assert len(tiny.json(".expcore/sweeps/lr/trials/lr-0/trial.json")["validations"]) == 3

    tiny.set({"runtime.executor.params.resources": {"TPU": 1}})
    assert (
        "needs the resources {'TPU': 1.0}, which no Dask worker has" in tiny.expcore("repro", code=2).output
    )
    tiny.set({"runtime.executor.params.resources": {}})
    (other := tmp_path / "other/numpy-1.0.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Metadata-Version: 2.1\nName: numpy\nVersion: 1.0\n")
    cluster.add_worker("odd", env={"PYTHONPATH": str(other.parent)})
    output = tiny.expcore("repro", code=2).output
    assert "The Dask worker odd at" in output
    assert "numpy 1.0, not" in output
    assert not tiny.attempts()


def test_a_worker_that_cannot_see_the_project_says_so(tmp_path):
    assert "does not share the project's file system" in unfitness(str(tmp_path / "elsewhere"), {})


@pytest.mark.parametrize(
    ("target", "params", "more", "message"),
    [
        ("expcore.executors.slurm", {}, {}, "Did you mean 'expcore.executors.Slurm'"),
        (SLURM, {"time": 60}, {}, "runtime.executor.params.time needs a unit"),
        (SLURM, {"time": "1m"}, {}, "at least 2m"),
        (SLURM, {"mem": "1G"}, {}, "unknown key runtime.executor.params.mem. Did you mean 'memory'"),
        (SLURM, {"options": {"output": "x"}}, {}, "the option output, which expcore sets itself"),
        (SLURM, {}, {"variants.a.runtime.executor": None}, "variants.a.runtime.executor: a study has one"),
        (DASK, {}, {}, "exactly one of address and scheduler_file"),
        (DASK, {"address": "a"}, {"runtime.nodes": 2, "train.processes": 2}, "nodes must be 1 under Dask"),
    ],
)
def test_a_mistake_in_the_executor_stops_prepare_run(tiny, target, params, more, message):
    tiny.set({"runtime.executor": {"target": target, "params": params}, **more})
    with tiny.entered(), pytest.raises(UserError, match=message):
        prepare_run()
