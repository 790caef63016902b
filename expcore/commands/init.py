"""Starts a project from the very files that expcore's own repository runs."""

import os
import shlex
import shutil
from pathlib import Path

from expcore.dvc.internals import dvc_root
from expcore.errors import UserError, listing
from expcore.plan.packages import PIN, Release, installed_release, pin_text
from expcore.util.atomic import write_bytes, write_text, writing
from expcore.util.git import git, git_names

WORKFLOW = ".github/workflows/reproduce.yml"
# pyproject.toml puts the same paths into the wheel.
SHIPPED = (
    ".dvc/.gitignore",
    ".dvc/config",
    ".dvcignore",
    ".gitattributes",
    WORKFLOW,
    ".gitignore",
    "data/README.md",
    "data/digits.csv",
    "dvc.yaml",
    "params.yaml",
    "project",
    "stages",
)

_LIBRARY_DEPENDENCY = b"      - expcore\n"
_CODE_DEPENDENCY = b"      - ${code}\n"
_REQUIREMENTS = f"# Add the packages that your code needs. A change here does not retrain.\n-r {PIN}\n"
_LINE_LISTS = (".dvc/.gitignore", ".dvcignore", ".gitattributes", ".gitignore", "requirements.txt")
_OWN_FOLDERS = {"project", "stages", "runs", "results"}
_NOT_CODE = {"tests", "test", "docs", "notebooks", "build", "dist", "setup.py", "conftest.py", "noxfile.py"}
_MERGE_HINTS = {
    ".dvc/config": "to keep DVC offline, set core.analytics and core.check_update to false with `dvc config`",
    "data/README.md": "if you keep data/digits.csv, add the credit that its licence asks for",
    "dvc.yaml": "it needs expcore's stages and plots",
    "params.yaml": "it needs expcore's keys, and no others at the top level unless they start with x-",
    PIN: "`expcore init --pin` moves it to the installed release",
}


def template_files(release: Release) -> dict[str, bytes]:
    """Return the content of each file of a new project that pins `release`."""
    packaged = Path(__file__).with_name("template")
    source = packaged if packaged.is_dir() else Path(__file__).parents[2]
    files = {}
    for name in SHIPPED:
        if not (source / name).exists():
            raise UserError(f"This install of expcore lacks {source / name}. Install it again.")
        for path in sorted((source / name).rglob("*")) or [source / name]:
            parts = path.relative_to(source / name).parts
            if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in parts):
                files[path.relative_to(source).as_posix()] = path.read_bytes()
    if files["dvc.yaml"].count(_LIBRARY_DEPENDENCY) != 1:
        raise UserError(
            f"{source / 'dvc.yaml'} no longer lists `- expcore` among its deps. Restore that line."
        )
    files["dvc.yaml"] = files["dvc.yaml"].replace(_LIBRARY_DEPENDENCY, f"      - {PIN}\n".encode())
    files["params.yaml"] = files["params.yaml"].replace(b"  portable: true ", b"  portable: false")
    return files | {PIN: pin_text(release).encode(), "requirements.txt": _REQUIREMENTS.encode()}


