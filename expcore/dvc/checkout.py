"""Checks a commit out into a scratch folder, where its pipeline can run apart from the workspace."""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen

import psutil

from expcore.dvc.internals import DVC, ROOT, STAGE, StatusEntry, parse_status
from expcore.errors import UserError
from expcore.util.git import git, git_names
from expcore.util.paths import within_any
from expcore.util.processes import kill_trees
from expcore.util.secrets import redact
from expcore.util.written import WrittenFiles, note_copies

# These would lead a stage back to the workspace, its attempts or its library.
_UNSET = (ROOT, STAGE, "DVC_EXP_", "EXPCORE_", "PYTHONSAFEPATH")


def check_out(root: Path, commit: str, scratch: Path) -> tuple[Path, dict[str, str]]:
    """Check `commit` out under `scratch`. Return the project's folder there, and its stages' environment."""
    top = Path(rev_parse(root, "--show-toplevel"))
    # The checkout is as deep as the repository, so a path such as ../data stays in the scratch folder.
    checkout = scratch / "checkout" / top.relative_to(top.anchor)
    environment = _own_environment(root, scratch)
    _check_out(top, commit, checkout, environment)
    if "PYTHONPATH" in environment:
        entries = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(_moved(entry, top, checkout) for entry in entries)
    project = checkout / rev_parse(root, "--show-prefix")
    if not (project / "dvc.yaml").exists():
        raise UserError(f"Commit {commit[:7]} has no dvc.yaml in this folder. Commit the whole project.")
    return project, environment


@cache
def check_out_until_exit(root: Path, commit: str) -> Path:
    """Return the project's folder in a checkout of `commit` that lasts as long as this process."""
    return check_out(root, commit, folder_until_exit())[0]


def folder_until_exit() -> Path:
    """Make a temporary folder that lasts as long as this process, whose tasks and datasets may read it."""
    folder = Path(tempfile.mkdtemp(prefix="expcore-experiment-")).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def rev_parse(repository: Path, *question: str) -> str:
    """Return what `git rev-parse` prints, or an empty string if it fails."""
    return git("rev-parse", *question, cwd=repository) or ""


def _own_environment(root: Path, scratch: Path) -> dict[str, str]:
    # Inside a git hook, variables such as GIT_DIR would aim the checkout at the workspace.
    local = rev_parse(root, "--local-env-vars").split()
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_UNSET)}
    return {
        **{name: value for name, value in kept.items() if name not in local},
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), kept.get("PATH", os.defpath)]),
        "DVC_SITE_CACHE_DIR": str(scratch / "site"),
        "DVC_NO_ANALYTICS": "1",
        "PYTHONUNBUFFERED": "1",
    }


def _moved(entry: str, top: Path, checkout: Path) -> str:
    """Point an entry of PYTHONPATH that lies in the repository at its copy in the checkout."""
    path = Path(entry).resolve()
    if path.is_relative_to(top) and (moved := checkout / path.relative_to(top)).exists():
        return str(moved)
    return str(path)


def _check_out(source: Path, commit: str, target: Path, environment: Mapping[str, str]) -> None:
    """Check out with the objects of `source`. A clone would drop the experiments of a shallow repository."""

    def run(*args: str) -> None:
        succeeded, output = _run(["git", "-c", f"core.hooksPath={os.devnull}", *args], target, environment)
        if not succeeded:
            raise UserError(f"Cannot check out {commit[:7]} of {source}: {output.strip()}")

    if git("config", "--get-regexp", r"^remote\..*\.promisor$|^extensions\.partialclone$", cwd=source):
        # A partial clone gets its missing files from its own remote, in one batch, when a diff needs them.
        nothing = git("hash-object", "-t", "tree", "--stdin", cwd=source) or ""
        git("diff", "--no-ext-diff", "--no-textconv", "--shortstat", nothing, commit, cwd=source)
    target.mkdir(parents=True, exist_ok=True)
    store = (source / rev_parse(source, "--git-common-dir")).resolve()
    run("init", "--quiet", f"--object-format={rev_parse(source, '--show-object-format')}")
    (target / ".git/objects/info/alternates").write_bytes(os.fsencode(store / "objects") + b"\n")
    if (store / "shallow").exists():
        shutil.copy(store / "shallow", target / ".git")
    run("-c", f"lfs.storage={store / 'lfs'}", "checkout", "--quiet", "--detach", commit)

    for entry in git_names("ls-tree", "-r", "-z", commit, cwd=source):
        if entry.startswith("160000 "):  # a submodule
            about, _, path = entry.partition("\t")
            if (source / path / ".git").exists():
                _check_out(source / path, about.split()[2], target / path, environment)


