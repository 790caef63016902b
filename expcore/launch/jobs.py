"""Starts the workers of `expcore repro` and of a sweep, on Linux from a server that has imported torch."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from subprocess import DEVNULL, PIPE, STDOUT
from typing import Any

import psutil

from expcore.launch import worker
from expcore.launch.process import keep_to_cores
from expcore.plan.project import Project
from expcore.plan.run_id import RunId, Stage

Relay = Callable[[RunId, Iterable[bytes]], None]

FIXED_AT_IMPORT = ("threads", "device", "portable")
"""NumPy fixes its threads and kernels by these keys of `train`, as the server imports it."""


def forked_variants(project: Project) -> set[str]:
    """List the configurations that the server suits. Under `threads: auto`, the count varies by attempt."""
    if sys.platform != "linux" or project.params.train.threads == "auto":
        return set()

    def fixed(each: Project) -> list[object]:
        return [getattr(each.params.train, key) for key in FIXED_AT_IMPORT]

    return {each.variant for each in project.configurations if fixed(each) == fixed(project)}


def start_fork_server() -> None:
    """Have it import torch now, while DVC finds out what is stale."""
    from multiprocessing import forkserver

    multiprocessing.set_forkserver_preload(["expcore.launch.preload"])
    with suppress(OSError):
        forkserver.ensure_running()


class JobSlot:
    """Runs one worker after another on its `cores`, if it has any."""

    def __init__(self, cores: list[int], forked: Container[str], relay: Relay) -> None:
        """Only the runs of the `forked` variants come from the fork server. `relay` gets their output."""
        self.variables: dict[str, str] = {}
        """The workers that start from now on get these in their environment."""
        self._cores, self._forked, self._relay = cores, forked, relay
        self._process: psutil.Process | None = None

    def run(self, stage: Stage, run: RunId) -> int:
        """Return the worker's exit code, which is 1 after a kill."""
        code = None
        if run.variant in self._forked:
            with suppress(OSError, EOFError, psutil.Error):  # The server may be gone, or the worker declines.
                code = self._run_forked(stage, run)
        return self._run_new(stage, run) if code is None else code

    def signal(self, *, kill: bool) -> None:
        if process := self._process:
            with suppress(psutil.Error):
                (process.kill if kill else process.terminate)()

    def _run_forked(self, stage: Stage, run: RunId) -> int:
        context = multiprocessing.get_context("forkserver")
        (output, their_output), (report, their_report) = context.Pipe(False), context.Pipe(False)
        arguments = (os.getpid(), stage, run, self.variables, their_output, their_report)
        process = context.Process(target=worker.work_forked, args=arguments)
        with output, report:
            with their_output, their_report:
                process.start()
            self._process = psutil.Process(process.pid)
            keep_to_cores(self._process.pid, self._cores)
            report.recv()
            with os.fdopen(output.fileno(), "rb", closefd=False) as lines:
                self._relay(run, lines)
            # The server's own report of the exit code would be lost if the server died first.
            with suppress(EOFError):
                return int(report.recv())
        return 1

    def _run_new(self, stage: Stage, run: RunId) -> int:
        command = [sys.executable, "-m", worker.__name__, str(os.getpid()), stage.name, str(run)]
        env = worker.worker_environment(stage, run) | self.variables
        streams: dict[str, Any] = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT}
        with psutil.Popen(command, env=env, start_new_session=True, **streams) as process:
            self._process = process
            keep_to_cores(process.pid, self._cores)
            self._relay(run, process.stdout or ())
            code = process.wait() or 0
        return code if code >= 0 else 1
