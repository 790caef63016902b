"""A progress bar on a terminal, and a few plain lines in any log."""

import logging
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from expcore.durations import format_duration
from expcore.runs.log import FILE_ONLY

_LINES = 5
_LINE_SECONDS = 600
_BAR_SECONDS = 0.25


class Progress:
    def __init__(
        self, log: logging.Logger, first: int, last: int, latest: Callable[[], Mapping[str, Any]], bar: bool
    ) -> None:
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
            parts = [f"step {step}/{self._last}", *self._figures(), f"{rate:.3g} steps/s", f"{left} left"]
            self._log.info("%s", ", ".join(parts), extra=FILE_ONLY if self._bar is not None else None)
        if self._bar is not None and now >= self._bar_due:
            self._bar_due = now + _BAR_SECONDS
            self._bar.set_postfix_str(", ".join(self._figures()), refresh=False)
            self._bar.update(step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _figures(self) -> list[str]:
        latest = self._latest()
        return [f"{name} {latest[name]:.4g}" for name in ("loss", "train/loss", "val/loss") if name in latest]
