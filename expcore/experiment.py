"""Defines `Experiment`, which gives a notebook any result by its name."""

from __future__ import annotations

import base64
import io
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from PIL import Image

from expcore.config.values import diff
from expcore.config.variants import BASE
from expcore.dvc.checkout import folder_until_exit
from expcore.errors import UserError, suggestion
from expcore.evaluation.mistakes import class_name, rank_mistakes, read_columns, read_shown
from expcore.results.revisions import WORKSPACE, RunFiles, load_all, resolve_run, split_name, variant_names
from expcore.results.settings import filled_params
from expcore.results.staleness import load_current, require_current, stale_notes, with_staleness
from expcore.results.verdicts import all_metrics
from expcore.runs.folder import Files, copy_files
from expcore.util.history import read_frame
from expcore.util.layout import CONFIG, HISTORY, PARENTS, PROVENANCE, STATUS, TASK, WEIGHTS, examples_file
from expcore.util.text import seed_list

if TYPE_CHECKING:
    import torch

    from expcore.data import Data
    from expcore.evaluation.loading import RunSource
    from expcore.task import Task


class _Params(dict[str, Any]):
    """Nested params. A dotted key, such as "optimizer.params.lr", reaches into them too."""

    def __missing__(self, key: str) -> Any:
        section, dot, rest = key.partition(".")
        if not dot or not isinstance(self.get(section), dict):
            raise KeyError(key)
        return _Params(self[section])[rest]


