"""Reads a sweep's file, and makes the params.yaml of each trial from it."""

import inspect
import io
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator
from ruamel.yaml import YAML

from expcore.config.params import validate
from expcore.config.schema import Count, EmaParams, Params, Section, Seeds, TrainingParams, TrainParams
from expcore.config.targets import resolve
from expcore.config.values import flatten, leaves
from expcore.config.variants import BASE
from expcore.config.yaml12 import Date, read_yaml
from expcore.errors import UserError, suggestion

_SECTIONS = [name for name in TrainingParams.model_fields if name != "code"]
_NUMERIC_SECTIONS: dict[str, type[Section]] = {"train": TrainParams, "train.ema": EmaParams}
_MOST_TRIALS = 10_000


def _objective(name: str) -> str:
    if not name.startswith("val/"):
        raise ValueError(
            f"must be a validation metric, such as val/{name.rpartition('/')[2]}, not {name!r}: a search "
            "that is steered by the test split leaves nothing held out"
        )
    return name


def _number(value: Any) -> Any:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"must be a number, not {value!r}")
    return value


Number = Annotated[Any, AfterValidator(_number)]


class Range(Section):
    low: Number
    high: Number
    log: bool = False

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not self.low < self.high:
            raise ValueError("needs a low that is less than its high")
        if self.log and self.low <= 0:
            raise ValueError("has a log scale, so its low must be above 0")
        return self


class SweepFile(Section):
    variant: str = BASE
    metric: Annotated[str, AfterValidator(_objective)] = "val/loss"
    trials: Annotated[Count, Field(le=_MOST_TRIALS)]
    seeds: Seeds = (0,)
    confirm: Seeds | None = None
    prune: bool = True
    space: dict[str, Any]

    @property
    def dimensions(self) -> dict[str, Range | list[Any]]:
        """The space, sorted by key so that the order in the file cannot change what is sampled."""
        space = sorted(self.space.items())
        return {key: each if isinstance(each, list) else Range(**each) for key, each in space}

    @property
    def size(self) -> float:
        """Count the combinations in the space. A range of real numbers makes them infinite."""

        def count(each: Range | list[Any]) -> float:
            if isinstance(each, list):
                return len(set(map(repr, each)))
            return each.high - each.low + 1 if each.is_whole else math.inf

        return math.prod(map(count, self.dimensions.values()))

    def keyed(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Give a trial's params their keys in params.yaml."""
        return {
            key if self.variant == BASE else f"variants.{self.variant}.{key}": params[key] for key in params
        }

    def result_name(self, revision: str) -> str:
        return revision if self.variant == BASE else f"{revision}:{self.variant}"

    @property
    def most_trials(self) -> int:
        return int(min(self.trials, self.size))


def sweep_name(path: Path) -> str:
    """Name a sweep after its file. The name must suit a git ref, a folder and a command line."""
    return re.sub(r"[^\w-]+", "-", path.stem).strip("-")[:64] or "sweep"


def read_sweep_file(path: Path) -> SweepFile:
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise UserError(f"{path.name} must be a mapping with the keys metric, trials, seeds and space.")
    spec = validate(SweepFile, values, path.name)
    if not spec.space:
        raise UserError(f"{path.name}: space is empty. Add a key such as `train.batch_size: [32, 64]`.")
    for key, dimension in spec.space.items():
        _check_dimension(path.name, key, dimension, spec.space)
    if shared := set(spec.seeds) & set(spec.confirm or ()):
        raise UserError(
            f"{path.name}: confirm has the seed {min(shared)}, on which the winner was chosen. Use fresh "
            "ones."
        )
    return spec


def with_real_ranges(spec: SweepFile, params: Params) -> SweepFile:
    """Turn the whole ends of a range into floats where its param is a real number, as a weight decay is."""
    space = dict(spec.space)
    for key, dimension in spec.dimensions.items():
        if isinstance(dimension, Range) and dimension.is_whole:
            kinds = _number_kinds(params, key)
            # Two whole numbers would be written as a list, unless the param can be nothing else.
            if float in kinds or ((dimension.low, dimension.high) == (0, 1) and int not in kinds):
                space[key] = {**space[key], "low": float(dimension.low), "high": float(dimension.high)}
    return spec.model_copy(update={"space": space})


def _number_kinds(params: Params, key: str) -> set[type]:
    """Tell whether a param is a float or an int, by its value and by what its section or target declares."""
    values, (section, _, name) = flatten(params.training()), key.rpartition(".")
    annotation, examples = None, [values.get(key)]
    with suppress(KeyError, TypeError, ValueError):
        if section.endswith(".params"):
            owner = section.removesuffix(".params")
            target = resolve(values[f"{owner}.target"], f"params.yaml: {owner}")
            parameter = inspect.signature(target).parameters[name]
            annotation, examples = parameter.annotation, [*examples, parameter.default]
        else:
            annotation = _NUMERIC_SECTIONS[section].model_fields[name].annotation
    words = re.findall(r"\w+", str(annotation)) + ["float"] * (float in map(type, examples))
    return {kind for kind in (int, float) if kind.__name__ in words}


def _check_dimension(file: str, key: str, dimension: Any, space: Mapping[str, Any]) -> None:
    where, section = f"{file}: space.{key}", key.partition(".")[0]
    if section not in _SECTIONS:
        raise UserError(f"{where}: a sweep changes only what training reads.{suggestion(section, _SECTIONS)}")
    if inner := [other for other in space if other.startswith(f"{key}.")]:
        raise UserError(f"{where} holds {inner[0]}, which the space has too. Remove one of the two.")
    if isinstance(dimension, dict) and "." in key:
        validate(Range, dimension, file, prefix=f"space.{key}.")
    elif not isinstance(dimension, list) or not dimension:
        raise UserError(
            f"{where} must be a dotted key with a list of choices, or with a range such as "
            "{low: 1e-4, high: 1e-1, log: true}."
        )
    elif any(isinstance(choice, dict) for choice in dimension):
        raise UserError(f"{where} has a mapping as a choice. Give each of its keys a line in the space.")
    elif any(not _is_plain(value) for _, value in leaves(dimension)):
        raise UserError(f"{where} has a choice that DVC cannot record. Use finite numbers and quoted text.")


def _is_plain(value: Any) -> bool:
    is_finite = not isinstance(value, float) or math.isfinite(value)
    return is_finite and not isinstance(value, Date | bytes | set)


def edited_params(text: bytes, changes: Mapping[str, Any]) -> bytes:
    """Set dotted keys as `dvc exp run -S` does, which keeps the comments."""
    yaml, output = YAML(), io.BytesIO()
    values = yaml.load(text)
    for key, value in changes.items():
        *sections, last = key.split(".")
        node = values
        for depth, section in enumerate(sections, 1):
            if node.get(section) is None:
                node[section] = {}
            if not isinstance(node := node[section], dict):
                raise UserError(
                    f"params.yaml: {'.'.join(sections[:depth])} is no mapping, so it has no {last}."
                )
        node[last] = value
    yaml.dump(values, output)
    return output.getvalue()


def overrides(written: Mapping[str, Any], params: Mapping[str, Any]) -> list[str]:
    """Spell params as the values of `-S`. A key that params.yaml lacks needs a plus sign."""

    def sign(key: str) -> str:
        with suppress(LookupError, TypeError):
            node: Any = written
            for part in key.split("."):
                node = node[part]
            return ""
        return "+"

    return [
        f"{sign(key)}{key}={json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"
        for key, value in params.items()
    ]
