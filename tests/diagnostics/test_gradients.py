import math

import pytest
import torch
from torch import nn

from expcore import UserError
from expcore.diagnostics import GradientWatch, gradient_norm, scale_gradient


def with_gradient(gradient):
    parameter = nn.Parameter(torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device))
    parameter.grad = gradient
    return parameter


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, -1, math.inf, -math.inf])
def test_the_norm_is_that_of_one_long_vector(p):
    table = nn.Embedding(2, 2, sparse=True)
    table(torch.tensor([0, 0, 1])).sum().backward()
    gradients = [
        torch.tensor([3.0, -4.0]),
        torch.full((2,), 6e4).half(),
        torch.ones(1).double(),
        torch.ones(0),
    ]
    parameters = [table.weight, *map(with_gradient, gradients)]
    joined = torch.cat([each.grad.to_dense().double().flatten() for each in parameters])
    found = gradient_norm([*parameters, parameters[1], nn.Parameter(torch.ones(1))], p)
    assert found.item() == pytest.approx(torch.linalg.vector_norm(joined, p).item(), rel=1e-5)


def test_the_norm_of_a_module_a_tensor_and_no_gradients():
    layer = nn.Linear(3, 1)
    assert gradient_norm(layer) == gradient_norm([]) == 0
    layer(torch.ones(3)).backward()
    assert (gradient_norm(layer), gradient_norm(layer.bias)) == (2, 1)


def test_the_norm_reads_no_value():
    assert gradient_norm([with_gradient(torch.ones(2, device="meta"))]).is_meta


def test_scaling_changes_only_the_gradient_of_its_own_branch():
    x = torch.tensor([2.0], requires_grad=True)
    scaled = scale_gradient(x, -3)
    assert torch.equal(scaled, x)
    (scaled.relu_() + x).backward()
    assert x.grad == -2
    assert not scale_gradient(x.detach(), 2).requires_grad


@pytest.mark.parametrize(("measure", "expected"), [("norm", 20 / 3), ("abs", 28 / 6)])
def test_a_watch_takes_the_mean_over_rows(measure, expected):
    watch = GradientWatch(measure)
    for gradient in [[3.0, -4.0], [3.0, 4.0]], [[6.0, 8.0]]:
        watch("x", torch.zeros(len(gradient), 2, requires_grad=True)).backward(torch.tensor(gradient))
    watch("constant", torch.ones(1))
    assert watch.means() == {"x": pytest.approx(expected)}


def test_a_parameter_watched_every_step_counts_once_a_step():
    watch, parameter = GradientWatch(), nn.Parameter(torch.ones(1))
    for size in 1, 2, 6:
        (watch("b", watch("a", parameter)) * size).backward()
    assert watch.means() == {"a": 3, "b": 3}
    watch.reset("a")
    assert watch.means() == {"b": 3}
    watch.reset()
    assert watch.means() == {}


def test_an_unknown_measure_is_refused():
    with pytest.raises(UserError, match="'norm'"):
        GradientWatch("nrom")
