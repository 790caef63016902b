"""The local executor, with plain functions as its jobs."""

import os
import signal
import subprocess

import psutil
import pytest

from expcore.errors import ChildFailed
from expcore.launch.local import LocalExecutor


@pytest.fixture
def executor():
    with LocalExecutor([[]]) as executor:
        yield executor


def test_a_result_may_be_larger_than_a_pipe(executor):
    assert executor.submit(bytes, 10**6).result(60) == bytes(10**6)


def test_a_killed_worker_fails_only_its_own_job(executor):
    killed, later = executor.submit(signal.raise_signal, signal.SIGKILL), executor.submit(os.getpid)
    with pytest.raises(ChildFailed, match="killed by signal 9"):
        killed.result(60)
    assert later.result(60) != os.getpid()


def test_a_jobs_error_keeps_its_traceback(executor):
    with pytest.raises(ChildFailed, match="ValueError: invalid literal"):
        executor.submit(int, "x").result(60)


def test_a_process_that_a_job_leaves_behind_does_not_delay_it(executor, tmp_path):
    future = executor.submit(subprocess.call, "sleep 600 & echo $! > pid", shell=True, cwd=tmp_path)
    assert future.result(60) == 0
    psutil.Process(int((tmp_path / "pid").read_text())).kill()
