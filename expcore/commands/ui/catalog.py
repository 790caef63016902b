"""Joins the rows of git and of the disk into one table, and answers the live page's requests from it."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from expcore.commands.ui import curves, details, failing, sweeps
from expcore.commands.ui.live import LiveRows
from expcore.commands.ui.rows import Row, table_json
from expcore.commands.ui.stored import StoredRows
from expcore.commands.ui.study import study_graph
from expcore.dvc.internals import read_settings
from expcore.errors import UserError
from expcore.plan.failures import all_failures
from expcore.plan.project import state_folder
from expcore.plan.run_id import RUNS
from expcore.results.revisions import WORKSPACE, RunFiles
from expcore.runs.folder import Files, files_in
from expcore.util.history import HistoryTail
from expcore.util.layout import CHECKPOINTS, HISTORY
from expcore.util.records import plain

_MOST_HISTORIES = 512
_MOST_ROWS = 50
_COMMIT_SECONDS = 15


class Catalog:
    def __init__(self, root: Path, *, anyway: bool = False) -> None:
        self._root, self._anyway = root, anyway
        self._tail = lru_cache(_MOST_HISTORIES)(HistoryTail)
        self._stored = StoredRows(root, anyway=anyway)
        self._live = LiveRows(root, self._history, anyway=anyway)
        self._rows: dict[str, Row] = {}
        self._awaited: dict[str, tuple[Row, float]] = {}
        self._found: dict[tuple[str, int, bool], Files] = {}

    def answer(self, path: str, query: Mapping[str, list[str]]) -> Any:
        """Return an image's bytes, or else what to send as JSON."""
        names, given = query.get("row", []), defaultdict(str, {key: own[0] for key, own in query.items()})
        if path == "/api/table":
            return plain(self.table())
        if not self._rows.keys() >= set(names) or not self._rows:
            self.table()
        if path == "/api/curves":
            return self._curves(names, curves.View.of(given))
        if path == "/api/compare":
            return plain(details.comparison(self._root, names, self._rows, anyway=self._anyway))
        if path == "/api/study":
            return plain(study_graph(self._root, given["name"], self._rows))
        if path == "/api/importances":
            return plain(sweeps.importances(given["name"]))
        if path not in ("/api/run", "/api/image"):
            raise UserError("There is no such page.")
        if (row := self._rows.get(given["row"])) is None:
            raise UserError(f"There is no run named {given['row']}.")
        seed = int(given["seed"]) if given["seed"].isdecimal() else None
        trained, evaluated = self._files(row, seed), self._files(row, seed, evaluated=True)
        if path == "/api/run":
            return plain(details.run_details(row, seed, trained, evaluated))
        if (image := details.images_of(trained, evaluated).get(given["name"])) is None:
            raise UserError("That run has no such image.")
        return image.read_bytes()

    def table(self) -> dict[str, Any]:
        """Read all rows and sweeps anew. A row keeps its name from the queue to its results.

        They are read in the order in which an experiment passes through them, so that none slips between two.
        """
        queue, live = self._stored.queue(), self._live.rows()
        rows = {row.name: row for row in self._stored.results()}
        for row in live:
            if row.name not in rows:
                rows[row.name] = row
            elif row.status != "trained":  # Otherwise these are the attempts that made that experiment.
                name = next(name for number in count(2) if (name := f"{row.name}@{number}") not in rows)
                rows[name] = replace(row, name=name)
        for row in queue:
            if row.status != "failed":
                rows[row.name] = _in_queue(rows.get(row.name), row)
        listed, trials = sweeps.add_trials(rows)
        failing.add_noted(self._root, rows, all_failures(), trials)
        for row in queue:
            if row.status == "failed":
                failing.add_queue_failure(rows, row)
        failing.stop_the_rest(rows)
        self._keep_vanished(rows)
        self._rows = rows
        return {"project": self._root.name, **table_json(list(rows.values())), "sweeps": listed}

    def _keep_vanished(self, rows: dict[str, Row]) -> None:
        """Keep an experiment's row for the seconds between the end of its attempts and DVC's commit."""
        now = time.monotonic()
        self._awaited = {name: kept for name, kept in self._awaited.items() if now < kept[1]} | {
            name: (row, now + _COMMIT_SECONDS)
            for name, row in rows.items()
            if row.status in ("running", "trained") and not name.startswith(WORKSPACE) and "@" not in name
        }
        for name, (row, _) in self._awaited.items():
            rows.setdefault(name, row)

    def _curves(self, names: Sequence[str], view: curves.View) -> dict[str, Any]:
        """Map each metric to the rows' lines, and name the rows that the axis leaves out."""
        if len(names) > _MOST_ROWS:
            raise UserError(f"The charts show at most {_MOST_ROWS} rows, and {len(names)} are selected.")
        metrics, left_out = defaultdict[str, list[Any]](list), []
        for row in filter(None, map(self._rows.get, names)):  # A link may name a row that has been removed.
            files = {seed: self._files(row, seed) for seed in row.seeds}
            runs = [
                curves.seed_run(row, seed, own, self._history(own[HISTORY]), view.axis)
                for seed, own in files.items()
                if HISTORY in own
            ]
            if row.result and len(runs) < len(row.seeds) and not (runs and view.each_seed):
                runs = [curves.stored_run(self._root, row, view.axis)]
            left_out += [row.name] * any(run.curves and len(run.marks) < 2 for run in runs)
            for metric, lines in curves.row_lines([run for run in runs if len(run.marks) > 1], view).items():
                metrics[metric] += [{"row": row.name, **line} for line in lines]
        return {"metrics": metrics, "left_out": left_out}

    def _history(self, path: Path) -> HistoryTail:
        tail = self._tail(path)
        tail.refresh()
        return tail

    def _files(self, row: Row, seed: int | None, *, evaluated: bool = False) -> Files:
        """Return a seed's files, except links that lead out of the runs' folders and DVC's cache."""
        if seed is None:
            return {}
        commit = row.result and row.commit
        if (key := (f"{commit}:{row.name}", seed, evaluated)) in self._found:
            return self._found[key]
        files = {}
        if row.result:
            runs = RunFiles(self._root, row.result)
            files = runs.evaluated(seed) if evaluated else runs.trained(seed)
        elif seed in row.folders and not evaluated:
            files = files_in(row.folders[seed])
        files = {
            name: path
            for name, path in files.items()
            if not name.startswith(f"{CHECKPOINTS}/") and any(map(path.resolve().is_relative_to, self._homes))
        }
        if commit and files:
            self._found[key] = files
        return files

    @cached_property
    def _homes(self) -> list[Path]:
        cache = [Path(settings["cache"]["dir"])] if (settings := read_settings(self._root)) else []
        return [folder.resolve() for folder in (self._root / RUNS, state_folder(), *cache)]


def _in_queue(known: Row | None, queued: Row) -> Row:
    """Return the row of an experiment that waits in DVC's queue or runs there, given any of that name."""
    if known is None or (queued.status == "queued" and known.status in ("stopped", "failed")):
        return queued
    if known.result or queued.status == "queued":
        return known
    return replace(known, status="running", commit=queued.commit, output=queued.output)
