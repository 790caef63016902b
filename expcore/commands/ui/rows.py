"""Lists the rows of the live page's table, from what git has and from what is on disk."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from expcore.commands.cancel import queued_attempts
from expcore.config.params import load_params, parse_params
from expcore.config.values import diff, flatten
from expcore.config.variants import BASE
from expcore.config.yaml12 import parse_yaml
from expcore.dvc.internals import experiment_refs, queued_experiments
from expcore.errors import UserError
from expcore.plan.attempts import Attempt, AttemptRecord, all_attempts
from expcore.plan.inputs import read_plan
from expcore.plan.run_id import RunId, result_path
from expcore.plan.trials import Sweep, SweepRecord, Trial
from expcore.results.revisions import (
    WORKSPACE,
    Result,
    Revision,
    commit_of,
    load_all,
    read_file,
    variants_with_results,
    with_variants,
)
from expcore.results.staleness import stale_notes, with_staleness
from expcore.results.summary import NO_RECORD, SEEDS
from expcore.runs.metadata import Plan, Provenance, RunStatus, TaskRecord
from expcore.util.git import git_bytes
from expcore.util.history import HistoryTail
from expcore.util.layout import HISTORY, LOG, STATUS
from expcore.util.secrets import redact_settings

_BETWEEN_SEEDS = 30  # For this many seconds after one seed has finished, the next is taken to be starting.
_QUEUE_SECONDS = 10
_RATE_WINDOW = 60
_QUICK_CHECK = 0.5

_Groups = dict[tuple[str, str], dict[Attempt, AttemptRecord]]
"""The attempts that train the seeds of one result, by its name and its plan's fingerprint."""
State = Literal["running", "queued", "stopped", "failed", "pruned", "trained", "stale", "finished"]
"""A row's status. `trained` means that its seeds are trained, and its results yet to be written."""


@dataclass
class Row:
    """A result, or the runs that are on their way to one."""

    name: str
    status: State
    params: Mapping[str, Any]
    seeds: Sequence[int] = ()
    updated: float | None = None
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    deviations: Mapping[str, float | None] = field(default_factory=dict)
    progress: float | None = None
    seconds_left: float | None = None
    error: str | None = None
    result: Result | None = None
    folders: Mapping[int, Path] = field(default_factory=dict)
    """Each seed's folder, while there is no result."""
    output: Path | None = None
    """The file with a failed trial's output."""

    @staticmethod
    def of(result: Result, updated: float | None, *, anyway: bool = False) -> "Row":
        """Make a result's row. A stale one gives the reason, and has numbers only with `anyway`."""
        summary, is_shown = result.summary, anyway or not result.stale
        estimates = {metric: summary.estimate(metric) for metric in summary.scores if is_shown}
        advice = "" if anyway else " Run `expcore repro`, or start the page with --anyway to see them."
        return Row(
            result.name,
            "stale" if result.stale else "finished",
            summary.record.params,
            summary.seeds,
            updated,
            metrics={metric: estimate.mean for metric, estimate in estimates.items()},
            deviations={metric: estimate.std for metric, estimate in estimates.items()},
            error=stale_notes([result])[0] + advice if result.stale else None,
            result=result,
        )


