import inspect
import re

import numpy as np
import pytest
import torch

from expcore.diagnostics import logged, timed


@pytest.fixture(autouse=True)
def listening(caplog):
    caplog.set_level("INFO", "expcore")


def count(*values: object, label: str = "") -> int:
    """Counts."""
    return len(values)


def test_arguments_appear_by_shape(caplog):
    endless = []
    endless.append(endless)
    assert logged(count)(torch.ones(2, 3), {"x": np.ones(4)}, ([[1], [2]], 5), label="a") == 3
    assert caplog.messages == ["count(Tensor[2, 3], {'x': ndarray[4]}, (list[2] of list[1], 5), label='a')"]
    assert logged(count)(endless) == 1


@pytest.mark.parametrize("decorator", [logged, timed])
def test_the_signature_is_kept(decorator):
    assert inspect.signature(decorator(count)) == inspect.signature(count)
    assert decorator(count).__doc__ == "Counts."


def test_a_duration_is_logged_even_on_failure(caplog):
    assert timed(count)(1) == 1
    with pytest.raises(ZeroDivisionError):
        timed(divmod)(1, 0)
    assert re.fullmatch(r"count took [\d.]+m?s\|divmod failed after [\d.]+m?s", "|".join(caplog.messages))


@pytest.mark.cuda
def test_timing_waits_for_the_gpu():
    square = torch.ones(8192, 8192, device="cuda")
    timed(torch.mm)(square, square)
    assert torch.cuda.current_stream().query()
