"""Hashes the examples of each held-out split, so that compare can tell whether two results share them."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset

from expcore.data.datasets import Data, HeldOutRows, Split
from expcore.data.streams import chunks
from expcore.util.randomness import random_state, reseed, set_random_state

log = logging.getLogger("expcore")

_CHUNK = 256


def example_digests(data: Data) -> dict[str, dict[str, str]]:
    """Map each split to a digest of all its `rows` as the table has them, or else of `all` its examples."""
    found: dict[str, dict[str, str]] = {}
    state = random_state()
    for split, examples in data.held_out().items():
        try:
            found[split] = {"rows": examples.digest} if isinstance(examples, HeldOutRows) else {}
            found[split]["all"] = _digest(examples)
        except Exception as error:  # An example can be any object, and the metrics do not need its digest.
            log.debug("The examples of %s have no digest: %r", split, error)
    set_random_state(state)
    return found


def _digest(examples: Split) -> str:
    digest = hashlib.sha256()
    for chunk in _chunks(examples):
        for part in _parts(chunk):
            digest.update(len(part).to_bytes(8) + part)
    return digest.hexdigest()[:32]


def _chunks(examples: Split) -> Iterator[Any]:
    """Yield all the examples, seeded so that a random transform gives every run the same."""
    if isinstance(examples, IterableDataset):
        yield from (example for _, chunk in chunks(examples, _CHUNK, 0, "examples") for example in chunk)
    elif isinstance(examples, TensorDataset) and type(examples).__getitem__ is TensorDataset.__getitem__:
        yield examples.tensors
    else:
        reseed(0, "examples")
        yield from (examples[index] for index in range(len(examples)))


def _parts(value: Any) -> Iterator[bytes]:
    """Yield a value's content. Pickle would add memory addresses, and a tensor's whole storage."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        yield from _parts((dense.float() if dense.dtype == torch.bfloat16 else dense).numpy())
    elif isinstance(value, str | PurePath):
        # A temporary experiment has the same files in another folder.
        yield str(value).removeprefix(str(Path.cwd())).encode(errors="surrogatepass")
    elif hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield f"{array.dtype}{array.shape}".encode()
        yield from _parts(array.tolist()) if array.dtype.hasobject else [array.tobytes()]
    elif value is None or isinstance(value, int | float | bytes):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield from _parts([(name, value[name]) for name in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}]".encode()
        for item in value:
            yield from _parts(item)
    else:
        yield from _parts(vars(value))
