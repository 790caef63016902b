"""Folds of whole groups are as even as scikit-learn's."""

import numpy as np
import pytest
from sklearn.model_selection import StratifiedGroupKFold

from expcore.data.splits import Pool, Shares, make_splits


def cohort(seed, count):
    """Return the groups and classes of rows. Groups differ in size, and each has its own mix of classes."""
    random = np.random.RandomState(seed)
    groups = np.repeat(np.arange(count), random.geometric(0.15, count))
    mixes = random.dirichlet(np.array([1.0, 0.3, 0.1])[: 2 + seed % 2], count).cumsum(1)
    return groups, (random.rand(len(groups), 1) > mixes[groups, :-1]).sum(1)


def all_folds(groups, classes, seed=0):
    pool = Pool("rows", "rows", {"train": np.arange(len(groups))}, classes, groups=groups)
    return [make_splits(pool, Shares(0.15, 0, seed, (fold, 5)))[0] for fold in range(5)]


def unevenness(tests, classes):
    totals = np.bincount(classes)
    return np.std([np.bincount(classes[rows], minlength=len(totals)) / totals for rows in tests], 0).mean()


@pytest.mark.parametrize("count", [12, 40, 1500])
@pytest.mark.filterwarnings("ignore:The least populated class")
def test_grouped_folds_are_as_even_as_scikit_learns(count):
    for seed in range(12 if count < 100 else 2):
        groups, classes = cohort(seed, count)
        tests = [each["test"] for each in all_folds(groups, classes, seed)]
        assert sum(len(set(groups[rows])) for rows in tests) == count
        assert sorted(np.concatenate(tests)) == list(range(len(groups)))
        theirs = [rows for _, rows in StratifiedGroupKFold(5).split(groups, classes, groups)]
        assert unevenness(tests, classes) <= unevenness(theirs, classes) + 1e-9


def test_very_many_groups_are_dealt_evenly(monkeypatch):
    monkeypatch.setattr("expcore.data.splits._MOST_TO_PLACE", 0)
    groups, classes = cohort(0, 5000)
    assert unevenness([each["test"] for each in all_folds(groups, classes)], classes) < 0.002


def test_a_class_that_never_starts_a_group_is_in_every_split():
    groups = np.repeat(np.arange(60), 6)
    classes = ((groups % 6 == 0) & (np.arange(360) % 6 >= 3)).astype(np.int64)
    for splits in all_folds(groups, classes):
        assert classes[splits["test"]].sum() == 6
        assert classes[splits["val"]].any()
    pool = Pool("rows", "rows", {"train": np.arange(360)}, classes, groups=groups)
    splits, adjusted = make_splits(pool, Shares(0.2, 0.2, 0))
    assert [classes[rows].sum() for rows in splits.values()] == [18, 6, 6]
    assert adjusted == {"groups_balanced": 60}
