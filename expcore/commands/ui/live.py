"""Lists what is on disk for the live page: the workspace, the attempts and the sweeps' trials."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from expcore.commands.ui.table_rows import Row, State
from expcore.config.params import load_params
from expcore.config.values import flatten
from expcore.config.variants import BASE
from expcore.errors import UserError
from expcore.plan.attempts import Attempt, AttemptRecord, all_attempts
from expcore.plan.inputs import read_plan
from expcore.plan.run_id import RunId, result_path
from expcore.plan.trials import Sweep, SweepRecord, Trial
from expcore.results.histories import HistoryTail
from expcore.results.revisions import WORKSPACE, Result, Revision, load_all, with_variants
from expcore.results.staleness import with_staleness
from expcore.results.summary.scores import SEEDS
from expcore.runs.metadata import Plan, Provenance, RunStatus, TaskRecord
from expcore.util.layout import HISTORY, LOG, STATUS

_BETWEEN_SEEDS = 30
"""For this many seconds after one seed has finished, the next is taken to be starting."""
_RATE_WINDOW = 60
_QUICK_CHECK = 0.5


@dataclass(frozen=True)
class _Group:
    """The attempts of one group train the seeds of one result."""

    name: str
    fingerprint: str


class LiveRows:
    def __init__(self, root: Path, history: Callable[[Path], HistoryTail], *, anyway: bool) -> None:
        self._root, self._history, self._anyway = root, history, anyway
        self._checked: tuple[list[Result], list[Result], float] = [], [], 0.0
        self._steps_seen: dict[Path, deque[tuple[float, int]]] = defaultdict(deque)

    def rows(self) -> list[Row]:
        """List the workspace first, and then the other attempts from the newest. Names may repeat."""
        groups: dict[_Group, dict[Attempt, AttemptRecord]] = defaultdict(dict)
        for attempt in reversed(all_attempts()):
            with suppress(UserError):  # It may have been removed since it was listed.
                record = attempt.record
                name = Revision(record.experiment or WORKSPACE).select(record.run.variant).name
                groups[_Group(name, record.plan.fingerprint)][attempt] = record
        rows = self._workspace(groups)
        for group, attempts in groups.items():
            newest = next(iter(attempts.values()))
            folders = {record.seed: attempt.folder for attempt, record in attempts.items()}
            row = self._in_progress(group.name, newest.plan, newest.seeds or (), folders)
            # The workspace has moved on from these, so they must not pass for it.
            is_left_over = newest.experiment is None
            rows.append(replace(row, name=f"{row.name}@{group.fingerprint[:6]}") if is_left_over else row)
        return rows

    def trial_row(self, sweep: Sweep, record: SweepRecord, trial: Trial) -> Row:
        """Describe a trial by its own record, for when it has neither attempts nor an experiment."""
        folder = sweep.trial_folder(trial.name)
        own = ("metric", "seeds", "prune", "space.")
        params = {
            key: value for key, value in record.settings.items() if not key.startswith(own)
        } | trial.params
        states: dict[str, State] = {"complete": "finished", "pruned": "pruned", "failed": "failed"}
        return Row(
            trial.name,
            states.get(trial.state) or ("running" if sweep.is_live(trial) else "stopped"),
            params,
            trial.seeds,
            (folder / Trial.FILE).stat().st_mtime,
            metrics={record.file["metric"]: trial.value},
            error=trial.error,
            folders={int(path.name): path for path in folder.glob("runs/*")},
            output=folder / LOG if trial.state == "failed" else None,
        )

    def _workspace(self, groups: dict[_Group, dict[Attempt, AttemptRecord]]) -> list[Row]:
        """Take the groups of today's plans out of `groups`."""
        revisions, rows = with_variants(self._root, Revision(WORKSPACE)), []
        results = {each.name: each for each in self._with_staleness(load_all(self._root, revisions)[0])}
        seeds: Sequence[int] = ()
        with suppress(UserError):  # It may be in the middle of an edit.
            seeds = load_params(self._root / "params.yaml").seeds
        is_experiment = {group.fingerprint for group in groups if not group.name.startswith(WORKSPACE)}
        for revision in revisions:
            result, plan = results.get(revision.name), read_plan(self._root, revision.variant)
            attempts = groups.pop(_Group(revision.name, plan.fingerprint), {}) if plan else {}
            trained, is_summarized = self._trained(revision.variant, seeds, plan, result)
            folders = trained | {record.seed: attempt.folder for attempt, record in attempts.items()}
            is_pending = attempts or (
                trained and not is_summarized and plan and plan.fingerprint not in is_experiment
            )
            if plan and is_pending:
                rows.append(self._in_progress(revision.name, plan, seeds, folders))
            elif result:
                updated = _modified([self._root / result_path(SEEDS, revision.variant)])
                rows.append(Row.of(result, updated, anyway=self._anyway))
            elif (
                plan
                and revision.variant != BASE
                and any(row.status in ("running", "trained") for row in rows)
            ):
                rows.append(Row(revision.name, "queued", flatten(plan.config), seeds))
        return rows

    def _with_staleness(self, results: list[Result]) -> list[Result]:
        """Check the results against the workspace. A slow check is repeated less often."""
        then, checked, due = self._checked
        if results != then or time.monotonic() >= due:
            began, checked = time.monotonic(), with_staleness(self._root, results, asks_dvc=False)
            seconds = time.monotonic() - began
            self._checked = results, checked, began + min(10 * seconds, 60) if seconds > _QUICK_CHECK else 0
        return checked

    def _trained(
        self, variant: str, seeds: Sequence[int], plan: Plan | None, result: Result | None
    ) -> tuple[dict[int, Path], bool]:
        """Find the runs under runs/ that are of this plan, and tell whether the result is theirs."""
        folders, is_summarized = {}, result is not None
        for seed in seeds if plan else ():
            folder = self._root / RunId(variant=variant, seed=seed).train_folder
            with suppress(UserError):
                provenance = Provenance.read(folder)
                if plan and provenance.plan and provenance.plan.fingerprint == plan.fingerprint:
                    folders[seed], used = folder, result.summary.run(seed) if result else None
                    is_summarized &= used is not None and provenance.weights in (None, used.weights)
        return folders, is_summarized

    def _in_progress(self, name: str, plan: Plan, seeds: Sequence[int], folders: Mapping[int, Path]) -> Row:
        seeds = list(dict.fromkeys([*seeds, *folders]))
        updated = _modified([folder / file for folder in folders.values() for file in (HISTORY, STATUS)])
        row = Row(name, "stopped", flatten(plan.config), seeds, updated, folders=folders)
        statuses, shares, latest, total, rate = [], [], defaultdict(list), None, 0.0
        for folder in folders.values():
            with suppress(UserError):
                stored, history = RunStatus.read(folder), self._history(folder / HISTORY)
                is_live = stored.status == "running" and Attempt(folder).live
                statuses.append("stopped" if stored.status == "running" and not is_live else stored.status)
                row.error = stored.error if stored.status == "failed" else row.error
                total = TaskRecord.read(folder).total_steps
                shares.append(1.0 if stored.status == "finished" else min(1.0, history.step / max(total, 1)))
                rate += self._rate(folder, history.step) if is_live else 0.0
                for metric, value in history.latest().items():
                    if metric.startswith("val/"):
                        latest[metric].append(value)
        row.metrics = {metric: fmean(values) for metric, values in latest.items()}
        row.progress = sum(shares) / len(seeds)
        if total and rate:
            row.seconds_left = (len(seeds) - sum(shares)) * total / rate
        worst: list[State] = ["running", "failed", "stopped"]
        if found := [each for each in worst if each in statuses]:
            row.status = found[0]
        elif len(statuses) == len(seeds):
            row.status = "trained"
        elif updated and time.time() - updated < _BETWEEN_SEEDS:
            row.status = "running"
        return row

    def _rate(self, folder: Path, step: int) -> float:
        """Return the steps a second, as seen over the last minute, or since the last step that was logged."""
        seen, now = self._steps_seen[folder], time.monotonic()
        if seen and step < seen[-1][1]:  # It has resumed from an earlier step.
            seen.clear()
        if not seen or step > seen[-1][1]:
            seen.append((now, step))
        while len(seen) > 2 and now - seen[0][0] > _RATE_WINDOW:
            seen.popleft()
        return (seen[-1][1] - seen[0][1]) / (seen[-1][0] - seen[0][0]) if len(seen) > 1 else 0.0


def _modified(paths: Sequence[Path]) -> float | None:
    times = []
    for path in paths:
        with suppress(OSError):
            times.append(path.stat().st_mtime)
    return max(times, default=None)
