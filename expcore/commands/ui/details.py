"""Gathers what the live page shows of one run, and of a comparison."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from expcore.commands.ui.failing import tail
from expcore.commands.ui.rows import Row
from expcore.config.values import flatten
from expcore.errors import UserError
from expcore.evaluation.mistakes import worst_mistakes
from expcore.results.compare import compare_results, rank
from expcore.runs.folder import Files
from expcore.util.layout import LOG, PROVENANCE
from expcore.util.records import read_json
from expcore.util.text import Block, Heading, Table, format_duration, setting

_MOST_MISTAKES = 12


def run_details(row: Row, seed: int | None, trained: Files, evaluated: Files) -> dict[str, Any]:
    """Return one run's log, the names of its images, its mistakes, its provenance and its params."""
    log = tail(trained[LOG]) if LOG in trained else None
    for failure in row.failures:
        # Only training writes its error to the log, and not when it is killed.
        end_of_log = (log or "")[-len(failure.text) - 999 :]
        if failure.seed == seed and failure.stage and failure.message not in end_of_log:
            log = f"{log or ''}{failure.text or failure.message}"
    images = defaultdict(list)
    for name in sorted(images_of(trained, evaluated)):
        path = PurePosixPath(name)
        images[unquote(path.parent.name if path.stem.startswith("step-") else path.stem)].append(name)
    params = Table(["key", "value"], [[key, setting(value)] for key, value in row.params.items()])
    return {
        "log": log,
        "output": row.output and tail(row.output),
        "images": images,
        "mistakes": worst_mistakes(evaluated, _MOST_MISTAKES),
        "blocks": _blocks([*_provenance(trained), Heading("Params"), params]),
    }


def images_of(trained: Files, evaluated: Files) -> Files:
    return {
        f"{stage}/{name}": path
        for stage, files in {"train": trained, "eval": evaluated}.items()
        for name, path in files.items()
        if name.endswith(".png")
    }


def comparison(root: Path, names: Sequence[str], rows: Mapping[str, Row], *, anyway: bool) -> dict[str, Any]:
    """Compare the named rows with the first, and say which are left out. With too few, rank them all."""
    results, left_out = [], {}
    for name in names:
        if (row := rows.get(name)) is None:
            left_out[name] = "It no longer exists."
        elif row.result is None:
            left_out[name] = f"It has no results, and is marked {row.status}."
        elif row.result.stale and not anyway:
            left_out[name] = str(row.note)
        else:
            results.append(row.result)
    if len(results) > 1:
        blocks = compare_results(results, None, anyway=anyway)[1]
    else:
        blocks = ["Select two finished rows to compare them."]
        with suppress(UserError):  # There may be nothing to rank.
            blocks += rank(root, None, every_commit=False, anyway=anyway)[1]
    return {"compared": [result.name for result in results], "left_out": left_out, "blocks": _blocks(blocks)}


def _provenance(trained: Files) -> list[Block]:
    with suppress(KeyError, UserError):
        record = read_json(trained[PROVENANCE])
        facts = {key: record.get(key) for key in ("git", "host", "command", "steps", "best", "weights")}
        facts["time spent"] = format_duration(record.get("seconds", 0))
        facts["starts"] = ", ".join(
            f"{start['time'][:19]} at step {start['step']}" for start in record["starts"]
        )
        facts |= record.get("environment", {})
        rows = [[key, setting(value)] for key, value in flatten(facts).items() if value is not None]
        return [Heading("Provenance"), Table(["fact", "value"], rows)]
    return []


def _blocks(blocks: Iterable[Block]) -> list[dict[str, Any]]:
    return [
        {"kind": "paragraph", "text": block}
        if isinstance(block, str)
        else {"kind": type(block).__name__.lower(), **asdict(block)}
        for block in blocks
    ]
