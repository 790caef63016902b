"""`expcore repro -j N` trains the stale runs side by side, while one `dvc repro` records them.

Several `dvc repro` at once lose runs to DVC's lock, and only a real pass tells a stale stage from one that
the run cache restores. So in a first pass, the placeholders only request their runs. In the second, each
waits for its worker and collects the outputs, so DVC caches one run while others train. That pass ends at
the first stage that fails, so a stop leaves no DVC behind. After a failure, a third records what it can.
"""

import logging
import queue
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from subprocess import PIPE, STDOUT

from expcore.config.variants import BASE
from expcore.dvc.internals import DVC
from expcore.dvc.repair import repair_damage
from expcore.errors import EXIT_STOPPED, Stopped, UserError, listing
from expcore.launch.handoff import Handoff, new_handoff
from expcore.launch.jobs import JobSlot, forked_variants, start_fork_server
from expcore.launch.process import environment_with, usable_cores
from expcore.plan.attempts import all_attempts
from expcore.plan.declaring import declare_inputs
from expcore.plan.digests import digests
from expcore.plan.health import edits_hidden_from_dvc, stage_with_own_command
from expcore.plan.inputs import Inputs, read_plan
from expcore.plan.project import Project, state_folder
from expcore.plan.run_id import EVALUATE, PLAN, TRAIN, RunId, Stage
from expcore.runs.stopping import Stopper
from expcore.util.atomic import keep_out_of_git

log = logging.getLogger("expcore")

_KEEP_GOING = [*DVC, "repro", "--keep-going"]


def _relay(run: RunId, lines: Iterable[bytes]) -> None:
    for line in lines:
        with suppress(OSError):
            sys.stderr.write(f"[run {run}] {line.decode(errors='replace')}")
            sys.stderr.flush()


def reproduce(jobs: int) -> int:
    """Tell DVC of each input, reproduce the pipeline, and return the exit code."""
    project = Project.here()
    if forked := forked_variants(project):
        start_fork_server()
    _declare_inputs(project)
    while True:
        project, began = Project.here(), time.time()
        with suppress(UserError):  # DVC and the stages name what is wrong with dvc.yaml.
            _show_changes_to_dvc(project)
        if stage := stage_with_own_command(project):
            log.info("dvc.yaml gives %s a command of your own, so DVC runs the runs one by one.", stage)
            code = subprocess.run(_KEEP_GOING, env=environment_with()).returncode
        else:
            code = _reproduce(project, jobs, forked)
        # A run finds out only as it goes that it reads another file.
        if code in (0, EXIT_STOPPED) or not _declare_inputs(project):
            return code
        if any(each.has_work and each.has_notes and each.updated > began for each in all_attempts()):
            log.info("Run `expcore adopt` to keep the work so far, and then `expcore repro`.")
            return code


def _declare_inputs(project: Project) -> bool:
    """Add the lines that dvc.yaml lacks, and return whether there were any."""
    with suppress(UserError):  # prepare-run reports it.
        if added := declare_inputs(project):
            log.info("%s", "\n".join(added))
            return True
    return False


def _show_changes_to_dvc(project: Project) -> None:
    """Make DVC see an edit that kept a file's size and time, and any other change that outdates a plan."""
    digests(project.root, edits_hidden_from_dvc(project))  # This touches them.
    for each in project.configurations:
        plan = read_plan(project.root, each.variant)
        if plan and plan.fingerprint != Inputs(each).plan.fingerprint:
            (project.root / PLAN).unlink(missing_ok=True)


def _reproduce(project: Project, jobs: int, forked: set[str]) -> int:
    with new_handoff(keep_out_of_git(state_folder())) as handoff:
        env = environment_with(**handoff.variables())
        first = _request_stale_runs(project, env)
        if first.returncode and not handoff.requested() and (repaired := repair_damage(project.root)):
            log.warning("%s", " ".join(repaired))
            first = _request_stale_runs(project, env)
        handoff.end_requests()
        runs = handoff.requested()
        if first.returncode and not runs:
            sys.stderr.write(first.stdout.decode(errors="replace"))
            return first.returncode
        for warning in handoff.lines("warnings"):
            log.warning("%s", warning)
        for note in handoff.lines("notes"):
            log.info("%s", note)
        failed: dict[RunId, int] = {}
        recorded = False
        if runs:
            slots = [JobSlot(cores, forked, _relay) for cores in _share_cores(project, runs, jobs)]
            failed, recorded = _train_and_record(slots, handoff, runs)
        code = 0 if recorded else subprocess.run(_KEEP_GOING, env=env).returncode
    if failed:
        names = listing([str(run) for run in runs if run in failed], 20)
        log.error("Not finished: seed %s. No other seed's work is lost. `expcore attempts` says why.", names)
    return min(failed.values(), default=code)


