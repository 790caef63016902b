"""Answers the live page's requests: the table, curves, a run's details and images, and comparisons."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import lru_cache
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np

from expcore.commands.ui.rows import LiveRows, Row, StoredRows, table_json
from expcore.config.values import flatten
from expcore.dvc.internals import read_settings
from expcore.errors import UserError
from expcore.evaluation.mistakes import worst_mistakes
from expcore.plan.attempts import project_name
from expcore.plan.project import state_folder
from expcore.plan.run_id import RUNS
from expcore.plan.trials import SweepRecord, all_sweeps
from expcore.results.compare import compare_results
from expcore.results.plots import Bins, load_curves
from expcore.results.revisions import Revision, RunFiles
from expcore.results.staleness import require_current
from expcore.runs.folder import Files, files_in
from expcore.util.history import HistoryTail, Series
from expcore.util.layout import CHECKPOINTS, HISTORY, LOG, PROVENANCE
from expcore.util.records import read_json
from expcore.util.secrets import redact, redact_settings
from expcore.util.text import Block, Heading, Table, format_duration, setting

_MOST_HISTORIES = 512
_MOST_POINTS = 500
_MOST_ROWS = 50
_LOG_BYTES = 2**16


class Catalog:
    """Joins the rows of git and of the disk into one table, and finds each row's files."""

    def __init__(self, root: Path, *, anyway: bool = False) -> None:
        self.root, self.anyway = root, anyway
        self._tail = lru_cache(_MOST_HISTORIES)(HistoryTail)
        self._stored = StoredRows(root, anyway=anyway)
        self._live = LiveRows(root, self.history, anyway=anyway)
        self._rows: dict[str, Row] = {}
        self._files: dict[tuple[str, int, bool], Files] = {}

    def answer(self, path: str, query: Mapping[str, list[str]]) -> Any:
        """Return an image's bytes, or else what to send as JSON."""
        names = query.get("row", [])
        if path == "/api/table":
            return self.table()
        if path == "/api/curves":
            return curves(
                self, names, float(query.get("from", ["-inf"])[0]), float(query.get("to", ["inf"])[0])
            )
        if path == "/api/compare":
            return comparison(self, [self.row(name) for name in names])
        if path == "/api/run":
            return run_details(self, self.row(names[0]), int(query["seed"][0]))
        if path == "/api/image":
            images = _images(self, self.row(names[0]), int(query["seed"][0]))
            if (image := images.get(query["name"][0])) is None:
                raise UserError("That run has no such image.")
            return image.read_bytes()
        raise UserError("There is no such page.")

    def history(self, path: Path) -> HistoryTail:
        tail = self._tail(path)
        tail.refresh()
        return tail

    def table(self) -> dict[str, Any]:
        """Read all rows and sweeps anew. A row keeps its name from the queue to its results."""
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
        """Return a seed's files, except links that lead out of the runs' folders and DVC's cache."""
        commit = row.result and row.result.revision.commit
        key = f"{commit}:{row.name}", seed, evaluated
        if key in self._files:
            return self._files[key]
        if row.result:
            runs = RunFiles(self.root, row.result)
            files = runs.evaluated(seed) if evaluated else runs.trained(seed)
        elif seed in row.folders and not evaluated:
            found = files_in(row.folders[seed])
            files = {name: path for name, path in found.items() if not name.startswith(f"{CHECKPOINTS}/")}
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
                listed = []
                names = {trial.name: Revision(trial.name).select(trial.variant).name for trial in trials}
                for trial in trials:
                    name = names[trial.name]
                    if trial.state != "complete":
                        own = replace(self._live.trial_row(sweep, record, trial), name=name)
                        rows[name] = replace(rows.get(name, own), status=own.status)
                    if trial.number is not None:
                        params = redact_settings(trial.params)
                        listed.append(
                            {"name": name, "state": trial.state, "value": trial.value, "params": params}
                        )
                best = sweep.best()
                about = {key: record.file[key] for key in ("metric", "space")}
                sweeps.append(
                    {"name": sweep.name, "best": best and names.get(best.name), "trials": listed, **about}
                )
        return sweeps


def curves(catalog: Catalog, names: Sequence[str], low: float, high: float) -> dict[str, dict[str, Any]]:
    """Map each metric and row to its seeds' points between the steps `low` and `high`."""
    if len(names) > _MOST_ROWS:
        raise UserError(f"The charts show at most {_MOST_ROWS} rows, and {len(names)} are selected.")
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in names:
        with suppress(UserError):  # A link may name a row that has since been removed.
            for metric, seeds in _series(catalog, catalog.row(name)).items():
                found[metric][name] = _points(
                    {seed: _between(series, low, high) for seed, series in seeds.items()}
                )
    return found


def _series(catalog: Catalog, row: Row) -> dict[str, dict[str, Series]]:
    found: dict[str, dict[str, Series]] = defaultdict(dict)
    for seed in row.seeds:
        if path := catalog.files(row, seed).get(HISTORY):
            history = catalog.history(path)
            for metric in history.columns:
                found[metric][f"seed {seed}"] = history.series(metric)
    if not found and row.result:  # This machine lacks the runs, so git's summary of them must do.
        for metric, points in load_curves(catalog.root, row.result.revision).items():
            steps, values = np.array([(point.step, point.mean) for point in points]).T
            found[metric]["mean"] = steps, values
    return found


def _between(series: Series, low: float, high: float) -> Series:
    """Cut a series to a range of steps, plus a point on each side so that the line reaches the edges."""
    steps, values = series
    kept = slice(max(0, int(np.searchsorted(steps, low)) - 1), int(np.searchsorted(steps, high, "right")) + 1)
    return steps[kept], values[kept]


def _points(seeds: Mapping[str, Series]) -> list[dict[str, Any]]:
    """Average long series down, over the same steps for all seeds, so that a band can span them."""
    seeds = {label: series for label, series in seeds.items() if len(series[0])}
    if any(len(steps) > _MOST_POINTS for steps, _ in seeds.values()):
        first = min(steps[0] for steps, _ in seeds.values())
        last = max(steps[-1] for steps, _ in seeds.values())
        width = 2 ** math.ceil(math.log2(max(1, (last - first) / _MOST_POINTS)))
        for label, series in seeds.items():
            bins = Bins.of(*series).widened(width)
            middles = bins.first_step // width * width + width // 2
            seeds[label] = np.minimum(middles, last), bins.total / bins.size
    return [{"label": label, "x": steps, "y": values} for label, (steps, values) in seeds.items()]


def run_details(catalog: Catalog, row: Row, seed: int) -> dict[str, Any]:
    """Return one run's log, the names of its images, its mistakes, its provenance and its params."""
    trained, evaluated = catalog.files(row, seed), catalog.files(row, seed, evaluated=True)
    log = trained.get(LOG) or row.output
    images = defaultdict(list)
    for name in sorted(_images(catalog, row, seed)):
        path = PurePosixPath(name)
        images[unquote(path.parent.name if path.stem.startswith("step-") else path.stem)].append(name)
    mistakes: list[Block] = []
    for split, found in worst_mistakes(evaluated, 10).items():
        table = Table(
            ["example", *found.worst[0].facts], [[one.where, *one.facts.values()] for one in found.worst]
        )
        mistakes += [Heading(f"Worst examples of {split}"), table]
    params = Table(["key", "value"], [[key, setting(value)] for key, value in row.params.items()])
    return {
        "log": _tail(log) if log else None,
        "images": images,
        "blocks": _blocks([*mistakes, *_provenance(trained), Heading("Params"), params]),
    }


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
