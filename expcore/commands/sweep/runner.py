"""Runs a sweep's trials one after another, in the copy of the workspace that is the working directory.

Each trial writes its params into the copy, and reproduces the pipeline as `expcore repro` does.
"""

import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from expcore.commands.repro.command import run_pipeline
from expcore.commands.sweep import snapshot
from expcore.commands.sweep.ledger import Ledger, archive_attempts, goal_of
from expcore.commands.sweep.spec import SweepFile
from expcore.dvc.checkout import rev_parse
from expcore.dvc.experiments import save_experiment
from expcore.dvc.internals import EXPERIMENT, locked_outputs, read_lock
from expcore.errors import EXIT_STOPPED, Stopped, UserError, listing, suggestion
from expcore.plan.attempts import all_attempts
from expcore.plan.digests import WatchedFiles
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, SUMMARIZE, RunId
from expcore.plan.trials import Report, Sweep, SweepRecord, Trial, begin_trial
from expcore.results.revisions import WORKSPACE, load_named
from expcore.runs.metadata import RunStatus, TaskRecord
from expcore.runs.stopping import Stopper
from expcore.util.atomic import remove, write_bytes, write_text
from expcore.util.history import HistoryTail
from expcore.util.layout import HISTORY, LOG
from expcore.util.locks import try_lock
from expcore.util.paths import overlaps
from expcore.util.secrets import redact
from expcore.util.text import brief, number

log = logging.getLogger("expcore")


def run_trials(parent: int, name: str, job: int) -> None:
    """Run trials of the sweep `name` until none is left, or until the process `parent` ends."""
    sweep, project = Sweep.named(name), Project.here()
    lock = try_lock(sweep.folder / "jobs" / f"{job}.lock", -1)  # The next start waits for this.
    with Stopper() as stopper:
        stopper.follow(parent, "`expcore sweep`")
        if lock and not stopper.reason:
            TrialRunner(project, sweep, stopper).run_all()
        if stopper.reason:
            raise SystemExit(EXIT_STOPPED)


