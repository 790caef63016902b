"""Folders of images as people really have them."""

import json
import shutil
import struct
import zlib
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from expcore import UserError
from expcore.data import image_folders, images
from expcore.data.image_folders.preprocessing import Preprocessing
from expcore.models import CNN

SPLITS = ("train", "val", "test")


def write_images(folder, count=10, classes=("cat", "dog"), size=(12, 12), mode="RGB"):
    """The first class is darker. Each split's folder gets other images."""
    source = np.random.RandomState(list(folder.name.encode()) if folder.name in SPLITS else 0)
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = source.randint(0, 128, (*size, 3)) + 127 * label // (len(classes) - 1)
            Image.fromarray(pixels.astype(np.uint8)).convert(mode).save(folder / name / f"{number}.png")
    return folder


def stacked(split):
    return torch.stack([split[index][0] for index in range(len(split))])


def names(split):
    return {f"{path.parent.name}/{path.name}" for path, _ in split.files}


def test_by_default_it_holds_out_shares_normalises_by_training_and_does_not_augment(tmp_path):
    data = images(write_images(tmp_path, 20))
    assert [len(each) for each in (data.train, data.val, data.test)] == [26, 6, 8]
    assert len(names(data.train) | names(data.val) | names(data.test)) == 40
    assert Counter(label for _, label in data.test.files) == {0: 4, 1: 4}
    train = stacked(data.train)
    assert torch.equal(train, stacked(data.train))
    assert train.mean((0, 2, 3)).abs().max() < 1e-5
    assert (train.std((0, 2, 3)) - 1).abs().max() < 1e-3
    assert (data.info["classes"], data.info["image"]["size"]) == (["cat", "dog"], [12, 12])


def test_a_messy_folder_gives_what_a_clean_one_does(tmp_path):
    clean = tmp_path / "clean"
    for split in ("train", "val", "test"):
        write_images(clean / split, 5, size=(8, 12), mode="L")
    messy = shutil.copytree(clean, tmp_path / "messy")
    cat = messy / "train/cat"
    opened = [Image.open(clean / f"train/cat/{number}.png") for number in range(5)]
    exif = Image.Exif()
    exif[0x0112] = 6
    opened[0].rotate(90, expand=True).save(cat / "0.png", exif=exif)
    Image.fromarray(np.asarray(opened[1]).astype(np.uint16) * 257).save(cat / "1.png")
    opened[2].convert("LA").save(cat / "2.png")
    (cat / "3.png").rename(cat / "3.PNG")
    for stray in (messy / ".DS_Store", cat / "._0.png", cat / "Thumbs.db", cat / "notes.txt"):
        stray.write_text("stray")
    write_images(messy / "train/.ipynb_checkpoints")
    (messy / "val/dog").rename(messy / "val/Dog")
    (messy / "val").rename(messy / "Validation")
    expected, found = images(clean), images(messy)
    assert found.info == expected.info
    assert found.info["image"]["size"] == [8, 12]
    for split in ("train", "val", "test"):
        assert torch.equal(stacked(getattr(found, split)), stacked(getattr(expected, split)))


def test_mixed_sizes_and_modes_give_one_shape_that_the_network_takes(tmp_path):
    write_images(tmp_path, 6, size=(20, 30))
    for number, mode in enumerate(["1", "P", "CMYK", "RGBA", "L"]):
        Image.new(mode, (9 + 40 * number, 33)).save(
            tmp_path / f"cat/odd{number}.{'jpg' if mode == 'CMYK' else 'png'}"
        )
    data = images(tmp_path, val=0, test=0)
    assert stacked(data.train).shape == (17, 3, 20, 20)
    assert data.train.plain([path.name for path, _ in data.train.files].index("odd3.png")).min() == 255
    for size in (1, [7, 40], 224):
        data = images(tmp_path, size=size)
        assert CNN(data.info, width=2)(stacked(data.val)).shape == (len(data.val), 2)


def test_a_folder_too_large_for_memory_gives_the_same_examples(tmp_path, monkeypatch):
    expected = images(write_images(tmp_path), size=8)
    monkeypatch.setattr(image_folders, "_MOST_BYTES", 0)
    found = images(tmp_path, size=8)
    assert found.train.pixels is None
    assert torch.equal(stacked(found.train), stacked(expected.train))


