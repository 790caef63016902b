"""Has a run's weights evaluated into its attempt, by this process or by several."""

import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expcore.config.schema import Params
from expcore.launch.process import import_torch, usable_cores
from expcore.launch.torchrun import EvaluationOrder, evaluate_with_torchrun
from expcore.pipeline import rank
from expcore.pipeline.evaluating import evaluate_in_process
from expcore.plan import chain
from expcore.plan.attempts import EVALUATED, PROGRESS, START, PlannedRun
from expcore.plan.parents import changed_parent, link_parents
from expcore.plan.project import state_folder
from expcore.plan.run_id import EVALUATE, RunId
from expcore.runs.metadata import Provenance
from expcore.util.atomic import keep_out_of_git, remove, writing
from expcore.util.locks import supports_flock
from expcore.util.records import read_json, write_json

log = logging.getLogger("expcore")

_FEWEST_PROCESSES = 4  # Allow at least four processes on any CPU.


def evaluate_attempt(run: PlannedRun, *, deliver: bool, ahead: bool, batches: int | None) -> None:
    """Evaluate a run, unless its attempt has that evaluation already. Call this with the attempt held.

    To `deliver` is to score the weights in runs/, which DVC has recorded, and to link the result beside them.
    `ahead` says that this process has not run the evaluate stage's script.
    """
    root, attempt = run.project.root, run.attempt
    trained = attempt.folder if attempt.finished and not deliver else root / run.id.train_folder
    if not has_evaluation(run, trained):
        began = time.monotonic()
        _evaluate(run, trained, ahead, batches)
        if batches is None:
            keep_out_of_git(root / ".expcore")
            write_json(_time_file(root, run.id), time.monotonic() - began, sync=False)
    if deliver:
        attempt.deliver_evaluation(root / run.id.eval_folder)


def has_evaluation(run: PlannedRun, trained: Path) -> bool:
    """Tell whether the attempt has an evaluation of the weights in `trained`, with the current inputs."""
    plan, weights = chain.evaluation_plan(run.inputs), run.inputs.require_trained(trained).weights
    expected = chain.expected_evaluation(plan, run.inputs.plan.fingerprint, weights or "")
    if chain.evaluation_mismatches(folder := run.attempt.folder / EVALUATED, expected):
        return False
    used = chain.EvaluationRecord.read(folder).parents or {}
    return run.parents is not None or changed_parent(run.inputs, run.id.seed, EVALUATE, used) is None


def last_seconds(root: Path, run: RunId) -> float | None:
    """Return how long the run's last evaluation in this workspace took. Its record has no time."""
    return float(read_json(path)) if (path := _time_file(root, run)).exists() else None


def log_metrics(folder: Path) -> None:
    for split, metrics in read_json(folder / chain.METRICS).items():
        values = (f"{name} {math.nan if value is None else value:.4g}" for name, value in metrics.items())
        log.info("%s: %s", split, ", ".join(values))


def _time_file(root: Path, run: RunId) -> Path:
    return root / ".expcore/evaluation-seconds" / f"{run}.json"


def _evaluate(run: PlannedRun, trained: Path, ahead: bool, batches: int | None) -> None:
    output, environment = run.attempt.folder / EVALUATED, Provenance.read(trained).environment
    with writing(output):
        remove(output)
        output.mkdir(parents=True)
    parents = link_parents(run, EVALUATE, run.attempt.folder / START)
    order = EvaluationOrder(
        trained=str(trained),
        parents={name: str(folder) for name, folder in parents.items()},
        batches=batches,
        ahead=ahead,
    )
    if (devices := _usable_devices(run.project.params, environment)) > 1 or _has_other_machines(run, devices):
        done = output / chain.EvaluationRecord.FILE
        evaluate_with_torchrun(run, rank.__name__, order, environment["threads"], devices, done)
    else:
        evaluate_in_process(run, order)
    with writing(output):
        remove(run.attempt.folder / PROGRESS)


def _usable_devices(params: Params, environment: Mapping[str, Any]) -> int:
    """Count how many of the run's processes this machine has room for. 0 rules torchrun out."""
    if params.train.processes == 1 or not supports_flock(state_folder()):
        return 0
    if params.train.device != "cpu":
        import_torch(environment["threads"], params.train)
        from expcore.devices import allowed_gpus, device_kind

        if device_kind(params.train.device) == "cuda":
            return min(params.train.processes, len(allowed_gpus(params.runtime.gpus)))
        if environment.get("device", "cpu") != "cpu":  # Each process would hold a model made for a GPU.
            return 0
    return min(params.train.processes, max(len(usable_cores()), _FEWEST_PROCESSES))


def _has_other_machines(run: PlannedRun, devices: int) -> bool:
    return devices > 0 and run.project.params.runtime.nodes > 1
