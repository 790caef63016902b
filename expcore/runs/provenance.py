"""Keeps a run's provenance.json up to date: its starts, its environment and its uncommitted edits."""

import logging
import os
import platform
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from expcore.config.targets import named_targets
from expcore.config.values import diff, differences, flatten
from expcore.devices import list_devices, tf32_in_use
from expcore.errors import listing
from expcore.runs.metadata import Provenance, Start
from expcore.runs.modules import (
    imported_packages,
    imported_versions,
    installed_packages,
    local_modules,
    source_digest,
)
from expcore.util.atomic import write_bytes
from expcore.util.git import git, git_bytes
from expcore.util.kernels import ANY_CPU, cpu_name, describe_kernels, is_portable
from expcore.util.secrets import contains_secret, is_private_file, redact, redact_command

_LARGEST_NEW_FILE = 2**20
# With no declared code folder, only these count as new code: the rest may be data or outputs.
_SOURCES = (".py", ".pyx", ".sh", ".c", ".cc", ".cpp", ".cu", ".h")

log = logging.getLogger("expcore")


@dataclass(frozen=True)
class DeclaredPaths:
    """The files that a pipeline's run depends on. A script has none, so its whole repository counts."""

    code: Sequence[str]
    data: Sequence[str]


class ProvenanceWriter:
    """Adds this process's start to the run's provenance."""

    def __init__(self, folder: Path, seed: int, step: int, declared: DeclaredPaths | None) -> None:
        self._folder = folder
        self._began = time.monotonic()
        origin: dict[str, Any] = {
            "git": describe_git(Path.cwd(), [*declared.code, *declared.data] if declared else None),
            "experiment": os.environ.get("DVC_EXP_NAME"),
            "command": redact_command(sys.orig_argv or sys.argv),
            "host": platform.node(),
            "cpu": cpu_name(),
        }
        self.record = Provenance.find(folder) or Provenance(
            seed=seed, devices=list_devices(), installed=installed_packages(), **origin
        )
        self._start = Start(time=datetime.now(UTC).isoformat(timespec="milliseconds"), step=step, **origin)
        self.record.starts.append(self._start)
        # DVC keeps an experiment's code itself.
        if self._start.git and self._start.git.dirty and self._start.experiment is None:
            self._save_patch(declared.code if declared else None)
        self.save()

    def note_environment(self, device: torch.device, processes: int, config: Mapping[str, Any]) -> None:
        """Record the environment and the imported code, and warn of changes. Call it after the imports."""
        record, now = self.record, environment(device, processes, named_targets(config))
        modules = {name: source_digest(path) for name, path in sorted(local_modules().items())}
        kernels, packages = kernels_in_use(device), installed_packages()
        self._start.replaced = {
            "environment": _replaced(flatten(record.environment) | record.kernels, flatten(now) | kernels),
            "packages": _replaced(record.installed, packages),
            "modules": _replaced(record.modules, modules),
        }
        record.modules, record.imported = modules, imported_packages()
        record.environment, record.kernels = record.environment or now, record.kernels or kernels
        if changes := differences(record.environment, now):
            log.warning("Resuming in another environment, so the last bits may differ: %s.", listing(changes))
        installed = differences({"installed": record.installed}, {"installed": packages})
        self.note_changes(changes + installed)

    def note_changes(self, changes: Sequence[str]) -> None:
        self._start.changes += changes
        self.save()

    def save(self) -> None:
        self._start.seconds = round(time.monotonic() - self._began, 3)
        self.record.seconds = round(sum(start.seconds for start in self.record.starts), 3)
        self.record.write(self._folder)

    def _save_patch(self, paths: Sequence[str] | None) -> None:
        patch, left_out = make_patch(Path.cwd(), paths)
        if left_out:
            log.warning(
                "code.patch leaves out what is over 1 MB or may hold a secret: %s.", listing(left_out)
            )
        earlier = {path.read_bytes(): path.name for path in self._folder.glob("code*.patch")}
        name = earlier.get(patch, f"code-{len(self.record.starts)}.patch" if earlier else "code.patch")
        if patch:
            write_bytes(self._folder / name, patch)
            self._start.patch = name


def environment(device: torch.device, processes: int, targets: Iterable[str] = ()) -> dict[str, Any]:
    """Describe what can change a result's last bits. It names no host or time, so it can go in results/."""
    on_gpu = device.type == "cuda"
    return {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": ANY_CPU if _is_portable_on(device) else cpu_name(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "processes": processes,
        "device": device.type,
        "gpu": torch.cuda.get_device_name(device) if on_gpu else None,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
        "packages": imported_versions(targets),
    }


