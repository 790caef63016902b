"""Chooses the layers of a task that become FSDP units, whose weights are gathered together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import nn

from expcore.errors import UserError, suggestion

_CONTAINERS = (nn.ModuleList, nn.Sequential)


def choose_units(task: nn.Module, classes: Sequence[str] | bool, *, mixed: bool) -> dict[str, nn.Module]:
    """Return the units by name, each before any that contains it. The other weights form one more unit.

    With `mixed` precision, each layer of vectors inside a unit, such as a norm, becomes a unit of its own.
    """
    chosen = set(_default_units(task) if isinstance(classes, bool) else _instances(task, classes))
    if mixed:
        chosen |= {layer for unit in chosen for layer in unit.modules() if has_only_vectors(layer)}
    # FSDP would untie a weight that two units have, so such layers stay with what is around them.
    while (
        tied := {unit for units in _holders(task, chosen).values() if len(units) > 1 for unit in units}
        & chosen
    ):
        chosen -= tied
    layers = reversed(list(task.named_modules()))
    return {
        name: layer for name, layer in layers if layer in chosen and any(True for _ in layer.parameters())
    }


def has_only_vectors(layer: nn.Module) -> bool:
    return not list(layer.children()) and all(parameter.dim() <= 1 for parameter in layer.parameters())


def _default_units(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the blocks that a Hugging Face model names, or else the outermost members of lists of layers."""
    if names := getattr(module, "_no_split_modules", None):
        yield from (
            layer for layer in module.modules() if type(layer).__name__ in names and layer is not module
        )
        return
    for child in module.children():
        is_block = isinstance(module, _CONTAINERS) and _has_forward(child)
        if is_block and not any(isinstance(layer, nn.ModuleList) for layer in child.children()):
            yield child
        else:
            yield from _default_units(child)


def _instances(task: nn.Module, classes: Sequence[str]) -> Iterator[nn.Module]:
    by_class = defaultdict(list)
    for layer in list(task.modules())[1:]:
        for kind in type(layer).__mro__:
            by_class[kind.__name__].append(layer)
    for name in (path.rpartition(".")[2] for path in classes):
        if name not in by_class:
            raise UserError(
                f"params.yaml: train.shard lists {name}, and the task has no such layer."
                f"{suggestion(name, by_class)}"
            )
        if not all(map(_has_forward, by_class[name])):
            raise UserError(
                f"params.yaml: train.shard lists {name}, which has no forward. List its layers' class."
            )
        yield from by_class[name]


def _has_forward(layer: nn.Module) -> bool:
    return type(layer).forward is not nn.Module.forward


def _holders(task: nn.Module, units: set[nn.Module]) -> dict[int, set[nn.Module]]:
    """Map each parameter's id to the innermost units that have it. The task stands for no unit."""
    holders = defaultdict(set)
    pending = [(task, task)]
    while pending:
        layer, unit = pending.pop()
        unit = layer if layer in units else unit
        for parameter in layer.parameters(recurse=False):
            holders[id(parameter)].add(unit)
        pending += [(child, unit) for child in layer.children()]
    return holders
