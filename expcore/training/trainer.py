"""Runs the training loop. `train`, `train_step` and `after_step` show one whole step, in order."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from expcore.checkpoint.weights import require_no_half_parameters
from expcore.config.schema import TRAIN_LOSS, TrainParams
from expcore.data.batches import BatchSource
from expcore.data.loader import MicroBatch
from expcore.errors import UserError
from expcore.plan.chain import weights_digest
from expcore.runs.context import RunContext
from expcore.runs.metadata import Best
from expcore.runs.run import run_handle
from expcore.task import Task, can_validate, defines
from expcore.training.backward import DivergenceCheck, Gradients
from expcore.training.objectives import Metrics, OptimizedLoss, parameter_names
from expcore.training.optimizers import has_gradient, in_eval_mode, step_with
from expcore.training.schedulers import Scheduler
from expcore.training.settings import SettingsCheck
from expcore.training.strategies import Strategy
from expcore.training.validation import Ema, Validator
from expcore.util.layout import EARLIER_BEST, SNAPSHOTS, WEIGHTS, step_name
from expcore.util.records import plain

T = TypeVar("T")
_LAST_ROW = "last_row"


@dataclass
class Trainer:
    """Trains a task with the parts from `build_trainer`. A user's own loop has no objectives here."""

    context: RunContext
    settings: TrainParams
    task: Task
    batches: BatchSource
    gradients: Gradients
    objectives: Sequence[OptimizedLoss]
    scaler: GradScaler | None
    ema: Ema | None
    validator: Validator
    divergence: DivergenceCheck
    strategy: Strategy
    in_use: SettingsCheck
    own_loop: Callable[..., Any] | None = None
    trial: bool = False
    """Whether this is a trial of a few tiny steps, which skips the checks of a finished run."""
    on_step_start: Sequence[Callable[["Trainer", Any], None]] = ()
    """Callbacks that get the trainer and the batch as each step begins."""
    after_validation: Sequence[Callable[[int, dict[str, float]], None]] = ()
    """Callbacks that get the step and its metrics after each validation."""
    should_stop: bool = False
    """Whether to end training after the current step. Early stopping sets it."""

    def train(self) -> None:
        """Take the steps that are left."""
        loop = self.context.loop
        if self.own_loop is not None:
            self.task.run = run_handle(self.context, self.settings, loop=self)
            self.own_loop(self.task.run, self.task, self.task.data)
            loop.save_after_break(resumable=False)  # A resume from there would miss the `break`.
            return
        last = self.total_steps
        with self._running(last, self.batches), closing(self.batches.batches(loop.step + 1, last)) as batches:
            while loop.step < last and not self.should_stop:
                micro_batches = next(batches)
                self.begin_step(micro_batches)
                metrics = self.train_step(micro_batches)
                if loop.step % self.settings.log_every == 0:
                    self.context.recorder.set_scalars(metrics, loop.step, loop.epoch)
                else:
                    self._log_between_rows(metrics, last)
                self.after_step(metrics.get(TRAIN_LOSS))

    def iterate(self, items: Iterator[T], last: int, source: BatchSource | None) -> Generator[T]:
        """Yield the items of `run.batches` or `run.steps` to a user's loop, which replaces `train_step`."""
        loop = self.context.loop
        with self._running(last, source):
            while loop.step < last and not self.should_stop:
                item = next(items)
                self.begin_step(item)
                yield item
                self.after_step(ends_loop=loop.step == last)

    def begin_step(self, batch: Any) -> None:
        self.context.loop.begin_step()  # This counts the step and seeds it.
        for callback in self.on_step_start:
            callback(self, batch)

    def train_step(self, micro_batches: Sequence[MicroBatch]) -> Metrics:
        """Update the weights for each objective in turn, and return the step's row of the history."""
        several, losses = len(self.objectives) > 1, []
        row: Metrics = {TRAIN_LOSS: 0.0} if several else {}
        for objective in self.objectives:
            metrics, norm = self.loss_backward_clip(objective, micro_batches)
            row |= objective.history_row(metrics, norm, named=several)
            if not metrics:  # A batch with no weight has no loss, and updates nothing.
                self.context.checkpointer.require_current("took a batch with no weight for a loss of 0")
                continue
            losses.append(metrics["loss"])
            self.divergence.observe("training loss", metrics["loss"])
            if self.scaler is None:  # Under fp16, an infinite gradient only skips the update.
                self.divergence.observe("gradient", norm)

            for optimizer in objective.optimizers.values():
                if objective.needs_closure:
                    step_with(optimizer, partial(self._closure, objective, micro_batches))
                elif self.scaler is None:
                    optimizer.step()
                elif has_gradient(optimizer):
                    self.scaler.step(optimizer)
        if several:
            row[TRAIN_LOSS] = sum(losses)
            if len(losses) < len(self.objectives):
                del row[TRAIN_LOSS]
        if self.scaler is not None and losses:
            if not self.context.checkpointer.is_outdated:  # `get_scale` would wait for the device.
                row["loss_scale"] = self.scaler.scale(torch.ones((), device=self.context.device))
            self.scaler.update()
        return row

    def loss_backward_clip(
        self, objective: OptimizedLoss, micro_batches: Sequence[MicroBatch]
    ) -> tuple[Metrics, float | Tensor]:
        """Compute and clip the gradient. Return the batch's metrics, and the norm before clipping."""
        metrics = self.gradients.compute(objective, micro_batches)
        if not metrics:
            return metrics, 0.0
        if isinstance(loss := metrics["loss"], Tensor):  # On a GPU, reading it would wait for the device.
            metrics["loss"] = loss.item() if loss.is_cpu else loss.detach()
        if self.scaler is not None:
            for optimizer in objective.optimizers.values():
                self.scaler.unscale_(optimizer)
        return metrics, self.strategy.clip(objective.parameters, self.settings.clip_norm)

    def after_step(self, loss: float | Tensor | None = None, *, ends_loop: bool = False) -> None:
        """Average, validate, step the schedulers, save and stop, each if it is due."""
        loop, settings = self.context.loop, self.settings
        step = vars(self.task)["step"] = loop.step  # Module.__setattr__ is slow.
        if self.in_use.due:
            self.in_use.check_step()
        self.strategy.sync_buffers()
        if self.ema is not None:
            self.ema.update(step)

        ends_epoch = loop.source is not None and loop.source.ends_epoch(step)
        due = ends_epoch if settings.eval_every is None else step % settings.eval_every == 0
        validation = self.validate() if due or ends_loop else None
        self.step_schedulers(ends_epoch, validation, loss)  # They may need the validation's metric.

        if settings.keep_every and step % settings.keep_every == 0 and self.context.checkpointer.saves:
            self._write_current_weights(f"{SNAPSHOTS}/{step_name(step, '.safetensors')}")
        save, stop = loop.end_step()
        if save:
            self.divergence.flush()
            require_no_half_parameters(self.task)
            loop.save()
        if stop:
            loop.stop_if_asked()

    def step_schedulers(self, ends_epoch: bool, validation: dict[str, float] | None, loss: Any) -> None:
        for scheduler in self.schedulers.values():
            scheduler.step(ends_epoch=ends_epoch, validation=validation, loss=loss)

    def validate(self) -> dict[str, float] | None:
        """Validate, if the task can, and keep the weights if they are the best so far."""
        if not self._validates:
            return None
        self.divergence.flush()
        with self.averaged_weights():
            metrics = self.validator.validate() if can_validate(self.task) else None
            if not self.trial:
                self.validator.show()
        if metrics is None:
            return None
        for callback in self.after_validation:
            callback(self.context.loop.step, metrics)
        self.should_stop = self.should_stop or self.validator.out_of_patience
        return metrics

    def finish(self) -> None:
        """Write last.pt, log and validate the last step if that was not due, and write model.safetensors.

        last.pt comes first, so that it is the state from which a longer run would have gone on.
        """
        context, selection = self.context, self.validator.selection
        step = self.task.step = context.loop.step
        if self.own_loop is not None:  # It may change the weights after its last step.
            self.strategy.require_same_weights()
            self.validate()
        self.divergence.flush()
        require_no_half_parameters(self.task)
        is_validated = selection["validated"] == step or not can_validate(self.task)
        if is_validated:
            context.checkpointer.store.release()
        context.checkpointer.write_last(step, context.loop.position)
        row = context.checkpointer.notes.get(_LAST_ROW, {})
        if step == row.get("step") == self.total_steps:
            context.recorder.set_scalars(row, step, context.loop.epoch)
        if not is_validated:
            self._validate_out_of_turn()
        self.end_training()
        if not self.trial:
            self._require_usable_result()
        if context.checkpointer.saves:
            self._write_result()

    def end_training(self) -> None:
        """Do nothing. A subclass may change the last weights here, after the last validation."""

    def states(self) -> dict[str, Any]:
        """Return the parts that a checkpoint stores beside the task, by name."""
        states = {
            **{f"optimizer/{name}": optimizer for name, optimizer in self.optimizers.items()},
            **{f"scheduler/{name}": scheduler for name, scheduler in self.schedulers.items()},
            "scaler": self.scaler,
            "optimized": parameter_names(self.task, self.optimizers) or None,
            "selection": self.validator.selection,
            "ema": self.ema,
        }
        return {name: part for name, part in states.items() if part is not None}

    @cached_property
    def optimizers(self) -> dict[str, Any]:
        return {name: each for objective in self.objectives for name, each in objective.optimizers.items()}

    @cached_property
    def schedulers(self) -> dict[str, Scheduler]:
        return {name: each for objective in self.objectives for name, each in objective.schedulers.items()}

    @property
    def total_steps(self) -> int:
        return self.batches.last_step(self.settings.epochs, self.settings.steps)

    @property
    def _validates(self) -> bool:
        return can_validate(self.task) or defines(self.task, "on_validation")

    @property
    def ema_updated(self) -> bool:
        """Tell whether the EMA has been updated. Until then it equals the untrained weights."""
        loop, ema = self.context.loop, self.settings.ema
        return ema is not None and loop.started and loop.step >= ema.every

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Give the task the weights to validate and keep: the EMA, or a schedule-free optimizer's average."""
        with (
            in_eval_mode(self.context.checkpointer.optimizers.values()),
            self.ema.applied() if self.ema and self.ema_updated else nullcontext(),
        ):
            yield

    def _running(self, last: int, source: BatchSource | None) -> AbstractContextManager[None]:
        self.in_use.loop_starts(last, source, self.total_steps, has_val=self._validates)
        return self.context.loop.running(last, source)

    def _log_between_rows(self, metrics: Metrics, last: int) -> None:
        """Keep what is needed of a step that `log_every` skips."""
        context, step = self.context, self.context.loop.step
        if TRAIN_LOSS in metrics and any(scheduler.watches_loss for scheduler in self.schedulers.values()):
            # Its schedule may have to be replayed.
            context.recorder.set_scalars({TRAIN_LOSS: metrics[TRAIN_LOSS]}, step, context.loop.epoch)
        if step == last:
            context.checkpointer.notes[_LAST_ROW] = {"step": step, **plain(metrics, strict=False)}

    def _validate_out_of_turn(self) -> None:
        """Validate the last step, and keep any weights that it displaces as the best."""
        selection = self.validator.selection
        before = selection["step"]
        has_best = self.context.checkpointer.saves and before is not None
        best = self.validator.best_weights() if has_best else None
        self.validate()
        if best and selection["step"] != before:
            self.context.checkpointer.write_weights(EARLIER_BEST, best)

    def _write_current_weights(self, file: str) -> None:
        with self.averaged_weights():
            self.context.checkpointer.write_weights(file, self.context.checkpointer.stored_state("task"))

    def _write_result(self) -> None:
        """Write model.safetensors, and record which step's weights it has."""
        context, selection = self.context, self.validator.selection
        if context.provenance:
            context.before_save()
        if selection["step"] is None:
            self._write_current_weights(WEIGHTS)
            best, kept = None, "the last step"
        else:
            context.checkpointer.write_weights(WEIGHTS, self.validator.best_weights())
            best = Best(step=selection["step"], value=selection["value"])
            kept = f"step {best.step} ({self.settings.monitor} {selection['value']:.4g})"
        if context.provenance:
            record = context.provenance.record
            record.best, record.steps = best, context.loop.step
            record.weights = weights_digest(context.folder)
            context.log.info("Trained %d steps, and kept the weights of %s.", record.steps, kept)

    def _require_usable_result(self) -> None:
        self.in_use.check_end()
        self.divergence.require_an_update()
        if self.ema and not self.ema_updated:
            raise UserError(
                "train.ema was never updated, so nothing is averaged. It needs at least train.ema.every "
                "steps, taken from run.batches or run.steps. Or set it to null."
            )
        if self.settings.monitor and self.validator.selection["step"] is None:
            raise UserError(
                f"{self.settings.monitor} was never finite, so it selected no weights. Fix that metric, or "
                "set train.monitor to null; `expcore adopt` then continues from the last checkpoint."
            )

    def _closure(self, objective: OptimizedLoss, micro_batches: Sequence[MicroBatch]) -> Any:
        self.context.loop.seed_step()  # An optimizer such as LBFGS must see the same function each time.
        with torch.enable_grad():
            return self.loss_backward_clip(objective, micro_batches)[0]["loss"]
