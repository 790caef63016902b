"""Reads DVC's config, refs, lock files and cache. Tests check each fact against DVC."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from expcore.config.yaml12 import parse_as_text, parse_yaml
from expcore.errors import UserError
from expcore.util.atomic import remove, write_bytes, write_text, writing
from expcore.util.git import git
from expcore.util.paths import overlaps

DVC = (sys.executable, "-m", "dvc")
LOCK, LOCK_SCHEMA = "dvc.lock", "2.0"
RWLOCKS = (".dvc/tmp/rwlock", ".dvc/tmp/exps/rwlock")
EXPERIMENT_BASE = "refs/exps/exec/EXEC_HEAD"
"""The ref of the commit at which DVC last detached the workspace."""
ROOT, STAGE, EXPERIMENT = "DVC_ROOT", "DVC_STAGE", "DVC_EXP_NAME"
"""The environment variables that DVC sets for a stage."""

_EXPERIMENT_REF = re.compile(r"^(\w+) refs/exps/([0-9a-f]{2})/([0-9a-f]+)/([^/\n]+)$", re.MULTILINE)
_QUEUED = re.compile(r"^(\w+) .*?dvc-exp:\w+:\w+:([^:\n]*)", re.MULTILINE)
_SHELLS = ("sh", "bash", "dash", "zsh", "fish", "ksh", "tcsh", "csh", "cmd.exe", "python.exe")


class StatusEntry(NamedTuple):
    stage: str
    kind: str
    """One of "deps", "outs" and "command"."""
    path: str
    state: Any
    """A word such as "modified", or for a params file a mapping of its changed keys."""


def dvc_root(start: Path) -> Path:
    """Find the top of the DVC repository. In a queued or temporary experiment, that is its copy."""
    return next((folder for folder in (start, *start.parents) if (folder / ".dvc").is_dir()), start)


def is_initialized(start: Path) -> bool:
    """Tell whether a folder lies in a DVC repository."""
    return (dvc_root(start) / ".dvc").is_dir()


def main_root(start: Path) -> Path:
    """Find the top of the user's own repository, from it or from an experiment's copy of it."""
    return Path(os.environ.get(ROOT) or dvc_root(start))


def experiment_refs(root: Path) -> list[tuple[str, str, str]]:
    """List the name, commit and baseline of each experiment. DVC itself takes seconds to do so."""
    refs = git("for-each-ref", "--format=%(objectname) %(refname)", "refs/exps", cwd=root) or ""
    return [(name, commit, head + tail) for commit, head, tail, name in _EXPERIMENT_REF.findall(refs)]


def experiment_ref(name: str, baseline: str) -> str:
    """Return the git ref under which DVC keeps an experiment on top of the commit `baseline`."""
    return f"refs/exps/{baseline[:2]}/{baseline[2:]}/{name}"


def queued_experiments(root: Path, *, failed: bool = False) -> list[tuple[str, str]]:
    """List the name and the commit of each experiment that waits in the queue, or that failed there."""
    stash = f"refs/exps/celery/{'failed' if failed else 'stash'}"
    entries = git("log", "--walk-reflogs", "--format=%H %gs", stash, "--", cwd=root) or ""
    return [(name or commit[:7], commit) for commit, name in _QUEUED.findall(entries)]


def stashes_by_dvc(root: Path) -> list[tuple[str, str]]:
    """List the name and the commit of each entry in git's stash that DVC made on top of HEAD.

    DVC stashes through libgit2, with git's default message. Only libgit2 ends that message with a line break.
    """
    if not (entries := git("stash", "list", "-z", "--format=%gd %H %P %B", cwd=root)):
        return []
    head = git("rev-parse", "HEAD", cwd=root)
    return re.findall(rf"(stash@\{{\d+\}}) (\w+) {head} \w+ WIP on [^\0]*\n\0", entries)


def read_settings(root: Path) -> dict[str, Any] | None:
    """Read DVC's config from all levels, with absolute paths and with `cache.dir` filled in."""
    from dvc.config import Config

    folder = dvc_root(root) / ".dvc"
    if not folder.is_dir():
        return None
    settings: dict[str, Any] = Config(str(folder), validate=False).read()
    settings.setdefault("cache", {}).setdefault("dir", str(folder / "cache"))
    return settings


