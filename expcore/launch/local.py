"""Provides the executor that runs each job in a fresh process on this machine."""

import atexit
import multiprocessing
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

import psutil

from expcore.errors import ChildFailed
from expcore.launch.process import environment_with
from expcore.util.processes import is_alive, kill_trees, when_gone
from expcore.util.secrets import safe_traceback

T = TypeVar("T")
Outcome = tuple[object, str | None]
"""A job's value, and the traceback of its error."""
Output = Callable[[object, str], None]

_start_method = "spawn"


def print_output(job: object, line: str) -> None:
    with suppress(OSError):
        sys.stderr.write(f"[{job}] {line}")
        sys.stderr.flush()


def start_fork_server(preload: str) -> None:
    """Start the server from which the workers are forked, on Linux. It imports the module `preload`.

    From now on, the workers and DVC's stages find `python` and `dvc` beside this Python.
    """
    global _start_method
    os.environ.update(environment_with())
    if sys.platform == "linux":
        multiprocessing.set_forkserver_preload([preload])
        with suppress(OSError):  # TMPDIR may be too long for the server's socket.
            forkserver.ensure_running()
            _start_method = "forkserver"


class LocalExecutor(Executor):
    """Runs jobs side by side, each in a process of its own.

    It differs from `ProcessPoolExecutor` in that a killed worker fails only its own future.
    """

    def __init__(self, cores: Sequence[Sequence[int]], output: Output = print_output) -> None:
        """Run one job at a time on each entry of `cores`. An empty entry allows every core.

        `output` gets the job with each line that it prints.
        """
        self._threads, self._output = ThreadPoolExecutor(len(cores)), output
        self._idle: queue.SimpleQueue[Sequence[int]] = queue.SimpleQueue()
        for share in cores:
            self._idle.put(share)
        self._workers: set[psutil.Process] = set()
        self._terminated: set[psutil.Process] = set()

    def submit(self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._threads.submit(self._run, job, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._threads.shutdown(wait, cancel_futures=cancel_futures)

    def poll(self) -> None:
        """Do nothing, since threads end the futures."""

    def terminate_workers(self) -> None:
        """Send SIGTERM once to each running worker. A run then saves and stops."""
        for worker in self._workers - self._terminated:
            self._terminated.add(worker)
            with suppress(psutil.Error):
                worker.terminate()

    def kill_workers(self) -> None:
        kill_trees(*list(self._workers))

    def _run(self, job: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        context: Any = multiprocessing.get_context(_start_method)
        (output, their_output), (result, their_result) = context.Pipe(False), context.Pipe(False)
        cores = self._idle.get()
        arguments = (os.getpid(), cores, their_output, their_result, job, args, kwargs)
        process: BaseProcess = context.Process(target=_work, args=arguments)
        try:
            with result:
                with their_output, their_result:
                    process.start()
                relay = threading.Thread(target=self._relay, args=(job, output), daemon=True)
                relay.start()
                outcome = self._receive(process, result)
            relay.join(1)  # A process that the job has left behind can keep the output open.
        finally:
            self._idle.put(cores)
        if outcome is None:
            process.join()
            code = process.exitcode or 0
            end = f"was killed by signal {-code}" if code < 0 else f"ended early, with exit code {code}"
            raise ChildFailed(f"The process of {job} {end}.")
        value, error = outcome
        if error is not None:
            raise ChildFailed(error)
        return cast(T, value)

    def _receive(self, process: BaseProcess, result: Connection) -> Outcome | None:
        """Wait for the worker's outcome, or for its death. Its exit code is lost if the server dies first."""
        with suppress(psutil.NoSuchProcess):
            self._workers.add(worker := psutil.Process(process.pid))
            while not result.poll(0.2) and is_alive(worker):
                pass
            self._workers.remove(worker)
        with suppress(EOFError):
            return result.recv() if result.poll() else None
        return None

    def _relay(self, job: object, output: Connection) -> None:
        with output, open(output.fileno(), encoding="utf-8", errors="replace", closefd=False) as lines:
            for line in lines:
                self._output(job, line)


def _work(
    parent: int,
    cores: Sequence[int],
    output: Connection,
    result: Connection,
    job: Callable[..., object],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """Call `job` in a worker, and send back its outcome."""
    if hasattr(os, "setsid"):
        os.setsid()  # Ctrl-C then reaches only the command, which decides how its workers stop.
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    with output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    multiprocessing.set_start_method(None, force=True)  # Data workers start as they do in a stage.
    when_gone(parent, lambda: os.kill(os.getpid(), signal.SIGTERM))
    try:
        outcome: Outcome = job(*args, **kwargs), None
    except Exception as error:
        outcome = None, safe_traceback(error)
    finally:
        atexit._run_exitfuncs()  # multiprocessing ends a worker without them.
    with suppress(OSError):
        result.send(outcome)
