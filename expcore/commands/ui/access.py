"""Keeps the live page's port and token from one start to the next, and tells who has connected."""

import json
import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from expcore.errors import UserError
from expcore.util.atomic import keep_out_of_git

_USER = os.getuid() if hasattr(os, "getuid") else None


class Address(NamedTuple):
    port: int
    token: str


def saved_address(folder: Path) -> Address:
    """Return the last start's address, or a new one. A file that is open to others is not trusted."""
    with suppress(OSError, ValueError, KeyError, TypeError), _file(folder).open("rb") as file:
        status = os.fstat(file.fileno())
        if _USER is None or (status.st_uid == _USER and not status.st_mode & 0o077):
            saved = json.load(file)
            if 0 < saved["port"] < 2**16 and len(saved["token"]) >= 32:
                return Address(int(saved["port"]), str(saved["token"]))
    # Systems hand out the ports above this range to any program.
    return Address(20_000 + secrets.randbelow(12_000), secrets.token_urlsafe(24))


def save_address(folder: Path, address: Address) -> None:
    """Save it for this user alone, if the folder is writable and its file system can keep others out."""
    with suppress(OSError, UserError):
        _file(keep_out_of_git(folder)).unlink(missing_ok=True)
        with os.fdopen(os.open(_file(folder), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            if _USER is None or not os.fstat(file.fileno()).st_mode & 0o077:
                json.dump({"format": 1, **address._asdict()}, file)


def is_another_user(connection: socket.socket) -> bool:
    """Tell whether Linux knows the other end as another user's.

    While the page is down, someone may listen on its port, and so get the token from a saved link. root can
    read the token anyway, and a page that root serves, as in a container, is for a user with another id.
    """
    return bool(_USER) and peer_user(connection) not in (_USER, 0, None)


def peer_user(connection: socket.socket) -> int | None:
    """Return the user id of the other end of a connection over loopback, if the system tells."""
    theirs, ours = (f":{port:04X}" for _, port in (connection.getpeername(), connection.getsockname()))
    users = []
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            lines = [
                line.split() for line in Path("/proc/net", table).read_text().splitlines() if theirs in line
            ]
            users += [int(line[7]) for line in lines if line[1].endswith(theirs) and line[2].endswith(ours)]
    return max(users, default=None)  # A connection that has been closed counts as root's.


def _file(folder: Path) -> Path:
    return folder / f"ui-{_USER or 0}.json"
