"""Turns an image file into a model's input, with settings fitted on a sample of the training split."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
"""An image as channels x height x width, from 0 to 255: bytes, or floats for images of more than 8 bits."""

_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
_NEARLY_BLACK = 16

_LARGEST_SIDE = 224
_SAMPLE = 2000
_GROUNDS = (255, 0, 128)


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
    """The value of `Data.info["image"]`: what `decode` needs, and each channel's mean and std."""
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
        """Refuse an image that decodes as blank unless it really is blank."""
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


def sample(count: int) -> range:
    """Choose up to 2,000 evenly spaced indices."""
    return range(0, count, -(-count // _SAMPLE))


def fit_decoding(
    paths: Sequence[Path], size: list[int] | None, channels: int | None
) -> tuple[dict[str, Any], bool]:
    """Return what `decode` needs, and whether any image has more than 8 bits.

    Images of one size keep it. Others become squares of their median shorter side.
    """
    sizes, is_grey, ranges, vanished = [], True, [], np.zeros(len(_GROUNDS), int)
    for index in sample(len(paths)):
        with opened(paths[index]) as image:
            stored_size, values = image.size, deep_values(image)
            if values is None:
                is_turned = image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
                sizes.append(stored_size if is_turned else stored_size[::-1])
                vanished += _vanishes(image) if image.has_transparency_data else 0
            else:
                sizes.append((values.shape[0], values.shape[1]))
                if len(values := values[np.isfinite(values)]):
                    is_16_bit = image.mode != "F" and 0 <= values.min() <= values.max() < 2**16
                    ranges.append((values.min(), values.max(), is_16_bit, not (values % 257).any()))
            is_grey &= Image.getmodebase(image.mode) == "L" and image.mode != "P"
    side = min(int(np.median(np.min(sizes, axis=1))), _LARGEST_SIDE)
    size = size or (list(sizes[0]) if len(set(sizes)) == 1 and max(sizes[0]) <= _LARGEST_SIDE else [side])
    about: dict[str, Any] = {
        "mode": "L" if (channels or (1 if is_grey else 3)) == 1 else "RGB",
        "size": [size[0], size[-1]],
    }
    if vanished.argmin():
        about["ground"] = _GROUNDS[vanished.argmin()]
    if ranges:
        lows, highs, are_16_bit, are_widened = np.array(ranges, np.float64).T
        # The high byte is enough for images that were widened from 8 bits, or that mostly fill 16.
        if not (are_16_bit.all() and (are_widened.all() or np.median(highs - lows) >= 2**14)):
            about["range"] = [float(lows.min()), float(highs.max() if np.ptp([lows, highs]) else lows[0] + 1)]
    return about, bool(ranges)


def fit_normalisation(images: Iterable[Pixels], *, deep: bool) -> dict[str, list[float]]:
    """Return each channel's mean and std. The sums are of whole numbers, so every machine gets the same."""
    sums, squares, count = np.zeros(1, object), np.zeros(1, object), 0
    fineness = 256 if deep else 1
    for pixels in images:
        values = (pixels.reshape(len(pixels), -1).astype(np.float32) * fineness).round().astype(np.int64)
        sums, squares = sums + values.sum(1).astype(object), squares + (values * values).sum(1).astype(object)
        count += values.shape[1]
    means = (sums / fineness / count).astype(float)
    mean_squares = (squares / fineness**2 / count).astype(float)
    deviations = np.sqrt((mean_squares - means**2).clip(0))
    return {"mean": (means / 255).tolist(), "std": (np.maximum(deviations, 1 / fineness) / 255).tolist()}


def _vanishes(image: Image.Image) -> NDArray[np.bool_]:
    """Tell for each background whether nearly all visible pixels of a transparent image have its colour."""
    pixels = np.asarray(image.convert("RGBA")).reshape(-1, 4).astype(np.int16)
    drawn = pixels[pixels[:, 3] > 0, :3]
    if not len(drawn) or not np.ptp(pixels[:, 3]):
        return np.zeros(len(_GROUNDS), bool)
    return np.array([(np.abs(drawn - ground).max(1) < 32).mean() > 0.9 for ground in _GROUNDS])
