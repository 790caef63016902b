"""Collects what a LightningModule gives `self.log`, and names it as the history and the metrics do."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from expcore.errors import UserError

_REDUCTIONS: dict[str, Any] = {
    "mean": torch.add,
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}
_SPLIT_WORDS = {"train": "train|training", "scoring": "val|valid|validation|test"}


class EpochLog:
    """Reduces the values of an epoch, or of a pass over a split, as Lightning does."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.totals: dict[str, tuple[Tensor, float | None]] = {}
        """Each value so far, with its weight if it is a mean."""
        self.metrics: dict[str, tuple[str, bool]] = {}
        """The path of each torchmetrics metric, and whether its epoch's value is wanted."""

    def add(self, name: str, value: Tensor, weight: float, reduce_fx: Any) -> None:
        how = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
        if how not in _REDUCTIONS:
            raise UserError(f"self.log({name!r}) has the reduce_fx {how}. Use mean, sum, max or min.")
        total, count = (value * weight, weight) if how == "mean" else (value, None)
        if name in self.totals:
            before, counted = self.totals[name]
            total, count = _REDUCTIONS[how](before.to(total.device), total), count and count + (counted or 0)
        self.totals[name] = total, count

    def add_metric(self, name: str, metric: nn.Module, *, on_epoch: bool) -> None:
        if name not in self.metrics:
            paths = [path for path, layer in self._module.named_modules() if layer is metric]
            if not paths:
                raise UserError(
                    f"self.log({name!r}) gets a metric that is no submodule. Make it an attribute."
                )
            self.metrics[name] = paths[0], on_epoch

    def values(self) -> dict[str, Tensor]:
        found = {
            name: total if count is None else total / count for name, (total, count) in self.totals.items()
        }
        wanted = (name for name, (_, on_epoch) in self.metrics.items() if on_epoch)
        return found | {name: scalar(name, self._metric(name).compute()) for name in wanted}

    def end(self) -> dict[str, Tensor]:
        """Return the reduced values, and empty the log and its metrics."""
        values = self.values()
        for name in self.metrics:
            self._metric(name).reset()
        self.totals, self.metrics = {}, {}
        return values

    def _metric(self, name: str) -> Any:
        return self._module.get_submodule(self.metrics[name][0])


def scalar(name: str, value: Any) -> Tensor:
    """Copy one logged number, in double precision where its device has that."""
    if isinstance(value, Mapping | str) or (tensor := torch.as_tensor(value).detach()).numel() != 1:
        raise UserError(f"self.log({name!r}) gets more than one number. Reduce it, or log each by itself.")
    if not isinstance(value, Tensor):
        return torch.tensor(float(value), dtype=torch.float64)
    return tensor.reshape(()).to(torch.float32 if tensor.is_mps else torch.float64, copy=True)


def renamed(values: Mapping[str, Any], phase: str) -> dict[str, Any]:
    """Take the split's word off each name, so that val_loss, val/loss and loss_val all become loss.

    A name stays whole where another has the short form.
    """
    words, found = _SPLIT_WORDS[phase], {}
    for name, value in values.items():
        short = re.sub(rf"(?i)^(?:{words})[_/. -](?=.)|(?<=.)[_/. -](?:{words})$", "", name, count=1)
        found[name if short in values or short in found else short] = value
    return found
