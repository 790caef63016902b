"""Shards a task with FSDP2, and makes its methods and its backward pass act as on a whole model."""

import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from expcore.checkpoint.sharded import is_sharded, local, own_rows, whole
from expcore.devices import autocast
from expcore.errors import UserError
from expcore.runs.lockstep import END, READ, Lockstep
from expcore.runs.trained import parents_on_cpu
from expcore.runs.units import choose_units, has_only_vectors
from expcore.task import Task
from expcore.util.graphs import nodes_of
from expcore.util.kernels import return_freed_memory
from expcore.util.ranks import Ranks

T = TypeVar("T")
_CALL = "_call_sharded"
_RUN_THE_MODEL = ("evaluate", "validate", "on_validation", "artifacts")
_OUTSIDE = (
    "Under train.shard a unit's weights are whole only inside its forward, and DTensors elsewhere. If the "
    "task computes with them elsewhere, list other classes in train.shard."
)
_calling: list[Lockstep] = []
"""The lockstep of the task whose method is running, if one is."""

Place = tuple[nn.Module, str, Any]
"""A layer, the name of one of its parameters, and that parameter as it is between calls: sharded."""


class ShardedTask:
    """Owns the FSDP units of one task. Build the task inside `building`, and call `shard` there too."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        self._ranks, self._device, self._lockstep = ranks, device, Lockstep(ranks)
        with ranks.exposed():
            self._mesh = init_device_mesh(device.type, (ranks.size,))
        self._has_started = self._drops_gradients = False
        self._called: list[Any] = []
        """The units that the latest call has run with gradients, in order."""
        self._outputs: list[list[tuple[Tensor, Any]]] = []
        """The outputs of each of those, with the autograd nodes that made them."""
        self.used: set[int] = set()
        """The ids of the parameters that have got a gradient on this rank."""
        _read_numbers_whole()

    @contextmanager
    def building(self) -> Iterator[torch.device]:
        """Let a machine's ranks run the block in turn, so that its memory has one whole model at most."""
        hosts = self._ranks.gather(platform.node())
        turn = hosts[: self._ranks.rank].count(platform.node())
        for _ in range(turn):
            self._ranks.gather(None)
        with parents_on_cpu():
            yield torch.device("cpu")
        return_freed_memory()  # The next rank needs the room of the rows that this one has dropped.
        for _ in range(turn, max(map(hosts.count, hosts))):
            self._ranks.gather(None)

    def shard(self, task: Task, classes: Sequence[str] | bool, precision: str) -> None:
        """Move this rank's rows of each parameter to the device, a unit at a time, and drop the others."""
        mixed, self._autocast = precision == "bf16", autocast(precision, self._device)
        self._units: dict[str, Any] = choose_units(task, classes, mixed=mixed)
        self._root = cast(Any, _Root(task))
        self._lockstep.set_units(self._units)
        for parameter in task.parameters():
            parameter.data = parameter.data.contiguous()
        for name, unit in self._units.items():
            self._shard_unit(unit, in_bf16=mixed and not has_only_vectors(unit))
            unit.register_forward_pre_hook(
                torch.compiler.disable(partial(self._before_unit, name)), prepend=True
            )
        self._shard_unit(self._root, in_bf16=False)
        task.to(self._device)  # Scalars and torchmetrics' states are still on the CPU.
        self.fills_gradients = hasattr(self._root, "set_reduce_scatter_unused_params")
        if self.fills_gradients:
            self._root.set_reduce_scatter_unused_params(True)
        for layer in task.modules():
            if any(map(is_sharded, layer.parameters(recurse=False))):
                layer.register_state_dict_pre_hook(self._refuse_state_dict)
        vars(task)[_CALL] = self.call
        for name in _RUN_THE_MODEL:
            vars(task)[name] = partial(self.call, getattr(task, name))

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a function that may run the model, and that no backward pass follows. All ranks must."""
        if _calling:
            return function(*args, **kwargs)
        with self._autocast():  # The weights may be gathered in bf16.
            result = self.forward(partial(function, *args, **kwargs))
        self._outputs = []
        self._root.reshard()
        return result

    def forward(self, function: Callable[[], T]) -> T:
        """Call a function with the weights outside the units gathered, as they stay for `backward`."""
        results: list[T] = []

        def to_the_end() -> Tensor:
            result: Any = function()
            if isinstance(result, Mapping):
                result = {name: _read_whole(value) for name, value in result.items()}
            results.append(result)
            self._lockstep.wait_for(END)
            # FSDP's backward pass starts from what the root returns, even if the loss is a constant.
            return torch.zeros((), device=self._device, requires_grad=True) + 0

        if not self._has_started:
            self._start()
        self._called, self._outputs = [], []
        _calling.append(self._lockstep)
        try:
            self._root(to_the_end)
        except RuntimeError as error:
            error.add_note(_OUTSIDE)
            raise
        finally:
            _calling.clear()
        return results[0]

    def backward(self, loss: Tensor, *, counts: bool) -> None:
        """Add the gradient of the latest call's loss, or zeros unless it `counts`.

        A unit that any rank's loss depends on takes part on all ranks, since they share its collectives.
        """
        nodes, calls, self._outputs = nodes_of(loss), self._outputs, []
        if any(is_sharded(getattr(node, "variable", None)) for node in nodes):
            raise UserError(f"The loss depends on sharded weights. {_OUTSIDE}")
        reached = [any(node in nodes for _, node in outputs) for outputs in calls]
        # The root's output is the last, and no loss depends on it.
        wanted = self._lockstep.on_any_rank([*reached[:-1], True])
        missing = [
            tensor
            for outputs, is_reached, is_wanted in zip(calls, reached, wanted, strict=True)
            for tensor, _ in outputs
            if is_wanted and not is_reached
        ]
        del nodes, calls
        self._drops_gradients = not counts  # The mean over no tokens may have a NaN gradient.
        starts = {tensor: torch.zeros_like(tensor) for tensor in missing}
        if loss.requires_grad:
            starts[loss] = torch.ones_like(loss)
        torch.autograd.backward(list(starts), list(starts.values()))

    def _shard_unit(self, unit: Any, *, in_bf16: bool) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        is_root = unit is self._root
        names = [
            (layer, name)
            for layer in unit.modules()
            for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
            if not is_sharded(parameter) and (parameter.dim() or is_root)
        ]
        options: dict[str, Any] = {"mesh": self._mesh, "reshard_after_forward": not is_root}
        if scalars := {parameter for parameter in unit.parameters() if parameter.dim() == 0}:
            options["ignored_params"] = scalars
        if in_bf16:  # Autocast's own copies of the weights would all stay until the backward pass.
            options["mp_policy"] = MixedPrecisionPolicy(
                torch.bfloat16, torch.float32, cast_forward_inputs=False
            )
        with self._ranks.exposed():
            fully_shard(unit, **options)
        # FSDP would prefetch by the order of all calls, which may differ among the ranks.
        unit.set_modules_to_backward_prefetch([unit])
        places = [(layer, name, getattr(layer, name)) for layer, name in names]
        unit.register_forward_hook(torch.compiler.disable(partial(self._after_unit, places)), prepend=True)

    def _start(self) -> None:
        """Make FSDP's first call with the frozen units trainable, so that they can be unfrozen later."""
        units = [
            unit for unit in self._units.values() if not any(own.requires_grad for own in unit.parameters())
        ]
        frozen = [own for unit in units for own in unit.parameters() if own.dtype == torch.float32]
        for parameter in frozen:
            parameter.requires_grad = True
        self._root(lambda: None)
        self._root.reshard()
        for parameter in frozen:
            parameter.requires_grad = False
        self._has_started = True

    def _before_unit(self, name: str, unit: Any, *_: Any) -> None:
        self._lockstep.wait_for(name, insists=torch.is_grad_enabled())
        if _calling:  # Otherwise the backward pass is computing the unit again.
            unit.unshard()  # On FSDP's own CUDA stream, this could overtake an edit to the weights.
            if torch.is_grad_enabled():
                unit.set_modules_to_backward_prefetch(self._called[-1:] or [unit])
                self._called.append(unit)

    def _after_unit(self, places: list[Place], unit: nn.Module, _: Any, output: Any) -> Any:
        """Watch the gradients of the gathered weights and of the output, before FSDP frees those weights."""
        for layer, name, sharded in places:
            gathered = getattr(layer, name)
            if gathered.requires_grad and not hasattr(gathered, "expcore_hook"):
                gathered.expcore_hook = gathered.register_hook(partial(self._on_gradient, id(sharded)))
            if gathered is not sharded:  # A scalar is never sharded.
                _keep_edits(gathered, sharded)
        # An in-place operation on a view, such as ReLU's, would remove FSDP's hook for the backward pass.
        output = tuple(map(_not_a_view, output)) if type(output) is tuple else _not_a_view(output)
        if _calling and torch.is_grad_enabled():
            tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn]
            self._outputs.append([(tensor, tensor.grad_fn) for tensor in tensors])
            for tensor in tensors:
                tensor.register_hook(self._refuse_backward)
        return output

    def _on_gradient(self, parameter: int, gradient: Tensor) -> Tensor:
        if self._drops_gradients:
            return torch.zeros_like(gradient)
        self.used.add(parameter)
        return gradient

    def _refuse_backward(self, _: Tensor) -> None:
        if _calling:  # FSDP would free weights that are still needed, and crash.
            self._lockstep.refuse(
                "train.shard cannot work with a task that differentiates inside its own methods, as a "
                "gradient penalty does. List in train.shard only classes that this gradient does not pass, "
                "or set it to null."
            )

    def _refuse_state_dict(self, *_: Any) -> None:
        if _calling:
            self._lockstep.refuse(
                "Under train.shard a state dict has only one process's rows, so the task cannot take one in "
                "training. train.keep_every saves whole weights."
            )


