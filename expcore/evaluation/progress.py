"""Saves the outputs of the batches that a rank has scored, so that a killed evaluation can continue.

Each save adds a part with the new batches, and then replaces the head, which counts the parts. An evaluation
that ends before its first save is due writes nothing.
"""

import logging
import math
import pickle
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from expcore.checkpoint.storable import restored, storable
from expcore.data.streams import packed, unpacked
from expcore.errors import UserError
from expcore.evaluation.task_state import StatefulMetrics
from expcore.util.atomic import remove, replacing, writing

log = logging.getLogger("expcore")

_FORMAT, _HEAD = 1, "head.pt"
_DAMAGE = (OSError, EOFError, LookupError, ValueError, RuntimeError, zipfile.BadZipFile, pickle.PickleError)


class ScoredBatch(NamedTuple):
    start: int
    examples: int
    outputs: dict[str, Any]
    not_per_example: list[str]


@dataclass
class _Pass:
    """One pass over a split, or over a block of it."""

    restored: list[ScoredBatch] = field(default_factory=list)
    unsaved: list[Any] = field(default_factory=list)
    metrics: Any = None
    """The state of the task's torchmetrics after the pass's latest batch."""


class SavedProgress:
    """Keeps one rank's scored batches in `folder`, and saves them every `seconds`.

    Saved batches are used again only if `key` is as it was. `notes()` is stored with them, and may raise a
    UserError to prevent a save. `accept(notes)` must also be true for them to be used.
    """

    def __init__(
        self,
        folder: Path,
        seconds: float | None,
        key: str,
        notes: Callable[[], Any] = lambda: None,
        accept: Callable[[Any], bool] = lambda notes: True,
    ) -> None:
        self._folder, self._key, self._notes = folder, key, notes
        self._seconds = math.inf if seconds is None else seconds
        self._due, self._parts = time.monotonic() + self._seconds, 0
        self._passes: dict[str, _Pass] = {}
        if folder.exists() and not self._restore(accept):
            self._parts, self._passes = 0, {}
            with writing(folder):
                remove(folder)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @property
    def is_on(self) -> bool:
        return self._due < math.inf

    def begin(self, name: str, metrics: StatefulMetrics) -> list[ScoredBatch]:
        """Return the batches that the pass has already scored, and restore the torchmetrics to match."""
        own = self._passes.setdefault(name, _Pass())
        batches, own.restored = own.restored, []
        if batches and metrics:
            metrics.load_state_dict(unpacked(packed(own.metrics)))
        return batches

    def add(self, name: str, batches: list[ScoredBatch], metrics: StatefulMetrics, *, is_last: bool) -> None:
        """Take a pass's next batches, and save if that is due. After a first save, each end is due."""
        own = self._passes[name]
        try:
            own.unsaved += batches
            own.metrics = unpacked(packed(metrics.state_dict()))  # This is a copy.
            if self.is_due or (is_last and self._parts and batches):
                self._save()
        except TypeError as error:
            self.end(f"the task's outputs contain a {error}, which would have to be pickled")
        except UserError as error:
            self.end(str(error).rstrip("."))

    def end(self, reason: str) -> None:
        """Save nothing more. What has been saved stays valid."""
        if self.is_due or self._parts:
            log.info("A kill would lose the evaluation's progress from here on: %s.", reason)
        self._due = math.inf
        for own in self._passes.values():
            own.unsaved = []

    def _save(self) -> None:
        head = {"format": _FORMAT, "key": self._key, "notes": self._notes(), "parts": self._parts + 1}
        head["metrics"] = {name: own.metrics for name, own in self._passes.items()}
        part = {name: list(map(tuple, own.unsaved)) for name, own in self._passes.items()}
        torch.serialization.set_crc32_options(True)
        for file, content in ((f"{self._parts}.pt", part), (_HEAD, head)):
            stored = storable(packed(content), "outputs", lambda tensor, _: tensor.cpu())
            with replacing(self._folder / file) as partial, partial.open("wb") as stream:
                try:
                    torch.save(stored, stream)
                except RuntimeError as error:  # torch reports a full disk in this way.
                    raise OSError(str(error)) from error
        for own in self._passes.values():
            own.unsaved = []
        self._parts, self._due = self._parts + 1, time.monotonic() + self._seconds

    def _restore(self, accept: Callable[[Any], bool]) -> bool:
        try:
            head = self._read(_HEAD)
            if (head["format"], head["key"]) != (_FORMAT, self._key):
                return False
            self._parts = head["parts"]
            self._passes = {name: _Pass(metrics=state) for name, state in head["metrics"].items()}
            for number in range(self._parts):
                for name, batches in self._read(f"{number}.pt").items():
                    self._passes[name].restored += map(ScoredBatch._make, batches)
        except _DAMAGE:
            return False
        if not accept(head["notes"]):
            return False
        count = sum(len(own.restored) for own in self._passes.values())
        log.info("Continuing the evaluation after %d saved batches.", count)
        return True

    def _read(self, file: str) -> Any:
        with zipfile.ZipFile(path := self._folder / file) as archive:  # torch does not check its checksums.
            if archive.testzip() is not None:
                raise zipfile.BadZipFile(file)
        return unpacked(restored(torch.load(path, map_location="cpu", weights_only=True)))
