"""Saves a batch of images as one PNG grid."""

import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from expcore.errors import UserError
from expcore.util.atomic import replacing

_GAP = 2


def image_grid(
    images: Any, *, columns: int | None = None, value_range: tuple[float, float] = (0, 1)
) -> NDArray[np.uint8]:
    """Lay images out in rows, two black pixels apart, as a uint8 array of height x width x channels.

    `images` is a tensor or array of shape HW, CHW or NCHW with 1, 3 or 4 channels, or a list of equal HW or
    CHW ones. uint8 is taken as it is. Other values are scaled from `value_range` and clipped, and NaN is
    black. Without `columns`, the grid is about square.
    """
    batch = _pixels(_batch(images), value_range)
    count, channels, height, width = batch.shape
    if columns is None:
        columns = math.ceil(math.sqrt(count))
    if not isinstance(columns, int | np.integer) or columns < 1:
        raise UserError(f"An image grid cannot have {columns!r} columns. Give a whole number from 1 up.")
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    grid = np.zeros((rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, channels), np.uint8)
    for index, image in enumerate(batch):
        top, left = index // columns * (height + _GAP), index % columns * (width + _GAP)
        grid[top : top + height, left : left + width] = image.transpose(1, 2, 0)
    return grid


def save_images(
    path: str | Path, images: Any, *, columns: int | None = None, value_range: tuple[float, float] = (0, 1)
) -> None:
    """Write `image_grid(images, ...)` as a PNG, whole or not at all. Equal images give equal bytes."""
    path = Path(path)
    if path.suffix.lower() != ".png":
        raise UserError(f"Cannot write {path}: images are saved as PNG. End the name with .png.")
    grid = image_grid(images, columns=columns, value_range=value_range)
    with replacing(path) as partial:
        Image.fromarray(grid[..., 0] if grid.shape[2] == 1 else grid).save(partial, format="PNG")


def _batch(images: Any) -> NDArray[Any]:
    if isinstance(images, list | tuple):
        parts = [_batch(image) for image in images]
        if len({(image.shape[1:], image.dtype == np.uint8) for image in parts}) != 1:
            raise UserError("An image grid needs one or more images, all of one shape and type.")
        return np.concatenate(parts)
    array = _array(images)
    if array.dtype.kind not in "buif":
        raise UserError(f"Cannot draw a {type(images).__name__} of {array.dtype}. Give real numbers.")
    batch = array.reshape((1,) * (4 - array.ndim) + array.shape)
    if not 2 <= array.ndim <= 4 or batch.shape[1] not in (1, 3, 4) or not array.size:
        raise UserError(
            f"Cannot draw images of shape {array.shape}. Give HW, CHW or NCHW, with 1, 3 or 4 channels: "
            "move channels that come last, and give a batch of grey images a channel axis."
        )
    return batch


def _array(images: Any) -> NDArray[Any]:
    # A caller with a tensor has imported torch already, and other callers need not wait for it.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(images, torch.Tensor):
        # NumPy has no bfloat16. The clone keeps the caller's tensor resizable, which `numpy` would end.
        narrow = images.is_floating_point() and images.itemsize < 4
        images = (images.float() if narrow else images.clone()).numpy(force=True)
    return np.asarray(images)


def _pixels(batch: NDArray[Any], value_range: tuple[float, float]) -> NDArray[np.uint8]:
    low, high = map(float, value_range)
    if not -math.inf < low < high < math.inf:
        raise UserError(f"value_range is {value_range}. Give the values of black and white, such as (-1, 1).")
    if batch.dtype == np.uint8:
        return batch
    scaled = np.nan_to_num((batch.astype(np.float64).clip(low, high) - low) * (255 / (high - low)))
    pixels: NDArray[np.uint8] = scaled.round().astype(np.uint8)
    return pixels
