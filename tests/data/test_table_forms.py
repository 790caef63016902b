"""A table gives the same tensors however it was saved, and a damaged one says where."""

import gzip
import io
import sys
from datetime import date

import openpyxl
import pandas as pd
import pytest
import torch

from expcore import UserError
from expcore.data import table, table_inputs
from expcore.data.tables import sources

NAMES = ["floor area", "town", "income", "type"]
ROWS = [
    [
        f"{30 + 7.25 * i}",
        ["Zürich", "Köln", "Saint Malo"][i % 3],
        f"{900 + 131 * i}",
        ["flat", "house"][i % 2],
    ]
    for i in range(24)
]


def written(delimiter=",", names=NAMES, cell=str):
    rows = [[cell(each) for each in row] for row in ROWS]
    return "".join(delimiter.join(row) + "\n" for row in ([names] if names else []) + rows)


def numbers_as(spell):
    return lambda cell: spell(cell) if cell[0].isdigit() else cell


def german(cell):
    return f"{float(cell):,.2f}".translate(str.maketrans(".,", ",."))


def parquet(**options):
    frame = pd.read_csv(io.StringIO(CLEAN), **options)
    return frame.set_axis([3 * i**2 for i in range(len(frame))]).to_parquet()


def aligned(pad=str.ljust, names=NAMES, rows=ROWS):
    return "".join("".join(pad(cell, 14) for cell in row) + "\n" for row in ([names] if names else []) + rows)


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def quoted(cell):
    return f'"{cell}"' if " " in cell else cell


CLEAN = written()
TYPED = [NAMES, *([float(a), b, int(c), d] for a, b, c, d in ROWS)]
FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "utf-16": written("\t").encode("utf-16"),
    "big-endian utf-16": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "little-endian utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "big-endian utf-32": ("\ufeff" + CLEAN).encode("utf-32-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "semicolons": written(";"),
    "decimal commas": written(";", cell=numbers_as(german)),
    "quoted decimal commas": written(cell=numbers_as(lambda cell: f'"{german(cell)}"')),
    "thousands": written(cell=numbers_as(lambda cell: f'"{float(cell):,.2f}"')),
    "currency": written(";", cell=numbers_as(lambda cell: f"{german(cell)}\xa0€")),
    "percent": written(cell=numbers_as(lambda cell: f"{100 * float(cell)}%")),
    "tabs": written("\t"),
    "bars": written("|"),
    "spaces": written(" ", [quoted(name) for name in NAMES], quoted),
    "left-aligned": aligned(),
    "right-aligned": aligned(str.rjust),
    "aligned below a title": "Homes\n\n" + aligned().replace("flat", "flat\n", 1),
    "aligned with lone spaces": pd.read_csv(io.StringIO(CLEAN)).to_string(index=False),
    "aligned with a rule": aligned(rows=[["-----"] * 4, *ROWS]),
    "aligned with thousands": aligned(rows=[[a, b, f"{int(c):,}", d] for a, b, c, d in ROWS]),
    "pandas to_string": pd.read_csv(io.StringIO(CLEAN)).to_string(),
    "title": "Homes, by type\nExported in May\n\n" + CLEAN,
    "title that is the label": "Type,,,\n,,,\n" + CLEAN,
    "excel's hint": "sep=;\n" + written(";"),
    "empty rows": "\n" + CLEAN.replace("house\n", "house\n\n,,,\n  \n,\n"),
    "header's case and spaces": written(names=[" Floor  Area", "TOWN ", "Income", " Type "]),
    "spaces after commas": written(", "),
    "quotes": written(cell=lambda cell: f'"{cell}"'),
    "quotes after spaces": written(", ", cell=lambda cell: f'"{cell}"'),
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "pandas index": pd.read_csv(io.StringIO(CLEAN)).to_csv(),
    "xlsx": workbook(homes=TYPED),
    "xlsx with numbers as text": workbook(homes=[NAMES, *ROWS]),
    "xlsx with a title and a margin": workbook(
        homes=[["Homes; by type"], [], *([None, *row] for row in TYPED)]
    ),
    "xlsx with other sheets": workbook(notes=[["About", "homes"]], hidden=TYPED[:5], homes=TYPED),
    "gzip": gzip.compress(CLEAN.encode()),
    "parquet": parquet(),
    "parquet with other types": parquet(dtype={"floor area": "float32", "town": "category", "income": str}),
}


