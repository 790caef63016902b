"""Finds the hooks that a Lightning class defines, and refuses those that expcore would not call."""

import dis
from collections.abc import Mapping
from typing import Any

from expcore.errors import UserError

TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_EVENTS = ("start", "end", "epoch_start", "epoch_end", "batch_start", "batch_end")
_CALLED = {
    *(f"on_{phase}_{event}" for phase in ("train", "validation", "test") for event in _EVENTS),
    *(f"on_{phase}_model_{mode}" for phase in ("validation", "test") for mode in ("eval", "train")),
    *("on_fit_start", "on_fit_end", "on_validation_model_zero_grad", "on_before_zero_grad"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", *TRANSFER),
    *("configure_model", "configure_optimizers", "configure_gradient_clipping"),
}
_SAVED_ANYWAY = "A checkpoint has the module's attributes and buffers without it."
_REFUSED = {
    "configure_callbacks": "Use train.monitor, train.patience and train.ema, or the module's own hooks.",
    "on_save_checkpoint": _SAVED_ANYWAY,
    "on_load_checkpoint": _SAVED_ANYWAY,
    "log": "expcore puts its own in its place.",
    **{
        f"{phase}_{end}_end": "Lightning 2 does not either."
        for phase in ("training", "validation", "test")
        for end in ("step", "epoch")
    },
}


class Unsupported(UserError, AttributeError):
    """Names an attribute of Lightning's that expcore lacks. To `hasattr`, it is absent."""


def lightning_base(thing: Any, name: str = "LightningModule") -> type | None:
    """Return the class of that name from which `thing` derives, in whichever of Lightning's packages."""
    kinds = (kind for kind in type(thing).__mro__ if kind.__name__ == name)
    return next(
        (kind for kind in kinds if kind.__module__.startswith(("lightning.", "pytorch_lightning."))), None
    )


def overrides(thing: Any, hook: str) -> bool:
    """Tell whether the class has its own version of a hook."""
    base = lightning_base(thing) or lightning_base(thing, "LightningDataModule")
    return getattr(type(thing), hook, None) not in (None, getattr(base, hook, None))


def _does_nothing(function: Any) -> bool:
    steps = dis.get_instructions(function) if hasattr(function, "__code__") else None
    return steps is not None and not any(step.argval for step in steps if step.opname != "RESUME")


def require_supported(module: Any) -> None:
    """Refuse a hook that training or testing under Lightning would call, and expcore would not."""
    hooks = (name for name in dir(lightning_base(module)) if name.startswith(("on_", "configure_")))
    others = {
        name: "" for name in hooks if name not in _CALLED and not name.startswith(("on_predict", "on_gpu"))
    }
    refuse_hooks(module, others | _REFUSED)


def refuse_hooks(thing: Any, hooks: Mapping[str, str]) -> None:
    """Refuse each of these hooks that does more than `pass`, with the advice that goes with it."""
    found = [
        f"expcore does not call {type(thing).__name__}.{hook}. {advice}".strip()
        for hook, advice in hooks.items()
        if overrides(thing, hook) and not _does_nothing(getattr(type(thing), hook))
    ]
    if found:
        raise UserError(f"{' '.join(found)} Remove it, or replace it with `pass` in a subclass.")
