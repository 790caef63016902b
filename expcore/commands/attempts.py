"""`expcore attempts` lists the work in progress, and `expcore clean` removes it."""

import time
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from expcore.commands.cancel import queued_attempts
from expcore.errors import UserError, listing, suggestion
from expcore.launch.slurm_queue import tidy
from expcore.plan.attempts import Attempt, Busy, all_attempts, attempt_records, remove_leftovers
from expcore.plan.failures import forget_failures
from expcore.plan.project import known_variants
from expcore.plan.run_id import WORKSPACE, RunId, RunName
from expcore.runs.metadata import Provenance, RunStatus
from expcore.util.layout import LOG
from expcore.util.records import to_json
from expcore.util.text import Table, as_text, format_duration

Row = dict[str, Any]


def list_attempts(name: str | None, *, as_json: bool) -> str:
    """Describe every attempt, or those with this name and their logs."""
    rows = _rows(_find(name) if name else all_attempts())
    if as_json:
        return to_json(list(rows.values()))
    text = _table(rows.values()) if rows else "There are no attempts."
    logs = [attempt.folder / LOG for attempt in rows if name and (attempt.folder / LOG).exists()]
    return text + "\n" + "".join(f"\n{log}:\n{log.read_text('utf-8', 'replace')}" for log in logs)


def clean(
    names: Sequence[str], *, dry_run: bool, confirm: Callable[[], bool], say: Callable[[str], None]
) -> None:
    """Remove the named idle attempts, or all. One that is finished and unrecorded needs its own name."""
    rows = _rows([attempt for name in names for attempt in _find(name)] if names else all_attempts())
    singled_out = [find_attempt(name) for name in names if not _named_attempts(name)]
    idle = {}
    for attempt, row in rows.items():
        if row["status"] in ("running", "queued"):
            say(f"Leaving {attempt.name}, which is {row['status']}.")
        elif (
            row["status"] == "finished" and attempt not in singled_out and not attempt.is_recorded(Path.cwd())
        ):
            say(f"Leaving {attempt.name}, which is finished and not yet recorded. Name it to remove it.")
        else:
            idle[attempt] = row
    if not dry_run:
        remove_leftovers()
        tidy(failures_too=True)
        if not names:
            forget_failures()
    if not idle:
        say("There is nothing to remove.")
        return
    total = _size(sum(row["size"] for row in idle.values()))
    say(f"To remove, with their checkpoints ({total}):\n{_table(idle.values())}")
    for attempt in idle:
        if children := _children(attempt, idle):
            say(f"{listing(children)} will start again, unless {attempt.name} is retrained to these weights.")
    if dry_run:
        return
    if not confirm():
        say("\nNothing was removed. --yes removes without asking.")
        return
    for attempt, row in idle.items():
        try:
            with attempt.held(0):
                if attempt.updated != row["updated"]:
                    raise Busy
                attempt.discard()
        except Busy:
            say(f"Leaving {attempt.name}, which has been used since it was listed.")
        else:
            say(f"Removed {attempt.name}.")


def find_attempt(name: str) -> Attempt:
    """Find an attempt by its own name, or by a start of that which is too long to be taken for a seed."""
    attempts = all_attempts()
    matches = [attempt for attempt in attempts if len(name) >= 4 and attempt.name.startswith(name)]
    matches = [attempt for attempt in matches if attempt.name == name] or matches
    if len(matches) != 1:
        names = [attempt.name for attempt in matches or attempts]
        problem = "names several attempts" if matches else "is no attempt, and no run that has one"
        raise UserError(f"{name} {problem}.{suggestion(name, names)} `expcore attempts` lists them.")
    return matches[0]


def _named_attempts(name: str) -> list[Attempt]:
    """List the attempts of an experiment, a variant or a run. A bare `wide-0` is the workspace's own."""
    records = attempt_records()
    variants = known_variants(record.run for record in records.values())
    named = RunName.parse(name, variants, {record.experiment for record in records.values()})
    is_own = named.revision in (None, WORKSPACE)
    return [
        attempt
        for attempt, record in records.items()
        if named.includes(record.run)
        and (not record.ran_in_copy if is_own else record.experiment == named.revision)
    ]


def _find(name: str) -> list[Attempt]:
    return _named_attempts(name) or [find_attempt(name)]


def _children(parent: Attempt, without: Container[Attempt]) -> list[str]:
    """Name the attempts that build on a finished one which DVC has not recorded."""
    if not parent.finished or parent.is_recorded(Path.cwd()):
        return []
    weights = Provenance.read(parent.folder).weights
    return [
        attempt.name
        for attempt in all_attempts()
        if attempt not in without
        and (provenance := Provenance.find(attempt.folder))
        and any(used.weights == weights for used in provenance.parents.values())
    ]


def _rows(attempts: Iterable[Attempt]) -> dict[Attempt, Row]:
    rows, queued = {}, queued_attempts()
    for attempt in attempts:
        with suppress(UserError):  # It may have finished, and been removed, since it was listed.
            record, stored = attempt.record, RunStatus.read(attempt.folder)
            if attempt.live:
                status = "running"
            elif attempt.name in queued:
                status = "queued"
            else:
                status = "killed" if stored.status == "running" else stored.status
            error = stored.error if status in ("failed", "stopped") else None
            names = {"experiment": record.experiment, "seed": record.seed, "variant": record.variant}
            progress = {"step": attempt.step, "updated": attempt.updated, "size": attempt.size}
            rows[attempt] = {"name": attempt.name, **names, "status": status, **progress}
            rows[attempt] |= {"error": error, "job": record.job}
    return rows


def _table(rows: Iterable[Row]) -> str:
    cells = []
    for row in rows:
        run = str(RunId.from_record(row["variant"], row["seed"]))
        age = format_duration(max(0, round(time.time() - row["updated"])))
        plain = [row["name"], row["experiment"] or "-", run, row["status"], str(row["step"])]
        cells.append([*plain, age, _size(row["size"]), row["error"] or ""])
    header = ["attempt", "experiment", "run", "status", "step", "age", "size", "error"]
    return as_text([Table(header, cells)])


def _size(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:.1f} {name}"
