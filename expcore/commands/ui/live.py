"""Lists the rows that are on disk: the workspace's, and those of the attempts."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from expcore.commands.cancel import queued_attempts
from expcore.commands.ui.rows import Row, SeedProgress, SeedState, State, modified
from expcore.config.params import load_params
from expcore.config.values import flatten
from expcore.errors import UserError
from expcore.plan.attempts import EVALUATED, Attempt, AttemptRecord, all_attempts
from expcore.plan.chain import EvaluationRecord
from expcore.plan.failures import Failure
from expcore.plan.inputs import read_plan
from expcore.plan.run_id import EVALUATE, RUNS, TRAIN, RunId, result_path
from expcore.results.revisions import WORKSPACE, Result, Revision, load_all, with_variants
from expcore.results.staleness import with_staleness
from expcore.results.summary import SEEDS
from expcore.runs.metadata import Plan, Provenance, RunStatus, TaskRecord
from expcore.util.history import HistoryTail
from expcore.util.layout import HISTORY, STATUS
from expcore.util.text import seed_list

_BETWEEN_SEEDS = 30  # For this many seconds after one seed has finished, the next is taken to be starting.
_QUEUE_SECONDS = 10
_RATE_WINDOW = 60
_QUICK_CHECK = 0.5
_DIED = "Its process ended without a word: it was interrupted, killed or out of memory."

_Groups = dict[tuple[str, str], dict[Attempt, AttemptRecord]]
"""The attempts that train the seeds of one result, by its name and its plan's fingerprint."""


class LiveRows:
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
            variant, seeds = newest.run.variant, newest.seeds or ()
            # `dvc exp run` moves each evaluated seed from its attempt into runs/.
            folders = {} if newest.ran_in_copy else self._trained(variant, seeds, newest.plan)
            folders |= {record.seed: attempt.folder for attempt, record in attempts.items()}
            row = self._in_progress(name, variant, newest.plan, seeds, folders)
            # The workspace has moved on from these, so they must not pass for it.
            is_left_over = newest.experiment is None
            rows.append(replace(row, name=f"{row.name}@{fingerprint[:6]}") if is_left_over else row)
        return rows

    def _workspace(self, groups: _Groups) -> list[Row]:
        """Return the workspace's rows, and remove the attempts of its current plans from `groups`."""
        revisions, rows, to_come = with_variants(self._root, Revision(WORKSPACE)), [], []
        results = {result.name: result for result in self._with_staleness(load_all(self._root, revisions)[0])}
        all_seeds: Sequence[int] = ()
        with suppress(UserError):  # It may be in the middle of an edit.
            all_seeds = load_params(self._root / "params.yaml").seeds
        is_experiment = {fingerprint for name, fingerprint in groups if not name.startswith(WORKSPACE)}
        for revision in revisions:
            name, variant = revision.name, revision.variant
            result, plan = results.get(name), read_plan(self._root, variant)
            if plan:
                seeds = (plan.seeds or {}).get(variant, all_seeds)
                attempts = groups.pop((name, plan.fingerprint), {})
                trained = self._trained(variant, seeds, plan)
                is_unrecorded = not (_is_summarized(trained, result) or plan.fingerprint in is_experiment)
                is_reevaluated = (
                    result and result.stale and any(_is_held(variant, seed, plan) for seed in trained)
                )
                is_queued = any(self._is_queued(variant, seed, plan) for seed in seeds)
                if attempts or is_unrecorded or is_reevaluated or is_queued:
                    folders = trained | {record.seed: attempt.folder for attempt, record in attempts.items()}
                    rows.append(self._in_progress(name, variant, plan, seeds, folders))
                    continue
            if result:
                updated = modified([self._root / result_path(SEEDS, variant)])
                rows.append(Row.of(result, updated, anyway=self._anyway))
            elif plan:
                to_come.append(Row(name, "queued", flatten(plan.config), seeds))
        return rows + to_come if any(row.status in ("running", "trained") for row in rows) else rows

    def _is_queued(self, variant: str, seed: int, plan: Plan) -> bool:
        """Tell whether a cluster has a run's job. SLURM is asked only now and then."""
        if time.monotonic() >= self._queued[1]:
            self._queued = queued_attempts(), time.monotonic() + _QUEUE_SECONDS
        return RunId(variant=variant, seed=seed).attempt_name(plan.fingerprint) in self._queued[0]

    def _with_staleness(self, results: list[Result]) -> list[Result]:
        """Check the results against the workspace. A slow check is repeated less often."""
        then, checked, due = self._checked
        if results != then or time.monotonic() >= due:
            began, checked = time.monotonic(), with_staleness(self._root, results, asks_dvc=False)
            seconds = time.monotonic() - began
            self._checked = results, checked, began + min(10 * seconds, 60) if seconds > _QUICK_CHECK else 0
        return checked

    def _trained(self, variant: str, seeds: Sequence[int], plan: Plan) -> dict[int, Path]:
        """Find the runs under runs/ that are of this plan."""
        folders = {}
        for seed in seeds:
            folder = self._root / RunId(variant=variant, seed=seed).train_folder
            with suppress(UserError):
                if (own := Provenance.read(folder).plan) and own.fingerprint == plan.fingerprint:
                    folders[seed] = folder
        return folders

    def _in_progress(
        self, name: str, variant: str, plan: Plan, seeds: Sequence[int], folders: Mapping[int, Path]
    ) -> Row:
        seeds = list(dict.fromkeys([*seeds, *folders]))
        updated = modified(folder / file for folder in folders.values() for file in (HISTORY, STATUS))
        runs = {seed: SeedProgress("queued") for seed in seeds if self._is_queued(variant, seed, plan)}
        failures, note, rate = [], None, 0.0
        for seed, folder in sorted(folders.items()):
            with suppress(UserError):
                status, error = _seed_state(folder, is_queued=seed in runs)
                if status == "trained" and folder.is_relative_to(self._root / RUNS):
                    status = "evaluating" if _is_held(variant, seed, plan) else status
                task, step = TaskRecord.find(folder), self._history(folder / HISTORY).step
                is_trained = Attempt(folder).finished
                runs[seed] = SeedProgress(status, step, task.total_steps if task else None, is_trained)
                rate += self._rate(folder, step) if status == "training" else 0.0
                note = error if status == "stopped" else note
                if status == "failed":
                    stage = EVALUATE if is_trained else TRAIN
                    failures.append(Failure(stage=stage.name, seed=seed, message=error or _DIED))
        row = Row(name, _status(runs, len(seeds), updated), flatten(plan.config), seeds, updated)
        row.runs, row.folders, row.failures, row.note = runs, folders, failures, note
        if folders:
            done = sum(
                1.0 if row.is_trained(seed) else min(1.0, run.step / (run.total or float("inf")))
                for seed, run in runs.items()
            )
            total = max((run.total or 0 for run in runs.values()), default=0)
            row.progress = done / len(seeds)
            row.seconds_left = (len(seeds) - len(failures) - done) * total / rate if rate else None
            with suppress(UserError):
                row.metrics, row.measured = self._validation(row)
        return row

    def _validation(self, row: Row) -> tuple[dict[str, float], str | None]:
        """Return the mean over the trained seeds, or else the values of the seed that is furthest along."""
        if trained := [seed for seed in row.folders if row.is_trained(seed)]:
            found = [self._selected(row.folders[seed]) for seed in trained]
            means = {name: fmean(own[name] for own in found if name in own) for name in found[0]}
            return means, f"the validation of {seed_list(sorted(trained))}, once trained"
        if not (started := [seed for seed in row.folders if seed in row.runs]):
            return {}, None
        seed = max(started, key=lambda seed: row.runs[seed].step)
        latest = self._history(row.folders[seed] / HISTORY).latest()
        values = {name: value for name, value in latest.items() if name.startswith("val/")}
        return values, f"the latest validation of seed {seed}"

    def _selected(self, folder: Path) -> dict[str, float]:
        """Return the validation of the weights that a trained run has kept."""
        history, best, found = self._history(folder / HISTORY), Provenance.read(folder).best, {}
        for name in history.columns:
            steps, values = history.series(name)
            if name.startswith("val/") and len(kept := values[steps <= best.step] if best else values):
                found[name] = float(kept[-1])
        return found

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


