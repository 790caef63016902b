"""The work that every contender does. It imports only torch, so that the peers' environment can run it.

The network reads the clock, so each contender is timed alike: from one forward pass to a later one.
"""

import os
import time
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

WARM_UP = 50
BATCH_SIZES = {"mlp": 32, "dataset": 32, "cnn": 64}
EXAMPLES = 8192


class Clocked(nn.Sequential):
    """Prints the time per step as the last of BENCH_STEPS steps begins."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.passes, self.last, self.began = count(1), int(os.environ["BENCH_STEPS"]), 0.0

    def forward(self, inputs: Tensor) -> Any:
        number = next(self.passes)
        if number == WARM_UP:
            self.began = time.perf_counter()
        elif number == self.last:
            print(f"microseconds per step: {1e6 * (time.perf_counter() - self.began) / (number - WARM_UP)}")
        return super().forward(inputs)


class Ordinary(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, inputs: Tensor, targets: Tensor) -> None:
        self.inputs, self.targets = inputs, targets

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.targets[index]


def examples(work: str) -> Dataset[Any]:
    source = torch.Generator().manual_seed(0)
    inputs = torch.randn(EXAMPLES, *((1, 28, 28) if work == "cnn" else (64,)), generator=source)
    targets = torch.randint(10, (EXAMPLES,), generator=source)
    return (Ordinary if work == "dataset" else TensorDataset)(inputs, targets)


def network(work: str) -> nn.Module:
    if work != "cnn":
        return Clocked(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    return Clocked(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )


def data(path: Path, work: str) -> Any:
    from expcore import Data

    return Data(examples(work))
