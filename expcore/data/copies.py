"""Keeps the copies of an example out of different splits. Copies are examples with one number."""

from collections.abc import Mapping

import numpy as np

from expcore.data.folds import Rows
from expcore.errors import UserError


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
            fix = (
                "Remove that split, so that a share of train is held out"
                if name == "val"
                else "Give each split its own"
            )
            raise UserError(f"{source}: every {name} example is a copy of one in another split. {fix}.")
    return kept, sum(len(splits[name]) - len(rows) for name, rows in kept.items())


def join_copies(groups: Rows, copies: Rows) -> Rows:
    """Merge the groups that share a copy, unless one that many share, such as a blank frame, chains them."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = groups.max() + 1
    links = coo_array((np.ones(len(groups), bool), (groups, count + copies)), [count + copies.max() + 1] * 2)
    joined: Rows = connected_components(links, directed=False)[1][groups].astype(np.int64)
    is_chain = np.bincount(joined).max() > max(len(groups) / 10, 3 * np.bincount(groups).max())
    return groups if is_chain else joined
