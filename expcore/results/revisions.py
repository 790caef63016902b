"""Finds commits and DVC experiments, their results, and the files of the runs that made those.

Results are read straight from git, which is faster than DVC.
"""

import io
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from expcore.config.variants import BASE, NAME
from expcore.config.yaml12 import parse_yaml
from expcore.dvc.internals import LOCK, experiment_refs, files_in_cache
from expcore.errors import UserError, listing, suggestion
from expcore.plan.chain import METRICS, EvaluationRecord, file_sha256
from expcore.plan.run_id import VARIANT_RESULTS, RunId, RunName, result_path
from expcore.plan.run_id import WORKSPACE as WORKSPACE
from expcore.plan.run_id import split_name as split_name
from expcore.results.summary import RECORD, SEEDS, Summary, parse_summary
from expcore.runs.folder import Files, files_in
from expcore.runs.metadata import Provenance
from expcore.util.git import git, git_bytes
from expcore.util.layout import PROVENANCE, WEIGHTS


@dataclass(frozen=True)
class Revision:
    """One configuration of the workspace, of a commit or of a DVC experiment."""

    name: str
    commit: str | None = None
    """None for the workspace."""
    baseline: str | None = None
    """The commit that an experiment started from."""
    variant: str = BASE

    def select(self, variant: str) -> "Revision":
        name = split_name(self.name)[0]
        return replace(self, name=name if variant == BASE else f"{name}:{variant}", variant=variant)


@dataclass(frozen=True)
class Result:
    revision: Revision
    summary: Summary
    stale: Sequence[str] = ()
    """What has changed since the result was made. `staleness.with_staleness` fills it in."""

    @property
    def name(self) -> str:
        return self.revision.name


def commit_of(root: Path, name: str) -> str | None:
    return git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}", cwd=root)


def resolve(root: Path, name: str) -> Revision:
    """Find the revision and the variant that a name such as `wide` or `HEAD:wide` stands for."""
    revision, seed = resolve_run(root, name)
    if seed is not None:
        raise UserError(f"{name} is one run, and this takes all the seeds of a result. Name {revision.name}.")
    return revision


def resolve_run(root: Path, name: str, home: str = WORKSPACE) -> tuple[Revision, int | None]:
    """Find what a name stands for, and its seed if it has one. A bare `wide` or `wide-0` is in `home`."""
    if RunName.parse(name, variant_names(root, Revision(WORKSPACE))).revision is None:
        if commit_of(root, name) or any(name == known for known, _, _ in experiment_refs(root)):
            message = "Taking %s for a commit or an experiment. For the variant or run, write %s:%s."
            logging.getLogger("expcore").warning(message, name, home, name)
        else:
            name = f"{home}:{name}"
    where, own = split_name(name)
    revision = _resolve(root, where)
    if own is None:
        return revision, None
    named = RunName.parse(name, variant_names(root, revision))
    return replace(revision, name=f"{where}:{named.variant}", variant=named.variant or BASE), named.seed


def variant_names(root: Path, revision: Revision) -> list[str]:
    """List the variants of a revision's params.yaml."""
    variants = written_params(root, revision).get("variants")
    return [name for name in variants if NAME.fullmatch(str(name))] if isinstance(variants, dict) else []


def variants_with_results(root: Path, commits: Sequence[str]) -> list[list[str]]:
    """List the variants in each commit's results/. For many commits, parsing each params.yaml is slow."""
    queries = "".join(f"{commit}:./{VARIANT_RESULTS.as_posix()}\n" for commit in commits)
    answers = git_bytes("cat-file", "--batch-check", cwd=root, stdin=queries.encode()) or b""
    trees = [line.split()[0].decode() if b" tree " in line else None for line in answers.splitlines()]
    names = {
        tree: (git("ls-tree", "--full-tree", "-d", "--name-only", tree, cwd=root) or "").split()
        for tree in set(trees)
        if tree
    }
    return [names[tree] if tree else [] for tree in trees]


