"""Chooses the examples that are held out for validation and testing: at random, by group, fold or time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expcore.errors import UserError

Rows = NDArray[np.int64]
Splits = dict[str, Rows]

_WHOLE = 2**24
_MOST_TO_PLACE = 100_000  # groups times classes, above which dealing them out by size is even enough
_MOST_TO_SWAP = 2_000_000  # pairs of groups times classes


@dataclass(frozen=True)
class Shares:
    """How much to hold out. With `fold`, a number and a count, that fold replaces the share `test`."""

    val: float
    test: float
    seed: int
    fold: tuple[int, int] | None = None


@dataclass(frozen=True)
class Pool:
    """All the examples. Those of one class, one group or one set of copies share a number in that array."""

    source: str
    unit: str
    given: Splits
    """The splits that the user made. The others are taken from `train`."""
    classes: Rows
    copies: Rows | None = None
    groups: Rows | None = None
    times: NDArray[Any] | None = None


def make_splits(pool: Pool, shares: Shares) -> tuple[Splits, dict[str, int]]:
    """Return each split's examples in order, and counts of what was adjusted to keep the splits apart."""
    given, dropped = without_copies(pool.source, pool.given, pool.copies)
    if dropped:
        pool = replace(pool, source=f"{pool.source}, less {dropped:,} copies of held-out examples,")
    rows, counts = given["train"], {}
    classes = pool.classes[rows]
    groups = None if pool.groups is None else _renumbered(pool.groups[rows])
    if not (shares.val or shares.test or shares.fold):
        parts = {"train": np.arange(len(rows))}
    elif pool.times is not None:
        parts = _split_times(pool.source, pool.times[rows], shares)
        if groups is not None:
            before = sum(map(len, parts.values()))
            parts = _keep_groups_apart(pool.source, parts, pool.times[rows], groups, shares)
            counts["rows_dropped_for_time"] = before - sum(map(len, parts.values()))
    else:
        unit = pool.unit if groups is None else "groups"
        if pool.copies is not None:
            copies = _renumbered(pool.copies[rows])
            repeats = len(rows) - int(copies.max()) - 1
            joined = join_copies(groups, copies) if repeats and groups is not None else copies
            if repeats and (groups is None or joined.max() < groups.max()):
                counts["copies_kept_together"], groups, unit = repeats, joined, f"different {unit}"
        if groups is None:
            parts = _split_rows(pool.source, classes, shares, unit)
        else:
            parts, counts["groups_balanced"] = _split_groups(pool.source, groups, classes, shares, unit)
    splits = given | {name: rows[part] for name, part in parts.items()}
    splits, more = without_copies(pool.source, splits, pool.copies)
    counts["copies_dropped"] = dropped + more
    return splits, {name: count for name, count in counts.items() if count}


def shared_groups(splits: Mapping[str, Rows], groups: Rows) -> tuple[str, str, Rows] | None:
    """Return the first two splits that have groups in common, and those groups. -1 is no group."""
    for first, second in combinations(splits, 2):
        shared = np.intersect1d(groups[splits[first]], groups[splits[second]])
        if (shared >= 0).any():
            return first, second, shared[shared >= 0]
    return None


