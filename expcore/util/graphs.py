"""Walks autograd's graph."""

from typing import Any

from torch import Tensor


def nodes_of(loss: Tensor) -> set[Any]:
    """Return the autograd nodes that a backward pass from `loss` would run."""
    pending, found = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [before for before, _ in node.next_functions]
    return found
