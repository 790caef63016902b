"""Finds the image files of each split and class, and skips the other files of a folder."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from expcore.errors import UserError, listing

log = logging.getLogger("expcore")

SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)
_STRAY = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")

_IMAGES = {"image", "images", "img", "imgs", "jpegimages"}
_MASKS = {"annotation", "annotations", "gt", "label", "labels", "mask", "masks", "segmentations"}
_LAYOUTS = (
    "The layouts that work are CLASS/1.png and CLASS/GROUP/1.png, alone or within folders named train, val "
    "and test. For any other, write a data function."
)

Labelled = list[tuple[Path, int]]


@dataclass(frozen=True)
class Listing:
    classes: list[str]
    files: Labelled
    splits: list[str]
    """Each file's split. Without folders for the splits, all are `train`."""
    below: list[tuple[str, ...]]
    """The folders between each file and its class's."""

    def subfolders(self) -> list[str | None]:
        """Name each image's subfolder within its class.

        A folder is skipped if it contains every image, as `images` may, or repeats the name of its class.
        """
        classes = (_folded(self.classes[label]) for _, label in self.files)
        inner = [folders[folders[:1] == (name,) :] for folders, name in zip(self.below, classes, strict=True)]
        while inner[0] and all(folders[:1] == inner[0][:1] for folders in inner):
            inner = [folders[1:] for folders in inner]
        return [folders[0] if folders else None for folders in inner]

    def groups(self, top: Path) -> list[str] | None:
        """Name each image's group, if any is in a subfolder. One that is not goes by its path from `top`."""
        if not any(folders := self.subfolders()):
            return None
        pairs = zip(folders, self.files, strict=True)
        return [folder or file.relative_to(top).as_posix() for folder, (file, _) in pairs]


def image_files(folder: Path) -> list[Path]:
    """List the images at any depth, in an order that is the same on every system."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = filter(_is_wanted, folders)
        found += [Path(parent, name) for name in filter(_is_wanted, names)]
    if others := sorted(path.as_posix() for path in found if path.suffix.lower() not in SUFFIXES):
        log.warning("Leaving out what is not named as an image: %s.", listing(others))
    return sorted(
        (path for path in found if path.suffix.lower() in SUFFIXES),
        key=lambda path: _composed(path.as_posix()),
    )


def labelled_files(path: Path, *, has_group: bool) -> Listing:
    """List the files of each class. `has_group` means that the user has said what the subfolders are."""
    if not path.is_dir():
        raise UserError(f"{path.as_posix()} is no folder. {_LAYOUTS}")
    splits = _split_folders(path)
    classes = _subfolders(splits["train"])
    _require_classes(splits["train"], classes, has_group=has_group)
    return _listed([_composed(folder.name) for folder in classes.values()], splits)


def files_of_test_set(path: Path, classes: list[str]) -> Listing:
    """List a test set, which has a folder for each of some or all of training's `classes`."""
    if not (path.is_dir() and (found := _listed(classes, {"test": path})).files):
        raise UserError(f"{path.as_posix()} needs a folder of images for each class, as in CLASS/1.png.")
    return found


def _listed(names: list[str], splits: Mapping[str, Path]) -> Listing:
    numbers = {_folded(name): number for number, name in enumerate(names)}
    found = Listing(names, [], [], [])
    for split, top in splits.items():
        _warn_of_loose_images(top)
        for name, folder in _subfolders(top).items():
            if name not in numbers:
                raise UserError(
                    f"{folder.as_posix()} is a class that the training folder lacks. Rename or remove it."
                )
            if not (own := image_files(folder)) and split == "train":
                raise UserError(f"{folder.as_posix()} holds no image. Add some, or remove the folder.")
            depth = len(folder.parts)
            found.files.extend((file, numbers[name]) for file in own)
            found.splits.extend([split] * len(own))
            found.below.extend(tuple(map(_folded, file.parts[depth:-1])) for file in own)
    return found


def _folded(name: str) -> str:
    """Normalise a folder's name, so that Cat in one split is cat in another."""
    return _composed(name).casefold()


