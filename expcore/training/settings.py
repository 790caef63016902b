"""Refuses a run that would be recorded under a setting that it does not use.

A setting counts as used once expcore has applied it, or the user's code has read it from `run.config`. One
at its default needs neither. Most are checked as the first step ends, and the rest as training ends.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from expcore.config.schema import TrainingParams, TrainParams
from expcore.config.values import Config, flatten
from expcore.data.batches import BatchSource, IndexedSource, StepSource, StreamSource
from expcore.errors import UserError, listing
from expcore.runs.context import RunContext

_LENGTH = ("train.epochs", "train.steps")
READS_LENGTH = "length"
"""The entry among the used settings that says whether the user's code has read the length or the schedule."""
_SIZES = ("batch_size", "drop_last", "micro_batches", "shuffle_buffer")
_OF_EACH_STEP = ("precision", "clip_norm", "micro_batches", "log_every")
_OF_SOME_PHASE = ("epochs", "steps", "batch_size", "drop_last", "shuffle_buffer", "compile")
_PERIODIC = ("eval_every", "keep_every", "monitor", "patience")

_LONGEST_ACCUMULATION = 256

_NEVER_VALIDATES = "This run has no epoch's end to validate at. Set train.eval_every, or set it to null."
_OTHER_LENGTH = "Take the loop's length from run.config.train. A loop with no steps takes train.steps: 1."
_CAUSES = {
    **dict.fromkeys(_LENGTH, _OTHER_LENGTH),
    "optimizer.target": "Build it with expcore.build(run.config.optimizer, parameters), or name there the "
    "class that your loop builds and tracks.",
    "train.monitor": _NEVER_VALIDATES,
    "train.patience": _NEVER_VALIDATES,
    "train.eval_every": "It needs a val split, and steps taken from the run. Or set it to null.",
    "train.shuffle_buffer": "It shuffles only a stream that expcore reads. Set it to null.",
    "train.compile": "It compiles the calls of the task's networks, such as self.model(inputs), and there "
    "was none. Set it to false.",
}
_NOT_READ = (
    "expcore does not apply that in your own loop. Read it from run.config before the first step ends, and "
    "apply it, or remove it from params.yaml."
)
_OVERRIDDEN = "Every parameter group or objective has its own value. Remove it there, or here."
_OWN_OPTIMIZERS = "The task makes its own optimizers. Set the section to null, or read it from run.config."
_NO_BATCHES = "With no data, expcore makes no batches. Read it from run.config, or leave it at its default."


