"""Checks the stored weights against the committed digests, and scores them again."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from expcore.commands.verify import findings
from expcore.commands.verify.findings import MetricChange, Tolerances
from expcore.commands.verify.quick.outcome import QuickOutcome
from expcore.commands.verify.sandbox import Sandbox
from expcore.config.values import flatten
from expcore.errors import listing
from expcore.plan.chain import METRICS, weights_digest
from expcore.plan.run_id import RunId, result_path
from expcore.results.summary import SEEDS, SeedRecord, Summary
from expcore.results.writing import read_metrics
from expcore.util.layout import WEIGHTS
from expcore.util.records import read_json

_FULL_PRECISION, _LOW_PRECISION = 1e-3, 2e-2  # Rounding moves a mean by at most these shares of itself.
_FLIPS = 2  # So many examples may lie so near a boundary that rounding changes their class.


def check_stored_runs(project: Path, summaries: Sequence[Summary], outcome: QuickOutcome) -> None:
    """Hold each run that the checkout has to its committed digest and metrics."""
    sound, absent = [], []
    for summary in summaries:
        for run in summary.run_ids:
            recorded, metrics = summary.run(run.seed), project / run.eval_folder / METRICS
            if recorded is None or not (project / run.train_folder / WEIGHTS).exists():
                absent.append(str(run))
            elif weights_digest(project / run.train_folder) != recorded.weights:
                outcome.problems.append(f"The stored weights of run {run} are not those of its results.")
            elif metrics.exists() and (
                edited := _changes(summary, run, read_metrics(metrics), Tolerances({"*": 0}))
            ):
                outcome.problems.append(f"The metrics of run {run} are not those that its evaluation stored.")
                outcome.differences += edited
            else:
                sound.append(str(run))
    if sound:
        outcome.checked.append(f"the digests of the stored weights of run {listing(sound, 10)}")
    if absent:
        outcome.not_checked.append(
            f"the weights of run {listing(absent, 10)}, which were not fetched, or are in neither the "
            "cache nor the remote"
        )


def rescore(box: Sandbox, summary: Summary, run: RunId, limits: Tolerances, outcome: QuickOutcome) -> None:
    recorded, output = summary.run(run.seed), box.scratch / f"rescored-{run}"
    assert recorded is not None
    box.python(
        "expcore.launch.rescore", str(run), str(output), failure="The stored weights could not be scored."
    )
    changed = _changes(summary, run, read_metrics(output / METRICS), replace(limits, rounding=False))
    if changed and _has_other_arithmetic(recorded, read_json(output / "machine.json")):
        changed = [
            each if limits.stated(each.metric) is not None else _within_rounding(each, summary, recorded)
            for each in changed
        ]
    outcome.differences += changed
    if all(each.within for each in changed):
        outcome.rescored = True
        outcome.checked.append(
            f"the metrics of run {run}, scored again from its weights, "
            f"{'within rounding' if changed else 'bit for bit'}"
        )
    else:
        outcome.problems.append(f"The stored weights of run {run} do not score as committed.")


def _changes(
    summary: Summary, run: RunId, found: dict[str, float | None], limits: Tolerances
) -> list[MetricChange]:
    scores = {name: {run.seed: found.get(name)} for name in {**summary.scores, **found}}
    changed = findings.changed_scores(summary, replace(summary, scores=scores), [run.seed], limits)
    return [replace(each, file=result_path(SEEDS, run.variant)) for each in changed]


def _has_other_arithmetic(recorded: SeedRecord, machine: dict[str, dict[str, object]]) -> bool:
    """Evaluation runs on one process, and imports other packages than training."""
    then, now = flatten(recorded.environment), flatten(machine["environment"])
    differs = any(then.get(name) != value for name, value in now.items() if name != "processes")
    return differs or recorded.kernels != machine["kernels"] or then.get("device") != "cpu"


def _within_rounding(change: MetricChange, summary: Summary, recorded: SeedRecord) -> MetricChange:
    """A GPU may multiply in TF32, which is nearly as coarse as half precision."""
    is_coarse = (
        recorded.environment.get("device") != "cpu" or summary.record.params.get("train.precision") != "fp32"
    )
    value, size = abs(change.committed or 0.0), summary.record.sizes.get(change.metric.partition("/")[0])
    if summary.goal(change.metric) == "min":
        return replace(change, tolerance=value * (_LOW_PRECISION if is_coarse else _FULL_PRECISION))
    flips = _FLIPS / size if size else _LOW_PRECISION
    return replace(change, tolerance=max(value * _FULL_PRECISION * (2 if is_coarse else 1), flips))
