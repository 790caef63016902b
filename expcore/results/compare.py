"""Does the work of `expcore compare`, and lays out its comparisons and rankings as JSON and as text."""

import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from expcore.config.variants import BASE
from expcore.dvc.internals import experiment_refs
from expcore.errors import UserError, listing
from expcore.results import revisions
from expcore.results.comparability import (
    RecordDifference,
    comparability_warnings,
    differing_params,
    incomparable_splits,
    record_differences,
)
from expcore.results.revisions import WORKSPACE, Result, Revision
from expcore.results.staleness import load_current, require_current, stale_notes, with_staleness
from expcore.results.summary import Summary, score_caveats, training_caveats
from expcore.results.verdicts import (
    MetricComparison,
    all_metrics,
    compare,
    describe_test,
    known_metric,
    warnings,
)
from expcore.util.text import ABSENT, Block, Heading, Table, brief, counted, interval, number, setting

FORMAT = 1
_COLUMNS = ("difference", "95% interval", "p", "adjusted p", "verdict")
_LEAST_NEEDED = ("p", "95% interval", "seeds", "adjusted p", "difference")
# A name alone says what these are.
_NAMED = ("input", "evaluation input", "module", "package", "variable", "environment")


def compare_named(
    root: Path, names: Sequence[str], metric: str | None, *, anyway: bool = False
) -> tuple[dict[str, Any], list[Block]]:
    """Compare the later names, or else the workspace, with the first. `metric` narrows only the text."""
    if len(names) == 1:
        names = [names[0], Revision(WORKSPACE).select(revisions.split_name(names[0])[1] or BASE).name]
    return compare_results(load_current(root, names, anyway=anyway), metric, anyway=anyway)


def compare_results(
    results: Sequence[Result], metric: str | None, *, anyway: bool = False
) -> tuple[dict[str, Any], list[Block]]:
    base, *rest = results
    others = rest or [base]
    only = metric and known_metric(metric, [base, *others])
    compared = compare(base, others, anyway=anyway)
    notes = warnings(base, others, anyway=anyway)
    blocks: list[Block] = [f"Warning: {note}" for note in notes]
    for other in others:
        params = params_table([base, other])
        blocks += [Heading(f"{other.name} against {base.name}"), params if params.rows else "Same params."]
        if (differences := differences_table(base, other)).rows:
            blocks.append(differences)
        if _same_weights(base, other):
            blocks.append("The weights are the same, so any difference comes from the evaluation.")
        if rows := [row for row in compared[other.name] if not only or row.metric == only]:
            blocks += [comparison_table(base, other, rows), *footnotes(rows)]
        else:
            blocks.append("Neither has a metric to compare.")
    return _json(base, others, compared, notes), blocks


def rank(
    root: Path, metric: str | None, *, every_commit: bool, anyway: bool = False
) -> tuple[dict[str, Any], list[Block]]:
    """Rank HEAD and its experiments, best first. The base is HEAD, or the best if HEAD has no results."""
    head = revisions.resolve(root, "HEAD")
    found, notes = _results_to_rank(root, head, every_commit)
    if not found:
        raise UserError(notes[-1])
    found = with_staleness(root, found)
    if not anyway:
        require_current([each for each in found if not each.revision.baseline])
        notes += [f"{note} They are left out." for note in stale_notes(found)]
        if not (found := [each for each in found if not each.stale]):
            raise UserError(notes[-1])
    name = _default_metric(found) if metric is None else known_metric(metric, found)
    goals = Counter(goal for each in found if (goal := each.summary.goal(name)))
    goal = max(goals, key=lambda each: goals[each], default="")
    if not goal:
        notes.append(f"{name} is not in Task.goals, so the highest comes first, which may be the worst.")

    def place(result: Result) -> tuple[bool, float]:
        mean = result.summary.estimate(name).mean
        return mean is None, (1 if goal == "min" else -1) * (mean or 0.0)

    order = sorted(found, key=place)
    base = found[0] if found[0].revision is head else order[0]
    unranked = {each.name for each in order if name.partition("/")[0] in incomparable_splits(base, each)}
    order.sort(key=lambda each: each.name in unranked)
    others = [each for each in order if each is not base]
    compared = compare(base, others, anyway=anyway, base_is_best=base.revision is not head)
    notes += warnings(base, others, anyway=anyway)
    rows = [row for each in compared.values() for row in each if row.metric == name]
    direction = {"min": ", lowest first", "max": ", highest first"}.get(goal, "")
    blocks: list[Block] = [
        *(f"Warning: {note}" for note in notes),
        Heading(f"{counted(len(order), 'result')} by {name}{direction}, against {base.name}"),
        _ranking_table(base, order, name, {row.name: row for row in rows}, unranked),
        *footnotes(rows, by_name=True, corrected_over="candidates" if base.revision is head else "pairs"),
    ]
    ranking = [
        {
            "name": each.name,
            "commit": each.revision.commit,
            **vars(each.summary.estimate(name)),
            "comparable": each.name not in unranked,
        }
        for each in order
    ]
    return {**_json(base, others, compared, notes), "ranked_by": name, "ranking": ranking}, blocks


