"""PyTorch experiments that resume exactly, reproduce on demand and report error bars."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from expcore.errors import Stopped, UserError

if TYPE_CHECKING:
    from expcore.checkpoint.matching import Fit
    from expcore.checkpoint.warm_start import warm_start
    from expcore.config.targets import build
    from expcore.config.values import Config
    from expcore.data import Data
    from expcore.evaluation.loading import load
    from expcore.experiment import Experiment
    from expcore.runs.images import save_images
    from expcore.runs.run import Run
    from expcore.runs.trained import trained
    from expcore.task import Loss, Objective, Task

__version__ = "0.2.0"
__all__ = [
    "Config",
    "Data",
    "Experiment",
    "Fit",
    "Loss",
    "Objective",
    "Run",
    "Stopped",
    "Task",
    "UserError",
    "build",
    "load",
    "save_images",
    "trained",
    "warm_start",
]

# Imported on first use: torch takes seconds, and most commands do without it.
_HOMES = {
    "Config": "config.values",
    "Data": "data",
    "Experiment": "experiment",
    "Fit": "checkpoint.matching",
    "Loss": "task",
    "Objective": "task",
    "Run": "runs.run",
    "Task": "task",
    "build": "config.targets",
    "load": "evaluation.loading",
    "save_images": "runs.images",
    "trained": "runs.trained",
    "warm_start": "checkpoint.warm_start",
}
_MODULES = ("data", "diagnostics", "executors", "lightning", "models", "muon", "schedules", "tasks")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(import_module(f"expcore.{_HOMES[name]}"), name)
        if name in _MODULES:
            return import_module(f"expcore.{name}")
        raise AttributeError(f"module 'expcore' has no attribute {name!r}")
