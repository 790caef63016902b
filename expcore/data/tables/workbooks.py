"""Reads the cells of an Excel or OpenDocument workbook, with python-calamine."""

from collections.abc import Collection
from pathlib import Path

from expcore.data.tables.sheet import log
from expcore.data.tables.spelling import key
from expcore.errors import UserError, listing

_ROWS_SEEN = 100


def workbook_rows(path: Path, names: Collection[str], mark: str) -> list[list[str]]:
    """Return the rows of the first visible worksheet that holds one of `names`, or else of the first."""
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
                each.name
                for each in book.sheets_metadata
                if each.visible == calamine.SheetVisibleEnum.Visible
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
