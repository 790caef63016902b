"""Counts a run's steps, seeds each one, and decides when to take a checkpoint or to stop."""

import gc
import math
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from expcore.checkpoint.states import untracked_parameters
from expcore.checkpoint.storable import on_cpu
from expcore.data.batches import BatchSource
from expcore.errors import Stopped, UserError, listing
from expcore.runs.clock import Clock
from expcore.runs.log import Progress
from expcore.runs.stopping import Stopper
from expcore.util.layout import TIMES
from expcore.util.randomness import reseed

if TYPE_CHECKING:
    from expcore.runs.context import RunContext

T = TypeVar("T")


class StepLoop:
    """Counts, seeds and saves steps. A script uses `iterate`, and the Trainer calls the parts of that."""

    def __init__(self, context: "RunContext", stopper: Stopper) -> None:
        self.step = context.checkpointer.step
        self.source: BatchSource | None = None
        """The source of the latest loop's batches, if it takes any."""
        self.started = False
        self.monitor: str | None = None
        """The metric that the progress line shows beside the losses."""
        self.stopped: Stopped | None = None
        self._context, self._stopper = context, stopper
        self._source_state = context.checkpointer.loaded.get("order", {"shift": 0})
        self.replay = ReplayGuard(context)
        self._in_step, self._last = False, 0
        self._at_break: tuple[dict[str, Any], bool] | None = None
        self._in_script = self._agreed_to_stop = False
        self._completed = -1  # The latest loop that ran to its end had this last step.
        self._save_requested = self._keep_requested = False
        self._save_at = self._next_save_time()
        # A run that ends long before its first checkpoint need not have the memory for one.
        self._reserve_at = 0.0 if context.runtime.checkpoint_steps else (time.monotonic() + self._save_at) / 2

    @property
    def epoch(self) -> int | None:
        return self.source.epoch(self.step or 1) if self.source else None

    @property
    def has_just_ended(self) -> bool:
        """Tell whether the latest loop ran to its end, and no step has been taken since."""
        return self._completed == self.step

    @property
    def is_stopping(self) -> bool:
        """Tell whether this rank knows of a request to stop."""
        return self._agreed_to_stop or self._stopper.reason is not None

    def source_state(self) -> dict[str, Any]:
        return self.source.state_dict() if self.source else self._source_state

    def iterate(self, items: Iterator[T], last: int, source: BatchSource | None) -> Generator[T]:
        """Yield an item for each step that is left, up to `last`."""
        self._in_script, self._reserve_at = True, 0  # This loop ends with a checkpoint.
        with self.running(last, source):
            while self.step < last:
                item = next(items)
                self.begin_step()
                yield item
                save, stop = self.end_step()
                if save or self.step == last:
                    self.save()
                if stop:
                    self.stop_if_asked()

    @contextmanager
    def running(self, last: int, source: BatchSource | None) -> Iterator[None]:
        """Catch the stop signals and show progress during a loop that ends at step `last`."""
        if self._in_step:
            raise UserError(
                "run.steps and run.batches cannot be nested. Use one loop, and read run.epoch in it."
            )
        if last <= self._completed:
            raise UserError(
                f"This run has already taken {self.step} steps, so this loop would take none: steps and "
                "epochs count from the run's start. Use one loop for all of them, and read run.epoch in it."
            )
        context, history = self._context, self._context.recorder.history
        self.save_after_break()
        if context.saved_config:
            context.saved_config.loop_starts(last)
        self.replay.loop_starts(last)
        self._source_state, self.source = self.source_state(), source
        self.started, self.stopped, self._agreed_to_stop, self._last = True, None, False, last
        context.checkpointer.flags.begin_loop(last)
        bar = history is not None and context.runtime.verbosity != "warning"
        self._progress = Progress(
            context.log, self.step, last, history.latest if history else dict, bar, self.monitor
        )
        self._clock = Clock(context.folder / TIMES, self.step, last) if history else None
        try:
            with self._stopper, closing(self._progress):
                yield
        except GeneratorExit:
            if context.recorder.refusal is None:  # A variable may keep the loop until after the run's end.
                self.copy_at_break()
            raise
        finally:
            self._in_step = False
            self.replay.end_watch()
        self._completed = last
        reseed(context.seed, "after", last, context.ranks.rank, context.device)

    def begin_step(self) -> None:
        self.step += 1
        self._in_step = True
        self.seed_step()

    def seed_step(self) -> None:
        context = self._context
        reseed(context.seed, "step", self.step, context.ranks.rank, context.device)

    def end_step(self) -> tuple[bool, bool]:
        """Return whether to save now, and whether to stop after that. All ranks get the same answer."""
        self._in_step = False
        self.replay.end_watch()
        context, now = self._context, time.monotonic()
        writer, every = context.checkpointer.store.writer, context.runtime.checkpoint_steps
        if writer.error is not None:
            writer.wait()
        stop = self._stopper.reason is not None
        save = stop or self._save_requested or (every is not None and self.step % every == 0)
        if context.ranks.rank == 0:
            self._progress.update(self.step, now)
            if self._clock:
                self._clock.update(self.step, now)
            # A slow disk delays a checkpoint that is due by time, and never the training.
            save = save or (now >= self._save_at and not writer.busy)
            if now >= self._reserve_at and not (save or writer.busy):
                self._reserve_at = math.inf
                context.checkpointer.reserve()
        if context.ranks.size > 1:
            save, stop = context.ranks.any(save, stop)
            self._agreed_to_stop = stop
            if self.source and (save or self.step == self._last):
                self.source.sync()
        return save, stop

    def request_save(self, step: int | None, *, keep: bool) -> None:
        """Save now, or when the current step ends, since a checkpoint covers whole steps only."""
        self._save_requested, self._keep_requested = True, self._keep_requested or keep
        if not self._in_step:
            self._at_break = None
            self.step = self.step if step is None else step
            self.save(with_random=not self.started and self._context.ranks.size == 1)
            self.stop_if_asked()

    def save(self, *, with_random: bool = False) -> None:
        keep, self._save_requested, self._keep_requested = self._keep_requested, False, False
        self.replay.check_optimizers(self._context.checkpointer.optimizers.values())
        self._context.prepare_to_save(self.step)
        self._context.checkpointer.save(self.step, self.position, keep=keep, with_random=with_random)
        self._save_at = self._next_save_time()

    def save_after_break(self, *, resumable: bool = True) -> None:
        """Write the state that `copy_at_break` kept. Call this only if no error followed.

        It becomes a checkpoint if that step asked for one. Otherwise it is last.pt, which can be loaded, but
        from which no resume starts: that would miss the `break`.
        """
        if self._at_break is not None:
            (checkpoint, requested), self._at_break = self._at_break, None
            keep, self._keep_requested = self._keep_requested, False
            self._context.prepare_to_save(checkpoint["step"])
            self._context.checkpointer.write(checkpoint, keep=keep, resumable=resumable and requested)

    def copy_at_break(self) -> None:
        """Copy the state in mid-step. `break` and an error close a loop alike, so nothing is written yet."""
        checkpointer, requested = self._context.checkpointer, self._save_requested
        is_wanted = requested or (self._in_script and checkpointer.tracked)
        if self._in_step and is_wanted and self._context.provenance:
            self._at_break = on_cpu(checkpointer.checkpoint(self.step, self.position), copy=True), requested
        self._save_requested = self._in_step = False

    def position(self) -> dict[str, Any]:
        """Return the run's position in its data and in its logs, for a checkpoint."""
        return {"order": self.source_state(), **self._context.recorder.state_dict()}

    def stop_if_asked(self) -> None:
        """Raise `Stopped` on all ranks if any was asked to stop. Call this after a save."""
        if reason := next(filter(None, self._context.ranks.gather(self._stopper.reason)), None):
            self._context.checkpointer.store.wait()
            self.stopped = Stopped(f"Stopped by {reason} after step {self.step}, which is saved.")
            raise self.stopped

    def _next_save_time(self) -> float:
        seconds = self._context.runtime.checkpoint_seconds
        return math.inf if seconds is None else time.monotonic() + seconds


