"""Writes checkpoint files in the background, checks them when they are read, and keeps the newest two.

A checkpoint may need parts, which lie beside it: frozen tensors, written once, and the best weights.
"""

import logging
import pickle
import threading
import uuid
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import torch

from expcore.checkpoint.staging import StagingBuffers, StateKey, on_cpu, restored
from expcore.errors import UserError
from expcore.util.atomic import replacing, sync_file, writing
from expcore.util.history import history_lines
from expcore.util.layout import CHECKPOINTS, HISTORY, saved_checkpoints, step_name
from expcore.util.records import check_format

FORMAT = 1
PARTS = "parts"
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error, pickle.PickleError)

log = logging.getLogger("expcore")


class Damaged(UserError):
    """A checkpoint fails its checksums, or lacks a part."""


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint or a part onto the CPU, with the frozen tensors that it refers to."""
    checkpoint = check_format(restored(_read(path)), FORMAT, path)
    parts = path.parent if path.parent.name == PARTS else path.parent / PARTS
    for file, keys in checkpoint["shared"].items():
        tensors = _read(parts / Path(file).name)
        for state, key in keys:
            checkpoint["states"][state][key] = tensors[state, key]
    return checkpoint


def write_checkpoint(path: Path, checkpoint: Mapping[str, Any], needs: Sequence[str] = ()) -> None:
    """Write one file that holds all its states, now."""
    whole = {**checkpoint, "format": FORMAT, "shared": {}, "needs": list(needs)}
    _write(path, on_cpu(whole, copy=False))  # The file must open on a machine with no GPU.


class CheckpointStore:
    def __init__(self, run_folder: Path) -> None:
        self.needs: list[str] = []
        """The next checkpoint refers to these parts."""
        self._run = run_folder
        self._parts = run_folder / CHECKPOINTS / PARTS
        self._staging = StagingBuffers()
        # The newest two checkpoints use these parts. At first they could use any.
        self._in_use = [{path.name for path in self._parts.glob("*.pt")}] * 2
        self._files_of: dict[str, set[str]] = {}
        self.writer = BackgroundWriter(run_folder / CHECKPOINTS)

    def newest(self, *, tidy: bool) -> dict[str, Any] | None:
        """Read the newest whole checkpoint, if there is any checkpoint. `tidy` sets damaged ones aside."""
        damaged: list[tuple[Path, Damaged]] = []
        for path in reversed(saved_checkpoints(self._run)):
            try:
                checkpoint = self._read_whole(path)
            except Damaged as error:
                damaged.append((path, error))
                continue
            for bad, why in damaged:
                log.warning("%s Falling back to the checkpoint of step %d.", why, checkpoint["step"])
                if tidy:
                    with writing(bad):
                        bad.replace(bad.with_suffix(".damaged"))
            if tidy:
                self._staging.remember(checkpoint)
                self.needs = list(checkpoint["needs"])
            return checkpoint
        if damaged:
            raise Damaged(
                f"Every checkpoint of this run is damaged. {damaged[0][1]} "
                f"To start again, delete {self._run} and run the same command."
            )
        return None

    def save(self, checkpoint: Mapping[str, Any], frozen: Set[StateKey]) -> None:
        """Copy the state, and return while the copy is being written."""
        path = self._run / CHECKPOINTS / step_name(checkpoint["step"], ".pt")
        write, files = self._prepare(path, checkpoint, frozen)
        files = files.union(*(self._files_of[name] for name in self.needs))
        self._in_use = [self._in_use[0 if path.exists() else 1], files]

        def job() -> None:
            with writing(self._run / HISTORY):
                sync_file(self._run / HISTORY)  # The checkpoint counts on these rows.
            write()
            for old in saved_checkpoints(self._run)[:-2]:
                old.unlink()
            self._remove_parts_but(set())

        self.writer.start(job)

    def save_part(self, name: str, states: Mapping[str, Any], frozen: Set[StateKey]) -> None:
        """Write states that later checkpoints refer to, in place of the part before."""
        write, files = self._prepare(self._parts / name, {"states": states}, frozen)
        self.needs = [name]
        self._files_of = {name: files | {name}}

        def job() -> None:
            write()
            self._remove_parts_but(files | {name})

        self.writer.start(job)

    def read_part(self, name: str) -> dict[str, Any]:
        self.writer.wait()
        return dict(read_checkpoint(self._parts / name)["states"])

    def release(self) -> None:
        """Free the buffers, when no more checkpoints will come."""
        self.writer.wait()
        self._staging = StagingBuffers()

    def _read_whole(self, path: Path) -> dict[str, Any]:
        checkpoint = read_checkpoint(path)
        for name in checkpoint["needs"]:
            self._files_of[name] = {name, *read_checkpoint(self._parts / Path(name).name)["shared"]}
        if sum(1 for _ in history_lines(self._run / HISTORY)) < checkpoint["history"]["rows"]:
            raise Damaged(f"{self._run / HISTORY} lacks rows that {path.name} counts on.")
        return checkpoint

    def _prepare(
        self, path: Path, checkpoint: Mapping[str, Any], frozen: Set[StateKey]
    ) -> tuple[Callable[[], None], set[str]]:
        self.writer.wait()
        shared_file = f"frozen-{uuid.uuid4().hex[:12]}.pt"
        whole = {**checkpoint, "format": FORMAT, "needs": self.needs}
        copy, new = self._staging.stage(whole, frozen, shared_file)

        def write() -> None:
            if new:
                _write(self._parts / shared_file, new)
            _write(path, copy)

        return write, set(copy["shared"])

    def _remove_parts_but(self, kept: set[str]) -> None:
        kept = kept.union(*self._in_use, self._staging.files())
        for path in self._parts.glob("*.pt"):
            if path.name not in kept:
                path.unlink()


def _write(path: Path, content: Any) -> None:
    torch.serialization.set_crc32_options(True)
    # Through a file object, torch keeps the file's name out of it, and a full disk shows as OSError.
    with replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _read(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not check them
            if (bad := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{bad} fails its checksum")
        return torch.load(path, map_location="cpu", weights_only=True)
    except _DAMAGE as error:
        reason = str(error).partition("\n")[0][:120]
        raise Damaged(f"{path} is damaged ({reason}).") from error


class BackgroundWriter:
    """Runs one job at a time. A job's error stays in `error` until `wait` raises it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, job: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                with writing(self._folder):
                    job()
            except BaseException as error:
                self.error = error

        self._thread = threading.Thread(target=guarded, name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        error, self.error = self.error, None
        if error is not None:
            raise error
