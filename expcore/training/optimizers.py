"""Builds an optimizer for each of a task's objectives, and switches those with train and eval modes."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from expcore.checkpoint.states import is_optimizer, parameters_of
from expcore.checkpoint.weights import plain_parameters
from expcore.config.schema import Target, TrainingParams
from expcore.config.targets import call, resolve
from expcore.config.values import flatten, thaw
from expcore.errors import UserError, listing
from expcore.task import Loss, Task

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
    """The dotted keys of `optimizer.params` that apply to at least one parameter group."""

    def step_with(self, closure: Callable[[], Any]) -> None:
        """Step an optimizer that computes the gradient again through `closure`, as SAM and LBFGS do."""
        optimizer: Any = self.optimizer
        if _is_two_step(optimizer) and not hasattr(optimizer, "third_step"):
            with torch.no_grad():  # Some of these have no working `step`.
                optimizer.first_step()
                closure()
                optimizer.second_step()
        else:
            optimizer.step(closure)

    def history_row(self, metrics: Mapping[str, Any], norm: float | Tensor, *, named: bool) -> dict[str, Any]:
        """Return the history's metrics, rates and norm. If `named`, the columns name this objective."""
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
        entries = (entry for group in groups for entry in group["params"])
        parameters = [
            entry[1] if isinstance(entry, tuple) else entry for entry in entries
        ]  # They may be named.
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
        if not is_optimizer(optimizer):
            raise UserError(f"params.yaml: optimizer.target: {spec.target} does not return an optimizer.")
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        needs_closure = _is_two_step(optimizer) or (closure is not None and closure.default is closure.empty)
        if needs_closure and params.train.precision == "fp16":
            raise UserError(f"params.yaml: {spec.target} cannot work in fp16. Set train.precision to bf16.")
        for modal in with_modes([optimizer]):
            modal.train()  # It has no state yet, so this moves no weights. Checkpoints are in train mode too.
        objectives.append(ObjectiveOptimizer(name, pair[1], optimizer, parameters, needs_closure, in_use))
    return objectives


def parameter_names(task: Task, objectives: Sequence[ObjectiveOptimizer]) -> dict[str, list[str | None]]:
    """Name each optimizer's parameters in order, so that `adopt` can follow layers that have moved."""
    names = {id(parameter): name for name, parameter in plain_parameters(task).items()}
    return {
        objective.name: [names.get(id(parameter)) for parameter in parameters_of(objective.optimizer)]
        for objective in objectives
    }


def raise_refusal(key: str, spec: Target, error: Exception) -> NoReturn:
    """Raise an error from a torch.optim class as a UserError. Any other may be a bug, and is re-raised."""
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
    """Tell whether the optimizer has `first_step` and `second_step`, as sharpness-aware ones do."""
    return hasattr(optimizer, "first_step") and hasattr(optimizer, "second_step")


def _require_matrices_for_muon(spec: Target, task: Task, parameters: Sequence[Tensor]) -> None:
    others = {id(parameter) for parameter in parameters if parameter.dim() != 2}
    if others and resolve(spec.target, "params.yaml: optimizer") is getattr(torch.optim, "Muon", None):
        names = [name for name, tensor in plain_parameters(task).items() if id(tensor) in others]
        raise UserError(
            f"params.yaml: {spec.target} takes only 2-D parameters, and so not {listing(names)}. "
            "Set optimizer.target to expcore.muon.MuonWithAdamW, which gives those to AdamW."
        )


def _can_fuse(spec: Target, groups: Sequence[Mapping[str, Any]], parameters: Sequence[Tensor]) -> bool:
    """Tell whether to use fused Adam, which is about twice as quick. The user's own choice wins."""
    if resolve(spec.target, "params.yaml: optimizer") not in _FUSABLE:
        return False
    if any(_IMPLEMENTATION_KEYS & settings.keys() for settings in (spec.params, *groups)):
        return False
    return all(
        type(parameter) is nn.Parameter
        and parameter.dtype in (torch.float32, torch.float64)
        and parameter.device.type in ("cpu", "cuda")
        and parameter.layout == torch.strided
        and (parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last))
        for parameter in parameters
    )


def _groups(given: Any) -> list[dict[str, Any]]:
    items = _listed(given.parameters() if isinstance(given, nn.Module) else given)
    if not items or not isinstance(items[0], Mapping):
        return [{"params": items}]
    return [{**group, "params": _listed(group["params"])} for group in items]


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, Tensor) else list(given)


def with_modes(optimizers: Iterable[Any]) -> list[Any]:
    """Find the optimizers with `train` and `eval` methods, also inside wrappers such as SAM."""
    found = []
    for optimizer in optimizers:
        has_modes = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
        if has_modes and not isinstance(optimizer, nn.Module):
            found.append(optimizer)
        else:
            found += with_modes(inner for inner in vars(optimizer).values() if is_optimizer(inner))
    return found


@contextmanager
def in_eval_mode(optimizers: Iterable[Any]) -> Iterator[None]:
    """Give the parameters their evaluation values for the length of the block."""
    with ExitStack() as stack:
        for optimizer in with_modes(optimizers):
            stack.enter_context(_evaluating(optimizer))
        yield


@contextmanager
def _evaluating(optimizer: Any) -> Iterator[None]:
    """Put the optimizer in eval mode, then restore the weights from a copy, since switching rounds them."""
    state = getattr(optimizer, "state", {})
    moving = [tensor for tensor in parameters_of(optimizer) if tensor.requires_grad or state.get(tensor)]
    copies, switches = [tensor.detach().clone() for tensor in moving], _switches(optimizer)
    optimizer.eval()
    # A user's loop may have left it in eval mode already. There is no common way to ask.
    was_training = _switches(optimizer) != switches or not all(map(torch.equal, moving, copies))
    try:
        yield
    finally:
        if was_training:
            optimizer.train()
            for parameter, copy in zip(moving, copies, strict=True):
                parameter.detach().copy_(copy)


def _switches(optimizer: Any) -> list[Any]:
    settings = (vars(optimizer), *optimizer.param_groups)
    return [value for group in settings for value in group.values() if isinstance(value, bool | str)]
