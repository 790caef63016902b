"""Watches a stage's files for every change while it runs, including one that is undone."""

import os
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

from expcore.plan.digests import Stamps, digests, only_ctime_differs, scan


class WatchedFiles:
    """Holds the digest of each file at or under `dependencies`, except those under `without`."""

    def __init__(self, root: Path, dependencies: Sequence[str], without: str | None = None) -> None:
        self._root, self._without = root, without
        self._dependencies: list[str] = []
        self._stamps: Stamps = {}
        self._entries: dict[str, tuple[int, int, int]] = {}
        self.linked_folders: set[str] = set()
        self.digests: dict[str, str] = {}
        self.add(dependencies)

    def add(self, dependencies: Sequence[str]) -> None:
        """Watch these too. A file that is already watched keeps its first digest."""
        self._dependencies += dependencies
        stamps = {
            path: stamp for path, stamp in self._scan(dependencies, ()).items() if path not in self._stamps
        }
        self._entries = self._path_entries() | self._entries
        self.digests |= digests(self._root, stamps) if stamps else {}
        self._stamps |= stamps
        drop_stale_bytecode(self._root / path for path in stamps if path.endswith(".py"))

    def changes(self) -> tuple[list[str], list[str], list[str]]:
        """List the files that are edited or new, those that are gone, and those that were rewritten.

        A rewritten file has its first content, but may have had another meanwhile. It is listed only once.
        """
        now, entries = self._scan(self._dependencies, self._stamps), self._path_entries()
        if (now, entries) == (self._stamps, self._entries):
            return [], [], []
        touched = {path: stamp for path, stamp in now.items() if self._stamps.get(path) != stamp}
        found = digests(self._root, touched)
        same = [path for path in touched if found[path] == self.digests.get(path)]
        rewritten = [path for path in same if self._may_have_differed(path, touched[path])]
        rewritten += [
            path for path, entry in entries.items() if _was_moved(self._entries.get(path, entry), entry)
        ]
        self._stamps |= {path: touched[path] for path in same}
        self._entries = entries
        return sorted(touched.keys() - same), sorted(self._stamps.keys() - now.keys()), sorted(set(rewritten))

    def _may_have_differed(self, path: str, stamp: str) -> bool:
        """A lock file is always empty, and DVC changes the ctime of a file in its cache as it links to it."""
        status = (self._root / path).stat()
        is_linked = status.st_nlink > 1 or not status.st_mode & 0o222
        return status.st_size > 0 and not (is_linked and only_ctime_differs(self._stamps[path], stamp))

    def _scan(self, dependencies: Sequence[str], known: Container[str]) -> Stamps:
        stamps: Stamps = {}
        for dependency in dependencies:
            stamps |= scan(self._root, dependency, self._without, known, self.linked_folders)
        return stamps

    def _path_entries(self) -> dict[str, tuple[int, int, int]]:
        """Stamp each dependency that is a folder or a link, since swapping one leaves its files' stamps."""
        entries = {}
        for name in self._dependencies:
            with suppress(OSError):
                if (self._root / name).is_dir() or (self._root / name).is_symlink():
                    status = (self._root / name).lstat()
                    # A new link can get the old one's inode, and its mtime is that of its making.
                    mtime = 0 if (self._root / name).is_symlink() else status.st_mtime_ns
                    entries[name] = status.st_ino, mtime, status.st_ctime_ns
        return entries


def _was_moved(before: tuple[int, int, int], after: tuple[int, int, int]) -> bool:
    """Moving a folder changes its ctime alone, whereas a new file in it changes its mtime too."""
    return before[0] != after[0] or (before[1] == after[1] and before[2] != after[2])


def drop_stale_bytecode(sources: Iterable[Path]) -> None:
    """Python trusts bytecode if its source has the old size and mtime, as after `cp -p`. The ctime tells."""
    for source in sources:
        with suppress(OSError):
            bytecode = Path(cache_from_source(os.fspath(source)))
            if bytecode.stat().st_mtime_ns <= source.stat().st_ctime_ns:
                bytecode.unlink()
