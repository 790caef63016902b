"""Compiles a task's networks in such a way that a resumed run executes the same kernels."""

import logging
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import nn

_MANY_GRAPHS = 64


def compile_networks(task: nn.Module, on_first_call: Callable[[], None] = lambda: None) -> None:
    """Compile each network of the task. The task itself is left out, since its `step` changes every time."""
    _configure()
    for network in _networks(task):
        # `Module.compile` sets this too, but to a function of torch's, in which the compiler skips a layer
        # or a Sequential. Shapes are fixed, since a graph that depends on the shapes seen so far would differ
        # after a resume.
        compiled = torch.compile(_caller(network), dynamic=False)
        network._compiled_call_impl = partial(_first_call, network, compiled, on_first_call)


def _first_call(
    network: nn.Module, compiled: Callable[..., Any], notify: Callable[[], None], /, *args: Any, **kwargs: Any
) -> Any:
    network._compiled_call_impl = compiled
    notify()
    return compiled(*args, **kwargs)


def _networks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the module's children, replacing a container or a LightningModule by its members."""
    for child in module.children():
        if type(child).forward is nn.Module.forward or hasattr(child, "training_step"):
            yield from _networks(child)
        else:
            yield child


def _caller(network: nn.Module) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return network._call_impl(*args, **kwargs)

    return call


@cache
def _configure() -> None:
    """Lift torch's limit on recompiles, and warn of many graphs instead.

    Past the limit a new shape runs uncompiled, with other last bits, and a resume would restart the count.
    """
    from torch._dynamo import config
    from torch._dynamo.callback import callback_handler

    config.cache_size_limit = config.accumulated_cache_size_limit = sys.maxsize
    graphs = count(1)

    def warn_of_many(*_: Any) -> None:
        if next(graphs) == _MANY_GRAPHS:
            logging.getLogger("expcore").warning(
                "train.compile has compiled %d graphs, since each new shape or Python value needs one. Pad "
                "the batches to a few shapes, or set train.compile to false.",
                _MANY_GRAPHS,
            )

    callback_handler.register_start_callback(warn_of_many)
