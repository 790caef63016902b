"""Finds commits and DVC experiments, and reads their files straight from git, which DVC does slowly."""

import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from expcore.errors import UserError, listing, suggestion
from expcore.git import git, git_bytes

WORKSPACE = "workspace"
_EXPERIMENT = re.compile(r"^(\w+) refs/exps/([0-9a-f]{2})/([0-9a-f]+)/([^/\n]+)$", re.MULTILINE)


@dataclass(frozen=True)
class Revision:
    name: str
    commit: str | None = None
    """None for the workspace."""
    baseline: str | None = None
    """For an experiment, the commit that it started from."""


def experiments(root: Path) -> list[Revision]:
    refs = git("for-each-ref", "--format=%(objectname) %(refname)", "refs/exps", cwd=root) or ""
    return [Revision(name, commit, head + tail) for commit, head, tail, name in _EXPERIMENT.findall(refs)]


def commit_of(root: Path, name: str) -> str | None:
    return git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}", cwd=root)


def resolve(root: Path, name: str) -> Revision:
    """The workspace, a git revision or else an experiment, which is DVC's order too."""
    if name == WORKSPACE:
        return Revision(name)
    if git("rev-parse", "--git-dir", cwd=root) is None:
        raise UserError(f"Cannot find {name}: this folder is in no git repository. Commit the project first.")
    if commit := commit_of(root, name):
        return Revision(name, commit)
    if name == "HEAD":
        raise UserError("This repository has no commit yet. Run `dvc repro` and commit the project.")
    known = experiments(root)
    named = [each for each in known if each.name == name]
    if not named:
        raise UserError(
            f"No commit or DVC experiment is named {name!r}. An experiment that failed or is still queued "
            f"has no results.{suggestion(name, dict.fromkeys(each.name for each in known))}"
        )
    if len(named) > 1:
        head = commit_of(root, "HEAD")
        named = [each for each in named if each.baseline == head] or named
    if len(named) > 1:
        commits = listing(str(each.commit)[:10] for each in named)
        raise UserError(f"Experiments on several commits are named {name!r}. Give one of these: {commits}.")
    return named[0]


def read_file(root: Path, revision: Revision, path: str) -> bytes | None:
    return read_files(root, [revision], path)[0]


def read_files(root: Path, revisions: Sequence[Revision], path: str) -> list[bytes | None]:
    """The file at `path` under `root` in each revision, through one git process. None where it is absent."""
    queries = "".join(f"{each.commit}:./{path}\n" for each in revisions if each.commit)
    output = git_bytes("cat-file", "--batch", cwd=root, stdin=os.fsencode(queries)) if queries else b""
    if output is None:
        raise UserError(f"git cannot read {path}. Check the repository with `git fsck`.")
    answers = io.BytesIO(output)
    return [_next_blob(answers) if each.commit else _workspace_file(root / path) for each in revisions]


def _next_blob(answers: io.BytesIO) -> bytes | None:
    *_, kind, size = answers.readline().split()
    if not size.isdigit():
        return None
    content = answers.read(int(size) + 1)[:-1]
    return content if kind == b"blob" else None


def _workspace_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None
