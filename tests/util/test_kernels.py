import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

SCORE = """
import psutil
from expcore.launch.process import import_torch
import_torch(1)
import torch
from torch.utils.data import TensorDataset
from expcore import Data, Task
from expcore.data.loader import LoaderOptions
from expcore.evaluation.scoring import Scorer
from expcore.util.ranks import Ranks

class Pinning(Task):
    '''It holds on to a block above each activation, too large to lie in the gap of an earlier one.'''
    def evaluate(self, batch):
        size = 2**24 + len(pins) * 2**16
        activation = torch.ones(size, dtype=torch.uint8)
        pins.append(torch.empty(size, dtype=torch.uint8))
        resident.append(psutil.Process().memory_info().rss)
        return {"loss": activation[:1].float()}

pins, resident, task = [], [], Pinning()
task.data = Data(())
scorer = Scorer(task, 0, 1, "fp32", LoaderOptions(torch.device("cpu")), Ranks())
scorer.score("val", TensorDataset(torch.zeros(50)))
print((max(resident) - resident[0]) // 2**20)
"""


def test_scoring_does_not_grow_by_an_activation_for_each_batch():
    grown_mb = int(subprocess.check_output([sys.executable, "-c", SCORE]))
    assert grown_mb < 300  # The activations come to 860 MB.
