"""Shards a task with FSDP2, and keeps the ranks in step while each of them runs its own batch through it.

FSDP assumes that all ranks call the same layers in the same order. Otherwise it waits for ever, or joins the
rows of different layers. So the ranks name each unit before they gather it. Without gradients, a rank that
wants another unit, or has finished, supplies its rows and waits. With gradients, a difference is an error.
"""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from expcore.checkpoint.sharded import is_sharded, local, own_rows
from expcore.devices import autocast
from expcore.errors import UserError
from expcore.runs.trained import parents_on_cpu
from expcore.runs.units import choose_units, has_only_vectors
from expcore.task import Task
from expcore.util.ranks import SLOW_START, Ranks

T = TypeVar("T")
_CALL = "_call_sharded"
_RUN_THE_MODEL = ("evaluate", "validate", "on_validation", "artifacts")

Place = tuple[nn.Module, str, Any]
"""A layer, the name of one of its parameters, and that parameter as it is between calls: sharded."""


class ShardedTask:
    """Owns the FSDP units of one task. Build the task inside `building`, and call `shard` there too."""

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        self._ranks, self._device = ranks, device
        with ranks.exposed():
            self._mesh = init_device_mesh(device.type, (ranks.size,))
            self._group = dist.new_group(backend="gloo", timeout=SLOW_START)
        self._in_call = False
        self.used: set[int] = set()
        """The ids of the sharded parameters that have got a gradient on this rank."""
        self.drops_gradients = False
        """Whether this rank contributes zeros to the backward pass, whatever its loss is."""

    @contextmanager
    def building(self) -> Iterator[torch.device]:
        """Let a machine's ranks run the block in turn, so that its memory has one whole model at most."""
        hosts = self._ranks.gather(platform.node())
        turn = hosts[: self._ranks.rank].count(platform.node())
        for _ in range(turn):
            self._ranks.gather(None)
        with parents_on_cpu():
            yield torch.device("cpu")
        for _ in range(turn, max(map(hosts.count, hosts))):
            self._ranks.gather(None)

    def shard(self, task: Task, classes: Sequence[str] | bool, precision: str) -> None:
        """Move this rank's rows of each parameter to the device, a unit at a time, and drop the others."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        # Autocast's own copies of the weights would all stay until the backward pass.
        half = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        mixed = precision == "bf16"
        scalars = {parameter for parameter in task.parameters() if parameter.dim() == 0}
        options: dict[str, Any] = {"mesh": self._mesh} | ({"ignored_params": scalars} if scalars else {})
        named = choose_units(task, classes, mixed=mixed) | {"the end": _Root(task)}
        self._units: list[Any] = list(named.values())
        self._names, self._root = list(named), self._units[-1]
        for index, unit in enumerate(self._units):
            is_root = unit is self._root
            names = [
                (layer, name)
                for layer in unit.modules()
                for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
                if not is_sharded(parameter) and (parameter.dim() or is_root)
            ]
            for layer, name in names:
                getattr(layer, name).data = getattr(layer, name).data.contiguous()
            policy = half if mixed and not (is_root or has_only_vectors(unit)) else MixedPrecisionPolicy()
            with self._ranks.exposed():
                fully_shard(unit, mp_policy=policy, reshard_after_forward=not is_root, **options)
            places = [(layer, name, getattr(layer, name)) for layer, name in names]
            if not is_root:
                unit.register_forward_pre_hook(
                    torch.compiler.disable(partial(self._before_unit, index)), prepend=True
                )
            unit.register_forward_hook(
                torch.compiler.disable(partial(self._after_unit, places)), prepend=True
            )
        for tensor in [*scalars, *task.buffers()]:
            tensor.data = tensor.data.to(self._device)
        self.fills_gradients = hasattr(self._root, "set_reduce_scatter_unused_params")
        if self.fills_gradients:
            self._root.set_reduce_scatter_unused_params(True)
        self._autocast = autocast(precision, self._device)
        vars(task)[_CALL] = self.call
        for name in _RUN_THE_MODEL:
            vars(task)[name] = partial(self.call, getattr(task, name))

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a function that may run the model, and that no backward pass follows. All ranks must."""
        if self._in_call:
            return function(*args, **kwargs)
        results: list[T] = []
        with self._autocast():  # The weights may be gathered in bf16.
            self.forward(lambda: results.append(function(*args, **kwargs)))
        self._root.reshard()
        return results[0]

    def forward(self, function: Callable[[], T]) -> T:
        """Call a function with the weights outside the units gathered, as they stay for the backward pass."""

        def to_the_end() -> T:
            result = function()
            self._before_unit(len(self._units) - 1)
            return result

        self._in_call = True
        try:
            return self._root(to_the_end)  # type: ignore[no-any-return]
        except RuntimeError as error:
            error.add_note(
                "Under train.shard a unit's weights are whole only inside its forward, and DTensors "
                "elsewhere. If the task uses them elsewhere, list other classes in train.shard."
            )
            raise
        finally:
            self._in_call = False

    def _before_unit(self, index: int, *_: Any) -> None:
        """Wait until it is this unit's turn on all ranks. The last index is the end of the call."""
        may_differ = not torch.is_grad_enabled() and index < len(self._units) - 1
        while True:
            wishes = torch.empty(2 * self._ranks.size, dtype=torch.int64, device="cpu")
            own = torch.tensor([not may_differ, index], device="cpu")
            dist.all_gather(list(wishes.chunk(self._ranks.size)), own, group=self._group)
            pairs = wishes.view(-1, 2).tolist()
            # A unit comes before any that contains it, so no rank is inside the one that is chosen.
            is_strict, chosen = min(pairs)
            if is_strict and (other := max(pairs)[1]) != chosen:
                raise UserError(
                    f"Under train.shard all processes must train the same layers in the same order, but one "
                    f"reached {self._names[chosen]} while another reached {self._names[other]}. Choose "
                    "layers by self.step, or list in train.shard a class that has the choice inside it."
                )
            if [is_strict, chosen] == own.tolist():
                return
            self._units[chosen].unshard()
            self._units[chosen].reshard()

    def _on_gradient(self, parameter: int, gradient: Tensor) -> Tensor:
        if self.drops_gradients:
            return torch.zeros_like(gradient)
        self.used.add(parameter)
        return gradient

    def _after_unit(self, places: list[Place], unit: nn.Module, _: Any, output: Any) -> Any:
        """Watch the gradients of the gathered weights and of the output, before FSDP frees those weights."""
        for layer, name, sharded in places:
            gathered = getattr(layer, name)
            if gathered.requires_grad and not hasattr(gathered, "expcore_hook"):
                gathered.expcore_hook = gathered.register_hook(partial(self._on_gradient, id(sharded)))
            if (
                gathered is not sharded
            ):  # A scalar is never sharded, and `state_dict` shards the others again.
                _keep_edits(gathered, sharded)
        # An in-place operation on a view, such as ReLU's, would remove FSDP's hook for the backward pass.
        output = tuple(map(_not_a_view, output)) if type(output) is tuple else _not_a_view(output)
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn:
                tensor.register_hook(self._require_ended)
        return output

    def _require_ended(self, _: Tensor) -> None:
        """Refuse a backward pass within a call. FSDP would free weights that are still needed, and crash."""
        if self._in_call:
            raise UserError(
                "train.shard cannot work with a task that differentiates inside its own methods, as a "
                "gradient penalty does. List in train.shard only classes that this gradient does not pass, "
                "or set it to null."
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
