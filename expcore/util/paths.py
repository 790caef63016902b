"""Compares paths that are spelled with forward slashes from one root, without looking at the disk."""

from collections.abc import Iterable


def within(path: str, folder: str | None) -> bool:
    """Tell whether `path` is `folder` or lies under it."""
    return folder is not None and (path == folder or path.startswith(folder + "/"))


def within_any(path: str, folders: Iterable[str]) -> bool:
    """Tell whether `path` is one of `folders` or lies under one."""
    return any(within(path, folder) for folder in folders)


def overlaps(path: str, others: Iterable[str]) -> bool:
    """Tell whether `path` is one of `others`, lies under one, or contains one."""
    return any(within(path, other) or within(other, path) for other in others)