def _run(
    command: list[str], cwd: Path, environment: Mapping[str, str], show: Callable[[str], None] | None = None
) -> tuple[bool, str]:
    """Return whether a command succeeded, and its output with secrets hidden. `show` gets each line."""
    lines = []
    with Popen(command, cwd=cwd, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT) as process:
        try:
            for raw in process.stdout or ():
                lines.append(redact(raw.decode("utf-8", "replace").rstrip()))
                if show:
                    show(lines[-1])
        except BaseException:
            kill_trees(psutil.Process(process.pid))  # Ending dvc alone would leave its stage running.
            raise
        return process.wait() == 0, "\n".join(lines)


@dataclass(frozen=True)
class Checkout:
    """A checked-out project: runs commands in it, and adds the files that git does not store.

    Such a file is copied if it lies in the repository, and linked otherwise. Paths start at the project.
    """

    workspace: Path
    project: Path
    """The checkout's copy of `workspace`."""
    scratch: Path
    environment: Mapping[str, str] = field(default_factory=dict)

    def run(self, *command: str, show: Callable[[str], None] | None = None) -> tuple[bool, str]:
        """Return whether a command succeeded in the project's folder, and its output."""
        return _run(list(command), self.project, self.environment, show)

    def dvc(self, *args: str, failure: str, fix: str = "", show: Callable[[str], None] | None = None) -> str:
        """Run dvc and return its output, or raise `failure` with its last lines. `show` gets each line."""
        succeeded, output = self.run(*DVC, *args, show=show)
        if not succeeded:
            last = " ".join([line for line in output.splitlines() if line.strip()][-2:])
            raise UserError(f"{failure} {last}\n{fix}".strip())
        return output

    def status(self) -> list[StatusEntry]:
        failure = "DVC cannot read the revision's pipeline."
        if (status := parse_status(self.dvc("status", "--json", failure=failure))) is None:
            raise UserError(failure)
        return status

    def lies_outside(self, path: str) -> bool:
        target = self.project / path
        return target.exists() and not target.resolve().is_relative_to(self.scratch)

    def followed(self, path: str) -> str:
        """Follow the checkout's links, as long as they lead to another of its own paths."""
        target = (self.project / path).resolve()
        is_inside = target.is_relative_to(self.scratch)
        return Path(os.path.relpath(target, self.project)).as_posix() if is_inside else path

    def repair_links(self, dependencies: Iterable[str]) -> None:
        """Give a target to each committed link that leaves the repository by a relative path."""
        for path in set(dependencies):
            for link in [self.project / path, *(self.project / path).rglob("*")]:
                if link.is_symlink() and not link.exists():
                    target = self.followed(os.path.relpath(link, self.project))
                    if not self._in_repository(target):
                        self._link(target)

    def add_untracked(self, dependency: str, made: Sequence[str]) -> bool:
        """Add what the checkout lacks of a dependency, but no output in `made`. Return whether any was."""
        path = self.followed(dependency)
        if Path(path).is_absolute() or within_any(path, made) or not (self.workspace / path).exists():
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
            and not within_any(name, made)
            and not os.path.lexists(self.project / name)
        ]
        for name in missing:
            self._copy(name)
        note_copies(self.project, WrittenFiles(self.workspace).among(missing))
        return bool(missing)

    def protect_outputs(self, made: Sequence[str]) -> None:
        """Turn each link above an output into a folder of links, so that no stage writes through it."""
        for output in made:
            if Path(output).is_absolute():
                continue
            for part in (*reversed(Path(output).parents), Path(output)):
                link = self.project / part
                if link.is_symlink() and not (target := link.resolve()).is_relative_to(self.scratch):
                    link.unlink()
                    if part != Path(output):
                        link.mkdir()
                        for entry in target.glob("*"):
                            (link / entry.name).symlink_to(entry)

    def _in_repository(self, path: str) -> bool:
        top = next(top for top in (self.project, *self.project.parents) if (top / ".git").exists())
        return Path(os.path.normpath(self.project / path)).is_relative_to(top)

    def _untracked(self, path: str, *options: str) -> list[str]:
        listing = ("--literal-pathspecs", "ls-files", "-z", "--others", *options, "--", path)
        return git_names(*listing, cwd=self.workspace)

    def _link(self, path: str) -> bool:
        source, link = self.workspace / path, Path(os.path.normpath(self.project / path))
        is_inside = link.parent.resolve().is_relative_to(self.scratch)
        if not source.exists() or os.path.lexists(link) or not is_inside:
            return False
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source.resolve())
        return True

    def _copy(self, path: str) -> None:
        source, target = self.workspace / path, self.project / path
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
