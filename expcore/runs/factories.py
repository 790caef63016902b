"""Builds the data and the task that params.yaml names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset

from expcore.config.schema import DataParams, TrainingParams
from expcore.config.targets import call, declares, resolve
from expcore.config.values import diff
from expcore.data.datasets import Data, check_data, plain_info, restored_info, stored_info
from expcore.errors import UserError
from expcore.runs.metadata import TaskRecord
from expcore.task import Task, require_free_names
from expcore.tasks import Estimator
from expcore.util.randomness import reseed
from expcore.util.ranks import Ranks

LENGTHS = ("total_steps", "num_training_steps")
_SHARD = ("rank", "world_size")


def build_data(params: TrainingParams, seed: int, ranks: Ranks | None = None) -> Data:
    """Call the data function. The seed chooses only the fold, and only a training stream is sharded."""
    if (spec := params.data) is None:
        return Data(None)
    function = resolve(spec.target, "params.yaml: data")
    shards = all(declares(function, name) and name not in spec.params for name in _SHARD)
    data = _call_data_function(spec, seed, dict(zip(_SHARD, (0, 1), strict=True)) if shards else {})
    if shards and ranks and ranks.size > 1 and isinstance(data.train, IterableDataset):
        shard = dict(zip(_SHARD, (ranks.rank, ranks.size), strict=True))
        data.train, data.sharded = _call_data_function(spec, seed, shard).train, True
    return data


def _call_data_function(spec: DataParams, seed: int, shard: Mapping[str, int]) -> Data:
    reseed(0, "splits")  # never the run's seed: all seeds are scored on the same examples
    given = {"path": Path(spec.path), **_fold_arguments(spec, seed), **shard}
    data = call(spec.target, spec.params, "data", given=given)
    if not isinstance(data, Data):
        raise UserError(
            f"params.yaml: data.target: {spec.target} returned a {type(data).__name__}. "
            "Return expcore.Data(train=..., val=..., test=...)."
        )
    check_data(data, spec.target)
    if spec.folds and data.test is None:
        raise UserError(
            f"params.yaml: data.folds is set, so {spec.target} must return its fold as Data.test."
        )
    data.info = plain_info(data.info, spec.target)
    return data


def _fold_arguments(spec: DataParams, seed: int) -> dict[str, int]:
    if spec.folds is None:
        return {}
    function = resolve(spec.target, "params.yaml: data")
    if not declares(function, "fold"):
        raise UserError(
            f"params.yaml: data.folds is {spec.folds}, but {spec.target} takes no fold, so every run would "
            "get the same split. Give it the arguments fold and folds, or set data.folds to null."
        )
    return {"fold": seed % spec.folds, **({"folds": spec.folds} if declares(function, "folds") else {})}


def offers(info: Mapping[str, Any], total_steps: int | None) -> dict[str, Any]:
    """Return the arguments that a target receives if it declares them."""
    return {"info": info, **dict.fromkeys(LENGTHS if total_steps is not None else (), total_steps)}


def build_task(
    params: TrainingParams, info: Mapping[str, Any], total_steps: int, file: str = "params.yaml"
) -> Task:
    given = offers(info, total_steps)
    models = []
    if params.model is not None:
        models.append(call(params.model.target, params.model.params, "model", offers=given, file=file))
        kind = resolve(params.task.target, f"{file}: task")
        if not (isinstance(models[0], nn.Module) or (isinstance(kind, type) and issubclass(kind, Estimator))):
            hint = " For an estimator, set task.target: expcore.tasks.Estimator." * hasattr(models[0], "fit")
            raise UserError(
                f"{file}: model.target: {params.model.target} returned a {type(models[0]).__name__}, "
                f"not a torch.nn.Module.{hint}"
            )
    task = call(params.task.target, params.task.params, "task", *models, offers=given, file=file)
    if not isinstance(task, Task):
        raise UserError(f"{file}: task.target: {params.task.target} must subclass expcore.Task.")
    require_free_names(task)
    for name, goal in task.goals.items():
        if goal not in ("min", "max"):
            raise UserError(
                f'{type(task).__name__}.goals gives {name} the goal {goal!r}. Use "min" or "max".'
            )
    return task


def describe_data(data: Data) -> dict[str, Any]:
    """Return the data's fields of task.json. A stream has no size here."""
    splits = {"train": data.train, **data.held_out()}
    sizes = {
        name: len(split) for name, split in splits.items() if not isinstance(split, IterableDataset | None)
    }
    return {**stored_info(data.info), "sizes": sizes}


def recorded_info(record: TaskRecord) -> dict[Any, Any]:
    return dict(restored_info(dict(record)))


def changed_data(before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Name the first difference between the data's fields of two task.json records.

    The readers of tables and images note in `info` each adjustment to a split, so another split shows here.
    """
    infos = restored_info(before), restored_info(now)
    for field, (old, new) in {"info": infos, "sizes": (before["sizes"], now["sizes"])}.items():
        # A table's `reading` says how to read new rows, and has no effect on the splits.
        if changed := [name for name in diff(new, old) if not (name == "reading" and "columns" in new)]:
            return f"{field}[{'adjusted' if 'adjusted' in changed else changed[0]!r}]"
    return None


def require_same_data(data: Data, record: TaskRecord, params: TrainingParams) -> None:
    if params.data and (changed := changed_data(dict(record), describe_data(data))):
        raise UserError(
            f"{params.data.target} gives other data than when this run began, from the same files: "
            f"{changed} differs, so held-out examples may have been trained on. If expcore was upgraded "
            "since, it now splits or reads this data otherwise: remove the attempt with `expcore clean`, and "
            "retrain with `dvc repro -f`. If not, make the function repeat (sort sets and file lists; seed "
            "its generators)."
        )
