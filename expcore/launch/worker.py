"""Each job of `expcore repro` or a sweep enters here. It works beside DVC, and into the attempt."""

import atexit
import multiprocessing
import os
import sys
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from expcore.dvc.internals import STAGE
from expcore.launch.process import environment_with
from expcore.launch.stage_script import run_stage_script
from expcore.pipeline.evaluate import evaluate_attempt
from expcore.pipeline.train_attempt import complete_attempt, holding_attempt, starting
from expcore.plan.run_id import EVALUATE, TRAIN, RunId, Stage
from expcore.runs.stopping import exit_after, watch_process


def worker_environment(stage: Stage, run_id: RunId) -> dict[str, str]:
    return environment_with(**{STAGE: run_id.stage_name(stage)})


def work(parent: int, stage: Stage, run_id: RunId) -> None:
    watches = [watch_process(psutil.Process(parent), "the command that started it")]
    if stage == EVALUATE:
        exit_after(watches)
        evaluate_attempt(run_id)
    else:
        with starting(run_id, watches) as (run, stopper), holding_attempt(run, stopper):
            complete_attempt(run, stopper)


def work_forked(
    parent: int,
    stage: Stage,
    run_id: RunId,
    variables: dict[str, str],
    output: Connection,
    report: Connection,
) -> None:
    """Work in a child of the fork server. `report` gets None as the work begins, and then the exit code.

    torch is already imported here. A stage script that changes the environment or the import path may do so
    for torch's sake, so then, or if the script fails, this reports nothing and a new process does the work.
    """
    os.setsid()
    os.environ.update(worker_environment(stage, run_id) | variables)
    sys.path.insert(0, str(Path.cwd()))
    multiprocessing.set_start_method(None, force=True)  # Data workers start as they do in any other stage.
    settings, began = (dict(os.environ), list(sys.path)), False

    def entry(stage: Stage, run_id: RunId) -> None:
        nonlocal began
        if (dict(os.environ), sys.path) != settings:
            os._exit(0)
        _redirect_output(output.fileno())
        output.close()
        report.send(None)
        began = True
        work(parent, stage, run_id)

    _redirect_output(os.open(os.devnull, os.O_WRONLY))
    code: object = 0
    try:
        run_stage_script(stage, run_id, entry)
    except SystemExit as end:
        code = end.code or 0
    atexit._run_exitfuncs()  # multiprocessing ends its children without these.
    if began:
        with suppress(OSError):
            report.send(code if isinstance(code, int) else 1)


def _redirect_output(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


if __name__ == "__main__":
    _stage = TRAIN if sys.argv[2] == TRAIN.name else EVALUATE
    run_stage_script(_stage, RunId.parse(sys.argv[3]), partial(work, int(sys.argv[1])))
