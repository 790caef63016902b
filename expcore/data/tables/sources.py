"""Finds each split's file, and opens text, Parquet, workbooks and dataframes as sheets.

A file's format comes from its bytes, never from its name.
"""

import gzip
import json
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from expcore.data.tables import TableOptions
from expcore.data.tables.delimited import read_rows, read_text
from expcore.data.tables.sheet import Form, Sheet, given_names, log, make_sheet
from expcore.data.tables.spelling import key
from expcore.errors import UserError, listing, suggestion

MOST_BYTES = 2 * 10**9
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ROWS_SEEN = 100


def read_sheets(path: Path, options: TableOptions) -> dict[str, Sheet]:
    """Read the file of each split that has one. The training file comes first."""
    files, form = _files(path, options), Form(options.header, options.missing, options.decimal)
    expected = [[options.label]] if form.header is True else [] if form.header is False else [form.header]
    first = read_file(files.pop("train"), form, expected)
    return {"train": first, **{name: read_file(file, form, [first.names]) for name, file in files.items()}}


def _files(path: Path, options: TableOptions) -> dict[str, Path]:
    """Map each split that has a file of its own to that file."""
    given = {"train": options.train, "val": options.val, "test": options.test}
    names = {split: name for split, name in given.items() if isinstance(name, str)}
    if not path.exists():
        raise UserError(f"{path.as_posix()} does not exist. Correct data.path, or fetch the data (dvc pull).")
    if not path.is_dir():
        if names:
            split, name = next(iter(names.items()))
            raise UserError(
                f"data.params.{split} names a file, {name!r}, so data.path must be the folder that holds "
                "the files, with the training file named in data.params.train."
            )
        return {"train": path}

    present = sorted(file.name for file in path.iterdir() if not file.name.startswith("."))
    if "train" not in names:
        raise UserError(
            f"data.path is a folder, {path.as_posix()}. Name the training file in data.params.train. "
            f"The folder holds {listing(present) or 'nothing'}."
        )
    files: dict[str, Path] = {}
    for split, name in names.items():
        if PurePath(name).anchor or ".." in PurePath(name).parts:
            raise UserError(
                f"data.params.{split} is {name!r}, outside data.path, where DVC would miss a change to it. "
                f"Move the file into {path.as_posix()} and give its name there."
            )
        if not (path / name).is_file():
            raise UserError(
                f"{path.as_posix()} has no file {name!r} (data.params.{split}).{suggestion(name, present)}"
            )
        if path / name in files.values():
            raise UserError(f"data.params.{split} names {name!r}, as another split does. Give each its own.")
        files[split] = path / name
    return files


def read_file(path: Path, form: Form, expected: Sequence[Sequence[str]]) -> Sheet:
    """Read a file. `expected` has lists of names to look for in a header, or to use without one."""
    source = path.as_posix()
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            return _read_parquet(path, form, expected)
        _check_size(path, path.stat().st_size)
        if start in _WORKBOOKS:
            mark = form.decimal or form.trained_mark or "."
            rows = workbook_rows(path, [name for choice in expected for name in choice], mark)
            _check_size(path, sum(len(cell) + 1 for row in rows for cell in row))
            return read_rows(source, rows, form, expected)
        content = _unzipped(path) if start.startswith(b"\x1f\x8b") else path.read_bytes()
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"Cannot read {source}: {getattr(error, 'strerror', None) or error}.") from error
    content = _as_utf8(source, content)
    return read_text(source, content, form, expected)


def read_frame(frame: Any, form: Form, expected: Sequence[Sequence[str]]) -> Sheet:
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise UserError(
            f"table_inputs takes a file's path or a pandas DataFrame, not a {type(frame).__name__}."
        )
    arrays = []
    for _, series in frame.items():
        try:
            arrays.append(pa.array(series, from_pandas=True))
        except pa.ArrowException:  # A column of mixed types is read as text, as in a file.
            arrays.append(pa.array(series.astype("string"), from_pandas=True))
    names = [str(name) for name in frame.columns]
    return _typed_sheet("The dataframe", pa.table(arrays, names=names), form, expected)


def _read_parquet(path: Path, form: Form, expected: Sequence[Sequence[str]]) -> Sheet:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        # Compression hides the size: a cell takes about eight bytes once read.
        _check_size(path, 8 * file.metadata.num_rows * file.metadata.num_columns)
        table = file.read()
    index = [name for name in table.column_names if name.startswith("__index_level_")]
    return _typed_sheet(path.as_posix(), table.drop_columns(index), form, expected)


