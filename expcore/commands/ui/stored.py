"""Lists the rows that git and DVC's queue have: HEAD, the experiments, and what waits, runs or has failed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from expcore.commands.ui.rows import Row, modified
from expcore.config.variants import BASE
from expcore.dvc.internals import experiment_refs, queued_experiments
from expcore.dvc.queue import output_file, started_tasks
from expcore.results.revisions import Revision, commit_of, load_all, variants_with_results, written_params
from expcore.results.staleness import with_staleness
from expcore.util.git import git_bytes


class StoredRows:
    """Reads each commit once."""

    def __init__(self, root: Path, *, anyway: bool) -> None:
        self._root, self._anyway = root, anyway
        self._results: dict[Revision, list[Row]] = {}
        self._queued: dict[str, Row] = {}
        self._waiting: list[tuple[str, str]] = []

    def results(self) -> list[Row]:
        head = commit_of(self._root, "HEAD")
        revisions = {"HEAD": Revision("HEAD", head)} if head else {}
        # Experiments on several commits may share a name. The one on HEAD keeps it, as in `expcore compare`.
        for name, commit, baseline in sorted(experiment_refs(self._root), key=lambda ref: ref[2] != head):
            unique = f"{name}@{baseline[:7]}" if name in revisions else name
            revisions[unique] = Revision(unique, commit, baseline)
        if new := [revision for revision in revisions.values() if revision not in self._results]:
            self._read(new)
        return [row for revision in revisions.values() for row in self._results[revision]]

    def queue(self) -> list[Row]:
        """List the queue's experiments that run, that wait, and then those that have failed, newest first."""
        earlier, self._waiting = self._waiting, queued_experiments(self._root)
        started, failed = started_tasks(self._root), queued_experiments(self._root, failed=True)
        # DVC takes an experiment off the queue a moment before it notes the start.
        taken = [entry for entry in earlier if not output_file(self._root, entry[1]).parent.exists()]
        ended = dict.fromkeys([*((name, commit) for name, commit, alive in started if not alive), *failed])
        failures = (replace(self._row(name, commit), status="failed") for name, commit in ended)
        return [
            *(replace(self._row(name, commit), status="running") for name, commit, alive in started if alive),
            *(self._row(name, commit) for name, commit in dict.fromkeys([*self._waiting, *taken])),
            *sorted(failures, key=lambda row: -(row.updated or 0)),
        ]

    def _row(self, name: str, commit: str) -> Row:
        if commit not in self._queued:
            self._queued[commit] = Row.planned(
                name, "queued", written_params(self._root, Revision(name, commit))
            )
        output = output_file(self._root, commit)
        updated = modified([output, output.parent])
        return replace(self._queued[commit], name=name, commit=commit, output=output, updated=updated)

    def _read(self, revisions: Sequence[Revision]) -> None:
        commits = [str(revision.commit) for revision in revisions]
        query = "\n".join(commits).encode()
        dates = git_bytes("log", "--no-walk", "--format=%H %ct", "--stdin", cwd=self._root, stdin=query)
        times = {commit: float(time) for commit, time in map(str.split, (dates or b"").decode().splitlines())}
        owners = {
            revision.select(variant): revision
            for revision, variants in zip(revisions, variants_with_results(self._root, commits), strict=True)
            for variant in (BASE, *variants)
        }
        found = with_staleness(self._root, load_all(self._root, list(owners))[0])
        self._results |= {revision: [] for revision in revisions}
        for result in found:
            self._results[owners[result.revision]].append(
                Row.of(result, times.get(str(result.revision.commit)), anyway=self._anyway)
            )
