"""Writes a trained model into a folder that others can use with neither expcore nor the project's code."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.utils.data import IterableDataset, default_collate

from expcore.checkpoint.weights import plain_state, save_weights
from expcore.commands.model_card import model_card
from expcore.errors import UserError
from expcore.experiment import Experiment
from expcore.runs.metadata import Provenance
from expcore.task import Task
from expcore.tasks import Estimator
from expcore.util.atomic import remove, write_text, writing
from expcore.util.records import write_json
from expcore.util.secrets import redact, redact_settings

log = logging.getLogger("expcore")

FORMAT = 1
WEIGHTS = "weights.safetensors"
PROGRAM = "model.pt2"
ONNX = "model.onnx"
ONNX_WEIGHTS = "model.onnx.data"
"""Where torch puts weights of more than 1.5 GB, since an ONNX file is limited to 2 GB."""
INFO = "info.json"
CARD = "README.md"
_KIND = "expcore export"
_SIZES = (1, 2, 5)
_KEPT = (Tensor, Mapping, list, tuple, int, float, str, type(None))

ModelInput = Tensor | dict[str, Tensor]
"""The task's input. A dict is passed as keyword arguments."""


def export(name: str, seed: int | None, output: Path, *, onnx: bool, anyway: bool = False) -> list[str]:
    """Export a seed's model into `output`, and return the names of the files that were written."""
    _require_own_folder(output)
    if onnx and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("--onnx needs the extra `onnx`. Run `pip install onnx onnxscript onnxruntime`.")
    experiment = Experiment(name, current=not anyway)
    result, task = experiment.result, experiment.load(seed)
    if isinstance(task, Estimator):
        raise UserError(
            f"{name} is an Estimator, which is no torch program. Save it with "
            f'`skops.io.dump(expcore.Experiment("{name}").load().estimator, "model.skops")`.'
        )
    seed, info, git = task.run.seed, task.data.info, Provenance.read(task.run.folder).git
    about: dict[str, Any] = {
        "format": FORMAT,
        "kind": _KIND,
        "name": name,
        "seed": seed,
        "commit": result.revision.commit or (git and git.commit),
        "uncommitted_edits": result.revision.commit is None and bool(git and git.dirty),
        "stale": experiment.stale,
        "torch": torch.__version__,
        "metrics": {metric: values[seed] for metric, values in result.summary.scores.items()},
        "params": result.summary.record.params,
        "classes": info.get("classes"),
        "preprocessing": redact_settings({key: value for key, value in info.items() if key != "classes"}),
        "weights_are_whole": type(task).forward is Task.forward or not hasattr(task, "model"),
        "not_exported": {},
    }
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=".export-", dir=output)
    with scratch:
        folder = Path(scratch.name)
        save_weights(folder / WEIGHTS, plain_state(getattr(task, "model", task)))
        with _optional(folder, PROGRAM, about):
            example = _example(experiment, task)
            about["input"] = _described(example, any_length=False)
            about["input"] = _described(example, any_length=write_program(task, example, folder / PROGRAM))
        if onnx and (folder / PROGRAM).exists():
            with _optional(folder, ONNX, about):
                _write_onnx(task, example, folder / PROGRAM, folder / ONNX)
        elif onnx:
            about["not_exported"][ONNX] = f"It is made from {PROGRAM}."
        write_json(folder / INFO, about)
        written = [file for file in (INFO, WEIGHTS, PROGRAM, ONNX, ONNX_WEIGHTS) if (folder / file).exists()]
        write_text(folder / CARD, model_card(about, written, result.summary))
        with writing(output):
            # No file of an earlier export may pass for one of this export's.
            for file in (WEIGHTS, PROGRAM, ONNX, ONNX_WEIGHTS, CARD):
                remove(output / file)
            for file in (*written, CARD):
                (folder / file).replace(output / file)
    return [*written, CARD]


@contextmanager
def _optional(folder: Path, file: str, about: dict[str, Any]) -> Iterator[None]:
    """Go on without `file` if the block fails to write it, and note why in `about`."""
    try:
        yield
    except Exception as error:  # Tracing runs the user's code, and can fail in any way.
        for part in folder.glob(f"{file}*"):
            remove(part)
        why = redact(f"{type(error).__name__}: {error}".strip().partition("\n")[0])
        about["not_exported"][file] = why
        log.warning("%s could not be exported, and the rest is written without it. %s", file, why)


def _require_own_folder(output: Path) -> None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        if json.loads((output / INFO).read_bytes())["kind"] == _KIND:
            return
    if output.exists() and (not output.is_dir() or any(output.glob("[!.]*"))):
        raise UserError(
            f"{output} exists and is no earlier export, so it is left as it is. Name another folder."
        )


