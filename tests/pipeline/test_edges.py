"""Configurations that build on others, with the four stages in this process."""

import shutil

import pytest
import torch

import expcore
from expcore import UserError
from expcore.checkpoint.weights import read_weights
from expcore.commands.adopt import adopt
from expcore.commands.check.command import check
from expcore.pipeline.prepare import prepare_run
from expcore.plan.inputs import all_inputs
from expcore.plan.project import Project


def trained(name):
    return {"target": "expcore.trained", "params": {"name": name}}


def starting_from(name, **more):
    return {"train": {"init": {"from": name}}, **more}


def student_of(name):
    return {"task": {"target": "project.zoo.Student", "params": {"teacher": trained(name)}}}


CHAIN = {
    "pretrain": {"seeds": [0], "optimizer": {"params": {"lr": 0.02}}},
    "tuned": starting_from("pretrain"),
    "student": student_of("tuned"),
    "judged": {"evaluate": {"target": "project.zoo.agreement", "params": {"judge": trained("pretrain")}}},
}


def provenance(space, name, seed=0):
    return space.json(f"runs/variants/{name}/train/{seed}/provenance.json")


def fingerprints(space):
    with space.entered():
        return {name: inputs.plan.fingerprint for name, inputs in all_inputs(Project.here()).items()}


def test_children_use_their_parents_weights_and_record_them(tiny):
    frozen = starting_from("pretrain", optimizer={"params": {"lr": 0}})
    tiny.set({"seeds": [0, 1], "variants": {**CHAIN, "frozen": frozen}})
    table = " ".join(tiny.stages().split())

    def weights(name, seed):
        return read_weights(tiny / f"runs/variants/{name}/train/{seed}/model.safetensors")

    assert torch.equal(weights("frozen", 1)["model.0.weight"], weights("pretrain", 0)["model.0.weight"])
    assert torch.equal(weights("student", 1)["teacher.model.0.weight"], weights("tuned", 1)["model.0.weight"])
    assert tiny.json("results/variants/student/record.json")["runs"][1]["ancestors"] == {
        "pretrain-0": provenance(tiny, "pretrain")["weights"],
        "tuned-1": provenance(tiny, "tuned", 1)["weights"],
    }
    assert "share one run of pretrain, so their spread leaves its variance out" in table
    assert tiny.json("runs/variants/judged/eval/1/metrics.json")["test"]["distance"] > 0
    assert [path.name for path in (tiny / "runs/variants/pretrain/train/1").iterdir()] == ["unused.txt"]
    assert (tiny / "results/variants/pretrain/seeds.csv").read_text().count("\n") == 2
    # It differs from the base only in its evaluation.
    assert provenance(tiny, "judged")["starts"] == tiny.json("runs/train/0/provenance.json")["starts"]


def test_an_edit_changes_the_plans_of_what_follows_from_it_and_no_other(tiny):
    tiny.write("project/early.py", "from project.zoo import Classifier\n")
    tiny.set({"variants": CHAIN, "variants.pretrain.task": {"target": "project.early.Classifier"}})

    def changed_by(edit):
        before = fingerprints(tiny)
        edit()
        return [name for name, now in fingerprints(tiny).items() if now != before[name]]

    assert changed_by(lambda: tiny.append("project/early.py", "A = 1\n")) == ["pretrain", "tuned", "student"]
    assert changed_by(lambda: tiny.set({"variants.tuned.train.epochs": 2})) == ["tuned", "student"]
    assert changed_by(lambda: tiny.set({"variants.pretrain.evaluate.batch_size": 2})) == []
    assert changed_by(lambda: tiny.set({"variants.pretrain.runtime.workers": 1, "seeds": [0, 1]})) == []


def test_a_student_loads_by_itself_with_a_teacher_that_only_stored_its_changes(tiny):
    tiny.write("project/early.py", "from project.zoo import network\n")
    variants = {
        "pretrain": {"model": {"target": "project.early.network"}},
        "adapter": {"train": {"init": {"from": "pretrain"}, "save": "trainable"}},
        "again": starting_from("adapter", optimizer={"params": {"lr": 0}}),
        "student": student_of("adapter"),
        "direct": student_of("pretrain"),
    }
    tiny.set({"variants": variants})
    tiny.stages()
    assert "project/early.py" in provenance(tiny, "direct")["plan"]["inputs"]
    with tiny.entered():
        adapter = expcore.load("runs/variants/adapter/train/0")
        for name in ("pretrain", "adapter"):
            shutil.rmtree(f"runs/variants/{name}")
        student, again = (expcore.load(f"runs/variants/{name}/train/0") for name in ("student", "again"))
    inputs = torch.randn(4, 6)
    assert torch.equal(student.teacher(inputs), adapter(inputs))
    assert torch.equal(again.model[0].weight, adapter.model[0].weight)


