"""Checks that committed results belong to the committed params, code and data, and to each other."""

from collections.abc import Sequence
from pathlib import Path

from expcore.commands.verify import findings
from expcore.commands.verify.verification import Stored
from expcore.errors import listing
from expcore.plan.project import Project
from expcore.plan.run_id import result_path
from expcore.results.staleness import input_changes
from expcore.results.summary import METRICS, RECORD, SEEDS
from expcore.results.writing import aggregates
from expcore.util.text import seed_list


def record_problems(root: Path, project: Project, stored: Stored, absent: Sequence[str]) -> list[str]:
    """`project` is the checkout, which has empty stand-ins for the `absent` dependencies."""
    summary, means = stored
    seeds_file, metrics_file, record_file = (
        result_path(each, project.variant) for each in (SEEDS, METRICS, RECORD)
    )
    if not summary.record.runs:
        return [f"{record_file if summary.seeds else seeds_file} is not committed."]
    record, problems = summary.record, []
    if changed := input_changes(project, summary, absent, root):
        problems.append(
            f"{record_file} was made from other inputs ({listing(changed)}). Run `dvc repro`, and commit."
        )
    if set(summary.seeds) != {run.seed for run in record.runs}:
        problems.append(f"{seeds_file} has {seed_list(summary.seeds)}, which are not those of its record.")
    expected, exact = findings.flat_aggregates(aggregates(summary)), findings.Tolerances(rounding=False)
    if wrong := [
        each.metric
        for each in findings.changed_aggregates(means, expected, summary, exact)
        if not each.within
    ]:
        problems.append(
            f"{metrics_file} does not follow from {seeds_file} ({listing(dict.fromkeys(wrong))})."
        )
    return problems
