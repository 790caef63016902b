"""Runs contenders in turn, and prints their medians, ranges and ratios."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.harness import REPOSITORY, Workspace

PEERS = REPOSITORY / ".venv-peers/bin"

# A child's peak memory starts at its parent's, so a small process starts the command.
_LAUNCHER = """
import os, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - began, usage.ru_maxrss)
sys.exit(status != 0)
"""

Samples = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    output: str


def cost(space: Workspace, *command: str | Path, **env: str) -> Cost:
    """A command's wall time and peak memory."""
    done = space.run(sys.executable, "-S", "-c", _LAUNCHER, *command, env=env, timeout=None)
    *output, numbers = done.stdout.splitlines()
    seconds, kibibytes = map(float, numbers.split())
    return Cost(seconds, kibibytes * 1024 / 1e6, "\n".join(output))


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int) -> Samples:
    """Each round runs every contender, so that a slow spell of the machine falls on all of them."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(samples) if number % 2 else samples:
            samples[name].append(contenders[name]())
    return samples


def show(title: str, unit: str, samples: Samples) -> None:
    """The ratio is to the first contender."""
    print(f"\n{title}\n  {'':44}{'median':>10} {unit:3}{'range':>20}{'ratio':>9}")
    for name, values in samples.items():
        span = f"{_figure(min(values))} to {_figure(max(values))}" if len(values) > 1 else ""
        share = ratio(samples, name, next(iter(samples)))
        print(f"  {name:44}{_figure(statistics.median(values)):>10}    {span:>20}{share:9.2f}", flush=True)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(samples: Samples, name: str, base: str) -> float:
    return statistics.median(samples[name]) / statistics.median(samples[base])


def target(what: str, value: float, most: float) -> None:
    print(f"  {'met   ' if value <= most else 'MISSED'} {what}: {value:.3g}, at most {most:.3g}", flush=True)
