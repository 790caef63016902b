"""Sends a run's scalars and images to TensorBoard, and to the trackers that `runtime.loggers` names.

A logger that raises an error gets one warning, and after three in a row is tried once a minute. After a stop
signal, no call begins until the checkpoint is written.
"""

import json
import logging
import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from expcore.config.schema import Target
from expcore.config.targets import call
from expcore.errors import UserError
from expcore.util.atomic import link_or_copy, writing
from expcore.util.executed import unwatched
from expcore.util.layout import LOGGED
from expcore.util.randomness import random_state, set_random_state
from expcore.util.records import RecordFile
from expcore.util.secrets import redact

_MOST_FAILURES = 3
_PAUSE_SECONDS = 60


class Logged(RecordFile):
    """The last steps sent to the loggers. It is kept outside checkpoints, since a tracker cannot rewind."""

    FILE = LOGGED
    id: str
    step: int = -1
    images: dict[str, int] = {}


class Loggers:
    """Sends each step to the trackers at most once, by marking it as sent first. A kill may lose one.

    A tracker may take minutes to fail. So while the run `is_stopping`, the calls wait for its checkpoint.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        folder: Path,
        name: str,
        config: Mapping[str, Any],
        log: logging.Logger,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._is_stopping, self._is_new = is_stopping, True
        self._waiting: deque[tuple[Any, ...]] = deque()
        self._path, self._logged = folder / LOGGED, Logged(id=uuid.uuid4().hex)
        with suppress(UserError):
            self._logged, self._is_new = Logged.read(folder), False
        self._logged.write(folder)
        self._earlier = self._logged.model_copy(deep=True)
        offers = {"name": name, "id": self._logged.id, "config": config, "folder": folder}
        self._receivers = [
            _Receiver(target, f"runtime.loggers[{index}]", offers, log)
            for index, target in enumerate(targets)
        ]

    def catch_up(self, history: Iterable[Mapping[str, Any]]) -> None:
        """Queue the rows that were saved, but not sent before a kill."""
        if not self._is_new:
            self._queue(history)

    def add_rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._queue(rows)
        self._send_waiting(self._is_stopping)

    def add_image(self, name: str, pixels: Any, step: int) -> None:
        if step > self._earlier.images.get(name, -1):
            self._waiting.append(("log_image", name, pixels, step))
            self._send_waiting(self._is_stopping)

    def close(self) -> None:
        self._send_waiting(lambda: False)
        with _apart_from_training():
            for receiver in self._receivers:
                receiver.close()

    def _queue(self, rows: Iterable[Mapping[str, Any]]) -> None:
        for row in rows:
            if row["step"] > self._earlier.step:
                values = {name: value for name, value in row.items() if name != "step"}
                self._waiting.append(("log_scalars", values, row["step"]))

    def _send_waiting(self, until: Callable[[], bool]) -> None:
        logged = self._logged
        with _apart_from_training():
            while self._waiting and not until():
                method, *args = self._waiting.popleft()
                if method == "log_image":
                    logged.images[args[0]] = max(args[-1], logged.images.get(args[0], -1))
                else:
                    logged.step = max(args[-1], logged.step)
                self._send(method, *args)

    def _send(self, method: str, *args: Any) -> None:
        for receiver in self._receivers:  # This can take long, and a kill meanwhile must lose no step.
            receiver.start()
        # The text never gets shorter, and one small write is whole. A rename for each step would be slow.
        with writing(self._path), self._path.open("r+", encoding="utf-8") as file:
            file.write(json.dumps(self._logged.model_dump(), indent=2).ljust(os.fstat(file.fileno()).st_size))
        for receiver in self._receivers:
            receiver.send(method, *args)


class _Receiver:
    """Calls one logger. It is built at its first step, so that its imports are not recorded as training's."""

    def __init__(self, target: Target, key: str, offers: Mapping[str, Any], log: logging.Logger) -> None:
        self._target, self._key, self._offers, self._log = target, key, offers, log
        self._logger: Any = None
        self._failures, self._paused_until, self._has_warned = 0, 0.0, False

    def start(self) -> None:
        if self._logger is None and time.monotonic() >= self._paused_until:
            with self._surviving(pause_after=1):
                self._logger = call(self._target.target, self._target.params, self._key, offers=self._offers)

    def send(self, method: str, *args: Any) -> None:
        is_wanted = method == "log_scalars" or hasattr(self._logger, method)
        if self._logger is not None and is_wanted and time.monotonic() >= self._paused_until:
            with self._surviving(pause_after=_MOST_FAILURES):
                getattr(self._logger, method)(*args)

    def close(self) -> None:
        self._paused_until = 0.0
        self.send("close")

    @contextmanager
    def _surviving(self, pause_after: int) -> Iterator[None]:
        """Catch a logger's errors and warn once. After repeated failures, retry only once a minute."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self._failures += 1
            if self._failures >= pause_after:
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
            if not self._has_warned:
                self._log.warning(
                    "The logger %s failed, so it lacks some steps. Training goes on, and history.csv has "
                    "all. %s",
                    *(self._target.target, redact(f"{type(error).__name__}: {error}")),
                )
            self._has_warned = True
        else:
            self._failures = 0


@contextmanager
def _apart_from_training() -> Iterator[None]:
    """Run a logger's code without recording it as an input, or changing the run's random state."""
    state = random_state()
    try:
        with unwatched():
            yield
    finally:
        set_random_state(state)


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise UserError(
            "runtime.tensorboard is true, but TensorBoard is not installed. "
            "Run `pip install tensorboard`, or set it to false."
        )


class TensorBoardLogger:
    """Writes event files. Each checkpoint stores their sizes, so a resume cuts off the steps it repeats."""

    def __init__(self, run_folder: Path, saved: Mapping[str, int] | None, mirror: Path | None) -> None:
        """Cut the files back to the `saved` sizes. `mirror` gets links to them that outlast the attempt."""
        self._folder, self._mirror = run_folder / "tensorboard", mirror
        self._writer: Any = None
        self._rewound = saved is not None
        if saved is None:
            return
        with writing(self._folder):
            for path in self._files():
                if path.name in saved:
                    os.truncate(path, min(saved[path.name], path.stat().st_size))
                else:
                    path.unlink()

    def add_rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            writer = self._open(row["step"])
            for name, value in row.items():
                if name != "step":
                    writer.add_scalar(name, value, row["step"])

    def add_image(self, name: str, pixels: Any, step: int) -> None:
        self._open(step).add_image(name, pixels, step, dataformats="HWC")

    def state_dict(self) -> dict[str, int]:
        if self._writer is not None:
            with writing(self._folder):
                self._writer.flush()
            self._link_files()
        return {path.name: path.stat().st_size for path in self._files()}

    def close(self) -> None:
        if self._writer is not None:
            with writing(self._folder):
                self._writer.close()
            self._link_files()

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("events.out.tfevents.*"))

    def _link_files(self) -> None:
        """Link the event files into the mirror. Without hard links, copy them anew at each checkpoint."""
        if self._mirror is None:
            return
        with writing(self._mirror):
            self._mirror.mkdir(parents=True, exist_ok=True)
            for path in self._mirror.iterdir():
                if not ((self._folder / path.name).exists() and path.samefile(self._folder / path.name)):
                    path.unlink()
            for path in self._files():
                if not (self._mirror / path.name).exists():
                    link_or_copy(path, self._mirror / path.name)

    def _open(self, step: int) -> Any:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # With no checkpoint to cut back to, have TensorBoard itself drop the steps that come again.
            purge = step if self._files() and not self._rewound else None
            with writing(self._folder):
                self._writer = SummaryWriter(str(self._folder), purge_step=purge, flush_secs=10)
            self._link_files()
        return self._writer
