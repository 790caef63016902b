"""Makes what all trials of a sweep share: a snapshot of the workspace, its copies and its inputs."""

import logging
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from expcore.commands.sweep.spec import SweepFile, edited_params
from expcore.config.params import parse_params
from expcore.config.values import differences, flatten
from expcore.config.variants import BASE
from expcore.config.yaml12 import parse_yaml
from expcore.dvc.checkout import Checkout, check_out, rev_parse
from expcore.dvc.internals import (
    ROOT,
    copy_settings,
    dvc_root,
    locked_outputs,
    read_lock,
    read_settings,
)
from expcore.errors import UserError
from expcore.pipeline.checks import check_arguments, check_project
from expcore.plan import chain
from expcore.plan.attempts import project_name
from expcore.plan.declaring import declare_named
from expcore.plan.graph import ancestors_of, own_seeds
from expcore.plan.inputs import Inputs, changed_files
from expcore.plan.project import STATE_VARIABLE, Project, state_folder
from expcore.plan.run_id import EVALUATE, OUTPUTS, TRAIN
from expcore.plan.trials import SweepRecord
from expcore.util.atomic import write_bytes
from expcore.util.git import git, git_bytes, require_git
from expcore.util.records import plain
from expcore.util.secrets import redact_settings
from expcore.util.text import setting


def dependencies(projects: Iterable[Project]) -> list[str]:
    """List what any stage of dvc.yaml reads, other than the outputs of expcore's own stages."""
    found = ["dvc.yaml", "params.yaml"]
    for project in projects:
        for stage in project.pipeline.content["stages"]:
            with suppress(UserError):  # A stage of the user's own may have no deps.
                found += [*project.dependencies(stage), *project.stage(stage).params_files()]
    return [path for path in dict.fromkeys(found) if not any(map(Path(path).is_relative_to, OUTPUTS))]


def take_snapshot(root: Path, paths: Sequence[str]) -> str:
    """Commit the tracked files as they are, and the new files under `paths`. No ref or index changes."""
    with TemporaryDirectory() as scratch:
        index = {"GIT_INDEX_FILE": str(Path(scratch) / "index")}
        shutil.copy2(root / rev_parse(root, "--git-path", "index"), index["GIT_INDEX_FILE"])
        require_git(root, "add", "--update", env=index)
        for (
            path
        ) in paths:  # git refuses a path that it ignores, or that lies outside. Those are copied or linked.
            git_bytes("--literal-pathspecs", "add", "--", path, cwd=root, env=index)
        tree = require_git(root, "write-tree", env=index)
    message = "A snapshot for a sweep"
    return require_git(
        root, "commit-tree", "--no-gpg-sign", "-p", "HEAD", "-m", message, tree, env=_identity(root)
    )


def _identity(root: Path) -> dict[str, str]:
    """Return the variables that give a commit the user's name and email, or expcore's if git has none."""
    known = re.match(r"(.*) <(.*)>", git("var", "GIT_COMMITTER_IDENT", cwd=root) or "")
    name, email = known.groups() if known else ("expcore", "expcore@localhost")
    roles = ("AUTHOR", "COMMITTER")
    return {f"GIT_{role}_{key}": value for role in roles for key, value in (("NAME", name), ("EMAIL", email))}


