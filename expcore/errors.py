"""Defines the errors that end a command on purpose, and helps to word their messages."""

from collections.abc import Iterable
from difflib import get_close_matches

EXIT_MISTAKE = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL: run the command again


class UserError(Exception):
    """The user made a mistake and can fix it. Commands print the message alone, and exit with 2."""


class ChildFailed(Exception):
    """Another process hit a bug. The message is its traceback, and commands exit with 1."""


class Stopped(SystemExit):
    """A run saved its state and stopped early. Uncaught, it ends the process with 75."""

    def __init__(self, message: str) -> None:
        super().__init__(EXIT_STOPPED)
        self.message = message

    def __str__(self) -> str:
        return self.message


def closest(name: object, known: Iterable[object], cutoff: float = 0.6) -> str | None:
    """Return the known name most like `name`, or None if no similarity reaches `cutoff`."""
    matches = get_close_matches(str(name), [str(option) for option in known], n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggestion(name: object, known: Iterable[object]) -> str:
    """Return a sentence, after a space, that offers the closest known name or else lists them all."""
    names = list(known)
    if (match := closest(name, names)) is not None:
        return f" Did you mean {match!r}?"
    return f" Choose from: {listing(names, 20)}." if names else ""


def listing(names: Iterable[object], most: int = 5) -> str:
    shown = [str(name) for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more
