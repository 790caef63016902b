"""Saves, uploads and downloads DVC experiments."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from expcore.dvc.checkout import rev_parse
from expcore.dvc.internals import experiment_ref, experiment_refs, read_settings
from expcore.errors import UserError
from expcore.util.git import git_names, require_git


def save_experiment(copy: Path, root: Path, name: str, stage: str) -> None:
    """Run `dvc exp save` in `copy`, and fetch the result into `root` in place of any with this name.

    `dvc exp save` records its targets unchecked, so it gets only `stage`, which must be recorded already.
    """
    from dvc.env import DVC_EXP_AUTO_PUSH
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    os.environ[DVC_EXP_AUTO_PUSH] = "false"  # The copy has no git remote.
    new = git_names("ls-files", "-z", "--others", "--exclude-standard", ":/", cwd=copy)
    try:
        with Repo(str(copy)) as repo:
            untracked = [os.path.normpath(copy / path) for path in new]
            repo.experiments.save(targets=[stage], name=name, force=True, include_untracked=untracked)
    except DvcException as error:
        raise UserError(f"`dvc exp save` failed for {name}: {error}") from error
    ref = experiment_ref(name, rev_parse(copy, "HEAD"))
    for other, _, baseline in experiment_refs(root):
        if other == name and experiment_ref(name, baseline) != ref:
            require_git(root, "update-ref", "-d", experiment_ref(name, baseline))
    # Only this process writes the ref, so a lock on it was left by a kill.
    (root / rev_parse(root, "--git-path", f"{ref}.lock")).unlink(missing_ok=True)
    options = ["--quiet", "--no-tags", "--no-auto-gc", "--no-write-fetch-head", "--no-recurse-submodules"]
    require_git(root, "fetch", *options, rev_parse(copy, "--show-toplevel"), f"+{ref}:{ref}")


def transfer(root: Path, way: Literal["push", "pull"], git_remote: str, names: Sequence[str]) -> None:
    """Run `dvc exp push` or `dvc exp pull` with the workspace's remotes.

    DVC itself takes the remotes from the experiment's own .dvc/config. If that has none, it moves no file and
    reports success.
    """
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    settings = read_settings(root) or {}
    if not (default := settings.get("core", {}).get("remote")):
        raise UserError(
            "DVC has no default remote for the weights. Run `dvc remote add -d storage URL`, or `dvc remote "
            "default NAME`, and commit and push .dvc/config."
        )
    config = {"core": {"remote": default}, "remote": settings.get("remote", {})}
    try:
        with Repo(str(root), config=config) as repo:
            if way == "push":
                repo.experiments.push(git_remote, list(names), push_cache=True)
            else:
                repo.experiments.pull(git_remote, list(names), pull_cache=True)
    except DvcException as error:
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise UserError(f"`dvc exp {way}` failed: {error}{cause}") from error
