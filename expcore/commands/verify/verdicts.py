"""Lays out the outcome of a verification as JSON and as text."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from expcore.commands.verify.causes import Causes
from expcore.commands.verify.findings import Departure, MetricChange, SettingChange
from expcore.commands.verify.inputs import Borrowed
from expcore.commands.verify.verification import Verification
from expcore.config.variants import BASE
from expcore.errors import listing
from expcore.util.atomic import writing
from expcore.util.kernels import ANY_CPU
from expcore.util.text import Block, Heading, Table, as_markdown, counted, seed_list, setting

FORMAT = 1
_MOST_ROWS = 30


def to_dict(outcome: Verification) -> dict[str, Any]:
    """`differences` has those of the variants too, each with its own file."""
    changed = [each for part in (outcome, *outcome.variants.values()) for each in part.differences]
    differences = [{**asdict(each), "within": each.within} for each in changed]
    variants = {name: to_dict(each) for name, each in outcome.variants.items()}
    head = {"format": FORMAT, "verdict": outcome.verdict, "passed": outcome.passed}
    return {**head, **asdict(outcome), "differences": differences, "variants": variants}


def to_blocks(outcome: Verification) -> list[Block]:
    blocks: list[Block] = [Heading(f"{outcome.revision} ({outcome.commit[:7]}): {outcome.verdict}")]
    parts = {BASE: replace(outcome, variants={}), **outcome.variants}
    if outcome.variants:
        blocks.append(Table(["variant", "verdict"], [[name, each.verdict] for name, each in parts.items()]))
    if outcome.verdict == "identical":
        blocks.append(f"The weights and every metric of {seed_list(outcome.seeds)} came out bit for bit.")
    for name, each in parts.items():
        if each.verdict != "identical":
            blocks += [Heading(f"{name}: {each.verdict}")] if outcome.variants else []
            blocks += _other_draw(each) if each.other_draw else _explanation(each)
    if outcome.stale:
        blocks.append(f"dvc.lock is stale ({'; '.join(outcome.stale)}). Run `dvc repro`, and commit.")
    blocks += map(_borrowed, outcome.borrowed)
    blocks += [*packages_note(outcome.packages), *outcome.notes]
    for name, each in outcome.variants.items():
        blocks += [f"{name}: {note}" for note in each.notes if note not in outcome.notes]
    if not outcome.passed and outcome.verdict not in ("stale", "differs"):
        blocks.append("This fails under --exact, which needs the same bits and a current dvc.lock.")
    return blocks


def _explanation(outcome: Verification) -> list[Block]:
    blocks: list[Block] = []
    changed = sorted(outcome.differences, key=lambda each: each.within)
    if changed:
        blocks.append(changes_table(changed))
    else:
        blocks.append(f"Every metric of {seed_list(outcome.seeds)} came out the same.")
    if len(changed) > _MOST_ROWS:
        blocks.append(f"--json lists {counted(len(changed) - _MOST_ROWS, 'more metric')}.")
    if seeds := outcome.other_weights:
        blocks.append(f"The weights of {seed_list(seeds)} are not bit for bit those recorded.")
    else:
        blocks.append("The weights are the same, so the cause is in the evaluation or in results/.")
    blocks += [_departure(each) for each in outcome.departures]
    for title, settings in (("param", outcome.params), ("environment", outcome.environment)):
        if settings:
            rows = [[each.name, setting(each.committed), setting(each.rerun)] for each in settings]
            blocks.append(Table([title, "committed", "rerun"], rows))
    if not outcome.environment:
        blocks.append("The environment (packages, CPU, threads) shows no change.")
    if changed:
        blocks.append(_tolerance_rule(outcome.causes))
    cpu = [each for each in outcome.environment if each.name in ("cpu", "cpu_capability", "cpu_model")]
    if cpu and not any(ANY_CPU in (each.committed, each.rerun) for each in cpu):
        blocks.append(
            "The CPU differs. With train.portable: true, every x86-64 CPU with AVX2 gives the same bits."
        )
    return blocks


def _other_draw(outcome: Verification) -> list[Block]:
    said = f"The rerun is a different random draw, since {outcome.other_draw}. No seed can repeat"
    if not outcome.is_judged:
        return [
            f"{said}, and one seed shows no spread to judge by. List more seeds, or use `expcore verify "
            "--quick`."
        ]
    changed = sorted(outcome.differences, key=lambda each: each.within)
    return [f"{said}, so each mean is judged against the spread of the seeds.", changes_table(changed)]


def changes_table(changed: Sequence[MetricChange]) -> Table:
    header = ["file", "metric", "of", "committed", "rerun", "change", "tolerance", "within"]
    return Table(header, [_row(each) for each in changed[:_MOST_ROWS]])


def packages_note(packages: Sequence[SettingChange]) -> list[Block]:
    named = ", ".join(f"{each.name} {each.committed} (now {each.rerun or 'absent'})" for each in packages)
    note = f"These packages differ from the recorded ones: {named}. `expcore requirements` lists those."
    return [note] if named else []


def _tolerance_rule(causes: Causes) -> str:
    if causes.only_rounding:
        return f"The default tolerances apply, because of {listing(causes.rounding)}."
    if causes.edits:
        return f"Only stated tolerances apply, since {listing(causes.edits)} changed after the run."
    return (
        "Only stated tolerances apply, since nothing in the record explains other rounding. "
        "Look for unseeded randomness, an undeclared input or an upgraded package."
    )


def _borrowed(each: Borrowed) -> str:
    digest = {
        True: "Its digest is the one in dvc.lock.",
        False: "Its digest is NOT the one in dvc.lock.",
        None: "Its digest could not be checked against dvc.lock.",
    }
    how = "copied from the workspace" if each.copied else "read where it lies on this machine"
    return f"{each.path} is not all stored in git or DVC, so it was {how}. {digest[each.as_recorded]}"


def _row(changed: MetricChange) -> list[str]:
    old, new = changed.committed, changed.rerun
    return [
        changed.file.removeprefix("results/"),
        changed.metric,
        changed.statistic or f"seed {changed.seed}",
        *("missing" if value is None else f"{value:.6g}" for value in (old, new)),
        "" if old is None or new is None else f"{new - old:+.2g}",
        f"{changed.tolerance:.2g}",
        "yes" if changed.within else "NO",
    ]


def _departure(each: Departure) -> str:
    where = "at" if each.exact else f"after step {each.agrees_until or 0}, by"
    old, new = each.committed_loss, each.rerun_loss
    losses = "" if None in (old, new) or old == new else f" (train/loss {old}, now {new})"
    return f"Seed {each.seed}: the history first departs {where} step {each.step}{losses}."


def append_summary(path: Path, blocks: Sequence[Block]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(as_markdown(blocks) + "\n\n")
