import datetime

import pytest
from dvc.utils.serialize import ParseError
from dvc.utils.serialize import parse_yaml as as_dvc_reads
from hypothesis import example, given, settings
from hypothesis import strategies as st

from expcore import UserError
from expcore.config.yaml12 import Date, parse_as_text, parse_yaml, to_yaml

WORDS = [
    "yes",
    "no",
    "on",
    "Off",
    "true",
    "False",
    "NULL",
    "~",
    ".inf",
    "-.Inf",
    ".NaN",
    "y",
    "1:30",
    "é",
    "2024-01-02",
]
SCALARS = st.one_of(
    st.from_regex(r"[-+]?[0-9_]{0,3}\.?[0-9_]{0,2}([eE][-+]?[0-9]{1,2})?", fullmatch=True),
    st.from_regex(r"[-+]?0[box]?[0-9a-fA-F_]{1,3}", fullmatch=True),
    st.sampled_from(WORDS),
    st.text("0123456789_.+-eExob", max_size=5),
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | SCALARS
    | st.text("aé :#'\"-,", max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(SCALARS, inner, max_size=3),
    max_leaves=8,
)


def read(text):
    return parse_yaml(text.encode(), "params.yaml")


@settings(max_examples=600)
@given(SCALARS, st.sampled_from(["a: {}", "a: '{}'", "a:\n  - {}  # note", "x: &x {}\na: *x"]))
@example("1e-05", "a: {}")
@example("010", "a: {}")
@example("08", "a: {}")
@example("0o10", "a: {}")
@example("-.5", "a: {}")
@example(".5e3", "a: {}")
def test_scalars_read_as_dvc_reads_them(scalar, form):
    text = form.format(scalar)
    try:
        expected = as_dvc_reads(text, "params.yaml")
    except (ParseError, ValueError, IndexError):
        with pytest.raises(UserError):
            read(text)
        return
    if "2024" in text and "'" not in text and len(scalar) == 10:
        found = [side["a"][0] if "- " in form else side["a"] for side in (expected, read(text))]
        assert list(map(type, found)) == [datetime.date, Date]
    else:
        assert repr(read(text)) == repr(expected)


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from("abc"), VALUES, min_size=1))
def test_what_is_written_reads_back_here_and_in_dvc(document):
    text = to_yaml(document)
    assert repr(read(text)) == repr(as_dvc_reads(text, "params.yaml")) == repr(document)


def test_a_file_as_people_save_it():
    text = 'x-base: &base {lr: 1e-3, name: "café"}  # note\r\nrun:\r\n  <<: *base\r\n  lr: 2e-3\r\n'
    assert read("\ufeff" + text) == as_dvc_reads(text, "params.yaml")
    assert read(text)["run"] == {"lr": 0.002, "name": "café"}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 80))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb:\n  c: 1\n  c: 2", "line 4: duplicate key 'c', first given on line 3"),
        ("a: &a {b: 1}\nc: {<<: *a, d: 1, d: 2}", "line 2: duplicate key 'd'"),
        ("a: 1\nb: 0x_", "line 2: '0x_' looks like a number"),
        ("a: " + "x" * 1_000_000, "larger than 1 MB"),
        ("a: " + "[" * 500_000, "nested more than 64"),
        ("".join(" " * depth + "a:\n" for depth in range(66)), "nested more than 64"),
        (TOWER, "nested more than 64"),
        (BOMB, "more than 100,000 values"),
        ("a: &a [*a]", "inside its own anchor"),
        ("a: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        ("a:\n\tb: 1", "line 2.*Indent with spaces"),
    ],
    ids=lambda value: value[:12],
)
def test_refusals(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_the_deepest_nesting_that_is_allowed():
    assert repr(read("[" * 64 + "1" + "]" * 64)).count("[") == 64


def test_another_encoding_is_named():
    with pytest.raises(UserError, match="Save it as UTF-8"):
        parse_yaml("a: café".encode("cp1252"), "params.yaml")


def test_changing_what_was_read_does_not_change_the_next_reading():
    content = b"train: {seeds: [0]}"
    parse_yaml(content, "params.yaml")["train"]["seeds"].append(1)
    assert parse_yaml(content, "params.yaml") == {"train": {"seeds": [0]}}


def test_a_large_file_is_read_as_text():
    content = b"".join(b"stage%d: {md5: 1e5, size: 3, note: %b}\n" % (n, b"x" * 600) for n in range(2000))
    assert parse_as_text(content)["stage1999"]["md5"] == "1e5"
    assert parse_as_text(b"a: [") is None
