"""`expcore repro -j N`: trains the stale seeds side by side, between two passes of `dvc repro`.

Several `dvc repro` at once lose seeds to DVC's lock, and only a real pass tells a stale stage from one
that the run cache restores. So the first pass only notes the seeds, and the second only collects them.
"""

import logging
import os
import queue
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from expcore.errors import EXIT_STOPPED, Stopped, listing
from expcore.pipeline.process import DEFER, HOLD, environment_with, stage_command, usable_cores
from expcore.pipeline.project import Project
from expcore.runs.stopping import Stopper

log = logging.getLogger("expcore")

_DVC_REPRO = [sys.executable, "-m", "dvc", "repro", "--keep-going"]
# Not DVC's own, about the stages that the first pass fails on purpose.
_PREPARES_WARNING = re.compile(r"WARNING: (?!failed to run|Stages? .* skipped)")


def reproduce(jobs: int) -> int:
    """Returns the exit code."""
    project = Project.here()
    with tempfile.TemporaryDirectory() as scratch:
        noted = Path(scratch) / "seeds"
        env = environment_with(**{DEFER: str(noted)})
        first = subprocess.run(
            [*_DVC_REPRO, "train-wrapper"],
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        seeds = [int(line) for line in noted.read_text().split()] if noted.exists() else []
        lines = first.stdout.decode(errors="replace").splitlines(keepends=True)
        if first.returncode and not seeds:
            sys.stderr.writelines(lines)
            return first.returncode
        sys.stderr.writelines(line for line in lines if _PREPARES_WARNING.match(line))
        codes = _side_by_side(project, seeds, min(jobs, len(seeds))) if seeds else {}
        last = subprocess.run(_DVC_REPRO, env=env, check=False)
    if failed := {seed: code for seed, code in codes.items() if code}:
        log.error(
            "Not finished: seed %s. The others are recorded. `expcore attempts` says why.",
            listing(failed, 20),
        )
    return min(failed.values(), default=last.returncode)


def _side_by_side(project: Project, seeds: list[int], jobs: int) -> dict[int, int]:
    log.info("Training seeds %s, %d at a time.", listing(seeds, 20), jobs)
    slots: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    for cores in _share_cores(project, jobs):
        slots.put(cores)
    running: set[subprocess.Popen[bytes]] = set()

    def work(seed: int) -> int:
        cores = slots.get()
        try:
            code = EXIT_STOPPED if stopper.reason else _run_stage("train_wrapper", seed, cores, running)
            if code == 0 and not stopper.reason:
                _run_stage("evaluate", seed, cores, running)  # if this fails, DVC runs it again and reports
            return code if code >= 0 else 1
        finally:
            slots.put(cores)

    with Stopper() as stopper, ThreadPoolExecutor(jobs) as pool:
        futures = {seed: pool.submit(work, seed) for seed in seeds}
        try:
            while not all(future.done() for future in futures.values()):
                for process in list(running) if stopper.reason else ():
                    process.terminate()
                time.sleep(0.05)
        finally:
            for process in list(running):
                process.kill()
        if stopper.reason:
            raise Stopped(f"Stopped by {stopper.reason}, with each seed's work saved.")
    return {seed: future.result() for seed, future in futures.items()}


def _share_cores(project: Project, jobs: int) -> list[list[int]]:
    """Each job's own cores, or none where confining it would crowd it or change what `auto` counts."""
    train, cores = project.params.train, usable_cores()
    each = len(cores) // jobs
    if train.threads == "auto" or each < train.threads * train.processes:
        return [[]] * jobs
    return [cores[job * each : (job + 1) * each] for job in range(jobs)]


def _run_stage(stage: str, seed: int, cores: list[int], running: set[subprocess.Popen[bytes]]) -> int:
    # With DVC_STAGE set, a stage saves and stops when its parent dies.
    env = environment_with(**{HOLD: "1"}, DVC_STAGE=f"{stage.replace('_', '-')}@{seed}")
    with subprocess.Popen(
        stage_command(stage, seed),
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        running.add(process)
        if cores and hasattr(os, "sched_setaffinity"):
            with suppress(OSError):
                os.sched_setaffinity(process.pid, cores)
        for line in process.stdout or ():
            with suppress(OSError):
                sys.stderr.write(f"[seed {seed}] {line.decode(errors='replace')}")
                sys.stderr.flush()
    running.discard(process)
    return process.returncode
