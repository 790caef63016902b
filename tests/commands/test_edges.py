"""Configurations that build on others, under the real DVC."""

import json
import re

import pytest

from tests.pipeline.test_edges import provenance, starting_from, student_of

pytestmark = pytest.mark.dvc


def trained_runs(output):
    return sorted(re.findall(r"Run (\S+) on cpu", output))


def assert_clean(space):
    assert "up to date" in space.dvc("status").stdout


def test_a_parent_with_other_bytes_never_keeps_its_children(tiny):
    tiny.set({"model.target": "project.zoo.salted_network", "variants": {"student": student_of("base")}})

    def is_built_on_base():
        used = provenance(tiny, "student")["parents"]["base"]["weights"]
        return used == tiny.json("runs/train/0/provenance.json")["weights"]

    # DVC knows of no edge, so asked for the child alone it leaves the parent to that stage.
    assert trained_runs(tiny.dvc("repro", "train-variant@student-0").output) == ["0", "student-0"]
    assert trained_runs(tiny.dvc("repro").output) == []
    assert_clean(tiny)

    tiny.dvc("repro", "-f", "-s", "train-wrapper@0", env={"ZOO_SALT": "1"})
    assert not is_built_on_base()
    assert trained_runs(tiny.dvc("repro").output) == ["student-0"]
    assert is_built_on_base()

    # Here the parent is lost, and its child looks current until that is trained.
    tiny.run("rm", "-rf", "runs/train", ".dvc/cache")
    assert trained_runs(tiny.expcore("repro", env={"ZOO_SALT": "2"}).output) == ["0", "student-0"]
    assert is_built_on_base()
    assert_clean(tiny)


def test_a_failed_parent_skips_its_children_and_new_seeds_retrain_only_what_they_must(tiny):
    variants = {
        "pretrain": {"seeds": [0], "task": {"params": {"pause": "long"}}},
        "tuned": starting_from("pretrain"),
        "same": {"evaluate": {"batch_size": 2}},
    }
    tiny.set({"seeds": [0, 1], "variants": variants})
    output = tiny.expcore("repro", "-j", "2", code=1).output
    assert trained_runs(output) == ["0", "1", "pretrain-0"]
    assert "Not finished: run pretrain-0." in output
    assert "Skipped, since they need one of those: run tuned-0, tuned-1." in output
    assert (tiny / "runs/variants/same/eval/1/metrics.json").exists()

    tiny.set({"variants.pretrain.task.params.pause": 0.0001})
    assert trained_runs(tiny.expcore("repro", "-j", "2").output) == ["pretrain-0", "tuned-0", "tuned-1"]
    assert_clean(tiny)

    tiny.commit()
    output = tiny.dvc("exp", "run", "-S", "variants.pretrain.seeds=[0,1]").output
    assert trained_runs(output) == ["pretrain-1", "tuned-1"]
    assert provenance(tiny, "tuned", 1)["parents"]["pretrain"]["seed"] == 1
    assert_clean(tiny)


def test_a_sweep_of_fine_tunings_pretrains_once(tiny):
    pretrain = {"seeds": [0], "task": {"params": {"pause": 0.1}}}
    tiny.set(
        {"variants": {"pretrain": pretrain, "tuned": starting_from("pretrain"), "other": student_of("base")}}
    )
    tiny.commit()
    tiny.write(
        "lr.yaml", "variant: tuned\ntrials: 3\nseeds: [5]\nspace: {optimizer.params.lr: [0.1, 0.01, 0.001]}\n"
    )
    found = json.loads(tiny.expcore("sweep", "lr.yaml", "--json", "-j", "2").stdout)
    assert [trial["state"] for trial in found["trials"]] == ["complete"] * 3
    assert "-S +variants.tuned.optimizer.params.lr=" in found["command"]
    locks = [
        tiny.git("show", f"{ref}:dvc.lock")
        for ref in tiny.git("for-each-ref", "--format=%(refname)", "refs/exps").split()
    ]
    # A run's log has times, so two trainings would have two hashes.
    outputs = {
        re.search(r"outs:\s+- path: runs/variants/pretrain/train/0\s+hash: md5\s+md5: (\S+)", lock)[1]
        for lock in locks
    }
    assert (len(locks), len(outputs)) == (3, 1)
    assert not any("other" in lock for lock in locks)
