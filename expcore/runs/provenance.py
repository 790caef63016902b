"""Keeps a run's provenance.json up to date: its starts, its environment and its uncommitted edits."""

import logging
import os
import platform
import sys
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
from expcore.runs.git_state import describe_git, make_patch
from expcore.runs.metadata import Frozen, Provenance, Start
from expcore.runs.modules import (
    imported_packages,
    imported_versions,
    installed_packages,
    local_modules,
    source_digest,
)
from expcore.util.atomic import write_bytes
from expcore.util.kernels import ANY_CPU, cpu_name, describe_kernels, is_portable
from expcore.util.layout import LOCAL
from expcore.util.secrets import redact_command

log = logging.getLogger("expcore")


@dataclass(frozen=True)
class DeclaredPaths:
    """The files that a pipeline's run depends on. A script has none, so its whole repository counts."""

    code: Sequence[str]
    data: Sequence[str]
    is_temporary: bool = False
    """Whether the run is deleted at once, as a check's is, and so needs no commit or patch."""


class ProvenanceWriter:
    """Adds this process's start to the run's provenance."""

    def __init__(self, folder: Path, seed: int, step: int, declared: DeclaredPaths | None) -> None:
        self._folder = folder
        self._began = time.monotonic()
        self._frozen = Frozen.find(Path(LOCAL))
        paths = [*declared.code, *declared.data] if declared else None
        git = None
        if not (declared and declared.is_temporary):
            git = self._frozen.git if self._frozen else describe_git(Path.cwd(), paths)
        origin: dict[str, Any] = {
            "git": git,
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
        patch, left_out = (
            (Path(LOCAL, Frozen.PATCH).read_bytes(), []) if self._frozen else make_patch(Path.cwd(), paths)
        )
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
