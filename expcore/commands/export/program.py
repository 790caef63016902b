"""Exports a task's forward pass as a program that needs only torch, and checks it against the task."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from expcore.task import Task

ModelInput = Tensor | dict[str, Tensor]
"""A dict is passed to the task as keyword arguments."""

_SIZES = (1, 2, 5)
_KEPT = (Tensor, Mapping, list, tuple, int, float, str, type(None))


class _Forward(nn.Module):
    """Holds the bare network, unless the task has a forward pass of its own."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.network = task.model if type(task).forward is Task.forward else task

    def forward(self, inputs: ModelInput) -> Any:
        return _plain(self.network(**inputs) if isinstance(inputs, dict) else self.network(inputs))


def _plain(outputs: Any) -> Any:
    """Keep tensors and plain values. Other classes, such as a key-value cache, need their code to load."""
    if isinstance(outputs, Mapping):
        return {name: _plain(each) for name, each in outputs.items() if isinstance(each, _KEPT)}
    if isinstance(outputs, list | tuple):
        return tuple(_plain(each) for each in outputs if isinstance(each, _KEPT))
    return outputs


def write_program(task: Task, example: ModelInput, path: Path) -> bool:
    """Write the program, and return whether it takes tokens of any length, as it does if the task allows."""
    shapes = {each.shape for each in _tensors(example)}
    are_tokens = all(each.ndim == 2 and not each.is_floating_point() for each in _tensors(example))
    if are_tokens and len(shapes) == 1 and (length := shapes.pop()[1]) > 2:
        with suppress(Exception):  # The task has a fixed length, or a fault that the next try reports.
            run = _traced(task, example, path, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC})
            for shorter in (1, length - 1):
                _require_same(
                    task, _each(example, partial(torch.narrow, dim=1, start=0, length=shorter)), run
                )
            return True
    _traced(task, example, path, {0: Dim.DYNAMIC})
    return False


def _traced(task: Task, example: ModelInput, path: Path, sizes: dict[int, Any]) -> nn.Module:
    shapes = dict.fromkeys(example, sizes) if isinstance(example, dict) else sizes
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(
            _Forward(task).eval(), (_rows(example, 3),), dynamic_shapes=(shapes,), strict=False
        )
        # The example inputs are saved with the program, and may be private data.
        program.example_inputs = (_each(_rows(example, 3), torch.zeros_like),), {}
        torch.export.save(program, path)
        run = torch.export.load(path).module()
        _require_same(task, example, run)
    return run


def write_onnx(task: Task, example: ModelInput, program: Path, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            torch.export.load(program), (), path, dynamo=True, external_data=False, verbose=False
        )
    session = import_module("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(inputs: ModelInput) -> list[Tensor]:
        given = zip(session.get_inputs(), _tensors(inputs), strict=True)
        return list(
            map(torch.from_numpy, session.run(None, {each.name: value.numpy() for each, value in given}))
        )

    _require_same(task, example, run)


def _require_same(task: Task, example: ModelInput, run: Callable[[ModelInput], Any]) -> None:
    for size in _SIZES:
        inputs = _rows(example, size)
        with torch.no_grad():
            expected = _tensors(task(**inputs) if isinstance(inputs, dict) else task(inputs))
            message = f"its outputs are not the task's, for a batch of {size}"
            torch.testing.assert_close(_tensors(run(inputs)), expected, rtol=1e-3, atol=1e-4, msg=message)


def _rows(example: ModelInput, count: int) -> ModelInput:
    return _each(example, lambda tensor: tensor[torch.arange(count) % len(tensor)])


def _each(example: ModelInput, change: Callable[[Tensor], Tensor]) -> ModelInput:
    return (
        {name: change(each) for name, each in example.items()}
        if isinstance(example, dict)
        else change(example)
    )


def _tensors(value: Any) -> list[Tensor]:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [value] if isinstance(value, Tensor) else [each for part in parts for each in _tensors(part)]
