"""Turns an image file into a model's input, and refuses one that would lose its content on the way."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from expcore.data.image_folders.decoding import decode, deep_values
from expcore.errors import UserError

Pixels = NDArray[Any]
"""These are channels x height x width, from 0 to 255: bytes, or floats for images of more than 8 bits."""

_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
_NEARLY_BLACK = 16


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except _DAMAGE as error:
        raise UserError(
            f"{path.as_posix()} is damaged or cannot be read as an image ({error}). Replace or remove it."
        ) from error


@dataclass
class Preprocessing:
    about: Mapping[str, Any]
    """This is `Data.info["image"]`: what `decode` needs, and each channel's mean and std."""
    strict: bool = False
    """Whether to refuse an image that comes out blank only because training had none of its kind."""

    def pixels(self, path: Path) -> Pixels:
        with opened(path) as stored:
            pixels = decode(stored, self.about)
        if self.strict and (pixels.max() < _NEARLY_BLACK or not np.ptp(pixels)):
            self._require_blank(path)
        return pixels

    def normalized(self, pixels: Pixels) -> Tensor:
        mean, std = self._statistics
        return torch.from_numpy((pixels.astype(np.float32) / 255 - mean) / std)

    def __call__(self, path: Path) -> Tensor:
        return self.normalized(self.pixels(path))

    def _require_blank(self, path: Path) -> None:
        with opened(path) as stored:
            values = None if "range" in self.about else deep_values(stored)
            if values is not None and np.nanmax(values) > np.nanmin(values):
                problem = "has more than 8 bits, and would be nearly black on the training images' scale"
            elif stored.has_transparency_data and self._vanishes(stored):
                problem = "is drawn in the colour of the ground that the training images are laid on"
            else:
                return
        raise UserError(f"{path.as_posix()} {problem}. Save it as they are saved.")

    def _vanishes(self, stored: Image.Image) -> bool:
        image = stored.convert("RGBA")
        is_flat = not np.ptp(decode(image, {**self.about, "size": image.size[::-1]}))
        return is_flat and bool(np.ptp(np.asarray(image.getchannel("A"))))

    @cached_property
    def _statistics(self) -> list[NDArray[np.float32]]:
        return [np.array(self.about[name], np.float32)[:, None, None] for name in ("mean", "std")]
