"""Adam and AdamW in one kernel, called directly. A `fused` in optimizer.params leaves it to torch."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adam import adam
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from expcore.config.schema import Target
from expcore.config.targets import resolve

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW)
_CHOICES = {"fused", "foreach", "differentiable", "capturable"}


def fuses_safely(spec: Target, groups: Sequence[Mapping[str, Any]], parameters: Sequence[Tensor]) -> bool:
    """One kernel for the whole update is about twice as quick."""
    if resolve(spec.target, "params.yaml: optimizer") not in _FUSABLE:
        return False
    if any(_CHOICES & settings.keys() for settings in (spec.params, *groups)):
        return False
    return all(
        type(each) is nn.Parameter
        and each.dtype in (torch.float32, torch.float64)
        and each.device.type in ("cpu", "cuda")
        and each.layout == torch.strided
        and (each.is_contiguous() or each.is_contiguous(memory_format=torch.channels_last))
        for each in parameters
    )


def global_hooks() -> list[Sized]:
    """torch's live tables of hooks on every optimizer. While one holds any, the real `step` must run."""
    tables = []
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda *_: None) as handle:
            tables.append(handle.hooks_dict_ref())
    return tables  # type: ignore[return-value]


def step_directly(optimizer: Optimizer) -> None:
    """The bits of `optimizer.step()`, without its hooks and checks, which double a small update's time."""
    work = []
    for group in optimizer.param_groups:
        parameters = [each for each in group["params"] if each.grad is not None]
        states: list[Any] = [optimizer.state.get(each) for each in parameters]
        if not all(states):  # a parameter's first step makes its state
            optimizer.step()
            return
        work.append((group, parameters, states))
    with torch.no_grad():
        for group, parameters, states in work:
            adam(
                parameters,
                [each.grad for each in parameters],
                [each["exp_avg"] for each in states],
                [each["exp_avg_sq"] for each in states],
                [each["max_exp_avg_sq"] for each in states] if group["amsgrad"] else [],
                [each["step"] for each in states],
                fused=True,
                decoupled_weight_decay=group["decoupled_weight_decay"],
                amsgrad=group["amsgrad"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=group["maximize"],
            )
