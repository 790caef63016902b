"""Runs a project's own stage script on behalf of a rank, a worker or a placeholder.

The scripts in stages/ belong to the user, who may set things up in them, so every process that trains or
evaluates goes through one. Where the script calls its stage, `dispatch` hands over to that process's entry.
"""

import os
import runpy
import sys
from collections.abc import Callable
from importlib import import_module

from expcore.errors import Stopped
from expcore.launch.handoff import HANDOFF, Handoff
from expcore.plan.run_id import TRAIN, RunId, Stage

Entry = Callable[[Stage, RunId], None]

_entry: Entry | None = None


def run_stage_script(stage: Stage, run: RunId, entry: Entry) -> None:
    """Run the script as `python -m` would, with `entry` in place of the stage's own work."""
    global _entry
    _entry, sys.argv[1:] = entry, run.stage_arguments()
    sys.orig_argv = [sys.executable, "-m", stage.module, *sys.argv[1:]]
    runpy.run_module(stage.module, run_name="__main__", alter_sys=True)


def dispatch(stage: Stage, run: RunId, work: Callable[[RunId], None]) -> None:
    if _entry is not None:
        _entry(stage, run)
    elif HANDOFF in os.environ:  # DVC starts a placeholder from dvc.yaml, so only this can mark it.
        if stage == TRAIN and (handoff := Handoff.from_environment()).takes_requests:
            handoff.request(run)
            raise Stopped(f"Run {run} is not trained yet.")
        import_module("expcore.launch.placeholder").main(stage, run)
    else:
        work(run)
