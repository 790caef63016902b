"""Runs SLURM's own commands, and reads the site's limits."""

import os
import re
import subprocess
from functools import cache
from typing import NamedTuple

from expcore.errors import UserError

_FILTERS = ("SQUEUE_", "SCANCEL_")  # These would hide some of the user's jobs.


class Site(NamedTuple):
    name: str
    largest_array: int
    most_jobs: int
    """The most jobs that the controller keeps, of all users together."""


def slurm(*command: str) -> str:
    """Run one of SLURM's commands, and return its output."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"Cannot run {command[0]}: {error}. Use a login node of the cluster.") from error
    if done.returncode:
        raise UserError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


@cache
def site() -> Site:
    config = slurm("scontrol", "show", "config")
    values = dict(re.findall(r"(?m)^(\w+) *= (.*)$", config))
    sizes = [values["MaxArraySize"], *re.findall(r"max_array_tasks=(\d+)", config)]
    return Site(values["ClusterName"], max(1, min(map(int, sizes))), int(values["MaxJobCount"]))
