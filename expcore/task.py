"""Defines Task, the module that a researcher subclasses to give a model its loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from expcore.errors import UserError

if TYPE_CHECKING:
    from expcore.data import Data
    from expcore.runs.run import Run

Loss = Tensor | Mapping[str, Any]
Objective = tuple[Iterable[Any], Callable[[Any], Loss]]

_METHODS = ("loss", "evaluate", "metrics", "objectives", "artifacts")
_SET_BY_LOOP = ("step", "split", "run", "data")


class Task(nn.Module):
    """A model together with its loss. Subclass it and write `loss`; the other methods have defaults."""

    goals: Mapping[str, str] = {"loss": "min"}
    """The better direction of each metric: "min" or "max"."""
    step: int = 0
    """The number of optimizer steps finished so far."""
    split: str = "train"
    run: Run
    data: Data
    _tracked_names: tuple[str, ...] = ()

    def __init__(self, model: nn.Module | None = None) -> None:
        super().__init__()
        if model is not None:
            self.model = model

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _METHODS:
            raise UserError(
                f"{type(self).__name__} assigns self.{name}, which would hide the method Task.{name}. "
                f"Use another name, such as self.{'criterion' if name == 'loss' else 'my_' + name}."
            )
        if name in _SET_BY_LOOP and isinstance(value, nn.Module | Tensor):
            raise _reserved_name(self, name)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a task, such as a teacher network, must not copy the open run or the datasets.
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {key: value for key, value in state.items() if key not in ("run", "data")}

    def track(self, *names: str) -> None:
        """Put the attributes of these names in every checkpoint, and not among the weights.

        Call it in `__init__`, as in `self.track("envs", "observations")`. Each may be a number, or anything
        that `Run.track` takes, and training may assign it anew.
        """
        for name in names:
            if not (isinstance(name, str) and hasattr(self, name)) or "run" in vars(self):
                raise UserError(
                    f"{type(self).__name__} cannot track {name!r}. In __init__, set the attribute, to None "
                    'if its value comes later, and then give its name, as in self.track("envs").'
                )
        self._tracked_names += names

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def loss(self, batch: Any) -> Loss:
        """Return the batch's mean loss, or a dict with a "loss" to minimise and other values to log.

        The dict's "weight", such as a token count, weighs micro-batches, ranks and evaluation batches.
        """
        raise UserError(f"{type(self).__name__} has no loss. Add a method `def loss(self, batch)`.")

    def evaluate(self, batch: Any) -> Mapping[str, Any]:
        """Return tensors by name, with one row per example. A single number is the batch's mean."""
        if defines(self, "loss") or not defines(self, "objectives"):
            result = self.loss(batch)
            metrics = result if isinstance(result, Mapping) else {"loss": result}
            return {name: _scalar(value) for name, value in metrics.items()}
        losses = {}
        for name, (_, loss) in self.objectives().items():
            result = loss(batch)
            losses[name] = _scalar(result["loss"] if isinstance(result, Mapping) else result)
        return {"loss": sum(losses.values()), **{f"{name}/loss": loss for name, loss in losses.items()}}

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, Any]:
        """Compute a split's metrics from the joined outputs of `evaluate`. The default takes means."""
        weight = outputs.get("weight")
        return {name: _mean(values, weight) for name, values in outputs.items() if name != "weight"}

    def objectives(self) -> Mapping[str, Objective]:
        """Map names to (parameters or groups, loss function). Each gets an optimizer, stepped in order."""
        return {"loss": (self.parameters(), self.loss)}

    def optimizers(self) -> Any:
        """Return finished optimizers and schedulers, in place of those of params.yaml.

        Give one, or a list of them. With several objectives, give a dict of those by name.
        """

    def validate(self) -> Mapping[str, Any]:
        """Return metrics that need no split, such as an agent's return. `self.split` is val or test."""
        return {}

    def on_validation(self) -> None:
        """Log samples or images. Training calls this after each validation, with the validated weights."""

    def artifacts(self, directory: Path) -> None:
        """Write samples, renders or any other files. The evaluate stage calls this once."""


def defines(task: Task, method: str) -> bool:
    """Tell whether the task's class has its own version of one of Task's methods."""
    return getattr(type(task), method) is not getattr(Task, method)


def can_validate(task: Task) -> bool:
    return task.data.val is not None or defines(task, "validate")


@contextmanager
def evaluating(task: Task, split: str) -> Iterator[None]:
    """Put the task in eval mode, and give each module its own mode back afterwards."""
    modes, before = [(module, module.training) for module in task.modules()], task.split
    task.eval()
    task.split = split
    try:
        yield
    finally:
        task.split = before
        task.train(modes[0][1])  # some modules do more in train() than set the flag
        for module, training in modes:
            module.training = training


def require_free_names(task: Task) -> None:
    """Refuse a new task that sets one of the loop's attributes. Only `step = 0` is harmless."""
    for name in _SET_BY_LOOP:
        value = vars(task).get(name)
        if value is not None and not (name == "step" and type(value) is int and value == 0):
            raise _reserved_name(task, name)


def _reserved_name(task: Task, name: str) -> UserError:
    return UserError(f"{type(task).__name__} assigns self.{name}, which the loop sets. Use another name.")


def _scalar(value: Any) -> Any:
    """Reshape a mean of shape (1,), which would otherwise pass for a single example's row."""
    return value.reshape(()) if isinstance(value, Tensor) and value.numel() == 1 else value


def _mean(values: Tensor, weight: Tensor | None) -> float:
    values = values.double()
    if weight is None or len(weight) != len(values):
        return values.mean().item()
    # A batch without weight has no mean, so its NaN must not count.
    rows = torch.where(weight > 0, values.reshape(len(values), -1).mean(1), 0.0)
    return ((rows * weight).sum() / weight.double().sum()).item()
