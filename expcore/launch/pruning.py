"""Has the first seed of a sweep's trial wait at each validation until the sweep has decided on it."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from expcore.plan.attempts import PlannedRun
from expcore.plan.trials import TRIAL, Report, Trial
from expcore.runs.stopping import Stopper
from expcore.util.records import write_json


def reporting_to_sweep(
    run: PlannedRun, stopper: Stopper
) -> Callable[[int, Mapping[str, float]], None] | None:
    """Return what to call at each validation. A pruned run then stops, as on a signal."""
    if TRIAL not in os.environ:
        return None
    folder = Path(os.environ[TRIAL])
    if (trial := Trial.read(folder)).number is None or trial.seeds[0] != run.id.seed:
        return None

    def report(step: int, metrics: Mapping[str, float]) -> None:
        content = Report(attempt=str(run.attempt.folder), step=step, metrics=dict(metrics))
        write_json(folder / Report.FILE, content.model_dump(), sync=False)
        while stopper.reason is None:
            trial = Trial.read(folder)
            if trial.state == "pruned":
                stopper.request("pruning")
            elif trial.validations and trial.validations[-1].step >= step:
                return
            time.sleep(0.005)

    return report