def _split_folders(path: Path) -> dict[str, Path]:
    """Map each split to its folder. With no folder for training, `path` itself is that."""
    folders = _subfolders(path)
    # A class may be named "train".
    trains = [child for name, child in folders.items() if _SPLITS.get(name) == "train" and _subfolders(child)]
    if not trains or (
        len(folders) > 1 and len(_split_kinds(folders)) == 1 and _are_classes_of_clips(folders)
    ):
        return {"train": path}
    splits: dict[str, Path] = {}
    for name, folder in folders.items():
        if name in _SPLITS:
            if (other := splits.setdefault(_SPLITS[name], folder)) != folder:
                raise UserError(f"{other.as_posix()} and {folder.name} name the same split. Merge them.")
        elif _subfolders(folder).keys() & _subfolders(trains[0]).keys():
            raise UserError(
                f"{folder.as_posix()} holds the classes, but is not named train, val or test. Rename it, or "
                f"move it out of {path.as_posix()}."
            )
        else:
            log.warning("Leaving out %s, which is not named train, val or test.", folder.as_posix())
    return splits


def _are_classes_of_clips(folders: Mapping[str, Path]) -> bool:
    """Tell whether every folder contains numbered clips, so that one named `train` is a class too."""
    inner = [_subfolders(folder) for folder in folders.values()]
    return all(inner) and all(_is_numbered(name) and not name.isdigit() for names in inner for name in names)


def _require_classes(path: Path, classes: Mapping[str, Path], *, has_group: bool) -> None:
    """Refuse folders that would teach the model to tell apart splits, sources, or pictures and masks."""
    names, where = listing(child.name for child in classes.values()), path.as_posix()
    if len(classes) < 2:
        raise UserError(f"{where} needs a folder for each class, and has {len(classes)}. {_LAYOUTS}")
    inner = Counter(_folded(child.name) for folder in classes.values() for child in _folders_in(folder))
    if len(_split_kinds(classes)) > 1:
        raise UserError(f"The folders of {where} ({names}) name splits, and not classes. {_LAYOUTS}")
    if classes.keys() & _IMAGES and classes.keys() & _MASKS:
        raise UserError(f"The folders of {where} ({names}) hold images and their labels. {_LAYOUTS}")
    if len(_split_kinds(inner)) > 1 or (inner.keys() & _IMAGES and inner.keys() & _MASKS):
        raise UserError(
            f"The classes of {where} hold folders that are no groups: {listing(inner)}. {_LAYOUTS}"
        )
    shared = sorted(name for name, count in inner.items() if count > 1)
    # Clips and patients are numbered, and there are more of them than classes.
    are_groups = all(map(_is_numbered, shared)) and not (
        all(map(_is_numbered, classes)) and len(classes) > len(inner)
    )
    if len(shared) > max(1, len(inner) / 2) and not are_groups and not has_group:
        raise UserError(
            f"The folders of {where} ({names}) hold the same folders ({listing(shared)}), which may be the "
            f"real classes. {_LAYOUTS} If the outer ones are the classes, set data.params.group to folder, "
            "or to false if the inner ones are no groups."
        )


def _split_kinds(names: Iterable[str]) -> set[str]:
    """Return the splits that words in these folder names stand for."""
    words = {word for name in names for word in re.findall("[a-z]+", name)}
    return {(_SPLITS | {"dev": "val", "eval": "test"}).get(word, "") for word in words} - {""}


def _is_numbered(name: str) -> bool:
    return any(map(str.isdigit, name))


def _warn_of_loose_images(folder: Path) -> None:
    names = [file.name for file in folder.iterdir() if file.suffix.lower() in SUFFIXES]
    if loose := sorted(filter(_is_wanted, names)):
        log.warning(
            "Leaving out the images of %s that are in no class: %s.", folder.as_posix(), listing(loose)
        )


def _subfolders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for child in _folders_in(folder):
        if (other := found.setdefault(_folded(child.name), child)) != child:
            raise UserError(
                f"{other.as_posix()} and {child.name} differ only in their letter case. Merge them."
            )
    return dict(sorted(found.items()))


def _folders_in(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return [Path(entry) for entry in entries if entry.is_dir() and _is_wanted(entry.name)]


def _is_wanted(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _STRAY


def _composed(name: str) -> str:
    """Compose a name's accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", name)
