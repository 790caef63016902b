import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from expcore.diagnostics import memory_size

MB = 1_000_000


def megabytes(value):
    return pytest.approx(memory_size(value) / MB, abs=0.05)


def test_storage_counts_once_however_it_is_viewed():
    tensor, array = torch.zeros(MB // 4), np.zeros(MB // 8)
    assert megabytes({"a": tensor, "b": [tensor[:1], tensor.view(2, -1)]}) == 1
    assert megabytes([array[:1], array[1:]]) == 1
    assert megabytes([tensor, tensor.clone(), array]) == 3


def test_a_model_counts_with_its_gradients():
    model = nn.Sequential(nn.Linear(500, 500))
    assert megabytes(model) == 1
    model(torch.ones(500)).sum().backward()
    assert megabytes(model) == 2
    assert megabytes([nn.LazyLinear(500), nn.Linear(500, 500, device="meta")]) == 0


def test_sparse_tensors_frames_keys_and_cycles():
    assert megabytes(torch.ones(MB // 12).to_sparse()) == 1
    assert megabytes(pd.DataFrame({"a": np.zeros(MB // 8)})) == 1
    cycle = {"k" * MB: None}
    cycle["self"] = cycle
    assert megabytes(cycle) == 1
