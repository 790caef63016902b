"""Trains or evaluates as one rank of a launch. torchrun starts this module in each of its processes."""

import faulthandler
import os
import platform
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from expcore.errors import Stopped, UserError
from expcore.launch.process import import_torch
from expcore.launch.torchrun import GRACE, STARTED, STOP, Launch, RankFailure
from expcore.pipeline.evaluating import evaluate_in_process
from expcore.pipeline.scripts import run_stage_script
from expcore.plan.attempts import Attempt, PlannedRun
from expcore.plan.inputs import Inputs
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, TRAIN, RunId
from expcore.runs.log import show_on_console
from expcore.runs.stopping import Stopper
from expcore.util.atomic import write_text
from expcore.util.secrets import safe_traceback


def serve(folder: Path, run_id: RunId) -> NoReturn:
    faulthandler.enable()
    launch, rank = Launch.read(folder), int(os.environ["RANK"])

    def watch_folder() -> str | None:
        if (folder / RankFailure.FILE).exists():
            time.sleep(GRACE / 2)
            os._exit(0)  # This rank is stuck in an exchange with the one that failed.
        with suppress(FileNotFoundError):
            return (folder / STOP).read_text()
        return None

    try:
        with Stopper(watches=[watch_folder]) as stopper:
            stopper.follow(os.getppid(), "torchrun")
            if launch.host == platform.node():
                stopper.follow(launch.pid, TRAIN.name)
            (folder / STARTED).touch()
            if launch.evaluation:
                stopper.add_watch(partial(_leave_if_asked, folder, stopper))
            _work(folder, launch, run_id, rank, stopper)
    except Exception as error:
        if not (launch.evaluation and (folder / STOP).exists()):  # A rank that has left breaks the exchanges.
            _report(folder, rank, error)
    # The launcher reports a failure once. After this exit code, torchrun adds no report of its own.
    sys.stdout.flush()
    os._exit(0)


def _leave_if_asked(folder: Path, stopper: Stopper) -> None:
    """End an evaluating rank at once, and tell the others. The next start has its saved progress."""
    if reason := stopper.reason:
        with suppress(UserError):
            if folder.exists():
                write_text(folder / STOP, reason, sync=False)
        os._exit(0)


def _work(folder: Path, launch: Launch, run_id: RunId, rank: int, stopper: Stopper) -> None:
    project = Project.here(run_id.variant)
    run = PlannedRun(run_id, project, Inputs(project), Attempt(Path(launch.attempt)))
    if launch.evaluation:
        run.inputs.require_trained(Path(launch.evaluation.trained))
    else:
        run.inputs.require(run.attempt.record.plan, "prepare-run")
    obstacle = import_torch(launch.threads, project.params.train)
    import torch
    import torch.distributed as dist

    from expcore.devices import device_kind
    from expcore.pipeline.training import train_in_process
    from expcore.util.ranks import SLOW_START, Ranks

    backend = "cpu:gloo,cuda:nccl" if device_kind(project.params.train.device) == "cuda" else "gloo"
    size = int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(str(folder / "store"), size)  # type: ignore[attr-defined]
    store.set_timeout(SLOW_START)
    store.set(f"started/{rank}", "")
    store.wait([f"started/{other}" for other in range(size)])
    timeout = SLOW_START if backend == "gloo" else None  # `Ranks` gives a GPU's run a patient gloo group.
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    if order := launch.evaluation:
        show_on_console("warning" if rank else project.params.runtime.verbosity)
        ranks = Ranks.current().hide()
        evaluate_in_process(run, order, ranks, launch.nodes)
        ranks.gather(None)
        return
    with suppress(Stopped):
        train_in_process(run, stopper, obstacle, launch.limit)
    dist.all_reduce(torch.zeros(1))  # A rank that left early would look dead to the rest.


def _report(folder: Path, rank: int, error: Exception) -> None:
    """Store this rank's failure if it is the first, since the other ranks then fail because of it."""
    mistake = isinstance(error, UserError)
    failure = RankFailure(rank=rank, mistake=mistake, text=str(error) if mistake else safe_traceback(error))
    try:
        (folder / "first-failure").mkdir()
        failure.write(folder)
    except FileExistsError:
        pass
    except (OSError, UserError):
        print(failure.text, file=sys.stderr)


if __name__ == "__main__":
    _folder = Path(sys.argv[1])
    _launch = Launch.read(_folder)
    run_stage_script(
        EVALUATE if _launch.evaluation else TRAIN, RunId.parse(_launch.run), partial(serve, _folder)
    )
