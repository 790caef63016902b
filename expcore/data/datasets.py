"""Defines `Data`, which a data function returns, checks it, and stores its `info` as JSON."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset, TensorDataset

from expcore.errors import UserError
from expcore.util.records import plain

if TYPE_CHECKING:
    from expcore.data.tables.sheet import Sheet

_PAIRS = "info_pairs"


class Examples(Protocol):
    """Describes a map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


Split = Examples | IterableDataset[Any]


@dataclass(frozen=True)
class RowOrigin:
    """Says where a table's held-out rows are, by the numbers that a spreadsheet shows."""

    file: str
    rows: NDArray[np.int64]
    read: Callable[[], "Sheet"]
    """Reads the file again. Its cells would take several times the tensors' memory."""

    def cells(self, indices: list[int]) -> list[dict[str, str]]:
        sheet = self.read()
        columns, places = sheet.columns.values(), np.searchsorted(sheet.rows, self.rows[indices]).tolist()
        return [{column.name: column.cells[place].as_py() or "" for column in columns} for place in places]


class HeldOutRows(TensorDataset):
    """A table's held-out rows, with a digest of their cells that no scaling or encoding changes."""

    def __init__(self, *tensors: Tensor, digest: str, groups: list[str] | None, origin: RowOrigin) -> None:
        super().__init__(*tensors)
        self.digest, self.groups, self.origin = digest, groups, origin


@dataclass
class Data:
    """The datasets or streams of a run, with what it takes to batch them and to use the model later.

    Example: `Data(train_set, val=val_set, info={"outputs": 10})`.
    """

    train: Any
    val: Any = None
    test: Any = None
    """One split, or a dict of several by name."""
    collate: Callable[[list[Any]], Any] | None = None
    weights: Tensor | None = None
    """A weight for each training example, by which it is sampled, with replacement."""
    info: dict[Any, Any] = field(default_factory=dict)
    """JSON values, such as sizes and class names, that are saved with the run and restored by `load`."""
    sharded: bool = False
    """Whether each process has a training stream of its own. The pipeline sets this, and a script may."""
    shuffle: bool = True
    """Whether each epoch takes the training examples in a new order."""
    collates: dict[str, Callable[[list[Any]], Any] | None] = field(default_factory=dict)
    batch_sizes: dict[str, int] = field(default_factory=dict)
    """These two give a held-out split, by its name, a `collate` and a batch size of its own."""

    def require_fit(self, task: Any, train: Any, *, trial: bool) -> None:
        """Let a subclass refuse a task or `train` params that conflict with its own settings."""

    def held_out(self) -> dict[str, Any]:
        """Return the splits that are scored, by name, with val first."""
        tests = self.test if isinstance(self.test, dict) else {"test": self.test}
        return {name: split for name, split in {"val": self.val, **tests}.items() if split is not None}


def check_split_name(name: object, source: str) -> None:
    if not isinstance(name, str) or not name or "/" in name or not name.isprintable():
        raise UserError(f"{source} names a split {name!r}. A split's name is text with no slash.")


def check_data(data: Data, source: str) -> None:
    named_tests = data.test if isinstance(data.test, dict) else {}
    for name in named_tests:
        check_split_name(name, source)
        if name in ("train", "val"):
            raise UserError(f"{source} names a test set {name!r}, as another split is named. Rename it.")
    for name, split in {"train": data.train, **data.held_out()}.items():
        if isinstance(split, IterableDataset):
            continue
        if not (hasattr(split, "__len__") and hasattr(split, "__getitem__")):
            raise UserError(
                f"{source}: the {name} split is a {type(split).__name__}. Give a dataset with __len__ and "
                "__getitem__, or an IterableDataset: expcore does the batching."
            )
        if len(split) == 0:
            fix = "Give it examples." if name == "train" else "Give it examples, or None."
            raise UserError(f"{source}: the {name} split is empty. {fix}")
    if data.weights is not None:
        if isinstance(data.train, IterableDataset):
            raise UserError(f"{source}: Data.weights cannot apply to a stream. Have the stream draw by them.")
        if not data.shuffle:
            raise UserError(f"{source}: Data.weights draws at random, so Data.shuffle cannot be False.")
        weights = torch.as_tensor(data.weights)
        one_each = weights.shape == (len(data.train),)
        if not (one_each and weights.isfinite().all() and weights.min() >= 0 and weights.sum() > 0):
            raise UserError(
                f"{source}: Data.weights needs a finite number from 0 up for each of the {len(data.train)} "
                "training examples, not all 0."
            )


def plain_info(info: Any, source: str) -> dict[Any, Any]:
    """Convert `Data.info` to the JSON values that `load` will read back."""
    try:
        converted = dict(plain(info, strict=False))
        json.dumps(converted, allow_nan=False)
    except (UserError, ValueError, TypeError) as error:
        raise UserError(f"{source}: Data.info must hold JSON values, with no NaN. {error}") from None
    return converted


def stored_info(info: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the fields of task.json: `info`, and again with each mapping as pairs if a key is not text."""
    as_json = json.loads(json.dumps(info))
    return {"info": as_json} if as_json == info else {"info": as_json, _PAIRS: _paired(info)}


def restored_info(fields: Mapping[str, Any]) -> Any:
    """Read `Data.info` from the fields of task.json, with the keys that it had before JSON made them text."""
    return _unpaired(fields[_PAIRS]) if fields.get(_PAIRS) else fields["info"]


def _paired(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {"pairs": [[key, _paired(item)] for key, item in value.items()]}
    return list(map(_paired, value)) if isinstance(value, list) else value


def _unpaired(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _unpaired(item) for key, item in value["pairs"]}
    return list(map(_unpaired, value)) if isinstance(value, list) else value