TABLE = {"data": {"path": "data/digits.csv", "params": {"label": "digit"}}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"variants": {"pre": {}, "a": starting_from("pree")}},
            "init.from: no .* 'pree'. Did you mean 'pre'",
        ),
        ({"variants": {"a": student_of("b"), "b": {}}}, r"a.task.params.teacher.params.name: move b above a"),
        ({"variants": {"a": starting_from("a")}}, "a cannot build on itself"),
        ({"variants": {"a": student_of(None)}}, "no configuration is named None"),
        ({"train.continue_from": "a", "variants": {"a": {}}}, "the base comes first"),
        (
            {"seeds": [0, 1, 2], "variants": {"a": {"seeds": [0, 1]}, "b": starting_from("a")}},
            "a has seeds 0, 1, and not seed 2.* change variants.a.seeds or variants.b.seeds",
        ),
        (
            {"seeds": [0, 1], "variants": {"a": {"seeds": [0]}, "b": {"train": {"continue_from": "a"}}}},
            "continues only its own seed",
        ),
        ({"variants": {"a": {"train": {"init": {"from": "base", "ema": True}}}}}, "base has no train.ema"),
        (
            {"variants": {"a": {}, "b": {"train": {"init": {"path": "runs/variants/a/train/{seed}"}}}}},
            "write `init: {from: a}`",
        ),
        (
            {"variants": {"a": {"task": {"params": {"pause": "runs/train/0"}}}}},
            "write `{target: expcore.trained, params: {name: base}}`",
        ),
        (
            {**TABLE, "variants": {"a": starting_from("base", data={"params": {"split_seed": 1}})}},
            "by another data.params.split_seed, and so may train on held-out examples of a",
        ),
        (
            {**TABLE, "variants": {"a": {"data": {"params": {"val": 0.02}}}, "b": starting_from("a")}},
            "by another data.params.val",
        ),
        (
            {**TABLE, "seeds": [0, 1], "variants": {"a": starting_from("base", data={"folds": 2})}},
            "by another data.folds",
        ),
    ],
)
def test_a_bad_edge_is_refused_before_anything_trains(tiny, changes, message):
    tiny.set(changes)
    with tiny.entered(), pytest.raises(UserError, match=message):
        prepare_run()


def test_a_child_can_be_removed(tiny):
    for variants in (CHAIN, {}):
        tiny.set({"variants": variants})
        with tiny.entered():
            prepare_run()
    assert [path.name for path in (tiny / "runs/plans").glob("*/")] == ["base"]


def test_trained_outside_params_says_where_it_belongs():
    with pytest.raises(UserError, match=r"\{target: expcore.trained, params: \{name: base\}\}"):
        expcore.trained("base")


def test_check_tries_a_child_on_a_trial_of_its_parents(tiny):
    tiny.set({"variants": CHAIN})
    said = []
    with tiny.entered():
        assert check(variant="student", second_process=False, say=said.append) is None
        assert check(variant="judged", second_process=False, say=said.append) is None
    assert any("teacher" in line for line in said)
    assert said.count("ok  the same across a resume from step 2") == 2
    assert not (tiny / "runs").exists()


def test_adopt_keeps_a_child_whose_parent_keeps_its_weights(tiny):
    tiny.set({"variants": {"tuned": starting_from("base"), "student": student_of("tuned")}})
    tiny.stages()
    before = provenance(tiny, "student")
    tiny.append("project/zoo.py", "UNUSED = 1\n")
    with tiny.entered():
        adopt([])
    tiny.stages()
    after = provenance(tiny, "student")
    assert after["plan"]["fingerprint"] != before["plan"]["fingerprint"]
    assert (after["weights"], after["starts"][-1]["step"]) == (before["weights"], 18)
    assert not after["adopted"][-1]["exact"]


def test_an_edit_to_a_parents_training_makes_its_childrens_results_stale(tiny):
    tiny.set({"variants": {name: CHAIN[name] for name in ("pretrain", "tuned", "student")}})
    tiny.stages()
    with tiny.entered():
        tiny.set({"variants.pretrain.evaluate.batch_size": 2})
        assert expcore.Experiment("workspace:student").stale == []
        tiny.set({"variants.pretrain.train.epochs": 2})
        assert expcore.Experiment("workspace:student").stale == ["its parent pretrain"]
