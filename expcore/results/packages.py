"""Lists the package versions that a result was made with, and how today's differ."""

import re
from contextlib import suppress
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

from expcore.config.values import diff
from expcore.errors import UserError
from expcore.results.revisions import Result
from expcore.results.run_files import RunFiles
from expcore.runs.metadata import Provenance
from expcore.runs.modules import installed_packages
from expcore.util.layout import PROVENANCE

_NAME = re.compile(r"[a-z0-9][a-z0-9-]*")
_VERSION = re.compile(r"[\w.!+-]+")


def recorded_packages(root: Path, result: Result) -> tuple[dict[str, str], bool]:
    """Return the first seed's versions, and whether they are all that it had installed.

    results/ holds those that the run's code imported itself. Only the run's provenance has the rest.
    """
    if not result.summary.record.runs:
        return {}, False
    run, installed = result.summary.record.runs[0], {}
    with suppress(KeyError, OSError, ValueError):
        installed = Provenance.model_validate_json(
            RunFiles(root, result).trained(run.seed)[PROVENANCE].read_bytes()
        ).installed
    versions = {_normal(name): version for name, version in installed.items()}
    for module, version in run.environment.get("packages", {}).items():
        name = _distribution(module)
        if _release(versions.get(name, "")) != _release(version):
            versions[name] = version
    return dict(sorted(versions.items())), bool(installed)


def package_changes(root: Path, result: Result) -> dict[str, tuple[str, str | None]]:
    """Map each recorded package that is now absent, or of another version, to the two versions."""
    now = {_normal(name): version for name, version in installed_packages().items()}
    recorded, _ = recorded_packages(root, result)
    changed = diff(recorded, now, by=lambda version: _release(version or ""))
    return {name: (then, current) for name, (then, current) in changed.items() if name in recorded}


def requirements_text(root: Path, result: Result) -> str:
    versions, is_whole = recorded_packages(root, result)
    if not versions:
        raise UserError(f"{result.name} has no record of its packages. Run `dvc repro`, and commit results/.")
    lines = [f"# Python {result.summary.record.runs[0].environment.get('python')!s:.20}".replace("\n", " ")]
    if not is_whole:
        lines.append(
            "# These are the packages that the code imported itself. After `dvc pull`, all are listed."
        )
    for name, version in versions.items():
        if _NAME.fullmatch(name) and _VERSION.fullmatch(version):
            # A package of this name in an index is not this one.
            lines.append(
                f"# expcore {version} comes from requirements-expcore.txt"
                if name == "expcore"
                else f"{name}=={version}"
            )
    return "\n".join(lines) + "\n"


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _release(version: str) -> str:
    """torch's own `__version__` names its build, such as +cu130, where its metadata may not."""
    return version.partition("+")[0]


def _distribution(module: str) -> str:
    if _normal(module) in map(_normal, installed_packages()):
        return _normal(module)
    return _normal(next(iter(_providers().get(module, ())), module))


_providers = cache(packages_distributions)  # This takes about a second.
