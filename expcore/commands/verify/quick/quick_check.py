"""Runs the quick check's three parts in one checkout: the records, a replay, and the stored weights."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

from expcore.commands.verify import inputs, verification
from expcore.commands.verify.findings import Tolerances
from expcore.commands.verify.machine import fit_to_machine, kernel_variables
from expcore.commands.verify.quick import record_checks, replaying, rescoring
from expcore.commands.verify.quick.outcome import QuickOutcome
from expcore.commands.verify.release import require_runnable
from expcore.commands.verify.sandbox import Sandbox, sandbox
from expcore.commands.verify.verification import Stored
from expcore.config.params import load_params
from expcore.config.variants import BASE
from expcore.dvc import internals
from expcore.dvc.checkout import overlap
from expcore.dvc.pipeline import PARAMS
from expcore.errors import UserError, listing
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, PREPARE, TRAIN, RunId
from expcore.results.revisions import Revision, read_file
from expcore.results.summary import METRICS, SEEDS, TRACE, Summary, parse_traces
from expcore.util.atomic import write_text
from expcore.util.layout import WEIGHTS

_SMALL_STUDY = 200 * 10**6  # Up to this many bytes, every run is fetched.


def verify_quickly(
    root: Path,
    name: str,
    *,
    seeds: Sequence[int] | None,
    tolerances: Mapping[str, float],
    steps: int,
    device: str | None,
    show: Callable[[str], None],
) -> QuickOutcome:
    """Check every configuration's records. Replay and rescore the named one's `seeds`, or its first."""
    revision, first = verification.committed_results(root, name, seeds, tolerances)
    outcome, summary = QuickOutcome(name, str(revision.commit)), first[0]
    with sandbox(root, str(revision.commit)) as box:
        limits = Tolerances(tolerances, verification.tolerances_in_params(root, box.project, show))
        stored = {revision: first} | verification.variant_results(root, revision, box.project)
        summaries = [each for each, _ in stored.values()]
        require_runnable(box.project, summaries)
        outcome.packages = verification.changed_packages(root, revision, summary)
        box = replace(box, environment={**box.environment, **kernel_variables(summaries)})
        lock = internals.read_lock(box.project)
        show("Checking the records")
        has_data = _check_records(root, box, stored, outcome, show)
        if outcome.problems:
            return outcome
        chosen = [run for run in summary.run_ids if run.seed in (seeds or summary.seeds[:1])]
        fit = fit_to_machine(box.project, summaries, device)[revision.variant]
        traces = parse_traces(read_file(root, revision, TRACE) or b"seed\n", name)
        for run in chosen:
            if has_data and (recorded := summary.run(run.seed)):
                show(f"Replaying the first steps of run {run}")
                replaying.replay(box, run, recorded, traces.get(run.seed, []), fit, steps, outcome)
        _fetch_runs(root, box, lock, summaries, chosen, show)
        base = Project(box.project, load_params(box.project / PARAMS))
        has_own_command = base.select(revision.variant).own_command(EVALUATE)
        rescoring.check_stored_runs(box.project, summaries, outcome)
        for run in chosen:
            if has_own_command:
                outcome.not_checked.append(f"the metrics of run {run}, whose stage has its own command")
            elif has_data and not outcome.problems and (box.project / run.train_folder / WEIGHTS).exists():
                show(f"Scoring the weights of run {run}")
                rescoring.rescore(box, summary, run, limits, outcome)
            elif not outcome.problems:
                lacking = "its weights" if has_data else "the data"
                outcome.not_checked.append(f"the metrics of run {run}, for want of {lacking}")
    if others := [str(run) for each in summaries for run in each.run_ids if run not in chosen]:
        outcome.not_checked.append(f"the steps and the scoring of run {listing(others, 10)}")
    outcome.not_checked.append("the rest of training, and so that it ends in these weights")
    return outcome


def _check_records(
    root: Path,
    box: Sandbox,
    stored: Mapping[Revision, Stored],
    outcome: QuickOutcome,
    show: Callable[[str], None],
) -> bool:
    """Return whether the data is on hand."""
    outcome.stale, _ = inputs.prepare(root, box, show, quick=True)
    base = Project(box.project, load_params(box.project / PARAMS))
    absent = _complete_inputs(box, base, outcome)
    outcome.problems += [
        f"{each.partition(': ')[2]} was edited after summarize wrote it."
        for each in outcome.stale
        if each in (f"summarize: {SEEDS}", f"summarize: {METRICS}")
    ]
    with chdir(box.project):
        for revision, committed in stored.items():
            if revision.variant not in (BASE, *base.params.variants):
                outcome.problems.append(
                    f"params.yaml has no variant {revision.variant}, though its results are committed."
                )
            else:
                outcome.problems += record_checks.record_problems(
                    root, base.select(revision.variant), committed, absent
                )
    if not outcome.problems:
        inputs_seen = "params and code" if absent else "params, code and data"
        outcome.checked.append(f"that the results belong to the committed {inputs_seen}")
    return not absent


def _complete_inputs(box: Sandbox, base: Project, outcome: QuickOutcome) -> list[str]:
    """Run the stages before training. If data is lacking, make empty stand-ins instead, and list those."""
    lock = internals.read_lock(box.project)
    needed = [*base.dependencies(PREPARE), *base.dependencies(EVALUATE.name)]
    absent = [path for path in needed if not (box.project / path).exists()]
    if all(any(overlap(path, made) for made in internals.locked_outputs(lock)) for path in absent):
        box.dvc("repro", "--no-run-cache", "--no-commit", PREPARE, failure="The plan cannot be made.")
        return []
    outcome.not_checked.append(f"any step, or the content of {listing(absent)}, which cannot be fetched")
    for path in absent:
        if not (box.project / path).resolve().is_relative_to(box.scratch):
            raise UserError(f"{path} is not on this machine, so nothing was verified.")
        if internals.has_moved_on(box.project, lock, path):
            outcome.problems.append(f"{path}.dvc names other data than dvc.lock.")
        write_text(box.project / path, "", sync=False)
    return absent


def _fetch_runs(
    root: Path,
    box: Sandbox,
    lock: bytes | None,
    summaries: Sequence[Summary],
    chosen: Sequence[RunId],
    show: Callable[[str], None],
) -> None:
    """Get the chosen runs, and all the others too if they are small."""
    runs = [run for each in summaries for run in each.run_ids]
    box.reset_runs(lock)
    sizes = {
        run.stage_name(stage): internals.locked_output(lock, run.stage_name(stage))[1]
        for run in runs
        for stage in (TRAIN, EVALUATE)
    }
    if sum(filter(None, sizes.values())) > _SMALL_STUDY:
        sizes = {run.stage_name(TRAIN): sizes[run.stage_name(TRAIN)] for run in chosen}
    if stages := [stage for stage, size in sizes.items() if size is not None]:
        show("Getting the stored runs")
        with suppress(UserError):
            inputs.fetch_stages(root, box, stages)