def with_variants(root: Path, revision: Revision) -> list[Revision]:
    return [revision, *map(revision.select, variant_names(root, revision))]


def written_params(root: Path, revision: Revision) -> dict[Any, Any]:
    """Return a revision's params.yaml with no defaults filled in, or nothing if it cannot be read."""
    with suppress(UserError):
        return params_in(read_file(root, revision, "params.yaml"))
    return {}


def params_in(content: bytes | None) -> dict[Any, Any]:
    with suppress(UserError):
        if isinstance(params := _parse_params(content or b""), dict):
            return params
    return {}


@lru_cache(maxsize=8)
def _parse_params(content: bytes) -> Any:
    """Parse params.yaml once, though each variant of a revision asks for it."""
    return parse_yaml(content, "params.yaml")


def _resolve(root: Path, name: str) -> Revision:
    """Find the workspace, a git revision or else an experiment. DVC looks in the same order."""
    if name == WORKSPACE:
        return Revision(name)
    if git("rev-parse", "--git-dir", cwd=root) is None:
        raise UserError(f"Cannot find {name}: this folder is in no git repository. Commit the project first.")
    if commit := commit_of(root, name):
        return Revision(name, commit)
    if name == "HEAD":
        raise UserError("This repository has no commit yet. Run `dvc repro` and commit the project.")
    known = [Revision(*ref) for ref in experiment_refs(root)]
    named = [found for found in known if found.name == name]
    if not named:
        others = [*(found.name for found in known), *variant_names(root, Revision(WORKSPACE))]
        raise UserError(
            f"No commit or DVC experiment is named {name!r}, and no variant. An experiment that failed or is "
            "still queued has no results, and `expcore pull NAME` fetches one that was made elsewhere."
            f"{suggestion(name, dict.fromkeys(others))}"
        )
    if len(named) > 1:
        head = commit_of(root, "HEAD")
        named = [found for found in named if found.baseline == head] or named
    if len(named) > 1:
        commits = listing(str(found.commit)[:10] for found in named)
        raise UserError(f"Experiments on several commits are named {name!r}. Give one of these: {commits}.")
    return named[0]


def read_file(root: Path, revision: Revision, path: str) -> bytes | None:
    return read_files(root, [revision], path)[0]


def read_files(root: Path, revisions: Sequence[Revision], path: str) -> list[bytes | None]:
    """Read a file of the project from each revision, through one git process. An absent file is None.

    A path in results/ stands for that of each revision's variant.
    """
    is_result = path.startswith("results/")
    paths = [(side.commit, result_path(path, side.variant) if is_result else path) for side in revisions]
    blobs = iter(_read_blobs(root, [f"{commit}:./{own}" for commit, own in paths if commit]))
    return [next(blobs) if commit else _workspace_file(root / own) for commit, own in paths]


def read_paths(root: Path, wanted: Sequence[tuple[str, str]]) -> dict[tuple[str, str], bytes | None]:
    """Read files by their commits and paths, through one git process. An absent file is None."""
    inside = [(commit, path) for commit, path in wanted if not path.startswith(("/", "../"))]
    blobs = _read_blobs(root, [f"{commit}:./{path}" for commit, path in inside])
    return dict.fromkeys(wanted) | dict(zip(inside, blobs, strict=True))


def _read_blobs(root: Path, names: Sequence[str]) -> list[bytes | None]:
    queries = "".join(f"{name}\n" for name in names)
    output = git_bytes("cat-file", "--batch", cwd=root, stdin=os.fsencode(queries)) if queries else b""
    if output is None:
        raise UserError(f"git cannot read {names[0]}. Check the repository with `git fsck`.")
    answers = io.BytesIO(output)
    return [_next_blob(answers) for _ in names]


