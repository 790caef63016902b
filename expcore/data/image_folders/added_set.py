"""Reads a further folder of test images as a run's were read, and refuses one that training has seen."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np

from expcore.config.params import validate
from expcore.config.schema import Section
from expcore.data.datasets import Data
from expcore.data.image_folders import ImageDataset, file_copies, pixel_copies, read_pixels
from expcore.data.image_folders.listing import files_of_test_set
from expcore.data.image_folders.preprocessing import Preprocessing
from expcore.errors import UserError, listing
from expcore.util.text import counted


class _Options(Section):
    group: Literal["folder", False] | None


def read_test_images(
    path: Path, given: Mapping[str, Any], data: Data, info: Mapping[str, Any], key: str
) -> ImageDataset:
    """Read a folder for each class, by the classes and preprocessing of `info`. `key` names its section."""
    options = validate(_Options, given, "params.yaml", prefix=f"{key}.params.")
    found = files_of_test_set(path, info["classes"])
    seen = [split for split in (data.train, data.val) if split is not None]
    groups = None if options.group is False else found.groups(path)
    known = {name for split in seen for name in split.groups or ()}
    if groups and (shared := known.intersection(found.subfolders())):
        raise UserError(
            f"{path.as_posix()} shares subfolders with training or validation "
            f"({listing(sorted(shared))}), so the metrics would be too good. Remove them, rename those "
            f"that are not the same patient or clip, or set {key}.params.group to false."
        )
    preprocessing = Preprocessing(info["image"], data.train.preprocessing.strict)
    pixels = read_pixels(found.files, preprocessing)
    images = ImageDataset(found.files, preprocessing, None if pixels is None else list(pixels), groups)
    if copies := _copies(images, seen):
        raise UserError(
            f"{path.as_posix()} repeats training or validation examples in {counted(len(copies), 'file')} "
            f"({listing(copies, 10)}), so the metrics would be too good. Remove those files."
        )
    return images


def _copies(images: ImageDataset, seen: Sequence[ImageDataset]) -> list[str]:
    """List the images that `seen` has too: by their pixels if all are in memory, and else by their bytes."""
    splits, count = [images, *seen], len(images)
    paths = [path for split in splits for path, _ in split.files]
    if all(split.pixels is not None for split in splits):
        pixels = chain.from_iterable(split.pixels or () for split in splits)
        numbers = pixel_copies(paths, pixels, images.preprocessing.about)
    else:
        numbers = file_copies(paths)
    return [paths[index].as_posix() for index in np.flatnonzero(np.isin(numbers[:count], numbers[count:]))]
