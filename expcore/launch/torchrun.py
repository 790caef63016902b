"""Runs a stage on several processes through torchrun. They meet in a folder, which machines can share.

The launcher is the process that has locked the attempt. It leaves STOP in the folder to end the ranks.
"""

import logging
import os
import platform
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from expcore.dvc.internals import EXPERIMENT, ROOT, main_root
from expcore.errors import ChildFailed, Stopped, UserError
from expcore.launch.process import environment_with
from expcore.plan.attempts import PlannedRun
from expcore.plan.project import state_folder
from expcore.runs.folder import record_failure
from expcore.runs.metadata import RunStatus
from expcore.runs.stopping import StepLimit, Stopper
from expcore.util.atomic import remove, write_text
from expcore.util.locks import supports_flock
from expcore.util.processes import is_alive, kill_trees
from expcore.util.records import Record, RecordFile

log = logging.getLogger("expcore")

STOP, STARTED = "stop", "started"
GRACE = 5  # The other ranks get this many seconds after one has failed.
_HEARTBEAT = 0.2
_JOIN_SECONDS = 24 * 3600  # By default, torchrun gives the other machines ten minutes.
_OFFER_SECONDS = 10  # Outside a cluster's job, an evaluation waits this long for the other machines.


class EvaluationOrder(Record):
    """Tells the ranks which weights to evaluate."""

    trained: str
    parents: dict[str, str]
    batches: int | None
    ahead: bool
    """Whether the launcher has not run the evaluate stage's script."""


class Launch(RecordFile):
    """Tells each machine and rank what to do. The launcher touches its file for as long as it lives."""

    FILE = "launch.json"
    module: str
    """The module that each rank runs."""
    run: str
    limit: StepLimit | None
    workspace: str
    attempt: str
    threads: int
    nodes: int
    per_node: int
    host: str
    pid: int
    environment: dict[str, str]
    job: str | None = None
    """The SLURM job whose other nodes are to join."""
    evaluation: EvaluationOrder | None = None
    """What to evaluate. Without it, the ranks train."""


class RankFailure(RecordFile):
    FILE = "failure.json"
    rank: int
    mistake: bool
    text: str


