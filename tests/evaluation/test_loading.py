import pytest

from expcore.evaluation.loading import only_adds

OLD = b"import torch\nWIDTH = 8\ndef net():\n    return abs(torch.ones(WIDTH))\n"


@pytest.mark.parametrize("more", [b"def other(): pass", b"class Other: pass", b"import math", b"DEPTH = 2"])
def test_a_new_definition_is_an_addition(more):
    assert only_adds(OLD, OLD + more) and only_adds(OLD, more + b"\n" + OLD)


@pytest.mark.parametrize(
    "new",
    [
        OLD.replace(b"ones", b"zeros"),
        OLD.replace(b"WIDTH = 8\n", b""),
        OLD + b"WIDTH = 9",
        OLD + b"def abs(x): return x",
        OLD + b"from math import *",
        OLD + b"torch.set_default_dtype(torch.float64)",
        OLD + b"_ = torch.set_default_dtype(torch.float64)",
        OLD + b"def (",
    ],
)
def test_any_other_edit_is_a_change(new):
    assert not only_adds(OLD, new)
