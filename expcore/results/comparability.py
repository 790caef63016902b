"""Lists what differs between the records of two results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from expcore.config.values import diff, flatten
from expcore.errors import listing
from expcore.results.revisions import Result
from expcore.results.summary import ResultRecord, SeedRecord, mixed_environment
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
_DIGESTS = ("input", "evaluation input", "module", "examples")


@dataclass(frozen=True)
class RecordDifference:
    """A value is None on the side that lacks it, and a list where the seeds of one side disagree."""

    kind: Kind
    name: str
    base: Any
    other: Any

    @property
    def is_digest(self) -> bool:
        return self.kind in _DIGESTS

    @property
    def changes_software(self) -> bool:
        """Tell whether the two sides ran other code or under other settings that DVC does not track."""
        return self.kind in ("module", "package", "variable")


def differing_params(results: Sequence[Result]) -> dict[str, list[Any]]:
    """Map each dotted key on which the results disagree to its value in each."""
    sides = [{"seeds": sorted(each.summary.seeds), **each.summary.record.params} for each in results]
    return diff(*sides)


def record_differences(before: ResultRecord, after: ResultRecord) -> list[RecordDifference]:
    """List every recorded difference but those of the params."""
    sides = (before, after)
    found = [
        *_changed("input", before.inputs, after.inputs),
        *_changed("evaluation input", before.evaluation_inputs, after.evaluation_inputs),
        # A module that only one side imported follows from an edit that is listed already.
        *_changed("module", *(_over_seeds([run.modules for run in side.runs]) for side in sides), both=True),
        *_changed(
            "package", *(_over_seeds([run.software for run in side.runs]) for side in sides), both=True
        ),
        *_changed(
            "variable", *(_over_seeds([_values(run) for run in side.runs]) for side in sides), both=True
        ),
        *_changed("environment", *(_over_seeds([_machine(run) for run in side.runs]) for side in sides)),
        *_changed("environment", *(_over_seeds([run.kernels for run in side.runs]) for side in sides)),
        *_changed("size", before.sizes, after.sizes),
        *_changed("goal", before.goals, after.goals),
        *_changed("parameters", *(_parameter_counts(side) for side in sides)),
    ]
    for split in before.examples:
        if (digests := example_digests(before, after, split)) and digests[0] != digests[1]:
            found.append(RecordDifference("examples", split, *digests))
    return found


def example_digests(before: ResultRecord, after: ResultRecord, split: str) -> tuple[str, str] | None:
    """Return the two results' digests of all a split's examples, if both have one of the same kind."""
    old, new = (side.examples.get(split, {}) for side in (before, after))
    return next(((old[kind], new[kind]) for kind in ("rows", "all") if kind in old and kind in new), None)


def _changed(
    kind: Kind, before: Mapping[str, Any], after: Mapping[str, Any], *, both: bool = False
) -> list[RecordDifference]:
    """An empty side was not recorded. With `both`, a name that one side lacks is left out."""
    if not before or not after:
        return []
    return [
        RecordDifference(kind, name, *values)
        for name, values in diff(before, after).items()
        if not both or (name in before and name in after)
    ]


def _over_seeds(seeds: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    values: dict[str, dict[str, Any]] = {}
    for seed in seeds:
        for name, value in seed.items():
            values.setdefault(name, {})[str(value)] = value
    distinct = {name: [found[text] for text in sorted(found)] for name, found in values.items()}
    return {name: found[0] if len(found) == 1 else found for name, found in distinct.items()}


def _values(run: SeedRecord) -> dict[str, str | None]:
    return {name: values[-1] for name, values in run.variables.items()}


def _machine(run: SeedRecord) -> dict[str, Any]:
    """Describe the environment, but for its packages' versions. Another build of a package belongs here."""
    builds = {
        f"{name} build": str(version).partition("+")[2] or None
        for name, version in run.environment.get("packages", {}).items()
    }
    return flatten({name: value for name, value in run.environment.items() if name != "packages"}) | builds


def _parameter_counts(record: ResultRecord) -> dict[str, int]:
    return {kind: row[kind] for row in record.parameters[-1:] for kind in ("trainable", "frozen")}


