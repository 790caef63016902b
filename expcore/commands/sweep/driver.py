"""Starts or continues a sweep, and reports its trials and its winner."""

import logging
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from os import getpid
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from expcore.commands.sweep import snapshot
from expcore.commands.sweep.spec import SweepFile, overrides, read_sweep_file, sweep_name, with_real_ranges
from expcore.config.params import override_traps
from expcore.config.yaml12 import read_yaml
from expcore.dvc.internals import experiment_refs
from expcore.errors import EXIT_MISTAKE, ChildFailed, Stopped, UserError, listing
from expcore.launch.slurm_queue import end_trials
from expcore.pipeline.scripts import only_dvc_runs
from expcore.plan.health import wrong_release
from expcore.plan.project import Project, state_folder
from expcore.plan.run_id import EVALUATE, TRAIN
from expcore.plan.trials import Sweep, SweepRecord, Trial
from expcore.results.compare import compare_named
from expcore.results.revisions import resolve
from expcore.runs.folder import LOCK_WAIT
from expcore.runs.stopping import Stopper
from expcore.util.atomic import keep_out_of_git, remove, writing
from expcore.util.locks import holding, try_lock
from expcore.util.text import Block, Table, brief, counted, number

log = logging.getLogger("expcore")

FORMAT = 1
Copy = tuple[Path, dict[str, str]]


def run_sweep(root: Path, file: Path, jobs: int) -> tuple[dict[str, Any], list[Block]]:
    spec, project, sweep = read_sweep_file(file), Project.here(), Sweep.named(sweep_name(file))
    if find_spec("optuna") is None:
        raise UserError("A sweep needs Optuna. Run `pip install optuna`, or install the extra `sweep`.")
    from expcore.commands.sweep.ledger import Ledger, archive_attempts, confirmations

    resolve(root, "HEAD")
    spec = with_real_ranges(spec, project.select(spec.variant).params)
    corners = snapshot.corners(root, spec, file.name)
    if any(configuration.params.folds for configuration in corners):
        raise UserError(
            "params.yaml: with data.folds, each fold's test rows are in the other folds' validation splits, "
            "which would steer this search, and the winner's test metrics would be biased upward. Set "
            "data.folds to null, so that one test split stays held out."
        )
    if stage := next((stage for stage in (TRAIN, EVALUATE) if only_dvc_runs(corners[0], stage)), None):
        raise UserError(
            f"dvc.yaml gives {stage.name_for(spec.variant)} a command or outputs of your own, and a sweep "
            "runs only the stage's script. Move what they add into that script, or use `dvc exp run "
            "--queue`."
        )
    for problem in [*wrong_release(root), *override_traps(root / "params.yaml")]:
        log.warning("%s", problem)
    with Stopper(project.params.runtime.time_limit) as stopper, _holding(sweep) as scratch:
        paths = snapshot.dependencies(corners)
        commit = snapshot.take_snapshot(root, paths)
        copies = [snapshot.copy_workspace(root, commit, paths, scratch / "0")]
        for trial in sweep.trials():
            if trial.state != "running":
                archive_attempts(sweep, trial)
        _begin(root, sweep, spec, file, snapshot.describe(copies[0][0], spec, file.name))
        if Ledger(sweep, spec).has_work:
            ended = sum(trial.state != "running" for trial in sweep.search())
            jobs = min(jobs, max(spec.most_trials - ended, 2 if spec.confirm else 1))
            log.info(
                "%s: %d of %s ended. Running %d at a time.",
                sweep.name,
                ended,
                counted(spec.most_trials, "trial"),
                jobs,
            )
            copies += [
                snapshot.copy_workspace(root, commit, paths, scratch / str(job)) for job in range(1, jobs)
            ]
            _run_jobs(sweep, copies, stopper)
    return _report(
        root,
        sweep,
        spec,
        [Trial.read(sweep.trial_folder(trial.name)) for trial in confirmations(sweep, spec)],
    )


