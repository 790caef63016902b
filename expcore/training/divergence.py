"""Stops a run whose loss or gradient is not finite, or whose fp16 updates are all skipped."""

import math

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from expcore.errors import UserError
from expcore.runs.context import RunContext
from expcore.runs.history import fetch

FIRST_SCALE = 2.0**16
"""The loss scale starts here, and is halved at each skipped update."""
_LEAST_SCALE = 2.0**-16
_MOST_PENDING = 256


class DivergenceCheck:
    """Values on a GPU are read in blocks, so that a step does not wait for the device."""

    def __init__(self, context: RunContext, scaler: GradScaler | None) -> None:
        self._context, self._scaler = context, scaler
        self._pending: list[tuple[int, str, Tensor]] = []

    def observe(self, name: str, value: float | Tensor) -> None:
        if isinstance(value, Tensor):
            self._pending.append((self._context.loop.step, name, value))
            if len(self._pending) >= _MOST_PENDING:
                self.flush()
        elif not math.isfinite(value):
            raise self._error(self._context.loop.step, name, value)

    def flush(self) -> None:
        """Check the values that are still on the device. Call this before anything is saved."""
        pending, self._pending = self._pending, []
        for (step, name, _), value in zip(pending, fetch([each[2] for each in pending]), strict=True):
            if not math.isfinite(value):
                raise self._error(step, name, value)
        self._require_scale_above(_LEAST_SCALE)

    def require_an_update(self) -> None:
        """Refuse a run that ends with every update skipped."""
        if steps := self._context.loop.step:
            self._require_scale_above(FIRST_SCALE * 0.5**steps)

    def _require_scale_above(self, least: float) -> None:
        if self._scaler is not None and (scale := self._scaler.get_scale()) <= least:
            raise UserError(
                f"Under fp16 the updates are being skipped, since the gradient is not finite even at a loss "
                f"scale of {scale:.3g}, by step {self._context.loop.step}. Fix the loss, or set "
                "train.precision to bf16."
            )

    def _error(self, step: int, name: str, value: float) -> UserError:
        fix = "Lower optimizer.params.lr, set train.clip_norm or fix the loss"
        advice = f"{fix}, and run `dvc repro`."
        if self._context.checkpointer.step:
            advice = (
                f"Checkpoints from before it are kept. {fix}; `expcore adopt` then continues from the last."
            )
        return UserError(f"The {name} became {value} at step {step}. {advice}")
