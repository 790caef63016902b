"""evaluate.data scores finished runs on more test sets, and trains nothing."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from expcore import Experiment
from expcore.config.params import parse_params, variant_params
from expcore.config.values import thaw
from expcore.data import images, table
from expcore.errors import UserError
from expcore.evaluation.added_sets import read_test_sets
from expcore.pipeline.evaluate import evaluate_seed
from expcore.pipeline.prepare import prepare_run
from expcore.pipeline.summarize import summarize_seeds
from expcore.plan.declaring import declare_inputs
from expcore.plan.project import Project
from tests.harness import Workspace
from tests.results.fakes import run_command

MINIMAL = {"seeds": [0], "data": {"path": "a.csv"}, "train": {"epochs": 1}}
PROJECT = {
    "seeds": [0, 1],
    "train.epochs": 1,
    "train.device": "cpu",
    "data": {"path": "data/rows.csv", "params": {"label": "kind"}},
    "model": {"target": "project.net.make", "params": {}},
}
NET = """
from expcore.models import MLP

PARTS = ["train.csv", "test.csv"]

def make(info):
    return MLP(info=info, hidden=[4])
"""
EVALUATION = """
from expcore.data import table
from torch.utils.data import TensorDataset

def noisy(path, info, noise):
    inputs, labels = table(path, label=info["label"]).test.tensors
    return TensorDataset(inputs + noise, labels)

def refitted(path):
    return table(path, label="kind")

def more(task, data, directory):
    return {"more": {"accuracy": 0.5 + task.run.seed / 10}}
