"""Places results in the cells of a table by their axes and params, and finds the cells that compete."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from expcore.config.variants import BASE
from expcore.errors import UserError, listing, suggestion
from expcore.results.comparability import result_differences
from expcore.results.datasets import separates_datasets
from expcore.results.revisions import WORKSPACE, Result, split_name
from expcore.results.settings import DEFAULT, differing_axes, differing_values, filled_params
from expcore.util.text import ABSENT, setting

NAME = "name"
Label = tuple[str, ...]
Place = tuple[Label, Label]
"""A cell's row and column."""


@dataclass(frozen=True)
class Layout:
    rows: Sequence[str]
    columns: Sequence[str]
    axes: Sequence[str]
    """Those of `rows` and `columns` that are axes of presets."""
    cells: Mapping[Place, Result]
    notes: Sequence[str]
    """Which results lie outside the grid, and which stand for a cell despite changes of their own."""


@dataclass(frozen=True)
class Contests:
    """The groups of cells that each get a best."""

    within: Literal["row", "column", "dataset"]
    groups: Mapping[Label, Sequence[Place]]


def short_name(result: Result) -> str:
    revision, variant = split_name(result.name)
    return (variant or BASE) if revision == WORKSPACE else result.name


def place(
    results: Sequence[Result],
    rows: Sequence[str],
    columns: Sequence[str],
    metrics: Sequence[str],
    *,
    named: bool,
) -> Layout:
    """Give each result its cell. Unless they were `named`, a table by axes leaves out those off the grid."""
    keys, records = [*rows, *columns], [result.summary.record for result in results]
    every_axis = [axis for record in records for axis in record.position.axes]
    params = [key for record in records for key in (*record.params, *record.defaults)]
    known = list(dict.fromkeys([NAME, *every_axis, *params]))
    for option, own in (("--rows", rows), ("--columns", columns)):
        for key in own:
            if not any(_is_within(name, key) for name in known):
                kind = "axis or param" if every_axis else "param"
                raise UserError(f"{option}: no result has the {kind} {key!r}.{suggestion(key, known)}")
    axes = [key for key in keys if key in every_axis and key != NAME]
    is_grid = bool(axes) and not named and NAME not in keys

    def unshown(result: Result) -> list[str]:
        changes = result.summary.record.position.own_changes
        return [name for name in changes if not any(_is_within(name, key) for key in keys if key not in axes)]

    def is_off_grid(result: Result) -> bool:
        if metrics and result.summary.scores.keys().isdisjoint(metrics) and unshown(result):
            return True
        return not all(map(result.summary.record.position.axes.get, axes))

    claims: dict[Place, list[Result]] = {}
    for result, filled in zip(results, filled_params(results), strict=True):
        row, column = (tuple(_value(result, filled, key, axes) for key in own) for own in (rows, columns))
        if not (is_grid and is_off_grid(result)):
            claims.setdefault((row, column), []).append(result)
    if not claims:
        scored = f" with {' or '.join(metrics)}" if metrics else ""
        raise UserError(
            f"No configuration{scored} has a preset of {' and of '.join(axes)}. "
            "Name them under a variant's `use`, or lay the table out by params."
        )
    cells, shown = {}, set()
    for (row, column), rivals in claims.items():
        first, *rest = ([result for result in rivals if not unshown(result)] if is_grid else []) or rivals
        for other in rest:
            if not (axes and _are_one(first, other)):
                raise _two_in_one_cell(first, other, [*row, *column])
        cells[row, column] = first
        shown |= {result.name for result in (first, *rest)}
    notes = [
        f"{short_name(result)} also changes {listing(unshown(result))}."
        for result in cells.values()
        if axes and NAME not in keys and unshown(result)
    ]
    if left_out := [short_name(result) for result in results if result.name not in shown]:
        notes.append(f"Outside the grid, and left out: {listing(left_out, len(left_out))}.")
    return Layout(rows, columns, axes, cells, notes)


def contests(layout: Layout) -> Contests:
    """Group the cells by row, or by column if the datasets lie in the columns.

    With no column keys, a table by axes is grouped by dataset, and any other gets no best.
    """
    keys, places, results = [*layout.rows, *layout.columns], list(layout.cells), list(layout.cells.values())
    labels = [(*row, *column) for row, column in places]
    count, values = len(layout.rows), list(zip(*labels, strict=True))
    separating = [
        index
        for index, key in enumerate(keys)
        if (key in layout.axes or _is_within(key, "data")) and separates_datasets(key, results, values[index])
    ]
    in_rows = [index for index in separating if index < count and len(set(values[index])) > 1]

    def grouped(indices: Sequence[int]) -> dict[Label, list[Place]]:
        groups: dict[Label, list[Place]] = {}
        for label, cell in zip(labels, places, strict=True):
            groups.setdefault(tuple(label[index] for index in indices), []).append(cell)
        return groups

    if not layout.columns:
        return Contests("dataset", grouped(in_rows) if layout.axes else {})
    if any(index >= count for index in separating):
        groups = grouped([*in_rows, *range(count, len(keys))])
        if not in_rows or len(groups) < len(places):
            return Contests("dataset" if in_rows else "column", groups)
    return Contests("row", grouped(range(count)))


def _is_within(name: str, key: str) -> bool:
    return name == key or name.startswith(f"{key}.")


def _value(result: Result, filled: Mapping[str, Any], key: str, axes: Sequence[str]) -> str:
    record = result.summary.record
    if key == NAME:
        return short_name(result)
    if key in axes:
        return record.position.axes.get(key) or ABSENT
    for params in (record.params, filled, {key: record.defaults[key]} if key in record.defaults else {}):
        if key in params:
            return setting(params[key])
        if inside := [name for name in params if _is_within(name, key)]:
            return " ".join(f"{name[len(key) + 1 :]}={setting(params[name])}" for name in inside)
    return DEFAULT


def _are_one(first: Result, second: Result) -> bool:
    """Tell whether two results are one configuration, like the base and a variant that names its presets."""
    return first.summary.scores == second.summary.scores and not differing_values([first, second])


def _two_in_one_cell(first: Result, second: Result, cell: Sequence[str]) -> UserError:
    where = f"{short_name(first)} and {short_name(second)} fall into one cell ({', '.join(cell)})."
    params = list(differing_values([first, second]))
    if keys := list(differing_axes([first, second])) or [key for key in params if key != "seeds"]:
        return UserError(
            f"{where} They differ in {listing(keys)}. Add that to --rows or --columns, or name fewer results."
        )
    others = [found.name for found in result_differences(first, second)] + params
    differ = (
        f"They differ in {listing(others)}, which is no param." if others else "They have the same params."
    )
    return UserError(f"{where} {differ} Add {NAME} to --rows or --columns, or name fewer results.")
