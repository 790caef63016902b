"""Finds what is wrong with a project, its repository and its environment."""

import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from expcore.config.params import override_traps
from expcore.dvc.internals import DVC, abandoned_queue_tasks, dvc_root, is_initialized, is_running
from expcore.dvc.pipeline import require_tracked_keys
from expcore.dvc.repair import find_damage, repair_damage
from expcore.errors import UserError, listing
from expcore.pipeline.checks import check_project
from expcore.plan import health
from expcore.plan.declaring import declare_inputs, require_declared, require_no_left_over
from expcore.plan.inputs import Inputs
from expcore.plan.project import Project
from expcore.results.revisions import commit_of
from expcore.util.git import git


def find_problems() -> list[str]:
    """List the problems of the project in the working directory, each with its fix."""
    root = Path.cwd()
    found = [*_path_problems(), *health.wrong_release(root), *health.little_disk(root)]
    try:
        project = Project.here()
    except UserError as error:
        found.append(str(error))
        if not (root / "params.yaml").exists():
            return found
        project = None
    found += _dvc_problems(root) + _git_problems(root)
    if project is not None:
        found += override_traps(root / "params.yaml")
        found += _catching(_project_problems, project) + _catching(_tracking_problems, project)
    return list(dict.fromkeys(found)) or _unreadable_pipeline()


def fix_problems() -> list[str]:
    """Repair DVC's lock files, and add what dvc.yaml lacks. Return a sentence for each change."""
    done = repair_damage(Path.cwd())
    with suppress(UserError):  # `find_problems` reports it.
        done += declare_inputs(Project.here())[1]
    return done


def find_devices() -> tuple[list[str], list[str]]:
    """List the devices, and the problems with those that params.yaml asks for."""
    try:
        from expcore import devices
    except (ImportError, OSError) as error:
        fix = "Install it again with `pip install --force-reinstall torch`."
        return [], [f"torch does not import ({error}). {fix}"]
    try:
        configurations = [project.params for project in Project.here().configurations]
    except UserError:
        return devices.list_devices(), []
    try:
        for params in configurations:
            if devices.device_kind(params.train.device) == "cuda":
                devices.allowed_gpus(params.runtime.gpus)
    except UserError as error:
        return devices.list_devices(), [str(error)]
    wants_gpu = any(params.train.device == "auto" for params in configurations)
    return devices.list_devices(), [problem] if wants_gpu and (problem := devices.unused_gpu()) else []


def _catching(check: Callable[[Project], list[str]], project: Project) -> list[str]:
    try:
        return check(project)
    except UserError as error:
        return [str(error)]


def _project_problems(project: Project) -> list[str]:
    try:
        require_tracked_keys(project.root)
        check_project(project)
    except SyntaxError as error:
        return [f"{error.filename}, line {error.lineno}: {error.msg}. Fix that line."]
    require_no_left_over(project)
    found = [
        f"{path} has new content with its old size and mtime, so DVC takes it for unchanged. "
        f"Run `touch {shlex.quote(path)}`."
        for path in health.edits_hidden_from_dvc(project)
    ]
    found += [
        f"dvc.yaml: the dependency {path} does not exist. Fix the path, or fetch it with `dvc pull`."
        for path in project.dependencies("prepare-run")
        if not (project.root / path).exists()
    ]
    if not found:
        require_declared(project, list(map(Inputs, project.configurations)))
    return found


def _tracking_problems(project: Project) -> list[str]:
    if commit_of(project.root, "HEAD") is None:
        return []  # Nothing is tracked yet, and _git_problems says so.
    missed = health.missed_code(health.untracked(project, project.root)[0])
    return missed + health.submodules(project) + health.raw_data(project)


