"""Trains the zoo's models in this process."""

import os
from unittest.mock import patch

import pytest

from expcore.checkpoint.weights import read_weights
from expcore.config.params import validate
from expcore.config.schema import Params
from expcore.devices import choose_device
from expcore.runs.provenance import DeclaredPaths
from expcore.runs.run import run_handle
from expcore.training.build import build_trainer, open_training
from expcore.util.ranks import Ranks
from tests import zoo
from tests.harness import with_changes


def params_of(changes=None, runtime=None, seed=0):
    settings = with_changes(zoo.settings(), changes or {}) | {"seeds": [seed], "runtime": runtime or {}}
    return validate(Params, settings, "params.yaml")


def train_in(folder, changes=None, runtime=None, seed=0):
    """Start or continue the run in `folder`, and return it, closed."""
    params = params_of(changes, runtime, seed)
    device = choose_device(params.train.device, params.runtime.gpus, make_current=True)
    declared = DeclaredPaths(["params.yaml"], [])
    with open_training(folder, params, seed, device, Ranks.current(), declared=declared) as context:
        trainer = build_trainer(context, params)
        trainer.train()
        trainer.finish()
    return run_handle(context, params.train)


def interrupted(folder, changes, step, every):
    """Fail after `step`, with a checkpoint `every` so many steps, and then continue to the end."""
    with patch.dict(os.environ, ZOO_TRIP=f"loss:{step}:raise"), pytest.raises(zoo.Tripped):
        train_in(folder, changes, {"checkpoint_steps": every})
    return train_in(folder, changes)


def weights(run):
    return read_weights(run.folder / "model.safetensors")


def column(run, name):
    return [row[name] for row in run.history() if name in row]


def outcome(folder):
    return {name: (folder / name).read_bytes() for name in ("history.csv", "model.safetensors")}