class TrialRunner:
    def __init__(self, project: Project, sweep: Sweep, stopper: Stopper) -> None:
        self._project, self._sweep, self._stopper = project, sweep, stopper
        record, root = SweepRecord.read(sweep.folder), project.root
        self._spec = SweepFile.model_validate(record.file)
        self._ledger = Ledger(sweep, self._spec)
        self._params = (root / "params.yaml").read_bytes()
        self._output = root / rev_parse(root, "--git-path", "output.log")  # No experiment holds it there.
        # What lies outside the repository is linked and not copied, so an edit there could reach a trial.
        made = ["params.yaml", *locked_outputs(read_lock(root))]
        paths = snapshot.dependencies(snapshot.corners(root, self._spec, sweep.name))
        given = [path for path in paths if (root / path).exists() and not overlaps(path, made)]
        self._files = WatchedFiles(root, given)
        _refuse_changes(snapshot.changes(record, snapshot.describe(root, self._spec, sweep.name)))

    def run_all(self) -> None:
        while not self._stopper.reason and self._ledger.has_work:
            with self._ledger.next_trial() as trial:
                if trial is not None:
                    self._run(trial)
            if trial is None:  # The other jobs have the last trials, and the winner may need confirming.
                time.sleep(0.2)

    def _run(self, trial: Trial) -> None:
        root, folder = self._project.root, self._sweep.trial_folder(trial.name)
        begin_trial(folder)
        os.environ[EXPERIMENT] = trial.name
        write_bytes(
            root / "params.yaml",
            snapshot.trial_params(self._params, self._spec, trial.params, trial.seeds),
            sync=False,
        )
        for attempt in all_attempts(f"*-{trial.seeds[0]}@{trial.name}"):
            self._judge_history(trial, attempt.folder)  # It may have been stopped as it waited.
        # A kill of one process looks like a failure, so only an error in training counts the first time.
        for is_last_try in (False, True):
            if trial.state != "running":
                break
            succeeded = self._reproduce(trial)
            if self._stopper.reason and trial.state == "running":
                return
            edited, gone, _ = self._files.changes()
            _refuse_changes(edited + gone)
            if succeeded:
                self._complete(trial)
            elif trial.state == "running" and ((error := self._training_error(trial)) or is_last_try):
                trial.state, trial.error = "failed", error or self._last_error()
                write_text(folder / LOG, redact(self._output.read_text("utf-8", "replace")))
        self._sweep.save(trial)
        archive_attempts(self._sweep, trial)
        log.info("%s", _outcome(trial, self._spec))

    def _reproduce(self, trial: Trial) -> bool:
        """Bring the copy's results up to date, and return whether that succeeded."""
        remove(self._sweep.trial_folder(trial.name) / Report.FILE)
        stopper = Stopper(signals=False)

        def on_poll(codes: Sequence[int]) -> None:
            self._answer_report(trial)
            if EXIT_STOPPED in codes and trial.state == "running" and not stopper.reason:
                self._stopper.request("a stop of the trial")
            if any(codes) or self._stopper.reason:  # The trial's later seeds are of no use now.
                stopper.request("the end of the trial")

        with _output_into(self._output), suppress(Stopped):
            return run_pipeline(Project.here(), 1, stopper, SUMMARIZE, on_poll) == 0
        return False

    def _answer_report(self, trial: Trial) -> None:
        report = Report.find(self._sweep.trial_folder(trial.name))
        if report is None or (trial.validations and trial.validations[-1].step >= report.step):
            return
        metric = self._spec.metric
        if metric not in report.metrics:
            raise UserError(
                f"The sweep's metric is {metric}, which validation does not "
                f"report.{suggestion(metric, report.metrics)}"
            )
        self._ledger.judge(trial, report.step, report.metrics[metric], TaskRecord.read(Path(report.attempt)))

    def _judge_history(self, trial: Trial, run: Path) -> None:
        if trial.number is not None and (task := TaskRecord.find(run)):
            for step, value in zip(*HistoryTail(run / HISTORY).series(self._spec.metric), strict=True):
                self._ledger.judge(trial, int(step), float(value), task)

    def _complete(self, trial: Trial) -> None:
        root, metric = self._project.root, self._spec.metric
        first = RunId(variant=trial.variant, seed=trial.seeds[0])
        trained = root / first.train_folder
        self._judge_history(trial, trained)  # A run from DVC's cache must be judged as one that trains.
        if trial.state == "pruned":
            return
        summary = load_named(root, [self._spec.result_name(WORKSPACE)])[0].summary
        if metric not in summary.scores:
            raise UserError(
                f"The sweep's metric is {metric}, which the results lack.{suggestion(metric, summary.scores)}"
            )
        trial.goal, trial.value = goal_of(metric, TaskRecord.read(trained)), summary.estimate(metric).mean
        if trial.value is None:
            trial.state, trial.error = "failed", f"{metric} is not finite."
            return
        with _output_into(self._output):
            save_experiment(root, self._project.main_workspace(), trial.name, first.stage_name(EVALUATE))
        trial.state = "complete"

    def _training_error(self, trial: Trial) -> str | None:
        statuses = [RunStatus.read(attempt.folder) for attempt in all_attempts(f"*@{trial.name}")]
        return next((status.error for status in statuses if status.status == "failed"), None)

    def _last_error(self) -> str:
        """Return the output's last two lines, since the last may only name the stage that failed."""
        lines = [line for line in self._output.read_text("utf-8", "replace").splitlines() if line.strip()]
        return redact(" ".join(lines[-2:]))


@contextmanager
def _output_into(path: Path) -> Iterator[None]:
    """Send all that this process and its children print into a file."""
    streams = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with path.open("wb") as file:
        for stream in streams:
            os.dup2(file.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, saved in streams.items():
            stream.flush()
            os.dup2(saved, stream.fileno())
            os.close(saved)


def _refuse_changes(changes: list[str]) -> None:
    if changes:
        raise UserError(
            f"Inputs outside the repository changed while the sweep ran ({listing(changes)}). Restore them, "
            "and run the same command to continue."
        )


def _outcome(trial: Trial, spec: SweepFile) -> str:
    params = ", ".join(f"{key}={brief(value)}" for key, value in trial.params.items()) or "the base"
    if trial.state == "failed":
        return f"{trial.name} ({params}) failed: {trial.error}"
    when = f" at validation {len(trial.validations)}" if trial.state == "pruned" else ""
    return f"{trial.name} ({params}) is {trial.state}{when}, with {spec.metric} {number(trial.value)}."
