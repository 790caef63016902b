"""Hands jobs to an executor, and follows them to their end."""

import logging
import queue
from collections.abc import Callable, Collection, Generator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from graphlib import TopologicalSorter
from typing import Protocol, TypeVar

from expcore.errors import EXIT_STOPPED, ChildFailed
from expcore.runs.stopping import Stopper

J = TypeVar("J")
J_contra = TypeVar("J_contra", contravariant=True)
SKIPPED = 256
"""The code of a job that never ran. It is above that of any process."""


class Executor(Protocol[J_contra]):
    """The part of `concurrent.futures` that the loop needs, as Python 3.14's process pool has it.

    `poll` lets an executor with no thread of its own end its futures.
    """

    def submit(self, job: J_contra, /) -> Future[int]: ...

    def poll(self) -> None: ...

    def terminate_workers(self) -> None: ...

    def kill_workers(self) -> None: ...


def run_jobs(
    executor: Executor[J],
    needs: Mapping[J, Collection[J]],
    stopper: Stopper,
    is_usable: Callable[[J], bool] = lambda job: False,
    on_death: Callable[[J, str], None] = lambda job, reason: None,
    interval: float = 0.1,
) -> Generator[dict[J, int]]:
    """Submit each job once those that it `needs` have ended, and yield the exit codes of the latest to end.

    A job is SKIPPED if it needs one that has failed, unless that one `is_usable` all the same. This yields
    each `interval` even when none has ended, so that the caller can do other work. A stop cancels the jobs
    that wait, and has the running ones save. Closing the iterator early kills them. `on_death` is told of a
    job that could not report its own end.
    """
    ended: queue.SimpleQueue[Future[int]] = queue.SimpleQueue()
    pending: dict[Future[int], J] = {}
    order, lost = TopologicalSorter(needs), set[J]()
    order.prepare()
    places = {job: place for place, job in enumerate(needs)}

    def pass_on_stop() -> None:
        if stopper.reason:
            for future in list(pending):
                future.cancel()
            executor.terminate_workers()

    stopper.add_watch(pass_on_stop)  # The caller may be busy for long between two yields.
    try:
        while order.is_active():
            codes = {}
            for job in sorted(order.get_ready(), key=places.__getitem__):
                if stopper.reason or lost.intersection(needs[job]):
                    codes[job] = EXIT_STOPPED if stopper.reason else SKIPPED
                else:
                    pending[future := executor.submit(job)] = job
                    future.add_done_callback(ended.put)
            pass_on_stop()
            executor.poll()
            with suppress(queue.Empty):
                while True:
                    future = ended.get(block=not codes, timeout=interval)
                    job = pending.pop(future)
                    codes[job] = _exit_code(future, stopper, partial(on_death, job))
            lost |= {job for job, code in codes.items() if code and not is_usable(job)}
            order.done(*codes)
            yield codes
    finally:
        running = [future for future in pending if not future.cancel()]
        while wait(running, interval).not_done:
            executor.kill_workers()


def _exit_code(future: Future[int], stopper: Stopper, on_death: Callable[[str], None]) -> int:
    if future.cancelled():
        return EXIT_STOPPED
    try:
        return future.result()
    except (ChildFailed, OSError, EOFError) as error:
        if stopper.reason:  # A job that has nothing to save dies of the signal.
            return EXIT_STOPPED
        logging.getLogger("expcore").error("%s", error)
        on_death(str(error))
        return 1
