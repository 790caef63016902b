"""Writes files so that they appear whole or not at all, and removes them."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from expcore.errors import UserError

PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full or read-only disk into a message that names the file."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is whole. "
            "Free some space or make the folder writable, then run the same command again."
        ) from error


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            if sync:
                sync_file(partial)
            partial.replace(path)
            if sync:
                _sync_folder(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, content: bytes, *, sync: bool = True) -> None:
    with replacing(path, sync=sync) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str, *, sync: bool = True) -> None:
    """Write UTF-8, with the same line ends on every system."""
    write_bytes(path, text.encode("utf-8", "backslashreplace"), sync=sync)


def keep_out_of_git(folder: Path) -> Path:
    """Make the folder, with a .gitignore for all of it, and return it."""
    if not (folder / ".gitignore").exists():
        write_text(folder / ".gitignore", "*\n", sync=False)
    return folder


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
