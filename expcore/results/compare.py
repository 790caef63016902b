"""Lays out comparisons as tables and JSON: of named results, and of a ranking."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from expcore.config.variants import BASE
from expcore.dvc.internals import experiment_refs
from expcore.errors import UserError, listing
from expcore.results import revisions
from expcore.results.comparability import incomparable_splits, result_differences
from expcore.results.revisions import WORKSPACE, Result, Revision
from expcore.results.settings import differing_axes, differing_values
from expcore.results.staleness import load_current, require_current, stale_notes, with_staleness
from expcore.results.statistics import clipped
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
_TEST = ("difference", "95% interval", "p", "adjusted p", "verdict")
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
    """Compare the later results with the first, and return the JSON and the document."""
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
        require_current([result for result in found if not result.revision.baseline])
        notes += [f"{note} They are left out." for note in stale_notes(found)]
        if not (found := [result for result in found if not result.stale]):
            raise UserError(notes[-1])
    name = _default_metric(found) if metric is None else known_metric(metric, found)
    goals = Counter(goal for result in found if (goal := result.summary.goal(name)))
    goal = goals.most_common(1)[0][0] if goals else ""
    if not goal:
        notes.append(f"{name} is not in Task.goals, so the highest comes first, which may be the worst.")

    def place(result: Result) -> tuple[bool, float]:
        mean = result.summary.estimate(name).mean
        return mean is None, (1 if goal == "min" else -1) * (mean or 0.0)

    order = sorted(found, key=place)
    base = found[0] if found[0].revision is head else order[0]
    unranked = {
        result.name for result in order if name.partition("/")[0] in incomparable_splits(base, result)
    }
    order.sort(key=lambda result: result.name in unranked)
    others = [result for result in order if result is not base]
    compared = compare(base, others, anyway=anyway, base_is_best=base.revision is not head)
    notes += warnings(base, others, anyway=anyway)
    rows = [row for own in compared.values() for row in own if row.metric == name]
    direction = {"min": ", lowest first", "max": ", highest first"}.get(goal, "")
    blocks: list[Block] = [
        *(f"Warning: {note}" for note in notes),
        Heading(f"{counted(len(order), 'result')} by {name}{direction}, against {base.name}"),
        _ranking_table(base, order, name, {row.name: row for row in rows}, unranked),
        *footnotes(rows, by_name=True, corrected_over="candidates" if base.revision is head else "pairs"),
    ]
    ranking = [
        {
            "name": result.name,
            "commit": result.revision.commit,
            **vars(result.summary.estimate(name)),
            "comparable": result.name not in unranked,
        }
        for result in order
    ]
    return {**_json(base, others, compared, notes), "ranked_by": name, "ranking": ranking}, blocks


def _results_to_rank(root: Path, head: Revision, every_commit: bool) -> tuple[list[Result], list[str]]:
    """Load HEAD, its variants and the experiments, with those variants that an experiment has changed."""
    study = revisions.with_variants(root, head)
    experiments = _experiments_to_rank(root, head, every_commit, required=len(study) == 1)
    files = revisions.read_files(root, experiments, "params.yaml")
    variants = [
        variant
        for experiment, params in zip(experiments, files, strict=True)
        if re.search(rb"(?m)^variants:(?! *\{\})", params or b"")
        for variant in revisions.with_variants(root, experiment)[1:]
    ]
    found, notes = revisions.load_all(root, [*study, *experiments, *variants])
    heads = [result.summary for result in found if result.revision in study]
    return [
        result for result in found if result.revision not in variants or result.summary not in heads
    ], notes


def _experiments_to_rank(root: Path, head: Revision, every_commit: bool, *, required: bool) -> list[Revision]:
    known = [Revision(*ref) for ref in experiment_refs(root)]
    chosen = [revision for revision in known if every_commit or revision.baseline == head.commit]
    if required and not chosen:
        fix = "Add --all for those of other commits." if known else "Run some with `dvc exp run`."
        raise UserError(f"There are no experiments on HEAD to rank. {fix}")
    uses = Counter(revision.name for revision in chosen)
    return [
        revision
        if uses[revision.name] == 1
        else replace(revision, name=f"{revision.name} ({str(revision.commit)[:7]})")
        for revision in chosen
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
        "axes": {other.name: differing_axes([base, other]) for other in others},
        "params": {other.name: differing_values([base, other], unknown=None) for other in others},
        "differences": {other.name: list(map(vars, result_differences(base, other))) for other in others},
        "stale": {result.name: result.stale for result in (base, *others) if result.stale},
        "warnings": notes,
    }


def params_table(results: Sequence[Result]) -> Table:
    rows = [[key, *map(setting, values)] for key, values in _differing_settings(results)]
    return Table(["param", *(result.name for result in results)], rows)


def _differing_settings(results: Sequence[Result]) -> list[tuple[str, list[Any]]]:
    return [*differing_axes(results).items(), *differing_values(results).items()]


def differences_table(base: Result, other: Result) -> Table:
    rows = [
        [f"{found.kind}: {found.name}", *found.shown(ABSENT)] for found in result_differences(base, other)
    ]
    return Table(["other difference", base.name, other.name], rows)


def _same_weights(base: Result, other: Result) -> bool:
    before, after = ({(run.seed, run.weights) for run in side.summary.record.runs} for side in (base, other))
    return bool(before) and before == after


def cells_of(result: Result, metric: str, row: MetricComparison | None) -> dict[str, str]:
    """Map each column that a table can have to its text, for one result's metric and its comparison."""
    estimate = result.summary.estimate(metric)
    cells = {
        "name": result.name,
        "metric": metric,
        "seeds": str(len(result.summary.seeds)),
        "mean": number(estimate.mean),
        "std": number(estimate.std),
    }
    if row is None:
        return cells
    advice = f" (needs about {row.seeds_needed} seeds)" if row.seeds_needed else ""
    return cells | {
        "difference": number(row.difference, "+"),
        "95% interval": interval(clipped(row.ci95, (-row.widest, row.widest)), "+"),
        "p": ABSENT if row.p is None else f"{row.p:.2g}",
        "adjusted p": ABSENT if row.p_adjusted is None else f"{row.p_adjusted:.2g}",
        "verdict": row.verdict + advice if row.comparable else "not comparable",
    }


