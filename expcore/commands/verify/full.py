"""Reruns a revision's pipeline, and judges the results of its base and each variant against the committed."""

import shutil
from collections.abc import Sequence
from dataclasses import replace

from expcore.commands.verify import findings
from expcore.commands.verify.findings import Causes, Departure, Tolerances
from expcore.commands.verify.outcome import Outcome
from expcore.commands.verify.rerun import MachineFit, Rerun, StoredResult, read_result, release_advice
from expcore.config.yaml12 import read_yaml, to_yaml
from expcore.dvc.fetching import fetch_inputs
from expcore.dvc.internals import locked_outputs, read_lock
from expcore.dvc.pipeline import PARAMS
from expcore.errors import UserError, listing
from expcore.plan.graph import own_seeds
from expcore.plan.run_id import EVALUATE, SUMMARIZE, TRAIN, VARIANT_RESULTS, VARIANT_RUNS, result_path
from expcore.results.revisions import Revision, RunFiles, split_name
from expcore.results.summary import METRICS, RECORD, SEEDS, Summary, training_caveats
from expcore.results.writing import collect, write_results
from expcore.util.atomic import write_text
from expcore.util.layout import HISTORY
from expcore.util.secrets import redact_settings
from expcore.util.text import seed_list


def verify_fully(rerun: Rerun, *, exact: bool) -> Outcome:
    """Rerun every stage from nothing, and compare the metrics and the weights with the committed ones."""
    project, seeds, (named, *variants) = rerun.checkout.project, rerun.options.seeds, rerun.results
    stale, local = fetch_inputs(rerun.checkout, VARIANT_RUNS.as_posix(), rerun.options.show)
    # An earlier stage's output may differ by rounding, unless dvc.lock shows that something has changed.
    made = [] if stale else [*locked_outputs(read_lock(project)), ".."]
    fits = rerun.fit_to_machine()
    # Fewer seeds in params.yaml would not cover the folds, or the seeds of a variant.
    configurations = rerun.project().configurations
    needs_all = any(own.params.folds or own_seeds(own, TRAIN) for own in configurations)
    if seeds:
        variants = [result for result in variants if set(seeds) & set(result.summary.seeds or seeds)]
    if split_name(named.name)[1] or (seeds and needs_all):
        _reproduce_runs(rerun)
    else:
        if seeds is not None:  # The plan has no seed list, so this changes nothing about the seeds that stay.
            write_text(project / PARAMS, to_yaml({**read_yaml(project / PARAMS), "seeds": list(seeds)}))
        # A stage that builds the paper would need TeX, and its claims would fail on fewer seeds.
        ends_early = rerun.papers and SUMMARIZE in rerun.project().pipeline.content["stages"]
        _reproduce(rerun, [SUMMARIZE] if ends_early else [])

    def judge(committed: StoredResult, fix: str | None) -> Outcome:
        variant = committed.revision.variant
        new = read_result(project, Revision("the rerun", variant=variant), fix)
        return replace(_judge(rerun, committed, new, fits.get(variant, MachineFit()), made), exact=exact)

    outcome = judge(named, "Is the summarize stage frozen or missing?")
    parts = {result.revision.variant: judge(result, None) for result in variants}
    is_whole = not (seeds or split_name(named.name)[1])
    outcome.papers = [paper.against_rerun(project, is_whole=is_whole) for paper in rerun.papers]
    return replace(outcome, stale=stale, borrowed=local, variants=parts, packages=rerun.changed_packages())


def _reproduce_runs(rerun: Rerun) -> None:
    """Rerun only the chosen runs, and summarize them here, since the stage needs them all."""
    seeds, names = rerun.options.seeds, [result.revision.variant for result in rerun.results]
    chosen = [project for project in rerun.project().configurations if project.variant in names]
    if not chosen:
        raise UserError(f"The revision has results of the variant {names[0]}, but its params.yaml has none.")
    runs = [[run for run in project.runs if seeds is None or run.seed in seeds] for project in chosen]
    _reproduce(rerun, [run.stage_name(EVALUATE) for own in runs for run in own])
    for project, own in zip(chosen, runs, strict=True):
        if own:
            settings = redact_settings(project.params.evaluate.model_dump())
            write_results(project.root, collect(project.root, own, settings))


