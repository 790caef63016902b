"""Reports which environment variables are read, and by which file. Python has no audit event for that."""

import os
import sys
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

_PLAIN: Any = type(os.environ)
_GO_BETWEENS = ("os", "collections.abc", "posixpath", "ntpath")
_OF_THE_MACHINE = (
    *("HOME", "USER", "LOGNAME", "HOSTNAME", "PATH", "PWD", "SHELL", "TERM", "DISPLAY", "TMPDIR", "CI"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_*", "TORCHELASTIC_*", "NCCL_*"),
    *("*_VISIBLE_DEVICES", "*_NUM_THREADS", "SLURM_*", "DVC_*", "EXPCORE_*", "XDG_*", "PYTHON*"),
)


def describes_machine(name: str) -> bool:
    """Tell whether a variable says where a run ran. Such a one differs between runs that are alike."""
    return any(fnmatchcase(name, pattern) for pattern in _OF_THE_MACHINE)


def report_reads(listener: Callable[[str, str], None] | None) -> None:
    """Call `listener` with the variable's name and the reader's file at each read. None ends that."""
    if listener is None:
        os.environ.__class__ = _PLAIN
        return
    report, listed = listener, dict[str, str]()

    class Reporting(_PLAIN):  # type: ignore[misc]
        def __iter__(self) -> Iterator[str]:
            for name in super().__iter__():
                listed[name] = name
                yield name

        def __getitem__(self, name: str) -> Any:
            # A copy of the environment looks up the very strings that it has just listed.
            if isinstance(name, str) and listed.get(name) is not name:
                frame = sys._getframe(1)
                while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
                    frame = frame.f_back
                report(name, frame.f_code.co_filename)
            return super().__getitem__(name)

    os.environ.__class__ = Reporting
