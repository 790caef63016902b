"""Reads data in worker processes, which end with their parent and share no file position with it."""

import io
import multiprocessing
import os
import pickle
import signal
import stat
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from expcore.errors import ChildFailed, UserError
from expcore.util.executed import ExecutionWatch, continue_watch, current_watch
from expcore.util.processes import when_gone
from expcore.util.secrets import safe_traceback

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
        _kill(self._processes)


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


class IteratorWorkers:
    """Advances several iterators in `count` worker processes, each `ahead` items before it is asked.

    An iterator stays in one worker, or with no workers in this process. These are not a DataLoader's
    workers, in which a stream would see `get_worker_info` and split itself by their number.
    """

    def __init__(self, makers: Sequence[Callable[[], Iterator[Any]]], count: int, ahead: int) -> None:
        count = min(count, len(makers))
        self._own = [] if count else [make() for make in makers]
        self._ready = [deque[Any]() for _ in makers]
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []
        try:
            for worker in range(count):
                ours, theirs = multiprocessing.Pipe()
                self._pipes.append(ours)
                arguments = theirs, dict(list(enumerate(makers))[worker::count]), ahead, current_watch()
                process = multiprocessing.Process(target=_advance, args=arguments, daemon=True)
                with theirs:
                    process.start()
                self._processes.append(process)
        except BaseException:
            self.close()
            raise

    def next_of(self, index: int) -> Any:
        """Return the next item of an iterator, or None at its end."""
        if self._own:
            return next(self._own[index], None)
        pipe = self._pipes[index % len(self._pipes)]
        try:
            while not self._ready[index]:
                source, item = pickle.loads(pipe.recv_bytes())
                self._ready[source].append(item)
            pipe.send(index)
        except (EOFError, ConnectionError):
            self._processes[index % len(self._pipes)].join(5)
            _require_alive(self._processes)
            raise ChildFailed(f"ERROR: A data worker has ended early. {_CRASH}") from None
        if isinstance(item := self._ready[index].popleft(), Exception):
            raise item
        return item

    def close(self) -> None:
        self._own = []
        _kill(self._processes)
        while self._pipes:
            self._pipes.pop().close()


@contextmanager
def one_thread() -> Iterator[None]:
    """Give torch one thread, as in a worker. The count changes the last bits of an augmentation's sums."""
    if (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def _kill(workers: set[BaseProcess] | list[BaseProcess]) -> None:
    """Kill and forget the workers, which ignore SIGTERM."""
    while workers:
        worker = workers.pop()
        worker.kill()
        worker.join()


def _advance(
    pipe: Connection,
    makers: Mapping[int, Callable[[], Iterator[Any]]],
    ahead: int,
    watch: ExecutionWatch | None,
) -> None:
    """Send `ahead` items of each iterator, and then one more of whichever the parent names."""
    _start_worker(watch, 0)
    torch.set_num_threads(1)
    iterators, first = {index: make() for index, make in makers.items()}, deque(list(makers) * ahead)
    sender = ThreadPoolExecutor(1)  # A full pipe must not hold up the next item.
    with suppress(EOFError, ConnectionError):
        while True:
            index, message = first.popleft() if first else pipe.recv(), io.BytesIO()
            try:
                _ExamplePickler(message, pickle.HIGHEST_PROTOCOL).dump((index, next(iterators[index], None)))
            except Exception as error:
                failure = ChildFailed(f"A data worker failed:\n{safe_traceback(error)}")
                sent = UserError(str(error)) if isinstance(error, UserError) else failure
                message = io.BytesIO(pickle.dumps((index, sent)))
            sender.submit(pipe.send_bytes, message.getvalue())
    os._exit(0)


class _ExamplePickler(pickle.Pickler):
    """Pickles a tensor without the storage that it is a view of, and an array with its order in memory."""

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is np.ndarray and not thing.flags.forc:  # A layout can change the last bits.
            axes = np.argsort([-abs(stride) for stride in thing.strides], kind="stable")
            return np.transpose, (np.ascontiguousarray(thing.transpose(axes)), np.argsort(axes).tolist())
        if type(thing) is not torch.Tensor or thing.layout != torch.strided:
            return NotImplemented
        with suppress(TypeError, RuntimeError):  # NumPy is several times quicker, but lacks some dtypes.
            if thing.is_contiguous() and thing.numel():
                return torch.from_numpy, (thing.numpy(),)
        return thing.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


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
