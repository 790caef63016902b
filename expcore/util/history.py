"""Reads history.csv: as rows, as columns of arrays, as a DataFrame, as it grows, or as a trace of digests.

`runs/history.py` writes it. Reading needs no torch.
"""

import csv
import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from expcore.util.text import unguard

if TYPE_CHECKING:
    import pandas as pd

AXES = ("step", "epoch")
_DENSE = 16  # Most reruns that depart do so at once, so all the first rows are traced.
_GROWTH = 1.2

Row = dict[str, Any]
Values = NDArray[np.float64]
Series = tuple[Values, Values]
"""The steps at which a column was logged, and its values."""


def history_columns(path: Path) -> list[str]:
    with path.open("rb") as file:
        return _parse_header(file.readline())


def history_lines(path: Path) -> Iterator[bytes]:
    """Yield the whole lines under the header. A kill can leave half a line at the end."""
    if path.exists():
        with path.open("rb") as file:
            yield from takewhile(lambda line: line.endswith(b"\n"), islice(file, 1, None))


def read_history(path: Path) -> Iterator[Row]:
    """Yield each row without its empty cells."""
    names = history_columns(path) if path.exists() else []
    return (_parse_row(names, line) for line in history_lines(path))


def read_blocks(path: Path, rows: int) -> Iterator[dict[str, Series]]:
    """Yield the columns of a finished history, so many rows at a time."""
    with path.open("rb") as file:
        names = _parse_header(file.readline())
        while lines := b"".join(islice(file, rows)):
            yield _parse_columns(names, lines)


def read_frame(path: Path) -> "pd.DataFrame":
    """Return a whole history. A column of whole numbers with no empty cell stays one of integers."""
    lines = b"".join(history_lines(path)) or b"\n"  # Arrow refuses an empty file.
    frame: pd.DataFrame = _parse_table(history_columns(path), lines, types={}).to_pandas()
    return frame.astype(dict.fromkeys(frame.select_dtypes(object), "float64"))  # These columns are empty.


def _parse_header(line: bytes) -> list[str]:
    return [unguard(name) for name in next(csv.reader([line.decode(errors="replace")]), [])]


def _parse_row(names: Sequence[str], line: bytes) -> Row:
    cells = zip(names, line.decode().strip().split(","), strict=False)
    return {name: int(cell) if cell.lstrip("-").isdecimal() else float(cell) for name, cell in cells if cell}


def _parse_table(names: Sequence[str], lines: bytes, types: dict[str, str]) -> Any:
    import pyarrow.csv  # Training imports this module, and has no need of Arrow.

    options = pyarrow.csv.ConvertOptions(column_types=types, null_values=[""])
    return pyarrow.csv.read_csv(io.BytesIO(lines), pyarrow.csv.ReadOptions(column_names=names), None, options)


def _parse_columns(names: Sequence[str], lines: bytes) -> dict[str, Series]:
    """Return the columns that have a value in `lines`. Raise ValueError or KeyError if they are damaged."""
    if not lines:
        return {}
    table = _parse_table(names, lines, dict.fromkeys(names, "float64"))
    found: dict[str, Any] = {}
    for name in names:
        if logged := table.select(["step", name]).drop_null():
            # `to_numpy` would import pandas, which takes 0.4 s.
            steps, values = (np.from_dlpack(column.combine_chunks()) for column in logged.columns)
            found[name] = steps, values
    return found


class HistoryTail:
    """Follows a history that may still be growing, and reads each closed row once.

    The writer rewrites only the last row, which is open. A resume or a new column replaces the whole file.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp: tuple[int, ...] | None = None
        self.bytes_read = 0
        self._forget()
        self.refresh()

    @property
    def step(self) -> int:
        newest = self._closed | self._open
        return int(newest["step"][0][-1]) if "step" in newest else 0

    @property
    def columns(self) -> list[str]:
        return [name for name in _parse_header(self._header) if name not in AXES]

    def series(self, name: str) -> Series:
        parts = [rows[name] for rows in (self._closed, self._open) if name in rows]
        return _joined(parts or [(np.empty(0), np.empty(0))])

    def latest(self) -> dict[str, float]:
        newest = self._closed | self._open
        return {name: float(newest[name][1][-1]) for name in self.columns if name in newest}

    def refresh(self) -> None:
        try:
            with self._path.open("rb") as file:
                self._read(file)
        except (FileNotFoundError, KeyError, ValueError):  # The writer may be in the middle of a row.
            self._stamp = None

    def _forget(self) -> None:
        self._stamp = None
        self._header, self._last_closed, self._offset = b"", b"", 0
        self._closed: dict[str, Series] = {}
        self._open: dict[str, Series] = {}

    def _read(self, file: BinaryIO) -> None:
        status = os.fstat(file.fileno())
        if (stamp := (status.st_ino, status.st_size, status.st_mtime_ns)) == self._stamp:
            return
        header = file.readline()
        file.seek(self._offset - len(self._last_closed))
        if header != self._header or file.read(len(self._last_closed)) != self._last_closed:
            self._forget()
            self._header, self._offset = header, file.seek(len(header))
        new, names = file.read(), _parse_header(header)
        self.bytes_read += len(new)
        end = new.rfind(b"\n") + 1
        last = new.rfind(b"\n", 0, max(end - 1, 0)) + 1
        closed, self._open = _parse_columns(names, new[:last]), _parse_columns(names, new[last:end])
        for name, series in closed.items():
            self._closed[name] = _joined([self._closed[name], series]) if name in self._closed else series
        if last:
            self._last_closed = new[new.rfind(b"\n", 0, last - 1) + 1 : last]
        self._offset, self._stamp = self._offset + last, stamp


def _joined(parts: list[Series]) -> Series:
    return np.concatenate([steps for steps, _ in parts]), np.concatenate([values for _, values in parts])


@dataclass(frozen=True)
class TracePoint:
    """A row of a history, with a digest of all rows up to it. A few show where a rerun departs."""

    row: int
    step: int
    loss: float | None
    digest: str


def read_trace(history: Path, rows: Iterable[int] | None = None) -> list[TracePoint]:
    """Trace a history at `rows` and at its last row. By default the rows lie ever further apart."""
    names, wanted = history_columns(history), _sparse_rows() if rows is None else iter(rows)
    digest, due, row, line, traced = hashlib.sha256(), next(wanted, 0), 0, b"", []

    def point() -> TracePoint:
        cells = _parse_row(names, line)
        loss = float(cells["train/loss"]) if "train/loss" in cells else None
        return TracePoint(row, cells["step"], loss, digest.hexdigest()[:12])

    for row, line in enumerate(history_lines(history), 1):
        digest.update(line.rstrip() + b"\n")
        if row == due:
            traced.append(point())
            due = next(wanted, 0)
    if row > (traced[-1].row if traced else 0):
        traced.append(point())
    return traced


def _sparse_rows() -> Iterator[int]:
    row = 1
    while True:
        yield row
        row = row + 1 if row < _DENSE else int(row * _GROWTH)
