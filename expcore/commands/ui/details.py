"""Gives the live page one run's log, images, mistakes and provenance, and the comparison of two results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from expcore.commands.ui.catalog import Catalog
from expcore.commands.ui.table_rows import Row
from expcore.config.values import flatten
from expcore.errors import UserError
from expcore.results.compare.command import compare_results
from expcore.results.report.mistakes import worst_mistakes
from expcore.results.run_files import Files
from expcore.results.staleness import require_current
from expcore.util.layout import LOG, PROVENANCE
from expcore.util.records import read_json
from expcore.util.secrets import redact
from expcore.util.text import Block, Heading, Table, format_duration, setting

_LOG_BYTES = 2**16


def run_details(catalog: Catalog, row: Row, seed: int) -> dict[str, Any]:
    trained, evaluated = catalog.files(row, seed), catalog.files(row, seed, evaluated=True)
    log = trained.get(LOG) or row.output
    images = defaultdict(list)
    for name in sorted(_images(catalog, row, seed)):
        path = PurePosixPath(name)
        images[unquote(path.parent.name if path.stem.startswith("step-") else path.stem)].append(name)
    mistakes: list[Block] = []
    for split, table in worst_mistakes(evaluated).items():
        mistakes += [Heading(f"Worst examples of {split}"), table]
    params = Table(["key", "value"], [[key, setting(value)] for key, value in row.params.items()])
    return {
        "log": _tail(log) if log else None,
        "images": images,
        "blocks": _blocks([*mistakes, *_provenance(trained), Heading("Params"), params]),
    }


def image(catalog: Catalog, row: Row, seed: int, name: str) -> bytes:
    if (path := _images(catalog, row, seed).get(name)) is None:
        raise UserError("That run has no such image.")
    return path.read_bytes()


def comparison(catalog: Catalog, rows: Sequence[Row]) -> list[dict[str, Any]]:
    results = [row.result for row in rows if row.result]
    if len(results) < 2:
        raise UserError("Select two finished rows to compare them. The first is the base.")
    if not catalog.anyway:
        require_current(results)
    return _blocks(compare_results(results, None, anyway=catalog.anyway)[1])


def _images(catalog: Catalog, row: Row, seed: int) -> Files:
    stages = {"train": catalog.files(row, seed), "eval": catalog.files(row, seed, evaluated=True)}
    return {
        f"{stage}/{name}": path
        for stage, files in stages.items()
        for name, path in files.items()
        if name.endswith(".png")
    }


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        start = file.seek(max(0, path.stat().st_size - _LOG_BYTES))
        text = file.read().decode(errors="replace")
    return redact(text.partition("\n")[2] if start else text)


def _provenance(trained: Files) -> list[Block]:
    with suppress(KeyError, UserError):
        record = read_json(trained[PROVENANCE])
        facts = {key: record.get(key) for key in ("git", "host", "command", "steps", "best", "weights")}
        facts["time spent"] = format_duration(record.get("seconds", 0))
        facts["starts"] = ", ".join(
            f"{each['time'][:19]} at step {each['step']}" for each in record["starts"]
        )
        facts |= record.get("environment", {})
        rows = [[key, setting(value)] for key, value in flatten(facts).items() if value is not None]
        return [Heading("Provenance"), Table(["fact", "value"], rows)]
    return []


def _blocks(blocks: Iterable[Block]) -> list[dict[str, Any]]:
    return [
        {"kind": "paragraph", "text": each}
        if isinstance(each, str)
        else {"kind": type(each).__name__.lower(), **asdict(each)}
        for each in blocks
    ]
