"""Saves a copy of the workspace as a DVC experiment of the repository that it was copied from."""

import os
from pathlib import Path

from expcore.dvc.checkout import rev_parse
from expcore.dvc.internals import experiment_ref, experiment_refs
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