def _replaced(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """List the keys that both mappings have, with different values."""
    return [name for name in diff(before, after) if name in before and name in after]


def kernels_in_use(device: torch.device) -> dict[str, str]:
    tf32 = {"tf32": tf32_in_use()} if device.type == "cuda" else {}
    return {} if _is_portable_on(device) else describe_kernels() | tf32


def _is_portable_on(device: torch.device) -> bool:
    return device.type == "cpu" and is_portable()


def describe_git(root: Path, paths: Sequence[str] | None) -> dict[str, Any] | None:
    """Describe the checkout, or return None outside one. `dirty` looks at `paths`, or at all the code."""
    if git("rev-parse", "--is-inside-work-tree", cwd=root) != "true":
        return None
    remote = git("remote", "get-url", "origin", cwd=root)
    edited, new = _changes(root, paths)
    return {
        "commit": git("rev-parse", "--verify", "--quiet", "HEAD", cwd=root),
        "branch": git("symbolic-ref", "--short", "--quiet", "HEAD", cwd=root),
        "dirty": bool(edited or new),
        "remote": redact(re.sub(r"(?<=://).*@|[?#].*", "", remote)) if remote else None,
    }


def make_patch(root: Path, paths: Sequence[str] | None) -> tuple[bytes, list[str]]:
    """Return a patch of edits and new files, to apply at the top folder, and the names left out of it."""
    top = Path(git("rev-parse", "--show-toplevel", cwd=root) or root)
    edited, new = _changes(root, paths)
    left_out = [name for name in [*edited, *new] if _must_stay_out(top / name, is_new=name in new)]
    with tempfile.TemporaryDirectory() as scratch:
        # New files show in a diff once they are in the index, so add them to a copy of it.
        copy = Path(scratch) / "index"
        index = root / (git("rev-parse", "--git-path", "index", cwd=root) or "")
        if index.is_file():
            shutil.copy2(index, copy)
        env = {"GIT_INDEX_FILE": str(copy)}
        if added := "".join(f":(top,literal){name}\0" for name in new if name not in left_out):
            options = ["--intent-to-add", "--pathspec-from-file=-", "--pathspec-file-nul"]
            git_bytes("add", *options, cwd=root, stdin=os.fsencode(added), env=env)
        # These options undo any of the user's settings that would make a diff that does not apply.
        options = ["--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--no-relative", "-U3"]
        options += ["--no-renames", "--src-prefix=a/", "--dst-prefix=b/"]
        options += [_base(root), "--", *_pathspecs(paths)]
        options += [f":(top,literal,exclude){name}" for name in left_out]
        patch = git_bytes("diff", *options, cwd=root, env=env) or b""
    files = re.split(rb"(?m)^(?=diff --git )", patch)
    leaking = [part for part in files if contains_secret(os.fsdecode(part))]
    left_out += [os.fsdecode(part.partition(b"\n")[0].rpartition(b" b/")[2]) for part in leaking]
    return b"".join(part for part in files if part not in leaking), left_out


def _changes(root: Path, paths: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """List the edited files and the new files, relative to the repository's top."""
    where = ["--", *_pathspecs(paths)]
    edited = _names(root, "diff", "--name-only", "--no-relative", "--no-renames", "-z", _base(root), *where)
    new = _names(root, "ls-files", "--others", "--exclude-standard", "--full-name", "-z", *where)
    if paths is None:
        new = [name for name in new if name.endswith(_SOURCES)]
    return edited, [name for name in new if "__pycache__" not in name]


def _names(root: Path, *args: str) -> list[str]:
    return [name for name in (git(*args, cwd=root) or "").split("\0") if name]


def _base(root: Path) -> str:
    """Return HEAD, or the empty tree before the first commit."""
    head = git("rev-parse", "--verify", "--quiet", "HEAD", cwd=root)
    return head or git("hash-object", "-t", "tree", "--stdin", cwd=root) or ""


def _pathspecs(paths: Sequence[str] | None) -> list[str]:
    return [":/"] if paths is None else [f":(literal){path}" for path in paths]


def _must_stay_out(path: Path, *, is_new: bool) -> bool:
    if is_private_file(path.name):
        return True
    return is_new and (path.is_dir() or path.lstat().st_size > _LARGEST_NEW_FILE)
