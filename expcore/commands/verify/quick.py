"""Checks a run of any length without training it again: its records, its first steps and its weights."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

from expcore.commands.verify import findings
from expcore.commands.verify.findings import MetricChange, Tolerances
from expcore.commands.verify.outcome import Outcome
from expcore.commands.verify.rerun import MachineFit, Rerun, StoredResult
from expcore.config.values import flatten
from expcore.config.variants import BASE
from expcore.dvc import internals
from expcore.dvc.checkout import Checkout
from expcore.dvc.fetching import fetch_inputs, fetch_outputs
from expcore.errors import UserError, listing
from expcore.pipeline import rescore
from expcore.pipeline.job import Job
from expcore.plan import chain
from expcore.plan.graph import parent_runs
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, PREPARE, TRAIN, VARIANT_RUNS, RunId, result_path
from expcore.results.staleness import ancestor_results, input_changes
from expcore.results.summary import METRICS, RECORD, SEEDS, SeedRecord, Summary
from expcore.results.writing import read_metrics
from expcore.runs.folder import copy_files, files_in
from expcore.runs.metadata import Provenance, RunStatus
from expcore.runs.stopping import StepLimit
from expcore.util.atomic import write_bytes, write_text
from expcore.util.history import TracePoint, history_lines
from expcore.util.layout import HISTORY, WEIGHTS
from expcore.util.paths import overlaps
from expcore.util.records import read_json
from expcore.util.text import seed_list

_SMALL_STUDY = 200 * 10**6  # Up to this many bytes, every run is fetched.
_REPLAY_SECONDS = 30
_MOST_COLUMNS = 10_000
_FULL_PRECISION, _LOW_PRECISION = 1e-3, 2e-2  # Rounding moves a mean by at most these shares of itself.
_FLIPS = 2  # Allow rounding to change the class of two examples that lie near a boundary.


def verify_quickly(rerun: Rerun, steps: int) -> Outcome:
    """Check every configuration's records. Replay and rescore the named one's chosen seeds, or its first."""
    named, project, show = rerun.results[0], rerun.checkout.project, rerun.options.show
    seeds = rerun.options.seeds or named.summary.seeds[:1]
    outcome = Outcome(named.name, str(named.revision.commit), seeds, quick=True)
    outcome.packages, lock = rerun.changed_packages(), internals.read_lock(project)
    outcome.papers = [paper.check for paper in rerun.papers]
    show("Checking the records")
    has_data = _check_records(rerun, outcome)
    if outcome.problems:
        return outcome
    runs = [run for result in rerun.results for run in result.summary.run_ids]
    chosen = [run for run in named.summary.run_ids if run.seed in seeds]
    fit = rerun.fit_to_machine()[named.revision.variant]
    ancestors = {
        RunId.parse(name): weights
        for run in named.summary.record.runs
        if run.seed in seeds
        for name, weights in run.ancestors.items()
    }
    parents = _fetch_parents(rerun, lock, ancestors, outcome)
    for run in chosen:
        if has_data and (recorded := named.summary.run(run.seed)):
            show(f"Replaying the first steps of run {run}")
            _replay(rerun, run, recorded, fit, steps, parents, outcome)
    _fetch_runs(rerun, lock, [*runs, *ancestors], [*chosen, *ancestors])
    _check_stored_runs(rerun, outcome)
    configuration = rerun.project().select(named.revision.variant)
    for run in chosen:
        scored = [run, *parent_runs(configuration, run.seed, EVALUATE).values()]
        has_weights = all((project / own.train_folder / WEIGHTS).exists() for own in scored)
        if configuration.own_command(EVALUATE):
            outcome.not_checked.append(f"the metrics of run {run}, whose stage has its own command")
        elif has_data and not outcome.problems and has_weights:
            show(f"Scoring the weights of run {run}")
            _rescore(rerun, run, outcome)
        elif not outcome.problems:
            lacking = "its weights" if has_data else "the data"
            outcome.not_checked.append(f"the metrics of run {run}, for want of {lacking}")
    if others := [str(run) for run in runs if run not in chosen]:
        outcome.not_checked.append(f"the steps and the scoring of run {listing(others, 10)}")
    outcome.not_checked.append("the rest of training, and so that it ends in these weights")
    return outcome


def _check_records(rerun: Rerun, outcome: Outcome) -> bool:
    """Check that the results belong to the committed inputs. Return whether the data is on hand."""
    checkout = rerun.checkout
    outcome.stale, _ = fetch_inputs(checkout, VARIANT_RUNS.as_posix(), rerun.options.show, only_for=PREPARE)
    base = rerun.project()
    absent = _complete_inputs(checkout, base, outcome)
    edited = [path for path in (METRICS, SEEDS) if f"summarize: {path}" in outcome.stale]
    outcome.problems += [f"{path} was edited after summarize wrote it." for path in edited]
    with chdir(checkout.project):
        for result in rerun.results:
            outcome.problems += _record_problems(checkout.workspace, base, result, absent)
        for parent in ancestor_results(checkout.workspace, rerun.results[:1], without=rerun.results):
            project = base.select(parent.revision.variant)
            if changed := input_changes(project, parent.summary, absent, checkout.workspace):
                outcome.problems.append(f"{parent.name} was made from other inputs ({listing(changed)}).")
    if not outcome.problems:
        inputs_seen = "params and code" if absent else "params, code and data"
        outcome.checked.append(f"that the results belong to the committed {inputs_seen}")
    return not absent


def _complete_inputs(checkout: Checkout, base: Project, outcome: Outcome) -> list[str]:
    """Run the stages before training. If data is lacking, make empty stand-ins instead, and list those."""
    lock = internals.read_lock(base.root)
    absent = [path for path in base.all_dependencies if not (base.root / path).exists()]
    if all(overlaps(path, internals.locked_outputs(lock)) for path in absent):
        checkout.dvc("repro", "--no-run-cache", "--no-commit", PREPARE, failure="The plan cannot be made.")
        return []
    outcome.not_checked.append(f"any step, or the content of {listing(absent)}, which cannot be fetched")
    for path in absent:
        if not (base.root / path).resolve().is_relative_to(checkout.scratch):
            raise UserError(f"{path} is not on this machine, so nothing was verified.")
        if internals.has_moved_on(base.root, lock, path):
            outcome.problems.append(f"{path}.dvc names other data than dvc.lock.")
        write_text(base.root / path, "", sync=False)
    return absent


def _record_problems(workspace: Path, base: Project, result: StoredResult, absent: list[str]) -> list[str]:
    """List how a result's files disagree with the checkout's inputs, and with each other."""
    summary, variant, problems = result.summary, result.revision.variant, []
    seeds, metrics, record = (result_path(path, variant) for path in (SEEDS, METRICS, RECORD))
    if variant not in (BASE, *base.params.variants):
        return [f"params.yaml has no variant {variant}, though its results are committed."]
    if not summary.record.runs:
        return [f"{record if summary.seeds else seeds} is not committed."]
    if changed := listing(input_changes(base.select(variant), summary, absent, workspace)):
        problems.append(f"{record} was made from other inputs ({changed}). Run `dvc repro`, and commit.")
    if set(summary.seeds) != {run.seed for run in summary.record.runs}:
        problems.append(f"{seeds} has {seed_list(summary.seeds)}, which are not those of its record.")
    moved = findings.changed_aggregates(result.aggregates, None, summary, Tolerances(rounding=False))
    if wrong := dict.fromkeys(change.metric for change in moved if not change.within):
        problems.append(f"{metrics} does not follow from {seeds} ({listing(wrong)}).")
    return problems


def _fetch_parents(
    rerun: Rerun, lock: bytes | None, ancestors: Mapping[RunId, str], outcome: Outcome
) -> dict[RunId, Path]:
    """Copy the stored ancestors out of the replay's way, and check the digests of their weights."""
    if ancestors:
        _fetch_runs(rerun, lock, list(ancestors), list(ancestors))
    found = {}
    for run, weights in ancestors.items():
        if ((stored := rerun.checkout.project / run.train_folder) / WEIGHTS).exists():
            if chain.weights_digest(stored) == weights:
                found[run] = copy_files(files_in(stored), rerun.checkout.scratch / "parents" / str(run))
            else:
                outcome.problems.append(
                    f"The stored weights of run {run} are not those that its children used."
                )
    return found


