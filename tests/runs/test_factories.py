"""A run sees its data's info as it was given, and never goes on with data other than it began with."""

import json

import numpy as np
import pandas as pd
import pytest

import expcore
from expcore import UserError
from expcore.commands.adopt import adopt
from expcore.pipeline.evaluate import evaluate_seed
from tests import zoo
from tests.training.driving import interrupted

INFO = {"weight_of": {1: 5.0, "1": 2.0, None: 0}, 7: [{0.5: "half", False: {"pairs": []}}], "plain": {"a": 1}}
TABLE = {"data": {"path": "data/t.csv", "params": {"label": "y"}}, "model": {"target": "expcore.models.MLP"}}


def keyed(path):
    data = zoo.blobs(path)
    data.info = INFO | {"from_numpy": {np.int64(3): "c"}}
    return data


def test_info_comes_back_with_its_keys_after_a_resume_and_a_load(tmp_path):
    interrupted(tmp_path, {"data.target": f"{__name__}.keyed"}, step=3, every=2)
    assert repr(expcore.load(tmp_path).data.info) == repr(INFO | {"from_numpy": {3: "c"}})


def write_table(path, rows):
    values = np.random.RandomState(0).randint(4, size=(100, 12))
    frame = pd.DataFrame(np.array(list("pqrs"))[values]).add_prefix("c").assign(y=values[:, 0] % 2)
    path.parent.mkdir(exist_ok=True)
    frame.iloc[rows].to_csv(path, index=False)


def edit_info(space, edit):
    record = space.json("runs/train/0/task.json")
    edit(record["info"])
    space.write("runs/train/0/task.json", json.dumps(record))


def test_a_run_from_before_copies_were_kept_together_is_not_scored_on_the_new_split(project):
    write_table(project / "data/t.csv", [*range(100), *range(20)])
    project.set(TABLE)
    project.stages()
    edit_info(project, lambda info: info["reading"].update(mark="."))
    with project.entered():
        evaluate_seed(0)
    edit_info(project, lambda info: info.pop("adjusted"))
    with project.entered(), pytest.raises(UserError, match=r"info\['adjusted'\] differs.*dvc repro -f"):
        evaluate_seed(0)

    project.set({"train.epochs": 3})
    with project.entered():
        with pytest.raises(UserError, match=r"adjusted.*--anyway"):
            adopt(["runs/train/0"])
        adopt(["runs/train/0"], anyway=True)
    assert "held-out examples may have been trained on" in project.stages()


def test_the_results_count_the_dropped_copies(project):
    write_table(project / "data/t/a.csv", range(80))
    write_table(project / "data/t/b.csv", range(73, 100))
    project.set(
        TABLE | {"data": {"path": "data/t", "params": {"label": "y", "train": "a.csv", "test": "b.csv"}}}
    )
    project.stages()
    assert project.json("results/record.json")["runs"][0]["adjusted"] == {"copies_dropped": 7}
    assert "dropped from training or validation: 7." in (project / "results/report.md").read_text()
