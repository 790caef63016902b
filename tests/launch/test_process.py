import os
import platform
import subprocess
import sys

import pytest

from expcore.runs.stopping import Stopper

REUSE = """
import resource
from expcore.launch.process import import_torch
import_torch(1)
import torch
def faults_of_a_step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [torch.ones(2**20) for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
print(sum([faults_of_a_step() for _ in range(40)][20:]))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_step_reuses_the_memory_of_the_last_unless_the_user_tunes_malloc():
    def faults(**settings):
        env = {
            name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))
        }
        return int(subprocess.check_output([sys.executable, "-c", REUSE], env=env | settings))

    assert faults() < faults(MALLOC_TRIM_THRESHOLD_="131072") / 10


def test_a_stopper_passes_on_an_earlier_or_a_later_request_once():
    early, late, told = Stopper(), Stopper(), []
    early.request("first")
    with early.passing_on(told.append), late.passing_on(told.append):
        for stopper in (early, late, late):
            stopper.request("second")
    assert told == ["first", "second"]
