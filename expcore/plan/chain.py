"""Checks the chain of digests: the plan, then the weights, then the evaluation, then the summary.

Each stage records the digests of what it used, and refuses an input that does not match its record. A run's
provenance names its plan and its weights, an evaluation names both, and results/ names the weights.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from expcore.config.targets import key_orders
from expcore.errors import UserError, listing
from expcore.plan.digests import WatchedFiles, combined
from expcore.plan.graph import own_seeds, parents_of
from expcore.plan.inputs import Inputs, canonical, changed_files, command_of, stale_plan, value_digests
from expcore.plan.reach import syntax_digest
from expcore.plan.run_id import EVALUATE, RunId, evaluation_plan_folder
from expcore.plan.used_files import evaluation_dependencies
from expcore.runs.metadata import Parent, Provenance
from expcore.util.layout import WEIGHTS
from expcore.util.records import RecordFile
from expcore.util.written import WrittenFiles

METRICS = "metrics.json"


class EvaluationPlan(RecordFile):
    """Lists all that can change an evaluation, other than the trained run."""

    FILE = "evaluation.json"
    params: str
    inputs: dict[str, str]


class EvaluationRecord(RecordFile):
    """Records what an evaluation used. It is written last, so an evaluation that has one is complete."""

    FILE = "evaluation.json"
    plan: str
    weights: str
    params: str
    inputs: dict[str, str]
    """The files that only evaluation depends on."""
    metrics: str | None = None
    examples: dict[str, dict[str, str]] = {}
    """The digests of each held-out split's examples."""
    blocks: dict[str, list[float]] | None = None
    """How each metric varies over blocks of the examples. An older evaluation has none."""
    variables: dict[str, list[str | None]] = {}
    packages: dict[str, str] = {}
    parents: dict[str, Parent] | None = None
    """The runs that the evaluate section names, by their configurations' names."""


def weights_digest(trained: Path) -> str:
    return file_sha256(trained / WEIGHTS)


def ancestor_weights(parents: Mapping[str, Parent]) -> dict[str, str]:
    """Map the name of each of these runs, and of all that they build on, to the digest of its weights."""
    found: dict[str, str] = {}
    for name, parent in parents.items():
        found |= parent.ancestors | {str(RunId(variant=name, seed=parent.seed)): parent.weights}
    return found


def require_weights(run: RunId, provenance: Provenance, found: str) -> None:
    if provenance.weights not in (None, found):
        raise UserError(
            f"{(run.train_folder / WEIGHTS).as_posix()} is not the file that this run trained. "
            f"Restore it with `dvc checkout --force {run.train_folder.as_posix()}`."
        )


def watch_evaluation(training: Inputs) -> tuple[WatchedFiles, set[str]]:
    """Start to watch the evaluation's own files. Also return those edited since `training` was read."""
    project, used = training.project, training.used
    code = [path for path in used.evaluation if path.endswith(".py")]
    files = WatchedFiles(project.root, [*evaluation_dependencies(project), *used.evaluation_data, *code])
    edited, gone, _ = used.evaluation_watched.changes()
    return files, {*edited, *gone, *set(code).intersection(used.watched.changes()[0])}


def evaluation_plan(training: Inputs, absent: Sequence[str] = ()) -> EvaluationPlan:
    """Describe an evaluation with the params and files as they are now, but for the `absent` dependencies."""
    project, prepared = training.project, prepared_plan(training)
    listed = [path for path in project.dependencies(EVALUATE.name_for(project.variant)) if path not in absent]
    own = WatchedFiles(project.root, listed, project.relative(project.params.evaluate.path)).digests
    own = {name: own[name] for name in own.keys() - WrittenFiles(project.root).among(own)}
    if training.used.code:
        own = {name: syntax_digest(project.root / name, digest) for name, digest in own.items()}
    inputs = dict(sorted((prepared.inputs | own).items()))
    values = project.stage(EVALUATE.name_for(project.variant)).other_params()
    inputs |= value_digests(values | command_of(project, EVALUATE))
    return EvaluationPlan(params=prepared.params, inputs=inputs)


def prepared_plan(training: Inputs) -> EvaluationPlan:
    """Return the part of an evaluation's plan that prepare-run writes: all but the stage's own deps."""
    section = training.project.params.evaluate.model_dump(exclude_defaults=True)
    if parents := parents_of(training.project, EVALUATE):
        section["parents"] = {name: training.parents[name].plan.fingerprint for name in parents}
        section["seeds"] = own_seeds(training.project, EVALUATE)
    params = combined(canonical(section | key_orders(section, lambda target: False)))
    return EvaluationPlan(params=params, inputs=training.used.evaluation)


def is_prepared(training: Inputs) -> bool:
    """Tell whether the plan on which DVC makes this evaluation depend is the current one."""
    folder = training.project.root / evaluation_plan_folder(training.project.variant)
    with suppress(UserError):
        return EvaluationPlan.read(folder) == prepared_plan(training)
    return False


def require_prepared(training: Inputs) -> None:
    if not is_prepared(training):
        problem = "The evaluate section, or its code, has changed since prepare-run."
        raise stale_plan(training.project.root, problem)


def expected_evaluation(plan: EvaluationPlan, fingerprint: str, weights: str) -> EvaluationRecord:
    return EvaluationRecord(plan=fingerprint, weights=weights, params=plan.params, inputs=plan.inputs)


def seal_evaluation(folder: Path, record: EvaluationRecord) -> None:
    record.model_copy(update={"metrics": file_sha256(folder / METRICS)}).write(folder)


def evaluation_mismatches(folder: Path, expected: EvaluationRecord) -> list[str]:
    """List what the evaluation in `folder` used in place of the `expected` inputs."""
    record = EvaluationRecord.find(folder)
    if record is None:
        return ["it did not finish"]
    checks = {
        "it had another plan": record.plan != expected.plan,
        "it scored other weights": record.weights != expected.weights,
        "the evaluate section has changed": record.params != expected.params,
        f"its {METRICS} was edited": record.metrics != file_sha256(folder / METRICS),
    }
    edited = changed_files(record.inputs, expected.inputs)
    return [reason for reason, failed in checks.items() if failed] + edited


def require_evaluation(
    root: Path, run: RunId, provenance: Provenance, weights: str, plan: EvaluationPlan
) -> None:
    """Fail unless the run's evaluation scored these weights, with the current params and code."""
    assert provenance.plan is not None
    folder = root / run.eval_folder
    if provenance.weights is None and EvaluationRecord.find(folder) is None:
        return  # An older run has no digests.
    expected = expected_evaluation(plan, provenance.plan.fingerprint, weights)
    if reasons := evaluation_mismatches(folder, expected):
        raise UserError(
            f"The evaluation of run {run} is out of date ({listing(reasons)}), so nothing is "
            f"recorded. Run `dvc repro` again, or `dvc repro -f -s {run.stage_name(EVALUATE)}` if DVC skips "
            "that stage."
        )


def file_sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. `dvc checkout` restores it.") from error
