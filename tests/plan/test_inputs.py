"""A result is never recorded against inputs that did not make it."""

import importlib
import py_compile
import shutil
import sys

import pytest

import expcore
from expcore import UserError
from expcore.config.yaml12 import read_yaml, to_yaml
from expcore.pipeline.evaluate import evaluate_seed
from expcore.pipeline.prepare import prepare_run
from expcore.pipeline.summarize import summarize_seeds
from expcore.plan.digests import hidden_edits, scan
from tests.harness import replace_unseen
from tests.plan.test_attempts import stop_after

MEDDLER = """
import os
from collections import OrderedDict
from pathlib import Path
from torch import nn
from project.zoo import Classifier, network

def rewrite(name):
    content, status = Path(name).read_bytes(), os.stat(name)
    Path(name).write_bytes(b"other")
    Path(name).write_bytes(content)
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))

def swap(name):
    os.rename(name, "aside")
    os.rename("aside", name)

class Meddles(Classifier):
    def __init__(self, model, how, name):
        super().__init__(model)
        self.change = lambda: globals()[how](name)

    def loss(self, batch):
        if self.step == 7:
            self.change()
        return super().loss(batch)

def layered(widths):
    return network(width=next(iter(widths.values())))

def scores(task, data, directory):
    rewrite(__file__)
"""


def add_to_stage(space, stage, variables=(), **fields):
    pipeline = read_yaml(space / "dvc.yaml")
    definition = pipeline["stages"][stage]
    definition = definition.get("do", definition)
    for key, more in fields.items():
        definition[key] += more
    space.write("dvc.yaml", to_yaml(pipeline | {"vars": list(variables)}))


def fingerprint(space):
    with space.entered():
        prepare_run()
    return space.json("runs/plan.json")["fingerprint"]


@pytest.mark.parametrize(
    ("fields", "name", "text"),
    [
        ({"deps": ["runs/features.txt"]}, "runs/features.txt", "{}"),
        ({"params": [{"more.yaml": ["noise.level"]}]}, "more.yaml", "noise: {{level: {}}}"),
        ({"params": [{"more.json": None}]}, "more.json", '{{"level": {}}}'),
        ({"params": [{"more.toml": ["level"]}]}, "more.toml", "level = {}"),
        ({"params": [{"more.py": ["LEVEL"]}]}, "more.py", "LEVEL = {}\nraise SystemExit"),
        ({"variables": ["more.yaml"], "cmd": " --level ${level}"}, "more.yaml", "level: {}"),
        ({"variables": [{"where": {"file": "side.txt"}}], "deps": ["${where.file}"]}, "side.txt", "{}"),
    ],
)
def test_the_plan_follows_whatever_dvc_yaml_lists(tiny, fields, name, text):
    add_to_stage(tiny, "prepare-run", **fields)
    found = []
    for value in (1, 2, 1):
        tiny.write(name, text.format(value))
        found.append(fingerprint(tiny))
    assert found[0] == found[2] != found[1]


def test_the_plan_follows_a_users_own_keys_only_if_they_are_tracked(tiny):
    add_to_stage(tiny, "prepare-run", deps=["${x-side}"], params=["x-noise", {"more.yaml": ["used"]}])
    tiny.write("side.txt", "1")
    tiny.write("more.yaml", "used: 1\nunused: 1")
    tiny.set({"x-side": "side.txt", "x-noise": 1, "x-note": "a"})
    first = fingerprint(tiny)
    tiny.write("more.yaml", "used: 1\nunused: 2")
    tiny.set({"x-note": "b"})
    assert fingerprint(tiny) == first
    tiny.set({"x-noise": 2})
    second = fingerprint(tiny)
    tiny.write("side.txt", "2")
    assert len({first, second, fingerprint(tiny)}) == 3


def test_an_evaluation_is_bound_to_the_other_params_that_it_tracks(tiny):
    add_to_stage(tiny, "evaluate", params=[{"more.yaml": ["threshold"]}])
    tiny.write("more.yaml", "threshold: 0.5")
    tiny.stages()
    tiny.write("more.yaml", "threshold: 0.6")
    with tiny.entered(), pytest.raises(UserError, match=r"more\.yaml:threshold"):
        summarize_seeds()


