"""Declares every key of params.yaml, with its type and default, and fills in what a stored config omits."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import PurePosixPath, PureWindowsPath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from expcore.config.values import Config, flatten, thaw
from expcore.config.variants import NAME, check_presets, check_variants, merge_variant

TRAIN_LOSS = "train/loss"
_REAL_SHARE = 0.05


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # steps: 1e5


def as_tuple(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        raise ValueError(f"must be a list, such as [{value if value is not None else 0}]")
    return tuple(value)


def _arguments(value: Any) -> Config:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise ValueError(f"must be a mapping of names to values, not {value!r}")
    return Config(value)


def _named_changes(check: Callable[[Mapping[Any, Any]], None], value: Any) -> Config:
    if not isinstance(value, Mapping):
        raise ValueError("must be a mapping of names to changes. For none, write {}")
    check(value)
    return Config(value)


def _location(text: str) -> str:
    if PurePosixPath(text).as_posix() == ".":
        raise ValueError("must name a file or folder: DVC cannot depend on the whole project")
    return PureWindowsPath(text).as_posix()


def _seeds(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if not seeds:
        raise ValueError("is empty. List at least one seed, such as [0]")
    for seed in seeds:
        if seeds.count(seed) > 1:
            raise ValueError(f"has {seed} repeated. List each seed once")
    return seeds


def as_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd])", value):
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value):
        return int(match[1] or 0) * 86400 + int(match[2]) * 3600 + int(match[3]) * 60 + int(match[4])
    raise ValueError(f"must be seconds, or a time such as 90m, 12h or 1:30:00, not {value!r}")


def _threads(value: Any) -> int | str:
    if value != "auto" and (type(value) is not int or value < 1):
        raise ValueError(f"must be auto or a whole number from 1 up, not {value!r}")
    return value  # type: ignore[no-any-return]


def _deterministic(value: Any) -> bool | str:
    if value != "strict" and not isinstance(value, bool):
        raise ValueError(f"must be true, false or strict, not {value!r}")
    return value  # type: ignore[no-any-return]


def _shard(value: Any) -> bool | list[str] | None:
    if value is None or isinstance(value, bool):
        return value or None
    names = [value] if isinstance(value, str) else value
    if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)):
        raise ValueError(f"must be true, null or a list of layer classes, such as [Block], not {value!r}")
    return list(names)


def _monitor(name: str) -> str:
    if not name.startswith("val/"):
        raise ValueError(
            f"must name a validation metric, such as val/{name.rpartition('/')[2]}, not {name!r}: "
            "only the validation split may choose. Or set it to null"
        )
    return name


def _scheduler_monitor(name: str) -> str:
    if name != TRAIN_LOSS and not name.startswith("val/"):
        raise ValueError(f"must be {TRAIN_LOSS} or a validation metric, such as val/loss, not {name!r}")
    return name


def _target(name: str) -> str:
    if "." not in name or not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"must be a dotted import path, such as project.models.ConvNet, not {name!r}")
    return name


Count = Annotated[int, BeforeValidator(_whole), Field(ge=1)]
Index = Annotated[int, Field(ge=0, lt=2**63)]
Seeds = Annotated[tuple[Index, ...], BeforeValidator(as_tuple), AfterValidator(_seeds)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Arguments = Annotated[Config, PlainValidator(_arguments), PlainSerializer(thaw)]
Variants = Annotated[Config, PlainValidator(partial(_named_changes, check_variants)), PlainSerializer(thaw)]
Presets = Annotated[Config, PlainValidator(partial(_named_changes, check_presets)), PlainSerializer(thaw)]
Location = Annotated[str, AfterValidator(_location)]
Monitor = Annotated[str, AfterValidator(_monitor)]
Name = Annotated[str, AfterValidator(_target)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", defer_build=True, serialize_by_alias=True
    )


class Target(Section):
    target: Name
    params: Arguments = Field(default_factory=Config)


class DataParams(Target):
    path: Location
    target: Name = "expcore.data.table"
    folds: Annotated[int, Field(ge=2)] | None = None


class OptimizerChoice(Target):
    closure: bool = False


class OptimizerChanges(Section):
    target: Name | None = None
    params: Arguments = Field(default_factory=Config)
    closure: bool | None = None


class OptimizerParams(OptimizerChoice):
    objectives: dict[str, OptimizerChanges] = Field(default_factory=dict)

    def for_objective(self, name: str) -> OptimizerChoice:
        """Apply an objective's changes. As in a variant, another target begins with no params."""
        changes = self.objectives.get(name, OptimizerChanges()).model_dump(exclude_none=True)
        merged = merge_variant({"optimizer": self.model_dump(exclude={"objectives"})}, {"optimizer": changes})
        return OptimizerChoice.model_validate(merged["optimizer"])

    def key_of(self, name: str, key: str = "") -> str:
        """Return the dotted key from which an objective takes `key`, or else that of its section."""
        own = flatten(self.objectives[name].model_dump(exclude_none=True)) if name in self.objectives else {}
        is_own = key in own if key else bool(own)
        return f"optimizer{f'.objectives.{name}' * is_own}.{key}".rstrip(".")


