import numpy as np
import pandas as pd
import pytest

from expcore.commands.ui.curves import SeedCurves, View, row_lines, smoothed


def line(values, **view):
    run = SeedCurves("seed 0", True, {"loss": (np.arange(1.0, len(values) + 1), values)}, [(0, 0), (1, 1)])
    return row_lines([run], View(**view))["loss"][0]


def test_a_long_curve_keeps_its_spike_and_each_value_is_its_steps_at_any_zoom():
    values = np.random.default_rng(0).random(100_000)
    values[54_321] = 9
    exact = pd.Series(values).ewm(alpha=0.01).mean().to_numpy()
    for zoom in ({}, {"low": 50_000, "high": 60_000}, {"low": 54_300, "high": 54_400}):
        shown = line(values, smoothing=0.99, **zoom)
        places = np.array(shown["step"], int) - 1
        assert len(places) <= 1002
        assert 9 in shown["raw"]
        assert shown["raw"] == values[places].tolist()
        assert shown["y"] == pytest.approx(exact[places])


def test_a_value_that_is_not_finite_is_a_gap_and_spoils_no_later_one():
    assert line(np.array([1.0, np.nan, 1.0, np.inf, 1.0]), smoothing=0.5)["y"] == [1, None, 1, None, 1]
    assert smoothed(np.array([3.0, 5.0]), 0).tolist() == [3, 5]
