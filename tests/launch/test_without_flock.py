"""Training where the file system has no flock, as on some Lustre mounts."""

import errno
import fcntl

import pytest

from expcore import UserError
from expcore.util.locks import supports_flock


def test_several_processes_are_refused_before_any_step(tiny, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    tiny.set({"train.processes": 2})
    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.raises(UserError, match=r"without flock, which torchrun needs\. Set EXPCORE_STATE_DIR"):
        tiny.stages()
    assert not list(tiny.root.rglob("history.csv"))


def test_looking_for_flock_leaves_no_file(tmp_path):
    assert supports_flock(tmp_path)
    assert not list(tmp_path.iterdir())
