"""Builds an optimizer from params.yaml, and steps or switches the kinds that need more than `step()`."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from expcore.checkpoint.sharded import is_sharded
from expcore.checkpoint.states import is_optimizer, parameters_of
from expcore.checkpoint.weights import plain_parameters
from expcore.config.schema import Target
from expcore.config.targets import build, call, declares, resolve
from expcore.config.values import flatten, thaw
from expcore.errors import UserError, listing
from expcore.task import Task

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW)
_IMPLEMENTATION_KEYS = {"fused", "foreach", "differentiable", "capturable"}
_INSISTS_ON_CLOSURE = re.compile(
    r"(?m)^ *(assert +closure\b|if +(closure +is +None|not +closure) *:\s*raise\b)"
)


def build_optimizer(
    task: Task,
    spec: Target,
    key: str,
    groups: Sequence[Mapping[str, Any]],
    parameters: Sequence[Tensor],
    offered: Mapping[str, Any],
) -> Any:
    """Build the optimizer that the section `key` describes, over `groups` of `parameters`."""
    kind, settings = resolve(spec.target, f"params.yaml: {key}"), dict(spec.params)
    if kind in _FUSABLE and _can_fuse(spec, groups, parameters):
        settings["fused"] = True
    if kind is getattr(torch.optim, "Muon", None):
        _require_matrices(spec, task, parameters)
    # Optimizers that are not torch's may take only a flat list.
    given = groups[0]["params"] if len(groups) == 1 and len(groups[0]) == 1 else groups
    try:
        optimizer = call(spec.target, settings, key, given, offers=offered)
    except (ValueError, TypeError) as error:
        raise_refusal(key, spec, error)
    if not is_optimizer(optimizer):
        raise UserError(f"params.yaml: {key}.target: {spec.target} does not return an optimizer.")
    return optimizer


def trial_optimizer(optimizer: Any, parameter: Tensor, spec: Target | None = None) -> Any:
    """Build another such optimizer over one parameter, ready to step: from `spec`, or else its defaults."""
    if spec:
        trial = build({"target": spec.target, "params": spec.params}, [parameter])
    else:
        kind, defaults = type(optimizer), getattr(optimizer, "defaults", {})
        trial = kind([parameter], **{key: value for key, value in defaults.items() if declares(kind, key)})
    for modal in with_modes([trial]):
        modal.train()
    return trial


def has_gradient(optimizer: Any) -> bool:
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))


def needs_closure(optimizer: Any) -> bool:
    """Tell whether the optimizer cannot step without computing the gradient again."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if _is_two_step(optimizer) or (closure is not None and closure.default is closure.empty):
        return True
    if closure is not None and not type(optimizer).__module__.startswith("torch."):
        with suppress(OSError, TypeError):  # Its source may not be at hand.
            return bool(_INSISTS_ON_CLOSURE.search(inspect.getsource(optimizer.step)))
    return False


def step_with(optimizer: Any, closure: Callable[[], Any]) -> None:
    """Step an optimizer that computes the gradient again through `closure`, as SAM and LBFGS do."""
    if _is_two_step(optimizer) and not hasattr(optimizer, "third_step"):
        with torch.no_grad():  # Some of these have no working `step`.
            optimizer.first_step()
            closure()
            optimizer.second_step()
    else:
        optimizer.step(closure)


def raise_refusal(key: str, spec: Target, error: Exception) -> NoReturn:
    """Raise an error from a torch.optim class as a UserError. Any other may be a bug, and is re-raised."""
    if not spec.target.startswith("torch.optim."):
        raise error
    raise UserError(
        f"params.yaml: {key}.params: {spec.target} refuses {dict(spec.params)}: {error}."
    ) from error


def settings_in_use(spec: Target, groups: Sequence[Mapping[str, Any]]) -> list[str]:
    """List the dotted keys of the optimizer's `params` that apply to at least one parameter group."""
    return [
        f"params.{key}"
        for key, value in flatten(spec.params).items()
        if any(group["params"] and thaw(group.get(key, value)) == value for group in groups)
    ]


def _is_two_step(optimizer: Any) -> bool:
    """Tell whether the optimizer has `first_step` and `second_step`, as sharpness-aware ones do."""
    return hasattr(optimizer, "first_step") and hasattr(optimizer, "second_step")


def _require_matrices(spec: Target, task: Task, parameters: Sequence[Tensor]) -> None:
    if others := {id(parameter) for parameter in parameters if parameter.dim() != 2}:
        names = [name for name, tensor in plain_parameters(task).items() if id(tensor) in others]
        raise UserError(
            f"params.yaml: {spec.target} takes only 2-D parameters, and so not {listing(names)}. "
            "Set optimizer.target to expcore.muon.MuonWithAdamW, which gives those to AdamW."
        )


def _can_fuse(spec: Target, groups: Sequence[Mapping[str, Any]], parameters: Sequence[Tensor]) -> bool:
    """Tell whether to use fused Adam, which is about twice as quick. The user's own choice wins."""
    if any(_IMPLEMENTATION_KEYS & settings.keys() for settings in (spec.params, *groups)):
        return False
    return all(
        (type(parameter) is nn.Parameter or is_sharded(parameter))
        and parameter.dtype in (torch.float32, torch.float64)
        and parameter.device.type in ("cpu", "cuda")
        and parameter.layout == torch.strided
        and (parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last))
        for parameter in parameters
    )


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
