"""Runs a Typer app, and ends the process in the way that fits what happened."""

import gc
import os
import sys
from collections.abc import Callable

import typer

from expcore.runs.log import show_on_console
from expcore.util.processes import exit_code

_INTERRUPTED = 130


def new_app(**options: object) -> typer.Typer:
    # Help and tracebacks are plain, since the decorated ones are slow to import and show local variables.
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **options)  # type: ignore[arg-type]


def run(command: Callable[..., None]) -> None:
    """Run a Typer app, or a function as an app's only command."""
    app = command
    if not isinstance(app, typer.Typer):
        app = new_app()
        app.command()(command)
    show_on_console()
    try:
        if code := exit_code(app):
            sys.exit(code)
    except SystemExit as end:
        if end.code == _INTERRUPTED:
            os._exit(_INTERRUPTED)  # This does not wait for a checkpoint that is being written.
        raise
    finally:
        gc.freeze()  # This skips the last collection, which takes half a second with torch loaded.
