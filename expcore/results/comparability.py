"""Lists what differs between two results, and decides whether that rules out a verdict.

A verdict needs the same held-out examples, and the same software and environment variables.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from posixpath import normpath
from typing import Any, Literal

from expcore.config.values import diff, flatten, leaves
from expcore.errors import listing
from expcore.results.revisions import Result
from expcore.results.summary import ResultRecord, SeedRecord, mixed_environment
from expcore.util.paths import overlaps, within_any
from expcore.util.text import setting

Kind = Literal[
    "input",
    "evaluation input",
    "module",
    "package",
    "variable",
    "environment",
    "examples",
    "size",
    "goal",
    "parameters",
]
_RETRAIN = "Retrain in one environment with `dvc repro -f`"
_SOFTWARE = ("module", "package", "variable")  # DVC tracks none of these.
_DIGESTS = ("input", "evaluation input", "module", "examples")


@dataclass(frozen=True)
class RecordDifference:
    """One difference between two records. A value is None if absent, and a list if the seeds disagree."""

    kind: Kind
    name: str
    base: Any
    other: Any

    def shown(self, absent: str) -> list[str]:
        """Return the text of the two values, with digests cut short."""
        length = 8 if self.kind in _DIGESTS else None
        sides = (side if isinstance(side, list) else [side] for side in (self.base, self.other))
        return [
            ", ".join(absent if value is None else setting(value)[:length] for value in side)
            for side in sides
        ]


def result_differences(base: Result, other: Result) -> list[RecordDifference]:
    return record_differences(base.summary.record, other.summary.record)


def record_differences(before: ResultRecord, after: ResultRecord) -> list[RecordDifference]:
    """List every recorded difference but those of the params."""
    found = []
    for (kind, old), (_, new) in zip(_recorded(before), _recorded(after), strict=True):
        for name, values in diff(old, new).items() if old and new else ():  # An empty side was not recorded.
            # A module that only one side imported follows from an edit that is listed already.
            if kind not in _SOFTWARE or (name in old and name in new):
                found.append(RecordDifference(kind, name, *values))
    for split in before.examples:
        if (digests := _example_digests(before, after, split)) and digests[0] != digests[1]:
            found.append(RecordDifference("examples", split, *digests))
    return found


def _example_digests(before: ResultRecord, after: ResultRecord, split: str) -> tuple[str, str] | None:
    """Return the two results' digests of all a split's examples, if both have one of the same kind."""
    old, new = (side.examples.get(split, {}) for side in (before, after))
    return next(((old[kind], new[kind]) for kind in ("rows", "all") if kind in old and kind in new), None)


def _recorded(record: ResultRecord) -> list[tuple[Kind, Mapping[str, Any]]]:
    runs = record.runs
    variables = [{name: values[-1] for name, values in run.variables.items()} for run in runs]
    totals = {kind: row[kind] for row in record.parameters[-1:] for kind in ("trainable", "frozen")}
    return [
        ("input", record.inputs),
        ("evaluation input", record.evaluation_inputs),
        ("module", _over_seeds([run.modules for run in runs])),
        ("package", _over_seeds([run.software for run in runs])),
        ("variable", _over_seeds(variables)),
        ("environment", _over_seeds([_machine(run) for run in runs])),
        ("environment", _over_seeds([run.kernels for run in runs])),
        ("size", record.sizes),
        ("goal", record.goals),
        ("parameters", totals),
    ]


def _over_seeds(seeds: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Map each name to the seeds' value, or to the list of their values if they disagree."""
    values: dict[str, dict[str, Any]] = {}
    for seed in seeds:
        for name, value in seed.items():
            values.setdefault(name, {})[str(value)] = value
    distinct = {name: [found[text] for text in sorted(found)] for name, found in values.items()}
    return {name: found[0] if len(found) == 1 else found for name, found in distinct.items()}


def _machine(run: SeedRecord) -> dict[str, Any]:
    """Describe the environment, but for its packages' versions. Another build of a package belongs here."""
    builds = {
        f"{name} build": str(version).partition("+")[2] or None
        for name, version in run.environment.get("packages", {}).items()
    }
    return flatten({name: value for name, value in run.environment.items() if name != "packages"}) | builds


def incomparable_splits(base: Result, other: Result) -> dict[str, str]:
    """Map each split that was not scored on the same examples to the reason."""
    before, after = base.summary.record, other.summary.record
    found = result_differences(base, other)
    data_keys = [key for key in diff(before.params, after.params) if key.startswith("data.")]
    shared = [split for split in _splits(base) if split in _splits(other)]
    held_out = ({*before.sizes, *before.examples} & {*after.sizes, *after.examples}) - {"train"}
    resized = {change.name for change in found if change.kind == "size"}
    replaced = {change.name for change in found if change.kind == "examples"}
    added = _test_sets(before).keys() | _test_sets(after).keys()
    causes = {split: _data_changes(before, after, data_keys) for split in shared}
    excused = set(shared) if _only_rounding(found) and not data_keys else set()
    for split in added.intersection(shared):
        if own := _test_set_changes(split, before, after):
            causes[split] += own
            excused.discard(split)
    reasons = {}
    for split in filter(held_out.__contains__, shared):
        if split in resized | (replaced - excused):
            reasons[split] = "the held-out examples differ"
        elif causes[split] and not _example_digests(before, after, split):
            reasons[split] = f"the held-out examples may differ ({listing(causes[split])})"
    # evaluate.target makes the other splits, from its own code and params and from any held-out examples.
    if held_out and (reasons.keys() - added or evaluation_changes(base, other)):
        reason = "evaluate.target made it from other code, params or examples"
        reasons |= {split: reason for split in shared if split not in held_out}
    return reasons


