"""Reruns a revision, and judges the results of its base and of each variant against the committed ones."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from expcore.commands.verify import findings
from expcore.commands.verify.causes import Causes, find_causes
from expcore.commands.verify.draws import changed_means
from expcore.commands.verify.findings import Departure, MetricChange, SettingChange, Tolerances, matches
from expcore.commands.verify.inputs import Borrowed, prepare
from expcore.commands.verify.machine import Adaptation, fit_to_machine, kernel_variables
from expcore.commands.verify.release import require_runnable
from expcore.commands.verify.sandbox import rerun, rerun_only, sandbox
from expcore.config.params import load_params
from expcore.dvc import internals
from expcore.errors import UserError, listing, suggestion
from expcore.plan.run_id import VARIANT_RESULTS, result_path
from expcore.results.revisions import Result, Revision, read_file, resolve, split_name, variant_names
from expcore.results.run_files import RunFiles
from expcore.results.staleness import package_changes
from expcore.results.summary import (
    METRICS,
    NO_RECORD,
    RECORD,
    SEEDS,
    TRACE,
    Summary,
    parse_summary,
    parse_traces,
    parsing,
    training_caveats,
)
from expcore.results.writing import aggregates
from expcore.util.layout import HISTORY
from expcore.util.text import seed_list

_VERDICTS = ("identical", "within tolerance", "within seed noise", "not judged", "stale", "differs")
Stored = tuple[Summary, findings.Aggregates]


@dataclass(frozen=True)
class Verification:
    revision: str
    commit: str
    seeds: Sequence[int]
    exact: bool = False
    differences: Sequence[MetricChange] = ()
    other_weights: Sequence[int] = ()
    """These seeds' weights are not known to be the committed ones."""
    departures: Sequence[Departure] = ()
    environment: Sequence[SettingChange] = ()
    params: Sequence[SettingChange] = ()
    stale: Sequence[str] = ()
    notes: Sequence[str] = ()
    causes: Causes = field(default_factory=Causes)
    borrowed: Sequence[Borrowed] = ()
    variants: Mapping[str, "Verification"] = field(default_factory=dict)
    packages: Sequence[SettingChange] = ()
    """These recorded packages are now absent, or of another version."""
    other_draw: str | None = None
    """This says why the rerun drew other random numbers, if it did."""
    is_judged: bool = True

    @property
    def verdict(self) -> str:
        """This is the worst of the base's verdict and the variants'."""
        own = "within tolerance" if self.differences or self.other_weights else "identical"
        if self.other_draw:
            own = "within seed noise" if self.is_judged else "not judged"
        if self.causes.stale:
            own = "stale"
        if not all(each.within for each in self.differences):
            own = "differs"
        return max([own, *(each.verdict for each in self.variants.values())], key=_VERDICTS.index)

    @property
    def passed(self) -> bool:
        if self.exact:
            return self.verdict == "identical" and not self.stale
        return self.verdict not in ("stale", "differs")


def verify(
    root: Path,
    name: str,
    *,
    seeds: Sequence[int] | None,
    tolerances: Mapping[str, float],
    exact: bool,
    device: str | None = None,
    show: Callable[[str], None],
) -> Verification:
    """Rerun the revision `name` in a temporary folder. `show` gets each line of progress."""
    revision, before = committed_results(root, name, seeds, tolerances)
    with sandbox(root, str(revision.commit)) as box:
        limits = Tolerances(tolerances, tolerances_in_params(root, box.project, show))
        stored = variant_results(root, revision, box.project)
        require_runnable(box.project, [summary for summary, _ in (before, *stored.values())])
        stale, borrowed = prepare(root, box, show)
        made = _sound_outputs(box.project, stale)
        summaries = [summary for summary, _ in (before, *stored.values())]
        box = replace(box, environment={**box.environment, **kernel_variables(summaries)})
        fits = fit_to_machine(box.project, summaries, device)
        if split_name(name)[1] is None and not (seeds and any(each.folds for each in summaries)):
            rerun(box, seeds, show)
        else:  # Fewer seeds in params.yaml would not cover the folds.
            rerun_only(box, [each.variant for each in summaries], seeds, show)

        def judge(each: Revision, committed: Stored, fix: str | None) -> Verification:
            summary, means = _read(box.project, Revision("the rerun", variant=each.variant), fix)
            fit = fits.get(each.variant, Adaptation())
            outcome = _judge(
                root,
                each,
                committed,
                (fit.as_committed(summary), means),
                seeds,
                limits,
                made,
                fit.other_draw,
            )
            departures = [] if fit.other_draw else _departures(root, each, committed[0], box.project, summary)
            return replace(outcome, exact=exact, departures=departures)

        whole = judge(revision, before, "Is the summarize stage frozen or missing?")
        variants = {each.variant: judge(each, committed, None) for each, committed in stored.items()}
    packages = changed_packages(root, revision, before[0])
    return replace(whole, stale=stale, borrowed=borrowed, variants=variants, packages=packages)


def committed_results(
    root: Path, name: str, seeds: Sequence[int] | None, tolerances: Mapping[str, float]
) -> tuple[Revision, Stored]:
    """Read the results of `name`, and check the options against them."""
    revision = resolve(root, name)
    if revision.commit is None:
        raise UserError("verify needs a commit or an experiment. Commit the workspace, or `dvc exp save` it.")
    stored = _read(root, revision, "Run `dvc repro`, and commit results/.")
    _check_options(stored[0], name, seeds or (), tolerances)
    return revision, stored


