"""Describes a revision's study as a graph: what builds on what, and the state of each configuration."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expcore.commands.ui.rows import Row
from expcore.config.params import parse_params
from expcore.errors import listing
from expcore.plan.project import Project
from expcore.results.revisions import Revision, split_name, written_params


def study_graph(root: Path, name: str, rows: Mapping[str, Row]) -> list[dict[str, Any]]:
    """List the configurations of the workspace or an experiment, with parents before their children."""
    own = [row for row in rows.values() if split_name(row.name)[0] == name]
    revision = Revision(name, next((row.commit for row in own if row.commit), None))
    base = Project(root, parse_params(written_params(root, revision), "params.yaml"))
    is_active = any(row.status == "running" for row in own)
    nodes: dict[str, dict[str, Any]] = {}
    for project in base.configurations:
        row = rows.get(revision.select(project.variant).name)
        status, note = (row.status, row.note) if row else ("not run", None)
        parents = {edge.parent: nodes[edge.parent] for edge in project.edges}
        lost = [parent for parent, node in parents.items() if node["status"] in ("failed", "blocked")]
        awaited = [
            parent for parent, node in parents.items() if node["status"] in ("running", "queued", "waiting")
        ]
        has_stopped = row is not None and any(run.status == "stopped" for run in row.runs.values())
        is_to_come = status in ("stale", "not run", "queued", "stopped") and not has_stopped
        if is_to_come and lost:
            status, note = "blocked", f"It cannot finish without {listing(lost)}."
        elif is_to_come and awaited:
            status, note = "waiting", f"It waits for {listing(awaited)}."
        elif is_to_come and is_active and not (row and row.runs):
            status, note = "waiting", "It waits for its turn."
        elif status == "stale" and row and row.result:
            note = listing(row.result.stale)
        nodes[project.variant] = {
            "variant": project.variant,
            "row": row.name if row else None,
            "status": status,
            "note": note,
            "parents": [edge._asdict() for edge in project.edges],
        }
    return list(nodes.values())
