"""Watches and kills processes, and turns errors into exit codes."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from expcore.errors import EXIT_MISTAKE, EXIT_STOPPED, ChildFailed, Stopped, UserError
from expcore.util.secrets import redact, safe_traceback


class Reported(Exception):
    """A failure that another process has already reported. Only its exit code is left to pass on."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


def exit_code(work: Callable[[], object]) -> int:
    """Call `work`, print the error that ends it, and return the exit code for that error, or 0."""
    try:
        work()
        return 0
    except Reported as failure:
        return failure.code
    except Stopped as stop:
        message, code = f"{stop} Run the same command to continue.", EXIT_STOPPED
    except UserError as error:
        message, code = f"ERROR: {error}", EXIT_MISTAKE
    except ChildFailed as error:
        message, code = str(error), 1
    except Exception as error:
        message, code = safe_traceback(error), 1
    with suppress(OSError):
        print(redact(message).rstrip(), file=sys.stderr, flush=True)
    return code


def require_success(code: int, name: str) -> None:
    """Raise unless the exit code of the child process `name` is 0. A negative code is a signal."""
    if code < 0:
        raise ChildFailed(f"{name} was killed by signal {-code}.")
    if code:
        raise Reported(code)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def when_gone(pid: int, action: Callable[[], object]) -> None:
    """Call `action` on a background thread once the process `pid` has ended."""

    def follow(process: psutil.Process) -> None:
        while is_alive(process):
            time.sleep(0.2)
        action()

    try:
        threading.Thread(target=follow, args=(psutil.Process(pid),), daemon=True).start()
    except psutil.NoSuchProcess:
        action()


def kill_trees(*processes: psutil.Process) -> None:
    """Send SIGKILL to these processes and to all of their descendants."""
    family = list(processes)
    for process in processes:
        with suppress(psutil.Error):
            family += process.children(recursive=True)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
