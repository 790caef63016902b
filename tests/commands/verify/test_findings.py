from dataclasses import replace

import numpy as np
import pytest

from expcore.commands.verify.findings import (
    Tolerances,
    changed_means,
    changed_scores,
    departure,
    parse_tolerances,
)
from expcore.commands.verify.outcome import Outcome
from expcore.results.summary import NO_RECORD, ResultRecord, Summary
from expcore.util.history import read_trace
from tests.results.fakes import history_of

SAME = Outcome("HEAD", "abc", [0], exact=False)


def moved(before, after):
    sides = (
        Summary((0,), scores, replace(NO_RECORD, goals={"accuracy": "max"})) for scores in (before, after)
    )
    return changed_scores(*sides, [0], Tolerances())


@pytest.mark.parametrize(
    ("changes", "verdict", "passes", "passes_exact"),
    [
        ({}, "identical", True, True),
        ({"stale": ["x"]}, "identical", True, False),
        ({"other_weights": [0]}, "within tolerance", True, False),
        ({"differences": moved({"val/a": {0: 0.5}}, {"val/a": {0: 0.501}})}, "within tolerance", True, False),
        ({"differences": moved({"val/a": {0: 0.5}}, {"val/a": {0: 0.6}})}, "differs", False, False),
        ({"differences": moved({"val/a": {0: 0.0}}, {"val/a": {0: None}})}, "differs", False, False),
        ({"differences": moved({"val/a": {0: None}}, {})}, "differs", False, False),
        ({"differences": moved({}, {"val/a": {0: 0.5}})}, "differs", False, False),
    ],
)
def test_verdicts(changes, verdict, passes, passes_exact):
    outcome = replace(SAME, **changes)
    assert (outcome.verdict, outcome.passed) == (verdict, passes)
    assert replace(outcome, exact=True).passed == passes_exact


@pytest.mark.parametrize(
    ("goal", "value", "tolerance"),
    [("min", 0.04, 0.01), ("max", 0.98, 0.01), ("max", -30, 0.3), (None, 0.9, 0.01), (None, 4e-5, 1e-5)],
)
def test_default_tolerances_follow_the_size_of_the_metric(goal, value, tolerance):
    assert Tolerances().of("val/x", goal, value) == pytest.approx(tolerance)


def test_the_command_line_wins_and_then_the_closest_name():
    limits = Tolerances(parse_tolerances(["test/*=4"]), {"val/loss": 1, "loss": 2, "*": 3, "test/loss": 9})
    metrics = ["val/loss", "noisy/loss", "val/rmse", "test/loss"]
    assert [limits.of(metric, "min", 0.5) for metric in metrics] == [1, 2, 3, 4]
    assert parse_tolerances(["1e-3"]) == {"*": 0.001}


@pytest.mark.parametrize(
    ("old", "new", "step"),
    [
        ([1] * 300, [1] * 300, None),
        ([1] * 300, [2] * 300, 1),
        ([1] * 300, [1] * 149 + [2] + [1] * 150, 150),
        ([1] * 300, [1] * 299 + [2], 300),
        ([1] * 300, [1] * 150, 151),
        ([1] * 300, [], 1),
        ([1] * 150, [1] * 300, 151),
        ([1] * 10, [1] * 11, 11),
    ],
)
def test_the_trace_brackets_a_departure_and_the_stored_history_pins_it(tmp_path, old, new, step):
    stored, rerun = tmp_path / "stored.csv", tmp_path / "rerun.csv"
    stored.write_text(history_of(old))
    rerun.write_text(history_of(new))
    trace = read_trace(stored)
    rough, pinned = departure(0, trace, None, rerun), departure(0, trace, stored, rerun)
    if step is None:
        assert rough is pinned is None
    else:
        assert (rough.agrees_until or 0) < step <= rough.step <= 1.2 * step
        assert (pinned.step, pinned.exact) == (step, True)


RECORD = ResultRecord({"loss": "min"}, {}, {}, None, {}, (), ())


def drawn(random, seeds, shift=0.0):
    """Six metrics whose spread is as large as their mean, so that no tolerance for rounding helps."""
    scores = {f"split{n}/loss": dict(enumerate(random.normal(1 + shift, 1, seeds))) for n in range(6)}
    return Summary(tuple(range(seeds)), scores, RECORD)


def alarms(seeds, shift):
    random = np.random.RandomState(0)
    reruns = (
        changed_means(drawn(random, seeds), drawn(random, seeds, shift), Tolerances()) for _ in range(1000)
    )
    return np.mean([not all(each.within for each in changed) for changed in reruns])


@pytest.mark.parametrize("seeds", [3, 10])
def test_another_draw_is_rarely_an_alarm_and_a_shift_nearly_always(seeds):
    assert 0.005 < alarms(seeds, 0) < 0.035
    assert alarms(seeds, 6) > 0.99


def test_one_seed_on_each_side_cannot_be_judged():
    random = np.random.RandomState(0)
    assert changed_means(drawn(random, 1), drawn(random, 1), Tolerances()) is None
