"""Learns digits from few labels: pretrains on unlabelled ones, fine-tunes, and distils."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from expcore import Data, Task
from expcore.data import table
from expcore.tasks import Classification

Batch = tuple[Tensor, Tensor]


def digits(path: Path, labelled: int | None = None) -> Data:
    """Read the digits, and keep only the first `labelled` training examples of each class."""
    data = table(path, label="digit", scale="shared")
    if labelled is not None:
        inputs, targets = data.train.tensors
        kept = torch.cat([torch.where(targets == digit)[0][:labelled] for digit in range(10)])
        data.train = TensorDataset(inputs[kept], targets[kept])
    return data


def moved_right(path: Path) -> TensorDataset:
    """Return the test digits, each moved by one pixel."""
    inputs, targets = digits(path).test.tensors
    return TensorDataset(inputs.view(-1, 8, 8).roll(1, dims=2).flatten(1), targets)


class Network(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.head = nn.Linear(width, 10)

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.head(self.body(inputs))
        return logits


class Masked(Task):
    """Restores the pixels that are hidden from the body. It never sees a label."""

    model: Network

    def __init__(self, model: Network, hidden: float = 0.4) -> None:
        super().__init__(model)
        self.decoder, self.hidden = nn.Linear(model.head.in_features, 64), hidden

    def loss(self, batch: Batch) -> Tensor:
        pixels = batch[0]
        shown = pixels * (torch.rand_like(pixels) > self.hidden)
        return functional.mse_loss(self.decoder(self.model.body(shown)), pixels)


class Distil(Classification):
    """Learns the teacher's answers in place of the labels, and is scored on the labels."""

    def __init__(self, model: Network, teacher: Task) -> None:
        super().__init__(model)
        self.teacher = teacher

    def loss(self, batch: Batch) -> Tensor:
        return functional.cross_entropy(self.model(batch[0]), self.teacher(batch[0]).softmax(1))