def train_with_torchrun(run: PlannedRun, stopper: Stopper, module: str, limit: StepLimit | None) -> None:
    """Run `module` as each rank. Return if the attempt finished, and otherwise raise what ended it."""
    params, attempt = run.project.params, run.attempt
    if not supports_flock(state_folder()):
        raise UserError(
            f"train.processes is {params.train.processes}, but {state_folder()} is on a file system without "
            "flock, which torchrun needs. Set EXPCORE_STATE_DIR to a folder on a disk with flock, or set "
            "train.processes to 1."
        )
    nodes = params.runtime.nodes
    launch = _launch(run, module, attempt.record.threads, nodes, params.train.processes // nodes, limit=limit)
    if nodes > 1 and not run.project.base.frozen_from:
        log.info(
            "Waiting for %d more machines. On each, run `expcore join` in the project's folder.", nodes - 1
        )
    with _announced(launch) as folder:
        code, failure = _run_agent(folder, launch, stopper, heartbeat=True), RankFailure.find(folder)
    status = RunStatus.read(attempt.folder)
    if status.status == "finished":
        return
    if failure is None and (status.status == "stopped" or stopper.reason):
        raise Stopped(status.error or f"Stopped by {stopper.reason} before the first step.")
    error = _error("A training process", code, failure)
    record_failure(attempt.folder, error)
    raise error


def evaluate_with_torchrun(
    run: PlannedRun, module: str, order: EvaluationOrder, threads: int, devices: int, done: Path
) -> None:
    """Run `module` as each rank, on at most `devices` here. Raise unless the ranks have written `done`.

    A finished run may be evaluated anywhere, so this does without any other machines that do not come.
    """
    processes, nodes = run.project.params.train.processes, run.project.params.runtime.nodes
    shapes = [(nodes, processes // nodes)] * (nodes > 1 and devices >= processes // nodes) + [(1, devices)]
    with Stopper() as stopper:
        for machines, per_node in shapes:
            launch = _launch(run, module, threads, machines, per_node, evaluation=order)
            with _announced(launch) as folder:
                if machines > 1 and not (run.project.base.frozen_from or _is_joined(folder, launch)):
                    log.info("The other machines have not joined, so this one evaluates run %s.", run.id)
                    continue
                code, failure = _run_agent(folder, launch, stopper, heartbeat=True), RankFailure.find(folder)
                # After a rank's death, torchrun sends the others a signal that no user sent.
                reason = stopper.reason or (
                    not code and (folder / STOP).exists() and (folder / STOP).read_text()
                )
                break
    if not done.exists():
        if failure is None and reason:
            raise Stopped(f"Stopped by {reason} during the evaluation of run {run.id}.")
        raise _error("An evaluating process", code, failure)


def _launch(
    run: PlannedRun,
    module: str,
    threads: int,
    nodes: int,
    per_node: int,
    limit: StepLimit | None = None,
    evaluation: EvaluationOrder | None = None,
) -> Launch:
    return Launch(
        module=module,
        run=str(run.id),
        limit=limit,
        workspace=str(run.project.root),
        attempt=str(run.attempt.folder),
        threads=threads,
        nodes=nodes,
        per_node=per_node,
        host=platform.node(),
        pid=os.getpid(),
        environment={name: os.environ[name] for name in (ROOT, EXPERIMENT) if name in os.environ},
        job=os.environ.get("SLURM_JOB_ID"),
        evaluation=evaluation,
    )


@contextmanager
def _announced(launch: Launch) -> Iterator[Path]:
    """Write a launch into a new folder for the length of the block."""
    launch.write(folder := state_folder() / "launches" / uuid.uuid4().hex[:12])
    try:
        yield folder
    finally:
        with suppress(OSError):
            remove(folder)


def _is_joined(folder: Path, launch: Launch) -> bool:
    """Wait briefly for the other machines, and tell whether all have come."""
    deadline = time.monotonic() + _OFFER_SECONDS
    while not (folder / f"node-{launch.nodes - 1}").exists():
        if time.monotonic() > deadline:
            return False
        (folder / Launch.FILE).touch()
        time.sleep(_HEARTBEAT / 2)
    return True


def _error(who: str, code: int, failure: RankFailure | None) -> Exception:
    if failure is not None and failure.mistake:
        return UserError(failure.text)
    died = f"{who} died, and torchrun ended with {code}: see its report above.\n" if code else ""
    return ChildFailed(died + (f"Rank {failure.rank} failed:\n{failure.text}" if failure else ""))


def join(wait: float, until: Callable[[], bool] = lambda: False) -> int:
    """Join each launch that needs a machine, until none has come for `wait` seconds. Return their count.

    Within a SLURM job, it joins only that job's.
    """
    seen: dict[Path, int] = {}
    served: set[Path] = set()
    deadline, top, job = time.monotonic() + wait, main_root(Path.cwd()), os.environ.get("SLURM_JOB_ID")
    with Stopper() as stopper:
        while stopper.reason is None and time.monotonic() < deadline and not until():
            for path in sorted(set((state_folder() / "launches").glob(f"*/{Launch.FILE}")) - served):
                try:
                    beat, launch = path.stat().st_mtime_ns, Launch.read(path.parent)
                except (OSError, UserError):
                    continue
                # A killed launcher's file stays, but is touched no more. Projects may share the folder.
                is_own = launch.job == job if job else Path(launch.workspace).is_relative_to(top)
                if seen.setdefault(path, beat) != beat and is_own and _claim_node(path.parent, launch):
                    work = "evaluation" if launch.evaluation else "training"
                    log.info("Joining the %s of run %s.", work, launch.run)
                    served.add(path)
                    _run_agent(path.parent, launch, stopper, heartbeat=False)
                    deadline = time.monotonic() + wait
            time.sleep(_HEARTBEAT)
    return len(served)


def _claim_node(folder: Path, launch: Launch) -> bool:
    for node in range(1, launch.nodes):
        with suppress(OSError):
            (folder / f"node-{node}").mkdir()
            return True
    return False


def _run_agent(folder: Path, launch: Launch, stopper: Stopper, *, heartbeat: bool) -> int:
    """Run this machine's torchrun to its end, and leave none of its processes behind."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={launch.nodes}"]
    command += [f"--nproc-per-node={launch.per_node}", "--max-restarts=0", "--rdzv-backend=c10d"]
    command += [f"--rdzv-id={folder.name}", f"--rdzv-endpoint={folder / 'rendezvous'}"]
    # The ranks meet through files too, so torchrun needs neither a server nor this machine's address.
    command += [
        f"--rdzv-conf=store_type=file,last_call_timeout=1,join_timeout={_JOIN_SECONDS}",
        "--local-addr=127.0.0.1",
        "--no-python",
    ]
    env = environment_with(**launch.environment, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    env |= {"OMP_NUM_THREADS": str(launch.threads)}
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    if launch.nodes == 1 and loopback:
        env = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **env}
    command += [sys.executable, "-m", launch.module, str(folder)]
    # Ctrl-C must not reach torchrun, which would give the ranks only 30 seconds to save.
    agent = psutil.Popen(
        command, cwd=launch.workspace, env=env, stdin=subprocess.DEVNULL, start_new_session=True
    )
    family: set[psutil.Process] = set()
    deadline = float("inf")
    try:
        while (agent.poll() is None or any(map(is_alive, family))) and time.monotonic() < deadline:
            with suppress(psutil.Error):
                family |= set(agent.children())
            with suppress(OSError, UserError):
                if heartbeat:
                    (folder / Launch.FILE).touch()
                if stopper.reason and not (folder / STOP).exists():
                    write_text(folder / STOP, stopper.reason, sync=False)
            if stopper.reason and not family and not (folder / STARTED).exists():
                break
            if (folder / RankFailure.FILE).exists() or not folder.exists():
                deadline = min(deadline, time.monotonic() + GRACE)
            time.sleep(_HEARTBEAT / 2)
        return agent.poll() or 0
    finally:
        kill_trees(agent, *family)
        agent.wait()