def test_only_training_images_are_augmented(tmp_path):
    plain = images(write_images(tmp_path))
    np.random.seed(0)
    flipped, shifted, mirrored = (
        images(tmp_path, **each) for each in ({"flip": True}, {"crop": 2}, {"transform": ImageOps.mirror})
    )
    for data in (flipped, shifted, mirrored):
        assert torch.equal(stacked(data.val), stacked(plain.val))
    pairs = list(zip(stacked(flipped.train), stacked(plain.train), strict=True))
    assert {(torch.equal(new, old), torch.equal(new, old.flip(-1))) for new, old in pairs} == {
        (True, False),
        (False, True),
    }
    assert stacked(shifted.train).shape == stacked(plain.train).shape
    assert not torch.equal(stacked(shifted.train), stacked(plain.train))
    assert torch.equal(stacked(mirrored.train), stacked(plain.train).flip(-1))


def test_folds_test_each_image_once(tmp_path):
    write_images(tmp_path)
    assert Counter(
        Counter(
            name for fold in range(4) for name in names(images(tmp_path, fold=fold, folds=4).test)
        ).values()
    ) == {1: 20}


def test_a_class_may_be_named_train(tmp_path):
    assert images(write_images(tmp_path, classes=("bus", "train"))).info["classes"] == ["bus", "train"]


def write_noise(top, files):
    source = np.random.RandomState(0)
    for file in files:
        (top / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(source.randint(0, 256, (6, 6), np.uint8)).save(top / file)
    return top


def layout(top, *levels, count=4):
    return write_noise(top, ["/".join(path) + ".png" for path in product(*levels, map(str, range(count)))])


PETS, CLIPS = ("cat", "dog"), [f"clip-{number}" for number in range(10)]


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ([("train", "test")], "name splits, and not classes"),
        ([("seg_train", "seg_test"), PETS], "name splits, and not classes"),
        ([("train", "dev"), PETS], "dev holds the classes, but is not named train, val or test"),
        ([PETS, ("train", "test")], "hold folders that are no groups: t"),
        ([("images", "masks")], "hold images and their labels"),
        ([("train", "val"), ("images", "labels")], "hold images and their labels"),
        ([("photo", "sketch"), PETS], r"the same folders \(cat, dog\), which may be the real classes"),
        ([("8863", "8864", "8865"), ("0", "1")], "may be the real classes"),
        ([("pets",), PETS], "needs a folder for each class, and has 1"),
        ([], "needs a folder for each class, and has 0"),
    ],
)
def test_a_layout_that_cannot_mean_classes_is_refused(tmp_path, levels, message):
    with pytest.raises(UserError, match=message) as refusal:
        images(layout(tmp_path, *levels))
    assert "dev" in message or "CLASS/GROUP/1.png" in str(refusal.value)


@pytest.mark.parametrize(
    ("levels", "options"),
    [
        ([("mask", "no_mask")], {}),
        ([("invalid", "valid")], {}),
        ([PETS, ("images",)], {}),
        ([("bus", "train"), CLIPS], {}),
        ([PETS, ("indoor", "outdoor")], {"group": False}),
        ([PETS, ("ann", "bob", "cy", "di")], {"group": "folder"}),
    ],
)
def test_ordinary_layouts_are_read(tmp_path, levels, options):
    assert images(layout(tmp_path, *levels), **options).info["classes"] == list(levels[0])


def folders(split):
    return {path.parent.name for path, _ in split.files}


@pytest.mark.parametrize("options", [{}, {"group": "folder"}, {"fold": 2, "folds": 5}])
@pytest.mark.parametrize("wrapper", [[], [("frames",)]])
def test_a_subfolder_stays_whole_in_every_class(tmp_path, options, wrapper):
    data = images(layout(tmp_path, PETS, *wrapper, CLIPS), **options)
    assert [len(folders(each)) for each in (data.train, data.val, data.test)] == [6, 2, 2]
    assert set(data.test.groups) == folders(data.test)
    assert data.info["adjusted"]["groups_kept_whole"] == 10
    loose = images(tmp_path, group=False)
    assert folders(loose.test) <= folders(loose.train) and "adjusted" not in loose.info


