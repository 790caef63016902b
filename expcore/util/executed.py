"""Checks at run time that a stage uses only the files in its plan, and records the variables that it reads.

Python tells an audit hook of each file that it opens, and of all code that it runs, whether by import,
`runpy` or `exec`. The notes go into files, so that data workers and ranks can add theirs, and a resume still
has them.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from itertools import islice
from pathlib import Path, PurePosixPath
from types import FrameType
from typing import Any

from expcore.errors import UserError
from expcore.util.installed import SITES, files_outside_sites
from expcore.util.secrets import recordable_value
from expcore.util.written import WrittenFiles, append_lines, end_entries, note_written, read_lines

FILES, VARIABLES = "unplanned.jsonl", "variables.jsonl"
OUTDATED = "<outdated>"
"""The reader that is noted for a cache which was written before the data changed."""

_LISTINGS = ("os.listdir", "os.scandir")
_EVENTS = frozenset(("exec", "open", "compile", "os.rename", "sqlite3.connect", *_LISTINGS))
_LIBRARY = str(Path(__file__).parents[1]) + os.sep
_BUILDER = str(Path(_LIBRARY, "config", "targets.py"))  # params.yaml may name `os.getenv` as a target.
# What these parts of expcore read for their own records is no input.
_BOOKKEEPERS = tuple(
    str(Path(_LIBRARY, name)) for name in ("plan", "dvc", "runs/provenance", "runs/git_state", "runs/loggers")
)
_INSTALLED = (*SITES, "__pycache__", ".egg-info", ".dist-info")

_GO_BETWEENS = ("os", "collections.abc", "posixpath", "ntpath")
_OF_THE_MACHINE = (
    *("HOME", "USER", "LOGNAME", "HOSTNAME", "PATH", "PWD", "SHELL", "TERM", "DISPLAY", "TMPDIR", "CI"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_*", "TORCHELASTIC_*", "NCCL_*"),
    *("*_VISIBLE_DEVICES", "*_NUM_THREADS", "SLURM_*", "DVC_*", "EXPCORE_*", "XDG_*", "PYTHON*"),
)


@dataclass(frozen=True)
class ExecutionWatch:
    """The settings of one stage's run-time check, and the reader of its notes."""

    notes: Path
    """The folder for the notes."""
    root: Path
    top: Path
    """The repository's top. A file outside it is part of the environment, as an installed package is."""
    planned: frozenset[str]
    is_exempt: Callable[[str], bool]
    """Tells whether a path can be no input."""
    expected: Sequence[str]
    """The paths that the run's params or code name, and that are no inputs, so the run may write them."""
    other_data: Sequence[tuple[int, int]]
    """The spans of time in which runs had other data at data.path."""
    origin: Path | None = None
    """The top of the user's own repository, if this is a frozen copy. Its files count as the copy's."""
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ), repr=False)

    def unplanned(self) -> dict[str, str | None]:
        """Map each file that any process has used, and that is not in the plan, to the code that read it.

        A folder that the code has listed stands for its files, since a new one there would be read too.
        """
        return {
            folder or path: reader
            for path, reader, folder in reversed(list(read_lines(self.notes / FILES)))
            if not (path in self.planned or self.is_exempt(path))
            and (reader != OUTDATED or self.is_outdated(path))
        }

    def is_outdated(self, cache: str) -> bool:
        """Tell whether a run wrote this file while the data was other than now."""
        with suppress(OSError):
            written = (self.root / cache).stat().st_mtime_ns
            return any(began <= written < ended for began, ended in self.other_data)
        return False

    def variables(self) -> dict[str, list[str | None]]:
        """Map each variable that the project's code has read to its values, which a resume can add to."""
        found: dict[str, list[str | None]] = {}
        for name, value in dict.fromkeys(map(tuple, read_lines(self.notes / VARIABLES))):
            found.setdefault(name, []).append(value)
        return dict(sorted(found.items()))

    @property
    def since(self) -> int:
        """Return when the work first began, by the file system's clock."""
        return (self.notes / FILES).stat().st_mtime_ns

    @contextmanager
    def active(self, imported: Sequence[Path] = (), variables: Sequence[str] = ()) -> Iterator[None]:
        """Watch the block. The stage's script has already run `imported`, and read `variables`."""
        (self.notes / FILES).open("a").close()
        note_written(self.root, self.notes.name, self.expected, self.since)
        continue_watch(self)
        try:
            listener = _hook.listener
            assert listener is not None
            for path in imported:
                listener.ran(str(path))
            for name in variables:
                listener.note_variable(name)
            yield
        finally:
            _hook.listener = None
            _report_variables(None)
            with suppress(OSError):  # DVC deletes a killed experiment's copy while its stage still runs.
                end_entries(self.root, self.notes.name)


