"""Datasets: what a data function returns, the built-in table reader, and batching."""

from expcore.data.splits import Data

__all__ = ["Data"]
