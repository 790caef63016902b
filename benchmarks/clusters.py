"""A study on SLURM and on Dask against `expcore repro -j 2`, and the cost of submitting a large one."""

import os
import shutil
from functools import partial
from pathlib import Path

from benchmarks.measuring import cost, interleaved, ratio, show, target
from benchmarks.pipelines import seconds
from benchmarks.study import tiny_study
from tests import zoo
from tests.clusters import dask_cluster, results, slurm_cluster
from tests.harness import Workspace

SLURM = {"target": "expcore.executors.Slurm", "params": {"memory": "2G"}}
_COMMANDS = ("sbatch", "squeue")


def clusters(folder: Path, rounds: int) -> None:
    """Time six runs of 20 s, two of which wait for another. Their steps sleep, so the daemons get a core."""
    variants = {name: {"optimizer": {"params": {"lr": lr}}} for name, lr in (("a", 0.01), ("b", 0.02))}
    variants["b"]["train"] = {"init": {"from": "base"}}
    settings = {**zoo.PROJECT, "seeds": [0, 1], "task.params.pause": 20 / 18, "variants": variants}
    outcomes = []

    def study(executor: object, env: dict[str, str] | None = None) -> float:
        space = Workspace.create(folder / "study", {**settings, "runtime.executor": executor})
        space.env = env or space.env
        taken = seconds(space, "expcore", "repro", "-j", "2")
        outcomes.append(results(space))
        assert outcomes[-1] == outcomes[0], "the results differ"
        shutil.rmtree(space.root)
        return taken

    with slurm_cluster() as slurm, dask_cluster(folder) as dask:
        contenders = {
            "expcore repro -j 2": partial(study, None),
            "Dask": partial(study, {"target": "expcore.executors.Dask", "params": {"address": dask.address}}),
            "SLURM": partial(study, SLURM, slurm.env),
        }
        show("Six runs of 20 s, two at a time", "s", samples := interleaved(contenders, max(1, rounds // 3)))
    target("Dask over -j 2", ratio(samples, "Dask", "expcore repro -j 2"), 1.25)
    target("SLURM over -j 2", ratio(samples, "SLURM", "expcore repro -j 2"), 1.4)


def submitting(folder: Path, rounds: int) -> None:
    """Time `expcore repro --detach` on new studies, whose jobs are held, and count its calls to SLURM."""
    with slurm_cluster("MaxJobCount=30000\n") as slurm:
        calls, shims = folder / "calls", folder / "shims"
        shims.mkdir()
        for name in _COMMANDS:
            (shims / name).write_text(
                f'#!/bin/sh\necho {name} >> "{calls}"\nexec {shutil.which(name)} "$@"\n'
            )
            (shims / name).chmod(0o755)
        print("\nexpcore repro --detach, with five seeds")
        for runs in (2000, 10_000) if rounds >= 5 else (2000,):
            space = tiny_study(folder / str(runs), runs)
            space.set({"runtime.executor": {**SLURM, "params": {"options": {"hold": True}}}})
            space.env = slurm.env | {"PATH": f"{shims}{os.pathsep}{slurm.env['PATH']}"}
            for what in ("submits", "attaches to"):
                calls.write_text("")
                taken = cost(space, "expcore", "repro", "--detach")
                counts = ", ".join(f"{calls.read_text().split().count(name)} {name}" for name in _COMMANDS)
                print(
                    f"  {what} {runs:,} runs in {taken.seconds:.0f} s and {taken.megabytes:.0f} MB: {counts}"
                )
                if (runs, what) == (2000, "submits"):
                    target("seconds to submit 2,000", taken.seconds, 60)
            assert len(space.run("squeue", "--noheader", "--array").stdout.splitlines()) == runs
            space.expcore("cancel")
