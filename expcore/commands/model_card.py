"""Writes the README of an export: what the model is, how well it did, and how to use it."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from expcore.data.image_folders import decoding
from expcore.data.tables import spelling
from expcore.data.tables.spelling import canonical, category_finder, key, loose_form
from expcore.results.summary import Summary
from expcore.util.text import Block, Heading, Table, as_markdown, counted, escape_markdown, number

_FILES = {
    "info.json": "the class names, the preprocessing, the metrics and the params",
    "weights.safetensors": "the network's own state dict, for its class's load_state_dict",
    "model.pt2": "a torch.export program for any batch size, which needs only torch",
    "model.onnx": "the same program in ONNX",
    "model.onnx.data": "the weights of model.onnx, which must stay beside it",
}
_LOAD = """import json

import torch

with open("info.json", encoding="utf-8") as file:
    info = json.load(file)
model = torch.export.load("model.pt2").module()
"""
_WEIGHTS_ONLY = """from safetensors.torch import load_file

network.load_state_dict(load_file("weights.safetensors"))
"""
_IMAGE = """

def prepare(path):
    about = info["preprocessing"]["image"]
    with Image.open(path) as stored:
        pixels = decode(stored, about).transpose(1, 2, 0)
    return torch.tensor((pixels / 255 - about["mean"]) / about["std"], dtype=torch.float32).permute(2, 0, 1)


def run(paths):
    return model(torch.stack([prepare(path) for path in paths]))
"""
_ROW_IMPORTS = """
import math
from collections.abc import Mapping
from typing import Any


"""
_TABLE = """

def prepare(row):
    return torch.tensor(encode_row(row, info["preprocessing"]), dtype=torch.float32)


def run(rows):
    return model(torch.stack([prepare(row) for row in rows]))
"""


def model_card(about: Mapping[str, Any], files: Sequence[str], summary: Summary) -> str:
    """Return the README's text, from the content of info.json and the names of the exported `files`."""
    params, prepared = about["params"], about["preprocessing"]
    edits = ", with uncommitted edits" if about["uncommitted_edits"] else ""
    origin = f" at commit {about['commit']}{edits}" if about["commit"] else ""
    estimates = {metric: summary.estimate(metric) for metric in about["metrics"]}
    rows = [
        [metric, number(value), number(estimates[metric].mean), number(estimates[metric].std)]
        for metric, value in about["metrics"].items()
    ]
    blocks: list[Block] = [
        f"This is seed {about['seed']} of {about['name']}, trained on "
        f"{params.get('data.path', 'no dataset')}{origin}.",
        Table(["metric", "this model", f"mean of {counted(len(summary.seeds), 'seed')}", "std"], rows),
        Table(["file", "contains"], [[file, _FILES[file]] for file in files]),
        *(f"{file} could not be exported: {why}" for file, why in about["not_exported"].items()),
    ]
    if about["stale"]:
        blocks.insert(0, f"This model is stale. Changed since it was made: {'; '.join(about['stale'])}.")
    if not about["weights_are_whole"]:
        blocks.append(
            "The task adds steps of its own around the network. The program has them, and the state dict "
            "has not."
        )
    if "model.pt2" in files:
        code = _LOAD
        if "image" in prepared:
            code += _source(decoding) + _IMAGE
        elif "reading" in prepared:
            code += _source(spelling) + _ROW_IMPORTS + inspect.getsource(encode_row) + _TABLE
        blocks += [
            Heading("Use"),
            f"Use torch {about['torch']}. torch.export.load can run code, so load only a file that you "
            "trust.",
            *_outputs(about),
        ]
    else:
        code = _WEIGHTS_ONLY
        blocks += [Heading("Use"), "Build the network as the params in info.json say, and load its weights."]
    title = escape_markdown(str(params.get("model.target") or params.get("task.target")))
    return f"# {title}\n\n{as_markdown(blocks)}\n\n```python\n{code}```\n"


def _source(module: ModuleType) -> str:
    """Return a module's code, less its docstring and its imports from expcore, so that the card runs it."""
    code = inspect.getsource(module).split('"""', 2)[2]
    return re.sub(r"(?m)^from expcore.*\n\n", "", code).removeprefix("\n")


def _outputs(about: Mapping[str, Any]) -> list[Block]:
    if about["classes"]:
        return [
            "The outputs are logits, in the order of classes in info.json. A single logit is the second "
            "class's."
        ]
    if "target_scale" in about["preprocessing"]:
        return [
            "To get the label's own units, multiply an output by target_scale and add target_mean, from "
            "info.json."
        ]
    return ["info.json gives the shape of the input."]


# A model card includes this function, so it may use only `_ROW_IMPORTS` and spelling.py.
def encode_row(row: Mapping[Any, Any], about: Mapping[str, Any]) -> list[float]:
    """Encode a row as `expcore predict` does. It maps names to values, like pandas' `to_dict("records")`."""
    values = {key(str(name)): value for name, value in row.items()}
    reading = about["reading"]
    names, markers = list(map(key, reading["names"])), reading["missing"]
    if reading["header"] is False or (reading["header"] is not True and values.keys().isdisjoint(names)):
        unlabelled = [name for name in names if name != key(about["label"])]
        values = dict(zip(names if len(row) == len(names) else unlabelled, row.values(), strict=True))
    missing = {"", *(loose_form(word) for word in markers if word[-1:].isdigit()), *map(str.lower, markers)}
    inputs = []
    for column in about["columns"]:
        value = values[key(column["name"])]
        text = str(value).strip()
        is_null = not isinstance(value, str) and text in ("None", "nan", "<NA>", "NaT")
        is_missing = (
            is_null or text.lower() in missing or (text[-1].isdigit() and loose_form(text) in missing)
        )
        if "categories" in column:
            index = -1 if is_missing else category_finder(column["categories"])(canonical(text))
            inputs += [float(place == index) for place in range(len(column["categories"]))]
            continue
        if not is_missing and isinstance(value, str) and "," in (reading["decimal"], reading.get("mark")):
            raise ValueError(
                f"{column['name']} is the text {value!r}, whose mark is in doubt. Give a number."
            )
        number = column["fill"] if is_missing else float({"true": "1", "false": "0"}.get(text.lower(), text))
        if not math.isfinite(number):
            raise ValueError(f"{column['name']} is {value!r}. Give a finite number, or None.")
        limit = column.get("limit", math.inf)
        inputs.append(max(-limit, min(limit, (number - column["center"]) * column["factor"])))
    return inputs
