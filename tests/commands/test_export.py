"""An export works with neither expcore nor the project, and predictions are the task's own."""

import csv
import json
import re
import sys
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from expcore import Task, UserError, load
from expcore.commands.export import export, write_program
from expcore.commands.model_card import encode_row
from expcore.commands.predict import predict
from expcore.data import images, table, table_inputs
from tests.data.test_image_folders import write_images, write_kind

COLLEAGUE = """
import sys
sys.modules["expcore"] = sys.modules["project"] = None
exec(sys.stdin.read())
print(json.dumps(run(json.loads(sys.argv[1])).tolist()))
"""


def as_a_colleague(space, folder, inputs):
    code = re.search(r"```python\n(.*)```", (space / folder / "README.md").read_text(), re.DOTALL)[1]
    script = f"import os; os.chdir({folder!r})\n{COLLEAGUE}"
    return torch.tensor(
        json.loads(space.run(sys.executable, "-I", "-c", script, json.dumps(inputs), stdin=code).stdout)
    )


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_images_are_exported_and_predicted(project):
    write_images(project / "data/pets", 12, classes=("=cat", "dog"), size=(10, 14))
    project.set(
        {"data": {"path": "data/pets", "target": "expcore.data.images", "params": {"size": 8, "flip": True}}}
    )
    project.set({"model": {"target": "expcore.models.CNN", "params": {"width": 4}}, "train.epochs": 8})
    project.stages()
    commit = project.commit()
    with project.entered():
        export("workspace", None, Path("out"), onnx=False)
        assert predict("workspace", 0, Path("data/pets"), Path("scores.csv"), 5, "cpu") == 24
        task, test = load("runs/train/0"), images("data/pets", size=8).test
    with torch.no_grad():
        expected = task(torch.stack([test[index][0] for index in range(len(test))]))
    torch.testing.assert_close(
        as_a_colleague(project, "out", [str(project / path) for path, _ in test.files]), expected
    )
    torch.testing.assert_close(load_file(project / "out/weights.safetensors"), task.model.state_dict())
    assert project.json("out/info.json")["classes"] == ["=cat", "dog"]
    assert project.git("rev-parse", f"{commit}^") in (project / "out/README.md").read_text()
    rows = {row["file"].lstrip("'"): row for row in read_csv(project / "scores.csv")}
    for (path, _), logits in zip(test.files, expected, strict=True):
        row = rows[path.relative_to("data/pets").as_posix()]
        assert float(row["p(dog)"]) == pytest.approx(logits.softmax(0)[1].item(), abs=1e-5)
        assert row["prediction"] == ["'=cat", "dog"][logits.argmax()]


def test_a_table_is_exported_and_predicted_in_the_labels_own_units(project):
    rows = [
        {"area": 40 + n, "district": ("north", "south")[n % 2], "price": 1000 * (40 + n)} for n in range(60)
    ]
    project.write(
        "data/homes.csv",
        "area,district,price\n" + "".join(f"{a},{d},{p}\n" for a, d, p in map(dict.values, rows)),
    )
    project.set(
        {
            "data": {"path": "data/homes.csv", "params": {"label": "price"}},
            "model": {"target": "expcore.models.MLP"},
        }
    )
    project.set({"task.target": "expcore.tasks.Regression"})
    project.stages()
    with project.entered():
        export("workspace", 0, Path("out"), onnx=False)
        predict("workspace", None, Path("data/homes.csv"), Path("scores.csv"), 7, "cpu")
        task = load("runs/train/0")
        expected = task.predict(table_inputs("data/homes.csv", task.data.info))
        with pytest.raises(UserError, match="the input itself"):
            predict("workspace", None, Path("data/homes.csv"), Path("data/homes.csv"), 7, "cpu")
        with pytest.raises(UserError, match="no earlier export"):
            export("workspace", 0, Path("project"), onnx=False)
    scores, about = read_csv(project / "scores.csv"), project.json("out/info.json")["preprocessing"]
    assert [int(row["row"]) for row in scores] == list(range(1, 61))
    assert [float(row["prediction"]) for row in scores] == pytest.approx(expected)
    theirs = as_a_colleague(project, "out", rows[:1]) * about["target_scale"] + about["target_mean"]
    assert theirs.tolist() == pytest.approx(expected[:1])


