"""Lists the installed packages that a stage uses, and reads and writes the pin of expcore's own release.

Training depends on the pin, and not on the library's files.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import expcore
from expcore.config.targets import named_targets
from expcore.plan.source import Source
from expcore.runs.modules import installed_versions, package_providers
from expcore.util.installed import files_outside_sites, is_installed

_RECORDED_APART = ("expcore", "numpy", "torch")  # What these require does not compute a result.
_READERS = {"expcore.data.table": ("pandas", "pyarrow"), "expcore.data.images": ("pillow",)}

PIN = "requirements-expcore.txt"
"""The file that pins expcore. It is apart from requirements.txt, so that a new package does not retrain."""
_HEADER = "# The release of expcore that trains. A change here retrains; `expcore init --pin` rewrites it.\n"
_UNKNOWN = (
    "# Fill in the git URL or wheel that expcore comes from, and remove the # before it.\n"
    "# A bare name would have pip fetch whichever package has that name in its index.\n"
)


def used_packages(sources: Mapping[str, Source], params: Mapping[str, Any]) -> dict[str, str]:
    """Map each package that the code imports or a target names, and all they require, to its version."""
    targets = named_targets(params)
    code = [source for path, source in sources.items() if not path.startswith("stages/")]
    imported = [name for source in code for name in source.modules]
    modules = {name.partition(".")[0] for name in [*targets, *imported]}
    installed = installed_versions()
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
        if any(is_installed(place) or _has_installed(place) for place in places):
            return package_providers().get(module, [])
    return []


def _has_installed(folder: str) -> bool:
    return bool(folder) and any(file.startswith(folder + os.sep) for file in files_outside_sites())


def _required(name: str) -> list[str]:
    """List the packages that a package requires here, without its extras."""
    with suppress(metadata.PackageNotFoundError, ValueError):
        requirements = map(Requirement, metadata.requires(name) or ())
        return [need.name for need in requirements if not need.marker or need.marker.evaluate({"extra": ""})]
    return []


@dataclass(frozen=True)
class Release:
    version: str | None
    url: str | None = None

    @property
    def build(self) -> str | None:
        """Return the commit or the archive's digest, which tells apart two builds of one version."""
        found = re.search(r"(?:@|sha256=)([0-9a-f]{40,64})\b", self.url or "")
        return found[1] if found else None

    def __str__(self) -> str:
        return " ".join(filter(None, [self.version, self.build and f"({self.build[:10]})"]))


def installed_release() -> Release:
    with suppress(metadata.PackageNotFoundError):
        direct_url = metadata.distribution("expcore").read_text("direct_url.json")
        return Release(expcore.__version__, source_url(direct_url))
    return Release(expcore.__version__)


def source_url(direct_url: str | None) -> str | None:
    """Turn pip's record of an install into a URL for the same build, without credentials."""
    with suppress(ValueError, LookupError, TypeError):
        record = json.loads(direct_url or "")
        parts = urlsplit(record["url"])
        login, _, host = parts.netloc.rpartition("@")
        user = "git@" if login == "git" else ""
        url, fragments = f"{parts.scheme}://{user}{host}{parts.path}", []
        if vcs := record.get("vcs_info"):
            url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        if digest := record.get("archive_info", {}).get("hashes", {}).get("sha256"):
            fragments.append(f"sha256={digest}")
        if folder := record.get("subdirectory"):
            fragments.append(f"subdirectory={folder}")
        return f"{url}#{'&'.join(fragments)}" if fragments else url
    return None


def pin_text(release: Release) -> str:
    line = f"expcore @ {release.url or '<URL>'}  # version {release.version}\n"
    return _HEADER + (line if release.url else f"{_UNKNOWN}# {line}")


def read_pin(root: Path) -> Release | None:
    """Return the pinned release, or None if the project has no pin, as in expcore's own repository."""
    try:
        text = (root / PIN).read_text("utf-8-sig", "replace")
    except OSError:
        return None
    version = re.search(r"(?m)^expcore\S*\s*==\s*([\w.+!]+)", text) or re.search(r"# version (\S+)", text)
    url = re.search(r"(?m)^expcore[^\s@]*\s*@\s*(\S+)", text)
    return Release(version[1] if version else None, url[1] if url else None)


def other_release(pinned: Release, installed: Release) -> list[str]:
    """Return a warning if the installed release is not the pinned one."""
    if pinned.version not in (None, installed.version):
        install = "pip install -r requirements.txt"
    elif pinned.build and installed.build and pinned.build != installed.build:
        install = f"pip install --force-reinstall --no-deps -r {PIN}"  # pip itself compares only versions
    else:
        return []
    return [
        f"expcore {installed} is installed, but {PIN} pins {pinned}, so results may not be the pinned "
        f"release's. Run `{install}`, or move the pin with `expcore init --pin`, which retrains."
    ]