def read_params_file(path: Path) -> Any:
    """Read a YAML, JSON, TOML or Python params file with DVC's own readers, which run none of its code."""
    from dvc.exceptions import DvcException
    from dvc.fs import localfs
    from dvc.utils.serialize import load_path

    try:
        return load_path(str(path), localfs)
    except (OSError, DvcException) as error:
        raise UserError(f"dvc.yaml names {path.name}, which cannot be read: {error}.") from error


def copy_settings(root: Path, settings: Mapping[str, Any], cache: Path) -> None:
    """Give the repository at `root` the remotes of another's `settings`, and `cache` as its cache."""
    from configobj import ConfigObj

    core = {"check_update": "false", "autostage": "false"}
    if remote := settings.get("core", {}).get("remote"):
        core["remote"] = remote
    local = {
        "core": core,
        # Links would let a stage write through to a cache that is only borrowed.
        "cache": {"dir": str(cache), "type": "reflink,copy"},
        **{f'remote "{name}"': options for name, options in settings.get("remote", {}).items()},
    }
    # DVC reads any path from this file, but its own writer fails on one that is not ASCII.
    write_text(dvc_root(root) / ".dvc/config.local", "\n".join(ConfigObj(local).write()) + "\n")


def parse_status(output: str) -> list[StatusEntry] | None:
    """Read the output of `dvc status --json`, which may have warnings around it."""
    answer = next((line for line in output.splitlines() if line.startswith("{")), None)
    if answer is None:
        return None
    entries = []
    for stage, changes in json.loads(answer).items():
        for change in changes:
            if change == "changed command":
                entries.append(StatusEntry(stage, "command", "", "modified"))
            elif isinstance(change, dict):
                for kind in ("deps", "outs"):
                    for path, state in change.get(f"changed {kind}", {}).items():
                        entries.append(StatusEntry(stage, kind, Path(path).as_posix(), state))
    return entries


def read_lock(root: Path) -> bytes | None:
    return (root / LOCK).read_bytes() if (root / LOCK).is_file() else None


def parse_lock(content: bytes) -> dict[str, Any] | None:
    """Parse a dvc.lock, or return None if DVC would refuse it."""
    from dvc.exceptions import DvcException
    from dvc.schema import COMPILED_LOCKFILE_SCHEMA
    from dvc.utils.serialize import parse_yaml as dvc_parse_yaml
    from dvc.utils.strictyaml import validate

    with suppress(UnicodeError, DvcException):
        return dict(validate(dvc_parse_yaml(content.decode(), LOCK), COMPILED_LOCKFILE_SCHEMA))
    return None


def locked_output(lock: bytes | None, stage: str) -> tuple[str | None, int | None]:
    """Return the hash and the size that a dvc.lock records for a stage's first output."""
    outputs = _locked_stage(lock, stage).get("outs") or [{}]
    return outputs[0].get("md5"), outputs[0].get("size")


def locked_params(lock: bytes | None, stage: str) -> dict[str, Any]:
    """Return the values of params.yaml that a stage last ran with."""
    return dict(_locked_stage(lock, stage).get("params", {}).get("params.yaml") or {})


def locked_dependencies(lock: bytes | None) -> list[str]:
    return [dep["path"] for stage in _locked_stages(lock).values() for dep in stage.get("deps", ())]


def locked_outputs(lock: bytes | None) -> dict[str, str]:
    """Map the path of each output to its stage."""
    return {
        out["path"]: name for name, stage in _locked_stages(lock).items() for out in stage.get("outs", ())
    }


