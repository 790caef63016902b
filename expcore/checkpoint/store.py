"""Writes checkpoint files in the background, checks them when they are read, and keeps the newest two.

A checkpoint may need parts, which lie beside it: frozen tensors, written once, and the best weights.
In a sharded run every rank has a store, and each checkpoint or part is a folder with files from all of them.
"""

import ctypes
import logging
import pickle
import uuid
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import torch

from expcore.checkpoint.shard_files import read_shards, write_shard
from expcore.checkpoint.staging import BackgroundWriter, StagingBuffers, StateKey
from expcore.checkpoint.storable import on_cpu, restored
from expcore.errors import UserError
from expcore.util.atomic import remove, replacing, sync_file, writing
from expcore.util.history import history_lines
from expcore.util.layout import CHECKPOINTS, HISTORY, SHARDS, saved_checkpoints, step_name
from expcore.util.ranks import Ranks
from expcore.util.records import check_format

FORMAT = 1
PARTS = "parts"
_DAMAGE = (
    OSError,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    pickle.PickleError,
)

_WORTH_RESERVING = 2**24  # Fewer bytes of buffers than this are not faulted in ahead.

log = logging.getLogger("expcore")


class Damaged(UserError):
    """A checkpoint fails its checksums, or lacks a part."""


def read_checkpoint(path: Path, shards: Ranks | None = None) -> dict[str, Any]:
    """Read a checkpoint or a part onto the CPU, with the frozen tensors that it refers to.

    Its tensors are whole, except that one of the `shards` gets only its own rows of a sharded checkpoint.
    """
    checkpoint = check_format(restored(_read(path, shards)), FORMAT, path)
    parts = path.parent if path.parent.name == PARTS else path.parent / PARTS
    for file, keys in checkpoint["shared"].items():
        tensors = _read(parts / Path(file).name)
        for state, key in keys:
            checkpoint["states"][state][key] = tensors[state, key]
    return checkpoint


def write_checkpoint(
    path: Path, checkpoint: Mapping[str, Any], needs: Sequence[str] = (), shards: Ranks | None = None
) -> None:
    """Write a checkpoint that needs no frozen tensors from a part, and wait for that."""
    whole = {**checkpoint, "format": FORMAT, "shared": {}, "needs": list(needs)}
    # The file must open on a machine with no GPU.
    _write(_located(path, shards), on_cpu(whole, copy=False), shards)
    if shards:
        shards.gather(None)


