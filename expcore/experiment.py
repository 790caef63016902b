"""Defines `Experiment`, which gives a notebook any result by its name."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from expcore.errors import UserError, suggestion
from expcore.results.revisions import WORKSPACE
from expcore.results.run_files import Files, RunFiles
from expcore.results.staleness import load_current, stale_notes
from expcore.util.layout import HISTORY, examples_file
from expcore.util.text import seed_list, unguard

if TYPE_CHECKING:
    import torch

    from expcore.data import Data
    from expcore.task import Task


class _Params(dict[str, Any]):
    """Holds nested params. A dotted key, such as "optimizer.params.lr", reaches into them too."""

    def __missing__(self, key: str) -> Any:
        section, dot, rest = key.partition(".")
        if not dot or not isinstance(self.get(section), dict):
            raise KeyError(key)
        return _Params(self[section])[rest]


class Experiment:
    """The results of a DVC experiment, a git revision or `workspace`. `NAME:variant` picks a variant.

    It looks for the project in the working directory and above. Only `load` and `data` import torch.
    With `current`, stale results are refused.
    """

    def __init__(self, name: str = WORKSPACE, *, current: bool = False) -> None:
        here = Path.cwd()
        root = next((each for each in (here, *here.parents) if (each / "dvc.yaml").exists()), None)
        if root is None:
            raise UserError("There is no dvc.yaml in this folder or above it. Go to the project's folder.")
        self._root, (self._result,) = root, load_current(root, [name], anyway=not current)
        self._files = RunFiles(root, self._result)
        self.name, self.seeds = name, list(self._result.summary.seeds)
        self.params: dict[str, Any] = _Params(seeds=list(self.seeds))
        """These are the params that made the results, with defaults filled in and secrets hidden."""
        for key, value in self._result.summary.record.params.items():
            *sections, last = key.split(".")
            node = self.params
            for section in sections:
                node = node.setdefault(section, {})
            node[last] = value
            if last == "target":
                node.setdefault("params", {})
        self.stale = list(self._result.stale)
        """This lists what has changed since the results were made. All that they give is still their own."""
        for note in stale_notes([self._result]):
            logging.getLogger("expcore").warning("%s", note)

    def __repr__(self) -> str:
        return f"Experiment({self.name!r})"

    def metrics(self) -> pd.DataFrame:
        """Return a row for each seed, as in seeds.csv."""
        scores = self._result.summary.scores
        values = {
            name: pd.array([each[seed] for seed in self.seeds], "float64") for name, each in scores.items()
        }
        return pd.DataFrame({"seed": self.seeds, **values})

    def history(self) -> pd.DataFrame:
        """Return every seed's rows of history.csv."""
        frames = {
            seed: pd.read_csv(self._trained(seed)[HISTORY], engine="pyarrow").rename(columns=unguard)
            for seed in self.seeds
        }
        return _with_seeds(frames)

    def examples(self, split: str = "test") -> pd.DataFrame:
        """Return every seed's row for each example of a split. `index` is its place in that seed's split."""
        frames = {}
        for seed in self.seeds:
            files = self._found(self._files.evaluated(seed), seed)
            if examples_file(split) not in files:
                splits = [Path(name).stem for name in files if name.startswith("examples/")]
                fix = (
                    suggestion(split, splits)
                    or " An earlier release made it: run `dvc repro -f -s evaluate`."
                )
                raise UserError(f"{self.name} has no examples of the split {split!r}.{fix}")
            frames[seed] = pd.read_parquet(files[examples_file(split)])
        return _with_seeds(frames)

    def load(self, seed: int | None = None, *, device: str | torch.device = "cpu") -> Task:
        """Load a seed's trained task, by default the first, with the code that trained it.

        It runs that revision's code, so load only revisions that you trust.
        """
        from expcore.rebuilding import rebuild_task

        return rebuild_task(self._root, self._result.revision, self._trained(seed), device)

    def data(self, seed: int | None = None) -> Data:
        """Return the very splits that a seed, by default the first, was trained and scored on."""
        from expcore.rebuilding import rebuild_data

        return rebuild_data(self._root, self._result.revision, self._trained(seed))

    def _trained(self, seed: int | None) -> Files:
        seed = self.seeds[0] if seed is None else seed
        if seed not in self.seeds:
            raise UserError(f"{self.name} has no seed {seed}. It has {seed_list(self.seeds)}.")
        return self._found(self._files.trained(seed), seed)

    def _found(self, files: Files, seed: int) -> Files:
        if not files:
            fetch = (
                "`dvc exp pull`"
                if self._result.revision.baseline
                else "`dvc pull`, or `dvc fetch --all-commits`"
            )
            raise UserError(f"Seed {seed} of {self.name} is not on this machine. Fetch its run with {fetch}.")
        return files


def _with_seeds(frames: dict[int, pd.DataFrame]) -> pd.DataFrame:
    """A column of the user's own that is named seed gives way."""
    renamed = {seed: frame.rename(columns={"seed": "seed_"}) for seed, frame in frames.items()}
    return pd.concat(renamed, names=["seed", None]).reset_index(level="seed").reset_index(drop=True)
