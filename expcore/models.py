"""Provides networks that train on a table or on images with no code from the user."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from torch import Tensor, nn

from expcore.errors import UserError

__all__ = ["CNN", "MLP"]


class CNN(nn.Module):
    """A convolutional network that halves `info["image"]` to under 8 pixels, doubling `width` each time."""

    def __init__(self, info: Mapping[str, Any], width: int = 16, dropout: float = 0.25) -> None:
        super().__init__()
        if not {"image", "channels", "outputs"} <= info.keys():
            raise UserError("CNN takes its sizes from the data. Set data.target to expcore.data.images.")
        if type(width) is not int or width < 1:
            raise UserError(f"model.params.width is {width!r}. Give a whole number from 1 up.")
        _check_dropout(dropout)
        (rows, columns), channels, layers = info["image"]["size"], info["channels"], list[nn.Module]()
        for stage in count():
            wider = width * 2 ** min(stage, 4)
            layers += [nn.Conv2d(channels, wider, 3, padding=1, bias=False), nn.BatchNorm2d(wider), nn.ReLU()]
            channels = wider
            if min(rows, columns) < 8:
                break
            layers.append(nn.MaxPool2d(2))
            rows, columns = rows // 2, columns // 2
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(
            nn.Flatten(), nn.Dropout(dropout), nn.Linear(channels * rows * columns, info["outputs"])
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images))
        return logits


class MLP(nn.Sequential):
    """Maps `info["features"]` inputs to `info["outputs"]` outputs, by linear layers with ReLU between.

    `hidden` lists the widths, and an empty list gives a linear model. A single output has shape [n],
    like its targets, so that no loss broadcasts one against the other.
    """

    def __init__(
        self, info: Mapping[str, Any], hidden: int | Sequence[int] = (128, 128), dropout: float = 0.0
    ) -> None:
        width, outputs = info.get("features"), info.get("outputs")
        if not isinstance(width, int) or not isinstance(outputs, int):
            raise UserError(
                "MLP takes its sizes from the data. Have the data function return "
                'Data(..., info={"features": <number of inputs>, "outputs": <number of classes or values>}).'
            )
        widths: list[Any] = list(hidden) if isinstance(hidden, list | tuple) else [hidden]
        if not all(type(size) is int and size > 0 for size in widths):
            raise UserError(f"model.params.hidden is {hidden!r}. Give a list of widths, such as [128, 128].")
        _check_dropout(dropout)

        layers: list[nn.Module] = []
        for size in widths:
            # ReLU and dropout share one index, so that the weights' names do not depend on `dropout`.
            activation = nn.Sequential(nn.ReLU(), nn.Dropout(dropout)) if dropout else nn.ReLU()
            layers += [nn.Linear(width, size), activation]
            width = size
        layers.append(nn.Linear(width, outputs))
        if outputs == 1:
            layers.append(nn.Flatten(-2))
        super().__init__(*layers)

    def __getitem__(self, index: int | slice) -> Any:
        # Sequential would build a slice, such as model[:-1], by calling MLP with the layers.
        layers = list(self)[index]
        return nn.Sequential(*layers) if isinstance(layers, list) else layers


def _check_dropout(dropout: Any) -> None:
    if type(dropout) not in (int, float) or not 0 <= dropout < 1:
        raise UserError(f"model.params.dropout is {dropout!r}. Give a number from 0 to below 1.")
