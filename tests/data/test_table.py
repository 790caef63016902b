"""Splits, scaling, column types, and new rows."""

import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.preprocessing import StandardScaler

from expcore import UserError
from expcore.data import table, table_inputs
from expcore.data.tables import encoding

DIGITS = Path(__file__).parents[2] / "data" / "digits.csv"
WHOLE = {"val": 0, "test": None}


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level(logging.INFO, "expcore")

    def read(columns, **options):
        pd.DataFrame(columns).to_csv(tmp_path / "t.csv", index=False)
        return table(tmp_path / "t.csv", **{"label": "y", **options})

    return read


def two_classes(rows):
    return ["a", "b"] * (rows // 2)


def first_inputs(split):
    return split.tensors[0][:, 0].tolist()


def test_the_shipped_digits_are_scikit_learns():
    data, digits = table(DIGITS, label="digit", scale="none", **WHOLE), load_digits()
    inputs, targets = data.train.tensors
    assert (inputs.dtype, targets.dtype) == (torch.float32, torch.int64)
    assert np.array_equal(inputs, digits.data) and np.array_equal(targets, digits.target)
    assert data.val is None and data.test is None
    assert data.info["classes"] == list("0123456789")


def test_reading_a_file_never_imports_pandas(tmp_path):
    (tmp_path / "t.csv").write_text("x;w;y\n1,5 €;u;a\n\n;;b\n2;v;a\n3;u;b\n", encoding="utf-8")
    script = (
        "import sys; from expcore.data import table; assert 'pyarrow' not in sys.modules; "
        "table('t.csv', label='y'); print('pandas' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "False"


def test_splits_are_stratified_and_use_each_row_once(read):
    data = read({"x": range(201), "y": ["a"] * 160 + ["b"] * 40 + ["c"]}, scale="none", keep="x")
    splits = (data.train, data.val, data.test)
    assert [each.tensors[1].bincount().tolist() for each in splits] == [[104, 26, 1], [24, 6], [32, 8]]
    assert sorted(value for each in splits for value in first_inputs(each)) == list(range(201))


def test_splits_follow_their_own_seed_alone(read):
    columns = {"x": np.arange(60) / 2, "y": two_classes(60)}
    before = np.random.get_state()[1].copy(), torch.get_rng_state()
    first = read(columns, scale="none")
    assert np.array_equal(before[0], np.random.get_state()[1]) and before[1].equal(torch.get_rng_state())
    np.random.seed(5)
    torch.manual_seed(5)
    assert first_inputs(read(columns, scale="none").test) == first_inputs(first.test)
    assert first_inputs(read(columns, scale="none", val=0.4).test) == first_inputs(first.test)
    assert first_inputs(read(columns, scale="none", split_seed=1).test) != first_inputs(first.test)


def test_scaling_is_fitted_on_the_training_rows(read):
    columns = {"x": np.linspace(0, 9, 50) ** 2, "z": np.linspace(-5, 1, 50), "y": two_classes(50)}
    raw, scaled = read(columns, scale="none"), read(columns)
    expected = StandardScaler().fit(raw.train.tensors[0].numpy()).transform(raw.test.tensors[0].numpy())
    np.testing.assert_allclose(scaled.test.tensors[0], expected, atol=1e-5)
    train = raw.train.tensors[0]
    shared = (raw.test.tensors[0] - train.mean()) / train.std(correction=0)
    torch.testing.assert_close(read(columns, scale="shared").test.tensors[0], shared)


def test_constant_and_rarely_set_columns_stay_small(read, caplog):
    data = read({"same": [0.1] * 1000, "rare": [1] + [0] * 999, "y": two_classes(1000)}, **WHOLE)
    assert data.train.tensors[0].abs().amax(0).tolist() == [0, 10]
    assert "clipped" not in caplog.text
    assert table_inputs(pd.DataFrame({"same": [500], "rare": [16]}), data.info).tolist() == [[0, 10]]
    assert "clipped: rare (1)" in caplog.text


def test_missing_values_take_the_mean_or_no_category_and_are_counted(read, caplog):
    columns = {"x": ["1", "", "n/a", "5"], "w": ["u", "v", "?", "u"], "none": [""] * 4, "y": two_classes(4)}
    data = read(columns, scale="none", **WHOLE)
    assert data.train.tensors[0].tolist() == [[1, 1, 0, 0], [3, 0, 1, 0], [3, 0, 0, 0], [5, 1, 0, 0]]
    assert "x (2), w (1), none (4)" in caplog.text
    assert json.loads(json.dumps(data.info, allow_nan=False)) == data.info


def test_the_words_for_missing_can_be_replaced(read):
    data = read({"x": [1, -999, 3, 5], "y": ["NA", "EU"] * 2}, missing=[-999], scale="none", **WHOLE)
    assert first_inputs(data.train) == [1, 3, 3, 5]
    assert data.info["classes"] == ["EU", "NA"]


def test_identifiers_and_dates_are_left_out_aloud(read, caplog):
    columns = {
        "name": [f"p{i}" for i in range(600)],
        "day": ["01.02.2024", "02.02.2024"] * 300,
        "shop": [f"s{i % 150}" for i in range(600)],
        "row": range(600),
        "zip": ["01234", "56789"] * 300,
        "y": two_classes(600),
    }
    data = read(columns, **WHOLE)
    assert [each["name"] for each in data.info["columns"]] == ["shop", "zip"]
    assert data.info["features"] == 101
    for notice in (
        "'name' has 600",
        "'day' holds dates",
        "commonest 100",
        "'row' counts",
        "'zip' has leading",
    ):
        assert notice in caplog.text

    data = read(columns, drop=["Name", "row", "shop"], categories=["day", "zip"], group=False)
    assert [each["categories"][0] for each in data.info["columns"]] == ["01.02.2024", "01234"]


@pytest.mark.parametrize("name", ["Unnamed: 0", "Unnamed: 0.1", "index", "level_0", "...1", "Id"])
@pytest.mark.parametrize(
    "label", [lambda row: "pqr"[row // 100], lambda row: row**2 / 7], ids=["classes", "numbers"]
)
def test_a_saved_index_that_gives_the_label_away_is_left_out(read, caplog, name, label):
    rows = np.random.RandomState(0).permutation(300)[:280]
    data = read({name: rows, "x": rows % 3, "y": [label(row) for row in rows]})
    assert [each["name"] for each in data.info["columns"]] == ["x"]
    assert f"{name!r} counts or identifies the rows, and is left out" in caplog.text


ORDER = np.random.RandomState(0).permutation(300)
COUNTERS = {
    "sample": np.arange(1, 301),
    "specimen": np.arange(1001, 1301),
    "case no": np.arange(40, 340),
    "rank": np.arange(300, 0, -1),
    "gaps": [row for row in range(320) if row % 37][:300],
    "shuffled": ORDER + 1,
    "with holes": [None if row % 50 == 7 else row for row in range(300)],
    "Unnamed: 0": np.arange(300) % 50,
    "PassengerId": ORDER * 7 + 1000,
    "order_id": ORDER**2,
}
MEASUREMENTS = {
    "year": np.arange(1725, 2025),
    "height_cm": np.arange(100, 400),
    "area": np.arange(40, 340),
    "hour": np.arange(300) % 24,
    "price": np.arange(300) * 250 + 1000,
    "index": ORDER % 5,
    "humid": ORDER * 3,
}


def test_a_row_counter_is_never_an_input_and_a_measurement_stays_one(read):
    columns = COUNTERS | MEASUREMENTS | {"y": np.random.RandomState(1).randint(3, size=300)}
    assert [each["name"] for each in read(columns).info["columns"]] == list(MEASUREMENTS)
    assert read(columns, keep="rank").info["columns"][0]["name"] == "rank"


def test_a_counter_that_was_copied_with_its_rows_is_no_input(read):
    frame = pd.DataFrame(np.random.RandomState(0).randn(60, 2)).assign(sample=range(60), y=two_classes(60))
    assert [each["name"] for each in read(pd.concat([frame] * 3)).info["columns"]] == ["0", "1"]


def test_a_run_that_trained_on_an_index_still_gets_it_for_new_rows(read, tmp_path):
    info = read({"Unnamed: 0": range(60), "x": [5] * 60, "y": ["a"] * 30 + ["b"] * 30}, scale="none").info
    index = {"name": "Unnamed: 0", "fill": 0.0, "center": 0.0, "factor": 1.0}
    assert table_inputs(tmp_path / "t.csv", {**info, "columns": [index, *info["columns"]]})[7].tolist() == [
        7,
        5,
    ]


def test_codes_are_text_even_if_most_are_digits(read, caplog):
    columns = {
        "ticket": [f"A/{i % 7} {21000 + i}" if i % 4 == 0 else 113000 + i for i in range(200)],
        "host": [f"10.0.{i}.1" for i in range(200)],
        "ward": [f"B{i % 20}" if i % 20 < 5 else i % 20 for i in range(200)],
        "y": two_classes(200),
    }
    (ward,) = read(columns, **WHOLE).info["columns"]
    assert (ward["name"], len(ward["categories"])) == ("ward", 20)
    assert "'ticket' has 200 different values" in caplog.text


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (range(1000, 1200), ["l234"]),
        (range(1000, 1200), [f"l2{i}" for i in range(8)]),
        (range(1000, 1010), ["l234", "O17"]),
        (range(1000, 1100), ["unknown"] * 40),
        (range(1000, 1100), [f"{i} kg" for i in range(40)]),
        ([i + 0.5 for i in range(100)], [f"about {i}" for i in range(40)]),
    ],
)
def test_typos_among_numbers_are_not_taken_for_codes(read, good, bad):
    with pytest.raises(UserError, match=f"column 'x': '{bad[0]}' is not a number"):
        read({"x": [*good, *bad], "y": range(len(good) + len(bad))})


def test_inputs_too_large_for_memory_are_refused(read, monkeypatch):
    monkeypatch.setattr(encoding, "MOST_VALUES", 50)
    with pytest.raises(UserError, match=r"such as 'w' in data\.params\.drop"):
        read({"x": range(20), "w": list("pqrs") * 5, "y": two_classes(20)})


@pytest.mark.parametrize(
    ("labels", "options", "classes"),
    [
        (["no", "Yes"] * 30, {}, ["no", "Yes"]),
        (["TRUE", "False"] * 30, {}, ["false", "true"]),
        (["10", "2.0", "2", "-1"] * 15, {}, ["-1", "2", "10"]),
        (["007", "7"] * 30, {}, ["007", "7"]),
        (["1", "2", "3+"] * 20, {"categories": "y"}, ["1", "2", "3+"]),
        ([0.5, 1] * 30, {}, None),
        ([1000 * i for i in range(30)] * 2, {}, None),
        ([3, 4, 5] * 20, {"kind": "numbers"}, None),
        (list(range(30)) * 2, {"kind": "classes"}, [str(i) for i in range(30)]),
    ],
)
def test_the_labels_kind(read, labels, options, classes):
    info = read({"x": np.arange(60) / 2, "y": labels}, **options).info
    assert info.get("classes") == classes
    assert (info["kind"], info["outputs"]) == (("classes", len(classes)) if classes else ("numbers", 1))


@pytest.mark.parametrize("pair", [("cat", "Cat."), (">50K", ">50K."), ("1", "true")])
def test_a_class_that_is_spelled_twice_is_refused(read, caplog, pair):
    columns = {"x": range(4), "y": [*pair, "dog", "dog"]}
    with pytest.raises(UserError, match=r"has both .* data\.params\.categories"):
        read(columns, **WHOLE)
    assert len(read(columns, categories="y", **WHOLE).info["classes"]) == 3
    assert "one training row or none" in caplog.text


def test_letters_in_both_cases_are_classes(read):
    assert read({"x": range(4), "y": list("aAaA")}, **WHOLE).info["classes"] == ["A", "a"]


def test_a_number_for_missing_is_found_among_floats(read):
    data = read({"x": [1.0, -999.0, 3.0, 5.0], "y": two_classes(4)}, missing=[-999], scale="none", **WHOLE)
    assert first_inputs(data.train) == [1, 3, 3, 5]


def test_numeric_targets_are_standardised_without_losing_digits(read):
    prices = 1e9 + np.arange(40.0)
    data = read({"x": prices, "y": prices}, keep="x", **WHOLE)
    restored = data.train.tensors[1].double() * data.info["target_scale"] + data.info["target_mean"]
    np.testing.assert_allclose(restored, prices, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": 15}, "data.params.val is 15"),
        ({"val": 0.5, "test": 0.5}, "add up to 1"),
        ({"val": 0.45, "test": 0.45}, "too few rows"),
        ({"scale": "minmax"}, "data.params.scale is 'minmax'"),
        ({"kind": "regression"}, "auto, classes or numbers"),
        ({"kind": "numbers"}, "row 2 .*column 'y': 'a' is not a number"),
        ({"split_seed": -1}, "data.params.split_seed"),
        ({"label": ["x", "y"]}, "one column"),
        ({"label": " "}, "data.params.label is ' '"),
        ({"header": "x"}, "data.params.header is 'x'. Give true, false or a list"),
        ({"drop": [True]}, r"data.params.drop is \[True\]"),
        ({"missing": [None]}, "data.params.missing .* quoted words"),
        ({"decimal": ";"}, "data.params.decimal is ';'"),
        ({"label": "same"}, "is '1' in every row"),
        ({"drop": ["sam"]}, "data.params.drop.*Did you mean 'same'"),
        ({"drop": ["x", "same"]}, "no column left"),
        ({"header": ["a", "y"]}, "has 3 columns, but data.params.header names 2"),
        ({"header": False}, "numbered from 1 to 3"),
        ({"test": "test.csv"}, "data.path must be the folder"),
    ],
)
def test_a_wrong_option_names_its_fix(read, options, message):
    with pytest.raises(UserError, match=message):
        read({"x": range(8), "same": [1] * 8, "y": two_classes(8)}, **options)


def test_options_take_their_short_forms(read):
    columns = {"x": [1, -9, 3, 5], "7": range(4), "y": two_classes(4)}
    data = read(columns, val=False, test="", scale=None, drop=7, categories=None, missing=-9)
    assert data.train.tensors[0].tolist() == [[1], [3], [3], [5]]
    assert data.info["reading"] == {
        "names": ["x", "7", "y"],
        "header": True,
        "missing": ["-9"],
        "decimal": None,
    }


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.csv").write_text("x,w,y\n" + "1,u,a\n3,v,c\n" * 10)
    (tmp_path / "test.csv").write_text("Y;w;x\nc;v;2,5\nb;new;4\n")
    return tmp_path


def test_a_test_file_is_encoded_as_the_training_file_is(folder, caplog):
    data = table(folder, label="y", train="train.csv", val=0.2, test="test.csv")
    assert (len(data.train), len(data.val)) == (16, 4)
    assert data.test.tensors[0].tolist() == [[0.5, 0, 1], [2, 0, 0]]
    assert [data.info["classes"][each] for each in data.test.tensors[1]] == ["c", "b"]
    assert "new to the model, which take no category: w (1)" in caplog.text


def test_a_test_files_rows_with_no_label_are_left_out_but_new_rows_are_kept(folder, caplog):
    (folder / "test.csv").write_text("x,w,y\n1,u,\n3,v,c\n")
    data = table(folder, label="y", train="train.csv", val=0, test="test.csv")
    assert data.test.tensors[0].tolist() == [[1, 0, 1]]
    assert "test.csv: the label 'y' is missing in 1 row of 2" in caplog.text
    assert len(table_inputs(folder / "test.csv", data.info)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "data.params.train. The folder holds test.csv, train.csv"),
        ({"train": "trian.csv"}, "Did you mean 'train.csv'"),
        ({"train": "train.csv", "test": "../test.csv"}, "outside data.path"),
        ({"train": "train.csv", "test": str(DIGITS)}, "outside data.path"),
        ({"train": "train.csv", "test": "./train.csv"}, "as another split does"),
    ],
)
def test_files_must_be_in_the_folder(folder, options, message):
    with pytest.raises(UserError, match=message):
        table(folder, label="y", **options)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"gone\.csv does not exist"):
        table(tmp_path / "gone.csv", label="y")


