"""Describes the modules that this process has imported, and the installed packages.

This scan of `sys.modules` decides no fingerprint. It serves provenance, which a script with no plan has too,
and shows what a stage's script imported before the audit hook was there.
"""

import hashlib
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from expcore.util.installed import is_installed

MAIN = ("__main__", "__mp_main__")
# torch writes modules of its own into temporary folders.
_LIBRARIES = ("expcore", "torch", "_remote_module_non_scriptable")


def local_modules() -> dict[str, Path]:
    """Map each imported module to its file, unless it is Python's, an installed package's or expcore's."""
    roots = [*sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages()]
    roots.remove(sysconfig.get_path("data"))  # the bare prefix, which can be /usr or the project itself
    shared = tuple({str(Path(root)) for root in roots} | {str(Path(root).resolve()) for root in roots})
    modules = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or file.startswith(shared) or name.partition(".")[0] in _LIBRARIES:
            continue
        if not is_installed(file) and Path(file).is_file():
            modules[name] = Path(file).resolve()
    return modules


def imported_packages() -> list[str]:
    """List the imported top-level modules that are not Python's own."""
    return sorted({name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names)


def imported_versions(targets: Iterable[str]) -> dict[str, str]:
    """Map the packages that the user's code or config names to their versions.

    What those import in turn is left out, since it can vary with `runtime`.
    """
    names = {"expcore", "numpy", "torch", *(target.partition(".")[0] for target in targets)}
    local = local_modules()
    for module in local.keys() - MAIN:
        for value in list(vars(sys.modules[module]).values()):
            if inspect.ismodule(value):
                names.add(value.__name__.partition(".")[0])
            elif inspect.isclass(value) or inspect.isfunction(value):
                names.add(str(value.__module__).partition(".")[0])
    names -= {*local, *sys.stdlib_module_names}
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(names)}
    return {name: str(version) for name, version in versions.items() if version is not None}


def source_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def installed_packages() -> dict[str, str]:
    """Map each installed package, as its metadata folder spells it, to its version.

    Reading the folders' names is many times quicker than importlib.metadata.
    """
    found = (path.stem for entry in reversed(sys.path) for path in Path(entry).glob("*-*.dist-info"))
    return dict(sorted(dict(stem.lower().split("-")[:2] for stem in found).items()))


def installed_versions() -> dict[str, str]:
    """Map each installed package's canonical name to its version."""
    return {canonicalize_name(name): version for name, version in installed_packages().items()}


package_providers = cache(packages_distributions)
"""Map each top-level module to the packages that provide it. The first call takes about a second."""
