"""Gives each of a task's objectives its optimizers, from params.yaml or from `Task.optimizers`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from expcore.checkpoint.states import is_optimizer, parameters_of
from expcore.checkpoint.weights import plain_parameters
from expcore.config.params import validate
from expcore.config.schema import Ticking, TrainingParams
from expcore.data.batches import BatchSource
from expcore.errors import UserError, listing, suggestion
from expcore.runs.factories import offers
from expcore.task import Loss, Task, defines
from expcore.training.optimizers import build_optimizer, needs_closure, settings_in_use, with_modes
from expcore.training.schedulers import Scheduler, build_scheduler, require_none_replaced

Metrics = dict[str, Any]


@dataclass(frozen=True)
class OptimizedLoss:
    """One objective, with all that updates its parameters."""

    name: str
    loss: Callable[[Any], Loss]
    parameters: list[Tensor]
    optimizers: dict[str, Any]
    schedulers: dict[str, Scheduler]
    """Both go by the names under which a checkpoint stores them."""
    needs_closure: bool
    settings_in_use: list[str]
    """The dotted keys of params.yaml that apply to at least one of its parameters."""

    def history_row(self, metrics: Mapping[str, Any], norm: float | Tensor, *, named: bool) -> dict[str, Any]:
        """Return the history's metrics, rates and norm. If `named`, the columns name this objective."""
        suffix = f"/{self.name}" if named else ""
        row = {f"train{suffix}/{name}": value for name, value in metrics.items()}
        row |= rate_columns(self.optimizers, suffix)
        if metrics:
            row["grad_norm" + suffix] = norm
        return row


def as_metrics(result: Any) -> Metrics:
    if type(result) is Tensor and result.numel() == 1:
        return {"loss": result}
    metrics = {"loss": result.get("loss"), **result} if isinstance(result, Mapping) else {"loss": result}
    loss = metrics["loss"]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UserError(
            f'The loss is a {what}. Return one mean as a tensor, or a dict that has it under "loss".'
        )
    return metrics


def rate_columns(optimizers: Mapping[str, Any], suffix: str = "") -> dict[str, Any]:
    groups = [group for optimizer in optimizers.values() for group in optimizer.param_groups]
    return {
        f"lr{suffix}/{index}" if index else "lr" + suffix: group["lr"]
        for index, group in enumerate(groups)
        if group.get("lr") is not None
    }


def numbered(name: str, things: list[Any]) -> dict[str, Any]:
    """Name the first thing `name`, and the others `name/1`, `name/2` and so on."""
    return {f"{name}/{index}" if index else name: thing for index, thing in enumerate(things)}


def build_objectives(task: Task, params: TrainingParams, batches: BatchSource) -> list[OptimizedLoss]:
    declared = _declared(task)
    if defines(task, "optimizers"):
        objectives = _from_task(task, params, declared)
    else:
        objectives = _from_params(task, params, batches, declared)
    for objective in objectives:
        if objective.needs_closure and (params.train.precision == "fp16" or len(objective.optimizers) > 1):
            kinds = listing(type(optimizer).__name__ for optimizer in objective.optimizers.values())
            raise UserError(
                f"params.yaml: {kinds} cannot work in fp16. Set train.precision to bf16."
                if len(objective.optimizers) == 1
                else f"One of {kinds} computes the gradient again, and so needs an objective of its own."
            )
        for modal in with_modes(objective.optimizers.values()):
            modal.train()  # It has no state yet, so this moves no weights. Checkpoints are in train mode too.
    return objectives


def parameter_names(task: Task, optimizers: Mapping[str, Any]) -> dict[str, list[str | None]]:
    """Name each optimizer's parameters in order, so that `adopt` can follow layers that have moved."""
    names = {id(parameter): name for name, parameter in plain_parameters(task).items()}
    return {
        name: [names.get(id(parameter)) for parameter in parameters_of(optimizer)]
        for name, optimizer in optimizers.items()
    }


Declared = dict[str, tuple[list[dict[str, Any]], Callable[[Any], Loss]]]
"""The parameter groups and the loss function of each objective."""


def _declared(task: Task) -> Declared:
    declared, source = task.objectives(), f"{type(task).__name__}.objectives"
    if not isinstance(declared, Mapping) or not declared:
        raise UserError(f"{source} must return a dict of name -> (parameters, loss function).")
    for name, pair in declared.items():
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[1])):
            raise UserError(f"{source} must give {name!r} a pair: (parameters, loss function).")
    return {name: (_groups(parameters), loss) for name, (parameters, loss) in declared.items()}


