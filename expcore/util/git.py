"""Runs the git program."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from expcore.errors import UserError


def git_bytes(
    *args: str, cwd: Path, stdin: bytes = b"", env: Mapping[str, str] | None = None
) -> bytes | None:
    """Return what git prints, or None if it fails or is not installed."""
    # Without optional locks, asking for the status never collides with the user's own git commands.
    environment = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", **(env or {})}
    try:
        done = subprocess.run(["git", *args], cwd=cwd, input=stdin, capture_output=True, env=environment)
    except OSError:
        return None
    return done.stdout if done.returncode == 0 else None


def git(*args: str, cwd: Path) -> str | None:
    """Return what git prints as text, without the last line break, or None if it fails."""
    output = git_bytes(*args, cwd=cwd)
    return None if output is None else os.fsdecode(output).rstrip("\n")


def require_git(folder: Path, *args: str, env: Mapping[str, str] | None = None) -> str:
    """Return what a git command prints as text, and raise if it fails."""
    if (output := git_bytes(*args, cwd=folder, env=env)) is None:
        raise UserError(
            f"`git {' '.join(args)}` failed in {folder}. Check the disk's space and `git status`."
        )
    return os.fsdecode(output).rstrip("\n")


def git_names(*args: str, cwd: Path) -> list[str]:
    """List the entries that a git command with `-z` prints. There are none if it fails."""
    return [name for name in (git(*args, cwd=cwd) or "").split("\0") if name]