def _replay(
    rerun: Rerun,
    run: RunId,
    recorded: SeedRecord,
    fit: MachineFit,
    steps: int,
    stored: Mapping[RunId, Path],
    outcome: Outcome,
) -> None:
    """Train a run's first steps again, on its real schedule, and compare them with the committed trace."""
    what, trace = f"the first steps of run {run}", rerun.traces(rerun.results[0].revision).get(run.seed, [])
    project = rerun.project().select(run.variant)
    parents = parent_runs(project, run.seed, TRAIN)
    parents.pop(project.params.train.continue_from or "", None)  # Its first steps are this run's too.
    obstacles = {
        f"a rerun draws other random numbers ({fit.other_draw})": fit.other_draw,
        "its weights came from more than one version of the inputs": recorded.adopted,
        "its loop took no steps from the run": not recorded.steps,
        "its stage has its own command": project.own_command(TRAIN),
        "its parents' weights cannot be fetched": set(parents.values()) - stored.keys(),
        "it has no trace": not trace,
    }
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        outcome.not_checked.append(f"{what}, since {obstacle}")
        return
    last = max([trace[0].step, *(point.step for point in trace if point.step <= steps)])
    limit = StepLimit(last, first=trace[0].step, seconds=_REPLAY_SECONDS)
    folder = _train(rerun.checkout, run, limit, {name: stored[parent] for name, parent in parents.items()})
    reached = RunStatus.read(folder).step
    marks = [point for point in trace if point.step <= min(last, reached)] or trace[:1]
    departed = _first_departure(marks, list(history_lines(folder / HISTORY)))
    if departed is None:
        outcome.replayed = True
        outcome.checked.append(f"steps 1 to {marks[-1].step} of {recorded.steps} of run {run}, bit for bit")
    elif causes := _other_arithmetic(recorded, Provenance.read(folder)):
        outcome.not_checked.append(f"{what}, whose last bits cannot match here ({listing(causes)})")
    else:
        outcome.problems.append(
            f"Run {run} departs from its committed trace by step {departed.step}, in the same environment."
        )


