"""Builds a summary from the runs' folders, and writes it to results/.

The same inputs give the same bytes, so no time, host or commit goes in.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from expcore.config.values import flatten
from expcore.errors import UserError
from expcore.plan import chain
from expcore.plan.chain import EvaluationRecord, weights_digest
from expcore.plan.digests import combined
from expcore.plan.run_id import RunId, result_path
from expcore.results.plots import (
    CONFUSION,
    CURVES,
    chart_grid,
    confusion_csv,
    curves_csv,
    read_curves,
    sum_confusions,
)
from expcore.results.summary import (
    FORMAT,
    METRICS,
    RECORD,
    SEEDS,
    TRACE,
    ResultRecord,
    SeedRecord,
    Summary,
    folded,
    in_order,
    parameters_table,
    score_caveats,
    seeds_table,
    to_csv,
    trace_csv,
    training_caveats,
)
from expcore.runs.metadata import Provenance, TaskRecord
from expcore.runs.modules import MAIN, package_providers
from expcore.util.atomic import write_text
from expcore.util.executed import describes_machine
from expcore.util.history import read_trace
from expcore.util.layout import HISTORY
from expcore.util.records import read_json, to_json
from expcore.util.secrets import redact_settings
from expcore.util.text import Block, Heading, Table, as_markdown, as_text, counted, number

_MOST_CHARTS = 12


def collect(root: Path, runs: Sequence[RunId], evaluate: Mapping[str, Any] | None = None) -> Summary:
    """Read the scores and the records of one configuration's runs."""
    by_seed = {run.seed: read_metrics(root / run.eval_folder / chain.METRICS) for run in runs}
    names = in_order(name for metrics in by_seed.values() for name in metrics)
    scores = {name: {seed: metrics.get(name) for seed, metrics in by_seed.items()} for name in names}
    return Summary(tuple(by_seed), scores, _record(root, runs, evaluate), runs[0].variant)


def read_metrics(path: Path) -> dict[str, float | None]:
    return {
        f"{split}/{name}": None if value is None else float(value)
        for split, metrics in read_json(path).items()
        for name, value in metrics.items()
    }


def _record(root: Path, runs: Sequence[RunId], evaluate: Mapping[str, Any] | None) -> ResultRecord:
    folders = [root / run.train_folder for run in runs]
    task, provenances = TaskRecord.read(folders[0]), [Provenance.read(folder) for folder in folders]
    found = [EvaluationRecord.find(root / run.eval_folder) for run in runs]
    first, evaluations = provenances[0], list(filter(None, found)) if all(found) else []
    assert first.plan is not None
    params = {**first.plan.config, **({} if evaluate is None else {"evaluate": evaluate})}
    with ThreadPoolExecutor() as pool:  # Hashing large weights takes longer than all the rest.
        weights = list(pool.map(weights_digest, folders))
    mixed = _mixed_packages(provenances)
    return ResultRecord(
        goals=task.goals,
        params=flatten(redact_settings(params)),
        inputs=folded(first.plan.inputs),
        data=first.plan.data,
        sizes=task.sizes,
        parameters=first.parameters or [],
        runs=tuple(
            _seed_record(*run, mixed) for run in zip(folders, provenances, found, weights, strict=True)
        ),
        evaluation_inputs=folded(evaluations[0].inputs) if evaluations else {},
        examples=_example_digests(runs, evaluations, flatten(params).get("data.folds")),
        key_orders=first.key_orders or {},
        defaults=next((own.defaults for own in provenances if own.defaults), {}),
    )


def _example_digests(
    runs: Sequence[RunId], evaluations: Sequence[EvaluationRecord], folds: int | None
) -> dict[str, dict[str, str]]:
    """Return the digests of each held-out split's examples. With folds, they cover every fold."""
    if not evaluations or not folds:
        return evaluations[0].examples if evaluations else {}
    by_fold = {run.seed % folds: scored.examples for run, scored in zip(runs, evaluations, strict=True)}
    every = [by_fold[fold] for fold in sorted(by_fold)]
    tests = [{split: kinds for split, kinds in fold.items() if split != "val"} for fold in every]
    if len(tests) > 1 and all(tests[0].values()) and all(test == tests[0] for test in tests):
        raise UserError(
            "params.yaml: data.folds is set, but every fold was tested on the same examples, so nothing is "
            "recorded. Make the data function hold out its fold as the test split, or set data.folds to null."
        )
    return {
        split: {
            kind: combined({"folds": [fold.get(split, {}).get(kind) for fold in every]}) for kind in kinds
        }
        for split, kinds in every[0].items()
    }


def _seed_record(
    folder: Path,
    provenance: Provenance,
    evaluation: EvaluationRecord | None,
    weights: str,
    mixed: Sequence[str],
) -> SeedRecord:
    variables = {**(evaluation.variables if evaluation else {}), **provenance.variables}
    blocks = evaluation.blocks if evaluation else None
    adjusted = TaskRecord.read(folder).info.get("adjusted")  # A data function may use the key otherwise.
    counts = adjusted.items() if isinstance(adjusted, dict) else ()
    return SeedRecord(
        seed=provenance.seed,
        weights=weights,
        steps=provenance.steps or 0,
        best_step=provenance.best.step if provenance.best else None,
        environment=provenance.environment,
        nondeterministic=sorted(provenance.nondeterministic),
        adopted=redact_settings(
            [change.model_dump(exclude={"exact"}) for change in provenance.inexact_adoptions]
        ),
        kernels=provenance.kernels,
        modules=_outside_modules(provenance),
        mixed_packages={name: provenance.installed[name] for name in mixed if name in provenance.installed},
        changed_on_resume=_changed_on_resume(provenance),
        variables={name: variables[name] for name in sorted(variables) if not describes_machine(name)},
        packages=dict(sorted({**(evaluation.packages if evaluation else {}), **provenance.packages}.items())),
        blocks=None if blocks is None else {metric: _as_words(blocks[metric]) for metric in blocks},
        adjusted={name: count for name, count in counts if type(count) is int},
        ancestors=chain.ancestor_weights(provenance.parents | ((evaluation and evaluation.parents) or {})),
    )


