"""Defines the summary of a configuration's seeds, the formats that store it, and its caveats."""

import csv
import hashlib
import io
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from typing import Any

from pydantic import TypeAdapter

from expcore.config.axes import Position
from expcore.config.schema import EmaParams, filled_flat
from expcore.config.values import diff, flatten
from expcore.config.variants import BASE
from expcore.errors import UserError, listing
from expcore.plan.run_id import RunId, result_path
from expcore.results.statistics import Estimate, clipped, estimate, natural_limits
from expcore.util.history import TracePoint
from expcore.util.records import check_format
from expcore.util.text import Table, guard, interval, number, seed_list, unguard

FORMAT = 1  # This version covers every file in results/.
METRICS = "results/metrics.json"
SEEDS = "results/seeds.csv"
RECORD = "results/record.json"
TRACE = "results/trace.csv"
_MOST_FILES = 20
_DROPPED = {
    "copies_dropped": "Copies of held-out examples that were dropped from training or validation",
    "rows_dropped_for_time": "Rows that were dropped for lying outside the period of their group's split",
}

Scores = Mapping[str, Mapping[int, float | None]]
"""Maps a metric, such as "val/loss", to each seed's value. A value that is not finite is None."""


@dataclass(frozen=True)
class SeedRecord:
    """What record.json keeps of one run."""

    seed: int
    weights: str
    """The SHA-256 of model.safetensors."""
    steps: int
    best_step: int | None
    environment: Mapping[str, Any]
    nondeterministic: Sequence[str]
    adopted: Sequence[Mapping[str, Any]]
    kernels: Mapping[str, str] = field(default_factory=dict)
    modules: Mapping[str, str] = field(default_factory=dict)
    """The digests of the imported modules that are neither installed nor dependencies."""
    mixed_packages: Mapping[str, str] = field(default_factory=dict)
    """This seed's versions of the imported packages on which the seeds disagree."""
    changed_on_resume: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """What changed between the run's starts, under `environment`, `packages` and `modules`."""
    variables: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    """The environment variables that the project's code read. A resume can add a second value."""
    packages: Mapping[str, str] = field(default_factory=dict)
    """The packages that the code uses, beyond those of `environment`."""
    blocks: Mapping[str, str] | None = None
    """Each metric's deviations over blocks of the examples, as text. An older run has none."""
    adjusted: Mapping[str, int] = field(default_factory=dict)
    """Counts of what the reader of a table or of images did to keep the splits apart."""
    ancestors: Mapping[str, str] = field(default_factory=dict)
    """The SHA-256 of the weights of each run that this one builds on, directly or not, by that run's name."""

    @property
    def software(self) -> dict[str, str]:
        """Map each package that the run used to its version, whichever build of it that was."""
        versions = {**self.environment.get("packages", {}), **self.packages}
        return {name: str(version).partition("+")[0] for name, version in versions.items()}


@dataclass(frozen=True)
class ResultRecord:
    """What produced the scores, as in record.json. Nothing in it changes between runs of the same inputs."""

    goals: Mapping[str, str]
    params: Mapping[str, Any]
    inputs: Mapping[str, str]
    data: str | None
    sizes: Mapping[str, int]
    parameters: Sequence[Mapping[str, Any]]
    runs: Sequence[SeedRecord]
    evaluation_inputs: Mapping[str, str] = field(default_factory=dict)
    """The digests of the files that only evaluation depends on."""
    examples: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The digests of each held-out split's examples."""
    key_orders: Mapping[str, list[str]] = field(default_factory=dict)
    """The order in which the targets saw the keys of params.yaml's mappings."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The targets' plain default arguments, by dotted key. They are no inputs."""
    position: Position = field(default_factory=Position)

    @property
    def adopted_other_data(self) -> list[int]:
        """List the seeds whose work began on other data."""
        return [run.seed for run in self.runs if any(change.get("other_data") for change in run.adopted)]


