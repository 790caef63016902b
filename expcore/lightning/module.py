"""Defines the task around a LightningModule, which scores a split through the module's own hooks."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from expcore.checkpoint.weights import plain_state
from expcore.data.loader import MicroBatch
from expcore.errors import UserError, listing
from expcore.evaluation.task_state import StatefulMetrics
from expcore.lightning.attributes import Attributes
from expcore.lightning.hooks import TRANSFER, lightning_base, overrides, require_supported
from expcore.lightning.logs import EpochLog, renamed, scalar
from expcore.lightning.packing import packed, unpacked
from expcore.lightning.trainer import LightningTrainer
from expcore.lightning.view import TrainerView
from expcore.task import Loss, Task


class Module(Task):
    """Trains and scores the LightningModule that params.yaml gives as `model`.

    `goals` gives the better direction of further metrics, such as {f1: max}.
    """

    goals = {"loss": "min", "acc": "max", "accuracy": "max"}
    trainer_class = LightningTrainer
    model: Any

    def __init__(self, model: nn.Module, goals: Mapping[str, str] | None = None) -> None:
        if lightning_base(model) is None:
            raise UserError(
                f"params.yaml: model.target gives a {type(model).__name__}, and expcore.lightning.Module "
                "needs a LightningModule."
            )
        require_supported(model)
        super().__init__(model)
        self.goals = {**self.goals, **(goals or {})}
        self.view = TrainerView(self)
        self.epoch_log, self.step_log = EpochLog(model), dict[str, list[torch.Tensor]]()
        self.examples: int | None = None
        """The size of the batch in hand, or None in a hook that has no batch."""
        self._stages: set[str] = set()
        self._saved: torch.Tensor | None = None
        self.model.trainer = self.view
        self.model.prepare_data()
        self.model.setup("fit")
        self.model.configure_model()
        for layer in model.modules():
            if lightning_base(layer):
                vars(layer).update(_trainer=self.view, log=_Log(self))
            elif hasattr(layer, "distributed_available_fn"):  # Each process keeps its own torchmetrics.
                vars(layer)["distributed_available_fn"] = lambda: False
        self.modes = {layer: layer.training for layer in model.modules()}
        self.attributes = Attributes(model)

    def loss(self, batch: Any) -> Loss:
        """Return the loss of `training_step`, for a lazy layer's first pass or a loop of your own."""
        if not self.model.automatic_optimization:
            raise UserError(f"{type(self.model).__name__} optimizes by itself, so it has no loss to give.")
        result = self.call("training_step", self.transferred(batch), batch_idx=0)
        loss: torch.Tensor = result["loss"] if isinstance(result, Mapping) else result
        self.step_log.clear()
        return loss

    def call(
        self, hook: str, *args: Any, batch_idx: int | None = None, dataloader_idx: int | None = None
    ) -> Any:
        """Call a hook of the module, with each of the indices for which it has room."""
        method, indices = getattr(self.model, hook), [i for i in (batch_idx, dataloader_idx) if i is not None]
        if indices:
            kinds = [argument.kind for argument in inspect.signature(method).parameters.values()]
            indices = (
                indices if inspect.Parameter.VAR_POSITIONAL in kinds else indices[: len(kinds) - len(args)]
            )
        return method(*args, *indices)

    def transferred(self, batch: Any, loader: int = 0) -> Any:
        """Apply the hooks around a batch's move to the device. The data module's win, as in Lightning."""
        if (datamodule := self.view.datamodule) is not None:
            datamodule.trainer = self.view
        for hook in TRANSFER:
            owner = next((own for own in (datamodule, self.model) if overrides(own, hook)), None)
            if owner is not None:
                batch = getattr(owner, hook)(batch, *[self.run.device] * (hook == TRANSFER[1]), loader)
        return batch

    def score_split(self, batches: Iterable[MicroBatch]) -> dict[str, Any]:
        """Run Lightning's loop of validation or testing. With no test_step, the former does both."""
        view, is_test = self.view, self.split != "val" and overrides(self.model, "test_step")
        phase = "test" if is_test else "validation"
        if not overrides(self.model, f"{phase}_step"):
            return {}
        self._set_up(phase)
        tests = [name for name in self.data.held_out() if name != "val"]
        loader = tests.index(self.split) if is_test and len(tests) > 1 and self.split in tests else None
        # In training the metrics keep their state, since on_train_epoch_end may read it.
        with self._scoring(phase), nullcontext() if view._fit else StatefulMetrics(self):
            for event in ("model_eval", "start", "epoch_start"):
                self.call(f"on_{phase}_{event}")
            for index, (batch, self.examples) in enumerate(batches):
                batch = self.transferred(batch, loader or 0)
                place = {"batch_idx": index, "dataloader_idx": loader}
                self.call(f"on_{phase}_batch_start", batch, **place)
                outputs = self.call(f"{phase}_step", batch, **place)
                self.call(f"on_{phase}_batch_end", outputs, batch, **place)
            self.examples = None
            view.callback_metrics.update(self.epoch_log.values())
            self.call(f"on_{phase}_epoch_end")
            view.callback_metrics.update(values := self.epoch_log.end())
            self.call(f"on_{phase}_end")
            if overrides(self.model, f"on_{phase}_model_train"):
                self.call(f"on_{phase}_model_train")
        return renamed(values, "scoring")

    def call_before_training(self, hook: str, *args: Any, is_trained: bool) -> None:
        """Call a hook that runs again at each start. If the weights are trained already, they stay."""
        if not overrides(self.model, hook):
            return
        before = plain_state(self.model)
        kept = {
            name: value.clone() for name, value in before.items() if is_trained and torch.is_tensor(value)
        }
        self.call(hook, *args)
        if added := plain_state(self.model).keys() - before.keys():
            raise UserError(
                f"{type(self.model).__name__}.{hook} adds {listing(sorted(added))}, which a resume could not "
                "load. Make that in __init__ or setup."
            )
        for name, value in plain_state(self.model).items():
            if name in kept:
                value.detach().copy_(kept[name])

    def get_extra_state(self) -> Any:
        """Return what validation depends on beside the tensors, so that it is stored with the weights."""
        if self._saved is not None and not self.view._fit:
            return self._saved
        rates = [[group.get("lr") for group in own.param_groups] for own in self.view.optimizers]
        return packed([self.view.current_epoch, self.view.global_step, rates, self.attributes.for_weights()])

    def set_extra_state(self, state: Any) -> None:
        if "run" in vars(self) and not self.view._fit and self._saved is None:
            return  # A warm start begins anew, and a resume has its own copy.
        self.view.current_epoch, self.view.global_step, rates, attributes = unpacked(state)
        if not self.view._fit:
            self._saved = state.clone()
            for optimizer, own in zip(self.view.optimizers, rates, strict=False):
                for group, rate in zip(optimizer.param_groups, own, strict=False):
                    group["lr"] = rate
        self.attributes.from_weights(attributes, strict=bool(self._stages or self.view._fit))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Tell Lightning's `self.device` of a move, which it follows only through its own `to`."""
        device = fn(torch.empty(0, device=self.model.device)).device
        for layer in filter(lightning_base, self.model.modules()):
            vars(layer)["_device"] = device
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _set_up(self, phase: str) -> None:
        """Give a loaded module what a fit would have left it with, and set it up for its first test."""
        if self._saved is None or self.view._fit:
            return
        if not self._stages:
            self.view._configure_optimizers()
            for hook in ("on_fit_start", "on_train_start"):
                self.call_before_training(hook, is_trained=True)
        if phase == "test" and phase not in self._stages:
            self.call_before_training("setup", phase, is_trained=True)
        self._stages.add(phase)
        self.set_extra_state(self._saved)

    @contextmanager
    def _scoring(self, phase: str) -> Iterator[None]:
        of_training, self.epoch_log, self.view._phase = self.epoch_log, EpochLog(self.model), phase
        try:
            yield
        finally:
            self.epoch_log, self.view._phase, self.examples = of_training, "train", None


class _Log:
    """Takes the place of `LightningModule.log`. A copy of the module, such as a teacher, shares it."""

    def __init__(self, task: Module) -> None:
        self._task = task

    def __call__(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *,
        batch_size: int | None = None,
        **others: Any,
    ) -> None:
        """Record a value. In validation and tests, every value is reduced over the split."""
        task = self._task
        in_step = task.view.training and task.examples is not None
        on_step, on_epoch = in_step and on_step is not False, bool(on_epoch) or not in_step
        if isinstance(value, nn.Module):
            task.epoch_log.add_metric(name, value, on_epoch=on_epoch)
            value = vars(value).get("_forward_cache")  # `update` leaves none.
        elif on_epoch:
            task.epoch_log.add(name, scalar(name, value), batch_size or task.examples or 1, reduce_fx)
        if on_step and value is not None:
            task.view.callback_metrics[name] = value = scalar(name, value)
            task.step_log.setdefault(name, []).append(value)

    def __deepcopy__(self, memo: object) -> "_Log":
        return self
