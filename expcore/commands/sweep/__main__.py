"""Runs one job of `expcore sweep`, in its own copy of the workspace."""

import sys
from functools import partial

from expcore.launch.local import start_fork_server
from expcore.pipeline import PRELOAD
from expcore.runs.log import show_on_console
from expcore.util.processes import exit_code

if __name__ == "__main__":
    start_fork_server(PRELOAD)  # The server imports torch while this process imports DVC.
    from expcore.commands.sweep.runner import run_trials

    show_on_console()
    _parent, _name, _job = sys.argv[1:]
    sys.exit(exit_code(partial(run_trials, int(_parent), _name, int(_job))))
