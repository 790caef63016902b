"""The test behind every verdict and mark calls equal methods different at most one time in twenty."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.false_positives import SCENARIOS, called_different, result, scores
from expcore.results.statistics import natural_limits, paired, with_examples
from expcore.results.table import make_grid
from expcore.results.verdicts import compare


@pytest.mark.parametrize("name", SCENARIOS)
def test_equal_methods_are_called_different_at_most_one_time_in_twenty(name):
    assert called_different(SCENARIOS[name], trials=400) <= 0.05


def test_the_seeds_alone_would_call_them_different_far_more_often():
    assert called_different(SCENARIOS["10 seeds"], trials=200, with_blocks=False) > 0.15


def test_a_real_gain_is_found():
    assert called_different(SCENARIOS["10 seeds"], trials=100, gain=0.6) > 0.9


def test_a_mark_in_a_table_is_the_verdict_of_compare():
    random, seen = np.random.RandomState(0), set()
    for gain in np.linspace(0, 1, 30):
        values = scores(random, SCENARIOS["3 seeds"], gain)
        base, other = (
            result(name, each, SCENARIOS["3 seeds"]) for name, each in zip("ab", values, strict=True)
        )
        (row,) = compare(base, [other])["b"]
        (cells,) = make_grid([base, other], ["data.path"], ["name"], ["test/accuracy"], []).rows.values()
        expected = {"better": [[None, "best"]], "worse": [["best", None]]}
        assert [cell.mark for cell in cells] in expected.get(
            row.verdict, [["best", "tied"], ["tied", "best"]]
        )
        assert (row.p < 0.05) == (not row.ci95[0] < 0 < row.ci95[1])
        seen.add(row.verdict)
    assert seen >= {"better", "inconclusive"}


def test_methods_with_no_seed_noise_are_tested_over_the_examples():
    gaps = np.random.RandomState(0).normal(0.1, 1, 100)
    blocks = [list(gaps - gaps.mean())] * 2
    tested = with_examples(paired([0, 0], [gaps.mean()] * 2), [[0.0] * 100] * 2, blocks)
    assert tested.p == pytest.approx(stats.ttest_1samp(gaps, 0).pvalue)
    assert with_examples(paired([0], [1]), blocks[:1], blocks[:1]).p is None


def test_finer_blocks_are_joined_to_meet_coarser_ones():
    fine = np.random.RandomState(0).normal(size=(3, 100))
    coarse = fine.reshape(3, 5, 20).mean(1)
    seeds = paired([0, 0, 0], [1, 2, 4])
    assert with_examples(seeds, fine.tolist(), coarse.tolist()).p == pytest.approx(seeds.p)


@pytest.mark.parametrize(
    ("metric", "values", "limits"),
    [
        ("test/accuracy", [0.9, 1.0], (0, 1)),
        ("test/top5_accuracy", [90, 99], (0, 100)),
        ("val/critic/loss", [0.1, 3], (0, np.inf)),
        ("val/loss", [-0.1, 3], (-np.inf, np.inf)),
        ("test/r2", [-2, 0.9], (-np.inf, 1)),
        ("test/reward", [0.1, 0.9], (-np.inf, np.inf)),
    ],
)
def test_the_limits_of_a_metric(metric, values, limits):
    assert natural_limits(metric, values) == limits
