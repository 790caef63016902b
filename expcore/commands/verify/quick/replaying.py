"""Trains a run's first steps again, on its real schedule, and holds them to the committed trace."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from expcore.commands.verify import findings
from expcore.commands.verify.machine import Adaptation
from expcore.commands.verify.quick.outcome import QuickOutcome
from expcore.commands.verify.sandbox import Sandbox
from expcore.config.values import flatten
from expcore.errors import UserError, listing
from expcore.launch.step_limit import REPLAY
from expcore.plan.run_id import TRAIN, RunId
from expcore.results.summary import SeedRecord
from expcore.runs.metadata import Provenance, RunStatus
from expcore.util.history import TracePoint
from expcore.util.layout import HISTORY, history_lines

_MOST_COLUMNS = 10_000


def replay(
    box: Sandbox,
    run: RunId,
    recorded: SeedRecord,
    trace: Sequence[TracePoint],
    fit: Adaptation,
    steps: int,
    outcome: QuickOutcome,
) -> None:
    what = f"the first steps of run {run}"
    obstacles = {
        f"a rerun draws other random numbers ({fit.other_draw})": fit.other_draw,
        "its weights came from more than one version of the inputs": recorded.adopted,
        "its loop took no steps from the run": not recorded.steps,
        "it has no trace": not trace,
    }
    if obstacle := next((text for text, holds in obstacles.items() if holds), None):
        outcome.not_checked.append(f"{what}, since {obstacle}")
        return
    last = max([trace[0].step, *(point.step for point in trace if point.step <= steps)])
    folder = _train(replace(box, environment={**box.environment, REPLAY: f"{trace[0].step} {last}"}), run)
    reached = RunStatus.read(folder).step
    marks = [point for point in trace if point.step <= min(last, reached)] or trace[:1]
    departed = _first_departure(marks, list(history_lines(folder / HISTORY)))
    if departed is None:
        outcome.replayed = True
        outcome.checked.append(f"steps 1 to {marks[-1].step} of {recorded.steps} of run {run}, bit for bit")
    elif causes := _other_arithmetic(recorded, Provenance.read(folder)):
        outcome.not_checked.append(f"{what}, whose last bits cannot match here ({listing(causes)})")
    else:
        outcome.problems.append(
            f"Run {run} departs from its committed trace by step {departed.step}, in the same environment."
        )


def _train(box: Sandbox, run: RunId) -> Path:
    """Return the attempt's folder. DVC reports the stop as a failure."""
    failure = None
    try:
        box.dvc("repro", "--no-run-cache", "--no-commit", run.stage_name(TRAIN), failure="The replay failed.")
    except UserError as error:
        failure = error
    for folder in box.state_folder.glob(f"attempts/{run.attempt_name('?' * 12)}"):
        status = RunStatus.read(folder)
        if status.status in ("stopped", "finished"):
            return folder
        if status.error:
            failure = UserError(f"The replay failed, so nothing was verified. {status.error}")
    raise failure or UserError(f"The stage {run.stage_name(TRAIN)} trained nothing. Is it frozen?")


def _first_departure(marks: Sequence[TracePoint], lines: Sequence[bytes]) -> TracePoint | None:
    """The whole history gained columns later, which gave each earlier row so many more empty cells."""

    def digests(padding: int, rows: int) -> list[str]:
        running, found = hashlib.sha256(), []
        for line in lines[:rows]:
            running.update(line.rstrip() + b"," * padding + b"\n")
            found.append(running.hexdigest()[:12])
        return found

    first = marks[0]
    padding = next(
        (each for each in range(_MOST_COLUMNS) if digests(each, first.row)[-1:] == [first.digest]), 0
    )
    found = digests(padding, marks[-1].row)
    return next((mark for mark in marks if found[mark.row - 1 : mark.row] != [mark.digest]), None)


def _other_arithmetic(recorded: SeedRecord, now: Provenance) -> list[str]:
    changes = findings.changes(flatten(recorded.environment), flatten(now.environment))
    changes += findings.changes(recorded.kernels, now.kernels) if recorded.kernels else []
    return [*(each.name for each in changes), *recorded.nondeterministic, *recorded.mixed_packages]
