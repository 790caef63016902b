"""Shuffles an epoch by the seed and its number alone, so that a resume replays nothing."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from expcore.util.randomness import generator, key

LONGEST_LIST = 2**27
"""The most examples whose indices are held in memory, where they take 1 GB."""
_ROUNDS = 8


def epoch_order(seed: int, epoch: int, examples: int, weights: Tensor | None = None) -> Tensor:
    """Return all of an epoch's indices."""
    source = generator(seed, "order", epoch)
    if weights is None:
        return torch.randperm(examples, generator=source, device="cpu")
    # torch.multinomial takes at most 2**24 examples.
    bounds = torch.as_tensor(weights, dtype=torch.float64, device="cpu").cumsum(0)
    points = torch.rand(examples, generator=source, dtype=torch.float64, device="cpu") * bounds[-1]
    return torch.searchsorted(bounds, points, right=True).clamp_(max=examples - 1)


class ComputedOrder:
    """An epoch's permutation of any length, whose slices are computed in constant memory.

    A Feistel network permutes the cells of the smallest square that has room for the examples. A position
    that lands beyond them goes through it again, which keeps the result a permutation.
    """

    def __init__(self, seed: int, epoch: int, examples: int) -> None:
        self._examples, self._side = examples, np.uint64(math.isqrt(examples - 1) + 1)
        self._keys = [np.uint64(key(seed, "order", epoch, turn) % 2**64) for turn in range(_ROUNDS)]

    def __getitem__(self, positions: slice) -> Tensor:
        indices = self._permuted(np.arange(*positions.indices(self._examples), dtype=np.uint64))
        while (beyond := indices >= self._examples).any():
            indices[beyond] = self._permuted(indices[beyond])
        return torch.from_numpy(indices.astype(np.int64))

    def _permuted(self, cells: NDArray[np.uint64]) -> NDArray[np.uint64]:
        row, column = np.divmod(cells, self._side)
        for secret in self._keys:
            mixed = (column ^ secret) * np.uint64(0xBF58476D1CE4E5B9)  # The factors are SplitMix64's.
            mixed = (mixed ^ (mixed >> 32)) * np.uint64(0x94D049BB133111EB)
            row, column = column, (row + (mixed >> 16)) % self._side
        return np.asarray(row * self._side + column)