def _request_stale_runs(project: Project, env: dict[str, str]) -> subprocess.CompletedProcess[bytes]:
    targets = [TRAIN.name, TRAIN.variant_name] if project.params.variants else [TRAIN.name]
    return subprocess.run([*_KEEP_GOING, *targets], env=env, stdout=PIPE, stderr=STDOUT)


def _train_and_record(
    slots: list[JobSlot], handoff: Handoff, runs: list[RunId]
) -> tuple[dict[RunId, int], bool]:
    """Return the exit code of each run that failed, and whether DVC has recorded the whole pipeline."""
    for run in runs:
        handoff.mark_pending(TRAIN, run)
        handoff.mark_pending(EVALUATE, run)
    # DVC starts before the stopper, so that it goes on ignoring the signals that the batch script ignores.
    with subprocess.Popen([*DVC, "repro"], env=environment_with(**handoff.variables())) as dvc:
        try:
            with Stopper() as stopper:
                # Until a placeholder waits, DVC may rerun a stage that writes what training reads.
                while not (handoff.awaited() or dvc.poll() is not None or stopper.reason):
                    time.sleep(0.02)
                failed = _run_workers(slots, handoff, runs, stopper)
                if stopper.reason:
                    raise Stopped(f"Stopped by {stopper.reason}, with each seed's work saved.")
        except BaseException:
            handoff.close()  # A signal could catch DVC with dvc.lock half written, so it gets none.
            raise
    return failed, dvc.returncode == 0


def _run_workers(
    slots: list[JobSlot], handoff: Handoff, runs: list[RunId], stopper: Stopper
) -> dict[RunId, int]:
    """The jobs start in the order in which DVC records them, so that it records one while others run."""
    log.info("Training seeds %s (%d at a time).", listing([str(run) for run in runs], 20), len(slots))
    idle: queue.SimpleQueue[JobSlot] = queue.SimpleQueue()
    for slot in slots:
        idle.put(slot)

    ready: queue.PriorityQueue[tuple[bool, bool, int]] = queue.PriorityQueue()

    def submit(stage: Stage, run: RunId) -> Future[tuple[Stage, RunId, int]]:
        ready.put((run.variant != BASE, stage == EVALUATE, runs.index(run)))
        return pool.submit(work_on_next)

    def work_on_next() -> tuple[Stage, RunId, int]:
        _, evaluates, position = ready.get()
        stage, run, slot = EVALUATE if evaluates else TRAIN, runs[position], idle.get()
        try:
            return stage, run, EXIT_STOPPED if stopper.reason else slot.run(stage, run)
        finally:
            idle.put(slot)

    failed = {}
    with ThreadPoolExecutor(len(slots)) as pool:
        pending = {submit(TRAIN, run) for run in runs}
        try:
            while pending:
                if stopper.reason:
                    handoff.close()
                    for slot in slots:
                        slot.signal(kill=False)
                for future in wait(pending, 0.05, FIRST_COMPLETED).done:
                    pending.remove(future)
                    stage, run, code = future.result()
                    if stage == TRAIN and code == 0:
                        pending.add(submit(EVALUATE, run))
                    elif stage == TRAIN:  # DVC runs a failed evaluation again, and reports it.
                        failed[run] = code
                        handoff.mark_done(EVALUATE, run)
                    handoff.mark_done(stage, run)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            while not all(future.done() for future in pending):
                for slot in slots:
                    slot.signal(kill=True)
                time.sleep(0.05)
    return failed


def _share_cores(project: Project, runs: list[RunId], jobs: int) -> list[list[int]]:
    """Give each job its own cores, or none where confining it would crowd it or change what `auto` counts."""
    jobs, cores, variants = min(jobs, len(runs)), usable_cores(), {run.variant for run in runs}
    each = len(cores) // jobs
    trains = [one.params.train for one in project.configurations if one.variant in variants]
    if any(train.threads == "auto" or each < train.threads * train.processes for train in trains):
        return [[]] * jobs
    return [cores[job * each : (job + 1) * each] for job in range(jobs)]
