"""Packs a nested state into one tensor of bytes, as safetensors with JSON, to go among the weights."""

import ast
import json
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from expcore.checkpoint.storable import restored, storable

_TREE = "tree"
_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "dict": dict}


def packed(state: Any) -> Tensor:
    tensors: dict[str, Tensor] = {}

    def encoded(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[key := str(len(tensors))] = value.detach().to("cpu", copy=True).contiguous()
            return ["tensor", key]
        for name, kind in _CONTAINERS.items():
            if isinstance(value, kind):
                items: Any = value.items() if isinstance(value, dict) else value
                return [name, list(map(encoded, sorted(items, key=repr) if kind is set else items))]
        if isinstance(value, torch.dtype | torch.device):
            return [type(value).__name__, str(value).removeprefix("torch.")]
        return ["literal", repr(value)] if isinstance(value, bytes | complex) else value

    tree = json.dumps(encoded(storable(state, "self")))
    return _as_tensor(save(tensors | {_TREE: _as_tensor(tree.encode())}))


def unpacked(stored: Tensor) -> Any:
    tensors = load(stored.cpu().numpy().tobytes())
    readers: dict[str, Any] = {"tensor": tensors.get, "device": torch.device, "literal": ast.literal_eval}
    readers["dtype"] = lambda name: vars(torch)[name]

    def decoded(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        name, content = value
        return _CONTAINERS[name](map(decoded, content)) if name in _CONTAINERS else readers[name](content)

    return restored(decoded(json.loads(tensors[_TREE].numpy().tobytes())))


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
