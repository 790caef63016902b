"""One job of `expcore repro -j`: runs stages beside DVC, one after another, and relays their output."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil

from expcore.pipeline import forker
from expcore.pipeline.process import HOLD, environment_with, stage_command, stage_name


class Worker:
    """Keeps to `cores`, if any. With `threads`, it forks its stages from one import of torch."""

    def __init__(self, cores: list[int], threads: int | None) -> None:
        self._cores, self._threads = cores, threads
        self._process: subprocess.Popen[bytes] | None = None

    def warm_up(self) -> None:
        """Start to import torch, if it forks its stages."""
        if self._threads is not None and (self._process is None or self._process.poll() is not None):
            self._start([sys.executable, "-m", forker.__name__, str(self._threads)])

    def run(self, stage: str, seed: int) -> int:
        """Returns the exit code, which is 1 after a kill."""
        if self._threads is None:
            # With DVC_STAGE set, a stage stops when its parent dies.
            process = self._start(stage_command(stage, seed), DVC_STAGE=stage_name(stage, seed))
        else:
            self.warm_up()
            assert self._process is not None
            assert self._process.stdin is not None
            process = self._process
            with suppress(BrokenPipeError):  # its output then ends too
                os.write(self._process.stdin.fileno(), f"{stage} {seed}\n".encode())
        for line in process.stdout or ():
            text, ended, report = line.partition(forker.ENDED)
            if text:
                _relay(seed, text)
            if ended:
                code = int(report)
                break
        else:
            code = process.wait()
        return code if code >= 0 else 1

    def stop(self) -> None:
        """Ask the stage that is running to save and end."""
        for process in self._stages():
            with suppress(psutil.Error):
                process.terminate()

    def kill(self) -> None:
        for process in self._stages():
            with suppress(psutil.Error):
                process.kill()
        if self._process is not None:
            self._process.kill()

    def _stages(self) -> list[psutil.Process]:
        if (started := self._process) is not None and started.poll() is None:
            with suppress(psutil.Error):
                process = psutil.Process(started.pid)
                return [process] if self._threads is None else process.children()
        return []

    def _start(self, command: list[str], **env: str) -> subprocess.Popen[bytes]:
        self._process = process = subprocess.Popen(
            command,
            env=environment_with(**{HOLD: "1"}, **env),
            stdin=subprocess.DEVNULL if self._threads is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        if self._cores and hasattr(os, "sched_setaffinity"):
            with suppress(OSError):
                os.sched_setaffinity(process.pid, self._cores)
        return process


def _relay(seed: int, text: bytes) -> None:
    with suppress(OSError):
        sys.stderr.write(f"[seed {seed}] {text.decode(errors='replace').removesuffix(chr(10))}\n")
        sys.stderr.flush()
