"""Assigns rows, or whole groups, to folds so that each fold has an equal share of every class.

Groups are placed largest first, each where it adds least to the sum of the squared shares. Where there
are few, pairs are then swapped while that lowers the shares' standard deviations, from up to ten starts. The
sums are of whole numbers, so every machine gets the same folds.
"""

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]

_WHOLE = 2**24
_MOST_TO_PLACE = 100_000  # This is groups times classes. So many groups even out when dealt by size.
_MOST_TO_SWAP = 2_000_000  # This is pairs of groups times classes.


def shuffled(total: int, seed: int) -> Rows:
    # NumPy promises the same numbers in every release from RandomState, but not from its newer generators.
    return np.random.RandomState(seed).permutation(total)


def dealt_folds(classes: Rows, count: int, seed: int) -> Rows:
    """Deal each class's shuffled rows out to the folds in turn."""
    mixed, folds = shuffled(len(classes), seed), np.empty(len(classes), np.int64)
    folds[mixed[np.argsort(classes[mixed], kind="stable")]] = np.arange(len(classes)) % count
    return folds


def balanced_folds(groups: Rows, classes: Rows, rarest: Rows, count: int, seed: int) -> Rows:
    """Return each group's fold. `rarest` gives each group's rarest class."""
    sizes, totals = np.bincount(groups), np.bincount(classes)
    if len(sizes) * len(totals) > _MOST_TO_PLACE:
        rare, most = np.bincount(groups, classes == rarest[groups]).astype(np.int64), sizes.max() + 1
        return dealt_folds((rarest * most + rare) * most + sizes, count, seed)
    shares = np.zeros((len(sizes), len(totals)), np.int64)
    np.add.at(shares, (groups, classes), np.maximum(_WHOLE // totals[classes], 1))
    mixed, weights = shuffled(len(sizes), seed), np.square(shares).sum(1)
    starts, source, tries = (
        min(10, _MOST_TO_SWAP // (len(sizes) * shares.size)),
        np.random.RandomState(seed),
        [],
    )
    for start in range(max(starts, 1)):
        jittered = weights * (source.random_sample(len(sizes)) if start else 1)
        folds, loads = np.empty(len(sizes), np.int64), np.zeros((count, len(totals)), np.int64)
        for group in mixed[np.argsort(-jittered[mixed], kind="stable")]:
            folds[group] = np.lexsort((loads.sum(1), loads @ shares[group]))[0]
            loads[folds[group]] += shares[group]
        while starts and sum(_swap(group, shares, folds, loads) for group in mixed):
            pass
        tries.append((_unevenness(loads, np.zeros_like(loads[:1]))[0], start, folds))
    return min(tries)[2]


def _swap(group: int, shares: Rows, folds: Rows, loads: Rows) -> bool:
    """Move the group, alone or in exchange for another, if that makes the folds more even."""
    own, targets = folds[group], np.concatenate([folds, np.arange(len(loads))])
    moved = shares[group] - np.concatenate([shares, np.zeros_like(loads)])
    changes = 2 * moved * (loads[targets] - loads[own] + moved) * (targets != own)[:, None]
    outcomes = _unevenness(loads, changes)
    best = int(outcomes.argmin())
    if outcomes[best] == outcomes[group]:
        return False
    loads[own] -= moved[best]
    loads[targets[best]] += moved[best]
    folds[group] = targets[best]
    if best < len(folds):
        folds[best] = own
    return True


def _unevenness(loads: Rows, changes: Rows) -> Rows:
    """Sum the classes' deviations over the folds, after each row of changes to their sums of squares."""
    spreads = len(loads) * (np.square(loads).sum(0) + changes) - np.square(loads.sum(0))
    return np.asarray(np.sqrt(spreads).astype(np.int64).sum(1))
