"""Tests the comparison of mappings."""

import math

from expcore.config.values import diff, differences


def test_diff_gives_every_sides_value_in_order_of_first_appearance():
    found = diff({"b": 1, "same": 0}, {"a": 2, "b": 1, "same": 0}, {"b": 3, "same": 0})
    assert list(found.items()) == [("b", [1, 1, 3]), ("a", [None, 2, None])]


def test_diff_takes_an_absent_key_for_none():
    assert diff({"a": None}, {}) == {}


def test_differences_tells_types_apart_and_takes_nan_for_itself():
    old, new = ({"train": {"x": x, "y": math.nan}} for x in (1, True))
    assert differences(old, new) == ["train.x: 1 -> true"]
