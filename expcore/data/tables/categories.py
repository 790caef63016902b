"""Reads cells of text as categories."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from expcore.data.folds import Rows
from expcore.data.tables.sheet import Column
from expcore.data.tables.spelling import key


def category_codes(column: Column, index_of: Callable[[str], int]) -> Rows:
    """Return the index that `index_of` gives each cell's category, and -1 for a missing cell."""
    categories, codes = column.categories
    return np.array([*map(index_of, categories), -1])[codes]


def known_codes(column: Column, known: Sequence[str]) -> Rows:
    """Return each cell's index in `known`, or -1 if it is missing or unknown."""
    numbers = {name: number for number, name in enumerate(known)}
    return category_codes(column, lambda name: numbers.get(name, -1))


def sort_categories(categories: Iterable[str]) -> list[str]:
    return sorted(categories, key=lambda name: (name.casefold(), name))


def spelled_twice(categories: Iterable[str]) -> str | None:
    """Describe the first two categories that look like spellings of one. `a` and `A` may well be two."""
    seen: dict[str, str] = {}
    for name in categories:
        plain = {"true": "1", "false": "0"}.get(name, key(name).rstrip("."))
        if (similar := seen.setdefault(plain, name)) != name and len(name + similar) > 2:
            return f"has both {similar!r} and {name!r}. If they mean the same, spell them alike."
    return None
