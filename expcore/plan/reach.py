"""Follows imports from a run's targets to the files that it can use. When in doubt, a file counts."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from expcore.config.values import leaves
from expcore.errors import UserError
from expcore.plan.project import Project, state_folder
from expcore.plan.run_id import EVALUATE
from expcore.plan.source import NOTES, SETTINGS, Source, content_digest, read_source
from expcore.util.atomic import keep_out_of_git, write_text
from expcore.util.paths import within

_MEMO = "sources-2.json"
_MOST_REMEMBERED = 5000
_LIBRARY = "expcore"  # Its own repository depends on it. All of it counts, byte for byte.
_LARGEST_SOURCE = 2**20

_CONSEQUENCES = {
    "modules": "so each such module counts",
    "all": "so every Python file counts",
    "docstrings": "so docstrings count",
    "own docstrings": "so its docstrings count",
    "text": "so comments and formatting count",
}


@dataclass(frozen=True)
class Reach:
    digests: Mapping[str, str]
    notes: Sequence[str]
    """Each of these says why more counts than the imports show."""


class TrackedCode:
    """Holds the watched files that count only if a run can reach them: Python files and notes.

    Those are in `code`, in evaluate.path, and in each top-level package or module that dvc.yaml lists.
    """

    def __init__(self, project: Project, dependencies: Sequence[str], digests: Mapping[str, str]) -> None:
        self._project, self._digests = project, dict(digests)
        params, self._memo = project.params, _memo(state_folder())
        self._data, code = project.relative(params.data.path), project.relative(params.code)
        self._evaluation = project.relative(params.evaluate.path)
        has_python = {path.partition("/")[0] for path in digests if path.endswith(".py")} - {_LIBRARY}
        packages = [path for path in dependencies if path in has_python and not within(self._data, path)]
        folders = [code, self._evaluation, *packages]
        self._in_code = {
            path for path in digests if any(within(path, each) for each in folders) and self._is_code(path)
        }
        # A file that has a line of its own in dvc.yaml always counts, unless it is a module at the top.
        listed = {path for path in dependencies if "/" in path}
        self.optional = {path for path in self._in_code - listed if path.endswith((".py", *NOTES))}
        self._known = self._in_code | {
            path for path in digests if path.endswith(".py") and self._is_code(path)
        }
        roots = [*folders, PurePosixPath(code).parent.as_posix()]
        self._files = CodeFiles({path: digests[path] for path in sorted(self._known)}, roots, self._read)

    def for_training(self, sections: Mapping[str, Any]) -> Reach:
        """Return the digest of each file that counts. `sections` are the params that training reads."""
        ours = {path for path in self._known - self.optional if not self._is_evaluation(path)}
        reach = self._reach(ours, sections)
        others = {
            path: digest
            for path, digest in self._digests.items()
            if path not in self._known and not self._is_evaluation(path)
        }
        return Reach(others | dict(reach.digests), reach.notes)

    def for_evaluation(self) -> Reach:
        """Start from evaluate.path less its notes, the evaluate section and the stage's script."""
        project = self._project
        listed = [project.root / name for name in project.dependencies(EVALUATE.name_for(project.variant))]
        scripts = [path for path in listed if path.suffix == ".py" and path.is_file()]
        imports = [name for path in scripts for name in read_source(path.name, path.read_bytes()).modules]
        own = {path for path in self._known if self._is_evaluation(path) and not path.endswith(NOTES)}
        return self._reach(own, {**project.params.evaluate.model_dump(), "imports": imports})

    def _reach(self, paths: Iterable[str], params: Mapping[str, Any]) -> Reach:
        texts = [
            value for key, value in leaves(params) if isinstance(value, str) and key not in ("code", "path")
        ]
        reach = self._files.reach(paths, texts, spared=self._is_evaluation)
        self._memo.save()
        return reach

    def _is_code(self, path: str) -> bool:
        return not (within(path, self._data) or within(path, _LIBRARY))

    def _is_evaluation(self, path: str) -> bool:
        return within(path, self._evaluation)

    def _read(self, path: str) -> Source:
        return self._memo.source(self._project.root / path, self._digests[path])


def possible_digests(path: Path) -> set[str]:
    """List each digest that a plan may hold for a file as it is now."""
    try:
        return digests_of(path.name, path.read_bytes())
    except OSError:
        return set()


def digests_of(name: str, content: bytes) -> set[str]:
    source = read_source(name, content)
    return {content_digest(content), source.meaning, source.documented}


