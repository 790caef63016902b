"""Opens the parts of a run, and closes them with the right status."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.data import IterableDataset

from expcore.checkpoint.checkpointer import Checkpointer
from expcore.checkpoint.contents import Contents, live_paths
from expcore.config.schema import RuntimeParams, TrainParams, filled
from expcore.config.values import Config, differences, flatten, leaves, load_config, thaw
from expcore.config.yaml12 import to_yaml
from expcore.data.batches import BatchSource, IndexedSource, StepSource, StreamSource
from expcore.data.datasets import Data
from expcore.data.loader import LoaderOptions
from expcore.devices import set_deterministic
from expcore.errors import UserError, listing
from expcore.runs.folder import claim, record_failure, status_after, write_status
from expcore.runs.log import NO_LOGGERS, RunLog, show_on_console
from expcore.runs.loggers import Loggers, TensorBoardLogger, require_tensorboard
from expcore.runs.metadata import Provenance, RunStatus
from expcore.runs.provenance import DeclaredPaths, ProvenanceWriter
from expcore.runs.recorder import RunRecorder
from expcore.runs.step_loop import StepLoop
from expcore.runs.stopping import Stopper
from expcore.util.atomic import write_bytes, write_text
from expcore.util.layout import CONFIG, HISTORY, LOG, STATUS, newest_checkpoint_step
from expcore.util.randomness import reseed
from expcore.util.ranks import Ranks
from expcore.util.secrets import contains_hidden, redact_settings, without_hidden

Mode = Literal["new", "resume", "replace", "read"]


class RunContext:
    """Owns an open run's lock, log, provenance, recorder, checkpointer and step loop.

    The library's own code works with this. A user's code gets a `Run`, which is a handle on it.
    Rank 0 owns the folder, and calls `before_save` before each checkpoint. The other ranks only restore.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        mode: Mode,
        device: torch.device,
        runtime: RuntimeParams,
        ranks: Ranks,
        *,
        config: Any = None,
        overrides: Iterable[str] = (),
        seed: int | None = None,
        deterministic: bool | str = True,
        stopper: Stopper | None = None,
        declared: DeclaredPaths | None = None,
        before_save: Callable[[], None] = lambda: None,
        name: str | None = None,
        tensorboard_mirror: Path | None = None,
        sharded: bool = False,
    ) -> None:
        self._name, self._tensorboard_mirror = name, tensorboard_mirror
        self.folder, self.device, self.runtime, self.ranks = Path(folder), device, runtime, ranks
        self.shards = ranks if sharded and ranks.size > 1 else None
        """The ranks, if each has only a shard of the model."""
        self.log, self.before_save = RunLog(None).logger, before_save
        self.provenance: ProvenanceWriter | None = None
        self.saved_config: SavedConfig | None = None
        self.at_close = ExitStack()
        """Resources to release when the run closes, on every rank."""
        self._resources: ExitStack | None = None
        show_on_console("warning" if ranks.rank > 0 else runtime.verbosity, only_at_first=mode == "read")
        if mode == "read":
            if not (self.folder / STATUS).exists():
                raise UserError(
                    f"{folder} is not a run: it has no {STATUS}. Give a folder such as runs/train/0."
                )
            last_step = max(RunStatus.read(self.folder).step, newest_checkpoint_step(self.folder))
            self.config = read_config(self.folder, overrides)
            self.seed = Provenance.read(self.folder).seed
        else:
            if runtime.tensorboard:
                require_tensorboard()
            if ranks.rank == 0:
                # The config is read before the folder is touched, so that a mistake in it replaces nothing.
                inherits = config is None and mode == "resume" and (self.folder / CONFIG).exists()
                self.config = load_config(self.folder / CONFIG if inherits else config, overrides)
                self._take_folder(mode, seed, declared)
                if inherits:
                    self._drop_hidden_settings()
            chosen: Any = (self.folder, self.config, self.seed) if ranks.rank == 0 else None
            self.folder, self.config, self.seed = ranks.gather(chosen)[0]
        if self._resources is None:
            self._open_checkpoints(mode, writes=False)
        self.loop = StepLoop(self, stopper or Stopper(runtime.time_limit))
        if mode == "read":
            self.loop.step, self.recorder.refusal = last_step, "was opened with read_only=True"
            return
        set_deterministic(deterministic, device)
        reseed(self.seed, "build", device=device)
        if self.checkpointer.resumed:
            self.log.info("Resuming from the checkpoint of step %d.", self.loop.step)

    def loader_options(self, train: TrainParams) -> LoaderOptions:
        channels_last = train.memory_format == "channels_last"
        return LoaderOptions(self.device, self.runtime.workers, self.runtime.slice_tensors, channels_last)

    def batch_source(self, data: Data, train: TrainParams) -> BatchSource:
        """Make a source of this rank's training batches, which continues from the run's place in the data."""
        sizes = train.batch_size, train.drop_last, train.micro_batches
        parts = data, self.seed, *sizes, self.ranks, self.loader_options(train)
        if data.train is None:
            return StepSource(*parts)
        is_stream = isinstance(data.train, IterableDataset)
        source = StreamSource(*parts, train.shuffle_buffer) if is_stream else IndexedSource(*parts)
        if not (is_stream and self.loop.has_just_ended):  # A script's next loop may have another stream.
            source.load_state_dict(self.loop.source_state())
        return source

    def track(self, things: Mapping[str, Any], *, may_be_new: bool) -> None:
        """Track a user's objects. Refuse, on several processes, the kinds of which each has its own."""
        self.checkpointer.track(things, may_be_new=may_be_new)
        for name in things if self.ranks.size > 1 else ():
            thing = self.checkpointer.tracked[name]
            if isinstance(thing, Contents) and (paths := live_paths(thing.read()[1])):
                raise UserError(
                    f"Cannot track {paths[0]} on several processes, since each would resume with the first "
                    "one's. Use one process, or track tensors and plain containers that are equal on all."
                )

    def prepare_to_save(self, step: int) -> None:
        """Bring the run's records up to date, before a checkpoint of `step` is written."""
        if self.provenance and self.saved_config:
            self.before_save()
            self.saved_config.before_checkpoint(step, self.provenance)
            self.provenance.save()

    def close(self, error: BaseException | None = None) -> None:
        """Finish pending writes, and record the status. Raise a write's error unless the run failed."""
        resources, self._resources = self._resources, None
        self.at_close.close()
        self.recorder.refusal = self.recorder.refusal or "is closed"
        if resources is None or self.provenance is None:
            return
        with resources:
            try:
                try:
                    if status_after(error) == "finished":
                        self.loop.copy_at_break()  # A variable may have kept the loop open.
                        self.loop.save_after_break()
                    if not isinstance(error, KeyboardInterrupt):
                        self.checkpointer.store.writer.wait()
                finally:
                    self.recorder.close()
                self.provenance.save()
            except UserError as late:
                if status_after(error) != "failed":
                    record_failure(self.folder, late, self.checkpointer.step)
                    raise
            if self.saved_config and self.saved_config.is_pending:
                self.saved_config.roll_back()
                if status_after(error) == "finished":
                    raise self.saved_config.refusal()
            elif error is None or status_after(error) == "finished":
                write_status(self.folder, "finished", self.loop.step)
            else:
                record_failure(self.folder, error, self.checkpointer.step)

    def _take_folder(self, mode: Mode, seed: int | None, declared: DeclaredPaths | None) -> None:
        self.folder, lock = claim(str(self.folder), resume=mode == "resume", replace=mode == "replace")
        with ExitStack() as resources:
            resources.callback(lock.release)
            self.saved_config = SavedConfig(self.folder, self.config, is_script=declared is None)
            try:
                write_status(self.folder, "running")
                run_log = RunLog(self.folder / LOG)
                resources.callback(run_log.close)
                self.log = run_log.logger
                self.seed = _choose_seed(seed, self.config.get("seed"), Provenance.find(self.folder))
                self._open_checkpoints(mode, writes=True)
                self.provenance = ProvenanceWriter(self.folder, self.seed, self.checkpointer.step, declared)
                if not self.saved_config.is_pending:
                    self.saved_config.write(self.provenance)
            except BaseException as error:
                record_failure(self.folder, error)
                raise
            self._resources = resources.pop_all()

    def _drop_hidden_settings(self) -> None:
        if hidden := [key for key, value in leaves(self.config) if contains_hidden(value)]:
            self.config = Config(without_hidden(thaw(self.config)))
            self.log.warning(
                "%s was hidden as a secret when the run was saved, so run.config lacks it. To have it, give "
                "Run the config again, or an override.",
                listing(hidden),
            )

    def _open_checkpoints(self, mode: Mode, *, writes: bool) -> None:
        self.checkpointer = Checkpointer(
            self.folder, resume=mode == "resume", writes=writes, shards=self.shards
        )
        loaded, tensorboard, loggers = self.checkpointer.loaded, None, None
        if writes and self.runtime.tensorboard:
            tensorboard = TensorBoardLogger(self.folder, loaded.get("tensorboard"), self._tensorboard_mirror)
        if writes and self.runtime.loggers and NO_LOGGERS not in os.environ:
            config = flatten(redact_settings(self.config)) | {"seed": self.seed}
            name = self._name or self.folder.name
            loggers = Loggers(
                self.runtime.loggers, self.folder, name, config, self.log, lambda: self.loop.is_stopping
            )
        self.recorder = RunRecorder(self.folder, self.checkpointer, tensorboard, loggers, writes=writes)


