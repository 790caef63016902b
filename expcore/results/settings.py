"""Gives the settings of results as a reader sees them: the axes, and params with the targets' defaults."""

from collections.abc import Mapping, Sequence
from typing import Any

from expcore.config.values import diff
from expcore.results.revisions import Result
from expcore.results.summary import ResultRecord

DEFAULT = "default"
"""Stands for a default whose value was not recorded."""


def filled_params(results: Sequence[Result], unknown: Any = DEFAULT) -> list[dict[str, Any]]:
    """Return each result's params, with its target's default for each argument that only others set.

    A result that recorded no defaults takes those of one with the same target, code and packages. If that
    fails too, the value is `unknown`. An argument that only another target takes is left out.
    """
    records = [result.summary.record for result in results]
    setters: dict[str, list[ResultRecord]] = {}
    for record in records:
        for key in record.params:
            setters.setdefault(key, []).append(record)

    def filled(record: ResultRecord) -> dict[str, Any]:
        params = dict(record.params)
        for key in [key for key in setters if key not in params and ".params." in key]:
            target = f"{key.rpartition('.params.')[0]}.target"
            if key in record.defaults:
                params[key] = record.defaults[key]
            elif target not in params or any(name.startswith(f"{key}.") for name in record.params):
                continue
            elif alike := [other for other in setters[key] if other.params.get(target) == params[target]]:
                lenders = [other for other in alike if key in other.defaults and _same_code(record, other)]
                params[key] = lenders[0].defaults[key] if lenders else unknown
        return params

    return [filled(record) for record in records]


def differing_axes(results: Sequence[Result]) -> dict[str, list[str | None]]:
    """Map each axis that all the results have, and on which they disagree, to each one's preset."""
    sides = [result.summary.record.position.axes for result in results]
    return {axis: names for axis, names in diff(*sides).items() if all(axis in side for side in sides)}


def differing_values(results: Sequence[Result], unknown: Any = DEFAULT) -> dict[str, list[Any]]:
    """Map `seeds` and each dotted key, where the results disagree, to its value in each."""
    pairs = zip(results, filled_params(results, unknown), strict=True)
    return diff(*({"seeds": sorted(result.summary.seeds), **params} for result, params in pairs))


def _same_code(first: ResultRecord, second: ResultRecord) -> bool:
    def versions(record: ResultRecord) -> Mapping[str, str]:
        code = {path: digest for path, digest in record.inputs.items() if path.endswith((".py", "/"))}
        return code | (record.runs[0].software if record.runs else {})

    return all(None in pair for pair in diff(versions(first), versions(second)).values())
