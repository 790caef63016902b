"""Lists the installed packages that a stage uses, from its code and params alone."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from expcore.config.values import leaves
from expcore.plan.source import Source
from expcore.runs.modules import installed_packages

_RECORDED_APART = ("expcore", "numpy", "torch")  # What these require does not compute a result.
_READERS = {"expcore.data.table": ("pandas", "pyarrow"), "expcore.data.images": ("pillow",)}


def used_packages(sources: Mapping[str, Source], params: Mapping[str, Any]) -> dict[str, str]:
    """Map each package that the code imports or a target names, and all they require, to its version."""
    targets = [value for key, value in leaves(params) if key.endswith("target") and isinstance(value, str)]
    code = [source for path, source in sources.items() if not path.startswith("stages/")]
    modules = {
        name.partition(".")[0] for name in [*targets, *(name for each in code for name in each.modules)]
    }
    installed = {canonicalize_name(name): version for name, version in installed_packages().items()}
    found = {name for target in targets for name in _READERS.get(target, ())}
    pending = [name for module in modules - sys.stdlib_module_names for name in _providers(module, installed)]
    while pending:
        name = canonicalize_name(pending.pop())
        if name in installed and name not in found and name not in _RECORDED_APART:
            found.add(name)
            pending += _required(name)
    return {name: installed[name] for name in sorted(map(canonicalize_name, found)) if name in installed}


def _providers(module: str, installed: Iterable[str]) -> list[str]:
    """Name the packages that provide a top-level module. Most have its name."""
    with suppress(ImportError, ValueError):
        spec = find_spec(module)
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        if spec and canonicalize_name(module) in installed:
            return [module]
        if any("-packages" in place for place in places):
            return _all_providers().get(module, [])
    return []


def _required(name: str) -> list[str]:
    with suppress(metadata.PackageNotFoundError, ValueError):
        requirements = map(Requirement, metadata.requires(name) or ())
        return [each.name for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    return []


_all_providers = cache(metadata.packages_distributions)  # This takes about a second.
