"""Finds the problems around a project that the stages and `expcore doctor` report, each with its fix."""

import os
import shlex
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from expcore.dvc import internals as dvc
from expcore.errors import UserError, listing
from expcore.plan.digests import Stamps, hidden_edits, scan
from expcore.plan.inputs import Inputs
from expcore.plan.packages import installed_release, other_release, read_pin
from expcore.plan.project import Project, state_folder
from expcore.plan.run_id import PREPARE, Stage
from expcore.util.git import git, git_names
from expcore.util.paths import overlaps, within

_LARGE_FILE = 10**6
_STASH_SECONDS = 3
_OWN_STAGES = 6


def edits_hidden_from_dvc(project: Project) -> Stamps:
    """Stamp the dependencies that have new content with their old size and mtime."""
    stamps: Stamps = {}
    for dependency in set(project.all_dependencies):
        with suppress(UserError):  # It may be the output of a stage that has not run yet.
            stamps |= scan(project.root, dependency)
    return {path: stamps[path] for path in sorted(hidden_edits(project.root, stamps))}


def before_planning(project: Project) -> list[str]:
    """List the warnings for prepare-run. Plain `dvc repro` needs neither a git identity nor a commit."""
    if dvc.EXPERIMENT in os.environ:
        return wrong_release(project.root) + no_identity(project.main_workspace())
    return wrong_release(project.root) + detached_head(project.root)


def require_safe_experiment(project: Project) -> None:
    """Fail if `dvc exp run` would lose this experiment, run it without a file, or put raw data into git."""
    if dvc.EXPERIMENT not in os.environ:
        return
    workspace = project.main_workspace()
    if workspace == project.root.resolve():
        problems = raw_data(project)
    else:
        problems = shallow_clone(workspace) + submodules(project) + missed_code(_missed_inputs(project))
    if problems:
        raise UserError(problems[0])


def _missed_inputs(project: Project) -> list[str]:
    """List the untracked files that an experiment's copy lacks, and that would be inputs in the workspace."""
    workspace = project.main_workspace()
    missed = [name for name in untracked(project, workspace)[0] if not (project.root / name).exists()]
    used: set[str] = set()
    with suppress(UserError):
        for configuration in Project(workspace, project.params).configurations if missed else ():
            files = Inputs(configuration).used
            used |= {*files.training, *files.evaluation}
    return [name for name in missed if name in used]


def require_workspace_whole(project: Project) -> None:
    """Fail if edits are missing from the workspace. A `dvc exp run` beside this stashes them for a moment."""
    deadline = time.monotonic() + _STASH_SECONDS
    while not project.is_copy and (problems := stashed_edits(project.root)):
        if time.monotonic() > deadline:
            raise UserError(problems[0])
        time.sleep(0.2)


def stashed_edits(root: Path) -> list[str]:
    """Find the edits that a killed `dvc exp run` took out of the workspace."""
    for entry, commit in dvc.stashes_by_dvc(root):
        edited = git_names("diff", "--name-only", "-z", f"{commit}^", commit, "--", cwd=root)
        unlike = git_names("diff", "--name-only", "-z", commit, "--", cwd=root)
        if missing := sorted(name for name in set(edited) & set(unlike) if Path(name).name != dvc.LOCK):
            return [
                f"A killed `dvc exp run` has left your edits to {listing(missing)} in git's stash. Run "
                f"`git stash pop {entry}` to bring them back, or `git stash drop {entry}` to give them up."
            ]
    return []


def stale_earlier_stages(project: Project) -> list[str]:
    """Ask DVC what has changed for the stages that make prepare-run's dependencies, if there may be any."""
    has_more_stages = len(project.pipeline.content["stages"]) > _OWN_STAGES
    made = dvc.locked_outputs(dvc.read_lock(project.root)) if has_more_stages else {}
    needed = project.dependencies(PREPARE)
    if dvc.STAGE in os.environ or not any(path.startswith("../") or overlaps(path, made) for path in needed):
        return []  # Within a stage, DVC has just run the earlier ones.
    command = [*dvc.DVC, "status", "--json", "--with-deps", PREPARE]
    asked = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
    return [
        f"the stage {stage}: {path or 'its command'} edited"
        for stage, kind, path, state in dvc.parse_status(asked.stdout) or ()
        if stage != PREPARE and kind != "outs" and (state == "modified" or isinstance(state, dict))
    ]


def require_own_command(project: Project, stage: Stage) -> None:
    """Fail if dvc.yaml gives the stage a command of the user's own, and DVC has not started it."""
    if project.own_command(stage) and dvc.STAGE not in os.environ:
        raise UserError(
            f"dvc.yaml gives {stage.name_for(project.variant)} a command of your own, and work that began "
            "without it cannot be recorded under it. Run the stage through `dvc repro`."
        )


def before_training(project: Project) -> list[str]:
    """List the warnings for a training, which may start with no prepare-run before it."""
    return wrong_release(project.root) + little_disk(project.root)


def wrong_release(root: Path) -> list[str]:
    return other_release(pinned, installed_release()) if (pinned := read_pin(root)) else []


def no_identity(root: Path) -> list[str]:
    def known(key: str) -> bool:
        roles = (os.environ.get(f"GIT_{role}_{key.upper()}") for role in ("AUTHOR", "COMMITTER"))
        return all(roles) or bool(git("config", f"user.{key}", cwd=root))

    if known("name") and known("email"):
        return []
    return [
        "git does not know who you are, so `dvc exp run` can fail when it commits. Run "
        '`git config --global user.name "Your Name"` and `git config --global user.email you@example.com`.'
    ]