def _next_blob(answers: io.BytesIO) -> bytes | None:
    *_, kind, size = answers.readline().split()
    if not size.isdigit():
        return None
    content = answers.read(int(size) + 1)[:-1]
    return content if kind == b"blob" else None


def _workspace_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def load_named(root: Path, names: Sequence[str]) -> list[Result]:
    """Load the results of each name, whether they are current or not."""
    found, problems = load_all(root, list(dict.fromkeys(resolve(root, name) for name in names)))
    if problems:
        raise UserError(problems[0])
    return found


def load_all(root: Path, revisions: Sequence[Revision]) -> tuple[list[Result], list[str]]:
    """Return the results that can be read, and a message for each revision that has none."""
    found, problems = [], []
    files = zip(read_files(root, revisions, SEEDS), read_files(root, revisions, RECORD), strict=True)
    for revision, (seeds, record) in zip(revisions, files, strict=True):
        if seeds is not None:
            try:
                found.append(Result(revision, parse_summary(seeds, record, revision.name, revision.variant)))
            except UserError as error:
                problems.append(str(error))
        elif revision.variant != BASE and revision.variant not in (known := variant_names(root, revision)):
            name, hint = split_name(revision.name)[0], suggestion(revision.variant, known)
            problems.append(f"{name} has no variant {revision.variant!r}.{hint}")
        else:
            path = result_path(SEEDS, revision.variant)
            fix = "Run `dvc repro`" + (" and commit results/." if revision.commit else ".")
            problems.append(f"{revision.name} has no {path}: its pipeline failed or has not run. {fix}")
    return found, problems


class RunFiles:
    """Finds the files under runs/ that made a result, in the workspace or in DVC's cache.

    A checkout or a later run can leave other runs than those of results/, so each is checked.
    """

    def __init__(self, root: Path, result: Result) -> None:
        self._root, self._result = root, result

    def trained(self, seed: int) -> Files:
        """Return the files of a seed's training, or none if this machine lacks them."""
        for files in self._candidates(self._run(seed).train_folder):
            with suppress(KeyError, ValueError, OSError):
                recorded = json.loads(files[PROVENANCE].read_bytes()).get("weights")
                if self._is_recorded(seed, recorded or file_sha256(files[WEIGHTS])):
                    return files
        return {}

    def provenance(self, seed: int) -> Provenance | None:
        """Return a seed's provenance, or None if this machine lacks it or has a damaged one."""
        with suppress(KeyError, ValueError, OSError):
            return Provenance.model_validate_json(self.trained(seed)[PROVENANCE].read_bytes())
        return None

    def evaluated(self, seed: int) -> Files:
        """Return the files of a seed's evaluation, or none if this machine lacks them."""
        scores = {name: values.get(seed) for name, values in self._result.summary.scores.items()}
        for files in self._candidates(self._run(seed).eval_folder):
            with suppress(KeyError, ValueError, OSError):
                splits = json.loads(files[METRICS].read_bytes())
                found = {f"{split}/{name}": splits[split][name] for split in splits for name in splits[split]}
                record = files.get(EvaluationRecord.FILE)
                if record and not self._is_recorded(seed, json.loads(record.read_bytes())["weights"]):
                    continue
                if all(found.get(name) == value for name, value in scores.items()):
                    return files
        return {}

    def _run(self, seed: int) -> RunId:
        return RunId(variant=self._result.revision.variant, seed=seed)

    def _is_recorded(self, seed: int, weights: str) -> bool:
        run = self._result.summary.run(seed)
        return run is None or run.weights == weights

    def _candidates(self, folder: Path) -> Iterator[Files]:
        # Another revision's run may have the same weights and metrics, but other images and provenance.
        if self._result.revision.commit is None:
            yield files_in(self._root / folder)
        cached = files_in_cache(self._root, self._lock, folder)
        yield {name: path for name, path in cached.items() if path.is_file()}

    @cached_property
    def _lock(self) -> bytes | None:
        return read_file(self._root, self._result.revision, LOCK)
