"""Recognises a row counter or a numbered identifier, which gives the label away in a file sorted by it."""

import re

import numpy as np
from numpy.typing import NDArray

from expcore.data.tables.spelling import key

# pandas, R, Spark and databases give these names to a column of row numbers.
_INDEX = re.compile(r"unnamed: \d+(\.\d+)*|level_\d+|__index_level_\d+__|\.\.\.\d+|_c0|index|(row)?id")
_IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?(id|uid|uuid))|.*[a-z]I[Dd]")
_COUNTED = re.compile(r"\b(sample|row|record|case|obs\w*|serial|seq\w*|line|entry|item|n|no|nr|num\w*)\b|#")
_MEASURED = re.compile(r"year|\b(yr|age|temp\w*|celsius|deg\w*|height|weight|dose|[cmk]m|kg|mg)\b")
_FEW_ROWS = 10


def names_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(name))


def counts_rows(name: str, values: NDArray[np.float64]) -> bool:
    """Test for whole numbers that go up or down by one, in the file's order or before it was shuffled."""
    if (values[:100] % 1 > 0).any():
        return False
    is_index = bool(_INDEX.fullmatch(key(name)))
    is_named = is_index or names_identifier(name)
    values = values[~np.isnan(values)]
    if len(values) <= _FEW_ROWS or (not is_named and np.ptp(values) < len(values) / 2) or (values % 1).any():
        return False
    steps, gaps = np.diff(values), np.diff(np.sort(values))
    # Rows that were dropped before the file was saved leave gaps in the count.
    steps_by_one = 2 * (np.abs(steps) == 1).sum() > len(steps)
    if is_named and 2 * np.count_nonzero(gaps) >= len(values):
        return True
    if is_index and steps_by_one and np.ptp(values) > _FEW_ROWS:  # Joined files start their index again.
        return True
    if not is_named and _starts_as_measurement(name, values.min()):
        return False
    if steps_by_one and ((steps >= 0).all() or (steps <= 0).all()):
        return True
    is_dense = gaps.all() and 2 * (gaps == 1).sum() > len(gaps)
    return bool(is_dense and (steps_by_one or 0 <= values.min() <= 1 or (gaps == 1).all()))


def _starts_as_measurement(name: str, lowest: float) -> bool:
    """Test for a name or a unit, or a scale such as ages from 18. Counters start at 0, 1 or 100."""
    words = key(name).replace("_", " ")
    return not _COUNTED.search(words) and bool(_MEASURED.search(words) or lowest < 0 or 10 <= lowest < 100)
