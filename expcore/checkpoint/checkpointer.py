"""Saves and restores the named objects that a run tracks."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from expcore.checkpoint.flags import FlagChanges
from expcore.checkpoint.optimizer_state import Shapes, is_optimizer, shapes_of
from expcore.checkpoint.staging import storable
from expcore.checkpoint.states import (
    Settings,
    arguments_of,
    check_storable,
    frozen_keys,
    in_restoring_order,
    replay,
    restore,
    restore_optimizer,
    rewind_rates,
    settings_of,
    state_of,
)
from expcore.checkpoint.store import CheckpointStore, read_checkpoint, write_checkpoint
from expcore.checkpoint.unchanged import AsBuilt
from expcore.checkpoint.weights import checksums
from expcore.errors import UserError, suggestion
from expcore.util.atomic import writing
from expcore.util.layout import LAST, SNAPSHOTS, saved_checkpoints, step_name, step_of
from expcore.util.randomness import random_state, restart_rnn_dropout, set_random_state

REVISION = 1
"""A run notes this as it begins. Raise it with each fix that changes what a run computes."""

Position = Callable[[], Mapping[str, Any]]
"""This returns the run's place in its data and its logs, which a checkpoint holds beside the states."""


class Checkpointer:
    """Only the checkpointer of rank 0 `writes`. Those of the other ranks restore."""

    def __init__(self, folder: Path, *, resume: bool, writes: bool) -> None:
        self.store = CheckpointStore(folder)
        self.loaded = (self.store.newest(tidy=writes) if resume else None) or {}
        """The run resumes from this checkpoint. Each state leaves it once it is restored."""
        self.resumed = bool(self.loaded)
        self.step: int = self.loaded.get("step", 0)
        """This is the step of the newest checkpoint."""
        self.pending: dict[str, Any] = self.loaded.get("states", {})
        """No object has been tracked for these saved states yet."""
        self.settings: dict[str, Settings] = self.loaded.get("settings", {})
        """Each optimizer began with these settings."""
        self.notes: dict[str, Any] = self.loaded.get("notes", {}) if self.resumed else {"revision": REVISION}
        """Each checkpoint holds these plain values beside the states."""
        self.flags = FlagChanges(self.loaded.get("flags", {}), self.step)
        self.as_built: dict[str, AsBuilt] = {}
        """Of these tracked objects, only what has changed since they were built is stored."""
        self._shapes: dict[str, Shapes] = self.loaded.get("shapes", {})
        self._folder, self._writes = folder, writes
        self._random = self.loaded.get("random")
        self._tracked: dict[str, Any] = {}
        self._rewound: list[Optimizer] = []

    @property
    def tracked(self) -> Mapping[str, Any]:
        return self._tracked

    @property
    def optimizers(self) -> dict[str, Any]:
        return {name: thing for name, thing in self._tracked.items() if is_optimizer(thing)}

    @property
    def is_outdated(self) -> bool:
        """Tell whether an earlier release, which computed some things otherwise, began this run."""
        return bool(self.notes.get("revision", 0) < REVISION)

    def require_current(self, fault: str) -> None:
        """Refuse to continue a run that began under a release with this `fault`."""
        if self.is_outdated:
            raise UserError(
                f"This run began under an earlier expcore, which {fault}, so it cannot continue. "
                f"Start it again after `expcore clean {self._folder.name}`."
            )

    def track(self, things: Mapping[str, Any], *, may_be_new: bool = False) -> None:
        # The settings are read first, since restoring one state can change another object's settings.
        settings = {name: settings_of(thing) for name, thing in things.items() if is_optimizer(thing)}
        for name, thing in in_restoring_order(things):
            check_storable(name, thing)
            arguments = arguments_of(thing)
            if name in self.pending:
                self._keep_new_arguments(name, thing, arguments, settings)
                self._restore(name, thing, settings.get(name))
            elif self.resumed and not may_be_new and self._tracked.get(name) is not thing:
                raise UserError(
                    f"The checkpoint of step {self.step} in {self._folder} has no state named {name!r}, "
                    f"which would start untrained.{suggestion(name, self.pending)}"
                )
            if arguments:
                self.notes.setdefault("schedulers", {})[name] = arguments
            self._tracked[name] = thing
            self.flags.track(name, thing)
        self.settings |= settings
        if self._random is not None:
            set_random_state(self._random)

    def stored_state(self, name: str) -> dict[str, Any]:
        state = state_of(name, self._tracked[name])
        return self.as_built[name].without_unchanged(state) if name in self.as_built else state

    def checkpoint(self, step: int, position: Position, *, with_random: bool = False) -> dict[str, Any]:
        """Gather the whole state at `step`. Its tensors are the live ones."""
        return {
            "step": step,
            "states": self.pending | {name: self.stored_state(name) for name in self._tracked},
            "settings": self.settings,
            "shapes": self._shapes | {name: shapes_of(each) for name, each in self.optimizers.items()},
            "flags": self.flags.state_dict(),
            "notes": self.notes,
            **position(),
            "random": random_state() if with_random else None,
        }

    def save(self, step: int, position: Position, *, keep: bool, with_random: bool) -> None:
        if step < self.step:
            raise UserError(
                f"Cannot save step {step}: {self._folder} already has a checkpoint of step {self.step}."
            )
        self.step, self._random = step, None
        if with_random:
            restart_rnn_dropout()
        if self._writes:
            self.write(self.checkpoint(step, position, with_random=with_random), keep=keep)

    def write(self, checkpoint: Mapping[str, Any], *, keep: bool, resumable: bool = True) -> None:
        """Write a checkpoint. One that is not `resumable` is last.pt, until the next one."""
        if keep:
            write_checkpoint(self._folder / SNAPSHOTS / step_name(checkpoint["step"], ".pt"), checkpoint)
        if not resumable:
            write_checkpoint(self._folder / LAST, checkpoint)
        else:
            with writing(self._folder):
                (self._folder / LAST).unlink(missing_ok=True)
            self.step = checkpoint["step"]
            things = {name: thing for name, thing in self._tracked.items() if name in checkpoint["states"]}
            self.store.save(checkpoint, frozen_keys(things, checkpoint["states"]))

    def checksums(self) -> dict[str, str]:
        """Sum up each tracked state in a text that changes whenever the state does."""

        def checksum(tensor: Tensor, where: str) -> int:
            dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
            return checksums({where: dense})[where]

        return {
            name: repr(storable(state_of(name, thing), name, checksum))
            for name, thing in self._tracked.items()
        }

    def save_part(self, file: str, name: str) -> None:
        """Save the tracked state `name`, as it is now, in a file that later checkpoints refer to."""
        if self._writes:
            things = {name: self._tracked[name]}
            states = {name: self.stored_state(name)}
            self.store.save_part(file, states, frozen_keys(things, states))

    def files(self) -> list[Path]:
        """List every file that `load` can read, with the newest last."""
        self.store.writer.wait()
        numbered = [*(self._folder / SNAPSHOTS).glob("step-*.pt"), *saved_checkpoints(self._folder)]
        return [*sorted(numbered, key=step_of), *self._folder.glob(LAST)]

    def load(self, things: Mapping[str, Any], step: int | None, *, strict: bool) -> int:
        """Restore `things` from the latest checkpoint, or that of `step`, and return its step."""
        checkpoint = self._read(step)
        states = checkpoint["states"]
        source = f"the checkpoint of step {checkpoint['step']} in {self._folder}"
        shapes = checkpoint.get("shapes", {})
        for name, thing in in_restoring_order(things):
            if name not in states:
                raise UserError(f"No state is named {name!r} in {source}.{suggestion(name, states)}")
            restore(name, thing, states[name], strict=strict, source=source, shapes=shapes.get(name))
        return int(checkpoint["step"])

    def _keep_new_arguments(
        self, name: str, scheduler: Any, arguments: Mapping[str, Any], settings: Mapping[str, Settings]
    ) -> None:
        """Have a scheduler with other arguments replayed, since its saved state holds the old ones."""
        then = self.notes.get("schedulers", {}).get(name, {})
        if changed := {key: value for key, value in arguments.items() if then.get(key, value) != value}:
            owner = next((key for key in settings if self._tracked[key] is scheduler.optimizer), None)
            if owner is None:
                raise UserError(
                    f"{name} has another {min(changed)} than the run began with. To apply that, pass it to "
                    "run.track in the same call as its optimizer."
                )
            self.pending[name] |= changed
            rewind_rates(scheduler.optimizer, settings[owner])
            self._rewound.append(scheduler.optimizer)

    def _restore(self, name: str, thing: Any, settings: Settings | None) -> None:
        state, source = self.pending.pop(name), f"the checkpoint in {self._folder}"
        if settings is not None:
            then, shapes = self.settings.get(name, []), self._shapes.get(name)
            if restore_optimizer(name, thing, state, then, settings, source, shapes):
                rewind_rates(thing, settings)
                self._rewound.append(thing)
        # A scheduler's saved state would bring back the old learning rate.
        elif not (getattr(thing, "optimizer", None) in self._rewound and replay(thing, state)):
            restore(name, thing, state, strict=True, source=source)

    def _read(self, step: int | None) -> dict[str, Any]:
        files = self.files()
        if not files:
            raise UserError(f"{self._folder} has no checkpoint.")
        if step is None:
            newest = None if files[-1].name == LAST else self.store.newest(tidy=False)
            return newest or read_checkpoint(files[-1])
        steps = {step_of(path): path for path in files if path.name != LAST}
        if step not in steps:
            if files[-1].name == LAST and (last := read_checkpoint(files[-1]))["step"] == step:
                return last
            raise UserError(f"{self._folder} has no checkpoint of step {step}. It has: {sorted(steps)}.")
        return read_checkpoint(steps[step])
