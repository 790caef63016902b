"""Gives a configuration with an Estimator the settings that it runs under: one step, and no optimizer."""

from collections.abc import Mapping
from typing import Any

from expcore.config.schema import Params, Target, TrainParams
from expcore.config.values import leaves
from expcore.errors import UserError

ESTIMATOR, FIT = "expcore.tasks.Estimator", "expcore.tasks.fit"
_APPLIED = ("threads", "deterministic", "track_code", "continue_from")


def for_estimator(params: Params, where: str = "", own: Mapping[str, Any] | None = None) -> Params:
    """Drop the settings that were written for networks. Refuse one among a variant's `own` changes."""
    if params.task.target != ESTIMATOR:
        return params
    kept = {key: getattr(params.train, key) for key in _APPLIED}
    train = TrainParams(steps=1, monitor=None, device="cpu", loop=Target(target=FIT), **kept)
    applied = dict(leaves({"train": train.model_dump()}))
    for key, value in leaves(own or {}):
        if key.startswith(("optimizer", "scheduler", "train.")) and value not in (None, applied.get(key)):
            raise UserError(
                f"params.yaml: {where}{key} cannot apply to an Estimator, which is fitted in one step. "
                "Remove it. The estimator's own settings go under model.params."
            )
    runtime = params.runtime.model_copy(update={"nodes": 1})
    return params.model_copy(
        update={"optimizer": None, "scheduler": None, "train": train, "runtime": runtime}
    )
