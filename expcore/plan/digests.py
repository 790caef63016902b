"""Lists a dependency's files as DVC sees them, hashes each once per change, and watches them for edits."""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import cache_from_source
from pathlib import Path

from expcore.dvc.internals import dvc_root
from expcore.errors import UserError
from expcore.util.atomic import keep_out_of_git, write_text
from expcore.util.paths import within

Stamps = dict[str, str]
"""The size, mtime and ctime of each path."""

_NEVER = (".git", ".hg", ".dvc", "__pycache__")
_MEMO = "digests-1.json"


def scan(
    root: Path,
    dependency: str,
    without: str | None = None,
    known: Container[str] = (),
    links: set[str] | None = None,
) -> Stamps:
    """Stamp each file at or under `dependency`, unless it is under `without` or .dvcignore lists it.

    `known` are paths that an earlier scan found, which need not be matched against .dvcignore again.
    `links` gains the links to folders, which DVC does not follow.
    """
    if without is not None and within(dependency, without):
        return {}
    top = os.path.normpath(root / dependency)
    if not Path(top).exists():
        raise UserError(f"{dependency} does not exist. Fix the path, or fetch it with `dvc pull`.")
    if not Path(top).is_dir():
        return {dependency: _stamp(Path(top).stat())}
    ignored = IgnoreRules.of(Path(top), dvc_root(root))
    stamps: Stamps = {}
    folders = [""]
    while folders:
        folder = folders.pop()
        prefix = f"{dependency}/{folder}"
        with suppress(FileNotFoundError), _entries(f"{top}/{folder}") as entries:
            for entry in entries:
                name = entry.name
                path = prefix + name
                if name in _NEVER or path == without:
                    continue
                if entry.is_file():
                    try:
                        if path in known or not ignored(folder + name):
                            stamps[path] = _stamp(entry.stat())
                    except FileNotFoundError:
                        continue
                elif entry.is_dir() and not ignored(f"{folder}{name}/"):
                    if not entry.is_symlink():
                        folders.append(f"{folder}{name}/")
                    elif links is not None:
                        links.add(path)
    return stamps


def digests(root: Path, stamps: Stamps) -> dict[str, str]:
    """Hash each file, or take its digest from a memo if its stamp has not changed.

    A file whose edit DVC cannot see is touched, and gets its new stamp in `stamps`.
    """
    memo, memo_path = _read_memo(root), root / ".expcore" / _MEMO
    found, unknown = {}, []
    for path, stamp in stamps.items():
        then, _, found[path] = memo.get(path, "").partition("=")
        if then != stamp:
            unknown.append(path)
    if unknown:
        _outwait_clock(stamps[path] for path in unknown)
        found |= {path: _digest(root / path) for path in unknown}
        for path in unknown:
            if _is_hidden_edit(memo.get(path), stamps[path], found[path]):
                stamps[path] = _reveal(root / path)
        memo = memo | {path: f"{stamps[path]}={found[path]}" for path in unknown}
        kept = {path: entry for path, entry in memo.items() if path in stamps or (root / path).exists()}
        with suppress(UserError):
            write_text(keep_out_of_git(memo_path.parent) / _MEMO, json.dumps(kept), sync=False)
    return found


def hidden_edits(root: Path, stamps: Stamps) -> list[str]:
    """List the files that have new content with their old size and mtime, which is all that DVC looks at."""
    memo = _read_memo(root)
    suspects = [
        path for path in stamps if only_ctime_differs(memo.get(path, "").partition("=")[0], stamps[path])
    ]
    return [path for path in suspects if _is_hidden_edit(memo[path], stamps[path], _digest(root / path))]


def only_ctime_differs(before: str, after: str) -> bool:
    return before != after and before.split()[:2] == after.split()[:2]


def combined(value: Mapping[str, object]) -> str:
    """Hash a mapping of JSON values, whatever the order of its keys."""
    return text_digest(json.dumps(value, sort_keys=True, default=str))


