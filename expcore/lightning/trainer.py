"""Takes a training step as Lightning's loop does, inside expcore's own loop, validation and checkpoints."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from expcore.config.schema import TRAIN_LOSS
from expcore.config.values import diff
from expcore.data.loader import MicroBatch
from expcore.devices import autocast
from expcore.errors import UserError, suggestion
from expcore.lightning.datamodule import LOADERS, ModuleData, settings_of
from expcore.lightning.hooks import lightning_base, overrides, refuse_hooks
from expcore.lightning.logs import renamed
from expcore.training.objectives import Metrics, numbered, rate_columns
from expcore.training.optimizers import has_gradient
from expcore.training.preparing import try_monitors
from expcore.training.strategies import sum_gradients
from expcore.training.trainer import Trainer
from expcore.util.randomness import reseed

if TYPE_CHECKING:
    from expcore.lightning.module import Module


@dataclass
class LightningTrainer(Trainer):
    """A micro-batch is one of Lightning's batches, and a step is one of its rounds of accumulation."""

    task: "Module"

    def __post_init__(self) -> None:
        task, context = self.task, self.context
        self.view, self.module = task.view, task.model
        self._require_supported()
        self.view._fit, self.batch_index = self, 0
        self._scale = 1.0  # This is the batch's share of the step's examples on this rank.
        self._share: float | None = None  # With that share, the ranks' gradients are now to be averaged.
        self._loss: Tensor | None = None
        for layer, training in task.modes.items():  # Lightning leaves each layer's mode as it is.
            layer.training = training
        self.view._configure_optimizers()
        self.optimizers = numbered("loss", self.view.optimizers)

        reseed(context.seed, "on_fit_start", device=context.device)
        with context.recorder.muted():
            task.call_before_training("on_fit_start", is_trained=context.checkpointer.resumed)
            self.view.sanity_checking = True
            try_monitors(context, task, self.validator, self.settings.monitor, None, None)
            self.view.sanity_checking = False
            self.view.callback_metrics.clear()
            reseed(context.seed, "on_train_start", device=context.device)
            task.call_before_training("on_train_start", is_trained=context.checkpointer.resumed)
        task.attributes.begin()
        task.attributes.state_dict()  # What the hooks have changed so far is always stored.
        self._made = self._optimization()

    def train_step(self, micro_batches: Sequence[MicroBatch]) -> Metrics:
        task, view, ranks = self.task, self.view, self.context.ranks
        if self.batch_index == 0:
            self._call_between_epochs("on_train_epoch_start")
        rates, losses = rate_columns(self.optimizers), list[Tensor]()
        own = sum(part.examples for part in micro_batches)
        share = own / sum(ranks.gather(own))
        for index, (batch, task.examples) in enumerate(micro_batches):
            is_last = index == len(micro_batches) - 1
            view.is_last_batch = is_last and self.batches.ends_epoch(self.context.loop.step)
            self._scale = task.examples / own if own else 1.0
            self._share, self._loss = share if is_last and ranks.size > 1 else None, None
            self._train_batch(task.transferred(batch), is_first=index == 0, is_last=is_last)
            losses += [] if self._loss is None else [self._loss.detach() * self._scale]
            self.batch_index += 1
        logged = {name: torch.stack(values).mean() for name, values in task.step_log.items()}
        task.step_log, task.examples = {}, None
        row = {f"train/{name}": value for name, value in renamed(logged, "train").items()}
        return ({TRAIN_LOSS: sum(losses)} if losses else {}) | row | rates

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.divergence.observe("training loss", loss.item() if loss.is_cpu else loss.detach())
        self.task.call("on_before_backward", loss := loss if self.scaler is None else self.scaler.scale(loss))
        self.module.backward(loss, *args, **kwargs)
        if self._share is not None:
            for gradient in (own.grad for own in self.module.parameters() if own.grad is not None):
                gradient.mul_(self._share)
            sum_gradients(list(self.module.parameters()), self.context.ranks)
        self.task.call("on_after_backward")

    def step_optimizer(self, optimizer: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        """Step an optimizer for Lightning's wrapper around it."""

        def with_hooks() -> Any:
            loss = closure()
            if self.scaler is not None and has_gradient(optimizer):
                self.scaler.unscale_(optimizer)
            self.task.call("on_before_optimizer_step", optimizer)
            if self.module.automatic_optimization:
                self.module.configure_gradient_clipping(
                    optimizer, gradient_clip_val=self.settings.clip_norm, gradient_clip_algorithm=None
                )
            return loss

        if self.scaler is None:
            result = optimizer.step(closure=with_hooks, **kwargs)
        else:
            result = with_hooks()
            if has_gradient(optimizer):
                self.scaler.step(optimizer, **kwargs)
                self.scaler.update()
        if not self.module.automatic_optimization:
            self.view.global_step += 1
            torch.clear_autocast_cache()  # training_step goes on under autocast, with other weights.
        return result

    def validate(self) -> dict[str, float] | None:
        if self.task.data.val is not None and overrides(self.module, "validation_step"):
            self.task.call("on_validation_model_zero_grad")
        return super().validate()

    def step_schedulers(self, ends_epoch: bool, validation: dict[str, float] | None, loss: Any) -> None:
        if self._optimization() != self._made:
            raise UserError(
                f"{type(self.module).__name__} has changed its optimizers, their groups or its schedulers in "
                "training, which a resume could not follow. Make them all in configure_optimizers: an "
                "optimizer passes over frozen parameters."
            )
        self._step_schedulers("step", self.batch_index, on_plateau=True)
        if ends_epoch:
            self._end_epoch()
            self._step_schedulers("epoch", self.view.current_epoch + 1, on_plateau=True)
            self.view.current_epoch, self.batch_index = self.view.current_epoch + 1, 0
        self.view.should_stop = any(self.context.ranks.gather(bool(self.view.should_stop)))
        self.should_stop |= self.view.should_stop

    def end_training(self) -> None:
        if self.batch_index:
            self._end_epoch()
        self.strategy.require_same_weights()
        reseed(self.context.seed, "on_train_end", device=self.context.device)
        for hook in ("on_train_end", "on_fit_end"):
            self.task.call_before_training(hook, is_trained=False)
        self.module.teardown("fit")

    def states(self) -> dict[str, Any]:
        own = SimpleNamespace(state_dict=self._state, load_state_dict=self._restore)
        schedulers = numbered(
            "scheduler/loss", [config.scheduler for config in self.view.lr_scheduler_configs]
        )
        states = super().states() | schedulers | {"lightning": own, "attributes": self.task.attributes}
        known = set(map(id, states.values()))
        return states | {
            path: part for path, part in self.task.attributes.parts.items() if id(part) not in known
        }

    def _state(self) -> dict[str, Any]:
        view, log = self.view, self.task.epoch_log
        # A module that zeroes the gradients itself may add them up over several steps.
        keeps = not self.module.automatic_optimization or overrides(self.module, "optimizer_zero_grad")
        named = self.module.named_parameters() if keeps else ()
        return {
            "progress": [view.current_epoch, view.global_step, self.batch_index, view.should_stop],
            "logs": [dict(view.callback_metrics), log.totals, log.metrics],
            "gradients": {name: tensor.grad for name, tensor in named if tensor.grad is not None},
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        view, log = self.view, self.task.epoch_log
        view.current_epoch, view.global_step, self.batch_index, view.should_stop = state["progress"]
        latest, log.totals, log.metrics = state["logs"]
        view.callback_metrics.update(latest)
        self.should_stop = view.should_stop
        for name, tensor in self.module.named_parameters():
            tensor.grad = state["gradients"][name].to(tensor.device) if name in state["gradients"] else None

    def _train_batch(self, batch: Any, *, is_first: bool, is_last: bool) -> None:
        task, view, index, outputs = self.task, self.view, self.batch_index, [None]

        def training_step() -> Any:
            with autocast(self.settings.precision, self.context.device)():
                outputs[0] = result = task.call("training_step", batch, batch_idx=index)
            self._loss = result.get("loss") if isinstance(result, Mapping) else result
            return self._loss

        if task.call("on_train_batch_start", batch, batch_idx=index) == -1:
            raise UserError(
                "expcore does not support ending an epoch early, by -1 from on_train_batch_start."
            )
        if not self.module.automatic_optimization:
            training_step()
        elif is_last:
            optimizer = view.strategy._lightning_optimizers[0]
            closure = partial(self._closure_of, training_step, zeroes=is_first)
            self.module.optimizer_step(view.current_epoch, index, optimizer, closure)
            view.global_step += 1
            self._step_schedulers("step", index + 1, on_plateau=False)
            if view.is_last_batch:
                self._step_schedulers("epoch", view.current_epoch + 1, on_plateau=False)
        else:
            self._closure_of(training_step, zeroes=is_first)
        result: dict[str, Any] = {**outputs[0]} if isinstance(outputs[0], Mapping) else {}
        result |= {} if self._loss is None else {"loss": self._loss.detach()}
        task.call("on_train_batch_end", result, batch, batch_idx=index)

    @torch.enable_grad()
    def _closure_of(self, training_step: Callable[[], Any], *, zeroes: bool) -> Tensor | None:
        loss, optimizer = training_step(), self.view.optimizers[0]
        if zeroes:
            self.task.call("on_before_zero_grad", optimizer)
            self.module.optimizer_zero_grad(self.view.current_epoch, self.batch_index, optimizer)
        if loss is None:
            if self.context.ranks.size > 1:
                raise UserError("On several processes, training_step cannot skip a batch. Return a loss.")
            return None
        self.backward(loss if self._scale == 1 else loss * self._scale)
        detached: Tensor = loss.detach()
        return detached

    def _end_epoch(self) -> None:
        context = self.context
        reseed(context.seed, "on_train_epoch_end", context.loop.step, device=context.device)
        self._publish(self.task.epoch_log.values())
        self._call_between_epochs("on_train_epoch_end")
        self._publish(values := self.task.epoch_log.end())
        row = {
            f"train/{name.removesuffix('_epoch')}_epoch": own
            for name, own in renamed(values, "train").items()
        }
        if row:
            context.recorder.set_scalars(row, context.loop.step, context.loop.epoch)

    def _publish(self, values: Mapping[str, Tensor]) -> None:
        self.view.callback_metrics.update(values, **{f"{name}_epoch": own for name, own in values.items()})

    def _call_between_epochs(self, hook: str) -> None:
        before = settings_of(self.task.data)
        self.task.call(hook)
        if changed := diff(before, settings_of(self.task.data)):
            raise UserError(
                f"{type(self.module).__name__}.{hook} changes {min(changed)}, which neither the data's "
                "workers nor a resume would follow. Apply that to the batch, in on_after_batch_transfer."
            )

    def _optimization(self) -> list[object]:
        """Identify the optimizers, their numbers of groups, and the schedulers."""
        optimizers = [(id(own), len(own.param_groups)) for own in self.view.optimizers]
        return [*optimizers, *(id(config.scheduler) for config in self.view.lr_scheduler_configs)]

    def _step_schedulers(self, interval: str, count: int, *, on_plateau: bool) -> None:
        for config in self.view.lr_scheduler_configs if self.module.automatic_optimization else ():
            is_wanted = config.interval == interval and config.reduce_on_plateau == on_plateau
            if not is_wanted or count % config.frequency:
                continue
            logged = self.view.callback_metrics
            if not on_plateau:
                self.module.lr_scheduler_step(config.scheduler, None)
            elif config.monitor in logged:
                value = self.context.ranks.gather(float(logged[config.monitor]))[0]
                self.module.lr_scheduler_step(config.scheduler, value)
            elif config.strict and not self.trial:
                raise UserError(
                    f"A scheduler of configure_optimizers monitors {config.monitor!r}, which has not been "
                    f"logged by step {self.context.loop.step}.{suggestion(config.monitor, logged)}"
                )

    def _require_supported(self) -> None:
        name, train = type(self.module).__name__, self.settings
        for hook in ("training_step", "configure_optimizers"):
            if getattr(type(self.module), hook).__module__ == lightning_base(self.module).__module__:
                raise UserError(f"{name} has no {hook}. Add one.")
        if "dataloader_iter" in inspect.signature(self.module.training_step).parameters:
            raise UserError(
                f"expcore does not support dataloader_iter in {name}.training_step. Take a batch."
            )
        if not isinstance(self.task.data, ModuleData):
            advice = "To use it, give the module as data.params.module of expcore.lightning.data too."
            refuse_hooks(self.module, dict.fromkeys(LOADERS, advice))
        if not self.module.automatic_optimization and (train.clip_norm or train.micro_batches > 1):
            raise UserError(
                f"params.yaml: {name} optimizes by itself, so train.clip_norm and train.micro_batches cannot "
                "apply. Set them to null and 1, and clip or accumulate in training_step."
            )