def test_a_subfolder_in_two_of_the_users_splits_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"subfolders of one name \(clip-0, .*group to false"):
        images(layout(tmp_path, ("train", "test"), PETS, CLIPS))


def contents(split):
    return {split.plain(index).tobytes() for index in range(len(split))}


def assert_no_image_is_in_two_splits(data):
    found = [contents(each) for each in (data.train, data.val, data.test)]
    assert sum(map(len, found)) == len(set().union(*found))


@pytest.mark.parametrize("options", [{}, {"fold": 0, "folds": 3}])
@pytest.mark.parametrize("memory", [0, 10**9])
def test_copies_stay_in_one_split(tmp_path, monkeypatch, options, memory):
    monkeypatch.setattr(image_folders, "_MOST_BYTES", memory)
    layout(tmp_path, PETS, count=20)
    for number in range(15):
        shutil.copy(tmp_path / f"cat/{number}.png", tmp_path / PETS[number % 2] / f"copy {number}.png")
    data = images(tmp_path, **options)
    assert_no_image_is_in_two_splits(data)
    assert len(data.train) + len(data.val) + len(data.test) == 55


def test_copies_of_the_users_test_images_are_dropped_however_they_were_saved(tmp_path):
    layout(tmp_path, SPLITS, PETS)
    shutil.copy(tmp_path / "test/cat/0.png", tmp_path / "train/cat/copy.png")
    shutil.copy(tmp_path / "test/cat/1.png", tmp_path / "val/dog/copy.png")
    shutil.copy(tmp_path / "val/cat/2.png", tmp_path / "train/cat/other.png")
    shutil.copy(tmp_path / "test/cat/0.png", tmp_path / "test/cat/twice.png")
    Image.open(tmp_path / "test/dog/0.png").save(tmp_path / "train/dog/resaved.bmp")
    data = images(tmp_path)
    assert_no_image_is_in_two_splits(data)
    assert [len(each) for each in (data.train, data.val, data.test)] == [8, 8, 9]
    assert data.info["adjusted"] == {"copies_dropped": 4}
    assert images(tmp_path, size=1).info["adjusted"] == {"copies_dropped": 4}


def test_a_blank_frame_in_every_clip_does_not_join_the_clips(tmp_path):
    for folder in layout(tmp_path, PETS, CLIPS).glob("*/*"):
        Image.new("L", (6, 6)).save(folder / "blank.png")
    data = images(tmp_path)
    assert_no_image_is_in_two_splits(data)
    assert (len(folders(data.test)), data.info["adjusted"]["copies_dropped"]) == (2, 16)