NO_RECORD = ResultRecord({}, {}, {}, None, {}, (), ())
# It ignores a field that it does not know. A field that is added later needs a default.
_RECORDS = TypeAdapter(ResultRecord)


@dataclass(frozen=True)
class Summary:
    """One configuration's scores by seed, with their record. Every table and report is made from these."""

    seeds: tuple[int, ...]
    scores: Scores
    record: ResultRecord
    variant: str = BASE

    @property
    def folds(self) -> int | None:
        return self.record.params.get("data.folds")

    @property
    def overlap(self) -> float:
        """The ratio of test rows to training rows under folds, and otherwise 0."""
        if self.folds and self.record.params.get("data.params.time"):  # Fold i trains on i earlier periods.
            return sum(1 / periods for periods in range(1, self.folds + 1)) / self.folds
        return 1 / (self.folds - 1) if self.folds else 0.0

    @property
    def run_ids(self) -> list[RunId]:
        return [RunId(variant=self.variant, seed=seed) for seed in self.seeds]

    def estimate(self, metric: str) -> Estimate:
        return estimate(self.scores.get(metric, {}).values(), self.overlap)

    def limits(self, metric: str) -> tuple[float, float]:
        values = self.scores.get(metric, {}).values()
        return natural_limits(metric, [value for value in values if value is not None])

    def shown_interval(self, metric: str) -> str:
        return interval(clipped(self.estimate(metric).ci95, self.limits(metric)))

    def blocks(self, metric: str, seeds: Iterable[int]) -> list[list[float]]:
        """Return each seed's deviations of a metric over blocks of examples, or none if any lacks them."""
        found = {run.seed: (run.blocks or {}).get(metric) for run in self.record.runs}
        texts = [found.get(seed) for seed in seeds]
        return [[float(word) for word in str(text).split()] for text in texts] if all(texts) else []

    def failed_seeds(self, metric: str) -> list[int]:
        return [seed for seed, value in self.scores[metric].items() if value is None]

    def goal(self, metric: str) -> str | None:
        goals = self.record.goals
        return goals.get(metric) or goals.get(metric.partition("/")[2])

    def run(self, seed: int) -> SeedRecord | None:
        return next((run for run in self.record.runs if run.seed == seed), None)


def folded(inputs: Mapping[str, str]) -> dict[str, str]:
    """Give a folder of many files one digest, which keeps the committed record small."""
    folders: dict[str, dict[str, str]] = {}
    for path in sorted(inputs):
        folders.setdefault(path.partition("/")[0], {})[path] = inputs[path]
    short: dict[str, str] = {}
    for folder, files in folders.items():
        whole = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:32]
        short |= files if len(files) <= _MOST_FILES else {f"{folder}/": whole}
    return short


def in_order(metrics: Iterable[str]) -> list[str]:
    """List each metric once: those of val, then those of test, then the rest as given."""
    places = {"val": 0, "test": 1}
    return sorted(dict.fromkeys(metrics), key=lambda metric: places.get(metric.partition("/")[0], 2))


