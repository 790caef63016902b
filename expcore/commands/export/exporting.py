"""Writes a trained model into a folder that others can use with neither expcore nor the project's code."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from expcore.checkpoint.weights import plain_state, save_weights
from expcore.commands.export.model_card import model_card
from expcore.commands.export.program import ModelInput, write_onnx, write_program
from expcore.errors import UserError
from expcore.experiment import Experiment
from expcore.results.revisions import load_named
from expcore.runs.metadata import Provenance
from expcore.task import Task
from expcore.util.atomic import remove, write_text, writing
from expcore.util.records import write_json
from expcore.util.secrets import redact, redact_settings

log = logging.getLogger("expcore")

FORMAT = 1
WEIGHTS = "weights.safetensors"
PROGRAM = "model.pt2"
ONNX = "model.onnx"
ONNX_WEIGHTS = "model.onnx.data"
"""torch puts weights of more than 1.5 GB here, since an ONNX file cannot hold 2 GB."""
INFO = "info.json"
CARD = "README.md"
_KIND = "expcore export"


def export(
    root: Path, name: str, seed: int | None, output: Path, *, onnx: bool, anyway: bool = False
) -> list[str]:
    """Return the names of the files that were written."""
    _require_own_folder(output)
    if onnx and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("--onnx needs the extra `onnx`. Run `pip install onnx onnxscript onnxruntime`.")
    experiment, (result,) = Experiment(name, current=not anyway), load_named(root, [name])
    task = experiment.load(seed)
    seed, git = task.run.seed, Provenance.read(task.run.folder).git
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
        "classes": task.data.info.get("classes"),
        "preprocessing": redact_settings(
            {key: value for key, value in task.data.info.items() if key != "classes"}
        ),
        "weights_are_whole": type(task).forward is Task.forward or not hasattr(task, "model"),
        "not_exported": {},
    }
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=".export-", dir=output)
    with scratch:
        folder = Path(scratch.name)
        save_weights(folder / WEIGHTS, plain_state(getattr(task, "model", task)))

        def attempt(file: str, write: Callable[[], None]) -> None:
            try:
                write()
            except Exception as error:  # Tracing runs the user's code, and can fail in any way.
                for partial in folder.glob(f"{file}*"):
                    remove(partial)
                why = redact(f"{type(error).__name__}: {error}".strip().partition("\n")[0])
                about["not_exported"][file] = why
                log.warning("%s could not be exported, and the rest is written without it. %s", file, why)

        examples: list[ModelInput] = []

        def trace() -> None:
            examples.append(_example(experiment, task))
            about["input"] = _described(examples[0], any_length=False)
            any_length = write_program(task, examples[0], folder / PROGRAM)
            about["input"] = _described(examples[0], any_length=any_length)

        attempt(PROGRAM, trace)
        if onnx and (folder / PROGRAM).exists():
            attempt(ONNX, lambda: write_onnx(task, examples[0], folder / PROGRAM, folder / ONNX))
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


def _require_own_folder(output: Path) -> None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        if json.loads((output / INFO).read_bytes())["kind"] == _KIND:
            return
    if output.exists() and (not output.is_dir() or any(output.glob("[!.]*"))):
        raise UserError(
            f"{output} exists and is no earlier export, so it is left as it is. Name another folder."
        )


def _example(experiment: Experiment, task: Task) -> ModelInput:
    """A table or a folder of images says what its inputs look like, so its data need not be at hand."""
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
        return {"named": {name: _described(each, any_length=any_length) for name, each in example.items()}}
    return {"shape": [None, None] if any_length else [None, *example.shape[1:]], "dtype": str(example.dtype)}