def _typed_sheet(source: str, table: pa.Table, form: Form, expected: Sequence[Sequence[str]]) -> Sheet:
    """Turn an Arrow table into a sheet of text, and note which columns were numbers or categories."""
    names = table.column_names
    known = {key(name) for choice in expected for name in choice}
    if form.header is False or (form.header is not True and known.isdisjoint(map(key, names))):
        names = given_names(source, len(names), form, expected)
    texts, declared, unreadable = [], [], set()
    for name, array in zip(names, table.columns, strict=True):
        try:
            # Arrow writes a float with the digits that read back exactly, so one set of rules serves all.
            texts.append(array.cast(pa.large_string()).combine_chunks())
        except pa.ArrowException:
            if form.new_rows:
                unreadable.add(key(name))
            else:
                log.warning(f"{source}: column {name!r} holds {array.type}, and is read as empty.")
            texts.append(pa.nulls(len(array), pa.large_string()))
        number = pa.types.is_floating(array.type) or pa.types.is_decimal(array.type)
        declared.append("number" if number else "category" if pa.types.is_dictionary(array.type) else None)
    sheet = make_sheet(source, names, texts, np.arange(1, table.num_rows + 1), form, declared=declared)
    return replace(sheet, unreadable=frozenset(unreadable))


def _unzipped(path: Path) -> bytes:
    parts, size = [], 0
    with gzip.open(path) as file:
        while part := file.read(1 << 24):
            size += len(part)
            _check_size(path, size)
            parts.append(part)
    return b"".join(parts)


def _check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise UserError(
            f"{path.as_posix()} holds more than {MOST_BYTES / 1e9:g} GB, the most that is read into memory. "
            "Write a data function that reads it in parts, and name that in data.target."
        )


def _as_utf8(source: str, content: bytes) -> bytes:
    """Recode a text file. It is Windows-1252 only if it is not valid in the UTF that its start shows."""
    fix = "Save the table as CSV in UTF-8, or as Parquet."
    # This goes by the BOM, or by the first zero bytes. Detectors for prose misread tables.
    detected = json.detect_encoding(content)
    for encoding in [detected, "cp1252"] if detected == "utf-8" else [detected]:
        with suppress(UnicodeDecodeError):
            content = content.decode(encoding).lstrip("\ufeff").encode()
            break
    else:
        raise UserError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252. {fix}")
    if not encoding.startswith("utf-8"):
        log.info(f"{source} is not UTF-8, and is read as {encoding}.")
    if (zero := content.find(0)) >= 0:
        line = content.count(b"\n", 0, zero) + 1
        raise UserError(f"{source}, line {line}: a zero byte is not text. {fix}")
    return content.rstrip(b"\x1a")  # Old Windows tools end a file with Ctrl-Z.


def workbook_rows(path: Path, names: Collection[str], mark: str) -> list[list[str]]:
    """Return the rows of the first visible worksheet that contains one of `names`, or else of the first."""
    source = path.as_posix()
    try:
        import python_calamine as calamine
    except ImportError:
        raise UserError(
            f"{source} is a workbook or a zip archive. Workbooks need `pip install 'expcore[excel]'`. "
            "Or save the table as CSV."
        ) from None
    try:
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            visible = [
                entry.name
                for entry in book.sheets_metadata
                if entry.visible == calamine.SheetVisibleEnum.Visible
            ]
            sheets = [sheet for sheet in map(book.get_sheet_by_name, visible) if sheet.height]
    except calamine.CalamineError as error:
        raise UserError(
            f"Cannot read {source} as a workbook: {error}. If it is a zip archive, unpack it. "
            "Otherwise save the table as CSV."
        ) from error
    if not sheets:
        return []
    keys = {key(name) for name in names}
    named = (
        sheet
        for sheet in sheets
        if any(key(str(cell)) in keys for row in sheet.to_python(nrows=_ROWS_SEEN) for cell in row)
    )
    chosen = next(named, sheets[0])
    if others := [repr(sheet.name) for sheet in sheets if sheet is not chosen]:
        log.warning(
            f"{source}: the worksheet {chosen.name!r} is read. These are left out: {listing(others)}."
        )
    return [[_as_text(cell, mark) for cell in row] for row in chosen.to_python(skip_empty_area=False)]


def _as_text(cell: object, mark: str) -> str:
    # A workbook stores every number as a float, including a code such as 7.
    return repr(cell).removesuffix(".0").replace(".", mark) if isinstance(cell, float) else str(cell)
