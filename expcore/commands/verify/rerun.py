"""Sets a revision up for verify: checks it out, reads its results, and fits its params to this machine."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from expcore.commands.verify.findings import Aggregates, SettingChange, Tolerances, flat_aggregates, unmatched
from expcore.commands.verify.papers import CommittedPaper, committed_papers
from expcore.config.params import load_params
from expcore.config.schema import TrainParams
from expcore.config.values import flatten
from expcore.config.variants import BASE
from expcore.config.yaml12 import read_yaml, to_yaml
from expcore.dvc.checkout import Checkout, check_out
from expcore.dvc.pipeline import PARAMS
from expcore.errors import UserError, listing, suggestion
from expcore.plan.graph import parents_of
from expcore.plan.packages import PIN, Release, installed_release, other_release, read_pin
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, TRAIN, VARIANT_RESULTS, result_path, stored_runs
from expcore.results.revisions import Result, Revision, read_file, resolve_run, split_name, variant_names
from expcore.results.staleness import ancestor_results, changed_defaults, package_changes
from expcore.results.summary import (
    METRICS,
    NO_RECORD,
    RECORD,
    SEEDS,
    TRACE,
    Summary,
    parse_summary,
    parse_traces,
    parsing,
)
from expcore.runs.log import NO_LOGGERS
from expcore.util.atomic import write_text
from expcore.util.history import TracePoint
from expcore.util.kernels import ANY_CPU, replaying_variables
from expcore.util.text import seed_list

DEVICES = ("cpu", "cuda", "mps")
_COUNT_DEVICES = (
    "import torch; from expcore.devices import usable_gpus; "
    "print([1, len(usable_gpus()), int(torch.backends.mps.is_available())])"
)
# These name the machine that made the results, or would stop the rerun early.
_RUNTIME = {"gpus": None, "nodes": 1, "time_limit": None}
_FEWEST_PROCESSES = 4  # Allow at least four processes on any CPU.


class Options(NamedTuple):
    """The command line's options. `show` gets each line of progress."""

    seeds: Sequence[int] | None
    tolerances: Mapping[str, float]
    device: str | None
    show: Callable[[str], None]


@dataclass(frozen=True)
class StoredResult(Result):
    """A result with the content of its metrics.json."""

    aggregates: Aggregates = field(default_factory=dict)


@dataclass(frozen=True)
class MachineFit:
    """How a configuration was changed to run on this machine."""

    committed: Mapping[str, Any] = field(default_factory=dict)
    """The committed value of each dotted key that was changed."""
    other_draw: str | None = None
    """Why the rerun samples other random numbers, if it does."""


@dataclass(frozen=True)
class Rerun:
    """A temporary checkout of a revision, with the committed results to check it against."""

    checkout: Checkout
    results: Sequence[StoredResult]
    """The named configuration's result, and then its variants' unless the name picked one."""
    options: Options
    limits: Tolerances
    papers: Sequence[CommittedPaper] = ()

    def project(self) -> Project:
        return Project(self.checkout.project, load_params(self.checkout.project / PARAMS))

    def traces(self, revision: Revision) -> dict[int, list[TracePoint]]:
        content = read_file(self.checkout.workspace, revision, TRACE)
        return parse_traces(content, revision.name) if content else {}

    def changed_packages(self) -> list[SettingChange]:
        changes = package_changes(self.checkout.workspace, self.results[0])
        return [SettingChange(name, *versions) for name, versions in changes.items()]

    def remove_runs(self) -> None:
        for run in stored_runs(self.checkout.project):
            for folder in (run.train_folder, run.eval_folder):
                shutil.rmtree(self.checkout.project / folder, ignore_errors=True)

    def fit_to_machine(self) -> dict[str, MachineFit]:
        """Rewrite params.yaml to come as near to the recorded runs as possible. Map each variant to how."""
        path, device = self.checkout.project / PARAMS, self.options.device
        if device is not None and device != "cpu" and not _count_devices()[device]:
            raise UserError(f"--device: torch finds no {device} device here. Leave it out, or give cpu.")
        results = [*self.results, *ancestor_results(self.checkout.workspace, self.results, self.results)]
        runs = {result.summary.variant: result.summary.record.runs for result in results}
        written, fits, inherited = read_yaml(path), dict[str, MachineFit](), {}
        for project in self.project().configurations:
            name, train = project.variant, project.params.train
            changes, other_draw = _fitted(train, runs[name][0].environment if runs.get(name) else {}, device)
            parents = [fits[parent].other_draw for parent in parents_of(project, TRAIN, EVALUATE)]
            other_draw = next(filter(None, [other_draw, *parents]), None)
            fits[name] = MachineFit({f"train.{key}": getattr(train, key) for key in changes}, other_draw)
            if name == BASE:
                written["train"], inherited = {**written["train"], **changes}, changes
            else:  # A variant would inherit the base's changes, so it is given its own values again.
                variant = written["variants"][name]
                own = {key: getattr(train, key) for key in inherited} | changes
                written["variants"][name] = variant | {
                    "train": (variant.get("train") or {}) | own,
                    "runtime": (variant.get("runtime") or {}) | _RUNTIME,
                }
        written["runtime"] = {**(written.get("runtime") or {}), **_RUNTIME}
        write_text(path, to_yaml(written))
        return fits


