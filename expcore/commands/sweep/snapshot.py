"""Gives each job of a sweep its own copy of the workspace, and stores a trial's copy as a DVC experiment."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from expcore.dvc.checkout import Checkout, check_out, rev_parse
from expcore.dvc.internals import (
    ROOT,
    borrow_settings,
    dvc_root,
    experiment_ref,
    experiment_refs,
    locked_outputs,
    read_lock,
    read_settings,
)
from expcore.errors import UserError
from expcore.plan.project import STATE_VARIABLE, Project, state_folder
from expcore.plan.run_id import OUTPUTS
from expcore.util.atomic import write_bytes
from expcore.util.git import git, git_bytes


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
        _git(root, "add", "--update", env=index)
        for path in paths:  # git refuses a path that it ignores, or that lies outside. Those are lent.
            git_bytes("--literal-pathspecs", "add", "--", path, cwd=root, env=index)
        return _commit(root, _git(root, "write-tree", env=index), "HEAD", "A snapshot for a sweep")


def copy_workspace(
    root: Path, snapshot: str, paths: Sequence[str], scratch: Path
) -> tuple[Path, dict[str, str]]:
    """Return the copy's project folder and its environment. It shares the cache and the attempts."""
    project, environment = check_out(root, snapshot, scratch)
    _git(project, "reset", "--quiet", "--soft", "HEAD^")  # Provenance then names the user's own commit.
    checkout = Checkout(root, project, scratch)
    checkout.repair_links(paths)
    for path in paths:
        checkout.add_untracked(path, OUTPUTS)
    checkout.protect_outputs([*OUTPUTS, *locked_outputs(read_lock(project))])
    if (settings := read_settings(root)) is None:
        raise UserError("This folder is in no DVC repository. Run `dvc init`.")
    borrow_settings(project, settings, Path(settings["cache"]["dir"]))
    # git may not ignore a link to a folder that it ignores, and no experiment may hold such a link.
    top = Path(rev_parse(project, "--show-toplevel"))
    lent = _git(top, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
    patterns = "".join(
        "/" + "".join(f"\\{letter}" if letter in "*?[\\ " else letter for letter in name) + "\n"
        for name in lent
        if name
    )
    write_bytes(top / ".git/info/exclude", os.fsencode(patterns), sync=False)
    return project, environment | {ROOT: str(dvc_root(root)), STATE_VARIABLE: str(state_folder())}


def save_experiment(copy: Path, root: Path, name: str) -> None:
    """Commit the copy into the repository of `root`, in place of any experiment with this name."""
    store = (root / rev_parse(root, "--git-common-dir") / "objects").resolve()
    with TemporaryDirectory() as scratch:
        env = {"GIT_OBJECT_DIRECTORY": str(store), "GIT_INDEX_FILE": str(Path(scratch) / "index")}
        shutil.copy2(copy / rev_parse(copy, "--git-path", "index"), env["GIT_INDEX_FILE"])
        _git(copy, "add", "--all", env=env)
        tree = _git(copy, "write-tree", env=env)
    baseline = rev_parse(copy, "HEAD")
    commit = _commit(root, tree, baseline, f"dvc: commit experiment {name}")
    for other, _, its_baseline in experiment_refs(root):
        if other == name and its_baseline != baseline:
            _git(root, "update-ref", "-d", experiment_ref(name, its_baseline))
    ref = experiment_ref(name, baseline)
    # Only the holder of the trial writes this ref, so a lock on it was left by a kill.
    (root / rev_parse(root, "--git-path", f"{ref}.lock")).unlink(missing_ok=True)
    _git(root, "update-ref", ref, commit)


def _commit(root: Path, tree: str, parent: str, message: str) -> str:
    has_identity = git("var", "GIT_COMMITTER_IDENT", cwd=root) is not None
    identity = [] if has_identity else ["-c", "user.name=expcore", "-c", "user.email=expcore@localhost"]
    return _git(root, *identity, "commit-tree", "--no-gpg-sign", "-p", parent, "-m", message, tree)


def _git(folder: Path, *args: str, env: Mapping[str, str] | None = None) -> str:
    if (output := git_bytes(*args, cwd=folder, env=env)) is None:
        raise UserError(
            f"`git {' '.join(args)}` failed in {folder}. Check the disk's space and `git status`."
        )
    return os.fsdecode(output).rstrip("\n")
