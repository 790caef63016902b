"""Builds the summary from each seed's folders under runs/."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from expcore.config.values import flatten
from expcore.errors import UserError
from expcore.plan.chain import METRICS, EvaluationRecord, weights_digest
from expcore.plan.digests import combined
from expcore.plan.run_id import RunId
from expcore.results.summary.scores import ResultRecord, SeedRecord, Summary, in_order
from expcore.results.summary.software import changed_on_resume, mixed_packages, outside_modules
from expcore.runs.metadata import Provenance, TaskRecord
from expcore.util.records import read_json
from expcore.util.secrets import redact_settings
from expcore.util.variables import describes_machine

_MOST_FILES = 20


def collect(root: Path, runs: Sequence[RunId], evaluate: Mapping[str, Any] | None = None) -> Summary:
    by_seed = {run.seed: read_metrics(root / run.eval_folder / METRICS) for run in runs}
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
    first, evaluations = provenances[0], [each for each in found if each] if all(found) else []
    assert first.plan is not None
    params = {**first.plan.config, **({} if evaluate is None else {"evaluate": evaluate})}
    with ThreadPoolExecutor() as pool:  # Hashing large weights takes longer than all the rest.
        weights = list(pool.map(weights_digest, folders))
    mixed = mixed_packages(provenances)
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
    )


def _example_digests(
    runs: Sequence[RunId], evaluations: Sequence[EvaluationRecord], folds: int | None
) -> dict[str, dict[str, str]]:
    """With folds, a split's digest covers the examples of every fold."""
    if not evaluations or not folds:
        return evaluations[0].examples if evaluations else {}
    by_fold = {run.seed % folds: each.examples for run, each in zip(runs, evaluations, strict=True)}
    every = [by_fold[fold] for fold in sorted(by_fold)]
    tests = [{split: kinds for split, kinds in each.items() if split != "val"} for each in every]
    if len(tests) > 1 and all(tests[0].values()) and all(each == tests[0] for each in tests):
        raise UserError(
            "params.yaml: data.folds is set, but every fold was tested on the same examples, so nothing is "
            "recorded. Make the data function hold out its fold as the test split, or set data.folds to null."
        )
    return {
        split: {
            kind: combined({"folds": [each.get(split, {}).get(kind) for each in every]}) for kind in kinds
        }
        for split, kinds in every[0].items()
    }


def folded(inputs: Mapping[str, str]) -> dict[str, str]:
    """Give a folder of many files one digest, which keeps the committed record small."""
    folders: dict[str, dict[str, str]] = {}
    for path in sorted(inputs):
        folders.setdefault(path.partition("/")[0], {})[path] = inputs[path]
    short: dict[str, str] = {}
    for folder, files in folders.items():
        whole = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:32]
        short |= files if len(files) <= _MOST_FILES else {f"{folder}/": whole}
    return short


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
        adopted=redact_settings([each.model_dump() for each in provenance.adopted]),
        kernels=provenance.kernels,
        modules=outside_modules(provenance),
        mixed_packages={name: provenance.installed[name] for name in mixed if name in provenance.installed},
        changed_on_resume=changed_on_resume(provenance),
        variables={name: variables[name] for name in sorted(variables) if not describes_machine(name)},
        packages=dict(sorted({**(evaluation.packages if evaluation else {}), **provenance.packages}.items())),
        blocks=None
        if blocks is None
        else {metric: " ".join(f"{each:g}" for each in blocks[metric]) for metric in blocks},
        adjusted={name: count for name, count in counts if type(count) is int},
    )
