"""Tells the files of installed packages from the user's own, also in a folder on PYTHONPATH."""

import csv
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

SITES = ("site-packages", "dist-packages")


def is_installed(file: str) -> bool:
    return any(site in file for site in SITES) or os.path.abspath(file) in files_outside_sites()  # noqa: PTH100


def files_outside_sites() -> frozenset[str]:
    """List the files that are installed elsewhere on the import path, as by `pip install --target`."""
    return _recorded_files(tuple(map(os.path.abspath, sys.path)))


@cache
def _recorded_files(entries: tuple[str, ...]) -> frozenset[str]:
    files: set[str] = set()
    for entry in (entry for entry in entries if not any(site in entry for site in SITES)):
        for record in Path(entry).glob("*.dist-info/RECORD"):
            with suppress(OSError, ValueError, csv.Error):
                names = [row[0] for row in csv.reader(record.read_text("utf-8").splitlines()) if row]
                for folder in (Path(entry), Path(entry).resolve()):
                    files.update(os.path.normpath(folder / name) for name in names)
    return frozenset(files)
