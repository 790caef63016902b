"""How often verify calls another random draw of the shipped pipeline different, and a tenth of its rate."""

import random
from dataclasses import replace
from pathlib import Path

from benchmarks.measuring import target
from expcore.commands.verify.findings import Tolerances, changed_means
from expcore.results.summary import RECORD, SEEDS, Summary, parse_summary
from tests.harness import Workspace

_TRIALS = 5000


def draws(folder: Path, rounds: int) -> None:
    """Another device changes the dropout masks. Other seeds stand in for that, and change more."""

    def trained(name: str, seeds: range, rate: float) -> Summary:
        space = Workspace.create(folder / name, {"seeds": list(seeds), "optimizer.params.lr": rate})
        space.set({"runtime.verbosity": "warning", "train.device": "cpu"})
        space.stages()
        return parse_summary((space / SEEDS).read_bytes(), (space / RECORD).read_bytes(), name)

    def only(summary: Summary, seeds: list[int]) -> Summary:
        scores = {name: {seed: values[seed] for seed in seeds} for name, values in summary.scores.items()}
        return replace(summary, seeds=tuple(seeds), scores=scores)

    shipped, slow = trained("shipped", range(24), 0.005), trained("slow", range(100, 108), 0.0005)
    source, false_alarms, misses = random.Random(0), 0, 0
    for _ in range(_TRIALS):
        seeds = source.sample(shipped.seeds, 6)
        committed = only(shipped, seeds[:3])
        same, tenth = (
            changed_means(committed, rerun, Tolerances()) or []
            for rerun in (only(shipped, seeds[3:]), only(slow, source.sample(slow.seeds, 3)))
        )
        false_alarms += not all(each.within for each in same)
        misses += all(each.within for each in tenth)
    print("\nThree seeds against three, drawn from 24 runs and from 8 at a tenth of the learning rate")
    target("false alarms", false_alarms / _TRIALS, 0.02)
    target("misses", misses / _TRIALS, 0.05)
