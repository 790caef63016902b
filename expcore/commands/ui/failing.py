"""Marks rows as failed, by the stages' own notes, or else by the output of DVC's queue."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from expcore.commands.ui.rows import Row
from expcore.config.variants import BASE
from expcore.dvc.queue import last_words
from expcore.plan.failures import Failure, noted_params
from expcore.results.revisions import WORKSPACE, Revision, split_name
from expcore.util.secrets import redact

_LOG_BYTES = 2**16

Rows = dict[str, Row]


def add_noted(root: Path, rows: Rows, notes: Sequence[Failure], trials: Mapping[str, str]) -> None:
    """Give each note to its row, or make one. `trials` maps a trial to the row of what it searches over."""
    written = noted_params(root) if notes else {}
    for note in notes:
        variant = note.variant or BASE
        name = Revision(note.experiment or WORKSPACE).select(variant).name
        row = rows.get(name := trials.get(name, name) if note.seed is None else name)
        if row and row.result and row.commit:  # An experiment of this name has succeeded.
            if note.time < (row.updated or 0) + 1:
                continue
            row = rows.get(name := f"{name}@2")
        is_edited_since = note.experiment is None and note.params != written
        if is_edited_since and (note.seed is None or (row and row.status == "finished")):
            continue
        if row and _is_starting(row):  # DVC's queue is trying that name again.
            continue
        if row is None or (note.experiment is None and note.seed is None and row.result):
            row = Row.planned(name, "failed", note.params, variant)
        rows[name] = _with_failure(row, note)


def add_queue_failure(rows: Rows, queued: Row) -> None:
    """Explain a failed experiment of the queue by DVC's output, if none of its stages has."""
    assert queued.output is not None
    own = [row for name, row in rows.items() if split_name(name)[0] == queued.name]
    if any(row.result or row.output or (row.updated or 0) > (queued.updated or 0) + 1 for row in own):
        return  # That name has been run again.
    for row in own:
        rows[row.name] = replace(row, output=queued.output, commit=queued.commit)
    if not any(row.failures or row.note for row in own):
        stage, message = last_words(queued.output, tail(queued.output) or "")
        failure = Failure(stage=stage, message=message, time=queued.updated or 0)
        rows[queued.name] = _with_failure(rows.get(queued.name, queued), failure)


def stop_the_rest(rows: Rows) -> None:
    """Say why the other rows of a failed experiment get no results, once nothing of it runs."""
    failed = {split_name(name)[0]: name for name, row in rows.items() if row.status == "failed"}
    for row in rows.values():
        if row.is_live or any(run.status == "queued" for run in row.runs.values()):
            failed.pop(split_name(row.name)[0], None)
    for name, row in rows.items():
        is_left = row.status in ("trained", "queued", "running") and not _is_starting(row)
        if is_left and (other := failed.get(split_name(name)[0])):
            note = f"It has no results, since {other} has failed."
            rows[name] = replace(row, status="trained" if row.status == "trained" else "stopped", note=note)


def tail(path: Path) -> str | None:
    """Return the last whole lines of a log, or None if there is none."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.seek(max(0, path.stat().st_size - _LOG_BYTES))
        text = file.read().decode(errors="replace")
    return redact(text.partition("\n")[2] if start else text)


def _is_starting(row: Row) -> bool:
    return row.commit is not None and row.status in ("queued", "running") and not row.runs


def _with_failure(row: Row, failure: Failure) -> Row:
    """Add a failure, in place of what the row knew of it from elsewhere."""
    others = [known for known in row.failures if known.stage and known.seed != failure.seed]
    return replace(
        row,
        status="running" if row.is_live else "failed",
        failures=sorted([*others, failure], key=lambda known: known.seed or 0),
        seeds=list(dict.fromkeys([*row.seeds, *([] if failure.seed is None else [failure.seed])])),
        updated=max(row.updated or 0, failure.time) or None,
    )
