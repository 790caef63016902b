"""Writes checkpoint files in the background, checks them when they are read, and keeps the newest two.

A checkpoint may need parts, which lie beside it: frozen tensors, written once, and the best weights.
In a sharded run every rank has a store, and each checkpoint or part is a folder with files from all of them.
"""

import ctypes
import logging
import pickle
import threading
import uuid
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from expcore.checkpoint.shard_files import ROWS, read_shards, write_shard
from expcore.checkpoint.sharded import is_sharded, local
from expcore.checkpoint.weights import identity_of, is_dense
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

_ARRAY = "__ndarray__"
_WORTH_SHARING = 2**20  # Fewer frozen bytes than this stay inside each checkpoint.
_WORTH_RESERVING = 2**24  # Fewer bytes of buffers than this are not faulted in ahead.
PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
StateKey = tuple[str, str]
"""The name of a tracked state, and a key in its state dict."""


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
                self.needs = list(checkpoint["needs"])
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


def storable(value: Any, where: str, on_tensor: Callable[[Tensor, str], Any]) -> Any:
    """Convert `value` to the types that torch loads without running code."""
    if is_sharded(value):
        return {ROWS: (on_tensor(local(value), where), len(value))}
    if isinstance(value, Tensor):
        return on_tensor(value, where)
    if type(value) in PLAIN:
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {_ARRAY: on_tensor(torch.from_numpy(value.copy()), where)}
    if isinstance(value, Mapping):
        items = {
            storable(key, where, on_tensor): storable(item, f"{where}.{key}", on_tensor)
            for key, item in value.items()
        }
        return Counter(items) if isinstance(value, Counter) else items
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(storable(item, f"{where}[{index}]", on_tensor) for index, item in enumerate(value))
    raise UserError(
        f"Cannot save {where}: a {type(value).__name__} would have to be pickled. "
        "Have state_dict() return only tensors, arrays, numbers, text, lists and dicts."
    )


def restored(value: Any) -> Any:
    """Undo `storable`."""
    if type(value) is dict and _ARRAY in value:
        return value[_ARRAY].numpy()
    if type(value) is dict:
        return {key: restored(item) for key, item in value.items()}
    return type(value)(map(restored, value)) if type(value) in (list, tuple) else value


def on_cpu(value: Any, *, copy: bool) -> Any:
    """Return `storable(value)` with its tensors on the CPU."""
    copier = _once_each(lambda tensor, _: tensor.detach().to("cpu", copy=True))
    return storable(
        value,
        "run",
        lambda tensor, where: copier(tensor, where) if copy or not tensor.is_cpu else tensor.detach(),
    )


def _once_each(copy: Callable[[Tensor, str], Tensor]) -> Callable[[Tensor, str], Tensor]:
    """Wrap `copy` so that tied tensors share one copy, and so are written once."""
    copies: dict[object, tuple[Tensor, Tensor]] = {}

    def cached(tensor: Tensor, where: str) -> Tensor:
        if (identity := identity_of(tensor)) not in copies:
            # The original is kept, since a freed tensor's address could be reused.
            copies[identity] = tensor, copy(tensor, where)
        return copies[identity][1]

    return cached


class StagingBuffers:
    """Copies states into reused buffers, and leaves out frozen tensors that a part already contains."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._on_disk: dict[StateKey, tuple[str, Tensor]] = {}
        self._changing: set[StateKey] = set()
        self.reserved: dict[object, list[Tensor]] = {}

    def remember(self, checkpoint: Mapping[str, Any]) -> None:
        """Take the frozen tensors of a checkpoint that was just read as already written."""
        for file, keys in checkpoint["shared"].items():
            for state, key in keys:
                self._on_disk[state, key] = file, checkpoint["states"][state][key]

    def files(self) -> set[str]:
        return {file for file, _ in self._on_disk.values()}

    def reserve(self, states: Mapping[str, Mapping[str, Any]]) -> list[Tensor]:
        """Allocate the buffers that a copy of `states` still lacks, and return them, untouched."""
        wanted: dict[object, Tensor] = {}
        for name, state in states.items():
            unwritten = [value for key, value in state.items() if (name, key) not in self._on_disk]
            storable(unwritten, name, lambda tensor, _: wanted.setdefault(identity_of(tensor), tensor))
        unclaimed, new = Counter(map(_form, chain(self._buffers.values(), *self.reserved.values()))), []
        for tensor in filter(is_dense, wanted.values()):
            unclaimed[form := _form(tensor)] -= 1
            if unclaimed[form] < 0 and type(tensor) in (
                Tensor,
                nn.Parameter,
            ):  # A subclass may own no memory.
                new.append(torch.empty_like(tensor, device="cpu", requires_grad=False))
                self.reserved.setdefault(form, []).append(new[-1])
        return new

    def stage(
        self, checkpoint: Mapping[str, Any], frozen: Set[StateKey], new_file: str
    ) -> tuple[dict[str, Any], dict[StateKey, Tensor]]:
        """Return the copy, with None for each shared tensor, and the tensors to write to `new_file` first."""
        states = {name: dict(state) for name, state in checkpoint["states"].items()}
        for entry, (_, written) in list(self._on_disk.items()):
            if entry[0] not in states:
                continue
            if entry not in frozen or not _same_bits(states[entry[0]][entry[1]], written):
                del self._on_disk[entry]
                self._changing.add(entry)
        unwritten = sorted(frozen - self._on_disk.keys() - self._changing)
        new = {(state, key): states[state][key] for state, key in unwritten}
        if sum(tensor.nbytes for tensor in new.values()) < _WORTH_SHARING:
            new = {}
        copy = _once_each(self._copy)
        for entry, tensor in new.items():
            new[entry] = copy(tensor, "shared")
            self._buffers.pop("shared", None)
            self._on_disk[entry] = new_file, new[entry]
        shared: dict[str, list[StateKey]] = {}
        for entry, (file, _) in self._on_disk.items():
            if entry[0] in states:
                shared.setdefault(file, []).append(entry)
                states[entry[0]][entry[1]] = None
        return storable({**checkpoint, "states": states, "shared": shared}, "run", copy), new

    def _copy(self, tensor: Tensor, where: str) -> Tensor:
        if not is_dense(tensor):
            return tensor.detach().to("cpu", copy=True)
        buffer = self._buffers.get(where)
        if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
            spare = self.reserved.get(_form(tensor))
            buffer = spare.pop() if spare else torch.empty_like(tensor, device="cpu", requires_grad=False)
            self._buffers[where] = buffer
        return buffer.copy_(tensor.detach())


def _form(tensor: Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()


def _same_bits(live: Tensor, written: Tensor) -> bool:
    if live.shape != written.shape or live.dtype != written.dtype:
        return False
    # Comparing them as integers means that NaN equals itself and -0.0 differs from 0.0.
    whole = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(live.element_size(), torch.int64)
    first, second = (tensor.detach().cpu().reshape(-1).view(whole) for tensor in (live, written))
    return torch.equal(first, second)
