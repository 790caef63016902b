"""Hands jobs to an executor, and follows them to their end."""

import logging
import queue
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Protocol, TypeVar

from expcore.errors import EXIT_STOPPED, ChildFailed
from expcore.runs.stopping import Stopper

J = TypeVar("J", bound=Callable[[], int])
_POLL_SECONDS = 0.01


class Executor(Protocol):
    """The part of `concurrent.futures` that the loop needs, as Python 3.14's process pool has it."""

    def submit(self, job: Callable[[], int], /) -> Future[int]: ...

    def terminate_workers(self) -> None: ...

    def kill_workers(self) -> None: ...


def run_jobs(executor: Executor, jobs: Sequence[J], stopper: Stopper) -> Generator[dict[J, int]]:
    """Submit the jobs, and yield the exit codes of those that have ended since the last yield.

    It yields at short intervals even when none has, so that the caller can do other work. A stop cancels the
    jobs that wait, and has the running ones save. Closing the iterator early kills them.
    """
    ended: queue.SimpleQueue[Future[int]] = queue.SimpleQueue()
    pending: dict[Future[int], J] = {}

    def pass_on_stop() -> None:
        if stopper.reason:
            for future in list(pending):
                future.cancel()
            executor.terminate_workers()

    stopper.add_watch(pass_on_stop)  # The caller may be busy for long between two yields.
    try:
        for job in jobs:
            pending[future := executor.submit(job)] = job
            future.add_done_callback(ended.put)
        while pending:
            pass_on_stop()
            done = []
            with suppress(queue.Empty):
                done.append(ended.get(timeout=_POLL_SECONDS))
                while True:
                    done.append(ended.get_nowait())
            yield {pending.pop(future): _exit_code(future, stopper) for future in done}
    finally:
        running = [future for future in pending if not future.cancel()]
        while wait(running, _POLL_SECONDS).not_done:
            executor.kill_workers()


def _exit_code(future: Future[int], stopper: Stopper) -> int:
    if future.cancelled():
        return EXIT_STOPPED
    try:
        return future.result()
    except (ChildFailed, OSError, EOFError) as error:
        if stopper.reason:  # A job that has nothing to save dies of the signal.
            return EXIT_STOPPED
        logging.getLogger("expcore").error("%s", error)
        return 1