def has_moved_on(root: Path, lock: bytes | None, path: str) -> bool:
    """Tell whether a path's own .dvc file names other content than the stages that depend on it used."""
    pointer = root / f"{path}.dvc"
    outs = parse_yaml(pointer.read_bytes(), pointer.name).get("outs", ()) if pointer.is_file() else ()
    deps = [
        dep for stage in _locked_stages(lock).values() for dep in stage.get("deps", ()) if dep["path"] == path
    ]
    return any(
        out.get("hash") == dep.get("hash") and out.get("md5") != dep.get("md5")
        for out in outs
        for dep in deps
    )


def broken_links(lock: bytes | None, among: Container[str]) -> list[tuple[str, str]]:
    """List each stage and dependency that is locked to an older output of the stage before it.

    Only the stages `among` count, since dvc.lock keeps the entry of a stage that was dropped.
    """
    stages = {name: stage for name, stage in _locked_stages(lock).items() if name in among}
    made = {out["path"]: out.get("md5") for stage in stages.values() for out in stage.get("outs", ())}
    return [
        (name, dep["path"])
        for name, stage in stages.items()
        for dep in stage.get("deps", ())
        if made.get(dep["path"], dep.get("md5")) != dep.get("md5")
    ]


def is_locked_to(lock: bytes | None, stage: str, dependency: Path) -> bool:
    """Tell whether a stage last ran with a file's present content."""
    md5 = hashlib.md5(dependency.read_bytes(), usedforsecurity=False).hexdigest()
    return any(dep.get("md5") == md5 for dep in _locked_stage(lock, stage).get("deps", ()))


def forget_stages(root: Path, names: Iterable[str]) -> list[str]:
    """Take stages out of dvc.lock and the run cache, so that DVC runs them again. Return those it had."""
    lock = read_lock(root) or b""
    entries = {name: dict(entry) for name in names if (entry := _locked_stage(lock, name))}
    if entries and (settings := read_settings(root)):
        from dvc.stage.cache import _get_cache_hash

        for name, entry in entries.items():
            key, lock = _get_cache_hash(entry, key=True), _entry(name).sub(b"", lock)
            with writing(folder := Path(settings["cache"]["dir"], "runs", key[:2], key)):
                remove(folder)
        write_bytes(root / LOCK, lock)
    return list(entries)


def files_in_cache(root: Path, lock: bytes | None, under: Path) -> dict[str, Path]:
    """Map each file `under` a folder that dvc.lock lists to its path in the local cache, present or not."""
    files: dict[str, Path] = {}
    if not lock or (settings := read_settings(root)) is None:
        return files

    def cached(md5: str) -> Path:
        return Path(settings["cache"]["dir"], "files", "md5", md5[:2], md5[2:])

    folder = f"{under.as_posix()}/"
    for stage in _locked_stages(lock).values():
        for out in stage.get("outs", ()):
            md5 = str(out.get("md5"))
            if overlaps(out["path"], [under.as_posix()]) and md5.endswith(".dir") and cached(md5).is_file():
                for entry in json.loads(cached(md5).read_bytes()):
                    if (path := f"{out['path']}/{entry['relpath']}").startswith(folder):
                        files[path.removeprefix(folder)] = cached(entry["md5"])
    return files


def rwlock_holders(path: Path) -> set[int] | None:
    """Return the ids of the processes that one of the RWLOCKS names, or None if that file is damaged."""
    try:
        lock = json.loads(path.read_bytes())
        readers = [holder for holders in lock.get("read", {}).values() for holder in holders]
        return {int(holder["pid"]) for holder in [*lock.get("write", {}).values(), *readers]}
    except OSError:
        return set()
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def rwlock_without(path: Path, pids: Container[int]) -> dict[str, Any]:
    lock = json.loads(path.read_bytes())
    write = {name: holder for name, holder in lock.get("write", {}).items() if holder["pid"] not in pids}
    read = {
        name: staying
        for name, holders in lock.get("read", {}).items()
        if (staying := [holder for holder in holders if holder["pid"] not in pids])
    }
    return {"write": write, "read": read}