class ReplayGuard:
    """Refuses a script's resume if the code before its loop, which runs again, changes the restored state."""

    def __init__(self, context: "RunContext") -> None:
        self._context, self._step = context, context.checkpointer.step
        # Only a checkpoint that was saved before any loop has the random state.
        self._active = context.checkpointer.resumed and context.checkpointer.loaded.get("random") is None
        self._checksums: dict[str, str] = {}
        self._hook: RemovableHandle | None = None
        self._has_warned = False

    def remember_states(self) -> None:
        """Record the checksums of the tracked states. Call this whenever some have been restored."""
        if self._active:
            self._checksums = self._context.checkpointer.checksums()

    def check_states(self) -> None:
        """Refuse a change that the script has made to a tracked state since it was restored."""
        if not (self._active and self._checksums):
            return
        now = self._context.checkpointer.checksums()
        if changed := [name for name, checksum in self._checksums.items() if now[name] != checksum]:
            raise UserError(
                f"Code outside the loop changed {listing(changed)} after the checkpoint of step {self._step} "
                "was restored, which has that change already. Make it before run.track, inside the loop, "
                "or only `if run.step` is the step at which it belongs."
            )

    def loop_starts(self, last: int) -> None:
        """Drop the scalars that were logged again, and stop guarding if this loop reaches the checkpoint."""
        self.check_states()
        if self._active and (history := self._context.recorder.history):
            history.rewind(self._context.checkpointer.loaded["history"])
        if self._active and last >= self._step:
            self._active = False
            self.check_optimizers(self._context.checkpointer.optimizers.values())
            self._watch_optimizers()

    def check_optimizers(self, optimizers: Iterable[Any]) -> None:
        """Refuse a resume in which an optimizer trains untracked tensors. In a new run, only warn."""
        checkpointer = self._context.checkpointer
        if self._has_warned or not (lost := untracked_parameters(optimizers, checkpointer.tracked)):
            return
        problem = f"An optimizer trains {len(lost)} tensors that are not tracked, so"
        fix = "Pass their module to run.track, as in run.track(model=model)"
        if checkpointer.resumed:
            raise UserError(f"{problem} they would resume untrained. {fix}, and start a new run.")
        self._context.log.warning("%s this run cannot be resumed. %s.", problem, fix)
        self._has_warned = True

    def end_watch(self) -> None:
        """Stop checking the optimizers that step. Call this when a step or a loop ends."""
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _watch_optimizers(self) -> None:
        """Check each optimizer that steps next, tracked or not. One that a step makes for itself is fine."""
        existing = [thing for thing in gc.get_objects() if issubclass(type(thing), Optimizer)]
        self._hook = register_optimizer_step_pre_hook(
            lambda optimizer, *_: self.check_optimizers(known for known in existing if known is optimizer)
        )
