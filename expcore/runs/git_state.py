"""Describes the commit that a run's code is on, and makes a patch of its uncommitted edits."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from expcore.util.git import git, git_bytes, git_names
from expcore.util.secrets import contains_secret, is_private_file, redact

_LARGEST_NEW_FILE = 2**20
# With no declared code folder, only these count as new code: the rest may be data or outputs.
_SOURCES = (".py", ".pyx", ".sh", ".c", ".cc", ".cpp", ".cu", ".h")


def describe_git(root: Path, paths: Sequence[str] | None) -> dict[str, Any] | None:
    """Describe the checkout, or return None outside one. `dirty` looks at `paths`, or at all the code."""
    if git("rev-parse", "--is-inside-work-tree", cwd=root) != "true":
        return None
    remote = git("remote", "get-url", "origin", cwd=root)
    commit = _head(root)
    edited, new = _changes(root, commit or _empty_tree(root), paths)
    return {
        "commit": commit,
        "branch": git("symbolic-ref", "--short", "--quiet", "HEAD", cwd=root),
        "dirty": bool(edited or new),
        "remote": redact(re.sub(r"(?<=://).*@|[?#].*", "", remote)) if remote else None,
    }


def make_patch(root: Path, paths: Sequence[str] | None) -> tuple[bytes, list[str]]:
    """Return a patch of edits and new files, to apply at the top folder, and the names left out of it."""
    top = Path(git("rev-parse", "--show-toplevel", cwd=root) or root)
    base = _head(root) or _empty_tree(root)
    edited, new = _changes(root, base, paths)
    left_out = [name for name in [*edited, *new] if _must_stay_out(top / name, is_new=name in new)]
    with tempfile.TemporaryDirectory() as scratch:
        # New files show in a diff once they are in the index, so add them to a copy of it.
        copy = Path(scratch) / "index"
        index = root / (git("rev-parse", "--git-path", "index", cwd=root) or "")
        if index.is_file():
            shutil.copy2(index, copy)
        env = {"GIT_INDEX_FILE": str(copy)}
        if added := "".join(f":(top,literal){name}\0" for name in new if name not in left_out):
            options = ["--intent-to-add", "--pathspec-from-file=-", "--pathspec-file-nul"]
            git_bytes("add", *options, cwd=root, stdin=os.fsencode(added), env=env)
        # These options undo any of the user's settings that would make a diff that does not apply.
        options = ["--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--no-relative", "-U3"]
        options += ["--no-renames", "--src-prefix=a/", "--dst-prefix=b/"]
        options += [base, "--", *_pathspecs(paths)]
        options += [f":(top,literal,exclude){name}" for name in left_out]
        patch = git_bytes("diff", *options, cwd=root, env=env) or b""
    files = re.split(rb"(?m)^(?=diff --git )", patch)
    leaking = [part for part in files if contains_secret(os.fsdecode(part))]
    left_out += [os.fsdecode(part.partition(b"\n")[0].rpartition(b" b/")[2]) for part in leaking]
    return b"".join(part for part in files if part not in leaking), left_out


def _changes(root: Path, base: str, paths: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """List the edited files and the new files, relative to the repository's top."""
    where = ["--", *_pathspecs(paths)]
    edited = git_names("diff", "--name-only", "--no-relative", "--no-renames", "-z", base, *where, cwd=root)
    new = git_names("ls-files", "--others", "--exclude-standard", "--full-name", "-z", *where, cwd=root)
    if paths is None:
        new = [name for name in new if name.endswith(_SOURCES)]
    return edited, [name for name in new if "__pycache__" not in name]


def _head(root: Path) -> str | None:
    return git("rev-parse", "--verify", "--quiet", "HEAD", cwd=root)


def _empty_tree(root: Path) -> str:
    """Return what to compare with before the first commit."""
    return git("hash-object", "-t", "tree", "--stdin", cwd=root) or ""


def _pathspecs(paths: Sequence[str] | None) -> list[str]:
    return [":/"] if paths is None else [f":(literal){path}" for path in paths]


def _must_stay_out(path: Path, *, is_new: bool) -> bool:
    if is_private_file(path.name):
        return True
    return is_new and (path.is_dir() or path.lstat().st_size > _LARGEST_NEW_FILE)