def _results_to_rank(root: Path, head: Revision, every_commit: bool) -> tuple[list[Result], list[str]]:
    """An experiment's variant is left out where the experiment has not changed it."""
    study = revisions.with_variants(root, head)
    experiments = _experiments_to_rank(root, head, every_commit, required=len(study) == 1)
    files = revisions.read_files(root, experiments, "params.yaml")
    variants = [
        variant
        for each, params in zip(experiments, files, strict=True)
        if re.search(rb"(?m)^variants:(?! *\{\})", params or b"")
        for variant in revisions.with_variants(root, each)[1:]
    ]
    found, notes = revisions.load_all(root, [*study, *experiments, *variants])
    heads = [each.summary for each in found if each.revision in study]
    return [each for each in found if each.revision not in variants or each.summary not in heads], notes


def _experiments_to_rank(root: Path, head: Revision, every_commit: bool, *, required: bool) -> list[Revision]:
    known = [Revision(*each) for each in experiment_refs(root)]
    chosen = [each for each in known if every_commit or each.baseline == head.commit]
    if required and not chosen:
        fix = "Add --all for those of other commits." if known else "Run some with `dvc exp run`."
        raise UserError(f"There are no experiments on HEAD to rank. {fix}")
    uses = Counter(each.name for each in chosen)
    return [
        each if uses[each.name] == 1 else replace(each, name=f"{each.name} ({str(each.commit)[:7]})")
        for each in chosen
    ]


def _default_metric(found: Sequence[Result]) -> str:
    summary = found[0].summary
    validation = [metric for metric in all_metrics(found) if metric.startswith("val/")]
    if not validation:
        raise UserError(
            "There are no validation metrics to rank by, and choosing by test metrics inflates them. "
            "Add a validation set, or name a metric with --metric."
        )
    monitor = summary.record.params.get("train.monitor")
    return min(validation, key=lambda metric: (metric != monitor, summary.goal(metric) is None))


def _json(
    base: Result,
    others: Sequence[Result],
    compared: Mapping[str, Sequence[MetricComparison]],
    notes: Sequence[str],
) -> dict[str, Any]:
    return {
        "comparisons": [row.to_dict() for rows in compared.values() for row in rows],
        "format": FORMAT,
        "base": base.name,
        "params": {other.name: differing_params([base, other]) for other in others},
        "differences": {other.name: list(map(vars, _differences(base, other))) for other in others},
        "stale": {each.name: each.stale for each in (base, *others) if each.stale},
        "warnings": notes,
    }


def params_table(results: Sequence[Result]) -> Table:
    rows = [[key, *map(setting, values)] for key, values in differing_params(results).items()]
    return Table(["param", *(each.name for each in results)], rows)


def differences_table(base: Result, other: Result) -> Table:
    rows = []
    for each in _differences(base, other):
        cells = [_shown(value, is_digest=each.is_digest) for value in (each.base, each.other)]
        rows.append([f"{each.kind}: {each.name}", *cells])
    return Table(["other difference", base.name, other.name], rows)


def _differences(base: Result, other: Result) -> list[RecordDifference]:
    return record_differences(base.summary.record, other.summary.record)


def _shown(value: Any, *, is_digest: bool) -> str:
    values = value if isinstance(value, list) else [value]
    return ", ".join(ABSENT if each is None else setting(each)[: 8 if is_digest else None] for each in values)


def _same_weights(base: Result, other: Result) -> bool:
    before, after = ({(run.seed, run.weights) for run in side.summary.record.runs} for side in (base, other))
    return bool(before) and before == after


