"""Works out from the two records whether rounding can explain a difference, or an edit can."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from expcore.commands.verify.findings import SettingChange
from expcore.results.comparability import record_differences
from expcore.results.summary import Summary
from expcore.util.paths import overlaps
from expcore.util.secrets import HIDDEN


@dataclass(frozen=True)
class Causes:
    rounding: Sequence[str] = ()
    """Each of these can change the last bits."""
    edits: Sequence[str] = ()
    """These params, files, modules and environment variables changed after the results were made."""
    files: Sequence[str] = ()
    """These files and modules had other contents in the rerun, whether by an edit or not."""
    stale: Sequence[str] = ()
    """The committed results were made from other values or contents of these than the revision has."""

    @property
    def only_rounding(self) -> bool:
        return bool(self.rounding) and not self.edits


def find_causes(
    root: Path,
    before: Summary,
    after: Summary,
    environment: Sequence[SettingChange],
    params: Sequence[SettingChange],
    made: Sequence[str],
) -> Causes:
    """`made` are the outputs of the stages before training, which the rerun has made again."""
    # An absolute path into the workspace is recorded as a relative one there, but not in the checkout.
    inputs = {path.removeprefix(f"{root.as_posix()}/"): each for path, each in after.record.inputs.items()}
    found = record_differences(before.record, replace(after.record, inputs=inputs))
    files = [each.name for each in found if each.kind in ("input", "evaluation input")]
    modules = [each.name for each in found if each.kind == "module"]
    rerun = [run for run in before.record.runs if run.seed in after.seeds]
    stale = [
        *(each.name for each in params if HIDDEN not in f"{each.committed}{each.rerun}"),
        # An earlier stage may have made its output with other rounding.
        *(path for path in files if not overlaps(path.rstrip("/"), made)),
    ]
    variables = [each.name for each in found if each.kind == "variable"]
    resumed = [name for run in rerun for name in run.changed_on_resume.get("modules", ())]
    edits = list(dict.fromkeys([*stale, *modules, *variables, *resumed]))
    return Causes(_rounding(before, after, environment), edits, files + modules, stale)


def _rounding(before: Summary, after: Summary, environment: Sequence[SettingChange]) -> list[str]:
    runs = [run for run in (*before.record.runs, *after.record.runs) if run.seed in after.seeds]
    unchecked = before.record.params.get("train.deterministic") is False
    reasons = {
        "the missing record of the environment": not before.record.runs,
        "the change of environment": bool(environment) or any(run.mixed_packages for run in runs),
        "a resume in another environment": any(run.changed_on_resume.keys() - {"modules"} for run in runs),
        "nondeterministic operations": any(run.nondeterministic for run in runs),
        "train.deterministic: false": unchecked
        and any(run.environment.get("device") != "cpu" for run in runs),
    }
    return [reason for reason, holds in reasons.items() if holds]
