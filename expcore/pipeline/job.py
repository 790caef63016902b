"""Defines the job that an executor runs: one run of a project, from its folder and its name."""

import logging
import os
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from signal import SIGTERM
from typing import NoReturn

from pydantic import TypeAdapter

from expcore.dvc.internals import EXPERIMENT
from expcore.errors import EXIT_STOPPED, Stopped, UserError
from expcore.launch.process import can_fork_for, environment_before_torch
from expcore.pipeline.evaluation import log_metrics
from expcore.pipeline.run import RunOptions, execute_run, planned_run, run_threads
from expcore.pipeline.scripts import is_shipped, only_dvc_runs, run_stage_script, set_command
from expcore.plan.attempts import EVALUATED, Attempt, PlannedRun
from expcore.plan.failures import noting_failure
from expcore.plan.graph import parent_runs
from expcore.plan.parents import find_trained
from expcore.plan.run_id import EVALUATE, TRAIN, RunId, Stage
from expcore.runs.metadata import RunStatus
from expcore.runs.stopping import StepLimit, Stopper
from expcore.util.processes import Reported, exit_code, require_success, when_gone


@dataclass(frozen=True)
class Job:
    """Calling it in a fresh process does these stages of a run into its attempt, and returns an exit code."""

    folder: Path
    run: RunId
    stages: tuple[Stage, ...] = (TRAIN, EVALUATE)
    experiment: str | None = None
    limit: StepLimit | None = None
    parents: dict[str, Path] | None = field(default=None, hash=False)
    """Runs to take for the parents, in place of the current ones."""
    trains_parents: bool = True
    """Whether to train a parent that is missing. On a cluster that needs resources of its own."""

    def __str__(self) -> str:
        return f"run {self.run}"

    def __call__(self) -> int:
        return exit_code(self._do)

    def script_command(self) -> list[str]:
        """Return the command that does this job's first stage through the project's script."""
        return [sys.executable, "-m", __spec__.name, self.to_json()]

    def to_json(self) -> str:
        return _JSON.dump_json(self).decode()

    @staticmethod
    def from_json(text: str) -> "Job":
        return _JSON.validate_json(text)

    def _do(self) -> None:
        os.chdir(self.folder)
        if self.experiment:
            os.environ[EXPERIMENT] = self.experiment
        with noting_failure(self.stages[0].name, self.run):
            self._do_stages(self._start(self.run))

    def _do_stages(self, run: PlannedRun) -> None:
        if can_fork_for(run_threads(run), run.project.params.train) and all(
            is_shipped(run.project, stage) for stage in self.stages
        ):
            set_command(self.stages[0], self.run)
            execute_run(
                run, RunOptions(self.stages, evaluate_ahead=EVALUATE in self.stages, limit=self.limit)
            )
        else:
            for stage in self.stages:
                with noting_failure(stage.name, self.run):
                    replace(self, stages=(stage,)).run_script()
        if EVALUATE in self.stages:
            log_metrics(run.attempt.folder / EVALUATED)

    def _start(self, run_id: RunId) -> PlannedRun:
        run = replace(planned_run(run_id, self.stages[0]), parents=self.parents)
        if self.parents is None:
            train_missing_parents(run, *self.stages, may_train=self.trains_parents)
        return run

    def run_script(self) -> None:
        """Run the script in a new process, and pass a stop on to it."""
        with (
            Stopper() as stopper,
            subprocess.Popen(self.script_command(), env=environment_before_torch()) as process,
            stopper.passing_on(lambda reason: process.terminate()),
        ):
            process.wait()
            if stopper.reason:
                raise Reported(EXIT_STOPPED)
        require_success(process.returncode, f"The process of {self}")

    def _in_script(self, run_id: RunId) -> NoReturn:
        """Do the stage's work, and end the script there. What follows runs when DVC records the stage."""
        execute_run(self._start(run_id), RunOptions(self.stages, limit=self.limit))
        raise SystemExit(0)


_JSON = TypeAdapter(Job)


def train_missing_parents(run: PlannedRun, *stages: Stage, may_train: bool = True) -> None:
    """Train into their attempts the parents that DVC has not reached, as when it is asked for one stage."""
    for name, parent in parent_runs(run.project, run.id.seed, *stages).items():
        if find_trained(inputs := run.inputs.parents[name], parent) is None:
            if not may_train:
                raise Stopped(f"Run {run.id} builds on run {parent}, which is not trained yet.")
            status = RunStatus.find(Attempt.of(inputs.plan, parent).folder)
            has_failed = status is not None and status.status == "failed"
            if has_failed or only_dvc_runs(inputs.project, TRAIN):
                raise UserError(
                    f"Run {run.id} is skipped, since it builds on run {parent}, which "
                    f"{'has failed' if has_failed else 'is not trained'}. "
                    f"`dvc repro {parent.stage_name(TRAIN)}` trains that."
                )
            logging.getLogger("expcore").info("Run %s builds on run %s, so that comes first.", run.id, parent)
            Job(run.project.root, parent, (TRAIN,)).run_script()


if __name__ == "__main__":
    _job = Job.from_json(sys.argv[1])
    if _job.experiment:
        os.environ[EXPERIMENT] = _job.experiment
    when_gone(os.getppid(), partial(os.kill, os.getpid(), SIGTERM))
    run_stage_script(_job.stages[0], _job.run, _job._in_script)
