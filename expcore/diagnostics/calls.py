"""These decorators tell the "expcore" logger how a function was called, and how long it took."""

import logging
import reprlib
import time
from collections.abc import Callable, Mapping
from functools import wraps
from itertools import islice
from typing import Any, ParamSpec, TypeVar

import torch
from torch.nn.parameter import is_lazy

from expcore.util.text import format_duration

P = ParamSpec("P")
R = TypeVar("R")

_MOST_ITEMS = 6
_DEEPEST = 3

log = logging.getLogger("expcore")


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