@contextmanager
def open_rerun(root: Path, name: str, options: Options) -> Iterator[Rerun]:
    """Check the options against the results of `name`, and check it out for the length of the block."""
    revision, seed = resolve_run(root, name, "HEAD")
    if seed is not None:
        if options.seeds:
            raise UserError(f"{name} has its seed in its name. Leave out --seeds, or name {revision.name}.")
        options = options._replace(seeds=[seed])
    if revision.commit is None:
        raise UserError("verify needs a commit or an experiment. Commit the workspace, or `dvc exp save` it.")
    results = [read_result(root, revision, "Run `dvc repro`, and commit results/.")]
    _check_options(results[0].summary, revision.name, options)
    with TemporaryDirectory(prefix="expcore-verify-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve()
        project, environment = check_out(root, revision.commit, scratch)
        limits = Tolerances(options.tolerances, _tolerances_in_params(root, project, options.show))
        if not split_name(revision.name)[1]:  # A variant that has only params, or only results, counts too.
            stored = sorted(path.parent.name for path in (project / VARIANT_RESULTS).glob("*/seeds.csv"))
            variants = dict.fromkeys([*variant_names(root, revision), *stored])
            results += [read_result(root, revision.select(variant), None) for variant in variants]
        summaries = [result.summary for result in results]
        _require_runnable(project, summaries)
        environment |= _kernel_variables(summaries) | {NO_LOGGERS: "1"}
        checkout = Checkout(root.resolve(), project, scratch, environment)
        yield Rerun(checkout, results, options, limits, committed_papers(project))


def read_result(root: Path, revision: Revision, fix: str | None) -> StoredResult:
    """Read a revision's results. Absent ones raise an error that ends in `fix`, or with no fix are empty."""
    seeds, metrics, record = (read_file(root, revision, path) for path in (SEEDS, METRICS, RECORD))
    if seeds is None or metrics is None:
        if fix is None:
            return StoredResult(revision, Summary((), {}, NO_RECORD, revision.variant))
        path = result_path(SEEDS if seeds is None else METRICS, revision.variant)
        raise UserError(f"There is no {path} in {revision.name}. {fix}")
    with parsing(result_path(METRICS, revision.variant), revision.name):
        means = flat_aggregates(json.loads(metrics))
    summary = parse_summary(seeds, record, revision.name, revision.variant)
    return StoredResult(revision, summary, aggregates=means)


def _check_options(summary: Summary, name: str, options: Options) -> None:
    if unknown := [seed for seed in options.seeds or () if seed not in summary.seeds]:
        raise UserError(
            f"--seeds: {name} has no results for {seed_list(unknown)}. It has {seed_list(summary.seeds)}."
        )
    for pattern in unmatched(options.tolerances, summary):
        raise UserError(f"--tolerance: no metric matches {pattern!r}.{suggestion(pattern, summary.scores)}")


def _tolerances_in_params(root: Path, checkout: Path, show: Callable[[str], None]) -> Mapping[str, float]:
    """Read the workspace's tolerances, so that a user can set them for an old revision too."""
    try:
        return load_params(root / PARAMS).verify.tolerances
    except UserError as error:
        show(f"Using the revision's own tolerances, since the workspace's cannot be read. {error}")
        return load_params(checkout / PARAMS).verify.tolerances


def release_advice(checkout: Path, summaries: Sequence[Summary] = ()) -> str:
    """Say which release to install, if the revision's pin or else its results name another than this one."""
    recorded = [Release(run.software.get("expcore")) for summary in summaries for run in summary.record.runs]
    for release in filter(None, [read_pin(checkout), *recorded]):
        if other_release(release, installed_release()):
            source = f"its {PIN} names" if release.url else "its results name"
            return f"Install expcore {release}, which {source}, and verify with that."
    return ""


def _require_runnable(checkout: Path, summaries: Sequence[Summary]) -> None:
    """Fail, naming the release to install, if another made the results and this one would not rerun them."""
    if not (advice := release_advice(checkout, summaries)):
        return
    try:
        base, written = Project(checkout, load_params(checkout / PARAMS)), read_yaml(checkout / PARAMS)
        base.stage(TRAIN.variant_name)
        for summary in summaries:
            if summary.variant in (BASE, *base.params.variants):
                now, then = flatten(base.select(summary.variant).params.training()), summary.record
                defaults = changed_defaults(then, written)
                if keys := [key for key in defaults if now.get(key) != then.params[key]]:
                    raise UserError(f"The default of {listing(keys)} has changed.")
    except UserError as error:
        message = f"expcore {installed_release()} cannot rerun this revision. {error} {advice}"
        raise UserError(message) from None


def _kernel_variables(summaries: Sequence[Summary]) -> dict[str, str]:
    """Return the variables that select the recorded instruction set, but for those that the user has set."""
    runs = [run for summary in summaries for run in summary.record.runs]
    runs = [run for run in runs if run.environment.get("cpu") != ANY_CPU]  # A portable run sets its own.
    found = replaying_variables(runs[0].environment.get("cpu_capability"), runs[0].kernels) if runs else {}
    return {name: value for name, value in found.items() if name not in os.environ}


def _fitted(
    train: TrainParams, recorded: Mapping[str, Any], wanted: str | None
) -> tuple[dict[str, Any], str | None]:
    """Return the keys of `train` to change for this machine, and why its random numbers would differ."""
    made_on = recorded.get("device") or ("cpu" if train.device == "auto" else train.device)
    device = wanted or (made_on if made_on == "cpu" or _count_devices().get(made_on) else "cpu")
    most = max(os.cpu_count() or 1, _FEWEST_PROCESSES) if device == "cpu" else _count_devices()[device]
    # Where the random numbers differ anyway, more processes on a CPU would only be slower.
    processes = train.processes if train.processes <= most else most if device == "cuda" else 1
    if device == "cpu" and made_on != "cpu":
        processes = 1
    values = {
        "device": device,
        "processes": processes,
        # Each forward pass then has as many examples as it had.
        "micro_batches": max(1, train.micro_batches * train.processes // processes),
        "sync_batchnorm": train.sync_batchnorm and device == "cuda",
        "threads": recorded.get("threads", "auto") if train.threads == "auto" else train.threads,
    }
    other_draw = None
    if device != made_on:
        other_draw = f"the results were made on {made_on}, and this is {device}"
    elif processes != train.processes:
        other_draw = f"the results had {train.processes} processes, and this has {processes}"
    return {key: value for key, value in values.items() if value != getattr(train, key)}, other_draw


@cache
def _count_devices() -> dict[str, int]:
    """Count each kind of device in another process, since importing torch would fix this one's kernels."""
    asked = subprocess.run([sys.executable, "-c", _COUNT_DEVICES], capture_output=True, text=True)
    if asked.returncode:
        raise UserError(f"torch does not import. {asked.stderr.strip().splitlines()[-1]}")
    return dict(zip(DEVICES, json.loads(asked.stdout.splitlines()[-1]), strict=True))