def table_of(lines: Iterable[Mapping[str, str]], columns: Sequence[str], **titles: str) -> Table:
    """Lay out the chosen columns of lines from `cells_of`. `titles` renames some. An absent cell is blank."""
    rows = [[line.get(column, "") for column in columns] for line in lines]
    return Table([titles.get(column, column) for column in columns], rows)


def comparison_table(base: Result, other: Result, rows: Sequence[MetricComparison]) -> Table:
    lines = [
        cells_of(other, row.metric, row) | {"base": cells_of(base, row.metric, None)["mean"]} for row in rows
    ]
    return table_of(lines, ["metric", "base", "mean", *_TEST], base=base.name, mean=other.name)


def _ranking_table(
    base: Result,
    order: Sequence[Result],
    metric: str,
    compared: Mapping[str, MetricComparison],
    unranked: Container[str],
) -> Table:
    lines = []
    for place, result in enumerate(order, 1):
        line = cells_of(result, metric, compared.get(result.name))
        line.setdefault("verdict", "base" if result is base else ABSENT)
        line["rank"] = ABSENT if line["mean"] == ABSENT or result.name in unranked else str(place)
        params = _differing_settings([base, result])
        line["params"] = ", ".join(f"{key}={brief(new)}" for key, (_, new) in params)
        line["other differences"] = ", ".join(
            found.name if found.kind in _NAMED else f"{found.name} {found.kind}"
            for found in result_differences(base, result)
        )
        lines.append(line)
    last = ["other differences"] if any(line["other differences"] for line in lines) else []
    table = table_of(lines, ["rank", "name", "seeds", "mean", "std", *_TEST, "params", *last])
    return replace(table, optional=_LEAST_NEEDED)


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
