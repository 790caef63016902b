"""Decodes an image file of any mode, depth and rotation. A model card includes this file.

`about` has the `mode` and the `size`. It may have the `ground` to lay transparent images on, and the `range`
of values that stands for black to white in images of more than 8 bits.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps


def deep_values(stored: Any) -> NDArray[np.float32] | None:
    """Return height x width x channels if a newly opened image has more than 8 bits, or else None."""
    if stored.mode[0] in "IF":
        values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(stored), np.float32))
        return np.where(np.abs(values) < 1e30, values, np.float32(np.nan))  # The largest floats mean no data.
    layout = str(stored.tile[0].args) if getattr(stored, "tile", None) else ""
    tags = getattr(stored, "tag_v2", {})
    # TIFF's tags 284 and 258 give the layout of the planes and the bits of a sample.
    has_deep_planes = tags.get(284) == 2 and np.max(tags.get(258, 8)) > 8
    if has_deep_planes or "LA;16" in layout or "'RGB', 65535" in layout:
        raise ValueError("Pillow drops bits of this 16-bit layout; save it as a PNG of grey or RGB")
    if not re.search(r"RGB[AX]?;16[BLN]", layout):
        return None
    # Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
    other = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}
    with Image.open(stored.filename) as again:
        tiles = []
        for tile in again.tile:
            raw, *rest = tile.args if isinstance(tile.args, tuple) else (str(tile.args),)
            tiles.append(tile._replace(args=(raw[:-1] + other[raw[-1]], *rest)))
        again.tile = tiles
        high, low = (np.asarray(ImageOps.exif_transpose(image), np.float32) for image in (stored, again))
    return (high * 256 + low)[..., :3]


def levels(values: NDArray[np.float32], about: Mapping[str, Any]) -> NDArray[np.float32]:
    """Scale deep values so that the range becomes 0 to 255. Nothing is rounded or cut off."""
    low, high = about["range"]
    values = (np.nan_to_num(values, nan=low) - low) * (255 / (high - low))
    if values.shape[2] > len(about["mode"]):
        values = (values * np.array([0.299, 0.587, 0.114], np.float32)).sum(2, keepdims=True)
    return np.repeat(values, len(about["mode"]) // values.shape[2], 2)


def eight_bits(stored: Image.Image, about: Mapping[str, Any]) -> Image.Image:
    """Return the image upright, opaque and in the mode."""
    if "range" in about and (values := deep_values(stored)) is not None:
        pixels = levels(values, about).round().clip(0, 255).astype(np.uint8)
        return Image.fromarray(pixels[..., 0] if about["mode"] == "L" else pixels)
    image = ImageOps.exif_transpose(stored) or stored
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        ground = Image.new("RGBA", image.size, (about.get("ground", 255),) * 3)
        image = Image.alpha_composite(ground, image.convert("RGBA"))
    return image.convert(about["mode"])


def resized(image: Image.Image, about: Mapping[str, Any]) -> NDArray[Any]:
    """Scale an image to cover the size, crop it evenly, and return channels x height x width."""
    height, width = about["size"]
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.ascontiguousarray(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))


def decode(stored: Image.Image, about: Mapping[str, Any]) -> NDArray[Any]:
    """Return a newly opened image's pixels from 0 to 255, as channels x height x width."""
    if "range" in about and (values := deep_values(stored)) is not None:
        planes = np.moveaxis(levels(values, about), 2, 0)
        return np.concatenate([resized(Image.fromarray(plane), about) for plane in planes])
    return resized(eight_bits(stored, about), about)
