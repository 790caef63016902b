"""Reads the digits, labelled by their class or by whether they are odd."""

from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from expcore import Data
from expcore.data import table


def digits(path: Path, parity: bool = False, labelled: int | None = None) -> Data:
    """Keep the first `labelled` training examples of each digit. Every choice has the same test images."""
    data = table(path, label="digit", scale="shared", val=0.1, test=0.4)
    if labelled is not None:
        inputs, targets = data.train.tensors
        kept = torch.cat([torch.where(targets == digit)[0][:labelled] for digit in range(10)])
        data.train = TensorDataset(inputs[kept], targets[kept])
    if not parity:
        return data
    train, val, test = (
        TensorDataset(split.tensors[0], split.tensors[1] % 2) for split in (data.train, data.val, data.test)
    )
    return Data(train, val, test, info={"features": 64, "outputs": 2, "classes": ["even", "odd"]})
