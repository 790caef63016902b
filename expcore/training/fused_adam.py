"""Steps a fused Adam through torch's functional `adam`, which takes a tenth off a small model's step."""

from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.adam import adam
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


class FusedAdamStep:
    """Gives the bits of `optimizer.step()`, and calls that itself whenever it could do more."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._hook_tables = []
        for register in (
            *(register_optimizer_step_pre_hook, register_optimizer_step_post_hook),
            *(optimizer.register_step_pre_hook, optimizer.register_step_post_hook),
        ):
            with register(lambda *_: None) as handle:  # Only a handle leads to torch's live table.
                self._hook_tables.append(handle.hooks_dict_ref())

    def __call__(self) -> None:
        optimizer, updates = self._optimizer, []
        if any(self._hook_tables) or "step" in vars(optimizer):  # A scheduler wraps the method.
            return optimizer.step()
        for group in optimizer.param_groups:
            parameters = [each for each in group["params"] if each.grad is not None]
            states: list[Any] = [optimizer.state.get(each) for each in parameters]
            # A parameter's first step makes its state, and an older torch has no such key.
            if not (all(states) and group["fused"] and "decoupled_weight_decay" in group):
                return optimizer.step()
            updates.append((group, parameters, states))
        with torch.no_grad():
            for group, parameters, states in updates:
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
        return None
