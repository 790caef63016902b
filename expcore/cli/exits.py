"""Runs a Typer app, and ends the process in the way that fits what happened."""

import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress

import typer

from expcore.errors import EXIT_MISTAKE, EXIT_STOPPED, ChildFailed, Stopped, UserError
from expcore.runs.log import show_on_console
from expcore.util.secrets import redact, safe_traceback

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
        app()
    except Stopped as stop:
        _exit(f"{stop} Run the same command to continue.", EXIT_STOPPED)
    except UserError as error:
        _exit(f"ERROR: {error}", EXIT_MISTAKE)
    except ChildFailed as error:
        _exit(str(error), 1)
    except Exception as error:
        _exit(safe_traceback(error), 1)
    except SystemExit as end:
        if end.code == _INTERRUPTED:
            os._exit(_INTERRUPTED)  # This does not wait for a checkpoint that is being written.
        raise
    finally:
        gc.freeze()  # This skips the last collection, which takes half a second with torch loaded.


def _exit(message: str, code: int) -> None:
    with suppress(OSError):
        print(redact(message).rstrip(), file=sys.stderr, flush=True)
    sys.exit(code)
