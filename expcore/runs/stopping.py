"""Notices a request to stop: a signal, a time limit, or the death of the process above."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, Self

import psutil

from expcore.util.processes import exit_code, kill_trees, when_gone

Watch = Callable[[], str | None]

TIME_LIMIT = "runtime.time_limit"


@dataclass(frozen=True)
class StepLimit:
    """Ends training after the step `last`, on the run's real schedule."""

    last: int
    finish: bool = False
    """Whether the run then counts as finished. Otherwise it saves and stops, as on a signal."""
    first: int = 0
    seconds: float = math.inf
    """The time after which any step from `first` on is the last."""


class Stopper:
    """Turns each request to stop into `reason`, which a loop reads between steps.

    It catches signals while it is entered, and it can be entered again from within.
    """

    def __init__(
        self, time_limit: float | None = None, watches: Sequence[Watch] = (), *, signals: bool = True
    ) -> None:
        self._deadline = None if time_limit is None else time.monotonic() + time_limit
        self._watches, self._signals = watches, signals
        self._reason: str | None = None
        self._listener: Callable[[str], object] = lambda reason: None
        self._interrupted = False
        self._depth = 0
        self._handlers: dict[int, Any] = {}
        self._left = threading.Event()

    @property
    def reason(self) -> str | None:
        if self._reason is None and self._deadline is not None and time.monotonic() >= self._deadline:
            return TIME_LIMIT
        return self._reason

    def request(self, reason: str) -> None:
        if self._reason is None:
            self._reason = reason
            with suppress(OSError):
                self._listener(reason)

    @contextmanager
    def passing_on(self, listener: Callable[[str], object]) -> Iterator[None]:
        """Tell `listener` the reason as soon as a stop is requested, so that the block may wait idly."""
        before, self._listener = self._listener, listener
        try:
            if self._reason:
                listener(self._reason)
            yield
        finally:
            self._listener = before

    def add_watch(self, watch: Watch) -> None:
        """Poll `watch` for a reason to stop. Call this once the stopper is entered."""
        if not self._watches:
            self._start_watching()
        self._watches = [*self._watches, watch]

    def follow(self, pid: int, name: str) -> None:
        """Stop when the process `pid` ends."""
        when_gone(pid, partial(self.request, f"the end of {name}"))

    def run_forked(self, work: Callable[[], None]) -> int:
        """Call `work` in a forked process, and return its exit code.

        The child stops when this process is asked to, or dies. It ends by raising SystemExit, so that its
        exit handlers run and its files are flushed.
        """
        reasons, sender = Pipe(duplex=False)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        if (pid := os.fork()) == 0:
            sender.close()
            self._adopt_signals()
            threading.Thread(target=self._receive, args=(reasons,), daemon=True).start()
            sys.exit(exit_code(work))
        child = psutil.Process(pid)
        with reasons, sender, self.passing_on(sender.send):
            try:
                return child.wait() or 0
            finally:
                kill_trees(child)

    def _adopt_signals(self) -> None:
        """Catch signals in a forked child. Only its parent announces Ctrl-C, and counts a second one."""
        for number in self._handlers:
            signal.signal(number, lambda number, _: self.request(signal.Signals(number).name))
        signal.signal(signal.SIGTERM, self._on_signal)
        if self._watches:
            self._start_watching()

    def _receive(self, reasons: Connection) -> None:
        try:
            self.request(reasons.recv())
        except EOFError:
            self.request("the end of the stage")

    def __enter__(self) -> Self:
        self._depth += 1
        if self._depth > 1:
            return self
        if self._signals and threading.current_thread() is threading.main_thread():
            for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):
                number = getattr(signal, name, None)
                under_nohup = name == "SIGHUP" and number and signal.getsignal(number) is signal.SIG_IGN
                if number and not under_nohup:
                    self._handlers[number] = signal.signal(number, self._on_signal)
        if self._watches:
            self._start_watching()
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._left.set()
            self._reason, self._interrupted = None, False  # a notebook may run its loop again
            while self._handlers:
                number, handler = self._handlers.popitem()
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
            with suppress(OSError):  # A handler may interrupt a write to sys.stderr, so this uses os.write.
                os.write(2, b"\nFinishing the step and saving. Press Ctrl-C again to stop at once.\n")
        self.request(signal.Signals(number).name)

    def _start_watching(self) -> None:
        self._left = threading.Event()
        threading.Thread(target=self._watch, args=(self._left,), daemon=True).start()

    def _watch(self, left: threading.Event) -> None:
        while not left.wait(0.2):
            for watch in self._watches:
                if reason := watch():
                    self.request(reason)


def _around_fork(how: int, *, in_child: bool = False) -> None:
    """Give a forked child the default SIGTERM, with which multiprocessing.Pool ends its workers.

    The signal is blocked meanwhile, since one that reached the inherited handler would be lost.
    """
    if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Stopper):
        if in_child:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(how, {signal.SIGTERM})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=partial(_around_fork, signal.SIG_BLOCK),
        after_in_parent=partial(_around_fork, signal.SIG_UNBLOCK),
        after_in_child=partial(_around_fork, signal.SIG_UNBLOCK, in_child=True),
    )
