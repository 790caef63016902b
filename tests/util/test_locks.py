import errno
import fcntl
import os
import time

from expcore.util import locks


def test_without_flock_a_lock_holds_while_its_owner_lives_and_no_longer(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.6)
    path, marker = tmp_path / "run.lock", tmp_path / "run.lock.lease"
    lock = locks.try_lock(path)
    assert locks.try_lock(path, 1.0) is None
    left = marker.read_bytes()  # It names a process that lives, as one on another machine may seem to.
    lock.release()
    assert not locks.is_locked(path)
    marker.write_bytes(left)
    os.utime(marker, (time.time() - 60,) * 2)
    assert not locks.is_locked(path)


def test_looking_for_flock_leaves_no_file(tmp_path):
    assert locks.supports_flock(tmp_path)
    assert not list(tmp_path.iterdir())
