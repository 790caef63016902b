"""Words what a reader must know about how a result's seeds were trained."""

from collections.abc import Mapping, Sequence
from typing import Any

from expcore.config.schema import EmaParams
from expcore.config.values import flatten
from expcore.errors import listing
from expcore.results.summary.scores import RECORD, ResultRecord, SeedRecord, Summary
from expcore.util.text import seed_list

_DROPPED = {
    "copies_dropped": "Copies of held-out examples that were dropped from training or validation",
    "rows_dropped_for_time": "Rows that were dropped for lying outside the period of their group's split",
}


def training_caveats(summary: Summary) -> list[str]:
    runs = summary.record.runs
    notes = [
        f"The weights of seed {run.seed} came from more than one version of the inputs, which changed at "
        f"step {change['step']} ({listing(change['differences'])}). A fresh run may not reproduce them."
        for run in runs
        for change in run.adopted
    ]
    if leaky := summary.record.adopted_other_data:
        notes.append(
            f"The data changed under {seed_list(leaky)}, so held-out examples may have been trained on."
        )
    for name, what in _DROPPED.items():
        if counts := {run.adjusted.get(name, 0) for run in runs} - {0}:
            notes.append(f"{what}: {'up to ' * (len(counts) > 1)}{max(counts):,}.")
    if operations := sorted({name for run in runs for name in run.nondeterministic}):
        notes.append(f"Training used operations that are not deterministic: {listing(operations)}.")
    return notes + _software_caveats(runs) + _ema_caveats(summary.record)


def mixed_environment(runs: Sequence[SeedRecord]) -> list[str]:
    """Name each variable, package and outside module that differs between these runs, or within one."""
    code = _disagreements([run.software for run in runs]) + _disagreements([run.modules for run in runs])
    for run in runs:
        changed = run.changed_on_resume
        names = [*changed.get("environment", ()), *changed.get("packages", ())]
        packages = {name.removeprefix("packages.").replace("_", "-") for name in names}
        code += [*sorted(packages & run.software.keys()), *changed.get("modules", ())]
    return list(
        dict.fromkeys(
            [
                *(f"value of {name}" for name in _mixed_variables(runs)),
                *(f"version of {name}" for name in code),
            ]
        )
    )


def _ema_caveats(record: ResultRecord) -> list[str]:
    keys = {name: f"train.ema.{name}" for name in EmaParams.model_fields}
    settings = {name: record.params[key] for name, key in keys.items() if key in record.params}
    if not settings:
        return []
    ema = EmaParams.model_construct(**settings)
    shares = {
        run.seed: share for run in record.runs if (share := ema.stale_share(run.best_step or run.steps))
    }
    if not shares:
        return []
    amount = f"{'up to ' if len(shares) > 1 else ''}{max(shares.values()):.0%}"
    return [
        f"The initial weights make up {amount} of the EMA that was scored for {seed_list(list(shares))}. "
        "Set train.ema.warmup to true, or lower train.ema.decay."
    ]


def _software_caveats(runs: Sequence[SeedRecord]) -> list[str]:
    notes = []
    settings = [flatten(run.environment) for run in runs], [run.kernels for run in runs if run.kernels]
    names = [name for seeds in settings for name in _disagreements(seeds, absence_counts=True)]
    if names:
        notes.append(
            f"The seeds were trained in different environments ({listing(names)}), which {RECORD} lists."
        )
    packages = _disagreements([run.mixed_packages for run in runs])
    code = [name for name in packages if f"packages.{name}" not in names]
    if code := code + _disagreements([run.modules for run in runs]):
        notes.append(
            f"The seeds were trained with different versions of {listing(code)}, which DVC does not track. "
            "`dvc repro -f` trains them all with the current ones."
        )
    if variables := _mixed_variables(runs):
        notes.append(
            f"The seeds were made with more than one value of {listing(variables)}, which DVC does not track."
        )
    for run in runs:
        if changed := [name for kind in run.changed_on_resume.values() for name in kind]:
            notes.append(
                f"Seed {run.seed} resumed after a change to {listing(changed)}. "
                "A fresh run may not reproduce its weights."
            )
    return notes


def _mixed_variables(runs: Sequence[SeedRecord]) -> list[str]:
    within = [name for run in runs for name, values in run.variables.items() if len(values) > 1]
    return list(dict.fromkeys(_disagreements([run.variables for run in runs]) + within))


def _disagreements(seeds: Sequence[Mapping[str, Any]], *, absence_counts: bool = False) -> list[str]:
    return [
        name
        for name in dict.fromkeys(name for seed in seeds for name in seed)
        if len({str(seed.get(name)) for seed in seeds if absence_counts or name in seed}) > 1
    ]
