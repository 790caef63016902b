"""Finds what has changed since a result was made: its params, code and data, and the installed packages."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from expcore.config.params import load_params, parse_params
from expcore.config.schema import OMITTED, Params
from expcore.config.targets import reordered
from expcore.config.values import diff, differences, flatten
from expcore.config.variants import BASE
from expcore.dvc import internals
from expcore.dvc.pipeline import PARAMS
from expcore.errors import UserError, listing
from expcore.plan import chain
from expcore.plan.declaring import undeclared_lines
from expcore.plan.health import stale_earlier_stages
from expcore.plan.inputs import Inputs, changed_files
from expcore.plan.project import Project
from expcore.plan.reach import digests_of
from expcore.plan.run_id import EVALUATE, PREPARE, RunId
from expcore.results.revisions import (
    WORKSPACE,
    Result,
    Revision,
    RunFiles,
    load_all,
    load_named,
    params_in,
    read_paths,
    with_variants,
    written_params,
)
from expcore.results.summary import ResultRecord, Summary, folded
from expcore.runs.modules import installed_versions, package_providers
from expcore.util.paths import overlaps
from expcore.util.records import plain
from expcore.util.secrets import HIDDEN, redact_settings
from expcore.util.text import seed_list

_ALL_CHECKED = 20
_NAME = re.compile(r"[a-z0-9][a-z0-9-]*")
_VERSION = re.compile(r"[\w.!+-]+")


def load_current(root: Path, names: Sequence[str], *, anyway: bool = False) -> list[Result]:
    """Load the named results, or the workspace's base and variants. Refuse stale ones unless `anyway`."""
    names = names or [revision.name for revision in with_variants(root, Revision(WORKSPACE))]
    results = with_staleness(root, load_named(root, names))
    if not anyway:
        require_current(results)
    return results


def require_current(results: Sequence[Result]) -> None:
    if stale := [result for result in results if result.stale]:
        fix = "Check that commit out, run `expcore repro` and commit" if stale[0].revision.commit else ""
        raise UserError(
            f"{stale_notes(stale)[0]} {fix or 'Run `expcore repro`'}, or give --anyway to go on with the "
            "output marked."
        )


def stale_notes(results: Sequence[Result]) -> list[str]:
    """Return a sentence for each cause of staleness, naming all the results that share it."""
    names: dict[str, list[str]] = {}
    for result in results:
        if result.stale:
            names.setdefault(listing(result.stale), []).append(result.name)
    return [f"The results of {listing(own)} are stale ({cause})." for cause, own in names.items()]


def with_staleness(root: Path, results: Sequence[Result], *, asks_dvc: bool = True) -> list[Result]:
    """Fill in what has changed since each result was made. Every command that shows results calls this.

    The workspace's are checked against all their inputs that this machine has. A commit's are checked against
    its params and its Python files. `asks_dvc` covers the stages before prepare-run, and takes DVC's lock.
    """
    workspace = _Workspace(root, asks_dvc)
    copies = Counter(repr(result.summary.scores) for result in results)

    parents = {
        (parent.revision.commit, parent.revision.variant): parent
        for parent in ancestor_results(root, results)
    }

    def is_checked(result: Result) -> bool:
        # An experiment is stale only if it was saved with no run, and then it has another's scores.
        is_unique = result.revision.baseline and copies[repr(result.summary.scores)] == 1
        return not (is_unique and len(results) > _ALL_CHECKED)

    commits = _Commits(root, [result for result in (*results, *parents.values()) if is_checked(result)])

    def changes(result: Result) -> list[str]:
        if result.revision.commit is None:
            return workspace.changes(result)
        return commits.changes(result) if is_checked(result) else []

    retrained = {key for key, parent in parents.items() if changes(_training_of(parent))}

    def stale_parents(result: Result) -> list[str]:
        names = _ancestor_names(result)
        return [f"its parent {name}" for name in names if (result.revision.commit, name) in retrained]

    return [replace(result, stale=changes(result) + stale_parents(result)) for result in results]


def ancestor_results(root: Path, results: Sequence[Result], without: Sequence[Result] = ()) -> list[Result]:
    """Load the results of the configurations that these build on, other than those of `without`."""
    wanted = dict.fromkeys(
        result.revision.select(name) for result in results for name in _ancestor_names(result)
    )
    known = {result.revision for result in without}
    return load_all(root, [revision for revision in wanted if revision not in known])[0]


def _ancestor_names(result: Result) -> list[str]:
    runs = result.summary.record.runs
    return list(dict.fromkeys(RunId.parse(name).variant for run in runs for name in run.ancestors))


