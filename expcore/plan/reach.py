"""Chooses the code that counts for a run, by following imports from its targets and its stage's script.

This is the one rule under `train.track_code: imports`, and the audit hook of util/executed.py checks it as
the run goes. When in doubt, a file counts.

A reached file leads to:
- each module that it imports, also inside a function, and each `__init__.py` above that.
- each module whose dotted name is in one of its strings, or in a YAML, JSON or TOML file under `code`.
- each Python file or note whose name is in one of its strings.
- every module under `models`, for `import_module(f"models.{name}")`.
- every Python file, for any other computed import, `sys.path`, `exec`, `runpy` or a load by location.

A Python file counts by its syntax tree, which is the same under Python 3.11 to 3.13. Other files under `code`
count byte for byte, except notes and notebooks.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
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
from expcore.util.paths import within, within_any

_MEMO = "sources-3.json"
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
    digests: dict[str, str]
    notes: Sequence[str]
    """Sentences that say why more counts than the imports show."""


class TrackedCode:
    """The watched files that count only if a run can reach them: Python files and notes.

    Those are in `code`, in evaluate.path, and in each top-level package or module that dvc.yaml lists.
    """

    def __init__(self, project: Project, dependencies: Sequence[str], digests: Mapping[str, str]) -> None:
        """`digests` are those of the watched files' bytes."""
        self._project, self._digests, self._memo = project, dict(digests), _memo(state_folder())
        data, code = project.data_path, project.relative(project.params.code)
        self._evaluation = project.relative(project.params.evaluate.path)
        has_python = {path.partition("/")[0] for path in digests if path.endswith(".py")} - {_LIBRARY}
        packages = [path for path in dependencies if path in has_python and not (data and within(data, path))]
        folders = [code, self._evaluation, *packages]
        candidates = [path for path in digests if not (within(path, data) or within(path, _LIBRARY))]
        in_code = {path for path in candidates if within_any(path, folders)}
        # A file that has a line of its own in dvc.yaml always counts, unless it is a module at the top.
        listed = {path for path in dependencies if "/" in path}
        self.optional = {path for path in in_code - listed if path.endswith((".py", *NOTES))}
        self._known = in_code | {path for path in candidates if path.endswith(".py")}
        self._modules = _by_module(self._known, ["", *folders, PurePosixPath(code).parent.as_posix()])

    def for_training(self, sections: Mapping[str, Any]) -> Reach:
        """Return the digest of each file that counts. `sections` are the params that training reads."""
        always = {path for path in self._known - self.optional if not self._is_evaluation(path)}
        reach = self._reach(always, sections)
        others = {
            path: digest
            for path, digest in self._digests.items()
            if path not in self._known and not self._is_evaluation(path)
        }
        return Reach(others | reach.digests, reach.notes)

    def for_evaluation(self, parents: Mapping[str, Any]) -> Reach:
        """Return the files reached from the evaluate section, its `parents`' params and the script."""
        project = self._project
        listed = [project.root / name for name in project.dependencies(EVALUATE.name_for(project.variant))]
        scripts = [path for path in listed if path.suffix == ".py" and path.is_file()]
        imports = [name for path in scripts for name in read_source(path.name, path.read_bytes()).modules]
        own = {path for path in self._known if self._is_evaluation(path) and not path.endswith(NOTES)}
        return self._reach(own, {**project.params.evaluate.model_dump(), **parents, "imports": imports})

    def _reach(self, paths: Iterable[str], params: Mapping[str, Any]) -> Reach:
        """Follow imports and names from `paths`, and from the texts in `params`."""
        given = Source("", "")
        for key, text in leaves(params):
            if isinstance(text, str) and key not in ("code", "path"):
                given.add_text(text)
                given.modules += [text] * text.isidentifier()
        sources: dict[str, Source] = {}
        pending = [*paths, *self._leads("", given)]
        while pending:
            if (path := pending.pop()) not in sources:
                sources[path] = self._read(path)
                pending += self._leads(path, sources[path])
        self._memo.save()
        widenings = {how for source in sources.values() for how in source.widenings}
        digests, notes = {}, []
        for path, source in sorted(sources.items()):
            parsed = source.documented if "docstrings" in widenings else source.syntax
            digests[path] = self._digests[path] if "text" in widenings else parsed
            notes += [f"{path} {why}, {_CONSEQUENCES[how]}." for how, why in source.widenings.items()]
        return Reach(digests, notes)

    def _leads(self, path: str, source: Source) -> list[str]:
        """List the files that a source leads to. One under evaluate.path counts only if it is named."""
        found = [file for name in source.modules for file in self._files_of(_absolute(name, path))]
        for name in [*source.files, *["*.py"] * ("all" in source.widenings)]:
            # A bare suffix is joined to a name that is computed.
            pattern = f"*{name}" if name.startswith(".") or name.endswith(NOTES) else name
            named = [file for file in self._known if fnmatchcase(file.rpartition("/")[2], pattern)]
            is_exact = not any(sign in pattern for sign in "*?")
            found += [file for file in named if is_exact or not self._is_evaluation(file)]
        return found

    def _files_of(self, name: str) -> list[str]:
        """List the files that importing `name` runs, its packages' too. Its last parts may be attributes."""
        parts = name.split(".")
        modules = [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        if name.endswith("*"):
            modules += [module for module in self._modules if module.startswith(name[:-1])]
        return [path for module in modules for path in self._modules.get(module, ())]

    def _is_evaluation(self, path: str) -> bool:
        return within(path, self._evaluation)

    def _read(self, path: str) -> Source:
        raw, is_readable = self._digests[path], path.endswith((".py", *SETTINGS))
        return self._memo.source(self._project.root / path, raw) if is_readable else Source(raw, raw)


def possible_digests(path: Path) -> set[str]:
    """Return each digest that a plan may have for a file as it is now."""
    try:
        return digests_of(path.name, path.read_bytes())
    except OSError:
        return set()


def digests_of(name: str, content: bytes) -> set[str]:
    source = read_source(name, content)
    return {content_digest(content), source.syntax, source.documented}


def python_sources(project: Project, digests: Mapping[str, str]) -> dict[str, Source]:
    """Summarize each Python file among `digests`, other than the data's and expcore's own."""
    memo, data = _memo(state_folder()), project.data_path
    sources = {
        path: memo.source(project.root / path, digest)
        for path, digest in digests.items()
        if path.endswith(".py") and not (within(path, data) or within(path, _LIBRARY))
    }
    memo.save()
    return sources


def syntax_digest(path: Path, digest: str) -> str:
    """Return the digest of a Python file's syntax tree. Any other file keeps `digest`, that of its bytes."""
    return _memo(state_folder()).source(path, digest).syntax if path.suffix == ".py" else digest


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


def _absolute(name: str, path: str) -> str:
    """Resolve a module's name that is relative to the file at `path`."""
    if not (level := len(name) - len(name.lstrip("."))):
        return name
    return ".".join([*path.split("/")[:-level], name[level:]])


def _by_module(paths: Collection[str], roots: Iterable[str]) -> dict[str, list[str]]:
    """Map each module's name to the files that it may mean, if any of `roots` is on the import path."""
    modules: dict[str, list[str]] = {}
    for prefix in {f"{root}/" if root else "" for root in roots}:
        for path in paths:
            if path.endswith(".py") and path.startswith(prefix):
                name = path[len(prefix) : -3].removesuffix("/__init__").replace("/", ".")
                modules.setdefault(name, []).append(path)
    return modules
