"""`make false-positives`: counts how often a table, or `compare`, tells simulated equal methods apart.

Each method is right or wrong on each example, by a difficulty that all methods share, one of its own, the
luck of the seed and noise. The methods are equal on the population. Their scores are dealt into evaluation's
blocks, and then go through the code of `expcore table`.
"""

import sys
from dataclasses import dataclass, replace

import numpy as np

from expcore.evaluation.blocks import shuffled_units
from expcore.results.revisions import Result, Revision
from expcore.results.summary import NO_RECORD, SeedRecord, Summary
from expcore.results.table import make_grid

METRIC = "test/accuracy"


@dataclass(frozen=True)
class Scenario:
    seeds: int = 3
    units: int = 300
    group_size: int = 1
    methods: int = 2
    ease: float = 1.0
    own: float = 0.6
    """This is the spread of the difficulty that is a method's own."""
    luck: float = 0.05
    noise: float = 0.7
    same_seeds: bool = True


SCENARIOS = {
    "2 seeds": Scenario(seeds=2),
    "3 seeds": Scenario(),
    "10 seeds": Scenario(seeds=10),
    "other seeds": Scenario(seeds=5, same_seeds=False),
    "mostly seed noise": Scenario(luck=0.5, own=0.1),
    "no seed noise": Scenario(luck=0, noise=0),
    "few mistakes": Scenario(ease=2.7, units=100, luck=0, noise=0.05),
    "40 groups of 8": Scenario(seeds=5, units=40, group_size=8),
    "best of 6": Scenario(seeds=10, methods=6, noise=0.2),
}


def scores(random: np.random.RandomState, case: Scenario, gain: float = 0.0) -> list[np.ndarray]:
    """Returns each method's hits, with a row for each seed. The last method is better by `gain`."""
    shared, found = case.ease + random.normal(size=case.units), []
    for method in range(case.methods):
        ease = np.repeat(shared + case.own * random.normal(size=case.units), case.group_size)
        noise = case.luck * random.normal(size=(case.seeds, 1))
        noise = noise + case.noise * random.normal(size=(case.seeds, len(ease)))
        found.append((ease + noise + gain * (method == case.methods - 1) > 0).astype(float))
    return found


def result(
    name: str, hits: np.ndarray, case: Scenario, first_seed: int = 0, with_blocks: bool = True
) -> Result:
    blocks = shuffled_units(hits.shape[1], list(np.arange(hits.shape[1]) // case.group_size)) % 100
    sizes, runs = np.bincount(blocks), []
    for seed, row in enumerate(hits, first_seed):
        without = (row.sum() - np.bincount(blocks, row)) / (len(row) - sizes)
        text = " ".join(f"{each:.3g}" for each in (len(sizes) - 1) * (without.mean() - without))
        runs.append(SeedRecord(seed, "", 1, None, {}, (), (), blocks={METRIC: text} if with_blocks else {}))
    record = replace(NO_RECORD, goals={"accuracy": "max"}, params={"data.path": "data"}, runs=runs)
    means = {run.seed: float(row.mean()) for run, row in zip(runs, hits, strict=True)}
    return Result(Revision(name), Summary(tuple(means), {METRIC: means}, record))


def called_different(case: Scenario, trials: int, gain: float = 0.0, with_blocks: bool = True) -> float:
    """Returns the share of tables in which some method is marked as neither the best nor tied with it."""
    random, count = np.random.RandomState(0), 0
    for _ in range(trials):
        results = [
            result(f"m{index}", hits, case, 0 if case.same_seeds else 100 * index, with_blocks)
            for index, hits in enumerate(scores(random, case, gain))
        ]
        (cells,) = make_grid(results, ["data.path"], ["name"], [METRIC], []).rows.values()
        count += any(cell.mark is None for cell in cells)
    return count / trials


if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 4000
    print(f"{'':20} {'equal':>8} {'by the seeds alone':>20} {'with a gain of 0.5':>20}")
    for name, case in SCENARIOS.items():
        rates = (
            called_different(case, trials),
            called_different(case, trials // 4, with_blocks=False),
            called_different(case, trials // 4, gain=0.5),
        )
        print(f"{name:20} {rates[0]:8.1%} {rates[1]:20.1%} {rates[2]:20.1%}", flush=True)