def saved(folder, content, name="homes.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def tensors(data):
    return [tensor for split in (data.train, data.val, data.test) for tensor in split.tensors]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return table(saved(tmp_path_factory.mktemp("clean"), CLEAN), label="type")


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_files_tensors(tmp_path, clean, form):
    path = saved(tmp_path, FORMS[form])
    data = table(path, label="type")
    torch.testing.assert_close(tensors(data), tensors(clean), rtol=0, atol=0)
    assert data.info["columns"][1]["categories"] == ["Köln", "Saint Malo", "Zürich"]
    inputs = table_inputs(path, clean.info)
    if form == "empty rows":  # Each has its place among new rows.
        inputs = inputs[inputs.any(1)]
    assert inputs.equal(table_inputs(saved(tmp_path, CLEAN, "b.csv"), clean.info))


@pytest.mark.parametrize("options", [{"header": False, "label": 4}, {"header": NAMES, "label": "type"}])
@pytest.mark.parametrize(
    "content",
    [
        written(names=None),
        written(";", None, numbers_as(german)),
        written("   ", None, quoted),
        aligned(names=None),
    ],
)
def test_a_file_without_a_header(tmp_path, clean, content, options):
    data = table(saved(tmp_path, content), **options)
    torch.testing.assert_close(tensors(data), tensors(clean), rtol=0, atol=0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("rows", [1, 2000])
def test_a_single_unusual_character_is_decoded_right(tmp_path, encoding, rows):
    for name in ("É", "±3", "µg", "€", "“x”", "½", "Zürich"):
        content = "x|y\n" + "$1|a\n" * rows + f"$2|{name}\n"
        data = table(saved(tmp_path, content.encode(encoding)), label="y", val=0, test=0)
        assert set(data.info["classes"]) == {"a", name}


def with_row(line, above=""):
    """`line` as row 5 of the table."""
    lines = CLEAN.splitlines()
    return above + "\n".join([*lines[:4], line, *lines[4:]]) + "\n"


DAMAGE = [
    (with_row("1,Köln"), "homes.csv, row 5: it ends before column 'income'"),
    (with_row("1,Köln,2,flat,9"), "row 5: it runs past the last column, 'type'"),
    (
        with_row("big,Köln,2,flat"),
        "row 5, column 'floor area': 'big' is not a number.*data.params.categories",
    ),
    (with_row("\n  \nbig,Köln,2,flat", above="Homes\n\n"), "row 9, column 'floor area'"),
    (with_row("  \n\n1,Köln", above="Homes\n\n"), "row 9: it ends"),
    (with_row("1,Köln,<5,flat"), "row 5, column 'income': '<5' is not a number"),
    (with_row("1,Köln,inf,flat"), "row 5, column 'income': 'inf' is not a finite"),
    (with_row("1,Köln,1e300,flat"), "row 5, column 'income': '1e300' is not a finite"),
    (with_row('"1,5",Köln,2,flat'), "row 5, column 'floor area': '1,5' .* decimal mark '.'"),
    (with_row("1,Köln,$2,flat\n1,Köln,€2,flat"), "row 6, column 'income': '€2' is in another currency"),
    ("a,type\n1,\n2,NA\n", r"'type' is missing in every row.*data.params.missing: \[\]"),
    (with_row("1,Köln,2,\nbig,Köln,2,flat"), "row 6, column 'floor area'"),
    (with_row('1,Köln,2,"flat'), "row 5, column 'type': a quote is not closed"),
    (with_row('1,"Köln,2,flat'), "row 5: .*open quote"),
    (with_row(",".join(NAMES)), "row 5, column 'floor area': 'floor area' is not a number"),
    (with_row("1,Kö\0ln,2,flat"), "line 5: a zero byte"),
    (CLEAN + ",Total,57756,\n", "row 26, column 'town': 'Total' starts a row of totals"),
    (written(names=["a", "town", " Town", "type"]), "both column 2 and column 3 'Town'"),
    (written(names=["a", "b", "c", "typ"]), r"no column 'type' \(data.params.label\). Did you mean 'typ'"),
    (written(names=["a", "b", "c", "my type"]), "no column 'type'.* Did you mean 'my type'"),
    ("1,2,3\n4,5,6\n", "set data.params.header: false"),
    ("a,b,c\n1,2,3\n4,5,type\n6,7,8\n", "no column 'type'"),
    ("kind\nflat\nhouse\n", "only one column"),
    (written(" "), "row 2: spaces separate 4 cells here and 5 in row 1"),
    ("a b type\n1 2 x\n3 y\n", "row 3: spaces separate 2 cells"),
    ("a   b   type\n1   2   x\n3000000   y\n", "row 3: .* do not line up"),
    ("Homes\n\n" + aligned(rows=[*ROWS, [], ["big", "Köln", "2", "flat"]]), "row 29, column 'floor area'"),
    (",".join(NAMES) + "\n", "no rows of data"),
    (",".join(NAMES) + "\n\n,,,\n", "no rows of data"),
    ("", "no rows of data"),
    (b"a,type\n\x81,b\n", "is not text in UTF-8"),
    (b"PK\x03\x04rest", "Cannot read .* as a workbook"),
    (workbook(), "no rows of data"),
    (workbook(homes=[[], *TYPED, ["big", "Köln", 2, "flat"]]), "row 27, column 'floor area'"),
    (b"\x89PNG\r\n\x1a\n\0\0", "not text"),
    (FORMS["gzip"][:-20], "Cannot read .*homes.csv"),
    (FORMS["parquet"][:-20], "Cannot read .*homes.csv"),
]


@pytest.mark.parametrize(("content", "message"), DAMAGE, ids=[message for _, message in DAMAGE])
def test_damage_is_reported_with_its_place(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        table(saved(tmp_path, content), label="type")


@pytest.mark.parametrize("content", ["x;y\n1.234;a\n2.500;b\n", 'x,y\n"1,234",a\n"2,500",b\n'])
def test_a_mark_that_could_be_either_is_not_guessed(tmp_path, content):
    path = saved(tmp_path, content)
    with pytest.raises(UserError, match=r"row 2 .*column 'x'.*data\.params\.decimal"):
        table(path, label="y")
    read = (table(path, label="y", val=0, test=0, scale="none", decimal=mark) for mark in ".,")
    assert sorted(data.train[1][0].item() for data in read) == [2.5, 2500]


def test_rows_swallowed_between_two_stray_quotes_are_refused(tmp_path):
    assert len(table(saved(tmp_path, with_row('1,"Köln\nam Rhein",2,flat')), label="type", val=0).train) == 20
    with pytest.raises(UserError, match="row 5, column 'town': the cell seems to hold the next rows"):
        table(saved(tmp_path, with_row('1,"Köln,2,flat\n3,Köln",4,flat')), label="type")


def test_prose_with_a_comma_in_each_line_is_one_cell(tmp_path):
    content = 'text,y\n"Hello, you\nGoodbye",a\nplain,b\n'
    assert len(table(saved(tmp_path, content), label="y", val=0, test=0).train) == 2


def test_rows_with_no_label_are_left_out_and_counted(tmp_path, clean, caplog):
    data = table(saved(tmp_path, with_row("1,Bonn,2,\nbig,Köln,2,NA")), label="type")
    torch.testing.assert_close(tensors(data), tensors(clean), rtol=0, atol=0)
    assert data.info == clean.info
    assert "'type' is missing in 2 rows of 26. These rows are left out: 5, 6." in caplog.text
    assert "data.params.missing: []" in caplog.text


def test_an_empty_cell_of_aligned_text_stays_in_its_column(tmp_path):
    content = aligned(
        names=["a", "b", "sale price"], rows=[["1", "10", "5"], ["", "20", "6"], ["3", "", "7"]]
    )
    data = table(saved(tmp_path, content), label="sale price", val=0, test=0, scale="none")
    assert data.train.tensors[0].tolist() == [[1, 10], [2, 20], [3, 15]]


@pytest.mark.parametrize("pad", [str.ljust, str.rjust])
def test_a_space_within_an_aligned_cell_starts_no_column(tmp_path, pad):
    content = aligned(pad, ["town", "y"], [["Bonn", "a"], ["Saint Malo", "b"]])
    info = table(saved(tmp_path, content), label="y", val=0, test=0).info
    assert info["columns"] == [{"name": "town", "categories": ["Bonn", "Saint Malo"]}]


def test_aligned_numbers_may_be_followed_by_a_tab(tmp_path):
    content = '18.5   8   307.\t"big car"\n15.0   4   ?   \t"small car"\n'
    data = table(saved(tmp_path, content), label=1, header=False, val=0, test=0, scale="none")
    assert data.train.tensors[0].tolist() == [[8, 307, 1, 0], [4, 307, 0, 1]]


@pytest.mark.parametrize(
    ("top", "options"), [("home town", {"label": "y"}), ("", {"label": 2, "header": False})]
)
def test_new_rows_of_one_column_are_not_split_at_spaces(tmp_path, top, options):
    content = f"{top and top + ',y'}\nLe Mans,a\nSaint Malo,b\n"
    info = table(saved(tmp_path, content), val=0, test=0, **options).info
    assert table_inputs(saved(tmp_path, f"{top}\nSaint Malo\n"), info).tolist() == [[0, 1]]


@pytest.mark.parametrize("decimal", [None, ".", ","])
def test_a_workbooks_cells_keep_their_types(tmp_path, caplog, decimal):
    rows = [["x", "code", "day", "y"], [1.234, 7, date(2024, 1, 2), True], [2.5, 8, date(2024, 1, 3), False]]
    path = saved(tmp_path, workbook(first=rows, second=rows[:2]))
    data = table(path, label="y", categories="code", val=0, test=0, scale="none", decimal=decimal)
    assert data.train.tensors[0].equal(torch.tensor([[1.234, 1, 0], [2.5, 0, 1]]))
    assert (data.info["columns"][1]["categories"], data.info["classes"]) == (["7", "8"], ["false", "true"])
    assert "'day' holds dates" in caplog.text
    assert "the worksheet 'first' is read. These are left out: 'second'." in caplog.text


def test_a_workbook_names_the_extra_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(UserError, match=r"pip install 'expcore\[excel\]'"):
        table(saved(tmp_path, FORMS["xlsx"]), label="type")


@pytest.mark.parametrize("delimiter", [",", "\t", " "])
def test_a_line_may_be_longer_than_the_csv_module_lets_a_cell_be(tmp_path, delimiter):
    names = [*(letter * 50_000 for letter in "abc"), "type"]
    content = "".join(delimiter.join(row) + "\n" for row in (names, "123x", "456y"))
    data = table(saved(tmp_path, content), label="type", val=0, test=0, scale="none")
    assert data.train.tensors[0].tolist() == [[1, 2, 3], [4, 5, 6]]


def test_another_column_settles_the_mark(tmp_path):
    data = table(saved(tmp_path, "x;z;y\n1.234;0,5;a\n2.500;1;b\n"), label="y", val=0, test=0, scale="none")
    assert data.train.tensors[0].tolist() == [[1234, 0.5], [2500, 1]]


@pytest.mark.parametrize(
    "content", [CLEAN, FORMS["gzip"], FORMS["parquet"], FORMS["xlsx"]], ids=["csv", "gzip", "parquet", "xlsx"]
)
def test_the_size_limit_counts_the_unpacked_size(tmp_path, monkeypatch, content):
    monkeypatch.setattr(sources, "MOST_BYTES", 500)
    with pytest.raises(UserError, match=r"holds more than .* data\.target"):
        table(saved(tmp_path, content), label="type")