def _as_words(values: Sequence[float]) -> str:
    return " ".join(f"{value:g}" for value in values)


def _outside_modules(provenance: Provenance) -> dict[str, str]:
    """Map each imported module that is neither installed nor a dependency to the digest of its source."""
    inputs = provenance.plan.inputs if provenance.plan else {}
    return {
        name: digest[:32]
        for name, digest in provenance.modules.items()
        if name not in MAIN and not any(_contains(path, name) for path in inputs)
    }


def _mixed_packages(provenances: Sequence[Provenance]) -> list[str]:
    """List the packages that training imported, and that the runs had in more than one version."""
    versions: dict[str, set[str]] = {}
    for provenance in provenances:
        for name, version in provenance.installed.items():
            versions.setdefault(name, set()).add(version)
    return _imported([name for name, found in versions.items() if len(found) > 1], provenances)


def _changed_on_resume(provenance: Provenance) -> dict[str, list[str]]:
    """Name the settings, imported packages and outside modules that changed between a run's starts."""
    found = {
        kind: sorted({name for start in provenance.starts for name in start.replaced.get(kind, ())})
        for kind in ("environment", "packages", "modules")
    }
    found["packages"] = _imported(found["packages"], [provenance])
    found["modules"] = sorted(_outside_modules(provenance).keys() & found["modules"])
    return {kind: names for kind, names in found.items() if names}


def _contains(path: str, module: str) -> bool:
    """Tell whether one of the plan's inputs is the module's file, or a package that contains it."""
    stem = module.replace(".", "/")
    is_its_file = f"/{path}".endswith((f"/{stem}.py", f"/{stem}/__init__.py"))
    return is_its_file or f"{stem}/".startswith(f"{path}/")


def _imported(packages: Sequence[str], provenances: Sequence[Provenance]) -> list[str]:
    """Keep those of `packages` that a run imported."""
    if not packages:
        return []
    providers = package_providers()  # This takes about a second, so it waits until a version differs.
    names = {name for provenance in provenances for name in provenance.imported}
    names |= {package for name in names for package in providers.get(name, ())}
    return sorted({canonicalize_name(name).replace("-", "_") for name in names}.intersection(packages))


def write_results(root: Path, summary: Summary, variants: Sequence[Block] = ()) -> str:
    """Write the base's or a variant's results from its summary and its runs, and return the final table."""
    runs = summary.run_ids
    histories = {run.seed: root / run.train_folder / HISTORY for run in runs}
    curves = read_curves(histories.values())
    matrices = (root / run.eval_folder / "confusion.json" for run in runs)
    rows = ([seed, *(values[seed] for values in summary.scores.values())] for seed in summary.seeds)
    files = {
        METRICS: to_json(aggregates(summary)),
        SEEDS: to_csv(["seed", *summary.scores], rows),
        RECORD: to_json({"format": FORMAT, **vars(summary.record)}),
        TRACE: trace_csv({seed: read_trace(path) for seed, path in histories.items()}),
        CURVES: curves_csv(curves),
        CONFUSION: confusion_csv(sum_confusions(read_json(path) for path in matrices if path.exists())),
        "results/curves.svg": chart_grid(dict(islice(curves.items(), _MOST_CHARTS))),
        "results/report.md": _report(summary, len(curves), variants),
    }
    for name, text in files.items():
        write_text(root / result_path(name, summary.variant), text, sync=False)
    return as_text([*_overview(summary), *variants])


def aggregates(summary: Summary) -> dict[str, dict[str, dict[str, float | None]]]:
    """Return the content of metrics.json."""
    splits: dict[str, dict[str, dict[str, float | None]]] = {}
    for metric in summary.scores:
        split, _, name = metric.partition("/")
        estimate = summary.estimate(metric)
        splits.setdefault(split, {})[name] = {"mean": estimate.mean, "std": estimate.std}
    return splits


def _overview(summary: Summary) -> list[Block]:
    estimates = {metric: summary.estimate(metric) for metric in summary.scores}
    rows = [
        [name, number(estimate.mean), number(estimate.std), summary.shown_interval(name)]
        for name, estimate in estimates.items()
    ]
    table = [Table(["metric", "mean", "std", "95% interval"], rows)] if rows else []
    caveats = score_caveats(summary) + training_caveats(summary)
    return [Heading(f"Mean over {counted(len(summary.seeds), 'seed')}"), *table, *caveats]


def _report(summary: Summary, curves: int, variants: Sequence[Block]) -> str:
    blocks = _overview(summary)
    if summary.scores:
        blocks += [
            "Intervals are Student-t intervals for the mean. They cover the choice of seed"
            + (" and of fold." if summary.folds else ", not of data."),
            *variants,
            Heading("Each seed"),
            seeds_table(summary),
        ]
    caption = "The line is the mean over seeds, and the band spans every logged value."
    if curves > _MOST_CHARTS:
        caption += f" These are {_MOST_CHARTS} of {curves} curves; `expcore report` draws all."
    parts = [
        "# Results",
        as_markdown(blocks),
        f"## Curves\n\n![Learning curves](curves.svg)\n\n{caption}",
        as_markdown([Heading("Parameters"), parameters_table(summary)]),
    ]
    return "\n\n".join(parts) + "\n"
