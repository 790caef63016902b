"""`make test-cpus`: runs the pipeline on this CPU and on emulated Intel and AMD ones, and compares the bytes.

It needs qemu-x86_64, from the package qemu-user. The runs without `train.portable` must differ, or the
emulation would prove nothing.
"""

import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.harness import Workspace

CPUS = ("Haswell", "EPYC-Rome")
STAGES = """
from expcore.pipeline.evaluate import evaluate_seed
from expcore.pipeline.prepare import prepare_run
from expcore.plan.project import Project
from expcore.pipeline.train import train_seed

prepare_run()
for run in (run for each in Project.here().configurations for run in each.runs):
    train_seed(run.seed, run.variant)
    evaluate_seed(run.seed, run.variant)
from expcore.pipeline.summarize import summarize_seeds  # It imports NumPy, so it must come later.
summarize_seeds()
"""
MIXED = '''
import math

import numpy as np
import torch
from torch import nn

from expcore import Data


class Rows:
    """Its examples go through NumPy's own kernels, its BLAS and the C maths library."""

    def __len__(self):
        return 64

    def __getitem__(self, index):
        noise = np.random.normal(size=(8, 8)).astype(np.float32)
        mixed = np.tanh(noise @ noise.T) + np.exp(np.sin(noise)) + np.log1p(np.abs(noise)) ** 1.5
        return torch.from_numpy(mixed * math.exp(math.sin(index))), index % 10


def data(path):
    return Data(Rows(), Rows())


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(8, 32, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
        self.head = nn.Linear(32, 10)

    def forward(self, rows):
        return self.head(self.attention(self.recurrent(rows)[0]).mean(1))
'''


def outcome(folder: Path, cpu: str | None, portable: bool) -> dict[str, bytes]:
    mixed = {"data": {"target": "project.mixed.data"}, "model": {"target": "project.mixed.Network"}}
    train = {"train.portable": portable, "train.device": "cpu", "train.epochs": None, "train.steps": 6}
    small = {"seeds": [0, 1], "data.params.val": 0.04, "data.params.test": 0.04, "variants": {"mixed": mixed}}
    space = Workspace.create(folder / f"{cpu}-{portable}", train | small)
    space.write("project/mixed.py", MIXED)
    space.run(*(["qemu-x86_64", "-cpu", cpu] if cpu else []), sys.executable, "-c", STAGES)
    return space.outcome()


def main() -> None:
    if not shutil.which("qemu-x86_64"):
        sys.exit("There is no qemu-x86_64 on PATH. Install qemu-user.")
    cases = [(None, True), (None, False), *((cpu, True) for cpu in CPUS), (CPUS[-1], False)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        found = dict(zip(cases, pool.map(lambda case: outcome(Path(scratch), *case), cases), strict=True))
    failed = False
    for cpu, portable in cases[2:]:
        native, emulated = found[None, portable], found[cpu, portable]
        differing = [name for name in native | emulated if native.get(name) != emulated.get(name)]
        print(
            f"{cpu}, portable {portable}: {len(differing)} of {len(native)} files differ",
            *differing[: 5 * portable],
        )
        failed |= (
            bool(differing) if portable else not any(name.endswith(".safetensors") for name in differing)
        )
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
