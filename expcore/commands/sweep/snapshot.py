"""Gives each job of a sweep its own copy of the workspace, which all of its trials share."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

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
from expcore.plan.project import STATE_VARIABLE, Project, state_folder
from expcore.plan.run_id import OUTPUTS
from expcore.util.atomic import write_bytes
from expcore.util.git import git, git_bytes, require_git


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
        for path in paths:  # git refuses a path that it ignores, or that lies outside. Those are lent.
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
    lent = require_git(top, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
    patterns = "".join(
        "/" + "".join(f"\\{letter}" if letter in "*?[\\ " else letter for letter in name) + "\n"
        for name in lent
        if name
    )
    write_bytes(top / ".git/info/exclude", os.fsencode(patterns), sync=False)
    return project, environment | _identity(root) | {
        ROOT: str(dvc_root(root)),
        STATE_VARIABLE: str(state_folder()),
    }
