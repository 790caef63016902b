"""The public functions. They import the dataframe libraries only when called."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from expcore.data.splits import Data
from expcore.errors import UserError, suggestion


def table(
    path: Path | str,
    *,
    label: str,
    val: float | None = 0.15,
    test: float | None = 0.2,
    split_seed: int = 0,
    scale: str | None = "columns",
) -> Data:
    """Read a CSV of numbers as `(inputs, class)` examples."""
    import pandas as pd

    frame = pd.read_csv(path)
    if label not in frame:
        raise UserError(f"{path} has no column {label!r} (data.params.label).{suggestion(label, frame)}")
    targets, classes = pd.factorize(frame.pop(label), sort=True)
    inputs = frame.to_numpy(float)
    place = np.random.RandomState(split_seed).permutation(len(inputs)) / len(inputs)
    held = (val or 0) + (test or 0)
    train = place >= held
    if scale in ("columns", "shared"):
        axis = 0 if scale == "columns" else None
        inputs = (inputs - inputs[train].mean(axis)) / np.maximum(inputs[train].std(axis), 1)
    splits = [
        TensorDataset(torch.tensor(inputs[rows]).float(), torch.tensor(targets[rows])) if rows.any() else None
        for rows in (train, ~train & (place >= (test or 0)), place < (test or 0))
    ]
    names = [str(each) for each in classes]
    info = {"features": inputs.shape[1], "outputs": len(names), "classes": names}
    assert splits[0] is not None
    return Data(splits[0], splits[1], splits[2], info=info)
