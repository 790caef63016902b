"""Saves and restores the named objects that a run tracks."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from expcore.checkpoint import states
from expcore.checkpoint.contents import Contents, Layout
from expcore.checkpoint.sharded import is_sharded, sharded_like
from expcore.checkpoint.staging import StateKey
from expcore.checkpoint.states import Settings, Shapes, is_optimizer, state_of
from expcore.checkpoint.storable import storable
from expcore.checkpoint.store import CheckpointStore, read_checkpoint, write_checkpoint
from expcore.checkpoint.weights import AsBuilt, checksum, save_weights
from expcore.errors import UserError, suggestion
from expcore.util.atomic import writing
from expcore.util.layout import LAST, SNAPSHOTS, last_checkpoint, saved_checkpoints, step_name, step_of
from expcore.util.randomness import random_state, restart_rnn_dropout, set_random_state
from expcore.util.ranks import Ranks

REVISION = 1
"""The revision of the arithmetic, which a run records as it begins. Raise it when a fix changes results."""

Position = Callable[[], Mapping[str, Any]]
"""A function that returns the run's position in its data and its logs, for a checkpoint to store."""
Flags = dict[str, bool]
"""The value of each flag by its path, such as `model.0.weight.requires_grad` or `model.1.training`."""


class Checkpointer:
    """Saves and restores the tracked objects. Only rank 0 `writes`; the other ranks only restore.

    In a sharded run each of the `shards` writes its own rows, and all must make the same calls.
    """

    def __init__(self, folder: Path, *, resume: bool, writes: bool, shards: Ranks | None = None) -> None:
        self.store, self._shards = CheckpointStore(folder, shards), shards
        self.loaded = (self.store.newest(tidy=writes) if resume else None) or {}
        """The checkpoint that the run resumes from. Each state is removed from it once restored."""
        self.resumed = bool(self.loaded)
        self.store.needs = list(self.loaded.get("needs", []))
        self.saves = writes or shards is not None
        """Whether this rank takes part in saving."""
        self.step: int = self.loaded.get("step", 0)
        """The step of the newest checkpoint."""
        self.pending: dict[str, Any] = self.loaded.get("states", {})
        """The saved states for which no object has been tracked yet."""
        self.settings: dict[str, Settings] = self.loaded.get("settings", {})
        """The settings that each optimizer began with."""
        self.notes: dict[str, Any] = self.loaded.get("notes", {}) if self.resumed else {"revision": REVISION}
        """Plain values that each checkpoint stores beside the states."""
        self.flags = FlagChanges(self.loaded.get("flags", {}), self.step)
        self.as_built: dict[str, AsBuilt] = {}
        """The initial state of those tracked objects of which only the changes are stored."""
        self._shapes: dict[str, Shapes] = self.loaded.get("shapes", {})
        self._layouts: dict[str, Layout] = self.loaded.get("layouts", {})
        self._folder, self._writes = folder, writes
        self._random = self.loaded.get("random")
        self.tracked: dict[str, Any] = {}
        self._rewound: list[Optimizer] = []

    @property
    def optimizers(self) -> dict[str, Any]:
        return {name: thing for name, thing in self.tracked.items() if is_optimizer(thing)}

    @property
    def is_outdated(self) -> bool:
        """Tell whether this run began under an earlier release, whose arithmetic differed."""
        return bool(self.notes.get("revision", 0) < REVISION)

    def require_current(self, fault: str) -> None:
        """Refuse to continue a run that began under a release with this `fault`."""
        if self.is_outdated:
            raise UserError(
                f"This run began under an earlier expcore, which {fault}, so it cannot continue. "
                f"Start it again after `expcore clean {self._folder.name}`."
            )

    def track(self, things: Mapping[str, Any], *, may_be_new: bool = False) -> None:
        things = states.trackable(things, self.tracked)
        # The settings are read first, since restoring one state can change another object's settings.
        settings = {name: states.settings_of(thing) for name, thing in things.items() if is_optimizer(thing)}
        for name, thing in states.in_restoring_order(things):
            state = state_of(thing)
            storable(state, name)  # Fail now, not at a save.
            if not self._shards and any(map(is_sharded, state.values())):
                raise UserError(
                    f"Cannot track {name}, which is sharded: only the first rank's rows would be saved. "
                    "Give the pipeline the whole model, and set train.shard."
                )
            arguments = states.arguments_of(thing)
            if name in self.pending:
                self._keep_new_arguments(name, thing, arguments, settings)
                self._restore(name, thing, settings.get(name))
            elif self.resumed and not may_be_new and self.tracked.get(name) is not thing:
                raise UserError(
                    f"The checkpoint of step {self.step} in {self._folder} has no state named {name!r}, "
                    f"which would start untrained.{suggestion(name, self.pending)}"
                )
            if arguments:
                self.notes.setdefault("schedulers", {})[name] = arguments
            self.tracked[name] = thing
            self.flags.track(name, thing)
        self.settings |= settings
        if self._random is not None:
            set_random_state(self._random)

    def stored_state(self, name: str) -> dict[str, Any]:
        state = state_of(self.tracked[name])
        return self.as_built[name].without_unchanged(state) if name in self.as_built else state

    def checkpoint(self, step: int, position: Position, *, with_random: bool = False) -> dict[str, Any]:
        """Gather the whole state at `step`. Its tensors are the live ones."""
        read = {name: thing.read() for name, thing in self.tracked.items() if isinstance(thing, Contents)}
        return {
            "step": step,
            "states": self.pending
            | {name: read[name][0] if name in read else self.stored_state(name) for name in self.tracked},
            "layouts": self._layouts | {name: layout for name, (_, layout) in read.items()},
            "settings": self.settings,
            "shapes": self._shapes
            | {name: states.shapes_of(thing) for name, thing in self.optimizers.items()},
            "flags": self.flags.state_dict(),
            "notes": self.notes,
            **position(),
            "random": random_state() if with_random else None,
        }

    def reserve(self) -> None:
        """Prepare the memory for the first checkpoint in the background, so that it pauses training less."""
        if self._writes and not self._shards:
            self.store.reserve({name: self.stored_state(name) for name in self.tracked})

    def save(self, step: int, position: Position, *, keep: bool, with_random: bool) -> None:
        if step < self.step:
            raise UserError(
                f"Cannot save step {step}: {self._folder} already has a checkpoint of step {self.step}."
            )
        self.step, self._random = step, None
        if with_random:
            restart_rnn_dropout()
        if self._shards:
            keep = any(self._shards.gather(keep))
        if self.saves:
            self.write(self.checkpoint(step, position, with_random=with_random), keep=keep)

    def write(self, checkpoint: Mapping[str, Any], *, keep: bool, resumable: bool = True) -> None:
        """Write a checkpoint. One that is not `resumable` is last.pt, until the next one."""
        if keep:
            snapshot = self._folder / SNAPSHOTS / step_name(checkpoint["step"], ".pt")
            write_checkpoint(snapshot, checkpoint, shards=self._shards)
        if not resumable:
            write_checkpoint(self._folder / LAST, checkpoint)
        else:
            with writing(self._folder):
                (self._folder / LAST).unlink(missing_ok=True)
            self.step = checkpoint["step"]
            self.store.save(checkpoint, self._frozen_keys(checkpoint["states"]))

    def write_last(self, step: int, position: Position) -> None:
        if self.saves:
            write_checkpoint(self._folder / LAST, self.checkpoint(step, position), shards=self._shards)

    def write_weights(self, file: str | Path, state: Mapping[str, Any]) -> None:
        """Write a state whole to a safetensors file of the run. Each rank that `saves` must call this."""
        save_weights(self._folder / file, state, writes=self._writes)

    def checksums(self) -> dict[str, str]:
        """Describe each tracked state in a text that changes whenever the state does."""

        def summary(tensor: Tensor, _: str) -> int:
            return checksum(tensor.dequantize() if tensor.is_quantized else tensor.to_dense())

        return {name: repr(storable(state_of(thing), name, summary)) for name, thing in self.tracked.items()}

    def save_part(self, file: str, name: str) -> None:
        """Save the tracked state `name`, as it is now, in a file that later checkpoints refer to."""
        if self.saves:
            saved = {name: self.stored_state(name)}
            self.store.save_part(file, saved, self._frozen_keys(saved))

    def read_part(self, file: str, name: str) -> dict[str, Any]:
        own = state_of(self.tracked[name])
        return {
            key: sharded_like(own.get(key), value) for key, value in self.store.read_part(file)[name].items()
        }

    def files(self) -> list[Path]:
        """List every checkpoint that `load` can read, with the newest last."""
        self.store.writer.wait()
        numbered = [*saved_checkpoints(self._folder, SNAPSHOTS), *saved_checkpoints(self._folder)]
        return [*sorted(numbered, key=step_of), *filter(Path.exists, [last_checkpoint(self._folder)])]

    def load(self, things: Mapping[str, Any], step: int | None, *, strict: bool) -> int:
        """Restore `things` from the latest checkpoint, or that of `step`, and return its step."""
        checkpoint = self._read(step)
        saved = checkpoint["states"]
        source = f"the checkpoint of step {checkpoint['step']} in {self._folder}"
        shapes, layouts = checkpoint.get("shapes", {}), checkpoint.get("layouts", {})
        known = {name: thing for name, thing in self.tracked.items() if isinstance(thing, Contents)}
        for name, thing in states.in_restoring_order(states.trackable(things, known)):
            if name not in saved:
                raise UserError(f"No state is named {name!r} in {source}.{suggestion(name, saved)}")
            how = {"shapes": shapes.get(name), "layout": layouts.get(name)}
            states.restore(name, thing, saved[name], strict=strict, source=source, **how)
        return int(checkpoint["step"])

    def _frozen_keys(self, saved: Mapping[str, Any]) -> set[StateKey]:
        """Find the tensors to write only once. A sharded checkpoint has all of its own."""
        things = {name: thing for name, thing in self.tracked.items() if name in saved}
        return set() if self._shards else states.frozen_keys(things, saved)

    def _keep_new_arguments(
        self, name: str, scheduler: Any, arguments: Mapping[str, Any], settings: Mapping[str, Settings]
    ) -> None:
        """Mark a scheduler whose arguments changed for replay, since its saved state has the old ones."""
        then = self.notes.get("schedulers", {}).get(name, {})
        if changed := {key: value for key, value in arguments.items() if then.get(key, value) != value}:
            owner = next((key for key in settings if self.tracked[key] is scheduler.optimizer), None)
            if owner is None:
                raise UserError(
                    f"{name} has another {min(changed)} than the run began with. To apply that, pass it to "
                    "run.track in the same call as its optimizer."
                )
            self.pending[name] |= changed
            states.rewind_rates(scheduler.optimizer, settings[owner])
            self._rewound.append(scheduler.optimizer)

    def _restore(self, name: str, thing: Any, settings: Settings | None) -> None:
        state, source = self.pending.pop(name), f"the checkpoint in {self._folder}"
        layout = self._layouts.pop(name, None)
        if settings is not None:
            then, shapes = self.settings.get(name, []), self._shapes.get(name)
            if states.restore_optimizer(name, thing, state, then, settings, source, shapes):
                states.rewind_rates(thing, settings)
                self._rewound.append(thing)
        # A scheduler's saved state would bring back the old learning rate.
        elif not (getattr(thing, "optimizer", None) in self._rewound and states.replay(thing, state)):
            states.restore(name, thing, state, strict=True, source=source, layout=layout)

    def _read(self, step: int | None) -> dict[str, Any]:
        files, final = self.files(), last_checkpoint(self._folder)
        if not files:
            raise UserError(f"{self._folder} has no checkpoint.")
        if step is None:
            newest = None if files[-1] == final else self.store.newest(tidy=False)
            return newest or read_checkpoint(files[-1])
        steps = {step_of(path): path for path in files if path != final}
        if step not in steps:
            if files[-1] == final and (last := read_checkpoint(files[-1]))["step"] == step:
                return last
            raise UserError(f"{self._folder} has no checkpoint of step {step}. It has: {sorted(steps)}.")
        return read_checkpoint(steps[step])


