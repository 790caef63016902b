"""Converts between a whole tensor, one rank's rows of it, and the DTensor that FSDP makes of those.

Each function leaves any other value as it is. Importing DTensor takes a second, so this module does not.
"""

from typing import Any

import torch
from torch import Tensor


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local(tensor: Any) -> Any:
    """Return this rank's rows, which share the tensor's memory."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def whole(tensor: Any) -> Any:
    """Gather the rows of all ranks. Each of them must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def row_range(rows: int, rank: int, size: int) -> slice:
    """Return the rows that FSDP gives to a rank. The last ranks get fewer, or none."""
    each = -(-rows // size)
    return slice(min(rank * each, rows), min((rank + 1) * each, rows))


def own_rows(like: Any, value: Tensor) -> Tensor:
    """Select from a whole `value` the rows that this rank has of `like`."""
    mesh = like.device_mesh
    return value[row_range(len(value), mesh.get_coordinate()[0], mesh.size())]


def sharded_like(like: Any, value: Any) -> Any:
    """Shard `value` as `like` is, if it is either the whole tensor or this rank's rows."""
    if not is_sharded(like) or not isinstance(value, Tensor) or is_sharded(value):
        return value
    if value.shape == like.shape:
        value = own_rows(like, value).clone()
    if value.shape != local(like).shape:
        return value
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        value, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
