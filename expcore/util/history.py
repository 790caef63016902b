"""Follows a history.csv that may still be growing, and reads each of its rows once."""

import csv
import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from expcore.util.text import unguard

Values = NDArray[np.float64]
Series = tuple[Values, Values]
"""These are a column's steps and its values. A step at which it was not logged is left out."""


class HistoryTail:
    """The writer rewrites only the last row. A resume or a new column replaces the whole file."""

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
        return [name for name in self._names if name not in ("step", "epoch")]

    def series(self, name: str) -> Series:
        parts = [each[name] for each in (self._closed, self._open) if name in each]
        return _joined(parts or [(np.empty(0), np.empty(0))])

    def latest(self) -> dict[str, float]:
        newest = self._closed | self._open
        return {name: float(newest[name][1][-1]) for name in self.columns if name in newest}

    def refresh(self) -> None:
        try:
            with self._path.open("rb") as file:
                self._read(file)
        except (FileNotFoundError, pa.ArrowInvalid):  # The writer may be in the middle of a row.
            self._stamp = None

    def _forget(self) -> None:
        self._stamp = None
        self._header, self._last_closed, self._offset = b"", b"", 0
        self._names: list[str] = []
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
            self._names = [unguard(name) for name in next(csv.reader([header.decode(errors="replace")]), [])]
        new = file.read()
        self.bytes_read += len(new)
        end = new.rfind(b"\n") + 1
        last = new.rfind(b"\n", 0, max(end - 1, 0)) + 1
        closed, self._open = self._parse(new[:last]), self._parse(new[last:end])
        for name, series in closed.items():
            self._closed[name] = _joined([self._closed[name], series]) if name in self._closed else series
        if last:
            self._last_closed = new[new.rfind(b"\n", 0, last - 1) + 1 : last]
        self._offset, self._stamp = self._offset + last, stamp

    def _parse(self, lines: bytes) -> dict[str, Series]:
        if not lines:
            return {}
        table = pyarrow.csv.read_csv(
            io.BytesIO(lines),
            pyarrow.csv.ReadOptions(column_names=self._names),
            convert_options=pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(self._names, pa.float64()), null_values=[""]
            ),
        )
        found = {}
        for name, column in zip(self._names, table.columns, strict=True):
            if column.null_count < len(column):
                logged = column.is_valid().to_numpy()
                found[name] = table.column(0).to_numpy()[logged], column.to_numpy()[logged]
        return found


def _joined(parts: list[Series]) -> Series:
    return np.concatenate([steps for steps, _ in parts]), np.concatenate([values for _, values in parts])


_DENSE = 16  # Most reruns that depart do so at once, so all the first rows are traced.
_GROWTH = 1.2


@dataclass(frozen=True)
class TracePoint:
    row: int
    step: int
    loss: float | None
    digest: str
    """The digest covers every row up to this one."""


def read_trace(history: Path, rows: Iterable[int] | None = None) -> list[TracePoint]:
    """Trace a history at `rows` and at its last row. By default the rows lie ever further apart."""
    wanted = _sparse_rows() if rows is None else iter(rows)
    digest, due, row, line, traced = hashlib.sha256(), next(wanted, 0), 0, b"", []

    def point() -> TracePoint:
        cells = dict(zip(header, line.decode().strip().split(","), strict=False))
        return TracePoint(row, int(cells["step"]), _loss(cells), digest.hexdigest()[:12])

    with history.open("rb") as lines:
        header = next(csv.reader(each.decode("utf-8", "replace") for each in lines), [])
        for row, line in enumerate(lines, 1):
            digest.update(line.rstrip() + b"\n")
            if row == due:
                traced.append(point())
                due = next(wanted, 0)
    if row > (traced[-1].row if traced else 0):
        traced.append(point())
    return traced


def _loss(cells: Mapping[str, str]) -> float | None:
    return float(cells["train/loss"]) if cells.get("train/loss") else None


def _sparse_rows() -> Iterator[int]:
    row = 1
    while True:
        yield row
        row = row + 1 if row < _DENSE else int(row * _GROWTH)
