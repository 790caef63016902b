import numpy as np
import pytest
from scipy import stats

from expcore.results.statistics import Estimate, estimate, holm, paired, seeds_needed, welch

BASE, OTHER = [0.91, 0.93, 0.90, 0.94], [0.92, 0.96, 0.92, 0.945]


def test_estimate_agrees_with_scipy():
    found = estimate(BASE)
    assert found.mean == pytest.approx(np.mean(BASE))
    assert found.std == pytest.approx(np.std(BASE, ddof=1))
    assert found.ci95 == pytest.approx(tuple(stats.ttest_1samp(BASE, 0).confidence_interval()))


def test_estimate_of_one_seed_of_equal_seeds_and_with_a_failed_seed():
    assert estimate([0.5]) == Estimate(0.5)
    assert estimate([0.1] * 3) == Estimate(0.1, 0.0, (0.1, 0.1))
    assert estimate([0.5, None]) == Estimate()


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_tests_agree_with_scipy_at_any_scale(scale):
    base, other = [scale * x for x in BASE], [scale * x for x in OTHER]
    for found, expected in [
        (paired(base, other), stats.ttest_rel(OTHER, BASE)),
        (welch(base, other[:3]), stats.ttest_ind(OTHER[:3], BASE, equal_var=False)),
    ]:
        assert found.p == pytest.approx(expected.pvalue)
        assert [bound / scale for bound in found.ci95] == pytest.approx(list(expected.confidence_interval()))


def test_rounding_is_not_mistaken_for_variance():
    assert paired([0.1, 0.2, 0.7], [0.2, 0.3, 0.8]).p is None
    assert welch([0.1, 0.1], [0.3, 0.3, 0.3]).p is None


@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_intervals_cover_the_truth_95_times_in_100(seeds):
    rng = np.random.default_rng(seeds)
    covered = []
    for _ in range(3000):
        shared, first, second = rng.normal(size=(3, seeds))
        intervals = [
            estimate((first + 1).tolist()).ci95,
            paired((shared + first).tolist(), (shared + second + 1).tolist()).ci95,
            welch(first.tolist(), (2 * second + 1).tolist()).ci95,
        ]
        covered.append([low <= 1 <= high for low, high in intervals])
    assert np.mean(covered, axis=0) == pytest.approx([0.95] * 3, abs=0.02)


def test_holm_steps_down_and_skips_what_was_not_tested():
    assert holm([0.01, None, 0.04, 0.03, 0.9]) == pytest.approx([0.04, None, 0.09, 0.09, 0.9])
    assert holm([0.6, 0.7]) == [1.0, 1.0]


def test_the_seeds_needed_give_the_power_promised():
    gap = paired([0.0, 0.0, 0.0], [-0.5, 0.5, 1.5])
    needed = seeds_needed(gap, 1)
    samples = np.random.default_rng(0).normal(0.5, 1, (4000, needed))
    assert np.mean(stats.ttest_1samp(samples, 0, axis=1).pvalue < 0.05) == pytest.approx(0.8, abs=0.03)
    assert seeds_needed(gap, 10) > needed
    assert seeds_needed(paired([0, 0], [-1, 1]), 1) is None