def table_json(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Return the rows as JSON, with only the axes and params that differ.

    Only results have axes, their targets' defaults and the params of `evaluate`.
    """
    known = [row for row in rows if row.params]
    finished = diff(*(row.params for row in known if row.result), by=repr)
    varied = diff(*(row.params for row in known), by=repr)
    axes = diff(*(row.result.summary.record.position.axes for row in known if row.result))
    differing = [*axes, *(key for key in varied if key in finished or not key.startswith("evaluate."))]

    def shown(row: Row) -> dict[str, Any]:
        record = row.result.summary.record if row.result else NO_RECORD
        values = {**record.defaults, **row.params, **record.position.axes}
        return {key: values[key] for key in differing if key in values}

    return [
        {name: value for name, value in vars(row).items() if name not in ("result", "folders", "output")}
        | {"params": shown(row), "comparable": row.result is not None}
        for row in rows
    ]


class StoredRows:
    """Lists HEAD, every experiment with its variants, and DVC's queue. Each commit is read once."""

    def __init__(self, root: Path, *, anyway: bool) -> None:
        self._root, self._anyway = root, anyway
        self._results: dict[Revision, list[Row]] = {}
        self._queued: dict[str, Row] = {}

    def results(self) -> list[Row]:
        head = commit_of(self._root, "HEAD")
        revisions = {"HEAD": Revision("HEAD", head)} if head else {}
        # Experiments on several commits may share a name. The one on HEAD keeps it, as in `expcore compare`.
        for name, commit, baseline in sorted(experiment_refs(self._root), key=lambda ref: ref[2] != head):
            unique = f"{name}@{baseline[:7]}" if name in revisions else name
            revisions[unique] = Revision(unique, commit, baseline)
        if new := [revision for revision in revisions.values() if revision not in self._results]:
            self._read(new)
        return [row for revision in revisions.values() for row in self._results[revision]]

    def queue(self) -> list[Row]:
        rows = []
        for failed in (False, True):
            for name, commit in queued_experiments(self._root, failed=failed):
                if commit not in self._queued:
                    self._queued[commit] = self._read_queued(name, commit)
                row, error = self._queued[commit], f"`dvc queue logs {name}` shows why."
                rows.append(replace(row, status="failed", error=error) if failed else row)
        return rows

    def _read(self, revisions: Sequence[Revision]) -> None:
        commits = [str(revision.commit) for revision in revisions]
        query = "\n".join(commits).encode()
        dates = git_bytes("log", "--no-walk", "--format=%H %ct", "--stdin", cwd=self._root, stdin=query)
        times = {commit: float(time) for commit, time in map(str.split, (dates or b"").decode().splitlines())}
        owners = {
            revision.select(variant): revision
            for revision, variants in zip(revisions, variants_with_results(self._root, commits), strict=True)
            for variant in (BASE, *variants)
        }
        found = with_staleness(self._root, load_all(self._root, list(owners))[0])
        self._results |= {revision: [] for revision in revisions}
        for result in found:
            self._results[owners[result.revision]].append(
                Row.of(result, times.get(str(result.revision.commit)), anyway=self._anyway)
            )

    def _read_queued(self, name: str, commit: str) -> Row:
        with suppress(UserError):
            content = read_file(self._root, Revision(name, commit), "params.yaml") or b""
            params = parse_params(parse_yaml(content, "params.yaml"), "params.yaml")
            return Row(name, "queued", flatten(redact_settings(params.training())), params.seeds)
        return Row(name, "queued", {})


class LiveRows:
    """Lists the workspace, the attempts and the sweeps' trials."""

    def __init__(self, root: Path, history: Callable[[Path], HistoryTail], *, anyway: bool) -> None:
        self._root, self._history, self._anyway = root, history, anyway
        self._checked: tuple[list[Result], list[Result], float] = [], [], 0.0
        self._queued: tuple[set[str], float] = set(), 0.0
        self._steps_seen: dict[Path, deque[tuple[float, int]]] = defaultdict(deque)

    def rows(self) -> list[Row]:
        """List the workspace first, and then the other attempts from the newest. Names may repeat."""
        groups: _Groups = defaultdict(dict)
        for attempt in reversed(all_attempts()):
            with suppress(UserError):  # It may have been removed since it was listed.
                record = attempt.record
                name = Revision(record.experiment or WORKSPACE).select(record.run.variant).name
                groups[name, record.plan.fingerprint][attempt] = record
        rows = self._workspace(groups)
        for (name, fingerprint), attempts in groups.items():
            newest = next(iter(attempts.values()))
            folders = {record.seed: attempt.folder for attempt, record in attempts.items()}
            row = self._in_progress(name, newest.plan, newest.seeds or (), folders)
            # The workspace has moved on from these, so they must not pass for it.
            is_left_over = newest.experiment is None
            rows.append(replace(row, name=f"{row.name}@{fingerprint[:6]}") if is_left_over else row)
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

    def _workspace(self, groups: _Groups) -> list[Row]:
        """Return the workspace's rows, and remove the attempts of its current plans from `groups`."""
        revisions, rows = with_variants(self._root, Revision(WORKSPACE)), []
        results = {result.name: result for result in self._with_staleness(load_all(self._root, revisions)[0])}
        all_seeds: Sequence[int] = ()
        with suppress(UserError):  # It may be in the middle of an edit.
            all_seeds = load_params(self._root / "params.yaml").seeds
        is_experiment = {fingerprint for name, fingerprint in groups if not name.startswith(WORKSPACE)}
        queued = self._on_cluster()
        for revision in revisions:
            result, plan = results.get(revision.name), read_plan(self._root, revision.variant)
            seeds = ((plan and plan.seeds) or {}).get(revision.variant, all_seeds)
            attempts = groups.pop((revision.name, plan.fingerprint), {}) if plan else {}
            trained, is_summarized = self._trained(revision.variant, seeds, plan, result)
            folders = trained | {record.seed: attempt.folder for attempt, record in attempts.items()}
            is_pending = attempts or (
                trained and not is_summarized and plan and plan.fingerprint not in is_experiment
            )
            runs = (RunId(variant=revision.variant, seed=seed) for seed in seeds)
            is_queued = plan and any(run.attempt_name(plan.fingerprint) in queued for run in runs)
            if plan and (is_pending or is_queued):
                row = (
                    self._in_progress(revision.name, plan, seeds, folders)
                    if folders
                    else Row(revision.name, "queued", flatten(plan.config), seeds)
                )
                is_live = any(attempt.live for attempt in attempts)
                rows.append(
                    replace(row, status="queued")
                    if is_queued and not is_live and row.status != "failed"
                    else row
                )
            elif result:
                updated = _modified([self._root / result_path(SEEDS, revision.variant)])
                rows.append(Row.of(result, updated, anyway=self._anyway))
            elif plan and any(row.status in ("running", "trained") for row in rows):  # The base comes first.
                rows.append(Row(revision.name, "queued", flatten(plan.config), seeds))
        return rows

    def _on_cluster(self) -> set[str]:
        """Name the attempts that a cluster has. SLURM is asked only now and then."""
        if time.monotonic() >= self._queued[1]:
            self._queued = queued_attempts(), time.monotonic() + _QUEUE_SECONDS
        return self._queued[0]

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
        if found := [status for status in worst if status in statuses]:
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
