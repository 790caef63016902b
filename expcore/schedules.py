"""Provides learning-rate schedules that know the run's length.

A tick is one call of the schedule's `step`: an optimizer step, an epoch or a validation, by
`scheduler.interval`. A length under 1 is a fraction of the run, rounded up to whole ticks. A floor is a
learning rate, and a parameter group that starts below it keeps its own rate.
"""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from expcore.errors import UserError

__all__ = ["StepDecay", "WarmupCosine", "WarmupStableDecay", "divide_learning_rate"]


class _Schedule(LRScheduler):
    """Computes each rate from the count of ticks alone, so that no rounding builds up."""

    def __init__(self, optimizer: Optimizer, floor: float) -> None:
        floor = _number(f"{type(self).__name__}'s floor", floor)
        peaks = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
        self.floors = [min(floor, peak) for peak in peaks]
        super().__init__(optimizer)

    def _rate(self, base: float, floor: float) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float | Tensor]:
        pairs = zip(self.base_lrs, self.floors, strict=True)
        return [self._rate(float(base), floor) for base, floor in pairs]

    def get_last_lr(self) -> list[float | Tensor]:
        return self.get_lr()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._apply()

    def divide(self, by: float) -> None:
        """Divide the peak rates from now on, never under the floor. The state dict remembers it."""
        by = _number("The learning rate's divisor", by, least=1)
        pairs = zip(self.base_lrs, self.floors, strict=True)
        self.base_lrs = [max(float(base) / by, floor) for base, floor in pairs]
        self._apply()

    def _apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            _set_rate(group, float(rate))


class WarmupCosine(_Schedule):
    """Rises in a line to each group's rate over `warmup` ticks, then falls along a cosine to `floor`.

    The first tick's rate is 1/warmup of the peak, not zero. The rate stays at the floor after `total_steps`.
    """

    def __init__(
        self, optimizer: Optimizer, total_steps: int, warmup: float = 0.05, floor: float = 0.0
    ) -> None:
        self.warmup = _ticks("WarmupCosine's warmup", warmup, total_steps)
        self.total_steps = int(total_steps)
        super().__init__(optimizer, floor)

    def _rate(self, base: float, floor: float) -> float:
        if self.last_epoch < self.warmup:
            return base * (self.last_epoch + 1) / self.warmup
        progress = min(1.0, (self.last_epoch - self.warmup) / max(1, self.total_steps - self.warmup))
        return floor + (base - floor) * (1 + math.cos(math.pi * progress)) / 2


class WarmupStableDecay(_Schedule):
    """Rises in a line over `warmup` ticks, stays at each group's rate, and falls in a line to `floor`.

    The fall takes the last `decay` ticks. Runs of different lengths thus share their start, and with
    `decay: 0` a run is a trunk that they can continue from.
    """

    def __init__(
        self, optimizer: Optimizer, total_steps: int, warmup: float, decay: float, floor: float = 0.0
    ) -> None:
        self.warmup = _ticks("WarmupStableDecay's warmup", warmup, total_steps)
        self.decay = _ticks("WarmupStableDecay's decay", decay, total_steps)
        self.total_steps = int(total_steps)
        if self.decay and self.warmup + self.decay > self.total_steps:
            raise UserError(
                f"WarmupStableDecay's warmup and decay take {self.warmup + self.decay} ticks, and the run "
                f"has only {self.total_steps}. Shorten them, or lengthen the run."
            )
        super().__init__(optimizer, floor)

    def _rate(self, base: float, floor: float) -> float:
        if self.last_epoch < self.warmup:
            return base * (self.last_epoch + 1) / self.warmup
        left = max(0, self.total_steps - self.last_epoch)
        return floor + (base - floor) * left / self.decay if left < self.decay else base


class StepDecay(_Schedule):
    """Multiplies each group's rate by `factor` after each `every` ticks, never going under `floor`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        every: float = 1 / 3,
        factor: float = 0.1,
        floor: float = 0.0,
    ) -> None:
        self.every = _ticks("StepDecay's every", every, total_steps)
        self.factor = _number("StepDecay's factor", factor)
        if not self.every:
            raise UserError("StepDecay's every is 0. Give a number of ticks, or a fraction of the run.")
        if not 0 < self.factor <= 1:
            raise UserError(
                f"StepDecay's factor is {factor}. Give one above 0 and up to 1: 0.5 halves the rate."
            )
        super().__init__(optimizer, floor)

    def _rate(self, base: float, floor: float) -> float:
        return max(floor, base * self.factor ** (self.last_epoch // self.every))


def divide_learning_rate(optimizer: Optimizer, by: float, *, floor: float = 0.0) -> None:
    """Divide each group's rate now, never going under `floor`.

    A schedule from this module sets the rate anew at each tick, so call its `divide` instead.
    """
    by = _number("The learning rate's divisor", by, least=1)
    floor = _number("The learning rate's floor", floor)
    for group in optimizer.param_groups:
        rate = float(group["lr"])
        _set_rate(group, max(rate / by, min(rate, floor)))


def _set_rate(group: dict[str, Any], rate: float) -> None:
    # A compiled optimizer keeps a reference to the tensor itself.
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def _number(name: str, value: Any, least: int = 0) -> float:
    if isinstance(value, bool | str) or not hasattr(value, "__float__") or not least <= value < math.inf:
        raise UserError(f"{name} is {value!r}. Give a number that is at least {least}.")
    return float(value)


def _ticks(name: str, length: float, total_steps: int) -> int:
    total, length = _number("A schedule's total_steps", total_steps), _number(name, length)
    if 0 < length < 1:
        # Rounding comes first because 0.07 * 100 is slightly over 7 in floating point.
        return max(1, math.ceil(round(length * total, 6)))
    if not length.is_integer():
        raise UserError(
            f"{name} is {length}. Give a whole number of ticks, or a fraction of the run under 1."
        )
    return int(length)
