"""Keeps an exponential moving average of a task's trainable parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from expcore.checkpoint.weights import plain_parameters
from expcore.config.schema import EmaParams, TrainParams
from expcore.errors import UserError


def require_useful_average(train: TrainParams, total_steps: int) -> None:
    """Refuse an EMA that would never be updated, or would mostly hold the weights that were drawn first."""
    if train.ema is None:
        return
    updates = total_steps // train.ema.every
    if not updates:
        raise UserError(
            f"params.yaml: train.ema.every is {train.ema.every}, and the run has only {total_steps} steps, "
            "so nothing would be averaged. Lower it, or set train.ema to null."
        )
    if not train.ema.warmup and train.init is None and (share := train.ema.decay**updates) > 0.5:
        raise UserError(
            f"params.yaml: after all {total_steps} steps, the initial weights would still make up "
            f"{share:.0%} of the EMA, which is what is scored. Set train.ema.warmup to true, or lower "
            "train.ema.decay."
        )


class Ema:
    """Buffers and frozen parameters are not averaged: the task's own are used."""

    def __init__(self, task: nn.Module, params: EmaParams) -> None:
        self._parameters = plain_parameters(task)
        self._params = params
        self._averages: dict[str, Tensor] = {}
        self._add_trainable()

    def update(self, step: int) -> None:
        if step % self._params.every == 0:
            blend = get_ema_multi_avg_fn(self._params.decay_at(step))
            self._add_trainable()
            kinds: dict[torch.dtype, list[str]] = {}
            for name, average in self._averages.items():
                kinds.setdefault(average.dtype, []).append(name)
            for dtype, names in kinds.items():
                live = [self._parameters[name].detach().to(dtype) for name in names]
                blend([self._averages[name] for name in names], live, 0)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Swap the averages into the task for the length of the block."""
        own = {name: self._parameters[name].data for name in self._averages}
        for name, average in self._averages.items():
            self._parameters[name].data = average.to(own[name].dtype)
        try:
            yield
        finally:
            for name, data in own.items():
                self._parameters[name].data = data

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._averages)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._averages = {}
        for name, saved in state.items():
            self._averages[name] = _at_least_fp32(self._parameters[name]).copy_(saved)

    def _add_trainable(self) -> None:
        # A layer that is unfrozen later joins then.
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and name not in self._averages:
                self._averages[name] = _at_least_fp32(parameter)


def _at_least_fp32(parameter: Tensor) -> Tensor:
    # In 16 bits, a step of a thousandth rounds to nothing.
    return parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)