def python_sources(project: Project, digests: Mapping[str, str]) -> dict[str, Source]:
    """Summarize each Python file among `digests`, other than the data's and expcore's own."""
    memo, data = _memo(state_folder()), project.relative(project.params.data.path)
    sources = {
        path: memo.source(project.root / path, digest)
        for path, digest in digests.items()
        if path.endswith(".py") and not (within(path, data) or within(path, _LIBRARY))
    }
    memo.save()
    return sources


def meaning_of(path: Path, digest: str) -> str:
    return _memo(state_folder()).source(path, digest).meaning if path.suffix == ".py" else digest


class _Memo:
    """Remembers the summary of each file by the digest of its bytes, since parsing is slow."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_saved = folder, True
        self._entries: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):
            self._entries = dict(json.loads((folder / _MEMO).read_bytes()))

    def source(self, path: Path, digest: str) -> Source:
        if (entry := self._entries.pop(digest + path.suffix, None)) is None:
            try:
                if path.suffix != ".py" and path.stat().st_size > _LARGEST_SOURCE:
                    return Source(digest, digest)
                content = path.read_bytes()
            except OSError as error:
                raise UserError(f"Cannot read {path}: {error.strerror}. Run the command again.") from error
            digest, entry = content_digest(content), vars(read_source(path.name, content))
            self._is_saved = False
        self._entries[digest + path.suffix] = entry
        return Source(**entry)

    def save(self) -> None:
        if not self._is_saved:
            newest, self._is_saved = dict(list(self._entries.items())[-_MOST_REMEMBERED:]), True
            with suppress(UserError):
                write_text(keep_out_of_git(self._folder) / _MEMO, json.dumps(newest), sync=False)


_memo = cache(_Memo)


class CodeFiles:
    """Knows the files of a project's code by the names under which they can be imported."""

    def __init__(
        self, digests: Mapping[str, str], roots: Iterable[str], read: Callable[[str], Source]
    ) -> None:
        """`digests` are those of the files' bytes, and `roots` the folders that may be on the import path."""
        self._digests, self._read = digests, read
        self._modules: dict[str, list[str]] = {}
        for root in dict.fromkeys(["", *roots]):
            for path in digests:
                if path.endswith(".py") and path.startswith(prefix := f"{root}/" if root else ""):
                    name = path[len(prefix) : -3].removesuffix("/__init__").replace("/", ".")
                    self._modules.setdefault(name, []).append(path)

    def reach(self, paths: Iterable[str], texts: Iterable[str], *, spared: Callable[[str], bool]) -> Reach:
        """Start from `paths`, and from the names in `texts`. A `spared` file counts only if it is named."""
        given = Source("", "")
        for text in texts:
            given.add_text(text)
            given.modules += [text] * text.isidentifier()
        sources: dict[str, Source] = {}
        pending = [*paths, *self._leads("", given, spared)]
        while pending:
            if (path := pending.pop()) not in sources:
                raw, is_readable = self._digests[path], path.endswith((".py", *SETTINGS))
                sources[path] = self._read(path) if is_readable else Source(raw, raw)
                pending += self._leads(path, sources[path], spared)
        widenings = {how for source in sources.values() for how in source.widenings}

        def digest(path: str) -> str:
            if "text" in widenings:
                return self._digests[path]
            return sources[path].documented if "docstrings" in widenings else sources[path].meaning

        notes = [
            f"{path} {why}, {_CONSEQUENCES[how]}."
            for path in sorted(sources)
            for how, why in sources[path].widenings.items()
        ]
        return Reach({path: digest(path) for path in sorted(sources)}, notes)

    def _leads(self, path: str, source: Source, spared: Callable[[str], bool]) -> list[str]:
        found = [file for name in source.modules for file in self._files_of(_absolute(name, path))]
        if "all" in source.widenings:
            found += [file for file in self._digests if file.endswith(".py") and not spared(file)]
        for name in source.files:
            # A bare suffix is joined to a name that is computed.
            pattern = f"*{name}" if name.startswith(".") or name.endswith(NOTES) else name
            named = [file for file in self._digests if fnmatchcase(PurePosixPath(file).name, pattern)]
            if any(sign in pattern for sign in "*?"):
                named = [file for file in named if not spared(file)]
            found += named
        return found

    def _files_of(self, name: str) -> list[str]:
        """Importing a module runs each package above it. A name's last parts may be attributes."""
        parts = name.split(".")
        names = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        if name.endswith("*"):
            names += [each for each in self._modules if each.startswith(name[:-1])]
        return [path for each in names for path in self._modules.get(each, ())]


def _absolute(name: str, path: str) -> str:
    if not (level := len(name) - len(name.lstrip("."))):
        return name
    return ".".join([*path.split("/")[:-level], name[level:]])