def other_loss(base: Result, other: Result, metric: str) -> str | None:
    """Return why a loss gets no verdict, if its two tasks have different metrics, as a pretraining has."""
    before, after = base.summary.record, other.summary.record
    differs = before.params.get("task.target") != after.params.get("task.target")
    if differs and metric.partition("/")[2] == "loss" and before.goals.keys() != after.goals.keys():
        return "each of the two tasks has a loss of its own"
    return None


def obstacle(base: Result, other: Result) -> str | None:
    """Return why two results get no verdict without --anyway, with the fix, or None if they get one."""
    sides = (base, other)
    if leaky := [side.name for side in sides if side.summary.record.adopted_other_data]:
        return f"{leaky[0]} was adopted from other data. Retrain it with `dvc repro -f`"
    for side in sides:
        if mixed := mixed_environment(side.summary.record.runs):
            return f"the runs of {side.name} were made with more than one {listing(mixed)}. {_RETRAIN}"
    if changes := [
        f"{change.name.removeprefix('packages.')}: {' -> '.join(change.shown('unset'))}"
        for change in result_differences(base, other)
        if change.kind in _SOFTWARE
    ]:
        return f"the two were made in different environments ({listing(changes)}). {_RETRAIN}"
    for side in sides:
        if any(run.blocks is None for run in side.summary.record.runs):
            return (
                f"an older release scored {side.name}, and kept nothing on the luck of its examples. Score "
                "it again with `dvc repro -f -s evaluate evaluate-variant summarize`"
            )
    return None


def evaluation_changes(base: Result, other: Result) -> list[str]:
    """List the files and params that differ in what evaluate.target runs, if either result has one."""
    before, after = base.summary.record, other.summary.record
    if not any(side.params.get("evaluate.target") for side in (before, after)):
        return []
    files = [change.name for change in result_differences(base, other) if change.kind == "evaluation input"]
    files = [name for name in files if not _is_test_set(name, before, after)]
    keys = diff(before.params, after.params)
    return files + [key for key in keys if key.startswith(("evaluate.target", "evaluate.params."))]


def comparability_warnings(base: Result, others: Sequence[Result], *, anyway: bool = False) -> list[str]:
    """Warn once of each finding, naming all the results that share it."""
    groups: dict[tuple[str, str], list[str]] = {}
    for other in others:
        for finding in _findings(base, other, anyway):
            groups.setdefault(finding, []).append(other.name)
    return [f"{subject} {listing(names, 10)} {rest}" for (subject, rest), names in groups.items()]


def _findings(base: Result, other: Result, anyway: bool) -> list[tuple[str, str]]:
    found = []
    if splits := incomparable_splits(base, other):
        rest = f"differs from that of {base.name}, so the metrics of {listing(splits)} get no verdict."
        found.append(("The evaluation data of", rest))
    if changes := evaluation_changes(base, other):
        rest = f"differs from that of {base.name} ({listing(changes)}), which can move a metric by itself."
        found.append(("The evaluation of", rest))
    if anyway and (reason := obstacle(base, other)):
        found.append(("Only --anyway gives", f"a verdict against {base.name}, since {reason}."))
    return found


def _test_sets(record: ResultRecord) -> dict[str, str]:
    """Map each split of evaluate.data to its path."""
    matches = (re.fullmatch(r"evaluate\.data\.([^.]+)\.path", key) for key in record.params)
    return {match[1]: normpath(record.params[match[0]]) for match in matches if match}


def _test_set_changes(split: str, before: ResultRecord, after: ResultRecord) -> list[str]:
    """List the params and files that may have changed the examples of a split of evaluate.data."""
    keys = [key for key in diff(before.params, after.params) if key.startswith(f"evaluate.data.{split}.")]
    own = [sets[split] for sets in map(_test_sets, (before, after)) if split in sets]
    return keys + [
        name
        for name in diff(before.evaluation_inputs, after.evaluation_inputs)
        if overlaps(name.rstrip("/"), own) or not _is_test_set(name, before, after)
    ]


def _is_test_set(name: str, *sides: ResultRecord) -> bool:
    """Tell whether an evaluation input belongs to evaluate.data, and not to evaluate.target."""
    sets = [path for side in sides for path in _test_sets(side).values()]
    arguments = [
        normpath(text)
        for side in sides
        for key, text in leaves(side.params)
        if key.startswith("evaluate.params.") and isinstance(text, str)
    ]
    if overlaps(folder := name.rstrip("/"), arguments):
        return False
    if folder == name:
        return within_any(name, sets)
    # One digest stands for a folder of many files. It has only test sets if the other side has nothing else.
    return overlaps(folder, sets) and any(
        all(within_any(path, sets) for path in side.evaluation_inputs if path.startswith(name))
        for side in sides
    )


def _splits(result: Result) -> list[str]:
    return list(dict.fromkeys(metric.partition("/")[0] for metric in result.summary.scores))


def _only_rounding(found: Sequence[RecordDifference]) -> bool:
    """Tell whether only the machine differs. Another CPU can give the same examples other last bits."""
    kinds = {change.kind for change in found}
    return "environment" in kinds and kinds.isdisjoint(("input", *_SOFTWARE))


def _data_changes(before: ResultRecord, after: ResultRecord, keys: Sequence[str]) -> list[str]:
    """List all that differs in the data. It decides for a split that has no digest of all its examples."""
    if not (before.data and after.data):
        return list(keys)
    content = ["the content of data.path"] if before.data != after.data else []
    return content + [key for key in keys if key != "data.path"]
