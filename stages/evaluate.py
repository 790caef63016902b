"""Stage 3: runs/train/<seed>/ -> runs/eval/<seed>/."""

from typing import Annotated

import typer

from expcore.cli.exits import run
from expcore.pipeline.evaluate import evaluate_seed


def main(seed: Annotated[int, typer.Option(min=0, help="The seed to score.")]) -> None:
    """Score one seed's selected weights on the validation and test splits.

    Example: python -m stages.evaluate --seed 0
    """
    evaluate_seed(seed)


if __name__ == "__main__":
    run(main)
