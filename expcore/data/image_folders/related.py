"""Finds the images that belong together: those of one subfolder of a class, and copies."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from expcore.data.folds import Rows
from expcore.data.image_folders.decoding import deep_values, eight_bits
from expcore.data.image_folders.pixels import Pixels, opened
from expcore.errors import UserError


def numbered(values: Iterable[Hashable]) -> Rows:
    """Give equal values one number, in the order in which they first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)


def file_copies(paths: Sequence[Path]) -> Rows:
    """Give files with the same bytes one number. Only files that share their size with another are read."""
    try:
        sizes = [path.stat().st_size for path in paths]
        counts = Counter(sizes)
        return numbered(
            hashlib.sha256(path.read_bytes()).digest() if counts[size] > 1 else size
            for path, size in zip(paths, sizes, strict=True)
        )
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Replace or remove it.") from error


def pixel_copies(paths: Sequence[Path], pixels: Pixels, about: Mapping[str, Any]) -> Rows:
    """Give one number to the same picture saved twice. Those that are equal once resized are read in full."""
    kinds = numbered(hashlib.sha256(each).digest() for each in pixels)
    is_repeated = np.bincount(kinds)[kinds] > 1

    def content(path: Path) -> bytes:
        with opened(path) as stored:
            values = deep_values(stored)
            return hashlib.sha256(
                (eight_bits(stored, about) if values is None else values).tobytes()
            ).digest()

    return numbered(
        (kind, repeated and content(path))
        for kind, repeated, path in zip(kinds.tolist(), is_repeated.tolist(), paths, strict=True)
    )


def subfolders(below: Sequence[tuple[str, ...]], classes: Sequence[str]) -> list[str | None]:
    """Name each image's subfolder, given its folders `below` its class. Folders that only wrap are skipped.

    A folder wraps if it holds every image, as `images` may, or repeats the name of its class.
    """
    inner = [folders[folders[:1] == (name,) :] for folders, name in zip(below, classes, strict=True)]
    while inner[0] and all(folders[:1] == inner[0][:1] for folders in inner):
        inner = [folders[1:] for folders in inner]
    return [folders[0] if folders else None for folders in inner]