def test_new_rows_are_encoded_as_the_training_rows_were(read, tmp_path):
    frame = pd.DataFrame(
        {"x": [0.1, None, 2 / 3, 7], "w": ["u", "v", None, "u"], "ok": [True, False] * 2, "y": two_classes(4)}
    )
    data = read(frame, **WHOLE)
    info, expected = json.loads(json.dumps(data.info)), data.train.tensors[0]
    rows = frame[["ok", "w", "x"]].assign(note=["anything", 3, None, 4.5])
    rows.to_csv(tmp_path / "new.csv", index=False)
    assert table_inputs(rows, info).equal(expected)
    assert table_inputs(rows[1:2], info).equal(expected[1:2])
    assert table_inputs(str(tmp_path / "new.csv"), info).equal(expected)
    with pytest.raises(UserError, match="has no column 'x'"):
        table_inputs(rows.drop(columns="x"), info)
    with pytest.raises(UserError, match="row 2, column 'x': 'big' is not a number"):
        table_inputs(rows.assign(x=[1, "big", 2, 3]), info)
    with pytest.raises(UserError, match=r"expcore\.data\.table"):
        table_inputs(rows, {})


def test_new_rows_of_one_column(read, tmp_path):
    data = read({"x": [1, 2, 3, 4], "y": two_classes(4)}, scale="none", **WHOLE)
    (tmp_path / "new.csv").write_text("x\n1.5\n7\n")
    assert table_inputs(tmp_path / "new.csv", data.info).tolist() == [[1.5], [7]]


def test_new_rows_without_a_header_may_lack_the_label(tmp_path):
    (tmp_path / "t.csv").write_text("a,1,2\nb,3,4\n")
    (tmp_path / "new.csv").write_text("5,6\n")
    info = table(tmp_path / "t.csv", label=1, header=False, scale="none", **WHOLE).info
    assert table_inputs(tmp_path / "new.csv", info).tolist() == [[5, 6]]
    assert table_inputs(pd.DataFrame([["a", 5, 6]]), info).tolist() == [[5, 6]]
