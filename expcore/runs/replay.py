"""Stops a script's resume that would not continue from the state that was saved."""

import gc
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from expcore.checkpoint.states import untracked_parameters
from expcore.errors import UserError, listing

if TYPE_CHECKING:
    from expcore.runs.context import RunContext


class ReplayGuard:
    """Checks the code before a script's loop, which runs again on the restored state."""

    def __init__(self, context: "RunContext") -> None:
        self._context, self._step = context, context.checkpointer.step
        # Only a checkpoint that was saved before any loop holds the random state.
        self._active = context.checkpointer.resumed and context.checkpointer.loaded.get("random") is None
        self._checksums: dict[str, str] = {}
        self._hook: RemovableHandle | None = None
        self._has_warned = False

    def remember_states(self) -> None:
        """Call this whenever states have been restored."""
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
                "was restored, which holds that change already. Make it before run.track, inside the loop, "
                "or only `if run.step` is the step at which it belongs."
            )

    def loop_starts(self, last: int) -> None:
        """Drop the scalars that were logged again, and stand down if this loop reaches the checkpoint."""
        self.check_states()
        if self._active and (history := self._context.recorder.history):
            history.rewind(self._context.checkpointer.loaded["history"])
        if self._active and last >= self._step:
            self._active = False
            self.check_optimizers(self._context.checkpointer.optimizers.values())
            self._watch_optimizers()

    def check_optimizers(self, optimizers: Iterable[Any]) -> None:
        """Refuse a resume in which an optimizer trains what no checkpoint holds. Before one, only warn."""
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
        """Call this when a step or a loop ends."""
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _watch_optimizers(self) -> None:
        """Check each optimizer that steps next, tracked or not. One that a step makes for itself is fine."""
        existing = [each for each in gc.get_objects() if issubclass(type(each), Optimizer)]
        self._hook = register_optimizer_step_pre_hook(
            lambda optimizer, *_: self.check_optimizers(each for each in existing if each is optimizer)
        )
