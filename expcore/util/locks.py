"""Takes file locks, which do not outlast their process."""

import errno
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from expcore.util.atomic import writing

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LEASE_SECONDS = 30.0


def try_lock(path: Path, seconds: float = 0) -> BaseFileLock | None:
    """Acquire and return the lock, or return None if another process still has it after `seconds`."""
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return _acquire(path, seconds)
        except Timeout:
            return None


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """Wait for the lock without a time limit, and release it after the block."""
    lock = try_lock(path, -1)
    assert lock is not None
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    if not (path.exists() or _lease_file(path).exists()):
        return False
    if (lock := try_lock(path)) is not None:
        lock.release()
    return lock is None


def supports_flock(folder: Path) -> bool:
    """Tell whether the folder's file system has flock. Some Lustre and NFS mounts do not."""
    with writing(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
        lock = _acquire(Path(scratch) / "probe", 0)
        lock.release()
    return not isinstance(lock, SoftFileLease)


def _acquire(path: Path, seconds: float) -> BaseFileLock:
    """Lock with flock, or with a lease where the file system has no flock.

    A lease ends soon after its owner stops renewing it. A plain marker would outlive a kill on another host.
    """
    lock: BaseFileLock = FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=seconds)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        marker, beat = _lease_file(path), _LEASE_SECONDS / 6
        lock = SoftFileLease(
            marker, lease_duration=_LEASE_SECONDS, heartbeat_interval=beat, thread_local=False
        )
        # Clocks differ between machines, so a lease that looks old is still watched for its whole length.
        with suppress(FileNotFoundError):
            if seconds >= 0 and time.time() - marker.stat().st_mtime > 2 * beat:
                seconds += _LEASE_SECONDS + 2 * beat
        lock.acquire(timeout=seconds)
    return lock


def _lease_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")
