"""Decides how much freed memory the C library keeps, and when it returns the rest to the system."""

import ctypes
import os
import sys
from contextlib import suppress

import psutil

_KEPT_BYTES = 2**28
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def keep_freed_memory() -> None:
    """glibc hands each step's activations back to the system, and the next step pays to fault them in again.

    Any malloc setting of the user's own turns this off.
    """
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if sys.platform == "linux" and not tuned and not any(name.startswith("MALLOC_") for name in os.environ):
        with suppress(AttributeError, OSError):  # another C library
            mallopt = ctypes.CDLL(None).mallopt
            if mallopt(_M_MMAP_THRESHOLD, 2**25):  # the most that it allows
                mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


class HeapTrimmer:
    """Bounds the memory of a loop that keeps a small result from each batch.

    Those results can land between the freed activations. glibc then neither reuses the gaps nor returns them,
    and the process grows by one activation for each batch.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._resident = self._process.memory_info().rss

    def trim_if_grown(self) -> None:
        if sys.platform == "linux" and self._process.memory_info().rss > self._resident + _KEPT_BYTES:
            with suppress(AttributeError, OSError):  # another C library
                ctypes.CDLL(None).malloc_trim(0)
            self._resident = self._process.memory_info().rss