"""
SHIFTED = {"shifted": {"path": "data/other/test.csv"}}


def rows(seed, count=80):
    random = np.random.RandomState(seed)
    frame = pd.DataFrame({"x": random.normal(seed, 1, count), "y": random.normal(size=count)})
    return frame.assign(colour=random.choice(["red", "blue"], count), kind=random.choice(list("abc"), count))


def read(data, path, **params):
    settings = parse_params(
        MINIMAL | {"evaluate": {"data": {"new": {"path": str(path), "params": params}}}}, ""
    )
    return read_test_sets(settings, data, data.info)["new"]


def saved(frame, path, **options):
    frame.to_csv(path, index=False, **options)
    return path


@pytest.mark.parametrize("label", ["kind", "y"])
def test_a_file_is_encoded_as_a_test_file_of_training_would_be(tmp_path, label):
    saved(rows(0), tmp_path / "a.csv")
    other = saved(rows(5).query("kind != 'a'").iloc[:, ::-1], tmp_path / "b.csv")
    expected = table(tmp_path, label=label, train="a.csv", test="b.csv").test
    found = read(table(tmp_path / "a.csv", label=label, test=None), other)
    assert all(map(torch.equal, found.tensors, expected.tensors))
    assert found.digest == expected.digest


def test_params_say_how_the_file_is_written(tmp_path):
    data = table(saved(rows(0), tmp_path / "a.csv"), label="kind")
    other = saved(rows(1), tmp_path / "c.csv", sep=";", decimal=",", header=False)
    found = read(data, other, header=False, decimal=",")
    assert all(map(torch.equal, found.tensors, read(data, saved(rows(1), tmp_path / "b.csv")).tensors))
    with pytest.raises(UserError, match=r"evaluate\.data\.new\.params\.decimal is 'x'"):
        read(data, other, decimal="x")


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (rows(1).replace({"kind": {"c": "d"}}), "'d' is none of the model's classes (a, b, c)"),
        (rows(1).drop(columns="y"), "has no column 'y'"),
        (rows(1).drop(columns="kind"), "has no column 'kind' (the label)"),
        (pd.concat([rows(1), rows(0)]), "repeats training or validation examples in 64 rows"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, frame, message):
    data = table(saved(rows(0), tmp_path / "a.csv"), label="kind")
    with pytest.raises(UserError, match=re.escape(message) + r".*evaluate\.data\.new"):
        read(data, saved(frame, tmp_path / "b.csv"))


def test_equal_rows_can_be_different_cases(tmp_path):
    data = table(saved(rows(0), tmp_path / "a.csv"), label="kind")
    assert len(read(data, saved(rows(0), tmp_path / "b.csv"), copies=False)) == 80


@pytest.mark.parametrize(("option", "off", "message"), [("group", False, "shares"), ("time", None, "begins")])
def test_groups_and_times_stay_apart_from_those_of_training(tmp_path, option, off, message):
    numbers = np.arange(80) // 4
    data = table(saved(rows(0).assign(n=numbers), tmp_path / "a.csv"), label="kind", **{option: "n"})
    apart = read(data, saved(rows(1).assign(n=numbers + 20), tmp_path / "b.csv"))
    assert apart.groups == ([str(number + 20) for number in numbers] if option == "group" else None)
    for frame, problem in ((rows(1).assign(n=numbers), message), (rows(1), "has no column 'n'")):
        with pytest.raises(UserError, match=f"{problem}.*evaluate.data.new.params.{option}"):
            read(data, saved(frame, tmp_path / "b.csv"))
        assert len(read(data, tmp_path / "b.csv", **{option: off})) == 80


def draw(folder, classes, seed, count=6, side=8):
    random = np.random.RandomState(seed)
    for name in classes:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = random.randint(255, size=(side, side), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


def test_images_get_the_classes_and_preprocessing_of_training(tmp_path):
    data = images(draw(tmp_path / "all/train", "abc", 0), test=None)
    found = read(data, draw(tmp_path / "all/test", "c", 1, side=12))
    expected = images(tmp_path / "all").test
    assert [label for _, label in found] == [2] * 6
    assert all(torch.equal(found[index][0], expected[index][0]) for index in range(6))


def test_images_that_do_not_fit_are_refused(tmp_path):
    data = images(draw(tmp_path / "a", "ab", 0))
    with pytest.raises(UserError, match="is a class that the training folder lacks"):
        read(data, draw(tmp_path / "b", "ad", 1))
    with pytest.raises(UserError, match="needs a folder of images for each class"):
        read(data, tmp_path / "b/a")
    Image.open(data.train.files[0][0]).save(draw(tmp_path / "c", "a", 1) / "a/copy.bmp")
    with pytest.raises(UserError, match=r"repeats training or validation examples in 1 file .*copy\.bmp"):
        read(data, tmp_path / "c")


def test_images_of_a_group_that_training_had_are_refused(tmp_path):
    data = images(draw(tmp_path / "a", ["a/p1", "a/p2", "b/p3", "b/p4"], 0, 2), val=None, test=None)
    assert read(data, draw(tmp_path / "b", ["a/p5", "b/p6"], 1, 1)).groups == ["p5", "p6"]
    with pytest.raises(UserError, match=r"shares subfolders with training or validation \(p1\)"):
        read(data, draw(tmp_path / "c", ["a/p1", "b/p6"], 1, 1))
    assert len(read(data, tmp_path / "c", group=False)) == 2


def test_a_variant_inherits_changes_and_drops_sets():
    sets = {"b": {"path": "b.csv", "params": {"header": False}}, "a": {"path": "a.csv"}}
    changes = {"target": "x.more", "data": {"a": None, "b": {"target": "x.read"}}}
    base = parse_params(MINIMAL | {"evaluate": {"data": sets}, "variants": {"v": {"evaluate": changes}}}, "")
    assert list(base.evaluate.data) == ["a", "b"]
    found = thaw(variant_params(base, "v").evaluate.model_dump()["data"])
    assert found == {"b": {"path": "b.csv", "target": "x.read", "params": {}}}


@pytest.mark.parametrize("empty", [{}, None, {"gone": None}])
def test_no_sets_leave_no_trace(empty):
    section = parse_params(MINIMAL | {"evaluate": {"data": empty}}, "").evaluate
    assert section.model_dump(exclude_defaults=True) == {}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    space = Workspace.create(tmp_path_factory.mktemp("sets") / "p", PROJECT)
    space.write("project/net.py", NET)
    space.write("project/evaluation.py", EVALUATION)
    space.write("data/rows.csv", rows(0).to_csv(index=False))
    space.write("data/other/test.csv", rows(1).to_csv(index=False))
    space.set({"evaluate.target": "project.evaluation.more"})
    space.stages()
    space.commit()
    return space


@pytest.fixture
def space(trained, tmp_path):
    return trained.copy(tmp_path / "p")


def evaluate(space, sets):
    """Set evaluate.data, and run all stages but training, which they refuse if its plan has changed."""
    space.set({"evaluate.data": sets})
    with space.entered():
        declare_inputs(Project.here())
        prepare_run()
        for seed in PROJECT["seeds"]:
            evaluate_seed(seed, None)
        summarize_seeds()


def judged(space):
    answer = json.loads(run_command(space.root, "compare", "HEAD", "--json").stdout)
    return {row["metric"].partition("/")[0] for row in answer["comparisons"] if row["comparable"]}


def test_a_set_is_scored_as_test_is_and_changes_nothing_else(space):
    before, metrics = space.outcome(), space.json("runs/eval/0/metrics.json")
    evaluate(space, SHIFTED)
    now, record = space.json("runs/eval/0/metrics.json"), space.json("runs/eval/0/evaluation.json")
    assert now.pop("shifted").keys() == metrics["test"].keys()
    assert now == metrics
    assert "shifted/accuracy" in record["blocks"]
    assert np.sum(space.json("runs/eval/0/confusion.json")["shifted"]["counts"]) == 80
    with space.entered():
        assert len(Experiment().examples("shifted")) == 2 * 80
    assert judged(space) >= {"val", "test", "more"}
    evaluate(space, {})
    assert "data/other/test.csv" in (space / "dvc.yaml").read_text()
    assert space.outcome() == before


def test_an_edited_set_is_scored_again_and_alone_loses_its_verdict(space):
    noisy = {"path": "data/rows.csv", "target": "project.evaluation.noisy", "params": {"noise": 1}}
    evaluate(space, SHIFTED | {"noisy": noisy})
    space.commit()
    space.write("data/other/test.csv", rows(2).to_csv(index=False))
    evaluate(space, SHIFTED | {"noisy": noisy})
    assert judged(space) == {"val", "test", "more", "noisy"}
    space.commit()
    # Another machine excuses other last bits, but not another file.
    space.write("data/other/test.csv", rows(3).to_csv(index=False))
    evaluate(space, SHIFTED | {"noisy": noisy})
    record = space.json("results/record.json")
    for run in record["runs"]:
        run["environment"]["cpu"] = "Another CPU"
    record["examples"]["noisy"]["all"] = "rounded otherwise"
    space.write("results/record.json", json.dumps(record))
    assert judged(space) == {"val", "test", "more", "noisy"}


def test_a_target_that_fits_the_new_file_is_refused(space):
    with pytest.raises(UserError, match=r"gives another info\['columns'\]"):
        evaluate(space, {"new": {**SHIFTED["shifted"], "target": "project.evaluation.refitted"}})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "Add `- data/other/test.csv  # used by evaluate.data`"),
        ({"evaluate.data": {"Test": {"path": "x"}}}, "cannot name a split 'Test'"),
        ({"evaluate.data": {"a/b": {"path": "x"}}}, "cannot name a split 'a/b'"),
        ({"evaluate.data": {"path": "x"}}, "evaluate.data must map names to test sets"),
        ({"evaluate.data.shifted.path": "data/gone.csv"}, "shifted.path: data/gone.csv does not exist"),
        ({"evaluate.data.shifted.path": "data/rows.csv"}, "is the training data itself"),
        ({"evaluate.data.shifted.header": False}, "Options go under evaluate.data.shifted.params"),
        ({"evaluate.data.shifted.params": {"scale": "none"}}, "shifted.params.scale: the set is read as"),
        ({"evaluate.data.shifted.target": "expcore.data.table"}, "Remove the target"),
        ({"evaluate.data.shifted.target": "project.evaluation.nosy"}, "has no 'nosy'"),
        ({"data.target": "project.evaluation.refitted"}, "evaluate.data.shifted needs a target"),
        ({"data.path": "data"}, "lies within data.path"),
    ],
)
def test_prepare_run_finds_the_mistake(space, changes, message):
    space.set({"evaluate.data": SHIFTED, **changes})
    with space.entered(), pytest.raises(UserError, match=re.escape(message)):
        prepare_run()