@contextmanager
def _holding(sweep: Sweep) -> Iterator[Path]:
    """Lock the sweep, and yield a scratch folder for its copies of the workspace."""
    keep_out_of_git(state_folder())
    if (lock := try_lock(sweep.folder / "sweep.lock", LOCK_WAIT)) is None:
        raise UserError(f"The sweep {sweep.name} is already running. To add jobs, stop it and raise -j.")
    with ExitStack() as held:
        held.callback(lock.release)
        for path in sweep.folder.glob("jobs/*.lock"):  # The jobs of a killed sweep save their work and end.
            with holding(path):
                pass
        end_trials({trial.name for trial in sweep.trials()})
        for leftover in sweep.folder.glob("copies-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with writing(sweep.folder):
            made = TemporaryDirectory(prefix="copies-", dir=sweep.folder, ignore_cleanup_errors=True)
        yield Path(held.enter_context(made)).resolve()


def _begin(root: Path, sweep: Sweep, spec: SweepFile, file: Path, now: SweepRecord) -> None:
    then, trials = SweepRecord.find(sweep.folder), sweep.trials()
    if all(trial.state == "failed" for trial in trials):  # Their cause may be fixed, and they leave nothing.
        trials = []
        with writing(sweep.folder):
            remove(sweep.folder / "trials")
    elif then:
        # Until a trial has been judged, the metric may be corrected.
        if not any(trial.goal for trial in trials):
            then.settings["metric"] = spec.metric
        if changes := snapshot.changes(then, now):
            raise UserError(
                f"The sweep {sweep.name} began with other inputs ({listing(changes)}), so new trials could "
                f"not be compared with its own. Restore them to continue, or copy {file.name} to another "
                "name to start a new search."
            )
    names = {f"{sweep.name}-{number}{end}" for number in range(spec.trials) for end in ("", "-confirm")}
    names = (names | {f"{sweep.name}-base"}) - {trial.name for trial in trials}
    if taken := sorted(names.intersection(name for name, _, _ in experiment_refs(root))):
        raise UserError(
            f"Other experiments have names that this sweep needs ({listing(taken)}). Rename {file.name}, or "
            "remove them with `dvc exp remove`."
        )
    now.write(sweep.folder)


def _run_jobs(sweep: Sweep, copies: Sequence[Copy], stopper: Stopper) -> None:
    """Run a job in each copy. Each has its own session, so that Ctrl-C cannot interrupt DVC's writes."""
    command = [sys.executable, "-m", "expcore.commands.sweep", str(getpid()), sweep.name]
    options: dict[str, Any] = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.DEVNULL,
        "start_new_session": True,
    }
    processes = [
        subprocess.Popen([*command, str(job)], cwd=folder, env=environment, **options)
        for job, (folder, environment) in enumerate(copies)
    ]
    try:
        while (
            None in (codes := [process.poll() for process in processes])
            and not any(codes)
            and not stopper.reason
        ):
            time.sleep(0.05)
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()
    if EXIT_MISTAKE in codes:
        raise SystemExit(EXIT_MISTAKE)  # The job has said why.
    if 1 in codes:
        raise ChildFailed("A job of the sweep failed. Each trial's work is saved.")
    if any(code != 0 for code in codes):
        cause = f" by {stopper.reason}" if stopper.reason else ""
        raise Stopped(f"The sweep was stopped{cause}, with each trial's work saved.")


def _report(
    root: Path, sweep: Sweep, spec: SweepFile, confirming: Sequence[Trial]
) -> tuple[dict[str, Any], list[Block]]:
    trials = sweep.search()
    if (best := sweep.best()) is None:
        raise UserError(
            f"No trial of {sweep.name} completed. The logs are in {sweep.folder / 'trials'}. "
            f"The first failed with: {trials[0].error}"
        )
    rows = [
        [trial.name, trial.state, number(trial.value), *map(brief, trial.params.values())] for trial in trials
    ]
    blocks: list[Block] = [
        Table(["trial", "state", spec.metric, *best.params], rows),
        f"The best is {best.name}, with {spec.metric} {number(best.value)}.",
    ]
    if spec.size < spec.trials:
        blocks.append(
            f"The space has only {counted(int(spec.size), 'combination')}, and each was tried once."
        )
    confirmed = None
    if failed := [trial for trial in confirming if trial.state != "complete"]:
        blocks += [f"It is not confirmed, since {trial.name} failed: {trial.error}" for trial in failed]
    elif confirming:
        confirmed, comparison = compare_named(
            root, [spec.result_name(trial.name) for trial in confirming], None
        )
        blocks += ["The best trial's score is biased upward, so here it is on fresh seeds.", *comparison]
    else:
        blocks.append(
            "The best trial's score is biased upward. `confirm: [100, 101, 102]` tries it on fresh seeds."
        )
    settings = overrides(read_yaml(root / "params.yaml"), spec.keyed(best.params))
    command = shlex.join(["dvc", "exp", "run", *(word for setting in settings for word in ("-S", setting))])
    blocks.append(f"`expcore push {best.name}` shares it with its weights.")
    blocks += ["To keep it, with your own seeds and variants:", command]
    listed = [trial.model_dump(include={"name", "state", "params", "value", "error"}) for trial in trials]
    content = {"format": FORMAT, "metric": spec.metric, "best": best.name}
    content |= {
        "trials": [{"value": None, "error": None} | trial for trial in listed],
        "confirm": confirmed,
        "command": command,
    }
    return content, blocks
