"""Trains with each rank holding some rows of every parameter, gradient and optimizer state (train.shard)."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from expcore.checkpoint import weights
from expcore.checkpoint.sharded import is_sharded, local, whole
from expcore.checkpoint.states import parameters_of
from expcore.config.schema import TrainParams
from expcore.errors import UserError, listing
from expcore.runs.context import RunContext
from expcore.runs.sharded_task import ShardedTask
from expcore.runs.units import choose_units
from expcore.task import Loss, Task
from expcore.training.objectives import Metrics, OptimizedLoss, as_metrics
from expcore.training.optimizers import trial_optimizer
from expcore.training.strategies import Distributed, sum_gradients

_WAY_ON = "Change that, or set train.shard to null."


class FullySharded(Distributed):
    """Shards the task with FSDP2. Each rank has all buffers, and each parameter that has no dimension."""

    averages = True

    def __init__(self, context: RunContext, train: TrainParams) -> None:
        super().__init__(context)
        self._checkpointer, self._train = context.checkpointer, train
        self._sharded = ShardedTask(context.ranks, context.device)

    def building(self) -> AbstractContextManager[torch.device]:
        return self._sharded.building()

    def place(self, task: Task) -> None:
        self.task, saved = task, self._checkpointer.pending.get("task", {})
        # Under train.save: trainable, a digest stands for a whole tensor, so check it while there is one.
        digests = {name: value for name, value in saved.items() if weights.is_digest(value)}
        weights.filled_in(digests, weights.plain_state(task))
        self._sharded.shard(task, self._train.shard, self._train.precision)
        state = weights.plain_state(task)
        saved.update({name: state[name] for name in digests})
        if as_built := self._checkpointer.as_built.get("task"):
            as_built.watch(state, self.ranks)

    def start(self, objectives: Sequence[OptimizedLoss], *, weighted: bool) -> None:
        super().start(objectives, weighted=weighted)
        own = set(map(id, self.task.parameters()))
        for objective in objectives:
            if not own.issuperset(map(id, objective.parameters)):
                raise UserError(
                    f"Under train.shard the task gets new parameters, and {objective.name!r} optimizes "
                    "others. Take them from the layers in `objectives` or `optimizers`, not from an earlier "
                    "list."
                )
            for optimizer in objective.optimizers.values():
                _require_sharded_step(optimizer)

    def forward(self, loss: Callable[[Any], Loss], batch: Any) -> Metrics:
        return self._sharded.forward(lambda: as_metrics(loss(batch)))

    def backward(self, loss: Tensor, *, counts: bool = True) -> None:
        self._sharded.backward(loss, counts=counts)

    def reduce(self, parameters: list[Tensor]) -> None:
        own = {index for index, parameter in enumerate(parameters) if id(parameter) in self._sharded.used}
        self._sharded.used.clear()
        used = own.union(*(reports := self.ranks.gather(own)))
        if not self._sharded.fills_gradients and any(theirs and theirs != used for theirs in reports):
            raise UserError(
                f"The processes used different parameters, which torch {torch.__version__} cannot shard. "
                "Install torch 2.13 or later."
            )
        for index, parameter in enumerate(parameters):
            if is_sharded(parameter) and index not in used:
                parameter.grad = None  # FSDP has filled in zeros, on which weight decay would act.
        if scalars := [parameter for parameter in parameters if not is_sharded(parameter)]:
            for gradient in (parameter.grad for parameter in scalars if parameter.grad is not None):
                gradient.div_(self.ranks.size)
            sum_gradients(scalars, self.ranks)

    def clip(self, parameters: list[Tensor], limit: float | None) -> float | Tensor:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        counted = [local(grad) for grad in gradients if is_sharded(grad) or self.ranks.rank == 0]
        squares = torch.nn.utils.get_total_norm([rows for rows in counted if rows.numel()]) ** 2
        self.ranks.all_reduce([squares := squares.to(self.device, torch.float32)])
        norm = squares.sqrt()
        if limit is not None:
            factor = (limit / (norm + 1e-6)).clamp(max=1.0)
            for gradient in gradients:
                local(gradient).mul_(factor)
        return norm.item() if norm.is_cpu else norm


def require_shardable(task: Task, train: TrainParams) -> None:
    """Refuse a task that train.shard cannot train. This runs on one process too, for `expcore check`."""
    parameters = dict(task.named_parameters())
    identities = Counter(map(weights.identity_of, parameters.values()))
    obstacles = {
        "a LightningModule": [type(task).__name__] * hasattr(task, "trainer_class"),
        "a lazy layer": [name for name, parameter in parameters.items() if is_lazy(parameter)],
        "sparse gradients": [
            name for name, layer in task.named_modules() if getattr(layer, "sparse", None) is True
        ],
        "parameters that share their data without being one parameter": [
            name for name, own in parameters.items() if identities[weights.identity_of(own)] > 1
        ],
    }
    for obstacle, names in obstacles.items():
        if names:
            raise UserError(
                f"params.yaml: train.shard cannot work with {obstacle}: {listing(names)}. {_WAY_ON}"
            )
    choose_units(task, train.shard, mixed=False)


def require_no_closure(objectives: Sequence[OptimizedLoss]) -> None:
    for objective in (objective for objective in objectives if objective.needs_closure):
        kinds = listing(type(optimizer).__name__ for optimizer in objective.optimizers.values())
        raise UserError(
            f"params.yaml: train.shard cannot work with {kinds}, which needs a closure. {_WAY_ON}"
        )


def _require_sharded_step(optimizer: Any) -> None:
    """Refuse an optimizer that steps a small sharded matrix otherwise than a whole one, or cannot save it."""
    sharded: list[Any] = list(filter(is_sharded, parameters_of(optimizer)))
    if not sharded or type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        return
    mesh = sharded[0].device_mesh
    problem = f"params.yaml: train.shard cannot work with {type(optimizer).__name__}"
    uneven = 2 * mesh.size() + 1
    smaller = {len(own) for own in sharded if own.dim() > 1 and len(own) < uneven}
    for rows in sorted({uneven, *smaller}, reverse=True):
        try:
            is_same = _steps_alike(optimizer, rows, mesh)
        except Exception as error:
            raise UserError(f"{problem}, which fails on a sharded matrix of {rows}x3. {_WAY_ON}") from error
        if not is_same:
            raise UserError(f"{problem}, which has a state or a step that spans a matrix's rows. {_WAY_ON}")


def _steps_alike(optimizer: Any, rows: int, mesh: Any) -> bool:
    """Take three steps with the optimizer's class and settings, on a whole and on a sharded matrix."""
    from torch.distributed.tensor import Shard, distribute_tensor

    generator = torch.Generator().manual_seed(0)
    first, *gradients = torch.randn(4, rows, 3, generator=generator).to(mesh.device_type)
    changes = []
    for convert in (torch.clone, lambda tensor: distribute_tensor(tensor.clone(), mesh, [Shard(0)])):
        parameter = nn.Parameter(convert(first))
        trial = trial_optimizer(optimizer, parameter)
        for gradient in gradients:
            parameter.grad = convert(gradient)
            trial.step()
        changes.append(whole(parameter).detach() - first)
    state = [value for value in trial.state[parameter].values() if isinstance(value, Tensor)]
    layouts = {(value.shape, getattr(value, "placements", None)) for value in state}
    is_savable = layouts <= {(first.shape, (Shard(0),)), ((), None)}
    # Muon computes in bfloat16, so the tolerance is wide.
    return is_savable and bool((changes[1] - changes[0]).norm() <= 0.03 * changes[0].norm())
