"""Chooses the files of a project's code that count under `train.track_code: imports`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from expcore.config.values import leaves
from expcore.errors import UserError
from expcore.plan.project import Project, state_folder
from expcore.plan.reach import CodeFiles, Reach
from expcore.plan.run_id import EVALUATE
from expcore.plan.source import NOTES, Source, content_digest, read_source
from expcore.util.atomic import keep_out_of_git, write_text
from expcore.util.paths import within

_MEMO = "sources-2.json"
_MOST_REMEMBERED = 5000
_LIBRARY = "expcore"  # Its own repository depends on it. All of it counts, byte for byte.
_LARGEST_SOURCE = 2**20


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
