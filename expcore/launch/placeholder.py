"""DVC's stages enter here under `expcore repro`. They train nothing, and collect a worker's outputs."""

from expcore.errors import Stopped
from expcore.launch.handoff import Handoff
from expcore.launch.process import watch_dvc
from expcore.pipeline.evaluate import evaluate_run
from expcore.pipeline.train_attempt import complete_attempt, deliver, holding_attempt, starting
from expcore.plan.run_id import EVALUATE, RunId, Stage


def main(stage: Stage, run_id: RunId) -> None:
    handoff = Handoff.from_environment()
    handoff.wait_for(stage, run_id)
    if stage == EVALUATE:
        evaluate_run(run_id)
        return
    with starting(run_id, watch_dvc()) as (run, stopper):
        # The worker's evaluation may have begun, and it holds the attempt until it ends.
        handoff.wait_for(EVALUATE, run_id, only_while=lambda: run.attempt.live)
        if run.attempt.finished:
            with holding_attempt(run, stopper):
                if run.attempt.finished:  # Holding it removes one that `dvc repro -f` trains again.
                    complete_attempt(run, stopper)
                    deliver(run)
                    return
        raise Stopped(f"Run {run_id} is not trained yet.")
