"""Finds the files under runs/ that made a result, in the workspace or in DVC's cache."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from expcore.dvc.internals import LOCK, cached_files
from expcore.plan.chain import METRICS, EvaluationRecord, file_sha256
from expcore.plan.run_id import RunId
from expcore.results.revisions import Result, read_file
from expcore.util.layout import PROVENANCE, WEIGHTS

Files = dict[str, Path]
"""This maps each path within a run's folder to a file with its content."""


class RunFiles:
    """A checkout or a later run can leave other runs than those of results/, so each is checked."""

    def __init__(self, root: Path, result: Result) -> None:
        self._root, self._result = root, result

    def trained(self, seed: int) -> Files:
        """Return no files if this machine lacks the run."""
        for files in self._candidates(self._run(seed).train_folder):
            with suppress(KeyError, ValueError, OSError):
                recorded = json.loads(files[PROVENANCE].read_bytes()).get("weights")
                if self._is_recorded(seed, recorded or file_sha256(files[WEIGHTS])):
                    return files
        return {}

    def evaluated(self, seed: int) -> Files:
        scores = {name: values.get(seed) for name, values in self._result.summary.scores.items()}
        for files in self._candidates(self._run(seed).eval_folder):
            with suppress(KeyError, ValueError, OSError):
                splits = json.loads(files[METRICS].read_bytes())
                found = {f"{split}/{name}": splits[split][name] for split in splits for name in splits[split]}
                record = files.get(EvaluationRecord.FILE)
                same_weights = record is None or self._is_recorded(
                    seed, json.loads(record.read_bytes())["weights"]
                )
                if same_weights and all(found.get(name) == value for name, value in scores.items()):
                    return files
        return {}

    def _run(self, seed: int) -> RunId:
        return RunId(variant=self._result.revision.variant, seed=seed)

    def _is_recorded(self, seed: int, weights: str) -> bool:
        run = self._result.summary.run(seed)
        return run is None or run.weights == weights

    def _candidates(self, folder: Path) -> Iterator[Files]:
        def in_workspace() -> Files:
            paths = filter(Path.is_file, sorted((self._root / folder).rglob("*")))
            return {path.relative_to(self._root / folder).as_posix(): path for path in paths}

        def in_cache() -> Files:
            found = cached_files(self._root, self._lock, folder)
            return {Path(name).relative_to(folder).as_posix(): path for name, path in found if path.is_file()}

        # Another revision's run may have the same weights and metrics, but other images and provenance.
        if self._result.revision.commit is None:
            yield in_workspace()
        yield in_cache()

    @cached_property
    def _lock(self) -> bytes | None:
        return read_file(self._root, self._result.revision, LOCK)