class SettingsCheck:
    """Tracks which settings a run has used. A `trial` has other sizes and periods, which are not checked."""

    def __init__(self, context: RunContext, params: TrainingParams, *, trial: bool) -> None:
        self._context, self._train = context, params.train
        late = () if trial else _OF_SOME_PHASE + _PERIODIC
        self._asked = _changed_settings(params, _OF_EACH_STEP + late)
        # Checkpoints keep these, since a resume does not repeat the steps that read them.
        self._used: dict[str, Any] = context.checkpointer.notes.setdefault("used", {})
        self._postponed = {f"train.{key}" for key in late if key not in _OF_EACH_STEP}
        self._first_step = context.loop.step
        if not context.checkpointer.resumed:
            self._used[READS_LENGTH] = False
        self.due = False
        """Whether the first step of the latest loop still has to be checked."""
        self.has_own_optimizers = False
        if params.train.loop is None:
            self.use(f"train.{key}" for key in _OF_EACH_STEP)

    def watched(self, config: Config) -> Config:
        """Return a copy of `config` in which reading a setting counts as using it."""
        return _WatchedConfig(config, self._asked, self._used)

    def use(self, keys: Iterable[str]) -> None:
        self._used |= {key: self._asked[key] for key in keys if key in self._asked}

    def use_sections(self, optimizer_keys: Iterable[str]) -> None:
        """Mark the scheduler's section as applied, and these keys of the optimizer's."""
        self.use([*optimizer_keys, *(key for key in self._asked if key.startswith("scheduler."))])

    def use_length(self) -> None:
        self.use(_LENGTH)

    def loop_starts(self, last: int, source: BatchSource | None, total_steps: int, *, has_val: bool) -> None:
        """Mark the settings that a loop up to step `last` applies. In the last loop, check nearly all now."""
        train, self.due = self._train, True
        is_indexed = isinstance(source, IndexedSource)
        planned = source.last_step(train.epochs, train.steps) if source and is_indexed else total_steps
        applied = {key: getattr(source, key, None) == getattr(train, key) for key in _SIZES} | {
            "epochs": last == planned,
            "steps": last == planned,
            "keep_every": True,
            "eval_every": has_val,
            "monitor": train.eval_every or (source and source.epoch(1)),
            "patience": train.eval_every or (source and (source.epoch(last + 1) or 0) > 1),
        }
        if isinstance(source, StepSource):
            applied |= {"batch_size": False, "drop_last": False}
        self.use(f"train.{key}" for key, is_applied in applied.items() if is_applied)
        if last >= planned:
            # A stream may yet end an epoch, and an own loop may call its networks later.
            can_wait = {"train.patience": isinstance(source, StreamSource), "train.compile": train.loop}
            self._postponed = {key for key in self._postponed if can_wait.get(key)}

    def check_step(self) -> None:
        self._use_tracked_optimizers()
        # A loop that accumulates gradients first clips them some steps in.
        is_early = self._context.loop.step - self._first_step < _LONGEST_ACCUMULATION
        waiting = {"train.clip_norm"} & self._asked.keys() - self._used.keys() if is_early else set()
        self.due = bool(waiting)
        self._require(key for key in self._asked if key not in self._postponed | waiting)

    def _use_tracked_optimizers(self) -> None:
        """Count optimizer.target as used if the loop has built that class by itself."""
        if target := self._asked.get("optimizer.target"):
            tracked = self._context.checkpointer.optimizers.values()
            if any(
                kind.__name__ == target.rpartition(".")[2]
                for optimizer in tracked
                for kind in type(optimizer).__mro__
            ):
                self.use(["optimizer.target"])

    def check_end(self) -> None:
        loop = self._context.loop
        self._use_tracked_optimizers()
        if loop.source and (loop.source.epoch(loop.step + 1) or 0) > 1:
            self.use(["train.patience"])
        if not loop.started and 1 in (self._train.epochs, self._train.steps):
            self.use_length()
        # An earlier release's checkpoint does not say what its steps read.
        if loop.step > self._first_step or not self._context.checkpointer.is_outdated:
            self._require(self._asked)

    def _require(self, keys: Iterable[str]) -> None:
        causes: dict[str, list[str]] = {}
        for key in keys:
            if key not in self._used or self._used[key] != self._asked[key]:
                causes.setdefault(self._cause(key), []).append(key)
        lines = [
            f"params.yaml sets {listing(unused, 20)}, which this run does not use. {cause}"
            for cause, unused in causes.items()
        ]
        if lines:
            raise UserError(" ".join(lines))

    def _cause(self, key: str) -> str:
        if self._train.loop:
            return _CAUSES.get(key, _NOT_READ)
        if key.startswith(("optimizer.", "scheduler.")):
            return _OWN_OPTIMIZERS if self.has_own_optimizers else _OVERRIDDEN
        return _CAUSES.get(key, _NO_BATCHES)


def _changed_settings(params: TrainingParams, train_keys: Iterable[str]) -> dict[str, Any]:
    """Map the dotted keys of the optimizer, the scheduler and `train_keys` to values that are no default."""
    defaults = {f"train.{key}": TrainParams.model_fields[key].default for key in train_keys}
    default_optimizer = TrainingParams.model_fields["optimizer"].get_default(call_default_factory=True)
    defaults["scheduler.interval"] = "step"
    defaults["optimizer.closure"] = False
    # A section that has params was written on purpose, so even the default class must be used.
    if not (params.optimizer and params.optimizer.params):
        defaults["optimizer.target"] = default_optimizer.target
    return {
        key: value
        for key, value in flatten(params.training()).items()
        if (key in defaults or key.startswith(("optimizer.", "scheduler.")))
        and value not in (None, defaults.get(key))
    }


class _WatchedConfig(Config):
    """Copies each of the `asked` settings into `used` as it is read."""

    def __init__(
        self, values: Mapping[Any, Any], asked: dict[str, Any], used: dict[str, Any], prefix: str = ""
    ) -> None:
        super().__init__(values)
        vars(self).update(_asked=asked, _used=used, _prefix=prefix)
        for key, value in values.items():
            if isinstance(value, Mapping):
                self._values[key] = _WatchedConfig(value, asked, used, f"{prefix}{key}.")

    def __getitem__(self, key: Any) -> Any:
        if (dotted := f"{self._prefix}{key}") in self._asked:
            self._used[dotted] = self._asked[dotted]
        if dotted.startswith((*_LENGTH, "scheduler.params.")):
            self._used[READS_LENGTH] = True
        return super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        super().__getattr__(name)
        return self[name]