def copy_workspace(
    root: Path, snapshot: str, paths: Sequence[str], scratch: Path
) -> tuple[Path, dict[str, str]]:
    """Check out a snapshot, and return its folder and environment. It shares the cache and the attempts."""
    project, environment = check_out(root, snapshot, scratch)
    require_git(project, "reset", "--quiet", "--soft", "HEAD^")  # Provenance then names the user's commit.
    checkout = Checkout(root, project, scratch)
    checkout.repair_links(paths)
    for path in paths:
        checkout.add_untracked(path, OUTPUTS)
    checkout.protect_outputs([*OUTPUTS, *locked_outputs(read_lock(project))])
    if (settings := read_settings(root)) is None:
        raise UserError("This folder is in no DVC repository. Run `dvc init`.")
    copy_settings(project, settings, Path(settings["cache"]["dir"]))
    # git may not ignore a link to a folder that it ignores, and no experiment may hold such a link.
    top = Path(rev_parse(project, "--show-toplevel"))
    added = require_git(top, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
    patterns = "".join(
        "/" + "".join(f"\\{letter}" if letter in "*?[\\ " else letter for letter in name) + "\n"
        for name in added
        if name
    )
    write_bytes(top / ".git/info/exclude", os.fsencode(patterns), sync=False)
    return project, environment | _identity(root) | {
        ROOT: str(dvc_root(root)),
        STATE_VARIABLE: str(state_folder()),
    }


log = logging.getLogger("expcore")


def trial_params(original: bytes, spec: SweepFile, params: Mapping[str, Any], seeds: Sequence[int]) -> bytes:
    """Return a trial's params.yaml. Of the variants, it keeps the one to search over and its ancestors."""
    written = parse_yaml(original, "params.yaml")
    searched = Project(Path(), parse_params(written, "params.yaml")).select(spec.variant)
    ancestors = ancestors_of(searched, TRAIN, EVALUATE)
    kept = {
        name: own for name, own in written.get("variants", {}).items() if name in (spec.variant, *ancestors)
    }
    changes: dict[str, Any] = {"variants": kept} if written.get("variants") else {}
    # An ancestor with one seed of its own serves every trial's seeds. Any other takes those seeds.
    listed = own_seeds(searched, TRAIN) | own_seeds(searched, EVALUATE)
    fixed = {name: own for name, own in listed.items() if len(own) == 1 and name != spec.variant}
    every = list(dict.fromkeys([*seeds, *(seed for (seed,) in fixed.values())]))
    changes |= {"seeds": every} | {f"variants.{name}.seeds": list(every) for name in listed.keys() - fixed}
    own = {"seeds": list(seeds)} if listed else {}
    return edited_params(original, changes | spec.keyed({**params, **own}))


def corners(root: Path, spec: SweepFile, file: str) -> list[Project]:
    """Check the project with each choice and each end of a range, and return the configuration with each."""
    original = (root / "params.yaml").read_bytes()
    ends = {
        key: dimension if isinstance(dimension, list) else [dimension.low, dimension.high]
        for key, dimension in spec.dimensions.items()
    }
    first = {key: values[0] for key, values in ends.items()}
    cases = [(first, spec.seeds)]
    cases += [(first | {key: value}, spec.seeds) for key, values in ends.items() for value in values[1:]]
    cases += [({}, spec.confirm)] if spec.confirm else []
    projects = []
    for params, seeds in cases:
        try:
            values = parse_yaml(trial_params(original, spec, params, seeds), "params.yaml")
            project = Project(root, parse_params(values, "params.yaml"))
            for change in (change for own in project.configurations for change in declare_named(own)):
                log.info("%s", change)
            project = Project(root, project.params)
            check_project(project)
            check_arguments(project)
        except UserError as error:
            given = ", ".join(f"{key}={setting(value)}" for key, value in {**params, "seeds": seeds}.items())
            raise UserError(f"{file}: a trial with {given} could not run. {error}") from None
        projects.append(project.select(spec.variant))
    return projects


def describe(root: Path, spec: SweepFile, file: str) -> SweepRecord:
    """Record the settings and files that the trials share, with the files of every choice."""
    projects = corners(root, spec.model_copy(update={"confirm": None}), file)
    digests = defaultdict(set)
    for project in projects:
        inputs = Inputs(project)
        for path, digest in [
            *inputs.plan.inputs.items(),
            *((f"the parent {name}", parent.plan.fingerprint) for name, parent in inputs.parents.items()),
            *chain.evaluation_plan(inputs).inputs.items(),
        ]:
            digests[path].add(digest)
    params = projects[0].params
    shared = flatten(redact_settings(params.training() | {"evaluate": params.evaluate.model_dump()}))
    shared = {key: value for key, value in shared.items() if key not in spec.space}
    unchecked = {"trials", "confirm", *["variant"] * (spec.variant == BASE)}
    return SweepRecord(
        project=project_name(),
        file=plain(spec.model_dump()),
        settings=plain(shared | flatten(spec.model_dump(exclude=unchecked))),
        inputs={path: " ".join(sorted(found)) for path, found in sorted(digests.items())},
    )


def changes(then: SweepRecord, now: SweepRecord) -> list[str]:
    return [*differences(then.settings, now.settings), *changed_files(then.inputs, now.inputs)]