@pytest.mark.parametrize(("how", "name"), [("rewrite", "data/digits.csv"), ("swap", "data")])
def test_data_that_changes_and_changes_back_is_refused(tiny, how, name):
    tiny.write("project/meddler.py", MEDDLER)
    task = {"target": "project.meddler.Meddles", "params": {"how": how, "name": name}}
    tiny.set({"task": task, "data.path": name})
    with pytest.raises(UserError, match=f"{name} changed while this stage ran"):
        tiny.stages()
    assert not (tiny / "runs/train/0").exists()


def test_evaluation_code_that_changes_and_changes_back_is_refused(tiny):
    tiny.write("project/evaluation.py", MEDDLER)
    tiny.set({"evaluate.target": "project.evaluation.scores"})
    with pytest.raises(UserError, match="changed while this stage ran"):
        tiny.stages()


def test_a_file_replaced_with_the_same_size_and_mtime_is_seen_and_shown_to_dvc(tiny):
    table, first = tiny / "data/digits.csv", fingerprint(tiny)
    mtime = table.stat().st_mtime_ns
    table.chmod(0o664)
    assert hidden_edits(tiny.root, scan(tiny.root, "data")) == []
    replace_unseen(table, "0,0", "0,1")
    assert hidden_edits(tiny.root, scan(tiny.root, "data")) == ["data/digits.csv"]
    assert fingerprint(tiny) != first
    assert table.stat().st_mtime_ns > mtime


def test_stale_bytecode_is_not_run(tiny):
    py_compile.compile(
        str(tiny / "project/zoo.py"), invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP
    )
    replace_unseen(tiny / "project/zoo.py", "width=8", "width=5")
    tiny.stages()
    with tiny.entered():
        assert expcore.load("runs/train/0").model[0].out_features == 5


def test_a_new_order_of_keys_counts_only_where_a_target_can_see_it(tiny):
    tiny.write("project/meddler.py", MEDDLER)
    model = {"target": "project.meddler.layered", "params": {"widths": {"a": 4, "b": 8}}}
    tiny.set({"model": model, "data.params": {"val": 11, "test": 9}})
    table = tiny.stages()
    tiny.set({"data.params": {"test": 9, "val": 11}})
    with tiny.entered():
        assert summarize_seeds() == table
    tiny.set({"model.params.widths": {"b": 8, "a": 4}})
    for stage in (summarize_seeds, lambda: evaluate_seed(0)):
        with tiny.entered(), pytest.raises(UserError, match=r"model\.params\.widths are in another order"):
            stage()


def test_an_attempt_is_not_continued_with_a_new_order_of_keys(tiny):
    tiny.write("project/meddler.py", MEDDLER)
    tiny.set({"model": {"target": "project.meddler.layered", "params": {"widths": {"a": 8, "b": 8}}}})
    stop_after(tiny, 8)
    tiny.set({"model.params.widths": {"b": 8, "a": 8}})
    with pytest.raises(UserError, match=r"another order.*`expcore clean "):
        tiny.stages()


def test_load_never_builds_a_run_with_another_projects_code(tiny, tmp_path):
    tiny.stages()
    other = tiny.copy(tmp_path / "other", without=(".git", "runs"))
    other.write("project/zoo.py", (other / "project/zoo.py").read_text().replace("Tanh", "ReLU"))
    shutil.copytree(tiny / "runs/train/0", tmp_path / "loose")
    with other.entered():
        assert "Tanh" in str(expcore.load(tiny / "runs/train/0"))
    with other.entered():
        importlib.import_module("project.zoo")
        with pytest.raises(UserError, match="another project's code"):
            expcore.load(tiny / "runs/train/0")
        with pytest.raises(UserError, match="lies in no project"):
            expcore.load(tmp_path / "loose")
        assert sys.modules["project.zoo"].__file__.startswith(str(other.root))