def _train(checkout: Checkout, run: RunId, limit: StepLimit, parents: dict[str, Path]) -> Path:
    """Train a run up to the limit, and return the attempt's folder."""
    checkout.dvc("repro", "--no-run-cache", "--no-commit", PREPARE, failure="The replay failed.")
    job = Job(checkout.project, run, (TRAIN,), limit=limit, parents=parents)
    _, said = checkout.run(*job.script_command())
    attempts = internals.dvc_root(checkout.project) / ".expcore/attempts"
    for folder in attempts.glob(run.attempt_name("?" * 12)):
        if (status := RunStatus.read(folder)).status in ("stopped", "finished"):
            return folder
        said = status.error or said
    raise UserError(f"The replay failed, so nothing was verified. {said}")


def _first_departure(marks: Sequence[TracePoint], lines: Sequence[bytes]) -> TracePoint | None:
    """Return the first mark whose digest the history's `lines` do not give.

    Columns that the whole history gained later padded its earlier rows, so that padding is searched for.
    """

    def digests(padding: int, rows: int) -> list[str]:
        running, found = hashlib.sha256(), []
        for line in lines[:rows]:
            running.update(line.rstrip() + b"," * padding + b"\n")
            found.append(running.hexdigest()[:12])
        return found

    fitting = (pad for pad in range(_MOST_COLUMNS) if digests(pad, marks[0].row)[-1:] == [marks[0].digest])
    found = digests(next(fitting, 0), marks[-1].row)
    return next((mark for mark in marks if found[mark.row - 1 : mark.row] != [mark.digest]), None)


def _other_arithmetic(recorded: SeedRecord, now: Provenance) -> list[str]:
    """Name what can make a replay's last bits differ from the recorded run's."""
    changes = findings.changes(flatten(recorded.environment), flatten(now.environment))
    changes += findings.changes(recorded.kernels, now.kernels) if recorded.kernels else []
    return [*(change.name for change in changes), *recorded.nondeterministic, *recorded.mixed_packages]


def _fetch_runs(rerun: Rerun, lock: bytes | None, runs: Sequence[RunId], chosen: Sequence[RunId]) -> None:
    """Replace the replays by the chosen runs of the committed `lock`, or by all `runs` if they are small."""
    rerun.remove_runs()
    if lock is not None:
        write_bytes(rerun.checkout.project / internals.LOCK, lock, sync=False)
    stages = [run.stage_name(stage) for run in dict.fromkeys(runs) for stage in (TRAIN, EVALUATE)]
    sizes = {stage: internals.locked_output(lock, stage)[1] for stage in stages}
    if sum(filter(None, sizes.values())) > _SMALL_STUDY:
        stages = [run.stage_name(TRAIN) for run in chosen]
    if stages := [stage for stage in stages if sizes[stage] is not None]:
        rerun.options.show("Getting the stored runs")
        with suppress(UserError):
            fetch_outputs(rerun.checkout, stages, {})


