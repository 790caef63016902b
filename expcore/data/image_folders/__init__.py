"""The built-in reader of a folder of images, which has a subfolder for each class."""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, Field
from torch import Tensor
from torch.utils.data import Dataset

from expcore.config.params import validate
from expcore.config.schema import Count, Index, Positive, Section
from expcore.data.datasets import Data
from expcore.data.image_folders.decoding import deep_values, eight_bits, resized
from expcore.data.image_folders.listing import Labelled, Listing, labelled_files
from expcore.data.image_folders.preprocessing import (
    Pixels,
    Preprocessing,
    fit_decoding,
    fit_normalisation,
    opened,
    sample,
)
from expcore.data.splits import Pool, Rows, Shares, Splits, make_splits, shared_groups, without_copies
from expcore.errors import UserError, listing

Transform = Callable[[Image.Image], Image.Image]

_MOST_BYTES = 2 * 10**9
"""Resized images up to this many bytes are decoded once, and stay in memory."""

Share = Annotated[float, BeforeValidator(lambda value: value or 0), Field(ge=0, lt=1)]


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else value if value is None else [value]


class ImageOptions(Section):
    size: Annotated[
        Annotated[list[Annotated[Count, Field(le=8192)]], Field(min_length=1, max_length=2)] | None,
        BeforeValidator(_listed),
    ]
    channels: Literal[1, 3] | None
    val: Share
    test: Share
    split_seed: Annotated[int, Field(ge=0, lt=2**32)]
    group: Literal["folder", False] | None
    flip: bool
    crop: Index
    mean: Annotated[list[float] | None, BeforeValidator(_listed)]
    std: Annotated[list[Positive] | None, BeforeValidator(_listed)]


@dataclass
class ImageDataset(Dataset[tuple[Tensor, int]]):
    files: Labelled
    preprocessing: Preprocessing
    pixels: Sequence[Pixels] | None
    """All its images, resized, or None if they do not fit into memory."""
    groups: list[str] | None = None
    flip: bool = False
    crop: int = 0
    transform: Transform | None = None

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        pixels = self._transformed(index) if self.transform else self.plain(index)
        if self.flip and np.random.random() < 0.5:
            pixels = pixels[..., ::-1]
        if self.crop:
            (_, height, width), (top, left) = pixels.shape, np.random.randint(2 * self.crop + 1, size=2)
            padded = np.pad(pixels, ((0, 0), (self.crop, self.crop), (self.crop, self.crop)), mode="edge")
            pixels = padded[:, top : top + height, left : left + width]
        return self.preprocessing.normalized(pixels), self.files[index][1]

    def plain(self, index: int) -> Pixels:
        """Return an image's resized pixels, with no augmentation."""
        if self.pixels is None:
            return self.preprocessing.pixels(self.files[index][0])
        return self.pixels[index]

    def _transformed(self, index: int) -> Pixels:
        assert self.transform is not None
        about = self.preprocessing.about
        with opened(self.files[index][0]) as stored:
            image = eight_bits(stored, about)
        image = self.transform(image)
        if not isinstance(image, Image.Image):
            raise UserError(
                f"data.params.transform returned a {type(image).__name__}. Return a PIL image: it is "
                "resized, made a tensor and normalised afterwards."
            )
        return resized(image.convert(about["mode"]), about)


def images(
    path: Path | str,
    *,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    val: float | None = 0.15,
    test: float | None = 0.2,
    split_seed: int = 0,
    group: str | bool | None = None,
    flip: bool = False,
    crop: int = 0,
    transform: Transform | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    fold: int | None = None,
    folds: int | None = None,
) -> Data:
    """Read a folder with a subfolder for each class, as `(image, class)` examples. See docs/data.md.

    Args:
        size: The side of a square, or a height and a width. By default it is that of the training images.
        channels: 1 or 3. By default it is 1 only if the training images are grey.
        val, test: The shares to hold out, where there is no such folder.
        group: "folder" keeps each subfolder of a class in one split, as the default does. False does not.
        flip: Whether to mirror half of the training images.
        crop: The most pixels by which a training image is shifted.
        transform: A function from a training image to another, both PIL's.
        mean, std: The normalisation of values from 0 to 1. By default it comes from the training split.
        fold, folds: The test split is this one of so many folds. data.folds gives each run its own.

    The size, channels, range, background and normalisation come from up to 2,000 evenly spaced training
    images. Mixed or large sizes give a square of the median shorter side, up to 224. A shift repeats the
    edge.

    - An EXIF rotation is applied, and an animation gives its first frame.
    - Transparent parts become white, or black or grey if drawings would vanish on white.
    - Float and 16-bit images are scaled by the training images' range, unrounded. Those that span a quarter
      of 16 bits or more keep their high byte. Float colour is refused, as are 16-bit planar TIFF, colour PPM
      and grey with alpha, and a later image that would come out blank since training had none of its kind.
    - A held-out picture that was saved again with the same pixels counts as a copy.
    - Hidden files, `Thumbs.db` and `__MACOSX` are skipped. Any other file that is no image gets a warning.
    - Folders that cannot be classes are refused, such as `seg_train` and `seg_test`, or `images` and `masks`.
      So is a subfolder in two given splits, and until `group` is set, outer folders that all contain `cat`
      and `dog`.
    """
    given = {name: value for name, value in locals().items() if name in ImageOptions.model_fields}
    options = validate(ImageOptions, given, "expcore.data.images", prefix="data.params.")
    if transform is not None and not callable(transform):
        raise UserError(
            "data.params.transform must be callable. Give {target: ..., partial: true} for a function."
        )
    source, found = Path(path).as_posix(), labelled_files(Path(path), has_group=options.group is not None)
    splits, adjusted, groups = _split(source, found, options, None if folds is None else (fold or 0, folds))
    paths = [found.files[row][0] for row in splits["train"]]
    about, is_deep = fit_decoding(paths, options.size, options.channels)
    preprocessing = Preprocessing(about, strict=not is_deep)
    pixels = read_pixels(found.files, preprocessing)
    copies = None if pixels is None else pixel_copies([path for path, _ in found.files], pixels, about)
    splits, dropped = without_copies(source, splits, copies)
    if dropped:
        adjusted["copies_dropped"] = adjusted.get("copies_dropped", 0) + dropped
    datasets = {
        name: ImageDataset(
            [found.files[row] for row in rows],
            preprocessing,
            None if pixels is None else [pixels[row] for row in rows],
            groups and [groups[row] for row in rows],
        )
        for name, rows in splits.items()
    }
    train = replace(datasets["train"], flip=options.flip, crop=options.crop, transform=transform)
    about |= _normalisation(train, options)
    info = {"classes": found.classes, "outputs": len(found.classes), "channels": len(about["mode"])}
    info |= {"image": about, "adjusted": adjusted} if adjusted else {"image": about}
    return Data(train, datasets.get("val"), datasets.get("test"), info=info)


