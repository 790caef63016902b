"""Scores a table or a folder of images with a trained model, into a CSV."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from expcore.data import table_inputs
from expcore.data.image_folders.listing import image_files
from expcore.data.image_folders.preprocessing import Preprocessing
from expcore.devices import choose_device
from expcore.errors import UserError, listing
from expcore.experiment import Experiment
from expcore.results.summary import csv_lines, to_csv
from expcore.tasks import Classification, Estimator, class_probabilities, supervised
from expcore.util.atomic import replacing

Batches = Iterator[tuple[Sequence[str | int], Tensor]]


def predict(
    name: str,
    seed: int | None,
    source: Path,
    output: Path,
    batch_size: int,
    device: str,
    decimal: str | None = None,
    *,
    anyway: bool = False,
) -> int:
    """Write a prediction for each row or image of `source`, and return their number."""
    if not source.exists():
        raise UserError(f"{source} does not exist. Name a table, an image or a folder of images.")
    if output.is_dir() or (output.exists() and output.samefile(source)):
        raise UserError(f"--output: {output} is a folder or the input itself. Name a new file.")
    if device not in ("auto", "cpu", "cuda", "mps"):
        raise UserError(f"--device must be auto, cpu, cuda or mps, not {device!r}.")
    experiment = Experiment(name, current=not anyway)
    task = experiment.load(seed, device=choose_device(device, None, make_current=False))
    info, rules = task.data.info, supervised(task)
    if rules is None or not ("image" in info or "reading" in info):
        raise UserError(
            "predict needs a Classification, Regression or Estimator whose data came from expcore.data.table "
            "or expcore.data.images. For any other, call the task that `expcore.load` gives."
        )
    is_image = "image" in info
    batches = _images(source, info, batch_size) if is_image else _rows(source, info, batch_size, decimal)
    has_chances = not isinstance(task, Estimator) or task.model.has_probabilities
    classes = info["classes"] if isinstance(rules, Classification) and has_chances else []
    header = ["file" if is_image else "row", "prediction", *(f"p({label})" for label in classes)]
    mark, count = {"stale": listing(experiment.stale)} if experiment.stale else {}, 0
    with (
        replacing(output) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        file.write(to_csv([*header, *mark], []))
        for names, inputs in batches:
            if isinstance(rules, Classification) and classes:
                chances = class_probabilities(rules, inputs)[:, : len(classes)]
                if isinstance(task, Estimator):
                    labels = task.predict(inputs)
                else:
                    labels = [classes[row.argmax()] for row in chances]
                pairs = zip(labels, chances.tolist(), strict=True)
                cells = [[label, *(float(f"{p:.6g}") for p in row)] for label, row in pairs]
            else:
                predictor = task if isinstance(task, Estimator) else rules
                cells = [[value] for value in predictor.predict(inputs)]
            rows = ([label, *row, *mark.values()] for label, row in zip(names, cells, strict=True))
            file.write(csv_lines(rows))
            count += len(names)
    return count


def _images(source: Path, info: Mapping[str, Any], size: int) -> Batches:
    top, about = source if source.is_dir() else source.parent, info["image"]
    # A blank input is no mistake for a model whose training images were nearly black or blank themselves.
    prepare = Preprocessing(about, strict=max(about["mean"]) > 1 / 16 and max(about["std"]) > 1 / 255)
    if not (files := image_files(source) if source.is_dir() else [source]):
        raise UserError(f"{source} contains no image.")
    for start in range(0, len(files), size):
        own = files[start : start + size]
        yield [path.relative_to(top).as_posix() for path in own], torch.stack(list(map(prepare, own)))


def _rows(source: Path, info: Mapping[str, Any], size: int, decimal: str | None) -> Batches:
    if source.is_dir():
        raise UserError(f"{source} is a folder, and this model was trained on a table. Name a file.")
    inputs = table_inputs(source, info, decimal=decimal)
    for start in range(0, len(inputs), size):
        yield range(start + 1, min(start + size, len(inputs)) + 1), inputs[start : start + size]
