"""Finds the rows with equal inputs, and tells copies from different cases that agree by chance.

Chance is measured by shuffling each column by itself, and counting the equal rows again.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from expcore.data.folds import Rows, shuffled

Hashes = NDArray[np.uint64]

_SAMPLE = 100_000


def find_copies(columns: Iterable[NDArray[np.float64]], *, certain: bool) -> Rows | None:
    """Give each row the number of its first copy, or return None if there are no copies.

    With `certain`, all equal rows are copies.
    """
    seen, hashes = [], np.zeros(1, np.uint64)
    for values in columns:
        seen.append(values)
        hashes = _mixed(hashes, values)
        # Two or three measurements tell most tables' rows apart, and the rest need not be read.
        if len(seen) in (2, 4, 8) and not _repeats(hashes):
            return None
    if not (repeats := _repeats(hashes)):
        return None
    total = len(hashes)
    has_few_kinds = total - repeats <= 2 * np.sqrt(total)
    if not certain and (has_few_kinds or not _exceeds_chance(hashes, seen)):
        return None
    _, first, kinds, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    is_common_case = sizes[kinds] > (total if certain else max(10, total / 10))  # such as a row of zeros
    return np.where(is_common_case, np.arange(total), first[kinds])


def _exceeds_chance(hashes: Hashes, columns: list[NDArray[np.float64]]) -> bool:
    rows, mixed = shuffled(len(hashes), 0)[:_SAMPLE], np.zeros(1, np.uint64)
    for place, values in enumerate(columns):
        mixed = _mixed(mixed, values[np.roll(rows, place)])
    by_chance = _repeats(mixed)
    return not by_chance or _repeats(hashes[rows]) > 2 * by_chance or any(map(_is_precise, columns))


def _is_precise(values: NDArray[np.float64]) -> bool:
    """Test for a measurement with so many digits that it would not repeat, which a shuffle cannot show."""
    if not (values[:100] % 1 > 0).any():
        return False
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) <= 2 * np.sqrt(len(values)):
        return False
    digits = int(np.ceil(-np.log10(np.median(np.diff(distinct))))) + 1
    return bool((distinct.round(max(digits, 2)) != distinct).mean() > 0.5)


def _mixed(hashes: Hashes, values: NDArray[np.float64]) -> Hashes:
    mixed = hashes ^ values.view(np.uint64)
    mixed ^= mixed >> np.uint64(32)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    return mixed


def _repeats(hashes: Hashes) -> int:
    ordered = np.sort(hashes)
    return int((ordered[1:] == ordered[:-1]).sum())
