"""Remembers the files that runs wrote for themselves, such as caches, since those are no inputs.

An entry is a path and a span of time, and covers each file at or under the path that last changed within the
span. So a file that the user has edited since is theirs again. A running stage's entries have no end yet.
Python reports no write by compiled code, such as `torch.save`, so the whole project gets an entry for the
time in which a stage built its data and model.

Python does not report a write by compiled code, such as `torch.save`. That is recognised if the params or the
code name the path, or if it lies outside every dependency and appears while the data and the model are built.
"""

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from expcore.errors import UserError
from expcore.util.atomic import keep_out_of_git

ANYWHERE = "."
_ENDED = "ended"
_CLOCK_TICK = 10**7  # A file's times may lag the clock by this many nanoseconds.


class WrittenFiles:
    """Reads the entries of the project at `root`, as they are now."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._spans: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for file in _journal(root, _ENDED).parent.glob("*"):
            for path, since, *until in read_lines(file):
                self._spans[path].append((since, until[0] if until else math.inf))

    def among(self, paths: Iterable[str]) -> set[str]:
        """Return the paths that a run is known to have written."""
        tops = tuple(self._spans.keys() - {ANYWHERE})
        return {path for path in paths if path.startswith(tops) and self._covers(path, guess=False)}

    def may_include(self, path: str) -> bool:
        """Tell whether a run wrote the file, or it appeared while a stage was loading."""
        return self._covers(path, guess=True)

    def _covers(self, path: str, *, guess: bool) -> bool:
        """Tell whether an entry covers the file. With `guess`, those for the whole project count too."""
        places = [folder.as_posix() for folder in (Path(path), *Path(path).parents)][: None if guess else -1]
        spans = [span for place in places for span in self._spans.get(place, ())]
        with suppress(OSError):
            stat = (self._root / path).stat()  # A copy of the project keeps only the mtime.
            times = stat.st_ctime_ns, stat.st_mtime_ns
            return any(since < changed <= until for since, until in spans for changed in times)
        return bool(spans) and not guess


def _journal(root: Path, stage: str) -> Path:
    return root / ".expcore" / "written-1" / stage


def note_written(root: Path, stage: str, paths: Iterable[str], since: int) -> None:
    """Open an entry for each path that a running stage writes from `since` on."""
    _append_entries(root, stage, [(path, since) for path in paths])


def note_copies(root: Path, paths: Iterable[str]) -> None:
    """Note files that are copies of what a run wrote."""
    times = {path: (root / path).stat().st_ctime_ns for path in paths if (root / path).exists()}
    _append_entries(root, _ENDED, [(path, changed - 1, changed) for path, changed in times.items()])


def times_of_other_data(root: Path, data: str, digest: str) -> list[tuple[int, int]]:
    """Note that runs have this data from now on, and list the spans of time in which they had other."""
    file = root / ".expcore" / "data-versions-1.jsonl"
    versions = [(began, version) for path, version, began in read_lines(file) if path == data]
    if not versions or versions[-1][1] != digest:
        since = time.time_ns() - _CLOCK_TICK if versions else 0
        versions.append((since, digest))
        with suppress(OSError, UserError):
            keep_out_of_git(file.parent)
            append_lines(file, [(data, digest, since)])
    return [(began, ended) for (began, version), (ended, _) in pairwise(versions) if version != digest]


@contextmanager
def loading(root: Path) -> Iterator[None]:
    """Record the block's span of time, so that a file which appears in it counts as a run's cache."""
    since = time.time_ns()
    try:
        yield
    finally:
        _append_entries(root, _ENDED, [(ANYWHERE, since, time.time_ns())])


def end_entries(root: Path, stage: str) -> None:
    """Give the stage's entries their end, and drop those of paths that do not exist."""
    now, entries = time.time_ns(), dict.fromkeys(map(tuple, read_lines(_journal(root, stage))))
    _append_entries(root, _ENDED, [(*entry, now) for entry in entries if (root / entry[0]).exists()])
    _journal(root, stage).unlink(missing_ok=True)


def _append_entries(root: Path, stage: str, entries: Sequence[object]) -> None:
    if entries:
        with suppress(OSError, UserError):  # With no entry, a file is taken for an input, which is safe.
            keep_out_of_git(root / ".expcore")
            _journal(root, stage).parent.mkdir(exist_ok=True)
            append_lines(_journal(root, stage), entries)


def append_lines(file: Path, rows: Iterable[object]) -> None:
    """Append JSON lines in one write, so that several processes can share the file."""
    if text := "".join(json.dumps(row) + "\n" for row in rows):
        with file.open("ab", buffering=0) as stream:
            stream.write(text.encode())


def read_lines(file: Path) -> Iterator[Any]:
    """Yield each JSON line, except one that a kill cut short. An absent file has none."""
    with suppress(FileNotFoundError):
        for line in file.read_bytes().splitlines():
            with suppress(ValueError):
                yield json.loads(line)