def to_csv(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    return csv_lines([header, *rows])


def csv_lines(rows: Iterable[Sequence[str | float | None]]) -> str:
    """Return CSV, with numbers at full precision and text that no spreadsheet will evaluate."""
    text = io.StringIO()
    plain = csv.writer(text, lineterminator="\n")
    # The csv module quotes a carriage return only when it ends lines with one.
    quoted = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        writer = quoted if any(isinstance(cell, str) and "\r" in cell for cell in row) else plain
        writer.writerow([guard(cell) if isinstance(cell, str) else cell for cell in row])
    return text.getvalue()


def from_csv(content: bytes) -> list[dict[str, str]]:
    lines = io.StringIO(content.decode("utf-8-sig"), newline="")
    header, *rows = ([unguard(cell) for cell in row] for row in csv.reader(lines) if row)
    return [dict(zip(header, row, strict=True)) for row in rows]


@contextmanager
def parsing(path: str, revision: str) -> Iterator[None]:
    """Report any failure to parse a file of results/ as damage to that file."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, csv.Error) as error:
        fix = "`dvc repro -f -s summarize` writes it again."
        raise UserError(f"{path} in {revision} is damaged. {fix}") from error


def parse_summary(seeds: bytes, record: bytes | None, name: str, variant: str = BASE) -> Summary:
    """Parse the contents of seeds.csv and record.json in the revision `name`."""
    with parsing(result_path(SEEDS, variant), name):
        table = from_csv(seeds)
        metrics = [column for column in table[0] if column != "seed"]
        rows = {int(row["seed"]): row for row in table}
        if len(rows) != len(table):
            raise ValueError("A seed is listed twice.")
        scores = {metric: {seed: _finite(row[metric]) for seed, row in rows.items()} for metric in metrics}
    if record is None:
        return Summary(tuple(rows), scores, NO_RECORD, variant)
    with parsing(result_path(RECORD, variant), name):
        content = check_format(json.loads(record), FORMAT, f"{RECORD} in {name}")
        content["params"] = filled_flat(content["params"])
        return Summary(tuple(rows), scores, _RECORDS.validate_python(content), variant)


def _finite(cell: str) -> float | None:
    value = float(cell or "nan")
    return value if math.isfinite(value) else None


def trace_csv(traces: Mapping[int, Sequence[TracePoint]]) -> str:
    rows = ((seed, *astuple(point)) for seed, trace in traces.items() for point in trace)
    return to_csv(["seed", "row", "step", "train/loss", "digest"], rows)


def parse_traces(content: bytes, name: str) -> dict[int, list[TracePoint]]:
    traces: dict[int, list[TracePoint]] = {}
    with parsing(TRACE, name):
        for row in from_csv(content):
            loss = float(row["train/loss"]) if row["train/loss"] else None
            point = TracePoint(int(row["row"]), int(row["step"]), loss, row["digest"])
            traces.setdefault(int(row["seed"]), []).append(point)
    return traces


def seeds_table(summary: Summary) -> Table:
    rows = [
        [str(seed), *(number(values[seed]) for values in summary.scores.values())] for seed in summary.seeds
    ]
    return Table(["seed", *summary.scores], rows)


def parameters_table(summary: Summary) -> Table:
    kinds = ["trainable", "frozen", "total", "buffers"]
    rows = [[row["name"], *(f"{row[kind]:,}" for kind in kinds)] for row in summary.record.parameters]
    return Table(["module", *kinds], rows)


def score_caveats(summary: Summary, *, asks_for_seeds: bool = True) -> list[str]:
    notes = []
    if not summary.scores:
        notes.append("No split was scored: the data has no validation or test set.")
    elif len(summary.seeds) == 1 and asks_for_seeds:
        notes.append("One seed gives no standard deviation or interval. List more under seeds.")
    if summary.folds and summary.scores:
        notes.append(
            f"The seeds hold out {summary.folds} folds, which share training rows, so intervals and tests "
            "use the corrected resampled t of Nadeau and Bengio."
        )
    notes += shared_parent_notes([summary])
    for metric in summary.scores:
        if failed := summary.failed_seeds(metric):
            notes.append(f"No mean for {metric}: it has no finite value for {seed_list(failed)}.")
    return notes


def shared_parent_notes(summaries: Iterable[Summary]) -> list[str]:
    """Name each run on which several seeds of one configuration build."""
    children: dict[str, dict[str, None]] = {}
    for summary in summaries:
        uses = Counter(name for run in summary.record.runs for name in run.ancestors)
        for name in (name for name, count in uses.items() if count > 1):
            children.setdefault(name, {})[summary.variant] = None
    return [
        f"The seeds of {listing(names, 10)} share one run of {RunId.parse(parent).variant}, so their spread "
        "leaves its variance out."
        for parent, names in children.items()
    ]


def training_caveats(summary: Summary) -> list[str]:
    """List what a reader must know about how the seeds were trained."""
    runs = summary.record.runs
    notes = [
        f"The weights of seed {run.seed} came from more than one version of the inputs, which changed at "
        f"step {change['step']} ({listing(change['differences'])}). A fresh run may not reproduce them."
        for run in runs
        for change in run.adopted
    ]
    if leaky := summary.record.adopted_other_data:
        notes.append(
            f"The data changed under {seed_list(leaky)}, so held-out examples may have been trained on."
        )
    for name, what in _DROPPED.items():
        if counts := {run.adjusted.get(name, 0) for run in runs} - {0}:
            notes.append(f"{what}: {'up to ' * (len(counts) > 1)}{max(counts):,}.")
    if operations := sorted({name for run in runs for name in run.nondeterministic}):
        notes.append(f"Training used operations that are not deterministic: {listing(operations)}.")
    return notes + _software_caveats(runs) + _ema_caveats(summary.record)


def mixed_environment(runs: Sequence[SeedRecord]) -> list[str]:
    """Name each variable, package and outside module that differs between these runs, or within one."""
    code = _disagreements([run.software for run in runs]) + _disagreements([run.modules for run in runs])
    for run in runs:
        changed = run.changed_on_resume
        names = [*changed.get("environment", ()), *changed.get("packages", ())]
        packages = {name.removeprefix("packages.").replace("_", "-") for name in names}
        code += [*sorted(packages & run.software.keys()), *changed.get("modules", ())]
    variables = [f"value of {name}" for name in _mixed_variables(runs)]
    return variables + [f"version of {name}" for name in dict.fromkeys(code)]


def _ema_caveats(record: ResultRecord) -> list[str]:
    keys = {name: f"train.ema.{name}" for name in EmaParams.model_fields}
    settings = {name: record.params[key] for name, key in keys.items() if key in record.params}
    if not settings:
        return []
    ema = EmaParams.model_construct(**settings)
    shares = {
        run.seed: share for run in record.runs if (share := ema.stale_share(run.best_step or run.steps))
    }
    if not shares:
        return []
    amount = f"{'up to ' if len(shares) > 1 else ''}{max(shares.values()):.0%}"
    return [
        f"The initial weights make up {amount} of the EMA that was scored for {seed_list(list(shares))}. "
        "Set train.ema.warmup to true, or lower train.ema.decay."
    ]


def _software_caveats(runs: Sequence[SeedRecord]) -> list[str]:
    notes = []
    settings = [flatten(run.environment) for run in runs], [run.kernels for run in runs if run.kernels]
    names = [name for seeds in settings for name in diff(*seeds, by=str)]
    if names:
        notes.append(
            f"The seeds were trained in different environments ({listing(names)}), which {RECORD} lists."
        )
    packages = _disagreements([run.mixed_packages for run in runs])
    code = [name for name in packages if f"packages.{name}" not in names]
    if code := code + _disagreements([run.modules for run in runs]):
        notes.append(
            f"The seeds were trained with different versions of {listing(code)}, which DVC does not track. "
            "`dvc repro -f` trains them all with the current ones."
        )
    if variables := _mixed_variables(runs):
        notes.append(
            f"The seeds were made with more than one value of {listing(variables)}, which DVC does not track."
        )
    for run in runs:
        if changed := [name for kind in run.changed_on_resume.values() for name in kind]:
            notes.append(
                f"Seed {run.seed} resumed after a change to {listing(changed)}. "
                "A fresh run may not reproduce its weights."
            )
    return notes


def _mixed_variables(runs: Sequence[SeedRecord]) -> list[str]:
    within = [name for run in runs for name, values in run.variables.items() if len(values) > 1]
    return list(dict.fromkeys(_disagreements([run.variables for run in runs]) + within))


def _disagreements(seeds: Sequence[Mapping[str, Any]]) -> list[str]:
    """List the names that have several values among the seeds that have them."""
    return [
        name
        for name, values in diff(*seeds).items()
        if len({str(value) for value in values if value is not None}) > 1
    ]