def comparison_table(base: Result, other: Result, rows: Sequence[MetricComparison]) -> Table:
    cells = [
        [
            row.metric,
            *(number(side.summary.estimate(row.metric).mean) for side in (base, other)),
            *_cells(row),
        ]
        for row in rows
    ]
    return Table(["metric", base.name, other.name, *_COLUMNS], cells)


def _ranking_table(
    base: Result,
    order: Sequence[Result],
    metric: str,
    compared: Mapping[str, MetricComparison],
    unranked: Container[str],
) -> Table:
    rows = []
    for place, each in enumerate(order, 1):
        own = each.summary.estimate(metric)
        numbers = [str(len(each.summary.seeds)), number(own.mean), number(own.std)]
        blank = ["", "", "", "", "base" if each is base else ABSENT]
        judged = _cells(compared[each.name]) if each.name in compared else blank
        params = [f"{key}={brief(new)}" for key, (_, new) in differing_params([base, each]).items()]
        more = [
            one.name if one.kind in _NAMED else f"{one.name} {one.kind}" for one in _differences(base, each)
        ]
        ranked = own.mean is not None and each.name not in unranked
        rows.append(
            [
                str(place) if ranked else ABSENT,
                each.name,
                *numbers,
                *judged,
                ", ".join(params),
                ", ".join(more),
            ]
        )
    header = ["rank", "name", "seeds", "mean", "std", *_COLUMNS, "params", "other differences"]
    width = len(header) - (not any(row[-1] for row in rows))
    return Table(header[:width], [row[:width] for row in rows], optional=_LEAST_NEEDED)


def _cells(row: MetricComparison) -> list[str]:
    p_values = (ABSENT if p is None else f"{p:.2g}" for p in (row.p, row.p_adjusted))
    return [number(row.difference, "+"), interval(row.shown(row.ci95), "+"), *p_values, verdict_cell(row)]


def verdict_cell(row: MetricComparison) -> str:
    advice = f" (needs about {row.seeds_needed} seeds)" if row.seeds_needed else ""
    return row.verdict + advice if row.comparable else "not comparable"


def footnotes(
    rows: Sequence[MetricComparison], *, by_name: bool = False, corrected_over: str = "candidates"
) -> list[str]:
    """List once each note that the table does not already give, and then name the test."""
    subjects: dict[str, list[str]] = {}
    for row in rows:
        if row.note and not (row.seeds_needed and row.goal):
            subjects.setdefault(row.note, []).append(row.name if by_name else row.metric)
    notes = [f"{listing(dict.fromkeys(names), 10)}: {note}" for note, names in subjects.items()]
    return [*notes, describe_test(rows, corrected_over)]


def study_blocks(summary: Summary, variants: Sequence[Summary]) -> list[Block]:
    if not variants:
        return []
    base, *others = (
        Result(Revision(each.variant, variant=each.variant), each) for each in (summary, *variants)
    )
    compared = compare(base, others)
    rows = {(row.name, row.metric): row for each in compared.values() for row in each}
    blocks: list[Block] = []
    for metric in all_metrics([base, *others]):
        cells = []
        for each in (base, *others):
            estimate, row = each.summary.estimate(metric), rows.get((each.name, metric))
            judged = ["", "", ""]
            if row is not None and not row.comparable:
                judged[2] = verdict_cell(row)
            elif row is not None:
                judged = [number(row.difference, "+"), interval(row.shown(row.ci95), "+"), verdict_cell(row)]
            cells.append([each.name, number(estimate.mean), number(estimate.std), *judged])
        header = ["variant", "mean", "std", "difference", "95% interval", "verdict"]
        blocks += [Heading(f"Variants: {metric}"), Table(header, cells)]
    caveats = [
        f"{each.name}: {note}"
        for each in others
        for note in score_caveats(each.summary) + training_caveats(each.summary)
        if note not in score_caveats(summary) + training_caveats(summary)
    ]
    # The warnings already name each variant that was scored on other examples.
    unlike = {each.name: incomparable_splits(base, each) for each in others}
    explained = [row for row in rows.values() if row.metric.partition("/")[0] not in unlike[row.name]]
    return [*blocks, *comparability_warnings(base, others), *caveats, *footnotes(explained, by_name=True)]