@contextmanager
def guarding(root: Path, path: Path) -> Iterator[bool]:
    """Take the lock that DVC holds while it writes dvc.lock or an rwlock. Yield whether that succeeded."""
    from dvc.lock import LockError, make_lock

    guard = dvc_root(root) / ".dvc/tmp/lock" if path.name == LOCK else path.with_suffix(".lock")
    hardlink = str((read_settings(root) or {}).get("core", {}).get("hardlink_lock")).lower() == "true"
    with ExitStack() as stack:
        try:
            guard.parent.mkdir(exist_ok=True)
            stack.enter_context(make_lock(str(guard), tmp_dir=str(guard.parent), hardlink_lock=hardlink))
        except (LockError, OSError):
            yield False
        else:
            yield True


def abandoned_queue_tasks(root: Path) -> list[str]:
    """List the queued experiments that DVC takes for running, though no process works on them."""
    if not (dvc_root(root) / ".dvc/tmp/exps/celery").is_dir():
        return []
    from dvc.repo import Repo

    with Repo(str(root)) as repo:
        queue = repo.experiments.celery_queue
        processes = {entry.stash_rev: queue.proc.get(entry.stash_rev) for entry in queue.iter_active()}
        idle = [rev for rev, process in processes.items() if process is None or not is_dvc(process.pid)]
        # A worker has no such process while it sets an experiment up, or collects it.
        return [rev[:7] for rev in idle] if idle and not any(queue.worker_status().values()) else []


def is_running(root: Path) -> bool:
    """Tell whether a live dvc process has locked files of this repository."""
    return any(map(is_dvc, rwlock_holders(dvc_root(root) / RWLOCKS[0]) or ()))


def is_dvc(pid: int) -> bool:
    """Tell whether another process can have DVC's locks. `expcore repro` and a sweep's jobs take them too."""
    with suppress(psutil.Error):
        programs = {Path(word).name.split(".")[0] for word in psutil.Process(pid).cmdline()[:3]}
        return pid != os.getpid() and not programs.isdisjoint(("dvc", "expcore"))
    return False


def stage_ancestors() -> list[psutil.Process]:
    """List any shells above this stage, and the dvc process that started it. Outside DVC there are none."""
    ancestors: list[psutil.Process] = []
    if STAGE in os.environ:
        with suppress(psutil.Error):
            for process in psutil.Process().parents():
                ancestors.append(process)
                if process.name() not in _SHELLS or "dvc" in " ".join(process.cmdline()[:3]):
                    break
    return ancestors


def is_stage_forced() -> bool:
    """Tell whether the command line of the dvc that runs this stage has --force."""
    with suppress(psutil.Error):
        words = [word for process in stage_ancestors()[-1:] for word in process.cmdline()]
        return any(re.fullmatch(r"--force|-[a-zA-Z]*f[a-zA-Z]*", word) for word in words)
    return False


def _entry(stage: str) -> re.Pattern[bytes]:
    return re.compile(rb"^  %b:\r?\n(?:   .*\n)*" % re.escape(stage.encode()), re.MULTILINE)


def _locked_stage(lock: bytes | None, stage: str) -> Mapping[str, Any]:
    """Parse one entry alone. A study's lock has hundreds, and each of its runs asks for one."""
    entry = _entry(stage).search(lock or b"")
    with suppress(UserError):
        return dict(parse_yaml(entry[0], LOCK)[stage] or {}) if entry else {}
    return {}


@lru_cache(maxsize=4)
def _locked_stages(lock: bytes | None) -> Mapping[str, Any]:
    """Return every stage's entry, with its values as text. An absent or damaged dvc.lock has none."""
    content = parse_as_text(lock or b"")
    return (content.get("stages") or {}) if isinstance(content, dict) else {}
