"""Lists what git holds for the live page: HEAD, every experiment with its variants, and DVC's queue."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from expcore.commands.ui.table_rows import Row
from expcore.config.params import parse_params
from expcore.config.values import flatten
from expcore.config.variants import BASE
from expcore.config.yaml12 import parse_yaml
from expcore.dvc.internals import experiment_refs, queued_experiments
from expcore.errors import UserError
from expcore.results.revisions import Revision, commit_of, load_all, read_file, variants_with_results
from expcore.results.staleness import with_staleness
from expcore.util.git import git_bytes
from expcore.util.secrets import redact_settings


class StoredRows:
    """A commit never changes, so each is read once."""

    def __init__(self, root: Path, *, anyway: bool) -> None:
        self._root, self._anyway = root, anyway
        self._results: dict[Revision, list[Row]] = {}
        self._queued: dict[str, Row] = {}

    def results(self) -> list[Row]:
        head = commit_of(self._root, "HEAD")
        revisions = {"HEAD": Revision("HEAD", head)} if head else {}
        # Experiments on several commits may share a name. The one on HEAD keeps it, as in `expcore compare`.
        for name, commit, baseline in sorted(experiment_refs(self._root), key=lambda ref: ref[2] != head):
            unique = f"{name}@{baseline[:7]}" if name in revisions else name
            revisions[unique] = Revision(unique, commit, baseline)
        if new := [each for each in revisions.values() if each not in self._results]:
            self._read(new)
        return [row for each in revisions.values() for row in self._results[each]]

    def queue(self) -> list[Row]:
        rows = []
        for failed in (False, True):
            for name, commit in queued_experiments(self._root, failed=failed):
                if commit not in self._queued:
                    self._queued[commit] = self._read_queued(name, commit)
                error = f"`dvc queue logs {name}` shows why."
                rows.append(
                    replace(self._queued[commit], status="failed", error=error)
                    if failed
                    else self._queued[commit]
                )
        return rows

    def _read(self, revisions: Sequence[Revision]) -> None:
        commits = [str(each.commit) for each in revisions]
        dates = git_bytes(
            "log",
            "--no-walk",
            "--format=%H %ct",
            "--stdin",
            cwd=self._root,
            stdin="\n".join(commits).encode(),
        )
        times = {commit: float(time) for commit, time in map(str.split, (dates or b"").decode().splitlines())}
        owners = {
            each.select(variant): each
            for each, variants in zip(revisions, variants_with_results(self._root, commits), strict=True)
            for variant in (BASE, *variants)
        }
        found = with_staleness(self._root, load_all(self._root, list(owners))[0])
        self._results |= {each: [] for each in revisions}
        for result in found:
            self._results[owners[result.revision]].append(
                Row.of(result, times.get(str(result.revision.commit)), anyway=self._anyway)
            )

    def _read_queued(self, name: str, commit: str) -> Row:
        with suppress(UserError):
            content = read_file(self._root, Revision(name, commit), "params.yaml") or b""
            params = parse_params(parse_yaml(content, "params.yaml"), "params.yaml")
            return Row(name, "queued", flatten(redact_settings(params.training())), params.seeds)
        return Row(name, "queued", {})
