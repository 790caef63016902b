"""Fits a checkout's params to this machine, as near to the recorded runs as it can come."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from expcore.config.params import load_params
from expcore.config.schema import TrainParams
from expcore.config.variants import BASE
from expcore.config.yaml12 import read_yaml, to_yaml
from expcore.dvc.pipeline import PARAMS
from expcore.errors import UserError
from expcore.plan.project import Project
from expcore.results.summary import Summary
from expcore.util.atomic import write_text
from expcore.util.kernels import ANY_CPU, replaying_variables

DEVICES = ("cpu", "cuda", "mps")
_COUNT = (
    "import torch; from expcore.devices import usable_gpus; "
    "print([1, len(usable_gpus()), int(torch.backends.mps.is_available())])"
)
# These name the machine that made the results, or would stop the rerun early.
_RUNTIME = {"gpus": None, "nodes": 1, "time_limit": None}
_FEWEST_PROCESSES = 4  # So many share any CPU well enough.


@dataclass(frozen=True)
class Adaptation:
    committed: Mapping[str, Any] = field(default_factory=dict)
    """These keys of `train` were changed for the rerun, and had these values."""
    other_draw: str | None = None
    """This says why the rerun draws other random numbers, if it does."""

    def as_committed(self, rerun: Summary) -> Summary:
        """Give a rerun's record the params that the revision has."""
        keys = {f"train.{key}": value for key, value in self.committed.items()}
        params = {key: keys.get(key, value) for key, value in rerun.record.params.items()}
        return replace(rerun, record=replace(rerun.record, params=params))


def kernel_variables(summaries: Sequence[Summary]) -> dict[str, str]:
    """Replay the recorded instruction set. A portable run sets its own, and the user's variables stay."""
    runs = [run for each in summaries for run in each.record.runs if run.environment.get("cpu") != ANY_CPU]
    found = replaying_variables(runs[0].environment.get("cpu_capability"), runs[0].kernels) if runs else {}
    return {name: value for name, value in found.items() if name not in os.environ}


def fit_to_machine(checkout: Path, summaries: Sequence[Summary], device: str | None) -> dict[str, Adaptation]:
    """Rewrite the checkout's params.yaml, and say for each configuration what changed."""
    if device is not None and device != "cpu" and not _devices()[device]:
        raise UserError(f"--device: torch finds no {device} device here. Leave it out, or give cpu.")
    base, written = Project(checkout, load_params(checkout / PARAMS)), read_yaml(checkout / PARAMS)
    recorded = {each.variant: each.record.runs[0].environment for each in summaries if each.record.runs}
    fits, changes = {}, {}
    for each in base.configurations:
        train = each.params.train
        changes[each.variant], draw = _fitted(train, recorded.get(each.variant, {}), device)
        fits[each.variant] = Adaptation({key: getattr(train, key) for key in changes[each.variant]}, draw)
    for each in base.configurations:
        # A variant would inherit the base's changes, so it is given its own values again.
        own = {key: getattr(each.params.train, key) for key in changes[BASE]} | changes[each.variant]
        if each.variant == BASE:
            written["train"] = {**written["train"], **own}
        elif own:
            variant = written["variants"][each.variant]
            written["variants"][each.variant] = {**variant, "train": {**variant.get("train", {}), **own}}
    written["runtime"] = {**(written.get("runtime") or {}), **_RUNTIME}
    write_text(checkout / PARAMS, to_yaml(written))
    return fits


def _fitted(
    train: TrainParams, recorded: Mapping[str, Any], wanted: str | None
) -> tuple[dict[str, Any], str | None]:
    made_on = recorded.get("device") or ("cpu" if train.device == "auto" else train.device)
    device = wanted or (made_on if made_on == "cpu" or _devices().get(made_on) else "cpu")
    most = max(os.cpu_count() or 1, _FEWEST_PROCESSES) if device == "cpu" else _devices()[device]
    # Where the random draw is another anyway, more processes on a CPU would only be slower.
    processes = train.processes if train.processes <= most else most if device == "cuda" else 1
    if device == "cpu" and made_on != "cpu":
        processes = 1
    values = {
        "device": device,
        "processes": processes,
        # Each forward pass then has as many examples as it had.
        "micro_batches": max(1, train.micro_batches * train.processes // processes),
        "sync_batchnorm": train.sync_batchnorm and device == "cuda",
        "threads": recorded.get("threads", "auto") if train.threads == "auto" else train.threads,
    }
    draw = None
    if device != made_on:
        draw = f"the results were made on {made_on}, and this is {device}"
    elif processes != train.processes:
        draw = f"the results had {train.processes} processes, and this has {processes}"
    return {key: value for key, value in values.items() if value != getattr(train, key)}, draw


@cache
def _devices() -> dict[str, int]:
    """Count each kind in another process, since importing torch would fix this one's kernels."""
    asked = subprocess.run([sys.executable, "-c", _COUNT], capture_output=True, text=True)
    if asked.returncode:
        raise UserError(f"torch does not import. {asked.stderr.strip().splitlines()[-1]}")
    return dict(zip(DEVICES, json.loads(asked.stdout.splitlines()[-1]), strict=True))