class Experiment:
    """The results of a DVC experiment, a git revision or `workspace`.

    It takes the names that the commands do: `wide` or `HEAD:wide` is a variant, and `wide-0` one seed of it.
    It looks for the project in the working directory and above. Only `load` and `data` import torch.
    With `current`, stale results are refused.

        best = expcore.Experiment("lower-lr")
        best.metrics()["test/accuracy"].mean(), best.load(seed=0)
    """

    def __init__(self, name: str = WORKSPACE, *, current: bool = False) -> None:
        here = Path.cwd()
        root = next((folder for folder in (here, *here.parents) if (folder / "dvc.yaml").exists()), None)
        if root is None:
            raise UserError("There is no dvc.yaml in this folder or above it. Go to the project's folder.")
        revision, seed = resolve_run(root, name)
        self._root, self.result = root, load_current(root, [revision.name], anyway=not current)[0]
        self._files, self._current = RunFiles(root, self.result), current
        self.name, self.seeds = name, list(self.result.summary.seeds)
        if seed is not None:
            self.seeds = [self._seed(seed)]
        self.variants = variant_names(root, self.result.revision)
        """The names of the revision's variants, without the base."""
        self.params: dict[str, Any] = _Params(seeds=list(self.result.summary.seeds))
        """The params that made the results, with defaults filled in and secrets hidden."""
        for key, value in self.result.summary.record.params.items():
            *sections, last = key.split(".")
            node = self.params
            for section in sections:
                node = node.setdefault(section, {})
            node[last] = value
            if last == "target":
                node.setdefault("params", {})
        self.stale = list(self.result.stale)
        """What has changed since the results were made. The methods still give those results' own values."""
        for note in stale_notes([self.result]):
            logging.getLogger("expcore").warning("%s", note)

    def __repr__(self) -> str:
        return f"Experiment({self.name!r})"

    def metrics(self) -> pd.DataFrame:
        """Return a row for each seed, as in seeds.csv."""
        scores = self.result.summary.scores
        values = {name: pd.array([scores[name][seed] for seed in self.seeds], "float64") for name in scores}
        return pd.DataFrame({"seed": self.seeds, **values})

    def study(self) -> pd.DataFrame:
        """Return a row for each run of the base and of every variant.

        The columns are `variant`, `seed`, the axes of `presets`, the params that differ, and the metrics. A
        param that is left out has its target's default. Lists become tuples, which pandas can group by.

            expcore.Experiment().study().groupby(["dataset", "method"])["test/accuracy"].mean()
        """
        revisions = [self.result.revision.select(variant) for variant in (BASE, *self.variants)]
        found, missing = load_all(self._root, revisions)
        if missing and (self._current or not found):
            raise UserError(missing[0])
        results = with_staleness(self._root, found)
        if self._current:
            require_current(results)
        for note in [*missing, *stale_notes(results)]:
            logging.getLogger("expcore").warning("%s", note)
        params, metrics, rows = diff(*filled_params(results)), all_metrics(results), []
        for index, result in enumerate(results):
            summary = result.summary
            settings = {
                f"presets.{axis}" if axis in ("variant", "seed", *params) else axis: name
                for axis, name in summary.record.position.axes.items()
            }
            settings |= {key: _hashable(values[index]) for key, values in params.items()}
            for seed in summary.seeds:
                scores = {metric: summary.scores.get(metric, {}).get(seed) for metric in metrics}
                rows.append({"variant": summary.variant, "seed": seed, **settings, **scores})
        return pd.DataFrame(rows).astype(dict.fromkeys(metrics, "float64"))

    def history(self) -> pd.DataFrame:
        """Return every seed's rows of history.csv."""
        return _with_seeds({seed: read_frame(self._trained(seed)[HISTORY]) for seed in self.seeds})

    def examples(self, split: str = "test") -> pd.DataFrame:
        """Return every seed's row for each example of a split. `index` is its place in that seed's split.

        `mistake` ranks each seed's mistakes from 1, and the worst have their `picture` or their `cells`.

            expcore.Experiment().examples("test").query("seed == 0 and mistake <= 5")
        """
        frames = {}
        for seed in self.seeds:
            files = self._found(self._files.evaluated(seed), seed)
            if examples_file(split) not in files:
                splits = [Path(name).stem for name in files if name.startswith("examples/")]
                older = " An earlier release made it: run `dvc repro -f -s evaluate`."
                fix = suggestion(split, splits) or older
                raise UserError(f"{self.name} has no examples of the split {split!r}.{fix}")
            frames[seed] = _examples(files, split)
        return _with_seeds(frames)

    def load(self, seed: int | None = None, *, device: str | torch.device = "cpu") -> Task:
        """Load a seed's trained task, by default the first, with the code that trained it.

        It runs that revision's code, so load only revisions that you trust.
        """
        from expcore.evaluation.loading import load_task

        return load_task(self._folder(seed, WEIGHTS), device, self._source())

    def data(self, seed: int | None = None) -> Data:
        """Return the very splits that a seed, by default the first, was trained and scored on."""
        from expcore.evaluation.loading import load_data

        return load_data(self._folder(seed), self._source())

    def _source(self) -> RunSource:
        from expcore.evaluation.loading import RunSource

        revision = self.result.revision
        apply = f"`dvc exp apply {split_name(revision.name)[0]}`"
        how = apply if revision.baseline else "`git checkout` and `dvc checkout`"
        rerun = "Run `dvc repro`, or name a commit or an experiment."
        fix = f"Restore it with {how}." if revision.commit else rerun
        return RunSource(self._root, self.name, revision.commit, fix)

    def _folder(self, seed: int | None, *more: str) -> Path:
        """Return a seed's folder in the workspace, or a copy of its records and `more` from the cache."""
        files, names = self._trained(seed), (STATUS, CONFIG, TASK, PROVENANCE, *more)
        if files[PROVENANCE].name == PROVENANCE:
            return files[PROVENANCE].parent
        if absent := [name for name in names if name not in files]:
            raise UserError(f"DVC's cache lacks the run's {absent[0]}. Fetch it with `dvc pull`.")
        wanted = {name: path for name, path in files.items() if name in names or name.startswith(PARENTS)}
        return copy_files(wanted, folder_until_exit())

    def _seed(self, seed: int | None) -> int:
        if seed is not None and seed not in self.seeds:
            raise UserError(f"{self.name} has no seed {seed}. It has {seed_list(self.seeds)}.")
        return self.seeds[0] if seed is None else seed

    def _trained(self, seed: int | None) -> Files:
        seed = self._seed(seed)
        return self._found(self._files.trained(seed), seed)

    def _found(self, files: Files, seed: int) -> Files:
        if not files:
            is_experiment = self.result.revision.baseline
            fetch = "`expcore pull`" if is_experiment else "`dvc pull`, or `dvc fetch --all-commits`"
            raise UserError(f"Seed {seed} of {self.name} is not on this machine. Fetch its run with {fetch}.")
        return files


def _examples(evaluated: Files, split: str) -> pd.DataFrame:
    """Read a split's saved outputs, and add the columns that show its mistakes. The task's own are kept."""
    frame = pd.read_parquet(path := evaluated[examples_file(split)])
    (columns, classes), shown = read_columns(path), read_shown(evaluated, split)
    added: dict[str, Any] = {
        f"{name}_name": [class_name(value, classes) for value in columns[name]]
        for name in ("target", "prediction")
        if classes and name in columns
    }
    order = rank_mistakes(columns, classes).order
    added["mistake"] = pd.Series(range(1, len(order) + 1), order, "float64")
    pictures = {index: _picture(own["picture"]) for index, own in shown.items() if "picture" in own}
    cells = {index: own["cells"] for index, own in shown.items() if "cells" in own}
    for name, found in {"picture": pictures, "cells": cells}.items():
        if found:
            added[name] = pd.Series(np.fromiter(map(found.get, frame.index), object))
    return frame.assign(**{name: values for name, values in added.items() if name not in frame})


def _picture(png: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"])


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _with_seeds(frames: dict[int, pd.DataFrame]) -> pd.DataFrame:
    """Join the seeds' frames, renaming any existing `seed` column."""
    renamed = {seed: frame.rename(columns={"seed": "seed_"}) for seed, frame in frames.items()}
    return pd.concat(renamed, names=["seed", None]).reset_index(level="seed").reset_index(drop=True)
