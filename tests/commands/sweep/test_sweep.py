"""Sweeps through the real command, with DVC, git and signals."""

import json
import os
import shlex
import signal

import pytest

from tests.harness import wait_for

pytestmark = pytest.mark.dvc

LR = "space: {optimizer.params.lr: {low: 1e-4, high: 0.3, log: true}}\n"


def sweep(space, *more):
    return json.loads(space.expcore("sweep", "lr.yaml", "--json", *more).stdout)


def experiments(space):
    return set(space.git("for-each-ref", "--format=%(refname:lstrip=4)", "refs/exps").split())


def test_a_killed_sweep_continues_from_a_snapshot_and_its_trials_are_experiments(tiny):
    tiny.set({"runtime.checkpoint_steps": 4, "variants": {"wide": {"model": {"params": {"width": 16}}}}})
    tiny.write("lr.yaml", "trials: 2\nspace: {optimizer.params.lr: {low: 0.01, high: 0.1}}\n")
    before, code = tiny.git("status", "--porcelain", "--ignored"), (tiny / "project/zoo.py").read_text()
    tiny.kill(tiny.start_until("loss:14", "expcore", "sweep", "lr.yaml"))

    tiny.set({"train.epochs": 4})
    assert "train.epochs: 3 -> 4" in tiny.expcore("sweep", "lr.yaml", code=2).stderr
    tiny.set({"train.epochs": 3})
    process = tiny.start_until("loss:14", "expcore", "sweep", "lr.yaml", "--json")
    tiny.write("project/zoo.py", "raise SystemExit('An edit reached a trial.')\n")
    flag = process.go_on.__self__
    wait_for(lambda: flag.unlink(missing_ok=True) or process.poll() is not None, 300)
    assert process.wait() == 0, process.log.read_text()
    tiny.write("project/zoo.py", code)

    found = sweep(tiny)
    assert [(each["name"], each["state"]) for each in found["trials"]] == [
        ("lr-0", "complete"),
        ("lr-1", "complete"),
    ]
    assert found["best"] == min(found["trials"], key=lambda each: each["value"])["name"]
    assert set(tiny.git("status", "--porcelain", "--ignored").splitlines()) - {
        "!! .expcore/",
        "!! .dvc/cache/",
    } == set(before.splitlines())
    assert tiny.attempts() == []
    shown = json.loads(tiny.dvc("exp", "show", "--json").stdout)[1]["experiments"]
    assert {each["name"] for each in shown} == {"lr-0", "lr-1"}
    tiny.dvc("exp", "apply", "lr-0")
    assert tiny.starts() in ([0, 8], [0, 12])  # The newest checkpoint may not have been written yet.
    assert not (tiny / "results/variants/wide").exists()
    assert tiny.outcome() == tiny.uninterrupted()
    assert tiny.json("results/metrics.json")["val"]["loss"]["mean"] == found["trials"][0]["value"]


def test_a_search_repeats_exactly_across_kills_and_stops(tiny):
    tiny.set({"runtime.checkpoint_steps": 4, "train.epochs": 4})
    tiny.write("lr.yaml", f"trials: 9\n{LR}")
    other = tiny.copy(tiny.root.with_name("other"))
    expected = sweep(other)
    pruned = [each["name"] for each in expected["trials"] if each["state"] == "pruned"]
    assert pruned
    assert experiments(other) == {each["name"] for each in expected["trials"]} - set(pruned)
    assert (other / f".expcore/sweeps/lr/trials/{pruned[0]}/runs/0/history.csv").exists()
    assert len(list(other.root.glob(".dvc/cache/files/md5/*/*.dir"))) == 2 * (9 - len(pruned))

    for number, how in [(1, "all"), (5, "parent"), (6, "stop"), (7, "all")]:
        process = tiny.start("expcore", "sweep", "lr.yaml")
        wait_for((tiny / f".expcore/sweeps/lr/trials/lr-{number}/report.json").exists, 300)
        if how == "all":
            tiny.kill(process)
        else:
            process.send_signal(signal.SIGKILL if how == "parent" else signal.SIGTERM)
            assert process.wait() == (-9 if how == "parent" else 75)
    assert sweep(tiny) == expected
    assert experiments(tiny) == experiments(other)
    assert tiny.attempts() == []