def _training_of(result: Result) -> Result:
    """Drop what a result's record says of its evaluation, which is then not checked."""
    record = result.summary.record
    params = {key: value for key, value in record.params.items() if not key.startswith("evaluate.")}
    record = replace(record, params=params, evaluation_inputs={})
    return replace(result, summary=replace(result.summary, record=record))


def input_changes(project: Project, summary: Summary, absent: Sequence[str], home: Path) -> list[str]:
    """List what differs between a result's record and the project, apart from the `absent` dependencies.

    `home` is where the result was made. An absolute path into it was recorded as a relative one.
    """
    record, inputs = summary.record, Inputs(project, absent)
    changes = _param_changes(summary, project, _settings(project.params))
    changes += [f"{key}: reordered" for key in reordered(record.key_orders, project.params.training())]
    pairs = [(record.inputs, inputs.plan.inputs)]
    if record.evaluation_inputs:  # An older result lacks these.
        pairs.append((record.evaluation_inputs, chain.evaluation_plan(inputs, absent).inputs))
    for recorded, present in pairs:
        now = {path.removeprefix(f"{home.as_posix()}/"): digest for path, digest in folded(present).items()}
        # A folder of many files has one digest, which says nothing if a part of it is absent.
        whole = [path[:-1] for path in recorded if path.endswith("/") and overlaps(path[:-1], absent)]
        changes += changed_files(*(_without(side, [*absent, *whole]) for side in (recorded, now)))
    return list(dict.fromkeys(changes))


class _Workspace:
    """Checks the workspace's results, and reads the project once for all of them."""

    def __init__(self, root: Path, asks_dvc: bool) -> None:
        self._root, self._asks_dvc = root, asks_dvc
        self._base: Project | None = None
        self._shared: list[str] = []
        self._absent: list[str] = []

    def changes(self, result: Result) -> list[str]:
        if not (self._root / PARAMS).exists():
            return []  # These are results alone, with no project to check them against.
        try:
            project = (self._base or self._read()).select(result.revision.variant)
            unseen = [f"{line.path}: no dependency" for line, _ in undeclared_lines(project)]
            changes = input_changes(project, result.summary, self._absent, self._root) + unseen + self._shared
        except UserError as error:
            return [str(error).rstrip(".")]
        defaults = changed_defaults(result.summary.record, written_params(self._root, result.revision))
        hint = ", a new default: write the old value in params.yaml to keep them"
        return [change + hint * (change.partition(":")[0] in defaults) for change in changes]

    def _read(self) -> Project:
        root = self._root
        base = Project(root, load_params(root / PARAMS))
        stages = (PREPARE, EVALUATE.name, EVALUATE.variant_name)
        needed = {path for stage in stages for path in base.dependencies(stage)}
        self._absent = sorted(path for path in needed if not (path.endswith(".py") or (root / path).exists()))
        lock = internals.read_lock(root) if self._absent else None
        self._shared = [
            f"{path}.dvc: edited" for path in self._absent if internals.has_moved_on(root, lock, path)
        ]
        self._shared += stale_earlier_stages(base) if self._asks_dvc else []
        self._base = base
        return base


class _Commits:
    """Checks committed results. It reads their files together, and parses equal ones once."""

    def __init__(self, root: Path, results: Sequence[Result]) -> None:
        wanted = {
            (commit, path): None
            for result in results
            if (commit := result.revision.commit)
            for path in (PARAMS, *_code(result.summary.record))
        }
        self._root, self._files = root, read_paths(root, list(wanted))
        self._digests, self._base = cache(digests_of), cache(self._read_base)
        self._settings = cache(lambda content, variant: _settings(self._base(content).select(variant).params))

    def changes(self, result: Result) -> list[str]:
        """List how a commit's params and Python files differ from those that made its results."""
        commit, variant, record = str(result.revision.commit), result.revision.variant, result.summary.record
        changes, params = [], self._files[commit, PARAMS]
        with suppress(UserError):  # Params that this release cannot read say nothing about the results.
            if variant not in (BASE, *self._base(params).params.variants):
                return [f"variants.{variant}: removed"]
            project, settings = self._base(params).select(variant), self._settings(params, variant)
            changes = _param_changes(result.summary, project, settings)
        older = tuple(f"{key}:" for key in changed_defaults(record, params_in(params)))
        edited = [
            f"{path}: edited"
            for path, digest in _code(record).items()
            if (content := self._files[commit, path]) is not None
            and digest not in self._digests(path, content)
        ]
        return [change for change in changes if not change.startswith(older)] + edited

    def _read_base(self, params: bytes | None) -> Project:
        return Project(self._root, parse_params(params_in(params), PARAMS))