def init_project(folder: Path) -> list[str]:
    """Write the files that `folder` lacks, and return the lines to show the user. Nothing is committed."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder.")
    if shutil.which("git") is None:
        raise UserError("There is no `git` on PATH, and DVC needs it. Install git.")
    release = installed_release()
    files = template_files(release)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    root = folder.resolve()
    top = _repository(root)
    if (above := dvc_root(root)) != root and above.is_relative_to(top):
        files = {name: content for name, content in files.items() if not name.startswith(".dvc/")}
    if packages := [] if (root / "dvc.yaml").exists() else _own_packages(root):
        lines = "".join(f"      - {name}\n" for name in packages)
        files["dvc.yaml"] = files["dvc.yaml"].replace(_CODE_DEPENDENCY, _CODE_DEPENDENCY + lines.encode())
    written, kept = [], {}
    for name, content in files.items():
        blocker = next((part for part in Path(name).parents if _is_in_the_way(root / part)), None)
        if blocker is not None:
            kept[blocker.as_posix()] = "expcore needs a folder of this name: move it, and run this again"
        elif not os.path.lexists(root / name):
            write_bytes(root / name, content, sync=False)
            written.append(name)
        elif merge := _merge_hint(root / name, name, content):
            kept[name] = merge
    notes = _pin_notes(release) if PIN in written else []
    if packages:
        notes.append(
            f"dvc.yaml tracks your own {listing(packages, 20)}. Leave them where they are, and name what is "
            "in them as targets in params.yaml."
        )
    if top != root and WORKFLOW in written:
        notes.append(
            f"GitHub reads workflows only at the repository's top. Move {WORKFLOW} there, and set its "
            f"defaults.run.working-directory to {root.relative_to(top).as_posix()}."
        )
    return _report(folder, written, kept, notes)


def _report(folder: Path, written: list[str], kept: dict[str, str], notes: list[str]) -> list[str]:
    """Say what was written, what to merge into each file that was `kept`, and what to do next."""
    tops = dict.fromkeys("".join(name.partition("/")[:2]) for name in written)
    lines = [f"Wrote {', '.join(tops)}." if tops else "No file was missing."]
    if kept:
        lines += [f"Kept your {name}: {merge}" for name, merge in kept.items()]
        lines.append("To see expcore's versions of these, run `expcore init` in an empty folder.")
    lines += notes
    if written:
        move = [] if folder.resolve() == Path.cwd().resolve() else [f"cd {shlex.quote(str(folder))}"]
        steps = [*move, "dvc repro", "git add .", 'git commit -m "Start the project"']
        when = (
            "Once those are merged" if kept else "Next, with the sample or with your own model in params.yaml"
        )
        lines += [f"\n{when}:", *(f"    {step}" for step in steps)]
    return lines


def move_pin(folder: Path) -> list[str]:
    """Pin the installed release, and return the lines to show the user."""
    path = folder / PIN
    if not path.is_file():
        raise UserError(f"There is no {path}. Go to the project's folder, or run `expcore init` first.")
    release = installed_release()
    if path.read_bytes() == pin_text(release).encode():
        return [f"{PIN} already pins expcore {release}."]
    write_text(path, pin_text(release))
    return [f"{PIN} now pins expcore {release}. The next `dvc repro` retrains.", *_pin_notes(release)]


def _repository(root: Path) -> Path:
    """Return the top of the git repository that will contain the project, and create one if needed."""
    top = git("rev-parse", "--show-toplevel", cwd=root)
    if top and Path(top).resolve() == root:
        return root
    # DVC cannot work in a folder that the repository around it ignores.
    if top and git("check-ignore", "--quiet", str(root), cwd=Path(top)) is None:
        return Path(top).resolve()
    if os.path.lexists(root / ".git") or git("init", "--quiet", cwd=root) is None:
        raise UserError(f"git cannot use {root}. Run `git status` there to see why.")
    return root


def _is_in_the_way(path: Path) -> bool:
    return os.path.lexists(path) and not path.is_dir()


def _merge_hint(path: Path, name: str, content: bytes) -> str | None:
    """Say what an existing file lacks of expcore's `content`, or return None if nothing."""
    try:
        present = path.read_bytes()
    except OSError:
        return "it cannot be read as a file: move it, and run this again"
    if name in _LINE_LISTS or name == ".dvc/config":
        lines = {line.strip() for line in present.decode("utf-8-sig", "replace").splitlines()}
        wanted = (line.strip() for line in content.decode().splitlines() if not line.startswith("#"))
        missing = [line for line in wanted if line and line not in lines]
        if not missing:
            return None
        return _MERGE_HINTS.get(name) or "add these lines" + "".join(f"\n    {line}" for line in missing)
    return None if present == content else _MERGE_HINTS.get(name, "it differs from expcore's")


def _pin_notes(release: Release) -> list[str]:
    if release.url is None:
        return [f"pip has no record of where expcore came from. Fill in its git URL or wheel in {PIN}."]
    if release.url.startswith(("file:", "git+file:")):
        return [
            f"{PIN} names a path on this machine. For CI and other people, put a URL that they can reach."
        ]
    return []


def _own_packages(root: Path) -> list[str]:
    """List the top-level packages and modules that the repository has already.

    A package named data usually lies beside the data itself, so its Python files are listed one by one.
    """
    found = set()
    for name in git_names("ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.py", cwd=root):
        top = name.partition("/")[0]
        is_environment = any(
            (root / top / mark).exists() for mark in ("pyvenv.cfg", "conda-meta", "dvc.yaml")
        )
        is_importable = all(part.isidentifier() for part in name.removesuffix(".py").split("/"))
        if is_importable and not is_environment and (root / name).is_file() and not top.startswith("test_"):
            found.add(name if top == "data" else top)
    return sorted(found - _OWN_FOLDERS - _NOT_CODE)
