"""The time of a step and the peak memory, in the real train-wrapper and in the peers."""

import re
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measuring import PEERS, Cost, cost, interleaved, ratio, show, target
from benchmarks.workloads import BATCH_SIZES
from tests.harness import REPOSITORY, Workspace


class Bench:
    def __init__(self, folder: Path) -> None:
        self.space = Workspace.create(folder / "project")
        self.space.write("project/workloads.py", (REPOSITORY / "benchmarks/workloads.py").read_text())

    def expcore(self, work: str, steps: int, layout: str = "contiguous", portable: bool = False) -> Cost:
        train = {"steps": steps, "batch_size": BATCH_SIZES[work], "monitor": None, "device": "cpu"}
        changes: dict[str, Any] = {
            "data": {"path": "data/README.md", "target": "project.workloads.data", "params": {"work": work}},
            "model": {"target": "project.workloads.network", "params": {"work": work}},
            "optimizer": {"target": "torch.optim.Adam"},
            "train": {**train, "memory_format": layout, "portable": portable},
            "runtime.checkpoint_seconds": 1,  # the default would take none in so short a run
        }
        self.space.set(changes)
        shutil.rmtree(self.space / ".expcore", ignore_errors=True)
        cost(self.space, "python", "-m", "stages.prepare_run")
        return cost(self.space, "python", "-m", "stages.train_wrapper", "--seed", "0", BENCH_STEPS=str(steps))

    def peer(self, name: str, work: str, steps: int) -> Cost:
        command = (PEERS / "python", "-m", "benchmarks.peer_loops", name, work, str(steps))
        return cost(self.space, *command, BENCH_STEPS=str(steps), PYTHONPATH=str(REPOSITORY))


def per_step(run: Any, *args: Any) -> float:
    return float(re.findall(r"microseconds per step: (\S+)", run(*args).output)[0])


def timers(folder: Path) -> tuple[partial[float], partial[float]]:
    bench = Bench(folder)
    return partial(per_step, bench.expcore), partial(per_step, bench.peer)


def mlp(folder: Path, rounds: int) -> None:
    ours, peer = timers(folder)
    contenders = {
        "plain loop": partial(peer, "plain", "mlp", 8000),
        "expcore": partial(ours, "mlp", 8000),
        "plain loop, sliced tensors and fused Adam": partial(peer, "tuned", "mlp", 8000),
        "Ignite": partial(peer, "ignite", "mlp", 8000),
        "Accelerate": partial(peer, "accelerate", "mlp", 8000),
        "Lightning": partial(peer, "lightning", "mlp", 3000),
        "plain loop with DVCLive": partial(peer, "dvclive", "mlp", 1000),
    }
    show("A step of an MLP, on tensors", "µs", samples := interleaved(contenders, rounds))
    target("over the plain loop", ratio(samples, "expcore", "plain loop"), 0.70)


def dataset(folder: Path, rounds: int) -> None:
    ours, peer = timers(folder)
    contenders = {
        "plain loop": partial(peer, "plain", "dataset", 8000),
        "expcore": partial(ours, "dataset", 8000),
    }
    show("A step of an MLP, on an ordinary Dataset", "µs", samples := interleaved(contenders, 3 * rounds))
    target("over the plain loop", ratio(samples, "expcore", "plain loop"), 1.0)


def cnn(folder: Path, rounds: int) -> None:
    ours, peer = timers(folder)
    contenders = {
        "plain loop": partial(peer, "plain", "cnn", 250),
        "expcore, channels_last": partial(ours, "cnn", 250, "channels_last"),
        "plain loop, channels_last": partial(peer, "channels_last", "cnn", 250),
    }
    show("A step of a CNN", "µs", samples := interleaved(contenders, rounds))
    for base, most in {"plain loop": 0.75, "plain loop, channels_last": 1.05}.items():
        target(f"over the {base}", ratio(samples, "expcore, channels_last", base), most)


def portable(folder: Path, rounds: int) -> None:
    ours, _ = timers(folder)
    for work, steps in {"mlp": 3000, "cnn": 60}.items():
        contenders = {name: partial(ours, work, steps, "contiguous", name == "on") for name in ("off", "on")}
        show(f"A step of the {work}, with train.portable", "µs", interleaved(contenders, rounds))


def memory(folder: Path, rounds: int) -> None:
    bench = Bench(folder)
    plain, short, long = "plain loop, 100,000 steps", "expcore, 100,000 steps", "expcore, 1,000,000 steps"
    samples = {
        plain: [bench.peer("plain", "mlp", 100_000).megabytes],
        short: [bench.expcore("mlp", 100_000).megabytes],
        long: [bench.expcore("mlp", 1_000_000).megabytes],
    }
    show("Peak memory", "MB", samples)
    target("over the plain loop", ratio(samples, short, plain), 1.1)
    target("ten times the steps", ratio(samples, long, short), 1.01)