def _check_stored_runs(rerun: Rerun, outcome: Outcome) -> None:
    """Compare each run that the checkout has with its committed digest and metrics."""
    project, sound, absent = rerun.checkout.project, [], []
    for summary in (result.summary for result in rerun.results):
        for run in summary.run_ids:
            recorded, metrics = summary.run(run.seed), project / run.eval_folder / chain.METRICS
            if recorded is None or not (project / run.train_folder / WEIGHTS).exists():
                absent.append(str(run))
            elif chain.weights_digest(project / run.train_folder) != recorded.weights:
                outcome.problems.append(f"The stored weights of run {run} are not those of its results.")
            elif metrics.exists() and (edited := _changes(summary, run, metrics, Tolerances({"*": 0}))):
                outcome.problems.append(f"The metrics of run {run} are not those that its evaluation stored.")
                outcome.differences += edited
            else:
                sound.append(str(run))
    if sound:
        outcome.checked.append(f"the digests of the stored weights of run {listing(sound, 10)}")
    if absent:
        why = "were not fetched, or are in neither the cache nor the remote"
        outcome.not_checked.append(f"the weights of run {listing(absent, 10)}, which {why}")


def _rescore(rerun: Rerun, run: RunId, outcome: Outcome) -> None:
    """Score a run's stored weights in another process, and compare the metrics with the committed ones."""
    summary, limits, output = (
        rerun.results[0].summary,
        rerun.limits,
        rerun.checkout.scratch / f"rescored-{run}",
    )
    succeeded, said = rerun.checkout.run(sys.executable, "-m", rescore.__name__, str(run), str(output))
    if not succeeded:
        raise UserError(f"The stored weights could not be scored.\n{said}")
    recorded = summary.run(run.seed)
    assert recorded is not None
    changed = _changes(summary, run, output / chain.METRICS, replace(limits, rounding=False))
    if changed and _scores_otherwise(recorded, read_json(output / "machine.json")):
        changed = [
            change if limits.stated(change.metric) is not None else _allow_rounding(change, summary, recorded)
            for change in changed
        ]
    outcome.differences += changed
    if all(change.within for change in changed):
        outcome.rescored, how = True, "within rounding" if changed else "bit for bit"
        outcome.checked.append(f"the metrics of run {run}, scored again from its weights, {how}")
    else:
        outcome.problems.append(f"The stored weights of run {run} do not score as committed.")


def _changes(summary: Summary, run: RunId, metrics: Path, limits: Tolerances) -> list[MetricChange]:
    """Compare an evaluation's metrics.json with the run's committed scores."""
    found = read_metrics(metrics)
    scores = {name: {run.seed: found.get(name)} for name in {**summary.scores, **found}}
    changed = findings.changed_scores(summary, replace(summary, scores=scores), [run.seed], limits)
    return [replace(change, file=result_path(SEEDS, run.variant)) for change in changed]


def _scores_otherwise(recorded: SeedRecord, machine: dict[str, dict[str, object]]) -> bool:
    """Tell whether scoring here can round otherwise. It has one process, and fewer imports than training."""
    then, now = flatten(recorded.environment), flatten(machine["environment"])
    differs = any(then.get(name) != value for name, value in now.items() if name != "processes")
    return differs or recorded.kernels != machine["kernels"] or then.get("device") != "cpu"


def _allow_rounding(change: MetricChange, summary: Summary, recorded: SeedRecord) -> MetricChange:
    """Give a change the tolerance of the run's precision. A GPU's TF32 is nearly as coarse as half."""
    precision = summary.record.params.get("train.precision")
    is_coarse = recorded.environment.get("device") != "cpu" or precision != "fp32"
    value, size = abs(change.committed or 0.0), summary.record.sizes.get(change.metric.partition("/")[0])
    if summary.goal(change.metric) == "min":
        return replace(change, tolerance=value * (_LOW_PRECISION if is_coarse else _FULL_PRECISION))
    flips = _FLIPS / size if size else _LOW_PRECISION
    return replace(change, tolerance=max(value * _FULL_PRECISION * (2 if is_coarse else 1), flips))
