"""Reads batches in worker processes, which end with their parent and share no file position with it."""

import multiprocessing
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from expcore.errors import ChildFailed
from expcore.util.executed import ExecutionWatch, continue_watch, current_watch
from expcore.util.processes import when_gone

_CAUSES = {
    "SIGKILL": "The machine or the job probably ran out of memory. Lower runtime.workers, or ask for more.",
    "SIGBUS": "The shared memory in /dev/shm is probably full. Lower runtime.workers, or enlarge it.",
}
_CRASH = "The dataset's code probably crashed. Set runtime.workers to 0 to see where."


class _Jobs:
    """A sampler whose jobs can be replaced, so that one loader's workers serve several passes."""

    jobs: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.jobs)


class Workers:
    """Worker processes that compute `finish(reader[job])`. They start with the first job."""

    def __init__(self, reader: Any, count: int, finish: Callable[[Any], Any], *, pin: bool) -> None:
        self.dataset, self._jobs = reader.dataset, _Jobs()
        self._processes: set[BaseProcess] = set()
        self._loader: DataLoader[Any] | None = None
        self._make_loader = partial(
            DataLoader,
            reader,
            batch_size=None,
            sampler=self._jobs,
            num_workers=count,
            collate_fn=finish,
            pin_memory=pin,
            worker_init_fn=partial(_start_worker, current_watch()),
            generator=torch.Generator(),  # Without this, the loader would use up the step's random numbers.
        )

    def read(self, jobs: Iterable[Any], *, persistent: bool = True) -> Generator[Any]:
        """Yield the result of each job.

        Unless they are needed again, workers should not be `persistent`: an older torch keeps each such
        worker that pins, with its open files, until the exit.
        """
        if self._loader is None:
            self._loader = self._make_loader(persistent_workers=persistent)
        others, self._jobs.jobs = set(multiprocessing.active_children()), jobs
        batches = iter(self._loader)
        self._processes |= set(multiprocessing.active_children()) - others
        try:
            with _explaining_deaths(self._processes):
                yield from batches
        finally:
            del batches

    def read_once(self, jobs: Iterable[Any]) -> Generator[Any]:
        """Yield the result of each job, and end the workers when the generator is closed."""
        with closing(self):
            yield from self.read(jobs, persistent=False)

    def close(self) -> None:
        self._loader = None
        while self._processes:  # A worker stuck in an example ignores the loader's SIGTERM.
            worker = self._processes.pop()
            worker.kill()
            worker.join()


class KeptWorkers:
    """Keeps the workers of one dataset for its next pass, where each must import torch to start.

    A fork is quick, and sees any change that training has made to the dataset, so forked ones are not kept.
    """

    def __init__(self) -> None:
        self._kept: Workers | None = None

    def read(self, fresh: Workers, jobs: Iterable[Any]) -> Generator[Any]:
        if multiprocessing.get_start_method() == "fork":
            return fresh.read_once(jobs)
        if self._kept is None or self._kept.dataset is not fresh.dataset:
            self.close()
            self._kept = fresh
        return self._kept.read(jobs)

    def close(self) -> None:
        if self._kept is not None:
            self._kept.close()
            self._kept = None


@contextmanager
def _explaining_deaths(workers: Iterable[BaseProcess]) -> Iterator[None]:
    """Turn a worker's death into a short message. torch raises it from the loader or a signal handler."""
    number = getattr(signal, "SIGCHLD", None)
    torch_handler = signal.getsignal(number) if number else None

    def handler(*args: Any) -> None:
        assert callable(torch_handler)
        try:
            torch_handler(*args)
        except RuntimeError:
            _require_alive(workers)
            raise

    with ExitStack() as stack:
        if number and callable(torch_handler) and threading.current_thread() is threading.main_thread():
            signal.signal(number, handler)
            stack.callback(signal.signal, number, torch_handler)
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError | EOFError):  # A dying worker's pipe breaks before it has ended.
                for worker in workers:
                    worker.join(0.2)
            _require_alive(workers)
            raise


def _require_alive(workers: Iterable[BaseProcess]) -> None:
    for worker in workers:
        if (code := worker.exitcode or 0) < 0:
            name = signal.Signals(-code).name
            raise ChildFailed(
                f"ERROR: A data worker was ended by {name}. {_CAUSES.get(name, _CRASH)} "
                "The same command continues from the last checkpoint."
            ) from None


def _start_worker(watch: ExecutionWatch | None, _: int) -> None:
    continue_watch(watch)
    # A signal to the whole process group must leave the workers alive while the step finishes.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    if sys.platform == "linux":  # Elsewhere a worker is a new program, which inherits no open file.
        _reopen_files()
    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None
    when_gone(parent.pid, partial(os._exit, 1))


def _reopen_files() -> None:
    """Reopen each inherited file for reading, since forked workers would share its position."""
    import fcntl

    for descriptor in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        with suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_for_output = descriptor <= 2 or flags & (os.O_WRONLY | os.O_APPEND)
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and not is_for_output:
                own = os.open(f"/proc/self/fd/{descriptor}", flags & os.O_ACCMODE)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
                os.close(own)