def _example(experiment: Experiment, task: Task) -> ModelInput:
    """Make a batch to trace with. That of a table or of images is random, so it needs no data."""
    info, source = task.data.info, torch.Generator().manual_seed(0)
    if "reading" in info and "columns" in info:
        return torch.randn(5, info["features"], generator=source)
    if "image" in info and "channels" in info:
        return torch.randn(5, info["channels"], *info["image"]["size"], generator=source)
    data = experiment.data(task.run.seed)
    split = next(iter(data.held_out().values()), data.train)
    is_stream = isinstance(split, IterableDataset)
    rows = list(islice(split, 5)) if is_stream else [split[index] for index in range(min(5, len(split)))]
    batch = (data.collate or default_collate)(rows)
    inputs = batch[0] if isinstance(batch, list | tuple) else batch
    if isinstance(inputs, Mapping):
        return {key: value for key, value in inputs.items() if isinstance(value, Tensor) and key != "labels"}
    if not isinstance(inputs, Tensor):
        raise UserError(
            f"The model's input is a {type(inputs).__name__}, and not a tensor or a dict of them."
        )
    return inputs


def _described(example: ModelInput, *, any_length: bool) -> dict[str, Any]:
    if isinstance(example, dict):
        return {"named": {name: _described(part, any_length=any_length) for name, part in example.items()}}
    return {"shape": [None, None] if any_length else [None, *example.shape[1:]], "dtype": str(example.dtype)}


class _Forward(nn.Module):
    """The module to export: the bare network, unless the task has a forward pass of its own."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.network = task.model if type(task).forward is Task.forward else task

    def forward(self, inputs: ModelInput) -> Any:
        return _plain(self.network(**inputs) if isinstance(inputs, dict) else self.network(inputs))


def _plain(outputs: Any) -> Any:
    """Keep tensors and plain values. Other classes, such as a key-value cache, need their code to load."""
    if isinstance(outputs, Mapping):
        return {name: _plain(part) for name, part in outputs.items() if isinstance(part, _KEPT)}
    if isinstance(outputs, list | tuple):
        return tuple(_plain(part) for part in outputs if isinstance(part, _KEPT))
    return outputs


def write_program(task: Task, example: ModelInput, path: Path) -> bool:
    """Write the program, and return whether it takes tokens of any length, as it does if the task allows."""
    shapes = {tensor.shape for tensor in _tensors(example)}
    are_tokens = all(tensor.ndim == 2 and not tensor.is_floating_point() for tensor in _tensors(example))
    if are_tokens and len(shapes) == 1 and (length := shapes.pop()[1]) > 2:
        with suppress(Exception):  # The task has a fixed length, or a fault that the next try reports.
            run = _traced(task, example, path, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC})
            for shorter in (1, length - 1):
                shortened = _mapped(example, partial(torch.narrow, dim=1, start=0, length=shorter))
                _require_same(task, shortened, run)
            return True
    _traced(task, example, path, {0: Dim.DYNAMIC})
    return False


def _traced(task: Task, example: ModelInput, path: Path, sizes: dict[int, Any]) -> nn.Module:
    """Export with these dynamic `sizes`, and return the program once it is loaded again and checked."""
    shapes = dict.fromkeys(example, sizes) if isinstance(example, dict) else sizes
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(
            _Forward(task).eval(), (_rows(example, 3),), dynamic_shapes=(shapes,), strict=False
        )
        # The example inputs are saved with the program, and may be private data.
        program.example_inputs = (_mapped(_rows(example, 3), torch.zeros_like),), {}
        torch.export.save(program, path)
        run = torch.export.load(path).module()
        _require_same(task, example, run)
    return run


def _write_onnx(task: Task, example: ModelInput, program: Path, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            torch.export.load(program), (), path, dynamo=True, external_data=False, verbose=False
        )
    session = import_module("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(inputs: ModelInput) -> list[Tensor]:
        given = zip(session.get_inputs(), _tensors(inputs), strict=True)
        outputs = session.run(None, {slot.name: tensor.numpy() for slot, tensor in given})
        return list(map(torch.from_numpy, outputs))

    _require_same(task, example, run)


def _require_same(task: Task, example: ModelInput, run: Callable[[ModelInput], Any]) -> None:
    for size in _SIZES:
        inputs = _rows(example, size)
        with torch.no_grad():
            expected = _tensors(task(**inputs) if isinstance(inputs, dict) else task(inputs))
            message = f"its outputs are not the task's, for a batch of {size}"
            torch.testing.assert_close(_tensors(run(inputs)), expected, rtol=1e-3, atol=1e-4, msg=message)


def _rows(example: ModelInput, count: int) -> ModelInput:
    return _mapped(example, lambda tensor: tensor[torch.arange(count) % len(tensor)])


def _mapped(example: ModelInput, change: Callable[[Tensor], Tensor]) -> ModelInput:
    if isinstance(example, dict):
        return {name: change(tensor) for name, tensor in example.items()}
    return change(example)


def _tensors(value: Any) -> list[Tensor]:
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [value] if isinstance(value, Tensor) else [leaf for part in parts for leaf in _tensors(part)]
