"""Converts between Arrow and NumPy without pandas, which Arrow's usual calls spend 0.4 s importing."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def to_numpy(array: pa.Array, null: float) -> NDArray[Any]:
    """Convert an array of numbers, and put `null` in place of the nulls."""
    if array.null_count:
        array = array.fill_null(array_of(np.array([null])).cast(array.type)[0])
    return np.from_dlpack(array)


def flags(mask: pa.Array) -> NDArray[np.bool_]:
    """Convert an array of booleans, in which a null counts as false."""
    return to_numpy(mask.cast(pa.int8()), 0).astype(bool)


def array_of(values: NDArray[Any]) -> pa.Array:
    """Wrap contiguous numbers, or convert booleans.

    `pa.array` and `pa.scalar` import pandas, and `Array.from_dlpack` needs a very recent Arrow.
    """
    if values.dtype == bool:
        return array_of(values.view(np.int8)).cast(pa.bool_())
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def text_of(texts: Iterable[str]) -> pa.Array:
    builder = pa.lib.StringBuilder()
    builder.append_values([text.encode(errors="replace") for text in texts])
    return builder.finish().cast(pa.large_string())