BRANCHING = """
class Branching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs if inputs.sum() > 0 else -inputs)
"""


def test_a_program_that_cannot_be_exported_is_explained_and_replaces_an_older_one(tiny, caplog):
    tiny.stages()
    with tiny.entered():
        assert "model.pt2" in export("workspace", None, Path("out"), onnx=False)
    assert tiny.json("out/info.json")["input"] == {"shape": [None, 6], "dtype": "torch.float32"}
    tiny.append("project/zoo.py", BRANCHING)
    tiny.set({"model": {"target": "project.zoo.Branching", "params": {"in_features": 6, "out_features": 3}}})
    tiny.stages()
    with tiny.entered():
        export("workspace", None, Path("out"), onnx=False)
    assert {path.name for path in (tiny / "out").iterdir()} == {
        "weights.safetensors",
        "info.json",
        "README.md",
    }
    assert "model.pt2 could not be exported" in caplog.text
    assert set(load_file(tiny / "out/weights.safetensors")) == {"weight", "bias"}


def test_onnx_is_written_on_request(project):
    pytest.importorskip("onnxscript")
    project.stages()
    with project.entered():
        assert "model.onnx" in export("workspace", None, Path("out"), onnx=True)


def test_onnx_weights_in_a_file_of_their_own_stay_with_their_export(project, monkeypatch):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    project.stages()
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 100)
    with project.entered():
        assert "model.onnx.data" in export("workspace", None, Path("out"), onnx=True)
        session, inputs = runtime.InferenceSession("out/model.onnx"), torch.rand(2, 64)
        (outputs,) = session.run(None, {session.get_inputs()[0].name: inputs.numpy()})
        torch.testing.assert_close(torch.from_numpy(outputs), load("runs/train/0")(inputs))
        export("workspace", None, Path("out"), onnx=False)
    assert not list(project.root.glob("out/model.onnx*"))


class Causal(torch.nn.Module):
    """Returns a cache of a class of its own, as Hugging Face's causal language models do."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(20, 20)

    def forward(self, input_ids):
        hidden = self.embedding(input_ids).cumsum(1)
        return {"logits": hidden, "past_key_values": SimpleNamespace(keys=hidden)}


def test_a_causal_language_model_exports_for_any_length(tmp_path):
    task, tokens = Task(Causal()), torch.randint(20, (5, 11))
    assert write_program(task, {"input_ids": tokens[:, :8]}, tmp_path / "model.pt2")
    outputs = torch.export.load(tmp_path / "model.pt2").module()({"input_ids": tokens})
    torch.testing.assert_close(outputs, {"logits": task(input_ids=tokens)["logits"]})


def test_a_network_with_a_fixed_length_exports_for_that_length(tmp_path):
    task = Task(torch.nn.Sequential(torch.nn.Embedding(20, 2), torch.nn.Flatten(), torch.nn.Linear(16, 3)))
    tokens = torch.randint(20, (4, 8))
    assert not write_program(task, tokens, tmp_path / "model.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(tokens), task(tokens))


def card_of(space):
    """Export, and return the card's `run`."""
    names = {}
    with space.entered():
        export("workspace", None, Path("out"), onnx=False)
        with chdir("out"):
            exec(re.search(r"```python\n(.*)```", Path("README.md").read_text(), re.DOTALL)[1], names)
    return names["run"]


@pytest.mark.parametrize("kind", ["12-bit colour", "white drawing"])
def test_the_card_reads_the_images_that_training_does(project, kind):
    paths = sorted(write_kind(project / "data/pets", kind))
    data = {"path": "data/pets", "target": "expcore.data.images", "params": {"size": 6}}
    project.set({"data": data, "model": {"target": "expcore.models.CNN", "params": {"width": 4}}})
    project.stages()
    with project.entered():
        predict("workspace", 0, Path("data/pets"), Path("scores.csv"), 5, "cpu")
    expected = [float(row["p(dog)"]) for row in read_csv(project / "scores.csv")]
    assert len(set(expected)) == 20
    assert card_of(project)(paths).softmax(1)[:, 1].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("row", [[5, 6], [5, 6, "a"]])
