"""Writes a run's log file, console messages and progress bar, with secrets hidden."""

import logging
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from expcore.util.atomic import writing
from expcore.util.secrets import redact
from expcore.util.text import format_duration

NO_LOGGERS = "EXPCORE_NO_LOGGERS"
"""The variable that turns `runtime.loggers` off. `expcore verify` sets it for its reruns."""
FILE_ONLY = {"file_only": True}
_LINES = 5
_LINE_SECONDS = 600
_BAR_SECONDS = 0.25


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False) or logging.getLogger().handlers:
            return  # A program that set up logging itself gets the record through its own handlers.
        prefix = f"{record.levelname}: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError, ValueError):  # The terminal, or the dvc that read the pipe, may be gone.
            clear = "\r\x1b[K" if sys.stderr.isatty() else ""  # This erases the progress bar.
            sys.stderr.write(f"{clear}{prefix}{self.format(record)}\n")
            sys.stderr.flush()


class _FileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        # A full disk is reported once, by the checkpoint or the history that meets it.
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)


def show_on_console(verbosity: str = "info", *, only_at_first: bool = False) -> None:
    logger = logging.getLogger("expcore")
    console = next((handler for handler in logger.handlers if isinstance(handler, _ConsoleHandler)), None)
    if console and only_at_first:
        return
    logger.setLevel(logging.DEBUG if verbosity == "debug" else logging.INFO)
    if console is None:
        console = _ConsoleHandler()
        console.setFormatter(_RedactingFormatter())
        logger.addHandler(console)
    console.setLevel(verbosity.upper())


class RunLog:
    """Gives a run its own logger. The file also receives the library's messages while it is open."""

    def __init__(self, path: Path | None) -> None:
        self._library = logging.getLogger("expcore")
        self.logger = logging.Logger(f"expcore.run{id(self)}")
        self.logger.parent = self._library
        self._file: _FileHandler | None = None
        if path is not None:
            with writing(path):
                self._file = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
            self._file.setFormatter(_RedactingFormatter("%(asctime)s %(levelname)s %(message)s"))
            self._file.addFilter(lambda record: record.name in (self.logger.name, "expcore"))
            self._library.addHandler(self._file)

    def close(self) -> None:
        if self._file is not None:
            self._library.removeHandler(self._file)
            with suppress(OSError):
                self._file.close()


class Progress:
    def __init__(
        self,
        log: logging.Logger,
        first: int,
        last: int,
        latest: Callable[[], Mapping[str, Any]],
        bar: bool,
        monitor: str | None,
    ) -> None:
        self._shown = dict.fromkeys(["loss", "train/loss", "val/loss", *([monitor] if monitor else [])])
        self._log, self._first, self._last, self._latest = log, first, last, latest
        self._began = time.monotonic()
        self._stride = max(1, -(-last // _LINES))
        self._line_due = self._began + _LINE_SECONDS
        self._bar_due = 0.0
        self._bar: Any = None
        if bar and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(total=last, initial=first, unit="step", dynamic_ncols=True, leave=False)

    def update(self, step: int, now: float) -> None:
        if step % self._stride == 0 or step == self._last or now >= self._line_due:
            self._line_due = now + _LINE_SECONDS
            rate = (step - self._first) / max(now - self._began, 1e-9)
            left = format_duration((self._last - step) / rate)
            parts = [f"step {step}/{self._last}", *self._metrics(), f"{rate:.3g} steps/s", f"{left} left"]
            self._log.info("%s", ", ".join(parts), extra=FILE_ONLY if self._bar is not None else None)
        if self._bar is not None and now >= self._bar_due:
            self._bar_due = now + _BAR_SECONDS
            self._bar.set_postfix_str(", ".join(self._metrics()), refresh=False)
            self._bar.update(step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _metrics(self) -> list[str]:
        latest = self._latest()
        return [f"{name} {latest[name]:.4g}" for name in self._shown if name in latest]