def _is_summarized(trained: Mapping[int, Path], result: Result | None) -> bool:
    """Tell whether the result covers these runs."""
    with suppress(UserError):
        return all(
            result
            and (used := result.summary.run(seed))
            and Provenance.read(folder).weights in (None, used.weights)
            for seed, folder in trained.items()
        )
    return False


def _is_held(variant: str, seed: int, plan: Plan) -> bool:
    """Tell whether a process works on a run. One that only evaluates it leaves no attempt to list."""
    return Attempt.of(plan, RunId(variant=variant, seed=seed)).live


def _seed_state(folder: Path, *, is_queued: bool) -> tuple[SeedState, str | None]:
    """Return what a run is doing, and its error. It is read after the lock, which outlasts its last write."""
    was_live, stored = Attempt(folder).live, RunStatus.read(folder)
    if stored.status == "finished":
        evaluated = folder / EVALUATED
        is_cut_short = evaluated.exists() and not (evaluated / EvaluationRecord.FILE).exists()
        if was_live or (is_cut_short and Attempt(folder).live):
            return "evaluating", None
        return "failed" if is_cut_short and not is_queued else "trained", None
    if stored.status == "running" and (was_live or Attempt(folder).live):
        return "training", None
    if is_queued:
        return "queued", None
    return "stopped" if stored.status == "stopped" else "failed", stored.error


def _status(runs: Mapping[int, SeedProgress], seeds: int, updated: float | None) -> State:
    found = {run.status for run in runs.values()}
    if found & {"training", "evaluating"}:
        return "running"
    in_order: list[State] = ["failed", "queued", "stopped"]
    if worst := [status for status in in_order if status in found]:
        return worst[0]
    if len(runs) == seeds:
        return "trained"
    return "running" if updated and time.time() - updated < _BETWEEN_SEEDS else "stopped"