class FlagChanges:
    """Saves and restores `requires_grad` and `training`, which no state dict contains.

    Only the flags that training has changed are saved, so that the current code decides the others.
    In a run that has a loop, changes count from the loop's start and are restored there. The code that builds
    an optimizer, or freezes layers before the loop, then finds what it found the first time. In a run that
    has none, they count from when an object is tracked.
    """

    def __init__(self, saved: Mapping[str, Any], step: int) -> None:
        self.pending: dict[str, Flags] = dict(saved.get("changes", {}))
        """The saved changes that are not restored yet, by the name of the tracked object."""
        self._step = step
        self._saved_in_loop: bool = saved.get("in_loop", False)
        self._in_loop = False
        self._things: dict[str, Any] = {}
        self._first: dict[str, Flags] = {}
        self._pinned: dict[str, set[str]] = {}

    def track(self, name: str, thing: Any) -> None:
        if self._things.get(name) is not thing:
            self._things[name], self._first[name], self._pinned[name] = thing, _read(thing), set()
        if self._in_loop or not self._saved_in_loop:
            self._restore(name)

    def begin_loop(self, last: int) -> None:
        """Restore the flags if this loop, which ends at step `last`, reaches the checkpoint's step."""
        for name, thing in self._things.items():
            if self._in_loop:
                # What an earlier loop changed stays saved, since a resume does not run that loop again.
                self._pinned[name] |= self._changes(name).keys() | self.pending.get(name, {}).keys()
            elif self._saved_in_loop or not self._step:
                self._first[name] = _read(thing)
            if last >= self._step:
                self._restore(name)
        self._in_loop = True

    def state_dict(self) -> dict[str, Any]:
        if self._saved_in_loop and not self._in_loop:  # Nothing has trained since, as when adopt saves.
            return {"changes": self.pending, "in_loop": True}
        changes = {name: flags for name in self._things if (flags := self._changes(name))}
        return {"changes": changes | self.pending, "in_loop": self._in_loop}

    def _changes(self, name: str) -> Flags:
        first, pinned = self._first[name], self._pinned[name]
        flags = _read(self._things[name])
        return {
            path: value for path, value in flags.items() if path in pinned or value != first.get(path, True)
        }

    def _restore(self, name: str) -> None:
        if saved := self.pending.pop(name, None):
            for path, (owner, flag) in _owners(self._things[name]).items():
                if path in saved:
                    setattr(owner, flag, saved[path])


def _read(thing: Any) -> Flags:
    return {path: getattr(owner, flag) for path, (owner, flag) in _owners(thing).items()}


def _owners(thing: Any) -> dict[str, tuple[Any, str]]:
    """Map each flag's path to the object that has it, and to the attribute's name."""
    if isinstance(thing, Tensor):
        return {"requires_grad": (thing, "requires_grad")} if thing.is_leaf else {}
    if not isinstance(thing, nn.Module):
        return {}
    named = {"requires_grad": thing.named_parameters(), "training": thing.named_modules()}
    return {
        f"{name}.{flag}".lstrip("."): (owner, flag)
        for flag, owners in named.items()
        for name, owner in owners
    }
