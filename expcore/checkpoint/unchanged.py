"""Under `train.save: trainable`, a digest stands in for each tensor that is still as it was built.

A build that multiplies or factors matrices, as PiSSA's does, gives other last bits with another thread count
or CPU. Its digests also hold a few random projections, by which a tensor is recognised up to rounding.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from expcore.checkpoint.tensor_bytes import checksum, raw_bytes
from expcore.errors import UserError, listing

_MARK = "expcore.unchanged:"
_MATRIX_FUNCTIONS = ("linalg_", "svd", "qr", "matmul", "__matmul__", "mm", "bmm", "addmm", "einsum")
_PROJECTIONS = 4


class MatrixWatch(TorchFunctionMode):
    """Notes whether the code in a `with` block multiplies or factors matrices."""

    seen = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.seen = self.seen or getattr(function, "__name__", "").startswith(_MATRIX_FUNCTIONS)
        return function(*args, **(kwargs or {}))


class AsBuilt:
    """Remembers a state by its digests. A checksum, which is quicker, tells later whether a tensor moved."""

    def __init__(self, state: Mapping[str, Any], *, is_rounded: bool) -> None:
        self._known = {
            name: (_outline(tensor), " ".join([_digest(tensor), *(_sketch(tensor) if is_rounded else ())]))
            for name, tensor in state.items()
            if _is_dense(tensor)
        }

    def without_unchanged(self, state: Mapping[str, Any]) -> dict[str, Any]:
        kept = dict(state)
        for name, (outline, digest) in self._known.items():
            if _is_dense(kept.get(name)) and _outline(kept[name]) == outline:
                kept[name] = digest
        return kept


def is_digest(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_MARK)


def filled_in(digests: Mapping[str, str], own: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the module's `own` tensor for each digest, or refuse if one is not what the run had."""
    if other := [name for name, digest in digests.items() if not _matches(own[name], digest)]:
        raise UserError(
            "These weights were saved with train.save: trainable, and the frozen part that is built now is "
            f"not the one that they were trained with: {listing(other)} differs. Restore that pretrained "
            "model or file, and pin its revision. If building computes it, use training's number of threads."
        )
    return {name: own[name] for name in digests}


def _matches(tensor: Any, saved: str) -> bool:
    digest, *sketch = saved.split()
    if not _is_dense(tensor):
        return False
    if _digest(tensor) == digest:
        return True
    if not sketch or len(now := _sketch(tensor)) != len(sketch):
        return False
    then = np.array(sketch, float)
    tolerance = (1e-4 if tensor.itemsize >= 4 else 2e-3) * then[0]
    return bool(np.abs(np.array(now, float) - then).max() <= tolerance)


def _sketch(tensor: Tensor) -> list[str]:
    """Return the norm and the projections. An error moves each projection by about its own norm."""
    if not tensor.is_floating_point() or tensor.dim() == 0 or tensor.numel() == 0:
        return []
    matrix, source = tensor.detach().cpu().double().reshape(len(tensor), -1), np.random.RandomState(0)
    left, right = (
        torch.from_numpy(source.choice([-1.0, 1.0], (size, _PROJECTIONS))) for size in matrix.shape
    )
    return [f"{value:.7g}" for value in [matrix.norm().item(), *(left * (matrix @ right)).sum(0).tolist()]]


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and value.layout == torch.strided


def _outline(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, checksum(tensor)


def _digest(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(raw_bytes(tensor))
    return _MARK + digest.hexdigest()[:32]
