"""Looks inside a model and its training: parameters, gradients, calls and memory."""

import gc
import logging
import reprlib
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import astuple, dataclass
from functools import partial, wraps
from itertools import islice
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from expcore.errors import UserError, listing, suggestion
from expcore.util.text import Table, as_text, format_duration

__all__ = [
    "GradientWatch",
    "ParameterTable",
    "format_duration",
    "gradient_norm",
    "logged",
    "memory_size",
    "parameter_table",
    "scale_gradient",
    "timed",
]


_MEASURES = ("norm", "abs")
_MOST_ITEMS = 6
_DEEPEST = 3
# Following the references of these types would reach the whole program.
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, FrameType)

P = ParamSpec("P")
R = TypeVar("R")
log = logging.getLogger("expcore")


@dataclass(frozen=True)
class ParameterRow:
    """One row's counts of elements. `total` is trainable plus frozen, without the buffers."""

    name: str
    trainable: int
    frozen: int
    total: int
    buffers: int


@dataclass(frozen=True)
class ParameterTable:
    """Parameter counts that print as a table. The last row is the total; `unshaped` names lazy tensors."""

    rows: tuple[ParameterRow, ...]
    unshaped: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = [[row.name, *(f"{count:,}" for count in astuple(row)[1:])] for row in self.rows]
        text = as_text([Table(["", "trainable", "frozen", "total", "buffers"], rows, align_right=True)])
        if self.unshaped:
            text += f"\nThese count once a first batch gives them a shape: {listing(self.unshaped)}."
        return text


def parameter_table(module: nn.Module) -> ParameterTable:
    """Count the elements in each child, in the module itself ("(root)"), and in total.

    An only child, such as a task's `model` or a wrapped module, is replaced by its own children.
    A shared tensor counts once, in the first row that has it, so the rows add up to the total.
    """
    path, children = "", _children(module)
    while len(children) == 1 and _children(children[0][1]):
        path, children = f"{path}{children[0][0]}.", _children(children[0][1])
    names = [name for name, _ in children]
    parameters = dict(module.named_parameters())
    buffers = {key: buffer for key, buffer in module.named_buffers() if not is_profiler_key(key)}

    def by_row(tensors: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
        rows = defaultdict(list)
        for key, tensor in tensors.items():
            child = key.removeprefix(path).partition(".")[0]
            rows[child if key.startswith(path) and child in names else "(root)"].append(tensor)
        return rows

    own_parameters, own_buffers = by_row(parameters), by_row(buffers)
    if "(root)" in own_parameters or "(root)" in own_buffers:
        names.append("(root)")
    rows = [_row(name, own_parameters[name], own_buffers[name]) for name in names]
    total = _row("total", parameters.values(), buffers.values())
    unshaped = tuple(key for key, tensor in {**parameters, **buffers}.items() if is_lazy(tensor))
    return ParameterTable((*rows, total), unshaped)


def is_profiler_key(key: str) -> bool:
    """Tell whether a state-dict key names a buffer that the thop profiler left behind."""
    return key.rpartition(".")[2] in ("total_ops", "total_params")


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    children = list(module.named_children())
    # A loss or a metric without state, kept beside the model, must not hide the model's parts.
    with_state = [(name, child) for name, child in children if [*child.parameters(), *child.buffers()]]
    return with_state if len(with_state) == 1 and list(with_state[0][1].children()) else children


def _row(name: str, parameters: Collection[Tensor], buffers: Iterable[Tensor]) -> ParameterRow:
    total = _count(parameters)
    trainable = _count(parameter for parameter in parameters if parameter.requires_grad)
    return ParameterRow(name, trainable, total - trainable, total, _count(buffers))


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors if not is_lazy(tensor))


@torch.no_grad()
def gradient_norm(module_or_parameters: nn.Module | Tensor | Iterable[Tensor], p: float = 2.0) -> Tensor:
    """Return the p-norm of all gradients as one vector, or 0 if there are none. `p` may be `math.inf`.

    The result stays on the gradients' device, so nothing waits for it until you read it.
    """
    given = module_or_parameters
    if isinstance(given, nn.Module):
        given = given.parameters()
    found = [given] if isinstance(given, Tensor) else given
    parameters = list({id(parameter): parameter for parameter in found}.values())
    gradients = [_values(parameter.grad, p) for parameter in parameters if parameter.grad is not None]
    gradients = [gradient for gradient in gradients if gradient.numel()]
    if not gradients:
        return torch.zeros((), device=parameters[0].device if parameters else None)
    if p == 0:
        counts = [gradient.count_nonzero().to(gradients[0].device) for gradient in gradients]
        return torch.stack(counts).sum().float()
    # Half precision overflows, so each such gradient is replaced by its norm in single precision.
    wide = [
        torch.linalg.vector_norm(gradient, p, dtype=torch.float32) if gradient.itemsize < 4 else gradient
        for gradient in gradients
    ]
    return nn.utils.get_total_norm(wide, p)


def _values(gradient: Tensor, p: float) -> Tensor:
    if gradient.layout == torch.strided:
        return gradient
    # The zeros that a sparse tensor leaves out change the norm only if p is negative.
    return gradient.to_dense() if p < 0 else gradient.to_sparse().coalesce().values()


