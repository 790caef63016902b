"""Splits a table's rows, which are numbered through all its files, and refuses a split that would leak."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expcore.data.splits import Pool, Rows, Shares, Splits, make_splits, shared_groups
from expcore.data.tables import TableOptions
from expcore.data.tables.columns import category_codes, decimal_mark, read_numbers, read_times
from expcore.data.tables.encoding import FIX, Labels, is_identifier
from expcore.data.tables.leaks import find_copies, likely_groups, read_groups
from expcore.data.tables.sheet import Column, Sheet, log
from expcore.data.tables.spelling import key, loose_form
from expcore.errors import UserError, listing


@dataclass(frozen=True)
class Files:
    """The sheet and the decimal mark of each split that has a file. The training file comes first."""

    sheets: Mapping[str, Sheet]
    marks: Mapping[str, str]

    @property
    def rows(self) -> Splits:
        """Map each split to its rows' numbers, which run on from one file to the next."""
        ends = np.cumsum([len(sheet) for sheet in self.sheets.values()])
        return dict(zip(self.sheets, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))

    def columns(self, name: str, why: str = "the model's input") -> list[Column]:
        return [sheet.column(name, why) for sheet in self.sheets.values()]

    def all_have(self, name: str) -> bool:
        return all(key(name) in sheet.columns for sheet in self.sheets.values())


def refuse_mixed_splits(options: TableOptions) -> None:
    """Refuse folds that are incomplete, or that conflict with a fixed split."""
    if options.fold is None and options.folds is None:
        return
    if options.fold is None or options.folds is None or options.fold >= options.folds:
        raise UserError(
            "expcore.data.table needs a fold below its folds. In params.yaml, set only data.folds."
        )
    if isinstance(options.test, str):
        raise UserError("Folds do not go with a fixed test split. Set one of the two to null.")
    if options.time is not None and isinstance(options.val, str):
        raise UserError("Folds in time each validate on their own past. Set data.params.val to a share.")


def copies_of(files: Files, inputs: Sequence[tuple[Column, str]], options: TableOptions) -> Rows | None:
    """Number the rows so that copies share a number. Rows of different times are never copies."""

    def values() -> Iterator[NDArray[np.float64]]:
        if options.time is not None:
            yield np.unique(times_of(files, options.time), return_inverse=True)[1].astype(np.float64)
        for column, content in inputs:
            if content == "number":
                pairs = zip(files.columns(column.name), files.marks.values(), strict=True)
                parts = [read_numbers(own, mark, FIX) for own, mark in pairs]
                yield parts[0] if len(parts) == 1 else np.concatenate(parts)
            elif (content == "category" or not is_identifier(column)) and files.all_have(column.name):
                yield _codes(files.columns(column.name)).astype(np.float64)

    if options.copies is False or (options.time is not None and len(files.sheets) == 1):
        return None
    return find_copies(values(), certain=bool(options.copies))


def split_table(
    files: Files, labels: Labels, copies: Rows | None, options: TableOptions
) -> tuple[Splits, dict[str, int], list[str] | None]:
    """Return the splits, the counts of what was adjusted, and the name of each row's group."""
    source, given = files.sheets["train"].source, files.rows
    groups, names, times = None, None, None
    if isinstance(options.group, str):
        known, groups = read_groups(files.columns(options.group, "data.params.group"))
        names = np.array(known, object)[groups].tolist()
        if found := shared_groups(given, groups):
            first, second, shared = found
            raise UserError(
                f"{files.sheets[second].source} shares {len(shared):,} groups of {options.group!r} with "
                f"{files.sheets[first].source} ({listing(known[group] for group in shared)}), so the metrics "
                "would be too good. Give each group to one file, or set data.params.group to false."
            )
    if options.time is not None:
        times = times_of(files, options.time)
        _require_time_order(files, times, options.time)
    targets = np.concatenate(labels.values)
    classes = targets if labels.classes else np.zeros(len(targets), int)
    val, test = (0 if isinstance(share, str) else share for share in (options.val, options.test))
    fold = None if options.fold is None or options.folds is None else (options.fold, options.folds)
    pool = Pool(source, "rows", given, classes, copies, groups, times)
    splits, adjusted = make_splits(pool, Shares(val, test, options.split_seed, fold))
    if options.copies is None and 2 * (dropped := adjusted.get("copies_dropped", 0)) > len(given["train"]):
        raise UserError(
            f"{source}: {dropped:,} of its {len(given['train']):,} rows equal a held-out row. Set "
            "data.params.copies to true to drop them, or to false if equal rows are different cases."
        )
    if adjusted:
        counts = (f"{count:,} {name}".replace("_", " ") for name, count in adjusted.items())
        log.info(f"{source}: {listing(counts)}.")
    return splits, adjusted, names


def refuse_likely_groups(
    files: Files, columns: Sequence[Column], labels: Labels, distinct: Rows, splits: Splits
) -> None:
    """Refuse a column that looks like a group among the `distinct` rows, and is in several splits."""
    for column in likely_groups(columns, labels.values[0], distinct):
        is_everywhere = files.all_have(column.name)
        codes = _codes(files.columns(column.name) if is_everywhere else [column])
        if shared_groups({name: rows for name, rows in splits.items() if rows[0] < len(codes)}, codes):
            raise UserError(
                f"{column.source}: column {column.name!r} looks like a group, such as a patient, whose rows "
                "are alike. They fall into different splits, so the metrics could be far too good. If it is "
                f"one, set data.params.group to {column.name!r}. If there are no groups, set it to false."
            )


def _codes(columns: Sequence[Column]) -> Rows:
    """Number the categories of one column through all the files."""
    if len(columns) == 1:
        return columns[0].categories[1]
    numbers: dict[str, int] = {}
    parts = [
        category_codes(column, lambda name: numbers.setdefault(loose_form(name), len(numbers)))
        for column in columns
    ]
    return np.concatenate(parts)


def times_of(files: Files, name: str) -> NDArray[Any]:
    parts = [
        read_times(sheet.column(name, "data.params.time"), decimal_mark(sheet, [name]))
        for sheet in files.sheets.values()
    ]
    if len({part.dtype.kind for part in parts}) > 1:
        raise UserError(f"Column {name!r} holds dates in one file and numbers in another. Make them agree.")
    return np.concatenate(parts)


def _require_time_order(files: Files, times: NDArray[Any], name: str) -> None:
    rows = files.rows
    for earlier, later in (("train", "val"), ("train", "test"), ("val", "test")):
        if earlier in rows and later in rows and times[rows[later]].min() < times[rows[earlier]].max():
            raise UserError(
                f"{files.sheets[later].source} begins before {files.sheets[earlier].source} ends, by "
                f"{name!r}, so the model would have seen the future. Cut the files at one time, or set "
                "data.params.time to null."
            )
