"""Derives randomness from (seed, stream, index, rank), so that resuming needs no replay."""

import random
from hashlib import blake2b
from typing import Any

import numpy as np
import torch


def key(seed: int, stream: str, index: int = 0, rank: int = 0) -> int:
    """Hash the arguments to 128 bits, so that neighbouring seeds, steps and ranks are unrelated."""
    return int.from_bytes(blake2b(f"{seed}/{stream}/{index}/{rank}".encode(), digest_size=16).digest())


def reseed(seed: int, stream: str, index: int = 0, rank: int = 0, device: torch.device | None = None) -> None:
    """Seed torch, NumPy and `random`, and the generator of `device`."""
    bits = key(seed, stream, index, rank)
    # All three are Mersenne Twisters, so the same seed would give them the same sequence.
    for_torch, for_numpy, for_python = bits & (2**63 - 1), (bits >> 64) & (2**32 - 1), bits >> 96
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed costs 100 times as much
    np.random.seed(for_numpy)
    random.seed(for_python)
    if device is not None and (kind := device.type) in ("cuda", "mps"):
        getattr(torch, kind).manual_seed(for_torch)


def generator(seed: int, stream: str, index: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(key(seed, stream, index) & (2**63 - 1))


def random_state() -> dict[str, Any]:
    """Capture every generator's state, for a loop that saves by itself and is not reseeded at each step."""
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "mps": torch.mps.get_rng_state() if torch.backends.mps.is_available() else None,
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    has_cuda = state["cuda"] is not None and torch.cuda.is_available()
    if has_cuda and not torch.equal(state["cuda"], torch.cuda.get_rng_state()):  # See restart_rnn_dropout.
        torch.cuda.set_rng_state(state["cuda"])
    if state.get("mps") is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def restart_rnn_dropout() -> None:
    """Make cuDNN's RNN dropout derive a new state from the CUDA generator, as it does after a resume.

    That state lies outside `get_rng_state`. torch renews it whenever the generator is seeded or set, even to
    its current value. So a step, which is seeded, does not need this.
    """
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state(torch.cuda.get_rng_state())