def with_weights(task: Task, function: Callable[[], T]) -> T:
    """Call a function that may run the task's model. If that is sharded, all ranks must."""
    return vars(task)[_CALL](function) if _CALL in vars(task) else function()


class _Root(nn.Module):
    """The outermost unit. With it around the task, any of the task's methods can be the forward pass."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


@cache
def _read_numbers_whole() -> None:
    """Make `item` and `float` of a DTensor cover all rows. torch would give this rank's sum or norm."""
    from torch.distributed.tensor import DTensor

    def read(_: type, operator: Any, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        return operator(_read_whole(args[0]))

    torch.library.register_torch_dispatch("aten::_local_scalar_dense", DTensor, read)


def _read_whole(value: Any) -> Any:
    if _calling and is_sharded(value):
        _calling[0].wait_for(READ)
    return whole(value)


@torch.no_grad()
def _keep_edits(gathered: Tensor, sharded: Tensor) -> None:
    """Copy into a shard what the task has done to the gathered parameter, which FSDP would drop."""
    rows, edited = local(sharded), own_rows(sharded, gathered)
    is_exact = edited.dtype == rows.dtype
    rows.copy_(edited if is_exact else torch.where(edited == rows.to(edited.dtype), rows, edited))
    sharded.requires_grad = gathered.requires_grad


def _not_a_view(value: Any) -> Any:
    is_view = isinstance(value, Tensor) and value.requires_grad and value._base is not None
    return value.clone() if is_view else value
