"""Builds an optimizer for each of a task's objectives."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from expcore.checkpoint.weights import plain_parameters
from expcore.config.schema import Target, TrainingParams
from expcore.config.targets import call, resolve
from expcore.config.values import flatten, thaw
from expcore.errors import UserError, listing
from expcore.task import Loss, Task
from expcore.training.optimizer_modes import with_modes

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW)
_IMPLEMENTATION_KEYS = {"fused", "foreach", "differentiable", "capturable"}


@dataclass(frozen=True)
class ObjectiveOptimizer:
    name: str
    loss: Callable[[Any], Loss]
    optimizer: Optimizer
    parameters: list[Tensor]
    needs_closure: bool
    settings_in_use: list[str]
    """These are the dotted keys of `optimizer.params` that hold for at least one parameter group."""

    def step_with(self, closure: Callable[[], Any]) -> None:
        """Update the weights, whose gradient is there already. `closure` computes it again."""
        optimizer: Any = self.optimizer
        if _is_two_step(optimizer) and not hasattr(optimizer, "third_step"):
            with torch.no_grad():  # Some of these have no working `step`.
                optimizer.first_step()
                closure()
                optimizer.second_step()
        else:
            optimizer.step(closure)

    def history_row(self, metrics: Mapping[str, Any], norm: float | Tensor, *, named: bool) -> dict[str, Any]:
        """Give the metrics, the learning rates and the norm their columns, which may be `named` for this."""
        suffix = f"/{self.name}" if named else ""
        row = {f"train{suffix}/{name}": value for name, value in metrics.items()}
        for index, group in enumerate(self.optimizer.param_groups):
            if group.get("lr") is not None:
                row[f"lr{suffix}/{index}" if index else "lr" + suffix] = group["lr"]
        if metrics:
            row["grad_norm" + suffix] = norm
        return row


def build_optimizers(
    task: Task, params: TrainingParams, offered: Mapping[str, Any]
) -> list[ObjectiveOptimizer]:
    spec = params.optimizer
    declared = task.objectives()
    source = f"{type(task).__name__}.objectives"
    if not isinstance(declared, Mapping) or not declared:
        raise UserError(f"{source} must return a dict of name -> (parameters, loss function).")
    objectives = []
    for name, pair in declared.items():
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[1])):
            raise UserError(f"{source} must give {name!r} a pair: (parameters, loss function).")
        groups = _groups(pair[0])
        entries = (each for group in groups for each in group["params"])
        parameters = [each[1] if isinstance(each, tuple) else each for each in entries]  # They may be named.
        if not parameters:
            raise UserError(
                f"{type(task).__name__} has no parameters for {name!r}. Keep its networks as attributes."
            )
        settings, in_use = dict(spec.params), _settings_in_use(spec, groups)
        if _can_fuse(spec, groups, parameters):
            settings["fused"] = True
        _require_matrices_for_muon(spec, task, parameters)
        # Optimizers that are not torch's may take only a flat list.
        given = groups[0]["params"] if len(groups) == 1 and len(groups[0]) == 1 else groups
        try:
            optimizer = call(spec.target, settings, "optimizer", given, offers=offered)
        except (ValueError, TypeError) as error:
            raise_refusal("optimizer", spec, error)
        if not all(hasattr(optimizer, each) for each in ("param_groups", "step", "state_dict")):
            raise UserError(f"params.yaml: optimizer.target: {spec.target} does not return an optimizer.")
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        needs_closure = _is_two_step(optimizer) or (closure is not None and closure.default is closure.empty)
        if needs_closure and params.train.precision == "fp16":
            raise UserError(f"params.yaml: {spec.target} cannot work in fp16. Set train.precision to bf16.")
        for each in with_modes([optimizer]):
            each.train()  # It has no state yet, so this moves no weights. Checkpoints are in train mode too.
        objectives.append(ObjectiveOptimizer(name, pair[1], optimizer, parameters, needs_closure, in_use))
    return objectives


def parameter_names(task: Task, optimizers: Sequence[ObjectiveOptimizer]) -> dict[str, list[str | None]]:
    """An optimizer's state goes by position. With these names, `adopt` can follow layers that have moved."""
    names = {id(parameter): name for name, parameter in plain_parameters(task).items()}
    return {
        each.name: [names.get(id(one)) for group in each.optimizer.param_groups for one in group["params"]]
        for each in optimizers
    }


def raise_refusal(key: str, spec: Target, error: Exception) -> NoReturn:
    """An error from one of torch's own classes is a mistake in params.yaml. From another it may be a bug."""
    if not spec.target.startswith("torch.optim."):
        raise error
    raise UserError(
        f"params.yaml: {key}.params: {spec.target} refuses {dict(spec.params)}: {error}."
    ) from error


def _settings_in_use(spec: Target, groups: Sequence[Mapping[str, Any]]) -> list[str]:
    return [
        f"optimizer.params.{key}"
        for key, value in flatten(spec.params).items()
        if any(group["params"] and thaw(group.get(key, value)) == value for group in groups)
    ]


def _is_two_step(optimizer: Any) -> bool:
    """A sharpness-aware optimizer moves the weights, takes the gradient there, and then updates them."""
    return hasattr(optimizer, "first_step") and hasattr(optimizer, "second_step")


def _require_matrices_for_muon(spec: Target, task: Task, parameters: Sequence[Tensor]) -> None:
    others = {id(each) for each in parameters if each.dim() != 2}
    if others and resolve(spec.target, "params.yaml: optimizer") is getattr(torch.optim, "Muon", None):
        names = [name for name, each in plain_parameters(task).items() if id(each) in others]
        raise UserError(
            f"params.yaml: {spec.target} takes only 2-D parameters, and so not {listing(names)}. "
            "Set optimizer.target to expcore.muon.MuonWithAdamW, which gives those to AdamW."
        )


def _can_fuse(spec: Target, groups: Sequence[Mapping[str, Any]], parameters: Sequence[Tensor]) -> bool:
    """A fused Adam is about twice as quick. It is used unless the user has chosen an implementation."""
    if resolve(spec.target, "params.yaml: optimizer") not in _FUSABLE:
        return False
    if any(_IMPLEMENTATION_KEYS & settings.keys() for settings in (spec.params, *groups)):
        return False
    return all(
        type(each) is nn.Parameter
        and each.dtype in (torch.float32, torch.float64)
        and each.device.type in ("cpu", "cuda")
        and each.layout == torch.strided
        and (each.is_contiguous() or each.is_contiguous(memory_format=torch.channels_last))
        for each in parameters
    )


def _groups(given: Any) -> list[dict[str, Any]]:
    items = _listed(given.parameters() if isinstance(given, nn.Module) else given)
    if not items or not isinstance(items[0], Mapping):
        return [{"params": items}]
    return [{**group, "params": _listed(group["params"])} for group in items]


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, Tensor) else list(given)