def scale_gradient(tensor: Tensor, factor: float | Tensor) -> Tensor:
    """Return a copy of `tensor` whose gradient is multiplied by `factor`. A factor of -1 reverses it."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    copy = tensor.clone()
    copy.register_hook(lambda gradient: None if gradient is None else (gradient * factor).to(gradient.dtype))
    return copy


class GradientWatch:
    """Keeps running means of the gradients that reach named tensors, in two numbers for each name.

    `measure` is "norm", for the length along the last axis, or "abs", for the absolute value.

        watch = GradientWatch()
        hidden = watch("hidden", encoder(x))
        loss.backward()
        watch.means()  # {"hidden": 0.031}

    Under fp16 the gradients still carry the loss scale.
    """

    def __init__(self, measure: Literal["norm", "abs"] = "norm") -> None:
        if measure not in _MEASURES:
            raise UserError(f"GradientWatch has no measure {measure!r}.{suggestion(measure, _MEASURES)}")
        self._measure = measure
        self._means: dict[str, tuple[Tensor, int]] = {}
        self._watched = WeakIdKeyDictionary()

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        """Watch `tensor` for as long as it lives, and return it. A tensor without gradients is ignored."""
        # A parameter outlives the step, and would gain one more hook with every call.
        if tensor.requires_grad and name not in (names := self._watched.setdefault(tensor, set())):
            names.add(name)
            tensor.register_hook(partial(self._record, name))
        return tensor

    def means(self) -> dict[str, float]:
        """Return the mean for each name that a gradient has reached since the last reset."""
        return {name: mean.item() for name, (mean, _) in self._means.items()}

    def reset(self, name: str | None = None) -> None:
        """Reset the mean of one name, or of all names."""
        self._means = {key: kept for key, kept in self._means.items() if name not in (None, key)}

    def _record(self, name: str, gradient: Tensor | None) -> None:
        if gradient is None or not gradient.numel():
            return
        sizes = gradient.detach().to_dense().abs().float()
        if self._measure == "norm":
            sizes = torch.linalg.vector_norm(sizes, dim=-1)
        latest = sizes.mean()
        mean, count = self._means.get(name, (latest, 0))
        count += sizes.numel()
        self._means[name] = mean + (latest.to(mean.device) - mean) * (sizes.numel() / count), count


def logged(function: Callable[P, R]) -> Callable[P, R]:
    """Log each call's arguments at level INFO. Tensors, arrays and lists appear by shape."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if log.isEnabledFor(logging.INFO):
            shown = [*map(_describe, args), *(f"{name}={_describe(value)}" for name, value in kwargs.items())]
            log.info("%s(%s)", _name(function), ", ".join(shown))
        return function(*args, **kwargs)

    return wrapper


def timed(function: Callable[P, R]) -> Callable[P, R]:
    """Log each call's duration at level INFO, with the work that it queued on the current GPU."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if not log.isEnabledFor(logging.INFO):
            return function(*args, **kwargs)
        _wait_for_device()
        start, outcome = time.perf_counter(), "failed after"
        try:
            result = function(*args, **kwargs)
            _wait_for_device()
            outcome = "took"
            return result
        finally:
            log.info("%s %s %s", _name(function), outcome, format_duration(time.perf_counter() - start))

    return wrapper


def _wait_for_device() -> None:
    # Asking CUDA before anything has used it would start it.
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()


def _name(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def _describe(value: Any, depth: int = 0) -> str:
    kind = type(value).__name__
    if isinstance(value, torch.nn.Module) or is_lazy(value):
        return kind
    if isinstance(shape := getattr(value, "shape", None), tuple):
        return f"{kind}{list(shape)}"
    if isinstance(value, Mapping):
        if depth >= _DEEPEST:
            return f"{kind}[{len(value)}]"
        shown = [f"{key!r}: {_describe(item, depth + 1)}" for key, item in islice(value.items(), _MOST_ITEMS)]
        return "{" + ", ".join([*shown, "..."] if len(value) > _MOST_ITEMS else shown) + "}"
    if isinstance(value, tuple) and len(value) <= _MOST_ITEMS and depth < _DEEPEST:
        return "(" + ", ".join(_describe(item, depth + 1) for item in value) + ")"
    if isinstance(value, list | tuple):
        nested = value and depth < _DEEPEST and (isinstance(value[0], list) or hasattr(value[0], "shape"))
        return f"{kind}[{len(value)}]" + (f" of {_describe(value[0], depth + 1)}" if nested else "")
    return reprlib.repr(value)


def memory_size(value: object) -> int:
    """Count the bytes of `value` and all that it refers to, on any device, each object once.

    A view counts as the whole storage that it keeps alive, and a parameter counts with its gradient.
    """
    # Each object is kept, since the id of one that was freed can come again.
    seen: dict[int, object] = {}
    waiting, total = [value], 0
    while waiting:
        thing = waiting.pop()
        if id(thing) in seen or isinstance(thing, _CODE):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, torch.UntypedStorage):
            total += 0 if thing.device.type == "meta" else thing.nbytes()
        else:
            total += sys.getsizeof(thing)
            waiting += _referents(thing)
    return total


def _referents(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [] if is_lazy(value) else [*_storage(value), value.grad if value.is_leaf else None]
    if isinstance(value, dict):
        # The collector does not report keys that are text.
        return [*value, *gc.get_referents(value)]
    if type(value).__module__.startswith("pandas"):
        # sys.getsizeof already includes a pandas object's contents.
        return []
    if hasattr(type(value), "__array_interface__") and hasattr(value, "base"):
        return [value.base, *(value.flat if value.dtype == object else ())]
    return gc.get_referents(value)


def _storage(tensor: Tensor) -> list[Any]:
    if tensor.layout == torch.sparse_coo:
        merged = tensor.detach().coalesce()
        return [merged.indices(), merged.values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
    return [tensor.values()] if tensor.is_nested else [tensor.untyped_storage()]