class _Listener:
    """Turns one process's audit events into the notes of a watch."""

    def __init__(self, watch: ExecutionWatch) -> None:
        self.watch, self._since = watch, watch.since
        self._root, self._top = f"{watch.root}{os.sep}", f"{watch.top}{os.sep}"
        self._origin = f"{watch.origin}{os.sep}" if watch.origin else None
        self._written = WrittenFiles(watch.root)
        self._installed = files_outside_sites()
        self._settled: set[str] = set()
        self._listed: set[str] = set()
        self._sources: list[str] = []
        self._variables: set[str] = set()

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "exec":
            self.ran(getattr(args[0], "co_filename", "<"))
        elif event == "compile":
            # `exec(file.read())` does not tell where its text came from.
            words = args[0].split() if isinstance(args[0], bytes) else None
            for path in self._sources:
                if words and words == Path(path).read_bytes().split():
                    self.ran(path)
        elif event in _LISTINGS:
            if not isinstance(args[0], int) and (name := self._project_name(os.fsdecode(args[0] or "."))):
                is_import = any("importlib" in file for file in islice(_callers(), 5))
                self._listed |= set() if is_import or name.startswith(".") else {name}
        elif event == "os.rename":
            inside = [path.relative_to(args[0]) for path in Path(os.fsdecode(args[0])).rglob("*")]
            for part in inside or [Path()]:
                self._wrote(Path(os.fsdecode(args[1]), part))
        elif (event == "open" and args[2] & os.O_CREAT) or (
            event == "sqlite3.connect" and not Path(args[0]).exists()
        ):
            self._wrote(args[0])
        else:
            self._read(args[0])

    def ran(self, file: str) -> None:
        if not file.startswith("<") and (name := self._unplanned_name(file)):
            self._note(name, None)

    def hear_variable(self, name: str, reader: str) -> None:
        if name not in self._variables and (reader == _BUILDER or self._project_name(reader)):
            self.note_variable(name)

    def note_variable(self, name: str) -> None:
        """Note the value that the stage began with, since the code may have set another itself."""
        self._variables.add(name)
        value = recordable_value(name, self.watch.environment.get(name))
        append_lines(self.watch.notes / VARIABLES, [(name, value)])

    def _read(self, file: Any) -> None:
        """Note a file that is opened, with the project's outermost source file on the stack as its reader."""
        if (name := self._unplanned_name(file)) is None:
            return
        if name.endswith(".py"):  # Tracebacks and warnings read sources too, so it counts only if it runs.
            self._sources += {str(self.watch.root / name)} - set(self._sources)
            return
        readers: list[str] = []
        for code_file in _callers():
            if code_file.startswith(_BOOKKEEPERS) and not readers:
                return
            if (reader := self._project_name(code_file)) and not reader.startswith("stages/"):
                readers.append(reader)
        self._note(name, readers[-1] if readers else None)

    def _wrote(self, file: Any) -> None:
        """Note a file that the run creates. One that is already there, and is not a run's, is the user's."""
        if (name := self._unplanned_name(file)) is None:
            return
        if not os.path.lexists(self.watch.root / name) or self._is_own(name):
            self._settled.add(name)
            note_written(self.watch.root, self.watch.notes.name, [name], self._since)

    def _note(self, name: str, reader: str | None) -> None:
        """Note a file outside the plan as a run's own cache, or else as unplanned."""
        path = self.watch.root / name
        if path.is_file() and (path.suffix != ".py" or path.stat().st_size):
            self._settled.add(name)
            if self._is_own(name):
                note_written(self.watch.root, self.watch.notes.name, [name], path.stat().st_ctime_ns - 1)
                if self.watch.is_outdated(name):
                    append_lines(self.watch.notes / FILES, [(name, OUTDATED, None)])
            else:
                above = map(str, reversed(PurePosixPath(name).parents)) if path.suffix != ".py" else ()
                listed = next((folder for folder in above if folder in self._listed), None)
                append_lines(self.watch.notes / FILES, [(name, reader, listed)])

    def _is_own(self, name: str) -> bool:
        """Tell whether this run or another wrote the file."""
        if (self.watch.root / name).stat().st_ctime_ns > self._since or self._written.may_include(name):
            return True
        self._written = WrittenFiles(self.watch.root)  # A run beside this one may have written it since.
        return self._written.may_include(name)

    def _unplanned_name(self, file: Any) -> str | None:
        name = None if isinstance(file, int) else self._project_name(os.fsdecode(file))
        if name and self._origin:
            self._require_as_frozen(os.fsdecode(file), name)
        if name is None or name in self.watch.planned or name in self._settled or self.watch.is_exempt(name):
            return None
        return name

    def _require_as_frozen(self, file: str, name: str) -> None:
        """Keep a job from using a file of the workspace that has been edited since its copy was made."""
        if not file.startswith(self._top) and os.path.isabs(file):  # noqa: PTH117
            with suppress(OSError):
                live, frozen = Path(file).stat(), (self.watch.root / name).stat()
                is_edited = (live.st_size, live.st_mtime_ns) != (frozen.st_size, frozen.st_mtime_ns)
                if is_edited and not os.path.samestat(live, frozen):
                    raise UserError(
                        f"This job uses {file} by its path in the workspace, where it has changed since the "
                        "job was submitted. Reach it from the project's folder, or submit the run again."
                    )

    def _project_name(self, file: str) -> str | None:
        """Return a file's path from the project's root, or None if it is no user's file of the repository."""
        path = os.path.abspath(file)  # noqa: PTH100 - This runs for each file of a dataset.
        top = self._top if self._origin is None or path.startswith(self._top) else self._origin
        if file.startswith("<") or not path.startswith(top) or path.startswith(_LIBRARY):
            return None
        if path in self._installed or any(part in path for part in _INSTALLED) or _is_pythons(path, top):
            return None
        path = self._top + path[len(top) :]
        name = path[len(self._root) :] if path.startswith(self._root) else os.path.relpath(path, self._root)
        return name.replace(os.sep, "/")