class Ticking(Section):
    interval: Literal["step", "epoch", "eval"] | None = None
    monitor: Annotated[str, AfterValidator(_scheduler_monitor)] | None = None


class SchedulerParams(Ticking, Target):
    pass


class EmaParams(Section):
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.999
    every: Count = 1
    warmup: bool = True

    def decay_at(self, step: int) -> float:
        """Return the decay of the update at `step`. The ramp is 1/10, 2/11, 3/12 and so on."""
        updates = step // self.every
        return min(self.decay, updates / (updates + 9)) if self.warmup else self.decay

    def stale_share(self, step: int) -> float | None:
        """Return the initial weights' share of the average at `step`, if it is large for want of a warmup."""
        updates = step // self.every
        share = self.decay**updates
        return share if updates and not self.warmup and share >= _REAL_SHARE else None


class InitParams(Section):
    path: Location | None = None
    parent: str | None = Field(None, alias="from")
    part: str | None = None
    exclude: Annotated[tuple[str, ...], BeforeValidator(as_tuple)] = ()
    partial: bool = False
    ema: bool = False
    trust: bool = False

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.parent is None):
            raise ValueError("needs exactly one of path, for a file, and from, for another configuration")
        return self


class TrainParams(Section):
    epochs: Count | None = None
    steps: Count | None = None
    batch_size: Count = 64
    micro_batches: Count = 1
    drop_last: bool = False
    clip_norm: Positive | None = None
    ema: EmaParams | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    threads: Annotated[Any, PlainValidator(_threads)] = 1
    processes: Count = 1
    sync_batchnorm: bool = False
    deterministic: Annotated[Any, PlainValidator(_deterministic)] = True
    compile: bool = False
    memory_format: Literal["contiguous", "channels_last"] = "contiguous"
    log_every: Count = 1
    eval_every: Count | None = None
    monitor: Monitor | None = "val/loss"
    patience: Count | None = None
    keep_every: Count | None = None
    init: InitParams | None = None
    loop: Target | None = None
    track_code: Literal["folder", "imports"] = "imports"
    portable: bool = False
    tf32: bool | None = None
    save: Literal["all", "trainable"] = "all"
    shuffle_buffer: Count | None = None
    continue_from: str | None = None
    shard: Annotated[Any, PlainValidator(_shard)] = None

    @property
    def micro_batch_size(self) -> int:
        """Return the most examples that a process takes at once. The val split is scored in such batches."""
        return -(-self.batch_size // (self.processes * self.micro_batches))

    def init_path(self, seed: int) -> str | None:
        """Return the file or folder of a seed's warm start, if it is given by its path."""
        return self.init.path.replace("{seed}", str(seed)) if self.init and self.init.path else None

    @property
    def init_folder(self) -> str | None:
        """Return the folder that contains every seed's warm start, or the one file that all seeds share."""
        path = self.init.path if self.init else None
        return (path.partition("{seed}")[0].rpartition("/")[0] or path) if path and "{seed}" in path else path

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("needs exactly one of train.epochs and train.steps. Set the other to null")
        if self.patience is not None and self.monitor is None:
            raise ValueError("has a patience but no monitor. Set train.monitor, or train.patience to null")
        if self.micro_batches * self.processes > self.batch_size:
            raise ValueError(
                f"cannot split a batch_size of {self.batch_size} over {self.processes} processes and "
                f"{self.micro_batches} micro_batches. train.batch_size counts the examples of all of them"
            )
        unshardable = {
            "train.loop": self.loop,
            "train.precision: fp16 (bf16 works)": self.precision == "fp16",
            "train.memory_format: channels_last": self.memory_format == "channels_last",
        }
        if self.shard and (key := next(filter(unshardable.get, unshardable), None)):
            raise ValueError(f"cannot shard a run with {key}. Change that, or set train.shard to null")
        return self


class TestSetParams(Section):
    path: Location
    target: Name | None = None
    params: Arguments = Field(default_factory=Config)


def _test_sets(value: Any) -> dict[str, Any]:
    """Check the names, and drop the null sets. The rest are sorted, since DVC sees no change of order."""
    if not isinstance(value, Mapping | None) or isinstance((value or {}).get("path"), str):
        raise ValueError("must map names to test sets, such as {shifted: {path: data/shifted.csv}}")
    sets = {name: spec for name, spec in (value or {}).items() if spec is not None}
    taken = ["train", "val", "test", "target", "params"]
    for name in sets:
        if not (isinstance(name, str) and NAME.fullmatch(name)):
            raise ValueError(
                f"cannot name a split {name!r}. Use text of up to 64 letters, digits, - and _, that begins "
                "with a letter or a digit"
            )
        if name.lower() in taken:
            raise ValueError(f"cannot name a split {name!r}, since that name is taken. Use another")
        taken.append(name.lower())
    return dict(sorted(sets.items()))


class EvaluateParams(Section):
    batch_size: Count = 256
    path: Location = "project/evaluation.py"
    target: Name | None = None
    params: Arguments = Field(default_factory=Config)
    data: Annotated[dict[str, TestSetParams], BeforeValidator(_test_sets)] = Field(default_factory=dict)


class RuntimeParams(Section):
    executor: Target | None = None
    workers: Index = 0
    gpus: Annotated[tuple[Index, ...], BeforeValidator(as_tuple), Field(min_length=1)] | None = None
    nodes: Count = 1
    checkpoint_seconds: Annotated[float, BeforeValidator(as_seconds), Field(ge=0)] | None = 60
    checkpoint_steps: Count | None = None
    time_limit: Annotated[Positive, BeforeValidator(as_seconds)] | None = None
    slice_tensors: bool = True
    tensorboard: bool = False
    loggers: Annotated[tuple[Target, ...], BeforeValidator(as_tuple)] = ()
    verbosity: Literal["debug", "info", "warning"] = "info"


class VerifyParams(Section):
    tolerances: Arguments = Field(default_factory=Config)

    @model_validator(mode="after")
    def _numbers(self) -> Self:
        for name, value in self.tolerances.items():
            if type(value) not in (int, float) or not value >= 0:
                raise ValueError(f"gives {name} the tolerance {value!r}. Use a number from 0 up")
        return self


class TrainingParams(Section):
    """The sections that can change the trained weights."""

    code: Location = "project"
    data: DataParams | None
    model: Target | None = None
    task: Target = Field(default_factory=lambda: Target(target="expcore.tasks.Classification"))
    optimizer: OptimizerParams | None = Field(
        default_factory=lambda: OptimizerParams(target="torch.optim.AdamW")
    )
    scheduler: SchedulerParams | None = None
    train: TrainParams

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.data is None and self.train.epochs is not None:
            raise ValueError("has no data, and so no epochs. Set train.steps, and set train.epochs to null")
        return self

    @property
    def folds(self) -> int | None:
        return self.data.folds if self.data else None

    def training(self) -> dict[str, Any]:
        """Return the training sections as plain values, with defaults filled in."""
        return dict(thaw(self.model_dump(include=set(TrainingParams.model_fields))))


class Params(TrainingParams):
    seeds: Seeds
    evaluate: EvaluateParams = Field(default_factory=EvaluateParams)
    runtime: RuntimeParams = Field(default_factory=RuntimeParams)
    verify: VerifyParams = Field(default_factory=VerifyParams)
    presets: Presets = Field(default_factory=Config)
    variants: Variants = Field(default_factory=Config)
    _written: "Params | None" = None
    """What params.yaml says, if the base is an Estimator and so uses less of it than its variants may."""


OMITTED: dict[str, Any] = {
    "data.folds": None,
    "optimizer.closure": False,
    "optimizer.objectives": {},
    "train.ema.warmup": False,
    "train.track_code": "folder",
    "train.portable": False,
    "train.tf32": None,
    "train.save": "all",
    "train.shuffle_buffer": None,
    "train.continue_from": None,
    "train.init.from": None,
    "train.shard": None,
}
"""The keys that a plan leaves out at these values, and that older runs and results lack altogether.

A new key of params.yaml gets a line here, with the value that runs had before it existed, and then retrains
nothing. The values are part of the stored formats, and stay as they are when a default changes.
"""


def filled(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a stored config with every key."""
    copy = thaw(config)
    for section, key, value in _places(copy):
        section.setdefault(key, thaw(value))
    return dict(copy)


def filled_flat(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a stored mapping of dotted keys with every key."""
    sections = {key.rpartition(".")[0] for key in params}
    absent = {key: value for key, value in flatten(OMITTED).items() if key not in params}
    return {**params, **{key: value for key, value in absent.items() if key.rpartition(".")[0] in sections}}


def shortened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy without the keys that `filled` would put back."""
    copy = thaw(config)
    for section, key, value in _places(copy):
        if key in section and section[key] == value:
            del section[key]
    return dict(copy)


def _places(config: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Yield the section, name and value of each omitted key whose section the config has."""
    for dotted, value in OMITTED.items():
        *parents, key = dotted.split(".")
        section: Any = config
        for name in parents:
            section = section.get(name) if isinstance(section, dict) else None
        if isinstance(section, dict):
            yield section, key, value
