"""Times summarize at two sizes, and the ranking of 200 experiments: python -m benchmarks.results_scale"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.results.fakes import CONFIG, commit, new_repository, save_experiment, write_results

SEEDS = 30
SUMMARIZE = f"""
import pathlib, resource
from expcore.results.summarize import summarize
summarize(pathlib.Path(), range({SEEDS}))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""
RANK = "from expcore.cli.main import main; main()"


def timed(root: Path, *args: str) -> tuple[float, str]:
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", *args], cwd=root, text=True)
    return time.perf_counter() - began, output.strip()


def summarize_at(root: Path, steps: int) -> None:
    write_results(root, [0.9] * SEEDS)
    rng = np.random.default_rng(0)
    for seed in range(SEEDS):
        with (root / f"runs/train/{seed}/history.csv").open("w") as file:
            file.write("step,epoch,train/loss,lr,grad_norm,val/loss\n")
            for step in range(1, steps + 1):
                loss, lr, norm = rng.random(3).tolist()
                file.write(f"{step},{step // 500},{loss},{lr},{norm},{'' if step % 500 else loss}\n")
    seconds, megabytes = timed(root, SUMMARIZE)
    print(f"summarize, {SEEDS} seeds of {steps:,} steps: {seconds:.1f} s, {megabytes} MB")


def rank(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    write_results(root, rng.random(5).tolist())
    commit(root)
    for index in range(count):
        write_results(root, rng.random(5).tolist(), config={**CONFIG, "lr": index})
        save_experiment(root, f"run-{index}")
    seconds = sorted(timed(root, RANK, "compare")[0] for _ in range(5))
    print(f"expcore compare, {count} experiments: {seconds[2]:.2f} s (median of 5)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for steps in (10_000, 100_000):
            summarize_at(Path(folder, str(steps)), steps)
        rank(new_repository(Path(folder)), 200)
