"""Gives a checkout the data that neither git nor DVC stores, from where the workspace has it."""

import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from expcore.errors import UserError
from expcore.git import git
from expcore.sources.written import WrittenFiles, note_copies


def overlap(first: str, second: str) -> bool:
    return Path(first).is_relative_to(second) or Path(second).is_relative_to(first)


@dataclass(frozen=True)
class Lender:
    """Copies what lies in the repository, and links to what lies outside. Paths start at the project."""

    workspace: Path
    checkout: Path
    scratch: Path

    def lies_outside(self, path: str) -> bool:
        target = self.checkout / path
        return target.exists() and not target.resolve().is_relative_to(self.scratch)

    def followed(self, path: str) -> str:
        """Follow the checkout's links, as long as they lead to another of its own paths."""
        target = (self.checkout / path).resolve()
        return os.path.relpath(target, self.checkout) if target.is_relative_to(self.scratch) else path

    def repair_links(self, dependencies: Iterable[str]) -> None:
        """Give a target to each committed link that leaves the repository by a relative path."""
        for path in set(dependencies):
            for link in [self.checkout / path, *(self.checkout / path).rglob("*")]:
                if link.is_symlink() and not link.exists():
                    target = self.followed(os.path.relpath(link, self.checkout))
                    if not self._in_repository(target):
                        self._link(target)

    def lend(self, dependency: str, made: Sequence[str]) -> bool:
        """Add what the checkout lacks of a dependency, but none of the outputs `made` by its stages."""
        path = self.followed(dependency)
        if Path(path).is_absolute() or _within_any(path, made) or not (self.workspace / path).exists():
            return False
        if not self._in_repository(path):
            return self._link(path)
        for part in reversed(Path(path).parents):
            if (self.workspace / part).is_symlink():
                return self._link(str(part))
        # Code that git would take but that is not committed must not pass as the revision's own.
        code = {name for name in self._untracked(path, "--exclude-standard") if name.endswith(".py")}
        missing = [
            name
            for name in self._untracked(path)
            if name not in code
            and "__pycache__" not in Path(name).parts
            and not _within_any(name, made)
            and not os.path.lexists(self.checkout / name)
        ]
        for name in missing:
            self._copy(name)
        note_copies(self.checkout, WrittenFiles(self.workspace).among(missing))
        return bool(missing)

    def shield(self, made: Sequence[str]) -> None:
        """Turn each link above an output into a folder of links, so that no stage writes through it."""
        for output in made:
            if Path(output).is_absolute():
                continue
            for part in (*reversed(Path(output).parents), Path(output)):
                link = self.checkout / part
                if link.is_symlink() and not (target := link.resolve()).is_relative_to(self.scratch):
                    link.unlink()
                    if part != Path(output):
                        link.mkdir()
                        for entry in target.glob("*"):
                            (link / entry.name).symlink_to(entry)

    def _in_repository(self, path: str) -> bool:
        top = next(each for each in (self.checkout, *self.checkout.parents) if (each / ".git").exists())
        return Path(os.path.normpath(self.checkout / path)).is_relative_to(top)

    def _untracked(self, path: str, *options: str) -> list[str]:
        names = git(
            "--literal-pathspecs", "ls-files", "-z", "--others", *options, "--", path, cwd=self.workspace
        )
        return [name for name in (names or "").split("\0") if name]

    def _link(self, path: str) -> bool:
        source, link = self.workspace / path, Path(os.path.normpath(self.checkout / path))
        if (
            not source.exists()
            or os.path.lexists(link)
            or not link.parent.resolve().is_relative_to(self.scratch)
        ):
            return False
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source.resolve())
        return True

    def _copy(self, path: str) -> None:
        source, target = self.workspace / path, self.checkout / path
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            if source.is_symlink():
                self._link(path)
            elif source.is_dir():  # git lists a nested repository as one entry.
                shutil.copytree(source, target, ignore=shutil.ignore_patterns(".git"))
            else:
                shutil.copy2(source, target)
        except OSError as error:
            raise UserError(f"Cannot copy {path} for the rerun: {error}. TMPDIR chooses the disk.") from error


def _within_any(path: str, folders: Sequence[str]) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in folders)