def test_the_card_takes_the_columns_of_a_file_with_no_header_in_their_order(tmp_path, row):
    (tmp_path / "t.csv").write_text("1,2,a\n3,4,b\n")
    info = table(tmp_path / "t.csv", label=3, header=False, val=0, test=0, scale="none").info
    assert encode_row(pd.DataFrame([row]).to_dict("records")[0], info) == [5, 6]


CELLS = {
    "x": st.floats(-1e6, 1e6) | st.just(-999),
    "count": st.integers(0, 9),
    "flag": st.booleans() | st.sampled_from([0, 1]),
    "member": st.booleans(),
    "Code": st.sampled_from([1, 2, 7, 30]),
    "town": st.sampled_from(["Köln", "Ko\u0308ln", "Saint  Malo", "bonn", "Paris", "NA", ""]),
}


def test_the_card_the_program_and_predict_agree_on_pandas_rows(project):
    source = np.random.RandomState(0)
    choices = {"flag": [0, 1], "member": [True, False], "code": ["01", "02", "07"], "y": ["a", "b"]}
    choices["town"] = ["Köln", "Saint Malo", "Bonn"]
    frame = pd.DataFrame({name: source.choice(values, 60) for name, values in choices.items()})
    frame.assign(x=source.randn(60), count=source.randint(5, size=60)).to_csv(project / "data/t.csv")
    params = {"label": "y", "categories": ["code"], "missing": ["NA", -999]}
    project.set({"data": {"path": "data/t.csv", "params": params}, "model": {"target": "expcore.models.MLP"}})
    project.stages()
    run, program = card_of(project), torch.export.load(project / "out/model.pt2").module()
    info = project.json("runs/train/0/task.json")["info"]
    row = st.fixed_dictionaries({name: st.none() | cells for name, cells in CELLS.items()})

    @settings(max_examples=30)
    @given(st.lists(row | st.just(dict.fromkeys(CELLS)), min_size=1, max_size=5), st.booleans())
    def agree(rows, nullable):
        frame = pd.DataFrame(rows).convert_dtypes() if nullable else pd.DataFrame(rows)
        frame.to_csv("new.csv", index=False)
        predict("workspace", 0, Path("new.csv"), Path("scores.csv"), 2, "cpu")
        expected = [float(row["p(b)"]) for row in read_csv(Path("scores.csv"))]
        for rows in (frame, pd.read_csv("new.csv")):
            for logits in (run(rows.to_dict("records")), program(table_inputs(rows, info))):
                assert logits.softmax(1)[:, 1].tolist() == pytest.approx(expected, abs=1e-5)

    with project.entered():
        agree()


def test_a_stale_model_is_refused_and_with_anyway_marked(project):
    write_images(project / "data/pets", 12, classes=("cat", "dog"), size=(8, 8))
    project.write("project/net.py", "from expcore.models import CNN\n\n\nclass Net(CNN):\n    pass\n")
    data = {"path": "data/pets", "target": "expcore.data.images", "params": {"size": 8}}
    project.set({"data": data, "model": {"target": "project.net.Net", "params": {"width": 4}}})
    project.stages()
    project.commit()
    commands = [["export", "-o", "out"], ["predict", "data/pets", "-o", "scores.csv"]]
    project.expcore(*commands[1], "--anyway")
    current = read_csv(project / "scores.csv")
    project.append("project/net.py", "    forward = None\n")
    for command in commands:
        refusal = project.expcore(*command, code=2)
        assert "are stale (project/net.py: edited)" in refusal.stderr
        project.expcore(*command, "--anyway")
    assert read_csv(project / "scores.csv") == [row | {"stale": "project/net.py: edited"} for row in current]
    assert project.json("out/info.json")["stale"] == ["project/net.py: edited"]
    assert "This model is stale" in (project / "out/README.md").read_text()
