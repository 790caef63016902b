"""Finds and repairs the lock files that a kill leaves DVC unable to start from."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from expcore.config.yaml12 import to_yaml
from expcore.dvc import internals as dvc
from expcore.util.atomic import write_text, writing
from expcore.util.git import git_bytes


@dataclass(frozen=True)
class Damage:
    path: Path
    problem: str
    repair: Callable[[], None] | None
    """The function that repairs it, or None if no kill explains the damage."""

    def __str__(self) -> str:
        by_hand = f"Fix it, restore it from git, or delete {self.path}."
        return f"{self.problem} {'Run `expcore doctor --fix`.' if self.repair else by_hand}"


def find_damage(root: Path) -> list[Damage]:
    return [damage for path in _lock_files(root) if (damage := _damage(path))]


def repair_damage(root: Path) -> list[str]:
    """Repair the damaged lock files, and return a sentence for each."""
    repaired = []
    for seen in find_damage(root):
        # A running DVC may be in the middle of writing the file, so it is read again under DVC's own lock.
        with dvc.guarding(root, seen.path) as held:
            if held and (damage := _damage(seen.path)) and damage.repair:
                with writing(damage.path):
                    damage.repair()
                repaired.append(f"{damage.problem} It is repaired.")
    return repaired


def _lock_files(root: Path) -> list[Path]:
    return [*(dvc.dvc_root(root) / name for name in dvc.RWLOCKS), root / dvc.LOCK]


def _damage(path: Path) -> Damage | None:
    if not path.is_file():
        return None
    return _damaged_lock(path) if path.name == dvc.LOCK else _damaged_rwlock(path)


def _damaged_lock(path: Path) -> Damage | None:
    """Check dvc.lock, which a kill can cut short since DVC writes it in place."""
    content = path.read_bytes()
    if dvc.parse_lock(content) is not None:
        return None
    if (stages := _whole_stages(content)) is None:
        return Damage(path, "DVC cannot read dvc.lock, so it cannot start.", None)
    # DVC checks each entry against the files, so an old one does no harm, and may save a stage from running.
    committed = dvc.parse_lock(git_bytes("show", f"HEAD:./{path.name}", cwd=path.parent) or b"") or {}
    lock = to_yaml({"schema": dvc.LOCK_SCHEMA, "stages": committed.get("stages", {}) | stages})
    return Damage(path, "A kill cut dvc.lock short, so DVC cannot start.", partial(write_text, path, lock))


def _whole_stages(content: bytes) -> dict[str, Any] | None:
    """Return the entries before the last, or None if the damage lies among those."""
    header = f"schema: '{dvc.LOCK_SCHEMA}'\nstages:\n".encode()
    content = content.replace(b"\r\n", b"\n").rstrip(b"\0")
    if re.search(rb"^<{7} ", content, re.MULTILINE) or content[: len(header)] != header[: len(content)]:
        return None
    starts = [match.start() for match in re.finditer(rb"^  [^ \n]", content, re.MULTILINE)]
    if len(starts) < 2:
        return {}
    lock = dvc.parse_lock(content[: starts[-1]])
    return None if lock is None else dict(lock["stages"])


def _damaged_rwlock(path: Path) -> Damage | None:
    """Check an rwlock for damage, and for a process id that is in use again, which DVC does not drop."""
    if (holders := dvc.rwlock_holders(path)) is None:
        return Damage(path, f"DVC's lock file is damaged ({path}), so no stage can start.", path.unlink)
    strangers = {pid for pid in holders if psutil.pid_exists(pid) and not dvc.is_dvc(pid)}
    if not strangers:
        return None

    def repair() -> None:
        with suppress(FileNotFoundError):
            write_text(path, json.dumps(dvc.rwlock_without(path, strangers)))

    return Damage(path, f"DVC's lock {path} names process {min(strangers)}, which is not DVC.", repair)