def test_two_jobs_outlast_a_diverging_trial_and_confirm_the_winner(tiny):
    tiny.set({"optimizer.target": "torch.optim.SGD", "seeds": [3]})
    tiny.append(".gitignore", "/data/\n")
    tiny.git("rm", "-rq", "--cached", "data")
    tiny.commit()
    tiny.write("lr.yaml", "trials: 4\nconfirm: [100, 101]\nspace: {optimizer.params.lr: [0.1, 1e38]}\n")
    found = sweep(tiny, "-j", "2")
    assert {(each["params"]["optimizer.params.lr"], each["state"]) for each in found["trials"]} == {
        (0.1, "complete"),
        (1e38, "failed"),
    }
    assert {"lr-base", f"{found['best']}-confirm"} <= experiments(tiny)
    (diverged,) = (row for row in tiny.page_rows().values() if row["status"] == "failed")
    (failure,) = diverged["failures"]
    assert (diverged["params"]["optimizer.params.lr"], failure["seed"], failure["stage"]) == (
        1e38,
        0,
        "train-wrapper",
    )
    assert "Lower optimizer.params.lr" in failure["message"]
    base = tiny.git("for-each-ref", "--format=%(objectname)", "refs/exps/*/*/lr-base")
    assert tiny.git("show", f"{base}:results/seeds.csv").count("\n10") == 2
    assert "identical" in tiny.expcore("verify", found["best"], "--exact").stdout

    last = tiny.expcore("sweep", "lr.yaml").stdout.splitlines()[-1]
    assert last == found["command"] == "dvc exp run -S optimizer.params.lr=0.1"
    tiny.run(*shlex.split(last))
    assert tiny.json("results/record.json")["params"]["optimizer.params.lr"] == 0.1
    assert (tiny / "runs/train/3").exists()


def test_a_misspelt_metric_stops_the_first_trial_and_can_be_corrected(tiny):
    tiny.write("lr.yaml", f"trials: 1\nmetric: val/acuracy\n{LR}")
    assert "Did you mean 'val/accuracy'?" in tiny.expcore("sweep", "lr.yaml", code=2).stderr
    tiny.write("lr.yaml", f"trials: 1\nmetric: val/accuracy\n{LR}")
    assert sweep(tiny)["best"] == "lr-0"


FETCH = """stages:
  fetch:
    cmd: cp data/digits.csv data/made.csv
    deps: [data/digits.csv]
    outs: [data/made.csv]
"""
NOTES_ITS_DATA = """
_blobs = blobs

def blobs(path):
    with open(os.environ["NOTED"], "a") as file:
        print(path.stat().st_ino, path.stat().st_mtime_ns, file=file)
    return _blobs(path)
"""


def test_the_trials_of_a_job_read_one_copy_of_the_data_with_no_git_identity(tiny, tmp_path):
    tiny.write("dvc.yaml", (tiny / "dvc.yaml").read_text().replace("stages:\n", FETCH, 1))
    tiny.set({"data.path": "data/made.csv"})
    tiny.append("project/zoo.py", NOTES_ITS_DATA)
    tiny.dvc("repro", "fetch")
    tiny.write("lr.yaml", f"trials: 3\n{LR}")
    tiny.expcore("sweep", "lr.yaml", env={"NOTED": str(tmp_path / "noted"), "GIT_CONFIG_GLOBAL": os.devnull})
    reads = (tmp_path / "noted").read_text().splitlines()
    assert (len(reads), len(set(reads))) == (6, 1)
    assert experiments(tiny) == {"lr-0", "lr-1", "lr-2"}


def test_folds_are_refused(project):
    project.set({"data.folds": 2, "data.params.test": None, "seeds": [0, 1]})
    project.write("lr.yaml", f"trials: 1\nseeds: [0, 1]\n{LR}")
    assert "Set data.folds to null" in project.expcore("sweep", "lr.yaml", code=2).stderr


def test_a_trial_of_two_processes_reports(project):
    project.set({"train.processes": 2, "train.epochs": 1})
    project.write("lr.yaml", f"trials: 1\nseeds: [0, 1]\n{LR}")
    project.expcore("sweep", "lr.yaml")
    assert project.json(".expcore/sweeps/lr/trials/lr-0/report.json")["step"] > 0
    assert experiments(project) == {"lr-0"}
