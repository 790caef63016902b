"""Reads the test sets that evaluate.data adds to a finished run."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from expcore.config.schema import Params, TestSetParams
from expcore.config.targets import call
from expcore.config.values import thaw
from expcore.data.datasets import Data, Split, check_data, plain_info
from expcore.data.image_folders import ImageDataset
from expcore.data.image_folders.added_set import read_test_images
from expcore.data.tables.added_set import read_test_rows
from expcore.data.tables.reader import TrainingRows
from expcore.errors import UserError
from expcore.util.randomness import reseed

_FITTED = ("classes", "columns", "image", "target_mean", "target_scale")
"""The fields of `Data.info` that say what an input or a target means to the model."""


def read_test_sets(params: Params, data: Data, info: Mapping[str, Any]) -> dict[str, Split]:
    """Read each set of evaluate.data for a run that was trained on `data`, and that recorded `info`."""
    sets = {}
    for name, spec in params.evaluate.data.items():
        key = f"evaluate.data.{name}"
        if name.lower() in map(str.lower, data.held_out()):
            raise UserError(f"params.yaml: {key}: the data has a split of that name. Rename it.")
        reseed(0, f"splits/{name}")  # All seeds are scored on the same examples.
        if spec.target is None:
            sets[name] = _read_as_trained(key, spec, params, data, info)
        else:
            offers = {"info": deepcopy(info)}
            made = call(spec.target, spec.params, key, given={"path": Path(spec.path)}, offers=offers)
            where = f"params.yaml: {key}.target: {spec.target}"
            sets[name] = split = _test_split(made, info, spec.target, where)
            check_data(Data(split if data.train is None else data.train, test={name: split}), where)
    return sets


def _read_as_trained(
    key: str, spec: TestSetParams, params: Params, data: Data, info: Mapping[str, Any]
) -> Split:
    path, options = Path(spec.path), thaw(spec.params)
    try:
        if isinstance(data.train, TrainingRows):
            return read_test_rows(path, options, data.train, info, key)
        if params.data and isinstance(data.train, ImageDataset):
            options = {"group": params.data.params.get("group"), **options}
            return read_test_images(path, options, data, info, key)
    except UserError as error:
        raise UserError(f"{error} This concerns {key} alone: the trained weights stay.") from error
    source = params.data.target if params.data else "the task"
    raise UserError(f"params.yaml: {key} needs a target, since training's data came from {source}.")


def _test_split(made: Any, info: Mapping[str, Any], target: str, where: str) -> Any:
    """Return the one test split among what a target has returned."""
    if isinstance(made, Data):
        own = plain_info(made.info, target)
        if refitted := [name for name in _FITTED if name in own and name in info and own[name] != info[name]]:
            raise UserError(
                f"{where} gives another info[{refitted[0]!r}] than the run was trained with, so its examples "
                "would mean something else to the model. Let it take info, and encode them by that."
            )
        made = made.test
    if made is None or isinstance(made, dict | tuple):
        raise UserError(f"{where} must return one dataset, or an expcore.Data with one as its test.")
    return made
