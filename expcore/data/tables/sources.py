"""Files and dataframes, opened as sheets. A file's form comes from its bytes, never from its name."""

import codecs
import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from expcore.data.tables.delimited import read_delimited
from expcore.data.tables.options import Form
from expcore.data.tables.sheet import Sheet, given_names, key, log, make_sheet
from expcore.errors import UserError

MOST_BYTES = 2 * 10**9
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_file(path: Path, form: Form, expected: Sequence[Sequence[str]]) -> Sheet:
    """`expected` holds lists of names: to look for in a header, or to give where there is none."""
    source = path.as_posix()
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            return _read_parquet(path, form, expected)
        if start in _ARCHIVES:
            raise UserError(f"{source} is a workbook or a zip archive. Save the table as CSV or Parquet.")
        content = _unzipped(path) if start.startswith(b"\x1f\x8b") else _whole(path)
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"Cannot read {source}: {getattr(error, 'strerror', None) or error}.") from error
    content = _as_utf8(source, content)
    return read_delimited(source, content, form, expected)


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
        except pa.ArrowException:  # mixed types: the cells are then judged as a file's are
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
    names = table.column_names
    own_names_fit = form.header and {key(name) for name in names} & {
        key(n) for each in expected for n in each
    }
    if form.header is not True and not own_names_fit:
        names = given_names(source, len(names), form, expected)
    texts, declared = [], []
    for name, array in zip(names, table.columns, strict=True):
        try:
            # Arrow writes a float with the digits that read back exactly, so one set of rules serves all.
            texts.append(array.cast(pa.large_string()).combine_chunks())
        except pa.ArrowException:
            log.warning(f"{source}: column {name!r} holds {array.type}, and is read as empty.")
            texts.append(pa.nulls(len(array), pa.large_string()))
        number = pa.types.is_floating(array.type) or pa.types.is_decimal(array.type)
        declared.append("number" if number else "category" if pa.types.is_dictionary(array.type) else None)
    return make_sheet(source, names, texts, np.arange(1, table.num_rows + 1), form, declared=declared)


def _whole(path: Path) -> bytes:
    _check_size(path, path.stat().st_size)
    return path.read_bytes()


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
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), None)
    if encoding is None and 0 in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    if encoding or not content.isascii():
        content = _decoded(source, content, encoding).lstrip("\ufeff").encode()
    if (zero := content.find(0)) >= 0:
        line = content.count(b"\n", 0, zero) + 1
        raise UserError(f"{source}, line {line}: a zero byte is not text. Save the table as CSV or Parquet.")
    return content.rstrip(b"\x1a")  # old Windows tools end a file with Ctrl-Z


def _decoded(source: str, content: bytes, encoding: str | None) -> str:
    try:
        return content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
    if encoding is None and b"\0" not in content:
        try:
            text = content.decode("cp1252")
        except UnicodeDecodeError:
            pass
        else:
            log.info(f"{source}: line {line} is not UTF-8, so the file is read as Windows-1252.")
            return text
    raise UserError(f"{source}, line {line}: this is not text. Save the table as CSV in UTF-8, or Parquet.")
