"""What a data function returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset


@dataclass
class Data:
    """Map-style datasets, with what it takes to batch them and to use the model later."""

    train: Dataset[Any]
    val: Dataset[Any] | None = None
    test: Dataset[Any] | dict[str, Dataset[Any]] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    weights: Tensor | None = None
    """One per training example: sample in proportion to these, with replacement."""
    info: dict[str, Any] = field(default_factory=dict)
    """JSON values, such as sizes, class names and scaling. Saved with the run, restored by `load`."""

    def held_out(self) -> dict[str, Dataset[Any]]:
        """The splits that are scored, by name, with val first."""
        tests = self.test if isinstance(self.test, dict) else {"test": self.test}
        return {name: split for name, split in {"val": self.val, **tests}.items() if split is not None}