def _is_pythons(path: str, top: str) -> bool:
    """Tell whether a path lies in a Python environment within the repository."""
    return any(
        prefix.startswith(top) and path.startswith(prefix + os.sep)
        for prefix in (sys.prefix, sys.base_prefix)
    )


def _callers() -> Iterator[str]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame.f_code.co_filename
        frame = frame.f_back


@dataclass
class _Hook:
    """Passes Python's audit events to the current watch's listener, and keeps the tallies that need none."""

    listener: _Listener | None = None
    opened: set[str] | None = None
    executed: Counter[str] = field(default_factory=Counter)

    def __call__(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event == "exec":
            self.executed[getattr(args[0], "co_filename", "<")] += 1
        elif event == "open" and self.opened is not None and not isinstance(args[0], int):
            self.opened.add(os.fsdecode(args[0]))
        if listener := self.listener:
            with suppress(OSError, ValueError, TypeError):
                listener.hear(event, args)

    def hear_variable(self, name: str, reader: str) -> None:
        if listener := self.listener:
            with suppress(OSError):
                listener.hear_variable(name, reader)


_hook = _Hook()


@cache
def _install_hook() -> None:
    """Add the audit hook. It cannot be removed, so a process gets one at most."""
    sys.addaudithook(_hook)


def executed_files() -> Counter[str]:
    """Count how often this process has run each file's code, at least since the first call."""
    _install_hook()
    return _hook.executed.copy()


@contextmanager
def recording_reads() -> Iterator[tuple[set[str], set[str]]]:
    """Collect the paths that the block opens, and the variables that it reads, unless a stage is watched."""
    if current_watch():
        yield set(), set()
        return
    files, variables = set[str](), set[str]()
    _install_hook()
    _hook.opened = files
    _report_variables(lambda name, reader: variables.add(name))
    try:
        yield files, variables
    finally:
        _hook.opened = None
        _report_variables(None)


@contextmanager
def unwatched() -> Iterator[None]:
    """Suspend the current watch for the block."""
    listener, _hook.listener = _hook.listener, None
    try:
        yield
    finally:
        _hook.listener = listener or _hook.listener


def current_watch() -> ExecutionWatch | None:
    return _hook.listener.watch if _hook.listener else None


def continue_watch(watch: ExecutionWatch | None) -> None:
    """Start to watch this process. A data worker that was not forked must be told of its parent's watch."""
    if watch is not None:
        _install_hook()
        _hook.listener = _Listener(watch)
        _report_variables(_hook.hear_variable)


_PLAIN: Any = type(os.environ)


def describes_machine(name: str) -> bool:
    """Tell whether a variable only says where a run ran, and so may differ between equal runs."""
    return any(fnmatchcase(name, pattern) for pattern in _OF_THE_MACHINE)


def _report_variables(listener: Callable[[str, str], None] | None) -> None:
    """Call `listener` with the name and the reader's file at each read of a variable. None ends that.

    Python has no audit event for such a read, so this swaps the class of `os.environ`.
    """
    if listener is None:
        os.environ.__class__ = _PLAIN
        return
    report, listed = listener, dict[str, str]()

    class Reporting(_PLAIN):  # type: ignore[misc]
        def __iter__(self) -> Iterator[str]:
            for name in super().__iter__():
                listed[name] = name
                yield name

        def __getitem__(self, name: str) -> Any:
            # A copy of the environment looks up the very strings that it has just listed.
            if isinstance(name, str) and listed.get(name) is not name:
                frame = sys._getframe(1)
                while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
                    frame = frame.f_back
                report(name, frame.f_code.co_filename)
            return super().__getitem__(name)

    os.environ.__class__ = Reporting
