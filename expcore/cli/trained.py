"""Parses the arguments of the commands that put a trained model to use."""

from pathlib import Path
from typing import Annotated

import typer

from expcore.cli.results import Anyway, project_folder
from expcore.util.text import counted

_NAME = "A DVC experiment, a git revision or `workspace`. NAME:variant picks a variant."
Seed = Annotated[int | None, typer.Option(help="By default, the first.")]


def export(
    name: Annotated[str, typer.Argument(help=_NAME)] = "workspace",
    seed: Seed = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")] = Path("export"),
    onnx: Annotated[bool, typer.Option("--onnx", help="Write model.onnx too.")] = False,
    anyway: Anyway = False,
) -> None:
    """Write a model that works with neither expcore nor the project's code.

    Example: expcore export HEAD --seed 0 -o digits-model
    """
    from expcore.commands.export import exporting

    written = exporting.export(project_folder(), name, seed, output, onnx=onnx, anyway=anyway)
    print(f"Wrote {', '.join(written)} in {output}")


def predict(
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A table, an image or a folder of images.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The CSV to write.")] = Path(
        "predictions.csv"
    ),
    name: Annotated[str, typer.Option(help=_NAME)] = "workspace",
    seed: Seed = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Examples to read at a time.")] = 256,
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda|mps")] = "auto",
    decimal: Annotated[str | None, typer.Option(metavar=".|,", help="The table's decimal mark.")] = None,
    anyway: Anyway = False,
) -> None:
    """Score a table or a folder of images into a CSV.

    Example: expcore predict new-photos -o predictions.csv
    """
    from expcore.commands.export import predicting

    count = predicting.predict(name, seed, source, output, batch_size, device, decimal, anyway=anyway)
    print(f"Wrote {counted(count, 'prediction')} to {output}")
