"""Handles what a task remembers from one batch to the next: its torchmetrics, and any other attribute."""

import sys
import weakref
import zlib
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from expcore.checkpoint.objects import GENERATORS, generator_state

_SCALARS = (bool, int, float, str, bytes, torch.dtype, type(None))
_DEPTH, _MOST_ITEMS, _MOST_HASHED = 4, 1000, 2**16
_OF_TORCH = frozenset(vars(nn.Module()))
_OPAQUE = ("torch.distributed", "logging", "expcore.runs", "expcore.data.datasets")


def _torchmetrics(name: str) -> Any:
    """Return a class of torchmetrics for `isinstance`, without importing the package."""
    return getattr(sys.modules.get("torchmetrics"), name, ())


class StatefulMetrics:
    """Empties a task's torchmetrics for a `with` block, since they add up whatever they are shown."""

    def __init__(self, task: nn.Module) -> None:
        kind = _torchmetrics("Metric")
        self._metrics: list[Any] = [module for module in task.modules() if isinstance(module, kind)]
        self._saved: dict[Any, tuple[Any, dict[str, Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def __enter__(self) -> "StatefulMetrics":
        for metric in self._metrics:  # `reset` empties a list in place.
            state = {key: list(part) if type(part) is list else part for key, part in vars(metric).items()}
            self._saved[id(metric)] = metric, state
        for metric in self._metrics:
            metric.reset()
        return self

    def __exit__(self, *_: object) -> None:
        for metric, state in self._saved.values():
            vars(metric).update(state)

    def keep_local(self) -> None:
        """Stop `compute` from adding up the states of all ranks."""
        for metric in self._metrics:
            metric.distributed_available_fn = lambda: False

    def release_unused(self) -> None:
        """Give its state back for good to each metric that saw no batch, such as the best value so far."""
        for metric in self._metrics:
            if not any(getattr(part, "update_called", False) for part in metric.modules()):
                vars(metric).update(self._saved.pop(id(metric))[1])

    def state_dict(self) -> list[dict[str, Any]]:
        """Return what each metric has added up so far, with its counters."""
        return [
            {name: value for name, value in vars(metric).items() if isinstance(value, _SCALARS)}
            | metric.metric_state
            for metric in self._metrics
        ]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        def placed(value: Any, device: torch.device) -> Any:
            return value.to(device) if isinstance(value, Tensor) else value

        for metric, state in zip(self._metrics, states, strict=True):
            of_lists = torch.device("cpu") if metric.compute_on_cpu else metric.device
            for name, value in state.items():
                is_list = isinstance(value, list)
                own = [placed(item, of_lists) for item in value] if is_list else placed(value, metric.device)
                setattr(metric, name, own)


def attributes(task: nn.Module, *, with_parameters: bool) -> dict[str, Any]:
    """Summarize each attribute of a task's modules, so that a later call shows which have changed.

    What `StatefulMetrics` can save is left out.
    """
    modules = dict(task.named_modules(prefix="self"))
    seen = set(map(id, modules.values()))

    def summary(value: Any, depth: int) -> Any:
        if isinstance(value, _SCALARS):
            return repr(value) if isinstance(value, float) else value  # NaN does not equal itself.
        if isinstance(value, nn.Parameter) and not with_parameters:
            return None
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return _array_summary(value)
        if id(value) in seen or depth == _DEPTH or type(value).__module__.startswith(_OPAQUE):
            return None
        if isinstance(value, GENERATORS):
            return summary(generator_state(value), 0)
        if isinstance(value, dict | list | tuple | deque | set):
            items = islice(value.values() if isinstance(value, Mapping) else value, _MOST_ITEMS)
            return len(value), [summary(item, depth + 1) for item in items]
        if isinstance(value, type | type(sys)):
            return None
        seen.add(id(value))
        return [summary(item, depth + 1) for item in getattr(value, "__dict__", {}).values()]

    found: dict[str, Any] = {}
    for path, module in modules.items():
        own = {} if isinstance(module, _torchmetrics("MetricCollection")) else dict(vars(module))
        own |= own.pop("_buffers", {}) | own.pop("_parameters", {})
        if isinstance(module, _torchmetrics("Metric")):
            own = {
                name: value
                for name, value in own.items()
                if not (name.startswith("_") or name in module.metric_state or isinstance(value, _SCALARS))
            }
        skipped = _OF_TORCH | {"run", "data"} if module is task else _OF_TORCH
        found |= {f"{path}.{name}": summary(value, 0) for name, value in own.items() if name not in skipped}
    return found


def _array_summary(value: Any) -> Any:
    """Hash an array. A parameter or a large tensor counts by its identity and torch's count of its edits."""
    if not isinstance(value, Tensor):
        if value.dtype.hasobject or isinstance(value, np.memmap):  # A mapped file would be read whole.
            return value.shape
        return value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    is_dense = value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)
    if type(value) is Tensor and is_dense and value.numel() <= _MOST_HASHED:
        dense = value.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
        return _array_summary(dense.reshape(-1).view(torch.uint8).numpy())
    return _Identity(value), 0 if value.is_inference() else value._version


class _Identity:
    """Equals another only for the same live object. A bare `id` can be used again by the next tensor."""

    def __init__(self, thing: object) -> None:
        self.thing = weakref.ref(thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.thing() is other.thing()

    def __hash__(self) -> int:
        return 0