def text_digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def _read_memo(root: Path) -> dict[str, str]:
    """Read the remembered digests, as a mapping of each path to "stamp=digest"."""
    with suppress(OSError, ValueError):
        file = (root / ".expcore" / _MEMO).absolute()
        return _parse_memo(file, _stamp(file.stat()))
    return {}


@lru_cache(maxsize=1)
def _parse_memo(file: Path, stamp: str) -> dict[str, str]:
    return dict(json.loads(file.read_bytes()))


def _is_hidden_edit(remembered: str | None, stamp: str, digest: str) -> bool:
    then, _, old_digest = (remembered or "").partition("=")
    return only_ctime_differs(then, stamp) and old_digest != digest


def _reveal(path: Path) -> str:
    """Touch a file, so that DVC hashes it again, and return its new stamp."""
    try:
        os.utime(path)
        result = ". It was touched, so that DVC sees that."
    except OSError:
        result = ", so dvc.lock will hold its old hash."
    logging.getLogger("expcore").warning("%s has new content with its old size and mtime%s", path, result)
    return _stamp(path.stat())


@contextmanager
def _entries(folder: str) -> Iterator[Iterator[os.DirEntry[str]]]:
    """List a folder through a descriptor where possible, so that no `stat` walks the whole path again."""
    with ExitStack() as stack:
        place: str | int = folder
        if os.scandir in os.supports_fd:
            place = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, place)
        yield stack.enter_context(os.scandir(place))


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _outwait_clock(stamps: Iterable[str]) -> None:
    """Wait out the file system's clock tick of the newest edit, so that another would change its stamp."""
    newest = max(int(stamp.split()[2]) for stamp in stamps)
    tick = 2.0 if newest % 10**9 == 0 else 0.02
    time.sleep(min(tick, max(0.0, newest / 1e9 + tick - time.time())))


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.blake2b(digest_size=16)).hexdigest()
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Fix that, and run the command again."
        ) from error


@dataclass(frozen=True)
class IgnoreRules:
    """Tells whether the .dvcignore files at and above a folder leave out a path in it."""

    rules: tuple[tuple[str, re.Pattern[str], bool], ...]

    @staticmethod
    def of(folder: Path, top: Path) -> "IgnoreRules":
        from pathspec import PathSpec

        rules: list[tuple[str, re.Pattern[str], bool]] = []
        for above in reversed([place for place in (folder, *folder.parents) if place.is_relative_to(top)]):
            with suppress(FileNotFoundError):
                lines = (above / ".dvcignore").read_text("utf-8").splitlines()
                prefix = "" if above == folder else folder.relative_to(above).as_posix() + "/"
                for pattern in PathSpec.from_lines("gitignore", lines).patterns:
                    if pattern.include is not None and pattern.regex is not None:
                        rules.append((prefix, pattern.regex, pattern.include))
        return IgnoreRules(tuple(reversed(rules)))  # The last rule that matches decides.

    def __call__(self, name: str) -> bool:
        for prefix, regex, ignore in self.rules:
            if regex.search(prefix + name):
                return ignore
        return False


class WatchedFiles:
    """The digest of each file at or under `dependencies`, except those under `without`.

    It notices every later change, including one that is undone.
    """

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
        """Tell whether a file with a new stamp and its old content may have had other content meanwhile.

        A lock file is always empty, and DVC changes the ctime of a file in its cache as it links to it.
        """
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
    """Tell whether a folder or link was swapped. A move changes the ctime alone, a new file the mtime too."""
    return before[0] != after[0] or (before[1] == after[1] and before[2] != after[2])


def drop_stale_bytecode(sources: Iterable[Path]) -> None:
    """Delete bytecode that is older than its source's ctime.

    Python trusts bytecode if its source has the old size and mtime, as after `cp -p`.
    """
    for source in sources:
        with suppress(OSError):
            bytecode = Path(cache_from_source(os.fspath(source)))
            if bytecode.stat().st_mtime_ns <= source.stat().st_ctime_ns:
                bytecode.unlink()