def _split_rows(source: str, classes: Rows, shares: Shares, unit: str, folds: Rows | None = None) -> Splits:
    """Split rows at random, dividing each class in proportion."""
    if shares.fold is not None:
        number, count = shares.fold
        if len(classes) < count:
            raise UserError(
                f"{source} has {len(classes):,} {unit}, too few for {count:,} folds. Lower data.folds."
            )
        held = (dealt_folds(classes, count, shares.seed) if folds is None else folds) == number
        rest = np.flatnonzero(~held)
        if (share := shares.val * len(classes) / len(rest)) >= 1:
            raise UserError(
                f"data.params.val and one of {count} folds leave no rows for training. Lower val."
            )
        parts = _split_rows(source, classes[rest], Shares(share, 0, shares.seed), unit)
        return {**{name: rest[rows] for name, rows in parts.items()}, "test": np.flatnonzero(held)}
    total, sizes = len(classes), np.bincount(classes)
    vals, tests = _counts(total, shares)
    if vals + tests + np.count_nonzero(sizes) > total:
        need = f", with one of each of its {np.count_nonzero(sizes):,} classes" if len(sizes) > 1 else ""
        ungroup = " If they are no groups, set data.params.group to false." * unit.endswith("groups")
        raise UserError(
            f"{source} has too few {unit} ({total:,}) to hold out {vals + tests:,} "
            f"and train on the rest{need}. Add {unit}, or lower data.params.val and test.{ungroup}"
        )
    mixed = shuffled(total, shares.seed)
    grouped = classes[mixed]
    rank = np.empty(total)
    rank[np.argsort(grouped, kind="stable")] = np.arange(total) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # Spacing each class evenly over 0 to 1 makes every slice stratified. One row of each stays to train on.
    position = np.where(rank + 1 == sizes[grouped], 1.0, (rank + 0.5) / sizes[grouped])
    order = mixed[np.argsort(position, kind="stable")]
    # Test comes first, so that a change of val never moves a row into or out of it.
    parts = {"train": order[tests + vals :], "val": order[tests : tests + vals], "test": order[:tests]}
    return {name: np.sort(rows) for name, rows in parts.items() if len(rows)}


def _split_groups(source: str, groups: Rows, classes: Rows, shares: Shares, unit: str) -> tuple[Splits, int]:
    """Split whole groups, and return how many had to be balanced. A group counts for its rarest class."""
    sizes, by_rarity = np.bincount(groups), np.argsort(np.bincount(classes), kind="stable")
    rarest = np.full(len(sizes), len(by_rarity))
    np.minimum.at(rarest, groups, np.argsort(by_rarity)[classes])
    strata, folds = by_rarity[rarest], None
    is_uneven = bool((strata[groups] != classes).any())
    if shares.fold is not None and len(sizes) >= shares.fold[1] and (is_uneven or np.ptp(sizes)):
        is_uneven, folds = True, balanced_folds(groups, classes, strata, shares.fold[1], shares.seed)
    parts = _split_rows(source, strata, shares, unit, folds)
    splits = {name: np.flatnonzero(np.isin(groups, chosen)) for name, chosen in parts.items()}
    return splits, len(sizes) * is_uneven