def _choose_seed(given: int | None, configured: Any, earlier: Provenance | None) -> int:
    saved = earlier.seed if earlier else None
    seed = next((choice for choice in (given, configured, saved) if choice is not None), 0)
    if not isinstance(seed, int):
        raise UserError(f"The seed must be a whole number, not {seed!r}.")
    if saved not in (None, seed):
        raise UserError(
            f"This run began with seed {saved}, not {seed}. Resume it with that, or start a new run."
        )
    return seed


def read_config(folder: Path, overrides: Iterable[str] = ()) -> Config:
    """Read a run's config.yaml, filling in the keys that were added after an older pipeline run."""
    config, provenance = load_config(folder / CONFIG), Provenance.find(folder)
    return load_config(filled(config) if provenance and provenance.plan else config, overrides)


class SavedConfig:
    """Writes config.yaml. A script's changed settings are written only once it saves a further step.

    Create this before the run's files change, since `roll_back` restores them.
    """

    def __init__(self, folder: Path, config: Config, *, is_script: bool) -> None:
        self._folder, self._settings = folder, redact_settings(config)
        path = folder / CONFIG
        self._changes = differences(read_config(folder), self._settings) if path.exists() else []
        self._step, self._is_finished = 0, False
        self._before: dict[str, bytes] = {}
        if is_script and self._changes:
            status, saved = RunStatus.read(folder), newest_checkpoint_step(folder)
            self._step, self._is_finished = saved, status.status == "finished"
            if self._is_finished and status.step > saved:  # A resume would take its last steps again.
                self._step = status.step
                raise self.refusal()
            names = [name for name in (STATUS, HISTORY) if saved and (folder / name).exists()]
            self._before = {name: (folder / name).read_bytes() for name in names}

    @property
    def is_pending(self) -> bool:
        """Tell whether the new settings still wait for a step to be saved."""
        return bool(self._before)

    def write(self, provenance: ProvenanceWriter) -> None:
        if self._changes:
            logging.getLogger("expcore").warning("Resuming with other settings: %s.", listing(self._changes))
            provenance.note_changes(self._changes)
        write_text(self._folder / CONFIG, to_yaml(self._settings))
        self._before = {}

    def before_checkpoint(self, step: int, provenance: ProvenanceWriter) -> None:
        if self.is_pending:
            if step <= self._step:
                raise self.refusal()
            self.write(provenance)

    def loop_starts(self, last: int) -> None:
        if self.is_pending and self._is_finished and last == self._step:
            raise self.refusal()

    def roll_back(self) -> None:
        """Restore the status and the history of a run that saved no new step."""
        for name, content in self._before.items():
            write_bytes(self._folder / name, content)

    def refusal(self) -> UserError:
        return UserError(
            f"{self._folder} was trained up to step {self._step} with other settings "
            f"({listing(self._changes)}), and these add no step to it. Use another folder, or replace=True. "
            "To continue it, give it the settings of its config.yaml."
        )