def _reproduce(rerun: Rerun, targets: Sequence[str]) -> None:
    project = rerun.checkout.project
    # Otherwise a stage that is frozen or missing would pass the stored files off as its own.
    rerun.remove_runs()
    for name in (SEEDS, METRICS, RECORD):
        (project / name).unlink(missing_ok=True)
    shutil.rmtree(project / VARIANT_RESULTS, ignore_errors=True)
    failure = "The rerun failed, so nothing was verified."
    fix = "It has only the committed code, and the data that dvc.yaml lists under deps. "
    fix += release_advice(project)
    command = ("repro", "--force", "--no-run-cache", "--no-commit", *targets)
    rerun.checkout.dvc(*command, failure=failure, fix=fix, show=rerun.options.show)


def _judge(
    rerun: Rerun, old: StoredResult, new: StoredResult, fit: MachineFit, made: Sequence[str]
) -> Outcome:
    """Compare one configuration's rerun with its committed result."""
    before, after, seeds = old.summary, new.summary, rerun.options.seeds
    checked = [seed for seed in dict.fromkeys([*before.seeds, *after.seeds]) if not seeds or seed in seeds]
    environment = findings.environment_changes(before, after)
    unfitted = {key: fit.committed.get(key, value) for key, value in after.record.params.items()}
    params = findings.changes(before.record.params, unfitted) if before.record.params else []
    causes = findings.find_causes(rerun.checkout.workspace, before, after, environment, params, made)
    # Skip the seed-noise test if the inputs changed, or if results are missing.
    other_draw = fit.other_draw if before.seeds and after.seeds and not causes.edits else None
    if other_draw:
        moved, limits = findings.changed_means(before, after, rerun.limits), Tolerances(rounding=False)
    else:
        limits = replace(rerun.limits, rounding=causes.only_rounding)
        moved = findings.changed_scores(before, after, checked, limits)
    # A subset or another sample has other means, so metrics.json must then match the committed seeds.
    means = None if other_draw or seeds is not None else new.aggregates
    changed = [*(moved or ()), *findings.changed_aggregates(old.aggregates, means, before, limits)]
    weights = {(run.seed, run.weights) for run in before.record.runs}
    same_weights = [run.seed for run in after.record.runs if (run.seed, run.weights) in weights]
    return Outcome(
        revision=old.name,
        commit=str(old.revision.commit),
        seeds=checked,
        differences=[replace(change, file=result_path(change.file, before.variant)) for change in changed],
        other_weights=[seed for seed in checked if seed not in same_weights],
        departures=[] if fit.other_draw else _departures(rerun, old, after),
        environment=environment,
        params=params,
        notes=_notes(before, checked, rerun.limits, causes),
        causes=causes,
        other_draw=other_draw,
        is_judged=moved is not None,
    )


def _departures(rerun: Rerun, committed: StoredResult, after: Summary) -> list[Departure]:
    traces, stored = rerun.traces(committed.revision), RunFiles(rerun.checkout.workspace, committed)
    found = []
    for run in after.run_ids:
        if trace := traces.get(run.seed):
            history = rerun.checkout.project / run.train_folder / HISTORY
            found.append(findings.departure(run.seed, trace, stored.trained(run.seed).get(HISTORY), history))
    return list(filter(None, found))


def _notes(before: Summary, checked: Sequence[int], limits: Tolerances, causes: Causes) -> list[str]:
    if not before.seeds:
        return ["params.yaml has this variant, but its results are not committed."]
    notes = training_caveats(before)
    if not before.record.runs:
        notes.append(f"{RECORD} is not committed, so the weights and the environment cannot be checked.")
    if not before.scores:
        notes.append("There are no metrics to check, only weights: use --exact.")
    if causes.files:
        notes.append(f"The results were made from other contents of {listing(causes.files)}.")
    if causes.stale:
        notes.append(f"{listing(causes.stale)} changed after the run. Run `dvc repro`, and commit.")
    if skipped := [seed for seed in before.seeds if seed not in checked]:
        notes.append(f"Not rerun: {seed_list(skipped)}.")
    if unused := findings.unmatched(limits.params, before):
        notes.append(f"params.yaml: no metric matches {listing(unused)} under verify.tolerances.")
    return notes
