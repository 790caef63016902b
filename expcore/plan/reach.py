"""Follows imports from a run's targets to the files that it can use. When in doubt, a file counts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from expcore.plan.source import NOTES, SETTINGS, Source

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
