"""Asks Optuna for a trial's params, and whether to prune it.

The trials' records are the only storage. Each question builds a study from them anew, with a sampler that is
seeded by the trial's number, so the answer does not depend on when the sweep was last started.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from expcore.commands.sweep.spec import Range, SweepFile
from expcore.errors import UserError
from expcore.plan.trials import Trial

_RANDOM_TRIES = 100

# Optuna would ignore a failed trial, and so keep drawing where training diverges.
_STATES = {
    "running": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.PRUNED,
}

optuna.logging.set_verbosity(optuna.logging.WARNING)


def suggest(spec: SweepFile, earlier: Sequence[Trial]) -> dict[str, Any]:
    """Return params that no earlier trial has had. The space must not be used up."""
    taken = tried(earlier)
    for params in _candidates(spec, earlier):
        if _identity(params) not in taken:
            return params
    raise UserError("The sweep finds no params that it has not tried. Widen its ranges, or lower trials.")


def tried(trials: Sequence[Trial]) -> set[str]:
    return {_identity(trial.params) for trial in trials}


def _identity(params: Mapping[str, Any]) -> str:
    return repr(sorted(params.items()))


def _candidates(spec: SweepFile, earlier: Sequence[Trial]) -> Iterator[dict[str, Any]]:
    """Yield the sampler's choice, then random ones, and last every combination of a finite space."""
    at_random = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=len(earlier)))
    for study in (_study(spec, earlier), *[at_random] * _RANDOM_TRIES):
        drawn = study.ask(_distributions(spec)).params
        yield {key: _value(dimension, drawn[key]) for key, dimension in spec.dimensions.items()}
    if math.isfinite(spec.size):
        values = [
            dimension if isinstance(dimension, list) else range(dimension.low, dimension.high + 1)
            for dimension in spec.dimensions.values()
        ]
        yield from (dict(zip(spec.dimensions, chosen, strict=True)) for chosen in product(*values))


def _value(dimension: Range | list[Any], drawn: Any) -> Any:
    """Convert Optuna's sample to a param's value. A float keeps six digits, since people copy it."""
    if isinstance(dimension, list):
        return dimension[drawn]
    return (
        drawn if dimension.is_whole else float(min(max(float(f"{drawn:.6g}"), dimension.low), dimension.high))
    )


def should_prune(spec: SweepFile, trials: Sequence[Trial], trial: Trial) -> bool:
    """Tell whether a trial is worse than the median of the complete ones at the same validation number."""
    study = _study(spec, [trial for trial in trials if trial.state == "complete"])
    return optuna.pruners.MedianPruner(n_warmup_steps=2).prune(study, _frozen(spec, trial))


def importances(spec: SweepFile, complete: Sequence[Trial]) -> dict[str, float]:
    """Return each param's share of the effect on the metric, with the largest first."""
    with warnings.catch_warnings(action="ignore"):  # Optuna 4 calls this measure experimental.
        measure = optuna.importance.PedAnovaImportanceEvaluator()
        return optuna.importance.get_param_importances(_study(spec, complete), evaluator=measure)


def _study(spec: SweepFile, trials: Sequence[Trial]) -> optuna.Study:
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=len(trials)), direction="minimize")
    study.add_trials([_frozen(spec, trial) for trial in trials])
    return study


def _distributions(spec: SweepFile) -> dict[str, BaseDistribution]:
    def distribution(dimension: Range | list[Any]) -> BaseDistribution:
        if isinstance(dimension, list):  # A choice may be a list itself, so Optuna draws its position.
            return CategoricalDistribution(range(len(dimension)))
        kind = IntDistribution if dimension.is_whole else FloatDistribution
        return kind(dimension.low, dimension.high, log=dimension.log)

    return {key: distribution(dimension) for key, dimension in spec.dimensions.items()}


def _frozen(spec: SweepFile, trial: Trial) -> FrozenTrial:
    def to_minimize(value: float | None) -> float:
        return math.nan if value is None else -value if trial.goal == "max" else value

    def drawn(key: str, dimension: Range | list[Any]) -> Any:
        value = trial.params[key]
        return list(map(repr, dimension)).index(repr(value)) if isinstance(dimension, list) else value

    curve = [] if trial.state == "failed" else trial.validations
    return optuna.trial.create_trial(
        state=_STATES[trial.state],
        value=to_minimize(trial.value) if trial.state == "complete" else None,
        params={key: drawn(key, dimension) for key, dimension in spec.dimensions.items()},
        distributions=_distributions(spec),
        intermediate_values={
            number: to_minimize(validation.value) for number, validation in enumerate(curve, 1)
        },
    )
