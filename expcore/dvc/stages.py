"""Asks DVC which stages are stale, and runs, restores and records them through its Python API.

`dvc repro` writes all of dvc.lock after each stage, which is quadratic in a study's size. Here many stages
share one write, as in `dvc commit`.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any

from dvc.exceptions import DvcException
from dvc.output import HashInfo, Meta
from dvc.repo import Repo, lock_repo
from dvc.repo.reproduce import get_active_graph, plan_repro
from dvc.stage.cache import _get_cache_hash
from dvc.stage.loader import StageLoader
from dvc.stage.serialize import to_single_stage_lockfile

from expcore.dvc.pipeline import PIPELINE
from expcore.errors import UserError
from expcore.util.secrets import redact

EXIT_FAILED_STAGE = 255
"""DVC's exit code after any stage's failure."""


class DvcError(UserError):
    """DVC cannot read the pipeline, or another process has its lock."""


class Status(Enum):
    CURRENT = auto()
    CACHED = auto()
    """The stage is stale, and DVC's cache has its outputs."""
    STALE = auto()


@contextmanager
def open_stages(root: Path) -> Iterator["Stages"]:
    """Load the stages of the project at `root`, and keep DVC's lock until the block ends."""
    try:
        with Repo(str(root)) as repo, lock_repo(repo), repo.scm_context(quiet=True):
            yield Stages(repo, root)
    except DvcException as error:
        raise DvcError(_explain(error)) from None


class Stages:
    """The stages that `dvc repro` would visit, by their names and in its order.

    `status` and `hash` change the loaded stages, so open them again before `reproduce`.
    """

    def __init__(self, repo: Any, root: Path) -> None:
        self._repo, self._root, self._graph = repo, root, get_active_graph(repo.index.graph)
        own = [stage for stage in repo.index.stages if Path(stage.path) == root / PIPELINE]
        self._stages = {stage.addressing: stage for stage in plan_repro(self._graph, own)}
        self._expected: dict[str, str] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __contains__(self, name: str) -> bool:
        return name in self._stages

    def needs(self, name: str) -> set[str]:
        """Return the stages whose outputs this one depends on."""
        return {stage.addressing for stage in self._graph.successors(self._stages[name])}

    def upstream(self, names: Iterable[str]) -> set[str]:
        """Return these stages, and all that they depend on."""
        return self._reachable(self._graph.successors, names)

    def downstream(self, names: Iterable[str]) -> set[str]:
        """Return these stages, and all that depend on them."""
        return self._reachable(self._graph.predecessors, names)

    def is_frozen(self, name: str) -> bool:
        return bool(self._stages[name].frozen)

    def is_plain(self, name: str) -> bool:
        """Tell whether the stage runs only when it is stale, and caches its outputs."""
        stage = self._stages[name]
        is_cached = all(out.use_cache and not out.persist for out in stage.outs)
        return is_cached and not (stage.frozen or stage.always_changed)

    def reproduce(
        self, names: Collection[str], on_error: Callable[[str, str], None] = lambda name, why: None
    ) -> bool:
        """Run these stages as `dvc repro --keep-going` does, and return whether all succeeded."""
        failed: set[str] = set()
        for name, stage in self._stages.items():
            if name in names and name not in failed:
                try:
                    if stage.reproduce():
                        stage.dump(update_pipeline=False)
                except (DvcException, OSError) as error:  # A missing dependency is an OSError.
                    logging.getLogger("expcore").error(
                        "DVC could not reproduce %s: %s", name, _explain(error)
                    )
                    on_error(name, _explain(error))
                    failed |= self.downstream([name])
        return not failed

    def expect(self, path: Path, content: bytes) -> None:
        """Have `status` answer as if the file had this content."""
        self._expected[str(self._root / path)] = hashlib.md5(content, usedforsecurity=False).hexdigest()

    def status(self, name: str) -> Status:
        """Tell what `dvc repro` would do with a stage, once the stages asked about before are restored."""
        stage = self._stages[name]
        if stage.frozen:
            return Status.CURRENT
        has_changed = stage.changed_stage() or stage.always_changed or not stage.deps
        for dep in stage.deps:
            if md5 := self._expected.get(dep.fs_path):
                has_changed |= dep.hash_info.value != md5
                dep.hash_name, dep.hash_info, dep.meta = "md5", HashInfo("md5", md5), Meta()
            elif not dep.exists:
                return Status.STALE
            elif dep.changed():
                has_changed = True
                dep.save()
        if not (has_changed or stage.changed_outs()):
            return Status.CURRENT
        if has_changed or not all(out.hash_info for out in stage.outs):
            if not (self.is_plain(name) and (entry := self._run_cache_entry(stage))):
                return Status.STALE
            StageLoader.fill_from_lock(stage, entry)
        if not (self.is_plain(name) and stage.outs_cached()):
            return Status.STALE
        self._expected |= {out.fs_path: out.hash_info.value for out in stage.outs}
        return Status.CACHED

    def restore(self, names: Collection[str]) -> None:
        """Check out and record the outputs of these stages, whose status is CACHED."""
        for name in names:
            if failed := self._stages[name].checkout(force=True).get("failed"):
                raise DvcError(f"DVC could not restore {failed[0]}. Check the disk's space and permissions.")
            self._stages[name].ignore_outs()
        self._write_lock(names)

    def remove_outputs(self, name: str) -> None:
        """Delete a stage's outputs. This fails if another DVC process is using them."""
        self._stages[name].remove_outs()

    def hash(self, name: str) -> None:
        """Hash the stage's dependencies and outputs as they are now."""
        self._stages[name].save(run_cache=False)

    def record(self, names: Collection[str]) -> None:
        """Store hashed stages in the cache, the run cache and dvc.lock. DVC checks nothing here."""
        for name in names:
            self._stages[name].commit()
            self._repo.stage_cache.save(self._stages[name])
        self._write_lock(names)

    def _write_lock(self, names: Collection[str]) -> None:
        if stages := [self._stages[name] for name in names]:
            stages[0].dvcfile.dump_stages(stages, update_pipeline=False)

    def _run_cache_entry(self, stage: Any) -> Any:
        """Find the newest entry for the stage's dependencies. DVC's own search needs them on disk."""
        cache, key = self._repo.stage_cache, _get_cache_hash(to_single_stage_lockfile(stage), key=True)
        entries = Path(cache._get_cache_dir(key)).glob("[!.]*")
        newest = max(entries, key=os.path.getmtime, default=None)
        return newest and cache._load_cache(key, newest.name)

    def _reachable(self, neighbours: Callable[[Any], Iterable[Any]], names: Iterable[str]) -> set[str]:
        found, edge = set(), {self._stages[name] for name in names if name in self}
        while edge:
            found |= edge
            edge = {other for stage in edge for other in neighbours(stage)} - found
        return {stage.addressing for stage in found}


def _explain(error: BaseException) -> str:
    """Join an error's message to those of its causes, as DVC's own commands do."""
    cause = f": {_explain(error.__cause__)}" if error.__cause__ else ""
    return redact(f"{str(error).strip()}{cause}")
