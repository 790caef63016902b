"""Reads and writes the pin of a project's expcore release. Training depends on it, not on the library."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

import expcore

PIN = "requirements-expcore.txt"
"""The pin is kept apart from requirements.txt, so that adding another package does not retrain."""

_HEADER = "# The release of expcore that trains. A change here retrains; `expcore init --pin` rewrites it.\n"
_UNKNOWN = (
    "# Fill in the git URL or wheel that expcore comes from, and remove the # before it.\n"
    "# A bare name would have pip fetch whichever package has that name in its index.\n"
)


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
