"""Joins the rows of git and of the disk into one table, and finds each row's files."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from expcore.commands.ui.live import LiveRows
from expcore.commands.ui.stored import StoredRows
from expcore.commands.ui.table_rows import Row, table_json
from expcore.dvc.internals import read_settings
from expcore.errors import UserError
from expcore.plan.attempts import project_name
from expcore.plan.project import state_folder
from expcore.plan.run_id import RUNS
from expcore.plan.trials import SweepRecord, all_sweeps
from expcore.results.histories import HistoryTail
from expcore.results.run_files import Files, RunFiles
from expcore.util.layout import CHECKPOINTS
from expcore.util.secrets import redact_settings

_MOST_HISTORIES = 512


class Catalog:
    def __init__(self, root: Path, *, anyway: bool = False) -> None:
        self.root, self.anyway = root, anyway
        self._tail = lru_cache(_MOST_HISTORIES)(HistoryTail)
        self._stored, self._live = (
            StoredRows(root, anyway=anyway),
            LiveRows(root, self.history, anyway=anyway),
        )
        self._rows: dict[str, Row] = {}
        self._files: dict[tuple[str, int, bool], Files] = {}

    def history(self, path: Path) -> HistoryTail:
        tail = self._tail(path)
        tail.refresh()
        return tail

    def table(self) -> dict[str, Any]:
        """Look again at all there is. A row keeps its name from the queue to its results."""
        rows = {row.name: row for row in self._stored.results()}
        for row in self._live.rows():
            if row.name not in rows:
                rows[row.name] = row
            elif row.status != "trained":  # Otherwise these are the attempts that made that experiment.
                name = next(name for number in count(2) if (name := f"{row.name}@{number}") not in rows)
                rows[name] = replace(row, name=name)
        for row in self._stored.queue():
            if row.name not in rows or (
                row.status == "queued" and rows[row.name].status in ("stopped", "failed")
            ):
                rows[row.name] = row
        sweeps = self._add_trials(rows)
        self._rows = rows
        return {"project": self.root.name, "rows": table_json(list(rows.values())), "sweeps": sweeps}

    def row(self, name: str) -> Row:
        if name not in self._rows:
            self.table()
        if name not in self._rows:
            raise UserError(f"There is no run named {name}.")
        return self._rows[name]

    def files(self, row: Row, seed: int, *, evaluated: bool = False) -> Files:
        """Return only files that really lie among the runs or in DVC's cache, whatever links there are."""
        commit = row.result and row.result.revision.commit
        key = f"{commit}:{row.name}", seed, evaluated
        if key in self._files:
            return self._files[key]
        if row.result:
            runs = RunFiles(self.root, row.result)
            files = runs.evaluated(seed) if evaluated else runs.trained(seed)
        elif seed in row.folders and not evaluated:
            paths = {path.relative_to(row.folders[seed]): path for path in row.folders[seed].rglob("*")}
            files = {name.as_posix(): path for name, path in paths.items() if name.parts[0] != CHECKPOINTS}
        else:
            files = {}
        cache = [Path(settings["cache"]["dir"])] if (settings := read_settings(self.root)) else []
        homes = [folder.resolve() for folder in (self.root / RUNS, state_folder(), *cache)]
        files = {
            name: path
            for name, path in files.items()
            if path.is_file() and any(map(path.resolve().is_relative_to, homes))
        }
        if commit and files:
            self._files[key] = files
        return files

    def _add_trials(self, rows: dict[str, Row]) -> list[dict[str, Any]]:
        sweeps = []
        for sweep in all_sweeps():
            with suppress(UserError, OSError):
                record, trials = SweepRecord.read(sweep.folder), sweep.trials()
                if record.project != project_name():
                    continue
                for trial in trials:
                    own = self._live.trial_row(sweep, record, trial)
                    if trial.name not in rows and trial.state != "complete":
                        rows[trial.name] = own
                    elif trial.name in rows and trial.state != "complete":
                        rows[trial.name] = replace(rows[trial.name], status=own.status)
                listed = [
                    {
                        "name": each.name,
                        "state": each.state,
                        "value": each.value,
                        "params": redact_settings(each.params),
                    }
                    for each in trials
                    if each.number is not None
                ]
                best = sweep.best()
                about = {key: record.file[key] for key in ("metric", "space")}
                sweeps.append({"name": sweep.name, "best": best and best.name, "trials": listed, **about})
        return sweeps
