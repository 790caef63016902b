"""New rows are read as training's were, whatever program saved them."""

import pandas as pd
import pytest

from expcore import UserError
from expcore.data import table, table_inputs
from tests.data.test_table_forms import saved, workbook

TRAINING = {
    "US": "price\tarea\ty\n123,456\t40.5\ta\n234,567\t50.5\tb\n",
    "German": "price\tarea\ty\n123.456\t40,5\ta\n234.567\t50,5\tb\n",
    "whole numbers": "price\tarea\ty\n123456\t40\ta\n234567\t50\tb\n",
}


def trained(folder, content, **options):
    options = {"label": "y", "val": 0, "test": 0, "scale": "none"} | options
    return table(saved(folder, content), **options).info


def inputs(folder, content, info, **options):
    return table_inputs(saved(folder, content, "new.csv"), info, **options).tolist()


@pytest.mark.parametrize(
    ("training", "content", "price"),
    [
        ("US", "price\tarea\n450,000\t80\n", 450_000),
        ("US", 'price,area\n"450,000",80\n', 450_000),
        ("US", "price;area\n1,125;80,5\n", 1.125),
        ("German", "price\tarea\n450.000\t80\n", 450_000),
        ("German", "price;area\n1,125;80\n", 1.125),
        ("German", "price,area\n1.125,80.5\n", 1.125),
        ("German", workbook(new=[["price", "area"], [1.125, 80]]), 1.125),
        ("German", workbook(new=[["price", "area"], ["450.000", 80]]), 450_000),
        ("German", pd.DataFrame({"price": [1.125], "area": [80]}).to_parquet(), 1.125),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_the_files_own_mark_comes_first_and_then_trainings(tmp_path, training, content, price):
    assert inputs(tmp_path, content, trained(tmp_path, TRAINING[training]))[0][0] == price


@pytest.mark.parametrize(
    ("training", "content"),
    [
        ("US", "price;area\n1,125;80\n"),
        ("German", "price,area\n1.125,80\n"),
        ("whole numbers", "price\tarea\n1,125\t8\n"),
    ],
)
def test_a_mark_that_training_does_not_settle_is_not_guessed(tmp_path, training, content):
    info = trained(tmp_path, TRAINING[training])
    with pytest.raises(UserError, match=r"may have decimals or thousands\. Pass --decimal"):
        inputs(tmp_path, content, info)
    assert {inputs(tmp_path, content, info, decimal=mark)[0][0] for mark in ".,"} == {1.125, 1125}


def test_a_test_file_takes_the_training_files_mark_and_spellings(tmp_path):
    saved(tmp_path, "x\tcode\ty\n1.000,5\t1\ta\n2.000\t2\tb\n", "a.tsv")
    saved(tmp_path, "x\tcode\ty\n450.000\t2.0\ta\n", "b.tsv")
    data = table(tmp_path, label="y", train="a.tsv", test="b.tsv", val=0, scale="none", categories="code")
    assert data.test.tensors[0].tolist() == [[450_000, 0, 1]]
    assert data.info["adjusted"] == {"columns_respelled": 2}


@pytest.mark.parametrize(
    ("known", "new"),
    [
        (["1", "2"], "2.0"),
        (["1.0", "2.0"], 2),
        (["001", "002"], 2.0),
        (["1.5", "2.5"], "2,5"),
        (["FALSE", "TRUE"], 1.0),
        (["0", "1"], True),
        (["North", "South"], " south"),
        (["2024-01-01", "2024-01-02"], pd.Timestamp("2024-01-02")),
        (["02", "2"], "2"),
    ],
)
def test_a_category_is_found_as_another_program_spells_it(tmp_path, known, new):
    info = trained(tmp_path, f"w,y\n{known[0]},a\n{known[1]},b\n", categories="w")
    frame = pd.DataFrame({"w": [new], "other": [1]})
    assert table_inputs(frame, info).tolist() == inputs(tmp_path, frame.to_csv(), info) == [[0, 1]]


def test_a_spelling_that_fits_two_categories_takes_neither(tmp_path):
    info = trained(tmp_path, "w,y\n007,a\n07,b\n", categories="w")
    assert inputs(tmp_path, "w\n7\n", info) == [[0, 0]]


def test_true_and_false_serve_for_ones_and_zeros(tmp_path):
    info = trained(tmp_path, "x,y\n0,a\n1,b\n")
    assert table_inputs(pd.DataFrame({"x": [True, None, False]}), info).tolist() == [[1], [0.5], [0]]


def test_an_input_that_holds_lists_is_refused(tmp_path):
    info = trained(tmp_path, "x,y\n0,a\n1,b\n")
    assert table_inputs(pd.DataFrame({"x": [1], "tags": [[1]]}), info).tolist() == [[1]]
    with pytest.raises(UserError, match=r"column 'x' .* holds objects"):
        table_inputs(pd.DataFrame({"x": [[1]]}), info)


@pytest.mark.parametrize(
    ("content", "header"),
    [
        ("x,z\n,\n5,6\n,\n7,8\n,\n", True),
        ("x,z\r\n\r\n5,6\r\n  \r\n7,8\r\nNA,\r\n\r\n\r\n", True),
        (",\n5,6\n\n7,8\n,\n", False),
        ("1,\n5,6\n,\n7,8\n,2\n", False),
        ("z,x\n,\n6,5\n,\n8,7\n,\n", False),
        (workbook(new=[["x", "z"], [], [5, 6], [], [7, 8], ["NA"]]), True),
    ],
    ids=["empty cells", "empty lines", "no header", "one cell first", "a header after all", "workbook"],
)
def test_every_row_keeps_its_place(tmp_path, content, header):
    info = trained(tmp_path, "x,z,y\n" * header + "0,0,a\n2,4,b\n", header=header or ["x", "z", "y"])
    assert inputs(tmp_path, content, info) == [[1, 2], [5, 6], [1, 2], [7, 8], [1, 2]]


def test_an_empty_cell_of_a_lone_column_is_a_row(tmp_path):
    info = trained(tmp_path, "x,y\n0,a\n2,b\n")
    assert inputs(tmp_path, 'x\n5\n\n7\n""\n', info) == [[5], [1], [7], [1]]
    assert inputs(tmp_path, 'x\n""\n', info) == [[1]]


def test_a_run_that_stored_no_mark_reads_new_rows_as_it_did(tmp_path):
    info = trained(tmp_path, TRAINING["US"])
    del info["reading"]["mark"], info["reading"]["delimiter"]
    assert inputs(tmp_path, "price,area\n1.125,80\n", info) == [[1.125, 80]]
