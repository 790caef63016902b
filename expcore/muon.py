"""Provides Muon for a network's matrices and AdamW for its other parameters, as one optimizer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim import AdamW, Optimizer

from expcore.errors import UserError

__all__ = ["MuonWithAdamW"]


class MuonWithAdamW(Optimizer):
    """Steps the 2-D parameters with torch's Muon, and all others with its AdamW.

    Muon's updates are scaled to AdamW's size, so the two share `lr` and `weight_decay`. The mappings `muon`
    and `adamw` give one of them further arguments, or other values of those two. A parameter group with
    `"muon": False` goes to AdamW whole, as embeddings and the output layer usually should.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        muon: Mapping[str, Any] | None = None,
        adamw: Mapping[str, Any] | None = None,
    ) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise UserError(f"MuonWithAdamW needs torch 2.9 or later, and this is {torch.__version__}.")
        shared: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay}
        for name, default in {"lr": 1e-3, "weight_decay": 0.01}.items():
            if name in (muon or {}) and name in (adamw or {}) and shared[name] != default:
                raise UserError(f"MuonWithAdamW's {name} does nothing, since muon and adamw each give one.")
        # Each begins with an empty group. At each step it is given this optimizer's groups and state.
        self._muon = torch.optim.Muon(
            [{"params": []}], **{**shared, "adjust_lr_fn": "match_rms_adamw", **(muon or {})}
        )
        self._adamw = AdamW([{"params": []}], **{**shared, **(adamw or {})})
        super().__init__(params, shared)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add the group as up to two: its matrices, and the rest."""
        given = param_group["params"]
        parts: dict[bool, list[Any]] = {True: [], False: []}
        for entry in [given] if isinstance(given, torch.Tensor) else given:
            parameter = entry[1] if isinstance(entry, tuple) else entry  # It may be named.
            parts[bool(param_group.get("muon", True)) and parameter.dim() == 2].append(entry)
        for is_muon, entries in parts.items():
            if entries:
                defaults = (self._muon if is_muon else self._adamw).defaults
                super().add_param_group({**defaults, **param_group, "params": entries, "muon": is_muon})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for optimizer in (self._muon, self._adamw):
            optimizer.param_groups = [
                group for group in self.param_groups if group["muon"] == (optimizer is self._muon)
            ]
            optimizer.state = self.state
            optimizer.step()  # type: ignore[no-untyped-call]
        return loss
