"""Writes the scalars, images, statistics and other files that a user's code gives to a run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote, unquote

from expcore.checkpoint.checkpointer import Checkpointer
from expcore.errors import UserError, suggestion
from expcore.runs.history import History
from expcore.runs.images import image_grid, save_images
from expcore.runs.loggers import Loggers, TensorBoardLogger
from expcore.util.history import read_history
from expcore.util.layout import HISTORY, step_name
from expcore.util.records import read_json, write_json

_STATS = "stats"


class Recorder(Protocol):
    def path(self, name: str | os.PathLike[str]) -> Path: ...
    def log_scalars(self, values: Mapping[str, Any], step: int, epoch: int | None) -> None: ...
    def log_images(self, name: str, images: Any, step: int, **options: Any) -> None: ...
    def save_stats(self, key: int | str, values: Any) -> None: ...


class RunRecorder:
    """Writes into the run's folder on the rank that `writes`, and discards the values on the others."""

    def __init__(
        self,
        folder: Path,
        checkpointer: Checkpointer,
        tensorboard: TensorBoardLogger | None,
        loggers: Loggers | None,
        *,
        writes: bool,
    ) -> None:
        self._folder, self._muted, self._tensorboard = folder, not writes, tensorboard
        self._receivers = [receiver for receiver in (tensorboard, loggers) if receiver is not None]
        sink = self._pass_on if self._receivers else None
        self.history = History(folder / HISTORY, checkpointer.loaded.get("history"), sink) if writes else None
        self._averages = not checkpointer.is_outdated  # One history keeps to one rule.
        if loggers and checkpointer.resumed:
            loggers.catch_up(read_history(folder / HISTORY))
        self.refusal: str | None = None
        """Why the run cannot be written to, or None while it can."""

    def require_writable(self) -> None:
        if self.refusal:
            raise UserError(f"The run {self._folder} {self.refusal}, so nothing can be written to it.")

    def path(self, name: str | os.PathLike[str]) -> Path:
        if self.refusal is None:
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def log_scalars(self, values: Mapping[str, Any], step: int, epoch: int | None) -> None:
        """Add values to the step's row. A name that is logged again in one step gets the mean."""
        self.require_writable()
        if self.history is not None and not self._muted:
            self.history.log(step, values, epoch, replace=not self._averages)

    def set_scalars(self, values: Mapping[str, Any], step: int, epoch: int | None) -> None:
        """Put the Trainer's own values in the step's row, in place of any of those names."""
        if self.history is not None and not self._muted:
            self.history.log(step, values, epoch, replace=True)

    def log_images(self, name: str, images: Any, step: int, **options: Any) -> None:
        self.require_writable()
        if not self._muted:
            folder = self._folder / "images" / file_name(name)
            save_images(folder / step_name(step, ".png"), images, **options)
            for receiver in self._receivers:
                receiver.add_image(name, image_grid(images, **options), step)

    def save_stats(self, key: int | str, values: Any) -> None:
        self.require_writable()
        if not self._muted:
            save_stats(self._folder, key, values)

    @contextmanager
    def muted(self) -> Iterator[None]:
        before, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = before

    def state_dict(self) -> dict[str, Any]:
        """Return how far the logs have got, so that a resume can cut them back to there."""
        return {
            "history": self.history and self.history.state_dict(),
            "tensorboard": self._tensorboard and self._tensorboard.state_dict(),
        }

    def close(self) -> None:
        if self.history:
            self.history.close()
        for receiver in self._receivers:
            receiver.close()

    def _pass_on(self, rows: Sequence[Mapping[str, Any]]) -> None:
        for receiver in self._receivers:
            receiver.add_rows(rows)


def file_name(name: str) -> str:
    """Escape `name` so that it is one harmless part of a path."""
    if not name:
        raise UserError("A name cannot be empty.")
    safe = quote(name, safe=" =,+")
    return "%2E" + safe[1:] if safe.startswith(".") else safe


def save_stats(folder: Path, key: int | str, values: Any) -> None:
    write_json(_stats_path(folder, key), values)


def load_stats(folder: Path, key: int | str | None) -> Any:
    epochs = sorted(int(path.stem) for path in (folder / _STATS / "epochs").glob("*.json"))
    names = sorted(unquote(path.stem) for path in (folder / _STATS).glob("*.json"))
    if key is None and not epochs:
        raise UserError(f"{folder} has no statistics for any epoch.{suggestion('', names)}")
    path = _stats_path(folder, epochs[-1] if key is None else key)
    if not path.exists():
        raise UserError(f"{folder} has no statistics for {key!r}.{suggestion(key, [*names, *epochs])}")
    return read_json(path)


def _stats_path(folder: Path, key: int | str) -> Path:
    name = file_name(key) if isinstance(key, str) else f"epochs/{int(key):04d}"
    return folder / _STATS / f"{name}.json"
