"""Stage 4: every seed's folders -> results/."""

import typer

from expcore.cli.exits import run
from expcore.pipeline.summarize import summarize_seeds


def main() -> None:
    """Aggregate the seeds that params.yaml lists, and remove the folders of any others.

    Example: python -m stages.summarize
    """
    typer.echo(summarize_seeds())


if __name__ == "__main__":
    run(main)
