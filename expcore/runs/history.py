"""Writes history.csv, which has a row per step and which a resume cuts back to its checkpoint."""

import csv
import io
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from expcore.errors import UserError
from expcore.util.atomic import replacing, writing
from expcore.util.history import AXES, Row, history_columns, history_lines
from expcore.util.text import guard

_BLOCK_ROWS = 512
_BLOCK_SECONDS = 2.0


class History:
    """Appends rows in blocks. The last row stays open, so that one step's values share a row."""

    def __init__(
        self, path: Path, saved: Mapping[str, Any] | None, sink: Callable[[Sequence[Row]], None] | None
    ) -> None:
        self._path = path
        self._sink = sink
        self._rows: list[Row] = []
        self._repeats: dict[str, int] = {}  # The open row has the mean of this many values of a name.
        self._deferred: list[tuple[Row, str, Any, int]] = []  # Each is that row's nth value of that name.
        self._columns = {"step": None}
        self._latest: Row = {}
        self._width = 1  # The file has this many columns.
        self._closed_rows = 0
        self._end = 0  # The closed rows end at this byte.
        self._file: BinaryIO | None = None
        self._due = 0.0
        if saved is not None:
            self._load(saved)

    def rewind(self, saved: Mapping[str, Any]) -> None:
        """Drop what was logged since `saved`. Keep it if it added a column, since it is then no repeat."""
        if (now := self.state_dict()) != saved and now["columns"] == saved["columns"]:
            self._load(saved)

    def _load(self, saved: Mapping[str, Any]) -> None:
        self._columns = dict.fromkeys(saved["columns"])
        self._rows = [dict(saved["open"])] if saved["open"] else []
        self._repeats = dict(saved.get("repeats", {}))
        self._rewrite(islice(history_lines(self._path), saved["rows"]))

    def log(
        self, step: int, values: Mapping[str, Any], epoch: int | None = None, *, replace: bool = False
    ) -> None:
        """Add values to the step's row. One whose name is there already is averaged in, unless `replace`."""
        rows, repeats = self._rows, self._repeats
        if not rows or rows[-1]["step"] != step:
            if self._file is None:
                self._start(step)
            rows.append({"step": step} if epoch is None else {"step": step, "epoch": epoch})
            repeats.clear()
        row = rows[-1]
        for name, value in values.items():
            if type(value) is not float:
                is_remote = isinstance(value, torch.Tensor) and not value.is_cpu and value.numel() == 1
                # Reading it now would wait for the device.
                value = value.detach().clone() if is_remote else _number(name, value)
            if name not in row:
                row[name] = value
                if type(value) is not float:
                    self._deferred.append((row, name, value, 1))
            else:
                repeats[name] = 1 if replace or name in AXES else repeats.get(name, 1) + 1
                self._deferred.append((row, name, value, repeats[name]))
        if len(rows) > _BLOCK_ROWS or time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        if self._file is None:
            return
        numbers = iter(fetch([value for _, _, value, _ in self._deferred if isinstance(value, torch.Tensor)]))
        for row, name, value, count in self._deferred:
            number = next(numbers) if isinstance(value, torch.Tensor) else value
            row[name] = _running_mean(row[name], number, count)
        self._deferred.clear()
        for row in self._rows:
            self._latest.update(row)
            if not row.keys() <= self._columns.keys():
                self._columns |= {_column(name): None for name in row}
        if len(self._columns) > self._width:
            self._rewrite(islice(history_lines(self._path), self._closed_rows))
        closed, columns = self._rows[:-1], self._columns
        lines = [",".join([repr(row[name]) if name in row else "" for name in columns]) for row in self._rows]
        text = "".join(line + "\n" for line in lines).encode()
        with writing(self._path):
            self._file.seek(self._end)
            self._file.write(text)
            self._file.truncate()
            self._file.flush()
        self._end += len(text) - (len(lines[-1]) + 1 if lines else 0)
        self._closed_rows += len(closed)
        del self._rows[:-1]
        if self._sink and closed:
            self._sink(closed)
        self._due = time.monotonic() + _BLOCK_SECONDS

    def latest(self) -> Row:
        """Return the last value of each column."""
        self.flush()
        return self._latest

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        if self._file is None:
            self._start(None)
        last = dict(self._rows[0]) if self._rows else None
        repeats = {"repeats": dict(self._repeats)} if self._repeats else {}
        return {"columns": list(self._columns), "rows": self._closed_rows, "open": last, **repeats}

    def close(self) -> None:
        try:
            if self._file is None and not self._path.exists():
                self._start(None)
            self.flush()
            if self._sink and self._rows:
                self._sink([self._rows.pop()])
        finally:
            file, self._file = self._file, None
            if file is not None:
                with writing(self._path):
                    file.close()

    def _start(self, step: int | None) -> None:
        """Open the file. Without a checkpoint, it keeps the rows before the first step that is logged."""

        def is_earlier(line: bytes) -> bool:
            return step is None or int(line.split(b",")[0]) < step

        if next(takewhile(is_earlier, history_lines(self._path)), None):
            self._columns = dict.fromkeys(history_columns(self._path))
        self._rewrite(takewhile(is_earlier, history_lines(self._path)))

    def _rewrite(self, lines: Iterable[bytes]) -> None:
        """Write the file anew from `lines`, under the current columns. New columns go at the end."""
        width = len(self._columns)
        header = io.StringIO()
        csv.writer(header, lineterminator="\n").writerow(map(guard, self._columns))
        if self._file is not None:
            self._file.close()
            self._file = None
        self._closed_rows = 0
        with replacing(self._path) as partial, partial.open("wb") as file:
            file.write(header.getvalue().encode())
            for line in lines:
                cells = line.rstrip(b"\r\n").split(b",")[:width]
                file.write(b",".join(cells) + b"," * (width - len(cells)) + b"\n")
                self._closed_rows += 1
            self._end = file.tell()
            del lines  # This closes the old file, which Windows could not replace while open.
        self._width = width
        with writing(self._path):
            self._file = self._path.open("rb+")


def _running_mean(mean: float, value: float, count: int) -> float:
    return value if count == 1 or value == mean else mean * ((count - 1) / count) + value / count


def fetch(tensors: Sequence[torch.Tensor]) -> list[float]:
    """Read one-element tensors from their device in a single transfer."""
    if not tensors:
        return []
    dtype = torch.float32 if tensors[0].device.type == "mps" else torch.float64
    return torch.stack([tensor.reshape(()).to(tensors[0].device, dtype) for tensor in tensors]).tolist()


def _column(name: object) -> str:
    if not isinstance(name, str) or not name.isprintable() or not name:
        raise UserError(f"A scalar's name must be one line of text, not {name!r}.")
    return name


def _number(name: str, value: Any) -> int | float:
    try:
        number = value.item() if hasattr(value, "item") else value
    except (RuntimeError, ValueError):
        number = None
    if not isinstance(number, int | float):
        what = f"a tensor of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise UserError(f"The scalar {name} must be one number, not {what}. Take its mean, or leave it out.")
    return int(number) if isinstance(number, int) else float(number)