def changed_packages(root: Path, revision: Revision, summary: Summary) -> list[SettingChange]:
    changes = package_changes(root, Result(revision, summary))
    return [SettingChange(name, *versions) for name, versions in changes.items()]


def variant_results(root: Path, revision: Revision, checkout: Path) -> dict[Revision, Stored]:
    """A variant that has only params, or only results, is listed too. A name that picks one has no others."""
    if split_name(revision.name)[1] is not None:
        return {}
    stored = sorted(path.parent.name for path in (checkout / VARIANT_RESULTS).glob(f"*/{Path(SEEDS).name}"))
    variants = map(revision.select, dict.fromkeys([*variant_names(root, revision), *stored]))
    return {each: _read(root, each, None) for each in variants}


def _sound_outputs(checkout: Path, stale: Sequence[str]) -> list[str]:
    """List the outputs of the earlier stages, unless dvc.lock shows that one of those has changed."""
    made = internals.locked_outputs(internals.read_lock(checkout))
    return [] if stale else [*made, ".."]


def _judge(
    root: Path,
    revision: Revision,
    committed: Stored,
    new: Stored,
    seeds: Sequence[int] | None,
    limits: Tolerances,
    made: Sequence[str],
    other_draw: str | None,
) -> Verification:
    (before, old_means), (after, new_means) = committed, new
    checked = list(seeds or dict.fromkeys([*before.seeds, *after.seeds]))
    if seeds is not None:  # A subset has other means, so metrics.json must match the committed seeds.
        new_means = findings.flat_aggregates(aggregates(before))
    environment = findings.environment_changes(before, after)
    params = findings.changes(before.record.params, after.record.params) if before.record.params else []
    causes = find_causes(root, before, after, environment, params, made)
    limits = replace(limits, rounding=causes.only_rounding)
    weights = {(run.seed, run.weights) for run in before.record.runs}
    same_weights = [run.seed for run in after.record.runs if (run.seed, run.weights) in weights]
    if causes.edits or not (before.seeds and after.seeds):
        other_draw = None  # Chance is no excuse for an edit, or for results that are missing.
    if other_draw:
        # The rerun has other means, so metrics.json must match the committed seeds.
        new_means, exact = findings.flat_aggregates(aggregates(before)), Tolerances(rounding=False)
        moved = changed_means(before, after, replace(limits, rounding=True))
        differences = [*(moved or ()), *findings.changed_aggregates(old_means, new_means, before, exact)]
    else:
        moved = findings.changed_scores(before, after, checked, limits)
        differences = [*moved, *findings.changed_aggregates(old_means, new_means, before, limits)]
    return Verification(
        revision=revision.name,
        commit=str(revision.commit),
        seeds=checked,
        differences=[replace(each, file=result_path(each.file, revision.variant)) for each in differences],
        other_weights=[seed for seed in checked if seed not in same_weights],
        environment=environment,
        params=params,
        notes=_notes(before, checked, limits, causes),
        causes=causes,
        other_draw=other_draw,
        is_judged=moved is not None,
    )


def _read(root: Path, revision: Revision, fix: str | None) -> Stored:
    """Absent results are an error that ends in `fix`. With no fix, they are empty."""
    seeds, metrics, record = (read_file(root, revision, path) for path in (SEEDS, METRICS, RECORD))
    if seeds is None or metrics is None:
        if fix is None:
            return Summary((), {}, NO_RECORD, revision.variant), {}
        path = result_path(SEEDS if seeds is None else METRICS, revision.variant)
        raise UserError(f"There is no {path} in {revision.name}. {fix}")
    with parsing(result_path(METRICS, revision.variant), revision.name):
        means = findings.flat_aggregates(json.loads(metrics))
    return parse_summary(seeds, record, revision.name, revision.variant), means


def _check_options(summary: Summary, name: str, seeds: Sequence[int], limits: Mapping[str, float]) -> None:
    if unknown := [seed for seed in seeds if seed not in summary.seeds]:
        raise UserError(
            f"--seeds: {name} has no results for {seed_list(unknown)}. It has {seed_list(summary.seeds)}."
        )
    if unused := _unmatched(limits, summary):
        raise UserError(
            f"--tolerance: no metric matches {unused[0]!r}.{suggestion(unused[0], summary.scores)}"
        )


def _unmatched(patterns: Mapping[str, float], summary: Summary) -> list[str]:
    return [each for each in patterns if not any(matches(each, metric) for metric in summary.scores)]


def tolerances_in_params(root: Path, checkout: Path, show: Callable[[str], None]) -> Mapping[str, float]:
    """Read the workspace's tolerances, so that a user can set them for an old revision too."""
    try:
        return load_params(root / "params.yaml").verify.tolerances
    except UserError as error:
        show(f"Using the revision's own tolerances, since the workspace's cannot be read. {error}")
        return load_params(checkout / "params.yaml").verify.tolerances


def _departures(
    root: Path, revision: Revision, before: Summary, project: Path, after: Summary
) -> list[Departure]:
    content = read_file(root, revision, TRACE)
    traces = parse_traces(content, revision.name) if content else {}
    stored, found = RunFiles(root, Result(revision, before)), []
    for run in after.run_ids:
        if trace := traces.get(run.seed):
            history = project / run.train_folder / HISTORY
            found.append(findings.departure(run.seed, trace, stored.trained(run.seed).get(HISTORY), history))
    return [each for each in found if each]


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
    if unused := _unmatched(limits.params, before):
        notes.append(f"params.yaml: no metric matches {listing(unused)} under verify.tolerances.")
    return notes
