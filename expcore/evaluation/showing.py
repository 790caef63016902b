"""Finds where a split's examples come from, and saves what its worst mistakes look like.

They are saved with the evaluation, since the data may be absent or edited by the time they are looked at.
"""

import base64
import io
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset

from expcore.data.datasets import HeldOutRows, Split
from expcore.data.image_folders import ImageDataset
from expcore.data.image_folders.decoding import eight_bits
from expcore.data.image_folders.preprocessing import opened
from expcore.data.tables.arrays import array_of, text_of
from expcore.evaluation.mistakes import rank_mistakes, read_columns
from expcore.util.layout import examples_file, mistakes_file
from expcore.util.records import write_json

_MOST_SHOWN = 24
_MOST_CELLS = 100
_LONGEST_TEXT = 500
_LONGEST_SIDE = 128


def origin_columns(examples: Split) -> dict[str, pa.Array]:
    """Return each example's `file`, and a table's `row` as a spreadsheet numbers it, if they are known."""
    if isinstance(examples, HeldOutRows):
        origin = examples.origin
        return {"file": text_of([_relative(origin.file)] * len(origin.rows)), "row": array_of(origin.rows)}
    return {"file": text_of(map(_relative, files))} if (files := _files(examples)) else {}


def write_mistakes(output: Path, split: str, examples: Split) -> None:
    """Save the picture or the cells of the split's worst mistakes, beside its outputs under `output`."""
    if isinstance(examples, IterableDataset):  # A stream cannot go back to an example.
        return
    worst = rank_mistakes(*read_columns(output / examples_file(split))).order[:_MOST_SHOWN].tolist()
    try:
        shown = dict(zip(worst, _shown(examples, worst), strict=True)) if worst else {}
    except Exception as error:  # An example can be any object, and the metrics do not need its looks.
        logging.getLogger("expcore").info("The mistakes of %s cannot be shown: %r", split, error)
        return
    if any(shown.values()):
        write_json(output / mistakes_file(split), {"format": 1, "examples": shown}, sync=False)


def _relative(path: str | Path) -> str:
    """Name a file from the project's folder, since an experiment's copy has it in another."""
    return Path(path).as_posix().removeprefix(f"{Path.cwd().as_posix()}/")


def _files(examples: Any) -> list[Any]:
    """List the examples' files, for our images and for torchvision's ImageFolder or a subset of one."""
    if type(examples) is Subset:
        files = _files(examples.dataset)
        return [files[index] for index in examples.indices] if files else []
    pairs = examples.files if isinstance(examples, ImageDataset) else getattr(examples, "imgs", None)
    if isinstance(examples, IterableDataset) or not isinstance(pairs, list) or len(pairs) != len(examples):
        return []
    is_pairs = all(isinstance(pair, tuple) and pair and isinstance(pair[0], str | Path) for pair in pairs)
    return [pair[0] for pair in pairs] if is_pairs else []


def _shown(examples: Split, indices: list[int]) -> list[dict[str, Any]]:
    if isinstance(examples, HeldOutRows):
        return [{"cells": _cells(cells)} for cells in examples.origin.cells(indices)]
    if isinstance(examples, ImageDataset):
        return [_stored_picture(examples.files[index][0], examples.preprocessing.about) for index in indices]
    return [_own_example(examples[index]) for index in indices]


def _stored_picture(path: Path, about: Mapping[str, Any]) -> dict[str, Any]:
    with opened(path) as stored:
        return _picture(eight_bits(stored, about))


def _own_example(example: Any) -> dict[str, Any]:
    """Show the first image in an example of the user's own, and its text."""
    if isinstance(example, Mapping):
        parts = dict(example)
    else:
        items = example if isinstance(example, tuple | list) else [example]
        parts = {f"item {place}": item for place, item in enumerate(items)}
    texts = {str(name): part for name, part in parts.items() if isinstance(part, str)}
    image = next(filter(None, map(_as_image, parts.values())), None)
    return (_picture(image) if image else {}) | ({"cells": _cells(texts)} if texts else {})


def _as_image(value: Any) -> Image.Image | None:
    """Convert a tensor of channels x height x width, whose normalisation is unknown, by its own range."""
    if isinstance(value, Image.Image):
        return value.convert("RGB")
    if not (isinstance(value, torch.Tensor) and value.dim() == 3 and len(value) in (1, 3)):
        return None
    pixels = np.nan_to_num(value.detach().cpu().float().permute(1, 2, 0).squeeze(2).numpy())
    return Image.fromarray(((pixels - pixels.min()) / (np.ptp(pixels) or 1) * 255).astype(np.uint8))


def _picture(image: Image.Image) -> dict[str, Any]:
    small = Image.fromarray(np.asarray(image))  # This leaves the file's metadata behind.
    small.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    content = io.BytesIO()
    small.save(content, "PNG")
    return {"picture": base64.b64encode(content.getvalue()).decode()}


def _cells(cells: Mapping[str, str]) -> dict[str, str]:
    kept = list(cells.items())[:_MOST_CELLS]
    more = {"...": f"{len(cells) - len(kept):,} more"} if len(cells) > len(kept) else {}
    return {name: text[:_LONGEST_TEXT] + "..." * (len(text) > _LONGEST_TEXT) for name, text in kept} | more
