"""Imports torch once, then forks each stage that its input names. Linux only.

It runs no tensor operation, no code of the project and nothing on a GPU, so a fork starts from what a
new process would have after its imports.
"""

import os
import runpy
import select
import signal
import sys
import warnings
from pathlib import Path

from expcore.pipeline.process import import_torch, stage_command, stage_name

ENDED = b"\0stage ended: "
"""Follows a stage's output, with its exit code."""


def _serve(threads: int) -> None:
    import_torch(threads)
    for line in sys.stdin:
        stage, seed = line.split()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # torch's and NumPy's idle pools allow a fork
            child = os.fork()
        if child == 0:
            _become(stage, int(seed))
            return
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if select.select([sys.stdin], [], [], 0.02)[0]:  # its end, so `expcore repro` was killed
                os.kill(child, signal.SIGTERM)
                return
        os.write(1, b"%s%d\n" % (ENDED, os.waitstatus_to_exitcode(ended[1])))


def _become(stage: str, seed: int) -> None:
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    os.environ["DVC_STAGE"] = stage_name(stage, seed)
    sys.orig_argv = stage_command(stage, seed)
    module, *sys.argv[1:] = sys.orig_argv[2:]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
