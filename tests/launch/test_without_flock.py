"""Training where the file system has no flock, as on some Lustre mounts."""

import errno
import fcntl

import pytest

from expcore import UserError


def test_several_processes_are_refused_before_any_step(tiny, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    tiny.set({"train.processes": 2})
    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.raises(UserError, match=r"without flock, which torchrun needs\. Set EXPCORE_STATE_DIR"):
        tiny.stages()
    assert not list(tiny.root.rglob("history.csv"))