def _split(
    source: str, found: Listing, options: ImageOptions, fold: tuple[int, int] | None
) -> tuple[Splits, dict[str, int], list[str] | None]:
    """Return the splits, the counts of what was adjusted, and the name of each image's group."""
    given = {name: np.flatnonzero(np.array(found.splits) == name) for name in dict.fromkeys(found.splits)}
    if fold and "test" in given:
        raise UserError(f"{source} has a test folder, which data.folds would not use. Remove one of the two.")
    val, test = (0 if name in given else getattr(options, name) for name in ("val", "test"))
    paths, labels = [path for path, _ in found.files], np.array([label for _, label in found.files])
    names, groups = None, None
    if options.group is not False and (names := found.groups(Path(source))):
        groups = numbered(names)
        if shared := shared_groups(given, groups):
            both = sorted({names[row] for row in np.flatnonzero(np.isin(groups, shared[2]))})
            raise UserError(
                f"{source}: the {shared[0]} and {shared[1]} folders have subfolders of one name "
                f"({listing(both)}), so the metrics would be too good. Give each to one split, rename those "
                "that are not the same patient or clip, or set data.params.group to false."
            )
    pool = Pool(source, "images", given, labels, file_copies(paths), groups)
    splits, adjusted = make_splits(pool, Shares(val, test, options.split_seed, fold))
    if groups is not None and len(splits) > len(given) and (count := int(groups.max()) + 1) < len(groups):
        adjusted["groups_kept_whole"] = count
    return splits, adjusted, names


def read_pixels(files: Labelled, preprocessing: Preprocessing) -> Pixels | None:
    """Return all the images. If they are too many, read only their headers."""
    about = preprocessing.about
    shape = (len(about["mode"]), *about["size"])
    dtype = np.dtype(np.float32 if "range" in about else np.uint8)
    if len(files) * np.prod(shape) * dtype.itemsize > _MOST_BYTES:
        for path, _ in files:
            with opened(path):
                pass
        return None
    pixels = np.empty((len(files), *shape), dtype)
    for index, (path, _) in enumerate(files):
        pixels[index] = preprocessing.pixels(path)
    return pixels


def _normalisation(train: ImageDataset, options: ImageOptions) -> dict[str, list[float]]:
    found = fit_normalisation(map(train.plain, sample(len(train))), deep="range" in train.preprocessing.about)
    channels = len(found["mean"])
    for name, given in {"mean": options.mean, "std": options.std}.items():
        if given is not None:
            if len(given) not in (1, channels):
                raise UserError(
                    f"data.params.{name} has {len(given)} values, and the images have {channels} channels. "
                    "Give one for each, or set data.params.channels."
                )
            found[name] = given * (channels // len(given))
    return found


def numbered(values: Iterable[Hashable]) -> Rows:
    """Give equal values one number, in the order in which they first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)


def file_copies(paths: Sequence[Path]) -> Rows:
    """Give files with the same bytes one number. Only files that share their size with another are read."""
    try:
        sizes = [path.stat().st_size for path in paths]
        counts = Counter(sizes)
        return numbered(
            hashlib.sha256(path.read_bytes()).digest() if counts[size] > 1 else size
            for path, size in zip(paths, sizes, strict=True)
        )
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Replace or remove it.") from error


def pixel_copies(paths: Sequence[Path], pixels: Iterable[Pixels], about: Mapping[str, Any]) -> Rows:
    """Give images with the same pixels one number. Those that are equal once resized are read in full."""
    kinds = numbered(hashlib.sha256(image.data).digest() for image in pixels)
    is_repeated = np.bincount(kinds)[kinds] > 1

    def content(path: Path) -> bytes:
        with opened(path) as stored:
            values = deep_values(stored)
            whole = eight_bits(stored, about) if values is None else values
            return hashlib.sha256(whole.tobytes()).digest()

    return numbered(
        (kind, repeated and content(path))
        for kind, repeated, path in zip(kinds.tolist(), is_repeated.tolist(), paths, strict=True)
    )
