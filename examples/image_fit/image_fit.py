"""Two networks that together map a pixel's coordinates to its colour."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from expcore import Data, Task


def pixels(path: Path, size: int = 48) -> Data:
    """The pixels of a PNG or JPEG, or for any other file of a pattern of rings."""
    axis = torch.linspace(-1, 1, size)
    points = torch.cartesian_prod(axis, axis)
    if path.suffix.lower() in (".png", ".jpg", ".jpeg"):
        with Image.open(path) as picture:
            colours = torch.tensor(np.array(picture.convert("RGB").resize((size, size)))).flatten(0, 1) / 255
    else:
        colours = (1 + torch.sin(torch.cdist(points, torch.eye(3, 2) / 2) * torch.tensor([6, 12, 24]))) / 2
    # The aim is to reproduce this one image, so it is its own validation set.
    image = TensorDataset(points, colours)
    return Data(train=image, val=image, info={"size": size})


class Field(nn.Module):
    """The number of `octaves` sets how fine a detail it can draw."""

    frequencies: Tensor

    def __init__(self, octaves: int, width: int = 64) -> None:
        super().__init__()
        self.register_buffer("frequencies", 2.0 ** torch.arange(octaves))
        self.layers = nn.Sequential(
            nn.Linear(4 * octaves, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3)
        )

    def forward(self, points: Tensor) -> Tensor:
        angles = (points[..., None] * self.frequencies).flatten(1)
        colours: Tensor = self.layers(torch.cat([angles.sin(), angles.cos()], 1))
        return colours


class ImageFit(Task):
    goals = {"loss": "min", "psnr": "max"}

    def __init__(self, coarse: nn.Module, detail: nn.Module, total_steps: int) -> None:
        super().__init__()
        self.coarse, self.detail, self.total_steps = coarse, detail, total_steps

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        rough = self.coarse(points)
        return rough, rough + self.detail(points)

    def loss(self, batch: list[Tensor]) -> dict[str, Tensor | float]:
        points, colours = batch
        rough, fine = (functional.mse_loss(guess, colours) for guess in self(points))
        share = max(0.0, 1 - 2 * self.step / self.total_steps)  # the coarse network leads for half the run
        return {"loss": share * rough + (1 - share) * fine, "coarse_share": share}

    def evaluate(self, batch: list[Tensor]) -> dict[str, Tensor]:
        points, colours = batch
        rough, fine = self(points)
        return {"rough": rough, "fine": fine, "true": colours}

    def metrics(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        size = self.data.info["size"]
        images = [outputs[name].T.reshape(3, size, size) for name in ("rough", "fine", "true")]
        self.run.log_images("fit", images, columns=3)
        error = functional.mse_loss(outputs["fine"], outputs["true"])
        return {"loss": error, "psnr": -10 * error.log10()}