def save_deep_colour(path, values):
    """Write a PNG of 16-bit RGB, which Pillow cannot."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def drawn(content, colour):
    return Image.merge(
        "LA", [Image.new("L", (8, 8), colour), Image.fromarray((255 * content).astype(np.uint8))]
    )


KINDS = {
    "12 bits": lambda path, content: Image.fromarray((4095 * content).astype(np.uint16)).save(path, "PNG"),
    "dim": lambda path, content: Image.fromarray((90 + 160 * content).astype(">u2")).save(path, "TIFF"),
    "offset": lambda path, content: Image.fromarray((32000 + 900 * content).astype(np.uint16)).save(
        path, "PNG"
    ),
    "signed": lambda path, content: Image.fromarray((2000 * content - 1000).astype(np.int32)).save(
        path, "TIFF"
    ),
    "float": lambda path, content: Image.fromarray(content.astype(np.float32) / 1000).save(path, "TIFF"),
    "12-bit colour": lambda path, content: save_deep_colour(path, np.dstack([4095 * content] * 3)),
    "white drawing": lambda path, content: drawn(content, 255).save(path, "PNG"),
    "black drawing": lambda path, content: drawn(content, 0).save(path, "PNG"),
    "both drawings": lambda path, content: drawn(content, 255 * (int(path.stem) % 2)).save(path, "PNG"),
}


def write_kind(top, kind):
    """Return the content, from 0 to 1, of each file."""
    source, written = np.random.RandomState(0), {}
    for name, number in product(PETS, range(10)):
        (top / name).mkdir(parents=True, exist_ok=True)
        written[top / name / f"{number}.png"] = source.rand(8, 8)
    for path, content in written.items():
        KINDS[kind](path, content)
    return written


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_keeps_its_content_in_training_and_afterwards(tmp_path, kind):
    written = write_kind(tmp_path, kind)
    data = images(tmp_path)
    stored = Preprocessing(json.loads(json.dumps(data.info["image"])), strict=True)
    assert stacked(data.train).std() == pytest.approx(1, abs=0.01)
    for (path, _), inputs in zip(data.test.files, stacked(data.test), strict=True):
        assert abs(np.corrcoef(inputs[0].flatten(), written[path].flatten())[0, 1]) > 0.999
        assert torch.equal(stored(path), inputs)
    mirrored = images(tmp_path, transform=ImageOps.mirror)
    torch.testing.assert_close(stacked(mirrored.train), stacked(data.train).flip(-1), atol=0.02, rtol=0)


def test_the_range_comes_from_the_training_split_and_cuts_nothing_off(tmp_path):
    write_kind(tmp_path, "12 bits")
    before = images(tmp_path)
    Image.fromarray(np.arange(64, dtype=np.uint16).reshape(8, 8) * 200).save(before.test.files[0][0])
    after = images(tmp_path)
    assert after.info == before.info
    assert len(after.test[0][0].unique()) == 64


def test_a_run_that_stored_no_range_or_ground_reads_images_as_it_did(tmp_path):
    prepare = Preprocessing({"mode": "L", "size": [8, 8], "mean": [0], "std": [1]})
    path, content = write_kind(tmp_path, "12 bits").popitem()
    assert np.array_equal(prepare.pixels(path)[0], (4095 * content).astype(np.uint16) >> 8)
    assert prepare.pixels(write_kind(tmp_path, "white drawing").popitem()[0]).min() == 255


def test_a_deep_layout_that_would_lose_bits_is_refused(tmp_path):
    values = np.arange(192, dtype=">u2")
    (write_images(tmp_path) / "cat/deep.ppm").write_bytes(b"P6 8 8 65535\n" + values.tobytes())
    with pytest.raises(UserError, match=r"deep\.ppm .* save it as a PNG"):
        images(tmp_path, val=0, test=0)


def test_a_hot_pixel_and_missing_data_cost_no_content(tmp_path):
    for path, content in write_kind(tmp_path, "float").items():
        content[0, :3] = 1000, np.nan, -3.4e38
        KINDS["float"](path, content)
    inputs = images(tmp_path).test[0][0]
    assert inputs.isfinite().all() and len(inputs.unique()) > 60


@pytest.mark.parametrize(
    ("kind", "message"), [("float", "more than 8 bits"), ("white drawing", "the ground")]
)
def test_a_held_out_image_that_would_come_out_blank_is_refused(tmp_path, kind, message):
    write_images(tmp_path / "train", size=(8, 8))
    write_kind(tmp_path / "test", kind)
    with pytest.raises(UserError, match=f"test/cat/0.png .*{message}"):
        images(tmp_path)


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (
            lambda top: (top / "test/dog/3.png").write_bytes((top / "test/dog/3.png").read_bytes()[:200]),
            {},
            "test/dog/3.png is damaged",
        ),
        (lambda top: (top / "train/cat/1.png").write_text("<html>"), {}, "train/cat/1.png is damaged"),
        (
            lambda top: (top / "test/dog").rename(top / "test/dogs"),
            {},
            "test/dogs is a class that the training folder lacks",
        ),
        (lambda top: (top / "train/bird").mkdir(), {}, "train/bird holds no image"),
        (lambda top: shutil.rmtree(top / "train/dog"), {}, "needs a folder for each class, and has 1"),
        (lambda top: write_images(top / "testing"), {}, "test and testing name the same split"),
        (None, {"fold": 0, "folds": 2}, "has a test folder"),
        (None, {"size": 0}, r"data\.params\.size"),
        (None, {"mean": [0.5, 0.5]}, "mean has 2 values"),
    ],
)
def test_mistakes_are_named(tmp_path, damage, options, message):
    for split in ("train", "test"):
        write_images(tmp_path / split)
    if damage:
        damage(tmp_path)
    with pytest.raises(UserError, match=message):
        images(tmp_path, **options)
