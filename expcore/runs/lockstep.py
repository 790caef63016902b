"""Keeps the ranks of a sharded task in step, while each runs its own batch through it.

FSDP assumes that all ranks call the same layers in the same order. Otherwise it waits for ever, or joins the
rows of different layers. So the ranks name each unit before they gather it. Without gradients, a rank that
wants another unit, or has finished, supplies its rows and waits. With gradients, a difference is an error.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from expcore.errors import UserError
from expcore.util.ranks import SLOW_START, Ranks

END, READ = "the end of the call", "a read of a sharded weight"
_REFUSES, _ASKS, _INSISTS = range(3)


class NeedsWholeModel(UserError):
    """The task does something that it cannot do on shards. All ranks raise this together."""


class Lockstep:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        with ranks.exposed():
            self._group = dist.new_group(backend="gloo", timeout=SLOW_START)

    def set_units(self, units: Mapping[str, Any]) -> None:
        """Each unit must come before any that contains it, so that no rank is inside the chosen one."""
        self._units, self._names = units, [*units, END, READ]

    def wait_for(self, name: str, *, insists: bool = True) -> None:
        """Return when it is the turn of this unit or event. If it `insists`, all ranks must be there too."""
        own = [_INSISTS if insists else _ASKS, self._names.index(name)]
        while True:
            wishes = self._exchange(own)
            (kind, chosen), (_, other) = min(wishes), max(wishes)
            if kind == _REFUSES:
                self._raise_refusal(None)
            if kind == _INSISTS and chosen != other:
                raise NeedsWholeModel(
                    "Under train.shard all processes must train the same layers in the same order, but one "
                    f"reached {self._names[chosen]} while another reached {self._names[other]}. Choose "
                    "layers by self.step, or list in train.shard a class that has the choice inside it."
                )
            if [kind, chosen] == own:
                return
            unit = self._units[self._names[chosen]]
            unit.unshard()
            unit.reshard()

    def refuse(self, message: str) -> NoReturn:
        """Raise `NeedsWholeModel` here, and on the other ranks as they next wait."""
        self._exchange([_REFUSES, 0])
        self._raise_refusal(message)

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        return [any(column) for column in zip(*self._exchange(flags), strict=True)]

    def _raise_refusal(self, message: str | None) -> NoReturn:
        raise NeedsWholeModel(next(filter(None, self._ranks.gather(message))))

    def _exchange(self, own: Sequence[int]) -> list[list[int]]:
        table = torch.empty(self._ranks.size, len(own), dtype=torch.int64, device="cpu")
        dist.all_gather(list(table), table.new_tensor(own), group=self._group)
        return table.tolist()
