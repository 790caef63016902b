import numpy as np
import pytest
import torch
from PIL import Image

from expcore import UserError, save_images
from expcore.runs.images import image_grid


def test_images_fill_rows_with_gaps_between():
    images = np.array([10, 20, 30], np.uint8).reshape(3, 1, 1, 1)
    assert image_grid(images)[..., 0].tolist() == [[10, 0, 0, 20], [0] * 4, [0] * 4, [30, 0, 0, 0]]
    assert image_grid(list(images), columns=9)[..., 0].tolist() == [[10, 0, 0, 20, 0, 0, 30]]


def test_values_are_scaled_and_clipped():
    image = torch.tensor([[-9, -1, 0, 1, torch.inf, torch.nan]], dtype=torch.bfloat16, requires_grad=True)
    assert image_grid(image, value_range=(-1, 1)).ravel().tolist() == [0, 0, 128, 255, 255, 0]


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_png_holds_the_pixels_and_repeats_its_bytes(tmp_path, channels):
    image = torch.randint(256, (channels, 5, 7), dtype=torch.uint8)
    save_images(tmp_path / "new/a.png", image)
    save_images(str(tmp_path / "b.png"), image.numpy()[None] / 255)
    assert (tmp_path / "new/a.png").read_bytes() == (tmp_path / "b.png").read_bytes()
    with Image.open(tmp_path / "b.png") as read:
        assert np.array_equal(np.atleast_3d(read), image.permute(1, 2, 0).numpy())


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (np.ones((8, 8, 3)), {}, "shape"),
        (np.ones((0, 3, 8, 8)), {}, "shape"),
        (np.ones(8), {}, "shape"),
        (np.ones((1, 1, 1, 2, 2)), {}, "shape"),
        ([np.ones((2, 2)), np.ones((3, 3))], {}, "one shape"),
        ("cat.png", {}, "real numbers"),
        (np.ones((2, 2)), {"columns": 0}, "columns"),
        (np.ones((2, 2)), {"value_range": (1, 1)}, "value_range"),
    ],
)
def test_bad_input_is_explained(images, options, message):
    with pytest.raises(UserError, match=message):
        image_grid(images, **options)


def test_another_suffix_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"\.png"):
        save_images(tmp_path / "a.jpg", np.ones((2, 2)))