def _split_times(source: str, times: NDArray[Any], shares: Shares) -> Splits:
    """Give the latest rows to test, and those before them to val. Rows of one time stay together.

    With k folds the rows form k + 1 periods, and each fold tests on one and learns from those before it.
    """
    ordered, left, parts = np.sort(times), np.arange(len(times)), {}
    if shares.fold is None:
        vals, tests = _counts(len(times), shares)
    else:
        number, count = shares.fold
        start, end = (len(times) * period // (count + 1) for period in (number + 1, number + 2))
        if end < len(times):
            left = left[times < ordered[end]]
        vals, tests = _counts(start, replace(shares, test=0))[0], len(left) - start
    for name, size in (("test", tests), ("val", vals)):
        if size > 0 and len(left):
            late = times[left] >= ordered[max(0, len(left) - size)]
            parts[name], left = left[late], left[~late]
    if not len(left) or (shares.fold and "test" not in parts):
        raise UserError(
            f"{source} has too few different times, or groups, to put training before validation and "
            "testing. Name a finer column in data.params.time, or lower data.params.val and test, or "
            "data.folds."
        )
    return {"train": left, **dict(reversed(parts.items()))}


def _keep_groups_apart(
    source: str, periods: Splits, times: NDArray[Any], groups: Rows, shares: Shares
) -> Splits:
    """Give the latest groups to the latest split. Each keeps only its rows of that split's period."""
    sizes = np.bincount(groups)
    middles = np.bincount(groups, np.searchsorted(np.sort(times), times)) / sizes
    mixed = shuffled(len(sizes), shares.seed)
    places = np.argsort(mixed[np.argsort(middles[mixed], kind="stable")])
    by_group = _split_times(source, places[groups], shares)
    parts = {name: np.intersect1d(rows, by_group[name]) for name, rows in periods.items()}
    if empty := [name for name, rows in parts.items() if not len(rows)]:
        raise UserError(
            f"{source}: no group that falls to {empty[0]} has rows in that split's period. Raise "
            "data.params.val and test, or set data.params.group to false to predict known groups' futures."
        )
    return parts


def _counts(total: int, shares: Shares) -> list[int]:
    """Return how many examples val and test get."""
    if (both := shares.val + shares.test) >= 1:
        raise UserError(f"data.params.val and test add up to {both:g}. Leave some rows for training.")
    return [max(1, round(share * total)) if share else 0 for share in (shares.val, shares.test)]


def _renumbered(numbers: Rows) -> Rows:
    """Close the gaps between the numbers, and keep their order."""
    return (np.cumsum(np.bincount(numbers) > 0) - 1)[numbers]


def without_copies(
    source: str, splits: Mapping[str, Rows], copies: Rows | None
) -> tuple[dict[str, Rows], int]:
    """Drop the copies of test examples from val, and of both from train. Return the splits and the count."""
    kept = dict(splits)
    if copies is None:
        return kept, 0
    is_held = np.zeros(copies.max() + 1, bool)
    for name in filter(splits.__contains__, ("test", "val", "train")):
        kept[name] = splits[name][~is_held[copies[splits[name]]]]
        is_held[copies[splits[name]]] = True
        if not len(kept[name]):
            fix = "Give each split its own"
            if name == "val":
                fix = "Remove that split, so that a share of train is held out"
            raise UserError(f"{source}: every {name} example is a copy of one in another split. {fix}.")
    return kept, sum(len(splits[name]) - len(rows) for name, rows in kept.items())


def join_copies(groups: Rows, copies: Rows) -> Rows:
    """Merge the groups that share a copy, unless a common one, such as a blank frame, would chain many."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = groups.max() + 1
    links = coo_array((np.ones(len(groups), bool), (groups, count + copies)), [count + copies.max() + 1] * 2)
    joined: Rows = connected_components(links, directed=False)[1][groups].astype(np.int64)
    is_chain = np.bincount(joined).max() > max(len(groups) / 10, 3 * np.bincount(groups).max())
    return groups if is_chain else joined


def shuffled(total: int, seed: int) -> Rows:
    # NumPy promises the same numbers in every release from RandomState, but not from its newer generators.
    return np.random.RandomState(seed).permutation(total)


def dealt_folds(classes: Rows, count: int, seed: int) -> Rows:
    """Deal each class's shuffled rows out to the folds in turn."""
    mixed, folds = shuffled(len(classes), seed), np.empty(len(classes), np.int64)
    folds[mixed[np.argsort(classes[mixed], kind="stable")]] = np.arange(len(classes)) % count
    return folds


def balanced_folds(groups: Rows, classes: Rows, rarest: Rows, count: int, seed: int) -> Rows:
    """Assign whole groups to folds so that each fold has an equal share of every class.

    `rarest` gives each group's rarest class. Groups are placed largest first, each where it adds least to the
    sum of the squared shares. Where there are few, pairs are then swapped while that lowers the shares'
    standard deviations, from up to ten starts. The sums are of whole numbers, so every machine gets the same
    folds.
    """
    sizes, totals = np.bincount(groups), np.bincount(classes)
    if len(sizes) * len(totals) > _MOST_TO_PLACE:
        rare, most = np.bincount(groups, classes == rarest[groups]).astype(np.int64), sizes.max() + 1
        return dealt_folds((rarest * most + rare) * most + sizes, count, seed)
    shares = np.zeros((len(sizes), len(totals)), np.int64)
    np.add.at(shares, (groups, classes), np.maximum(_WHOLE // totals[classes], 1))
    mixed, weights = shuffled(len(sizes), seed), np.square(shares).sum(1)
    starts = min(10, _MOST_TO_SWAP // (len(sizes) * shares.size))
    source, tries = np.random.RandomState(seed), []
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
