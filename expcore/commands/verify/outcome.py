"""Defines the outcome of a full or a quick verify, and lays it out as JSON and as text."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from expcore.commands.verify.findings import Causes, Departure, MetricChange, SettingChange
from expcore.commands.verify.papers import PaperCheck
from expcore.config.variants import BASE
from expcore.dvc.fetching import LocalInput
from expcore.errors import listing
from expcore.util.atomic import writing
from expcore.util.kernels import ANY_CPU
from expcore.util.text import Block, Heading, Table, as_markdown, counted, seed_list, setting

FORMAT = 1
_MOST_ROWS = 30
_BEST_TO_WORST = ("identical", "within tolerance", "within seed noise", "not judged", "stale", "differs")
_QUICK_VERDICTS = {
    "consistent": "No mismatch found. Only a full rerun proves the committed results.",
    "records only": "The records agree with each other, but nothing could be computed again.",
    "differs": "The committed results are not reproduced.",
}
_DIGESTS = {
    True: "Its digest is the one in dvc.lock.",
    False: "Its digest is NOT the one in dvc.lock.",
    None: "Its digest could not be checked against dvc.lock.",
}


@dataclass
class Outcome:
    """What a verify found. The fields are the keys of its JSON, and those after `quick` are that check's."""

    revision: str
    commit: str
    seeds: Sequence[int]
    exact: bool = False
    differences: list[MetricChange] = field(default_factory=list)
    other_weights: Sequence[int] = ()
    """The seeds whose weights are not known to be the committed ones."""
    departures: Sequence[Departure] = ()
    environment: Sequence[SettingChange] = ()
    params: Sequence[SettingChange] = ()
    stale: Sequence[str] = ()
    """The ways in which dvc.lock is behind."""
    notes: Sequence[str] = ()
    causes: Causes = field(default_factory=Causes)
    borrowed: Sequence[LocalInput] = ()
    variants: Mapping[str, "Outcome"] = field(default_factory=dict)
    packages: Sequence[SettingChange] = ()
    """The recorded packages that are now absent, or of another version."""
    other_draw: str | None = None
    """Why the rerun sampled other random numbers, if it did."""
    is_judged: bool = True
    papers: Sequence[PaperCheck] = ()
    quick: bool = False
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    replayed: bool = False
    rescored: bool = False

    @property
    def verdict(self) -> str:
        """The verdict in the manual's words: the worst of the base's and the variants'."""
        has_problems = self.problems or any(paper.problems for paper in self.papers)
        if has_problems or not all(change.within for change in self.differences):
            return "differs"
        if self.quick:
            return "consistent" if self.replayed or self.rescored else "records only"
        own = "within tolerance" if self.differences or self.other_weights else "identical"
        if self.other_draw:
            own = "within seed noise" if self.is_judged else "not judged"
        if self.causes.stale:
            own = "stale"
        return max([own, *(part.verdict for part in self.variants.values())], key=_BEST_TO_WORST.index)

    @property
    def passed(self) -> bool:
        if self.exact:
            return self.verdict == "identical" and not self.stale
        return self.verdict not in ("stale", "differs")

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON. Its `differences` has those of the variants too, each with its own file."""
        changed = [change for part in (self, *self.variants.values()) for change in part.differences]
        differences = [{**asdict(change), "within": change.within} for change in changed]
        variants = {name: part.to_dict() for name, part in self.variants.items()}
        head = {"format": FORMAT, "verdict": self.verdict, "passed": self.passed}
        return {**head, **asdict(self), "differences": differences, "variants": variants}

    def to_blocks(self) -> list[Block]:
        blocks: list[Block] = [Heading(f"{self.revision} ({self.commit[:7]}): {self.verdict}")]
        results = replace(self, papers=())
        blocks += _checklist(results) if self.quick else _comparison(results)
        for paper in self.papers:
            title = f"The paper in {paper.folder}/{': differs' if paper.problems else ''}"
            blocks += [Heading(title), *paper.problems, *paper.notes]
        if self.stale:
            blocks.append(f"dvc.lock is stale ({'; '.join(self.stale)}). Run `dvc repro`, and commit.")
        for local in self.borrowed:
            how = "copied from the workspace" if local.copied else "read where it lies on this machine"
            digest = _DIGESTS[local.as_recorded]
            blocks.append(f"{local.path} is not all stored in git or DVC, so it was {how}. {digest}")
        if named := ", ".join(f"{p.name} {p.committed} (now {p.rerun or 'absent'})" for p in self.packages):
            blocks.append(
                f"These packages differ from the recorded ones: {named}. `expcore requirements` lists those."
            )
        blocks += self.notes
        for name, part in self.variants.items():
            blocks += [f"{name}: {note}" for note in part.notes if note not in self.notes]
        if not self.passed and self.verdict not in ("stale", "differs"):
            blocks.append("This fails under --exact, which needs the same bits and a current dvc.lock.")
        return blocks

    def append_to(self, path: Path) -> None:
        """Append the report to a Markdown file."""
        with writing(path), path.open("a", encoding="utf-8") as file:
            file.write(as_markdown(self.to_blocks()) + "\n\n")


def _checklist(outcome: Outcome) -> list[Block]:
    found = {"FAILED": outcome.problems, "checked": outcome.checked, "not checked": outcome.not_checked}
    table = Table(["outcome", "what"], [[word, line] for word, lines in found.items() for line in lines])
    beyond = [change for change in outcome.differences if not change.within]
    return [_QUICK_VERDICTS[outcome.verdict], table, *([_changes_table(beyond)] if beyond else [])]


def _comparison(outcome: Outcome) -> list[Block]:
    blocks: list[Block] = []
    parts = {BASE: replace(outcome, variants={}), **outcome.variants}
    if outcome.variants:
        blocks.append(Table(["variant", "verdict"], [[name, part.verdict] for name, part in parts.items()]))
    if outcome.verdict == "identical":
        blocks.append(f"The weights and every metric of {seed_list(outcome.seeds)} came out bit for bit.")
    for name, part in parts.items():
        if part.verdict != "identical":
            blocks += [Heading(f"{name}: {part.verdict}")] if outcome.variants else []
            blocks += _other_draw(part) if part.other_draw else _explanation(part)
    return blocks


def _explanation(outcome: Outcome) -> list[Block]:
    """Say what changed in a rerun that should have repeated every seed, and what may have caused it."""
    changed, same = outcome.differences, f"Every metric of {seed_list(outcome.seeds)} came out the same."
    blocks: list[Block] = [_changes_table(changed) if changed else same]
    if len(changed) > _MOST_ROWS:
        blocks.append(f"--json lists {counted(len(changed) - _MOST_ROWS, 'more metric')}.")
    if seeds := outcome.other_weights:
        blocks.append(f"The weights of {seed_list(seeds)} are not bit for bit those recorded.")
    else:
        blocks.append("The weights are the same, so the cause is in the evaluation or in results/.")
    blocks += map(_departure, outcome.departures)
    for title, settings in (("param", outcome.params), ("environment", outcome.environment)):
        if rows := [[change.name, setting(change.committed), setting(change.rerun)] for change in settings]:
            blocks.append(Table([title, "committed", "rerun"], rows))
    if not outcome.environment:
        blocks.append("The environment (packages, CPU, threads) shows no change.")
    if changed:
        blocks.append(_tolerance_rule(outcome.causes))
    cpu = [change for change in outcome.environment if change.name in ("cpu", "cpu_capability", "cpu_model")]
    if cpu and not any(ANY_CPU in (change.committed, change.rerun) for change in cpu):
        blocks.append(
            "The CPU differs. With train.portable: true, every x86-64 CPU with AVX2 gives the same bits."
        )
    return blocks


def _other_draw(outcome: Outcome) -> list[Block]:
    said = f"The rerun is a different random draw, since {outcome.other_draw}. No seed can repeat"
    if not outcome.is_judged:
        fix = "List more seeds, or use `expcore verify --quick`."
        return [f"{said}, and one seed shows no spread to judge by. {fix}"]
    table = _changes_table(outcome.differences)
    return [f"{said}, so each mean is judged against the spread of the seeds.", table]


def _tolerance_rule(causes: Causes) -> str:
    if causes.only_rounding:
        return f"The default tolerances apply, because of {listing(causes.rounding)}."
    if causes.edits:
        return f"Only stated tolerances apply, since {listing(causes.edits)} changed after the run."
    return (
        "Only stated tolerances apply, since nothing in the record explains other rounding. "
        "Look for unseeded randomness, an undeclared input or an upgraded package."
    )


def _changes_table(changed: Sequence[MetricChange]) -> Table:
    """Tabulate the first changes, starting with those beyond their tolerance."""
    header = ["file", "metric", "of", "committed", "rerun", "change", "tolerance", "within"]
    return Table(header, list(map(_row, sorted(changed, key=lambda change: change.within)[:_MOST_ROWS])))


def _row(change: MetricChange) -> list[str]:
    old, new = change.committed, change.rerun
    return [
        change.file.removeprefix("results/"),
        change.metric,
        change.statistic or f"seed {change.seed}",
        *("missing" if value is None else f"{value:.6g}" for value in (old, new)),
        "" if old is None or new is None else f"{new - old:+.2g}",
        f"{change.tolerance:.2g}",
        "yes" if change.within else "NO",
    ]


def _departure(departure: Departure) -> str:
    where = "at" if departure.exact else f"after step {departure.agrees_until or 0}, by"
    old, new = departure.committed_loss, departure.rerun_loss
    losses = "" if None in (old, new) or old == new else f" (train/loss {old}, now {new})"
    return f"Seed {departure.seed}: the history first departs {where} step {departure.step}{losses}."
