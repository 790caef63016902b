"""Gives a task that was built in 16 bits float32 weights, since most updates to those round to nothing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from expcore.errors import UserError, listing

_HALF = (torch.bfloat16, torch.float16)


def half_parameters(parameters: Mapping[str, nn.Parameter]) -> list[str]:
    """Name the trainable parameters that have 16 bits."""
    return [name for name, each in parameters.items() if each.requires_grad and each.dtype in _HALF]


def upcast(task: nn.Module) -> None:
    """Convert all 16-bit tensors to float32, the frozen ones too, so that the layers still fit together."""
    for tensor in [*task.parameters(), *task.buffers()]:
        if tensor.dtype in _HALF:
            tensor.data = tensor.data.float()


def were_upcast(parameters: Mapping[str, nn.Parameter], weights: Mapping[str, Any]) -> bool:
    """Tell whether `weights` hold in float32 what these parameters would train in 16 bits."""
    return any(
        getattr(weights.get(name), "dtype", None) == torch.float32 for name in half_parameters(parameters)
    )


def require_no_half_parameters(task: nn.Module) -> None:
    if names := half_parameters(dict(task.named_parameters())):
        raise UserError(
            f"{listing(names)} began to train in bfloat16 or float16, in which most updates round to "
            "nothing. Build the layers that are unfrozen later in float32, and use train.precision for speed."
        )
