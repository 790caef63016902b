"""Scores a run's stored weights into a scratch folder, for `expcore verify --quick`."""

import sys
from functools import partial
from pathlib import Path

from expcore.launch.process import import_torch
from expcore.pipeline.scripts import run_stage_script
from expcore.plan.graph import parent_runs
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, RunId
from expcore.runs.metadata import Provenance
from expcore.util.records import write_json

MACHINE = "machine.json"


def rescore(output: Path, run: RunId) -> None:
    """Score the weights without checking the run's plan, since the params were fitted to this machine."""
    project = Project.here(run.variant)
    params, trained = project.params, run.train_folder
    parents = {name: parent.train_folder for name, parent in parent_runs(project, run.seed, EVALUATE).items()}
    import_torch(Provenance.read(trained).environment["threads"], params.train)
    from expcore.evaluation.outputs import write_evaluation
    from expcore.launch.gpus import claim_device
    from expcore.runs.provenance import environment, kernels_in_use
    from expcore.util.ranks import Ranks

    with claim_device(params, Ranks()) as device:
        write_evaluation(trained, output, params, device, parents)
        write_json(
            output / MACHINE, {"environment": environment(device, 1), "kernels": kernels_in_use(device)}
        )


if __name__ == "__main__":
    run_stage_script(EVALUATE, RunId.parse(sys.argv[1]), partial(rescore, Path(sys.argv[2])))