class CheckpointStore:
    def __init__(self, run_folder: Path, shards: Ranks | None = None) -> None:
        """`shards` are the ranks of a sharded run. All of them must then make the same calls."""
        self._shards, self._is_owner = shards, not (shards and shards.rank)
        self.needs: list[str] = []
        """The parts that the next checkpoint will refer to."""
        self._run = run_folder
        self._parts = run_folder / CHECKPOINTS / PARTS
        self._staging = StagingBuffers()
        # The newest two checkpoints use these parts. At first they could use any.
        self._in_use = [{path.name for path in self._parts.glob("*")}] * 2
        self._files_of: dict[str, set[str]] = {}
        self.writer = BackgroundWriter(run_folder / CHECKPOINTS)

    def newest(self, *, tidy: bool) -> dict[str, Any] | None:
        """Read the newest whole checkpoint, if there is any checkpoint. `tidy` sets damaged ones aside."""
        damaged: list[tuple[Path, Damaged]] = []
        saved = saved_checkpoints(self._run)
        # An unfinished checkpoint must not be completed by the files of a later start.
        for path in set((self._run / CHECKPOINTS).glob(f"*{SHARDS}")) - set(saved) if tidy else ():
            with writing(path):
                remove(path)
        for path in reversed(saved):
            try:
                checkpoint = self._read_whole(path)
            except Damaged as error:
                damaged.append((path, error))
                continue
            for bad, why in damaged:
                log.warning("%s Falling back to the checkpoint of step %d.", why, checkpoint["step"])
                if tidy:
                    with writing(bad):
                        remove(bad.with_suffix(".damaged"))
                        bad.replace(bad.with_suffix(".damaged"))
            if tidy:
                self._staging.remember(checkpoint)
            return checkpoint
        if damaged:
            raise Damaged(
                f"Every checkpoint of this run is damaged. {damaged[0][1]} "
                f"To start again, delete {self._run} and run the same command."
            )
        return None

    def reserve(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        """Fault in the first checkpoint's buffers in the background. That takes longer than the copy does."""
        if self.writer.busy:
            return
        buffers = self._staging.reserve(states)

        def job() -> None:
            for buffer in buffers:  # Unlike `zero_`, this starts no second pool of torch's threads.
                ctypes.memset(buffer.data_ptr(), 0, buffer.nbytes)

        if sum(buffer.nbytes for buffer in buffers) >= _WORTH_RESERVING:
            self.writer.start(job)

    def save(self, checkpoint: Mapping[str, Any], frozen: Set[StateKey]) -> None:
        """Copy the state, and return while the copy is being written."""
        path = self._run / CHECKPOINTS / step_name(checkpoint["step"], SHARDS if self._shards else ".pt")
        write, files = self._prepare(path, checkpoint, frozen)
        self._staging.reserved.clear()
        files = files.union(*(self._files_of[name] for name in self.needs))
        self._in_use = [self._in_use[0 if path.exists() else 1], files]

        def job() -> None:
            with writing(self._run / HISTORY):
                sync_file(self._run / HISTORY)  # The checkpoint counts on these rows.
            write()
            for old in [other for other in saved_checkpoints(self._run) if other != path][:-1]:
                remove(old)
            self._remove_parts_but(set())

        self.writer.start(job if self._is_owner else write)

    def save_part(self, name: str, states: Mapping[str, Any], frozen: Set[StateKey]) -> None:
        """Write states that later checkpoints refer to, in place of the part before."""
        name = _located(Path(name), self._shards).name
        write, files = self._prepare(self._parts / name, {"states": states}, frozen)
        self.needs = [name]
        self._files_of = {name: files | {name}}

        def job() -> None:
            write()
            self._remove_parts_but(files | {name})

        self.writer.start(job if self._is_owner else write)

    def read_part(self, name: str) -> dict[str, Any]:
        self.wait()
        return dict(read_checkpoint(self._parts / name, self._shards)["states"])

    def wait(self) -> None:
        """Wait until what was saved last is whole on the disk."""
        self.writer.wait()
        if self._shards:
            self._shards.gather(None)

    def release(self) -> None:
        """Free the buffers, when no more checkpoints will come."""
        self.wait()
        self._staging = StagingBuffers()

    def _read_whole(self, path: Path) -> dict[str, Any]:
        checkpoint = read_checkpoint(path, self._shards)
        for name in checkpoint["needs"]:
            part = read_checkpoint(self._parts / Path(name).name, self._shards)
            self._files_of[name] = {name, *part["shared"]}
        if sum(1 for _ in history_lines(self._run / HISTORY)) < checkpoint["history"]["rows"]:
            raise Damaged(f"{self._run / HISTORY} lacks rows that {path.name} counts on.")
        return checkpoint

    def _prepare(
        self, path: Path, checkpoint: Mapping[str, Any], frozen: Set[StateKey]
    ) -> tuple[Callable[[], None], set[str]]:
        self.wait()
        shared_file = f"frozen-{uuid.uuid4().hex[:12]}.pt"
        whole = {**checkpoint, "format": FORMAT, "needs": self.needs}
        copy, new = self._staging.stage(whole, frozen, shared_file)

        def write() -> None:
            if new:
                _write(self._parts / shared_file, new)
            _write(path, copy, self._shards)

        return write, set(copy["shared"])

    def _remove_parts_but(self, kept: set[str]) -> None:
        kept = kept.union(*self._in_use, self._staging.files())
        for path in self._parts.glob("*"):
            if path.name not in kept:
                remove(path)


def _located(path: Path, shards: Ranks | None) -> Path:
    return path.with_suffix(SHARDS) if shards else path


def _write(path: Path, content: Any, shards: Ranks | None = None) -> None:
    if shards:
        return write_shard(path, content, shards)
    torch.serialization.set_crc32_options(True)
    # Through a file object, torch keeps the file's name out of it, and a full disk shows as OSError.
    with replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _read(path: Path, shards: Ranks | None = None) -> Any:
    try:
        if path.suffix == SHARDS:
            return read_shards(path, shards)
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not check them
            if (bad := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{bad} fails its checksum")
        # Mapped into memory, a whole checkpoint is shared by the ranks that each take their rows from it.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=shards is not None)
    except _DAMAGE as error:
        reason = str(error).partition("\n")[0][:120]
        raise Damaged(f"{path} is damaged ({reason}).") from error