def _code(record: ResultRecord) -> dict[str, str]:
    files = {**record.inputs, **record.evaluation_inputs}
    return {path: digest for path, digest in files.items() if path.endswith(".py")}


def changed_defaults(record: ResultRecord, written: Mapping[str, Any]) -> list[str]:
    """List the keys that params.yaml leaves out, and that had the value that an older release gave them."""
    keys = flatten(written)
    return [
        key
        for key, value in OMITTED.items()
        if record.params.get(key, not value) == value and not any(name.endswith(key) for name in keys)
    ]


def _settings(params: Params) -> dict[str, Any]:
    """Return the params as a result records them."""
    return flatten(plain(redact_settings(params.training() | {"evaluate": params.evaluate.model_dump()})))


def _param_changes(summary: Summary, project: Project, now: Mapping[str, Any]) -> list[str]:
    """List the params and seeds that have changed, or else the presets."""
    if "evaluate.path" not in summary.record.params:
        now = {key: value for key, value in now.items() if not key.startswith("evaluate.")}
    changes = [line for line in differences(summary.record.params, now) if HIDDEN not in line]
    if not summary.record.params:
        changes = ["results/record.json is missing"]
    if absent := [seed for seed in project.params.seeds if seed not in summary.seeds]:
        changes.append(f"no results for {seed_list(absent)}")
    if dropped := [seed for seed in summary.seeds if seed not in project.params.seeds]:
        changes.append(f"{seed_list(dropped)} no longer listed")
    return changes or _position_changes(summary.record, project)


def _position_changes(record: ResultRecord, project: Project) -> list[str]:
    then, now = record.position, project.position
    if changes := differences({"presets": then.axes}, {"presets": now.axes}):
        return changes
    is_same = then.axes == now.axes and set(then.own_changes) == set(now.own_changes)
    return [] if is_same else ["presets: edited"]


def _without(digests: Mapping[str, str], paths: Sequence[str]) -> dict[str, str]:
    return {path: digest for path, digest in digests.items() if not overlaps(path.rstrip("/"), paths)}


def recorded_packages(root: Path, result: Result) -> tuple[dict[str, str], bool]:
    """Return the first seed's versions, and whether they are all that it had installed.

    results/ lists those that the run's code imported itself. Only the run's provenance has the rest.
    """
    if not result.summary.record.runs:
        return {}, False
    run = result.summary.record.runs[0]
    provenance = RunFiles(root, result).provenance(run.seed)
    installed = provenance.installed if provenance else {}
    versions: dict[str, str] = {canonicalize_name(name): version for name, version in installed.items()}
    for module, version in run.environment.get("packages", {}).items():
        name = _distribution(module)
        if _release(versions.get(name, "")) != _release(version):
            versions[name] = version
    return dict(sorted(versions.items())), bool(installed)


def package_changes(root: Path, result: Result) -> dict[str, tuple[str, str | None]]:
    """Map each recorded package that is now absent, or of another version, to the two versions."""
    now = installed_versions()
    recorded, _ = recorded_packages(root, result)
    changed = diff(recorded, now, by=lambda version: _release(version or ""))
    return {name: (then, current) for name, (then, current) in changed.items() if name in recorded}


def requirements_text(root: Path, result: Result) -> str:
    """Return a result's package versions as a file for `pip install -r`."""
    versions, is_whole = recorded_packages(root, result)
    if not versions:
        raise UserError(f"{result.name} has no record of its packages. Run `dvc repro`, and commit results/.")
    lines = [f"# Python {result.summary.record.runs[0].environment.get('python')!s:.20}".replace("\n", " ")]
    if not is_whole:
        lines.append(
            "# These are the packages that the code imported itself. After `dvc pull`, all are listed."
        )
    for name, version in versions.items():
        if not (_NAME.fullmatch(name) and _VERSION.fullmatch(version)):
            continue
        if name == "expcore":  # A package of this name in an index is not this one.
            lines.append(f"# expcore {version} comes from requirements-expcore.txt")
        else:
            lines.append(f"{name}=={version}")
    return "\n".join(lines) + "\n"


def _release(version: str) -> str:
    """Drop a build such as +cu130, which torch's `__version__` has and its metadata may lack."""
    return version.partition("+")[0]


def _distribution(module: str) -> str:
    if canonicalize_name(module) in installed_versions():
        return canonicalize_name(module)
    return canonicalize_name(next(iter(package_providers().get(module, ())), module))
