"""Finds the top-level packages and modules that a repository has before `expcore init`."""

from pathlib import Path

from expcore.util.git import git

_NOT_CODE = {
    "project",
    "stages",
    "slurm",
    "runs",
    "results",
    "tests",
    "test",
    "docs",
    "notebooks",
    "build",
    "dist",
}
_NOT_MODULES = {"setup.py", "conftest.py", "noxfile.py"}


def own_packages(root: Path) -> list[str]:
    """A package named data usually lies beside the data itself, so its Python files are listed one by one."""
    listed = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", "*.py", cwd=root) or ""
    found = set()
    for name in filter(None, listed.split("\0")):
        top = name.partition("/")[0]
        is_environment = any(
            (root / top / marker).exists() for marker in ("pyvenv.cfg", "conda-meta", "dvc.yaml")
        )
        is_importable = all(part.isidentifier() for part in name.removesuffix(".py").split("/"))
        if is_importable and not is_environment and (root / name).is_file() and not top.startswith("test_"):
            found.add(name if top == "data" else top)
    return sorted(found - _NOT_CODE - _NOT_MODULES)
