"""Writes and reads times.csv, which says when a run reached its steps. history.csv must have no times."""

import time
from contextlib import suppress
from pathlib import Path

_LEAST_SECONDS, _SHARE = 0.25, 0.01
"""Marks are at least this far apart, and this share of the time so far. A week needs about a thousand."""


class Clock:
    """Appends `step,seconds` lines for a loop from `first` to `last`. Its first line has 0 seconds."""

    def __init__(self, path: Path, first: int, last: int) -> None:
        self._path, self._last = path, last
        self._began, self._due = time.monotonic(), 0.0
        self._mark(first, 0)

    def update(self, step: int, now: float) -> None:
        if now >= self._due or step == self._last:
            self._due = now + max(_LEAST_SECONDS, _SHARE * (now - self._began))
            self._mark(step, max(now - self._began, 0.001))

    def _mark(self, step: int, seconds: float) -> None:
        with suppress(OSError), self._path.open("a") as file:  # Only a chart needs it.
            file.write(f"{step},{seconds:.3f}\n")


def read_times(path: Path) -> list[tuple[int, float]]:
    """List steps with the seconds of training up to each. Pauses, and steps that were lost, do not count."""
    marks: list[tuple[int, float]] = []
    before = 0.0
    for line in path.read_text().split("\n")[:-1]:
        with suppress(ValueError):  # A kill can leave half a line.
            step_text, seconds_text = line.split(",")
            step, seconds = int(step_text), float(seconds_text)
            if seconds == 0:
                before = _seconds_at(marks, step)
            while marks and marks[-1][0] >= step:
                marks.pop()
            marks.append((step, before + seconds))
    return marks


def _seconds_at(marks: list[tuple[int, float]], step: int) -> float:
    """Interpolate between the marks, and go on at their last pace after them."""
    if len(marks) < 2 or step <= marks[0][0]:
        return marks[0][1] if marks else 0.0
    after = next((place for place, mark in enumerate(marks) if mark[0] >= step), len(marks) - 1)
    (first, then), (last, now) = marks[after - 1 : after + 1]
    return then + (now - then) * (step - first) / (last - first)
