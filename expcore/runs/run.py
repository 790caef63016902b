"""Defines `Run`, the handle that a task, a user's own loop and a plain script all work through."""

import atexit
import os
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import torch

from expcore.config.params import validate
from expcore.config.schema import RuntimeParams, TrainParams
from expcore.data.batches import BatchSource
from expcore.data.datasets import Data, check_data
from expcore.devices import choose_device
from expcore.errors import Stopped, UserError
from expcore.runs.context import Mode, RunContext
from expcore.runs.recorder import Recorder, load_stats
from expcore.util.history import read_history
from expcore.util.layout import HISTORY
from expcore.util.ranks import Ranks

T = TypeVar("T")


class Loop(Protocol):
    """Takes the steps of `Run.steps` and `Run.batches`. A script has a StepLoop, and a stage a Trainer."""

    def iterate(self, items: Iterator[T], last: int, source: BatchSource | None) -> Generator[T]: ...


class Run:
    """A folder with a run's config, log, provenance, scalars, images, statistics and checkpoints.

    A new run refuses a folder that exists; `{time}` in its name makes one that does not. `resume`
    continues the run there, or starts it. `replace` empties it, if it is a run. `read_only` writes nothing.

    `config` is a YAML or JSON file, a mapping, a dataclass, an argparse namespace or a settings module, and
    `overrides` are strings such as "train.lr=1e-3". Opening a run to write seeds torch, NumPy and `random`
    with `seed`, which defaults to the config's, or 0. `runtime` takes the keys of that params.yaml section.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = "runs/{time}",
        *,
        config: Any = None,
        overrides: Iterable[str] = (),
        seed: int | None = None,
        resume: bool = False,
        replace: bool = False,
        read_only: bool = False,
        device: str | torch.device = "auto",
        deterministic: bool | str = True,
        runtime: Mapping[str, Any] | None = None,
    ) -> None:
        if resume + replace + read_only > 1:
            raise UserError("Choose one of resume, replace and read_only, not two at once.")
        mode: Mode = "read" if read_only else "resume" if resume else "replace" if replace else "new"
        settings = validate(RuntimeParams, dict(runtime or {}), "Run's runtime")
        ranks = Ranks() if read_only else Ranks.current()
        device = choose_device(device, settings.gpus, make_current=not read_only)
        options: dict[str, Any] = {"config": config, "overrides": overrides, "seed": seed}
        context = RunContext(folder, mode, device, settings, ranks, deterministic=deterministic, **options)
        self._attach(context, context.loop, context.recorder, None)
        if context.provenance:
            atexit.register(self._close_at_exit)
            context.provenance.note_environment(device, ranks.size, self.config)

    def _attach(self, context: RunContext, loop: Loop, recorder: Recorder, train: TrainParams | None) -> None:
        self._context, self._loop, self._recorder, self._train = context, loop, recorder, train
        self.folder, self.config, self.seed = context.folder, context.config, context.seed
        self.device, self.log = context.device, context.log

    @property
    def step(self) -> int:
        """The step in progress, counted from 1. Outside a loop, the last step done."""
        return self._context.loop.step

    @property
    def epoch(self) -> int | None:
        """The epoch of that step, counted from 1. It is None until `batches` is used."""
        return self._context.loop.epoch

    @property
    def rank(self) -> int:
        """This process's number. Only rank 0 writes; on the others the same calls do nothing."""
        return self._context.ranks.rank

    @property
    def latest_checkpoint(self) -> Path | None:
        self._context.loop.save_after_break()
        return next(reversed(self._context.checkpointer.files()), None)

    def path(self, name: str | os.PathLike[str]) -> Path:
        """Return a path in the run's folder for a file of your own, and make its parent folders."""
        return self._recorder.path(name)

    def log_scalars(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Add numbers or one-element tensors to the row of `step` in history.csv."""
        if step is None:
            self._recorder.log_scalars(values, self.step, self.epoch)
        else:
            self._recorder.log_scalars(values, int(step), None)

    def log_images(self, name: str, images: Any, step: int | None = None, **options: Any) -> None:
        """Save images as one grid, under images/<name>/. The options are those of `save_images`."""
        self._recorder.log_images(name, images, self.step if step is None else step, **options)

    def history(self) -> list[dict[str, Any]]:
        """Return the rows of history.csv, without their empty cells."""
        if history := self._context.recorder.history:
            history.flush()
        return list(read_history(self.folder / HISTORY))

    def save_stats(self, key: int | str, values: Any) -> None:
        """Save statistics, as JSON, for an epoch or under a name."""
        self._recorder.save_stats(key, values)

    def load_stats(self, key: int | str | None = None) -> Any:
        """Return the statistics of an epoch or a name, or with no key those of the latest epoch."""
        return load_stats(self.folder, key)

    def track(self, **things: Any) -> None:
        """Put these in every checkpoint and, if the run is resuming, restore them now.

        Each has a state dict, or is changed in place: a tensor, an array, a generator, a container, or a
        plain object such as an environment or a replay buffer. Nothing is pickled.
        """
        self._context.recorder.require_writable()
        loop = self._context.loop
        if loop.started:
            loop.replay.check_states()
        self._context.track(things, may_be_new=loop.started)
        loop.replay.remember_states()
        if self._train is None and not loop.started:  # A script may save by itself, at any time.
            self._context.checkpointer.reserve()

    def save(self, step: int | None = None, *, keep: bool = False) -> None:
        """Take a checkpoint of what is tracked. Inside `steps` or `batches`, it waits for the step's end.

        Outside them, give the `step` or epoch that it stands for. The newest two stay, and any with `keep`.
        """
        self._context.recorder.require_writable()
        self._context.loop.request_save(step, keep=keep)

    def load(self, *, step: int | None = None, strict: bool = True, **things: Any) -> int:
        """Load named states from the latest checkpoint, or that of `step`, and return its step."""
        self._context.loop.save_after_break()
        return self._context.checkpointer.load(things, step, strict=strict)

    def steps(self, until: int) -> Generator[int]:
        """Yield the numbers of the steps that are left, up to `until`.

        Each step has randomness of its own. Between two, the run takes checkpoints, and after a signal or
        the time limit it saves and raises `Stopped`.
        """
        self._context.recorder.require_writable()
        return self._loop.iterate(iter(range(self.step + 1, until + 1)), until, None)

    def batches(
        self,
        data: Any,
        *,
        batch_size: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        drop_last: bool | None = None,
        micro_batches: int | None = None,
        shuffle_buffer: int | None = None,
    ) -> Generator[Any]:
        """Yield each step's shuffled batch of a dataset or a `Data` on `device`, saving as `steps` does.

        In the pipeline the sizes default to those under `train`. With `micro_batches`, a step gets a list
        of (batch, number of examples). A stream needs `steps`, and only `shuffle_buffer` shuffles it.
        """
        self._context.recorder.require_writable()
        data = data if isinstance(data, Data) else Data(data)
        check_data(data, "run.batches")
        train = self._train
        if train and epochs is None and steps is None:
            epochs, steps = train.epochs, train.steps
        batch_size = batch_size or (train.batch_size if train else None)
        if batch_size is None or batch_size < 1 or (epochs is None) == (steps is None):
            raise UserError("run.batches needs a batch_size, and exactly one of epochs and steps.")
        drop_last = bool(train and train.drop_last) if drop_last is None else drop_last
        sizes = {"batch_size": batch_size, "drop_last": drop_last, "micro_batches": micro_batches or 1}
        sizes |= {"shuffle_buffer": shuffle_buffer} if shuffle_buffer else {}
        source = self._context.batch_source(data, (train or TrainParams(steps=1)).model_copy(update=sizes))
        last = source.last_step(epochs, steps)
        with closing(source.batches(self.step + 1, last)) as batches:
            items = batches if micro_batches else (parts[0].batch for parts in batches)
            yield from self._loop.iterate(items, last, source)

    def close(self) -> None:
        """Finish what is being written, and mark the run finished. `with` does this, and notes a failure."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        atexit.unregister(self._close_at_exit)
        self._context.close(error)
        if isinstance(error, Stopped):
            self.log.info("%s Resume the run to continue.", error)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, step={self.step})"

    def _close_at_exit(self) -> None:
        # An uncaught SystemExit, which Stopped is, does not reach sys.last_value.
        self.__exit__(None, self._context.loop.stopped or getattr(sys, "last_value", None), None)


def run_handle(
    context: RunContext, train: TrainParams | None, loop: Loop | None = None, recorder: Recorder | None = None
) -> Run:
    """Make a `Run` for a context that a stage has opened. `train` gives `Run.batches` its defaults."""
    run = Run.__new__(Run)
    run._attach(context, loop or context.loop, recorder or context.recorder, train)
    return run