def _path_problems() -> list[str]:
    fix = f"Activate this environment, or put {Path(sys.executable).parent} first on PATH."
    python, found = shutil.which("python"), []
    if python is None:
        found.append(f"There is no `python` on PATH, and DVC starts each stage with it. {fix}")
    elif _prefix_of(python) != Path(sys.prefix).resolve():
        found.append(f"`python` on PATH is {python}, so the stages would run outside this environment. {fix}")
    if shutil.which("dvc") is None:
        found.append(f"There is no `dvc` on PATH, where the queue's workers look for it. {fix}")
    return found


def _prefix_of(python: str) -> Path | None:
    """Ask an interpreter for its prefix. Its path says nothing if it is a shim or a link."""
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        command = [python, "-I", "-c", "import json, sys; print(json.dumps(sys.prefix))"]
        answer = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=60)
        return Path(json.loads(answer)).resolve()
    return None


def _dvc_problems(root: Path) -> list[str]:
    found = [] if is_initialized(root) else ["DVC is not set up here. Run `expcore init`."]
    found += map(str, find_damage(root))
    if not _unusable_repository(root) and (tasks := abandoned_queue_tasks(root)):
        found.append(
            f"A kill has left the queue waiting for {listing(tasks)}, so `dvc exp run --run-all` would never "
            f"return. Run `dvc queue kill {' '.join(tasks)}`. Queued again, each continues where it was."
        )
    return found + _accented_cache(dvc_root(root))


def _git_problems(root: Path) -> list[str]:
    if shutil.which("git") is None:
        return ["There is no `git` on PATH. Install it."]
    if git("rev-parse", "--git-dir", cwd=root) is None:
        return _unusable_repository(root) or [
            "git finds no repository here, and DVC needs one. See `git status`, or run `git init`."
        ]
    found = health.no_identity(root) + health.shallow_clone(root) + _unusable_repository(root)
    if commit_of(root, "HEAD") is None:
        found += ["There is no commit yet, and `dvc exp run` needs one. Run `git add -A` and `git commit`."]
    if not is_running(root):
        found += health.stashed_edits(root) + health.detached_head(root) + health.undone_staging(root)
    return found


def _unusable_repository(root: Path) -> list[str]:
    """Report sha256 object names and reftables, which DVC's git libraries cannot read."""
    found = []
    if git("rev-parse", "--show-object-format", cwd=root) == "sha256":
        found.append(
            "This repository has sha256 object names, which DVC cannot use. Make one with `git init "
            "--object-format=sha1`, and move the history there with `git fast-export --all` and `git "
            "fast-import`."
        )
    # git before 2.45 cannot open such a repository, but can still read its config file.
    config = git("rev-parse", "--git-path", "config", cwd=root) or str(dvc_root(root) / ".git/config")
    storage = git("config", "--file", str(root / config), "extensions.refstorage", cwd=Path(root.anchor))
    if storage == "reftable":
        found.append(
            "This repository keeps its refs in a reftable, which DVC cannot use. Run `git refs migrate "
            "--ref-format=files`, which needs git 2.46."
        )
    return found


def _dvc(*args: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run([*DVC, *args], capture_output=True, check=False)


def _unreadable_pipeline() -> list[str]:
    """Report a dvc.yaml that DVC cannot read. `dvc repro` reads all in the repository, a stray one too."""
    asked = _dvc("stage", "list", "--all", "--fail")
    said = asked.stderr.decode(errors="replace").strip()
    if asked.returncode == 0:
        return []
    return [f"DVC cannot read the pipeline. Fix the file, or list it in .dvcignore. {said}"]


def _accented_cache(top: Path) -> list[str]:
    """Report a cache whose path is not ASCII, which DVC cannot write into an experiment's copy."""
    if str(top).isascii() or not is_initialized(top) or _dvc("cache", "dir").stdout.isascii():
        return []
    return [
        "The path of DVC's cache is not plain ASCII, so queued and --temp experiments fail. Choose a FOLDER "
        "whose path is, run `dvc cache dir --local FOLDER`, and move the content of .dvc/cache there."
    ]
