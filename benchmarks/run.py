"""`make bench`: measures expcore beside its peers, on Linux. `ARGS="mlp start"` picks groups."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import clusters, draws, exploring, fashion, pipelines, scale, sharding, steps, study
from benchmarks.measuring import cost
from tests.harness import REPOSITORY, Workspace


def saving(folder: Path, rounds: int) -> None:
    (folder / "runs").mkdir()
    command = (sys.executable, "-m", "benchmarks.saving", str(rounds))
    print(cost(Workspace(folder / "runs"), *command, PYTHONPATH=str(REPOSITORY)).output)


GROUPS = {
    group.__name__: group
    for group in (
        *(steps.mlp, steps.dataset, steps.cnn, saving, pipelines.pipeline, pipelines.start),
        *(
            pipelines.code,
            pipelines.hashing,
            pipelines.parallel,
            study.study,
            study.growth,
            study.check,
            study.lengths,
            clusters.clusters,
            clusters.submitting,
            scale.scale,
            sharding.sharding,
            steps.memory,
            steps.portable,
            draws.draws,
            exploring.sweep,
            exploring.page,
            fashion.images,
        ),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.groups) - GROUPS.keys():
        parser.error(f"there is no group {min(unknown)}")
    for name in args.groups or GROUPS:
        with tempfile.TemporaryDirectory() as scratch:
            GROUPS[name](Path(scratch), args.rounds)