def shallow_clone(root: Path) -> list[str]:
    if git("rev-parse", "--is-shallow-repository", cwd=root) != "true":
        return []
    return [
        "This is a shallow clone, where DVC loses the results of queued and --temp experiments without an "
        "error. Run `git fetch --unshallow`."
    ]


def detached_head(root: Path) -> list[str]:
    """Report a HEAD that a killed `dvc exp run` left detached. A running experiment looks the same."""
    answer = git("rev-parse", "HEAD", dvc.EXPERIMENT_BASE, "--symbolic-full-name", "HEAD", "--", cwd=root)
    head, base, name = answer.split()[:3] if answer else ("", "", "")
    if name != "HEAD" or head != base:
        return []
    branches = git("for-each-ref", "--points-at=HEAD", "--format=%(refname:short)", "refs/heads", cwd=root)
    if not branches:
        return []
    fixes = " or ".join(f"`git switch {shlex.quote(branch)}`" for branch in branches.split()[:3])
    return [
        f"HEAD is detached, as a killed `dvc exp run` leaves it, so new commits would be on no branch. Run "
        f"{fixes}, and see `git diff HEAD params.yaml` for that experiment's values."
    ]


def undone_staging(root: Path) -> list[str]:
    """Report staged changes that the working tree undoes, as after a killed `dvc exp run`."""
    diff = ("diff", "--name-only", "--no-renames", "-z")
    staged = git_names(*diff, "--cached", "HEAD", "--", cwd=root)
    edited = git_names(*diff, "HEAD", "--", cwd=root)
    if not (undone := sorted(set(staged) - set(edited))):
        return []
    return [
        f"A staged change to {listing(undone)} is undone in the working tree, so `dvc exp run` fails with "
        '"Stash apply resulted in merge conflicts". Run `git reset`, which changes no file.'
    ]


def untracked(project: Project, folder: Path) -> tuple[list[str], list[str]]:
    """List the code and the data that the stages depend on, and that git does not track in `folder`."""
    top = git("rev-parse", "--show-toplevel", cwd=folder)
    if top is None:
        return [], []
    paths = ["dvc.yaml", "params.yaml", "stages", *project.all_dependencies]
    # A queued run restores what DVC tracks from the .dvc file of the path, or of a folder above it.
    paths += [
        f"{folder.as_posix()}.dvc" for path in paths for folder in (Path(path), *Path(path).parents[:-1])
    ]
    inside = [path for path in paths if (folder / path).resolve().is_relative_to(Path(top).resolve())]

    def others(*args: str) -> list[str]:
        names = git_names("ls-files", "--others", "-z", *args, cwd=folder)
        return [name for name in names if (folder / name).is_file() and "__pycache__" not in name]

    loose = others("--exclude-standard", "--", *(f":(literal){path}" for path in inside))
    # A queued run lacks ignored files too, and a rule such as `models*` can hide code.
    sources = others("--exclude=.*/", "--", f"{project.relative(project.params.code)}/*.py")
    data = {
        name
        for name in loose
        if not name.endswith((".dvc", ".gitignore"))
        and (_data_path(project, name) or (folder / name).stat().st_size > _LARGE_FILE)
    }
    return sorted({*loose, *sources} - data), sorted(data)


def _data_path(project: Project, name: str) -> str | None:
    """Return the data.path, of the base or a variant, that contains a file."""
    paths = (configuration.data_path for configuration in project.configurations)
    return next((path for path in paths if within(name, path)), None)


def missed_code(names: list[str]) -> list[str]:
    if not names:
        return []
    return [
        f"git does not track {listing(names)}, so queued and --temp experiments run without. "
        "Add each with `git add`, and with -f if git ignores it."
    ]


def submodules(project: Project) -> list[str]:
    """Report each submodule among the dependencies, since it is empty in DVC's copy of the repository."""
    entries = git_names("ls-files", "--stage", "-z", cwd=project.main_workspace())
    folders = [entry.partition("\t")[2] for entry in entries if entry.startswith("160000 ")]
    return [
        f"{folder} is a git submodule, which queued and --temp experiments run without. Run "
        "experiments in the workspace, or commit its files in this repository with `git subtree add`."
        for folder in folders
        if overlaps(folder, project.all_dependencies)
    ]


def raw_data(project: Project) -> list[str]:
    names = untracked(project, project.root)[1]
    if not names:
        return []
    paths = list(dict.fromkeys(_data_path(project, name) or name for name in names))
    return [
        f"Neither git nor DVC tracks {listing(names)}, so `dvc exp run` would commit it to git, and a "
        f"queued run would lack it. Run `dvc add {shlex.join(paths[:5])}`, or `git add` if it is small and "
        "may be shared."
    ]


def little_disk(root: Path, least: int = 10**9) -> list[str]:
    disks: dict[int, Path] = {}
    for folder in (root, state_folder()):
        existing = next((other for other in (folder, *folder.parents) if other.exists()), root)
        disks.setdefault(existing.stat().st_dev, existing)
    return [
        f"Only {free / 1e6:.0f} MB are free on the disk of {folder}, so a checkpoint may fail. Free some "
        "with `expcore clean` or `dvc gc --workspace --all-commits --all-experiments`, "
        "or set EXPCORE_STATE_DIR to a folder on a larger disk."
        for folder in disks.values()
        if (free := shutil.disk_usage(folder).free) < least
    ]
