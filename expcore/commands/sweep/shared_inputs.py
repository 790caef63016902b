"""Checks a sweep's space against the project, and describes what all of its trials have in common."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from expcore.commands.sweep.spec import SweepFile, edited_params
from expcore.config.params import parse_params
from expcore.config.values import differences, flatten
from expcore.config.yaml12 import parse_yaml
from expcore.errors import UserError
from expcore.pipeline.checks import check_project
from expcore.pipeline.signatures import check_arguments
from expcore.plan import chain
from expcore.plan.attempts import project_name
from expcore.plan.declaring import declare_named
from expcore.plan.inputs import Inputs, changed_files
from expcore.plan.project import Project
from expcore.plan.trials import SweepRecord
from expcore.util.records import plain
from expcore.util.secrets import redact_settings
from expcore.util.text import setting

log = logging.getLogger("expcore")


def trial_params(original: bytes, params: Mapping[str, Any], seeds: Sequence[int]) -> bytes:
    """Return a trial's params.yaml, which has no variants."""
    has_variants = parse_yaml(original, "params.yaml").get("variants")
    return edited_params(
        original, {**params, "seeds": list(seeds), **({"variants": {}} if has_variants else {})}
    )


def corners(root: Path, spec: SweepFile, file: str) -> list[Project]:
    """Check the project with each choice and each end of a range in turn, and return those projects."""
    original = (root / "params.yaml").read_bytes()
    ends = {
        key: each if isinstance(each, list) else [each.low, each.high]
        for key, each in spec.dimensions.items()
    }
    first = {key: values[0] for key, values in ends.items()}
    cases = [(first, spec.seeds)]
    cases += [(first | {key: value}, spec.seeds) for key, values in ends.items() for value in values[1:]]
    cases += [({}, spec.confirm)] if spec.confirm else []
    projects = []
    for params, seeds in cases:
        try:
            values = parse_yaml(trial_params(original, params, seeds), "params.yaml")
            project = Project(root, parse_params(values, "params.yaml"))
            for change in declare_named(project):
                log.info("%s", change)
            project = Project(root, project.params)
            check_project(project)
            check_arguments(project)
        except UserError as error:
            given = ", ".join(f"{key}={setting(value)}" for key, value in {**params, "seeds": seeds}.items())
            raise UserError(f"{file}: a trial with {given} could not run. {error}") from None
        projects.append(project)
    return projects


def describe(root: Path, spec: SweepFile, file: str) -> SweepRecord:
    """Record the settings and files that the trials share, with the files of every choice."""
    projects = corners(root, spec.model_copy(update={"confirm": None}), file)
    digests = defaultdict(set)
    for project in projects:
        inputs = Inputs(project)
        for path, digest in [
            *inputs.plan.inputs.items(),
            *chain.evaluation_plan(inputs).inputs.items(),
        ]:
            digests[path].add(digest)
    params = projects[0].params
    shared = flatten(redact_settings(params.training() | {"evaluate": params.evaluate.model_dump()}))
    shared = {key: value for key, value in shared.items() if key not in spec.space}
    return SweepRecord(
        project=project_name(),
        file=plain(spec.model_dump()),
        settings=plain(shared | flatten(spec.model_dump(exclude={"trials", "confirm"}))),
        inputs={path: " ".join(sorted(each)) for path, each in sorted(digests.items())},
    )


def changes(then: SweepRecord, now: SweepRecord) -> list[str]:
    return [*differences(then.settings, now.settings), *changed_files(then.inputs, now.inputs)]
