"""train-wrapper enters here. It imports little, since `expcore repro` starts it once for each stale run."""

from expcore.launch.stage_script import dispatch
from expcore.plan.run_id import TRAIN, RunId


def train_seed(seed: int, variant: str | None = None) -> None:
    dispatch(TRAIN, RunId.from_record(variant, seed), _train)


def _train(run: RunId) -> None:
    from expcore.pipeline.train_attempt import train_run

    train_run(run)
