"""Counts a model's parameters, module by module."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import astuple, dataclass

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from expcore.errors import listing
from expcore.util.text import Table, as_text

_THOP_KEYS = ("total_ops", "total_params")  # The thop profiler leaves these buffers behind.


@dataclass(frozen=True)
class ParameterRow:
    """Holds counts of elements. `total` is trainable plus frozen, without the buffers."""

    name: str
    trainable: int
    frozen: int
    total: int
    buffers: int


@dataclass(frozen=True)
class ParameterTable:
    """Prints as a table. The last of `rows` is the total, and `unshaped` names the lazy tensors."""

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
    A shared tensor counts once, in the first row that holds it, so the rows add up to the total.
    """
    path, children = "", _children(module)
    while len(children) == 1 and _children(children[0][1]):
        path, children = f"{path}{children[0][0]}.", _children(children[0][1])
    names = [name for name, _ in children]
    parameters = dict(module.named_parameters())
    buffers = {key: each for key, each in module.named_buffers() if key.rpartition(".")[2] not in _THOP_KEYS}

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


def _children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    children = list(module.named_children())
    # A loss or a metric without state, kept beside the model, must not hide the model's parts.
    holders = [(name, child) for name, child in children if [*child.parameters(), *child.buffers()]]
    return holders if len(holders) == 1 and list(holders[0][1].children()) else children


def _row(name: str, parameters: Collection[Tensor], buffers: Iterable[Tensor]) -> ParameterRow:
    total = _count(parameters)
    trainable = _count(each for each in parameters if each.requires_grad)
    return ParameterRow(name, trainable, total - trainable, total, _count(buffers))


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors if not is_lazy(tensor))