RETRAIN = "Retrain in one environment with `dvc repro -f`"


def incomparable_splits(base: Result, other: Result) -> dict[str, str]:
    """Map each split that was not scored on the same examples to the reason."""
    before, after = base.summary.record, other.summary.record
    found, params = record_differences(before, after), list(differing_params([base, other]))
    shared = [split for split in _splits(base) if split in _splits(other)]
    held_out = ({*before.sizes, *before.examples} & {*after.sizes, *after.examples}) - {"train"}
    resized = {each.name for each in found if each.kind == "size"}
    replaced = {each.name for each in found if each.kind == "examples"}
    changed = held_out & (resized if _only_rounding(found, params) else resized | replaced)
    reasons = {split: "the held-out examples differ" for split in shared if split in changed}
    if causes := _data_changes(before, after, params):
        unknown = [
            split for split in shared if split in held_out and not example_digests(before, after, split)
        ]
        reasons = dict.fromkeys(unknown, f"the held-out examples may differ ({listing(causes)})") | reasons
    # evaluate.target makes the other splits, from its own code and params and from any held-out examples.
    if held_out and (reasons or evaluation_changes(base, other)):
        reason = "evaluate.target made it from other code, params or examples"
        reasons |= {split: reason for split in shared if split not in held_out}
    return reasons


def obstacle(base: Result, other: Result) -> str | None:
    """Say why a difference may not be the methods' own, and how to go on. --anyway overrides this."""
    sides = (base, other)
    if leaky := [each.name for each in sides if each.summary.record.adopted_other_data]:
        return f"{leaky[0]} was adopted from other data. Retrain it with `dvc repro -f`"
    for each in sides:
        if mixed := mixed_environment(each.summary.record.runs):
            return f"the runs of {each.name} were made with more than one {listing(mixed)}. {RETRAIN}"
    if changes := [
        f"{each.name.removeprefix('packages.')}: {_shown(each, each.base)} -> {_shown(each, each.other)}"
        for each in record_differences(base.summary.record, other.summary.record)
        if each.changes_software
    ]:
        return f"the two were made in different environments ({listing(changes)}). {RETRAIN}"
    for each in sides:
        if any(run.blocks is None for run in each.summary.record.runs):
            return (
                f"an older release scored {each.name}, and kept nothing on the luck of its examples. Score "
                "it again with `dvc repro -f -s evaluate evaluate-variant summarize`"
            )
    return None


def evaluation_changes(base: Result, other: Result) -> list[str]:
    """List the files and params that differ in what evaluate.target runs, if either result has one."""
    before, after = base.summary.record, other.summary.record
    if not any(side.params.get("evaluate.target") for side in (before, after)):
        return []
    files = [each.name for each in record_differences(before, after) if each.kind == "evaluation input"]
    keys = differing_params([base, other])
    return files + [key for key in keys if key.startswith(("evaluate.target", "evaluate.params."))]


def comparability_warnings(base: Result, others: Sequence[Result], *, anyway: bool = False) -> list[str]:
    """Word each finding once, for all the results that share it."""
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


def _splits(result: Result) -> list[str]:
    return list(dict.fromkeys(metric.partition("/")[0] for metric in result.summary.scores))


def _shown(difference: RecordDifference, value: object) -> str:
    return "unset" if value is None else setting(value)[: 8 if difference.is_digest else None]


def _only_rounding(found: Sequence[RecordDifference], params: Sequence[str]) -> bool:
    """Tell whether only the machine differs. Another CPU can give the same examples other last bits."""
    kinds = {"software" if each.changes_software else each.kind for each in found}
    same_source = not kinds & {"input", "software"} and not any(key.startswith("data.") for key in params)
    return same_source and "environment" in kinds


def _data_changes(before: ResultRecord, after: ResultRecord, params: Sequence[str]) -> list[str]:
    """List all that differs in the data. It decides for a split that has no digest of all its examples."""
    keys = [key for key in params if key.startswith("data.")]
    if not (before.data and after.data):
        return keys
    return ["the content of data.path"] * (before.data != after.data) + [
        key for key in keys if key != "data.path"
    ]
