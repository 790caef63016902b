"""Puts a task's layers in the mode and the form in which they train."""

from collections.abc import Iterator

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from expcore.errors import UserError

_PLAIN_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_SAME_IN_BOTH_MODES = (
    *(nn.Sequential, nn.ModuleList, nn.Identity, nn.Flatten, nn.ReLU, nn.GELU, nn.Tanh),
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.LayerNorm),
)


def enter_train_mode(task: nn.Module) -> list[str]:
    """Call `task.train()`, sparing each module that is frozen and in eval mode.

    Return the names of the spared layers that may compute otherwise in train mode.
    """
    frozen = list(_frozen_in_eval_mode(task))
    modes = {layer: layer.training for module in frozen for layer in module.modules()}
    task.train()
    switched = [layer for layer, training in modes.items() if layer.training and not training]
    for module in frozen:
        if module.training:
            module.eval()  # Some modules do more in eval() than set the flag.
    for layer, training in modes.items():
        layer.training = training
    sensitive = {layer for layer in switched if type(layer) not in _SAME_IN_BOTH_MODES}
    return [name for name, layer in task.named_modules() if layer in sensitive]


def _frozen_in_eval_mode(module: nn.Module) -> Iterator[nn.Module]:
    """`from_pretrained` puts a whole model in eval mode, which says nothing about most of its layers."""
    if not module.training and hasattr(module, "peft_config"):  # peft froze these, and the task did not.
        return
    for child in module.children():
        parameters = list(child.parameters())
        is_frozen = not any(each.requires_grad for each in parameters) and (parameters or module.training)
        if is_frozen and not child.training:
            yield child
        else:
            yield from _frozen_in_eval_mode(child)


def sync_batch_norms(task: nn.Module) -> None:
    """Make each BatchNorm layer a SyncBatchNorm in place, so its hooks, attributes and methods stay."""
    for name, layer in task.named_modules():
        if not isinstance(layer, _BatchNorm) or isinstance(layer, nn.SyncBatchNorm):
            continue
        kind = type(layer)
        if kind.forward is _BatchNorm.forward:
            is_plain = kind in _PLAIN_NORMS
            layer.__class__ = (
                nn.SyncBatchNorm if is_plain else type(kind.__name__, (nn.SyncBatchNorm, kind), {})
            )
            vars(layer)["process_group"] = None
        elif layer.training:
            raise UserError(
                f"params.yaml: train.sync_batchnorm cannot convert {name}, a {kind.__name__} with its own "
                "forward. Build the model with a subclass of SyncBatchNorm there, as "
                "timm.layers.convert_sync_batchnorm does, or set it to false."
            )
