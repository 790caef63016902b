"""Lists what differs between the records of two results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from expcore.config.values import diff, flatten
from expcore.results.revisions import Result
from expcore.results.summary.scores import ResultRecord, SeedRecord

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
