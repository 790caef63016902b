"""Turns the DataLoaders of a LightningDataModule into `Data`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import data as loading

from expcore.config.schema import TrainParams
from expcore.data.datasets import Data
from expcore.errors import UserError
from expcore.lightning.hooks import TRANSFER, lightning_base, overrides, refuse_hooks
from expcore.lightning.view import OneProcess

LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")
_PLAIN_SAMPLERS = (loading.SequentialSampler, loading.RandomSampler, loading.SubsetRandomSampler)


@dataclass
class ModuleData(Data):
    module: Any = None
    """The LightningDataModule, or None if a second copy of the LightningModule gave the loaders."""
    source: str = ""
    loader: Any = None
    """The module's training loader, whose settings params.yaml must have too."""

    def require_fit(self, task: Any, train: TrainParams, *, trial: bool) -> None:
        source, loader = self.source, self.loader
        if not trial and loader.batch_size not in (train.batch_size, train.micro_batch_size):
            raise UserError(
                f"params.yaml: train.batch_size is {train.batch_size}, and {source} has batches of "
                f"{loader.batch_size}. Give both the same."
            )
        if loader.drop_last != train.drop_last:
            raise UserError(
                f"params.yaml: {source} has drop_last={loader.drop_last}. Set train.drop_last to the same."
            )
        if not hasattr(task, "view"):
            refuse_hooks(self.module, dict.fromkeys(TRANSFER, "Only expcore.lightning.Module does."))


def data(path: Path, module: Any) -> Data:
    """Take the splits from a LightningDataModule, or from a LightningModule that has its own loaders.

    `path` is the file or folder that it reads, so that a change there retrains.
    """
    name, is_data_module = type(module).__name__, lightning_base(module, "LightningDataModule")
    if not ((is_data_module or lightning_base(module)) and overrides(module, LOADERS[0])):
        raise UserError(
            f"params.yaml: data.params.module gives a {name}, and must be the {{target, params}} of a "
            "LightningDataModule with a train_dataloader."
        )
    if is_data_module:
        refuse_hooks(module, dict.fromkeys(["teardown", "on_exception"], "Its datasets serve until the end."))
        if module.state_dict():
            raise UserError(f"expcore does not save {name}.state_dict. Remove it: the order resumes without.")
    module.trainer = OneProcess()
    module.prepare_data()
    module.setup("fit")
    train, val = (_only(_loaders(module, hook), f"{name}.{hook}") for hook in LOADERS[:2])
    if overrides(module, LOADERS[2]):
        module.setup("test")
    tests = _loaders(module, LOADERS[2])
    if train is None:
        raise UserError(f"{name}.train_dataloader returns no loader.")
    if not is_data_module and isinstance(train.dataset, loading.IterableDataset):
        raise UserError(
            f"{name}.train_dataloader gives a stream, which would read a second, untrained copy of the "
            "module. If it needs nothing that training changes, move it to a LightningDataModule. Otherwise "
            "set data to null, and make the batch in training_step."
        )
    loaders = {"train": train, **({} if val is None else {"val": val}), **tests}
    splits = {
        split: _examples(loader, f"{name}'s {split} loader", split) for split, loader in loaders.items()
    }
    collates = {
        split: None if own.collate_fn is loading.default_collate else own.collate_fn
        for split, own in loaders.items()
    }
    weights = train.sampler.weights if type(train.sampler) is loading.WeightedRandomSampler else None
    return ModuleData(
        splits["train"],
        splits.get("val"),
        {split: splits[split] for split in tests} or None,
        collate=collates["train"],
        collates=collates,
        weights=weights,
        shuffle=type(train.sampler) is not loading.SequentialSampler,
        batch_sizes={split: own.batch_size for split, own in loaders.items()},
        module=module if is_data_module else None,
        source=f"{name}.train_dataloader",
        loader=train,
    )


def _loaders(module: Any, hook: str) -> dict[str, Any]:
    """Return the loaders that a hook gives, under the names that they would have as test splits."""
    given = getattr(module, hook)() if overrides(module, hook) else None
    if isinstance(given, list | tuple):
        given = {f"test_{index}" if len(given) > 1 else "test": own for index, own in enumerate(given)}
    found = dict(given) if isinstance(given, Mapping) else {} if given is None else {"test": given}
    for loader in found.values():
        if (
            not isinstance(loader, loading.DataLoader)
            or type(loader).__iter__ is not loading.DataLoader.__iter__
        ):
            raise UserError(
                f"{type(module).__name__}.{hook} gives a {type(loader).__name__}. expcore makes the batches "
                "itself, so return a DataLoader."
            )
    return found


def _only(loaders: Mapping[str, Any], source: str) -> Any:
    if len(loaders) > 1:
        raise UserError(f"{source} gives {len(loaders)} loaders, and expcore takes one. Join their datasets.")
    return next(iter(loaders.values()), None)


def _examples(loader: Any, source: str, split: str) -> Any:
    """Return the examples that a loader draws from, or refuse a way of drawing that expcore lacks."""
    dataset, sampler = loader.dataset, loader.sampler
    if loader.batch_size is None:
        what = "a batch_sampler" if loader.batch_sampler else "batch_size=None"
        raise UserError(f"expcore does not support {what} in {source}. Give it a batch_size.")
    if isinstance(dataset, loading.IterableDataset):
        return dataset
    if type(sampler) is loading.SubsetRandomSampler:
        dataset = loading.Subset(dataset, torch.as_tensor(sampler.indices).tolist())
    is_weighted = type(sampler) is loading.WeightedRandomSampler and split == "train"
    is_plain = type(sampler) in _PLAIN_SAMPLERS
    if (
        not (is_plain or is_weighted)
        or len(sampler) != len(dataset)
        or getattr(sampler, "replacement", False) != is_weighted
    ):
        raise UserError(
            f"expcore does not support the {type(sampler).__name__} of {source}. Use shuffle, a "
            "SubsetRandomSampler, or for training a WeightedRandomSampler of the dataset's length."
        )
    if loader.drop_last and split != "train":
        return loading.Subset(dataset, range(len(loader) * loader.batch_size))
    return dataset


def settings_of(data: Data) -> dict[str, Any]:
    """Return the numbers and texts among the attributes of the data module and the training dataset."""
    owners: list[Any] = [getattr(data, "module", None), data.train]
    while hasattr(owners[-1], "dataset"):
        owners.append(owners[-1].dataset)
    return {
        f"{type(owner).__name__}.{name}": value
        for owner in owners
        for name, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, int | float | str) and value == value
    }