def _groups(given: Any) -> list[dict[str, Any]]:
    items = _listed(given.parameters() if isinstance(given, nn.Module) else given)
    if not items or not isinstance(items[0], Mapping):
        return [{"params": items}]
    return [{**group, "params": _listed(group["params"])} for group in items]


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, Tensor) else list(given)


def _from_params(
    task: Task, params: TrainingParams, batches: BatchSource, declared: Declared
) -> list[OptimizedLoss]:
    section, objectives = params.optimizer, []
    if section is None:
        raise UserError("params.yaml: optimizer is null. Name one, or give the task an `optimizers` method.")
    for name in section.objectives.keys() - declared.keys():
        raise UserError(
            f"params.yaml: optimizer.objectives: {type(task).__name__} has no objective {name!r}."
            f"{suggestion(name, declared)}"
        )
    offered = offers(task.data.info, batches.last_step(params.train.epochs, params.train.steps))
    for name, (groups, loss) in declared.items():
        entries = (entry for group in groups for entry in group["params"])
        parameters = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]  # Some are named.
        if not parameters:
            raise UserError(
                f"{type(task).__name__} has no parameters for {name!r}. Keep its networks as attributes."
            )
        spec = section.for_objective(name)
        optimizer = build_optimizer(task, spec, section.key_of(name), groups, parameters, offered)
        in_use = [section.key_of(name, key) for key in ("target", "closure", *settings_in_use(spec, groups))]
        schedulers = [build_scheduler(optimizer, params, batches, task)] if params.scheduler else []
        parts = {name: optimizer}, numbered(name, schedulers)
        objectives.append(
            OptimizedLoss(name, loss, parameters, *parts, spec.closure or needs_closure(optimizer), in_use)
        )
    require_none_replaced(
        params, {name: built for own in objectives for name, built in own.schedulers.items()}
    )
    return objectives


def _from_task(task: Task, params: TrainingParams, declared: Declared) -> list[OptimizedLoss]:
    returned, source = task.optimizers(), f"{type(task).__name__}.optimizers"
    if not isinstance(returned, Mapping) or returned.keys() & {"optimizer", "scheduler"}:
        returned = dict.fromkeys(list(declared)[:1], returned)
    if returned.keys() != declared.keys():
        raise UserError(f"{source} must return a dict with the names of the objectives: {listing(declared)}.")
    objectives = []
    for name, (_, loss) in declared.items():
        entries = list(_entries(returned[name], source))
        optimizers = [entry["optimizer"] for entry in entries if "optimizer" in entry]
        if not optimizers:
            raise UserError(f"{source} gives {name!r} no optimizer.")
        schedulers = []
        for entry in (entry for entry in entries if "scheduler" in entry):
            stepped = getattr(entry["scheduler"], "optimizer", optimizers[0])
            ticking = validate(Ticking, {key: entry.get(key) for key in Ticking.model_fields}, source)
            schedulers.append(Scheduler(entry["scheduler"], stepped, ticking, params.train, source))
        parameters = list({id(own): own for each in optimizers for own in parameters_of(each)}.values())
        _require_kept(task, parameters, source)
        closure = any(map(needs_closure, optimizers)) or any(entry.get("closure") for entry in entries)
        parts = numbered(name, optimizers), numbered(name, schedulers)
        objectives.append(OptimizedLoss(name, loss, parameters, *parts, closure, []))
    return objectives


def _entries(value: Any, source: str) -> Iterator[Mapping[str, Any]]:
    """Yield each optimizer and scheduler in nested lists, as a dict with its options."""
    keys = ("optimizer", "closure", "scheduler", *Ticking.model_fields)
    if isinstance(value, list | tuple):
        yield from (entry for item in value for entry in _entries(item, source))
    elif isinstance(value, Mapping):
        for key in value.keys() - set(keys):
            raise UserError(f"{source} gives a dict with the unknown key {key!r}.{suggestion(key, keys)}")
        yield {key: item for key, item in value.items() if item is not None}
    elif callable(getattr(value, "step", None)):
        yield {"optimizer" if is_optimizer(value) else "scheduler": value}
    elif value is not None:
        raise UserError(f"{source} gives a {type(value).__name__}, which is no optimizer or scheduler.")


def _require_kept(task: Task, parameters: list[Tensor], source: str) -> None:
    kept = task.state_dict(keep_vars=True).values()
    if others := set(map(id, parameters)) - set(map(id, kept)):
        raise UserError(
            f"{source} optimizes {len(others)} tensors that are no part of the task, and so would not be "
            "saved. Make each an nn.Parameter of the task."
        )
