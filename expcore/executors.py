"""Provides the choices for `runtime.executor`, which says where `expcore repro` and `expcore sweep` run."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from expcore.config.params import validate
from expcore.config.schema import Arguments, Count, Index, Section, Target, as_seconds, as_tuple
from expcore.config.values import Config, thaw
from expcore.errors import UserError, suggestion

__all__ = ["Dask", "Slurm"]

_SET_BY_EXPCORE = (
    *("array", "chdir", "clusters", "dependency", "error", "job-name", "output", "signal", "wrap"),
    *("account", "cpus-per-task", "mem", "nodes", "ntasks", "ntasks-per-node", "partition", "time"),
)


def _duration(value: Any) -> Any:
    if not isinstance(value, str):  # SLURM counts a bare number in minutes, and params.yaml in seconds.
        raise ValueError(f"needs a unit, as in {value}m or 12h")
    return as_seconds(value)


Duration = Annotated[float, BeforeValidator(_duration)]
Line = Annotated[str, Field(pattern=r"^[^\r\n]+$")]


class Slurm(Section):
    """Submits each run as a SLURM job, which saves before its time limit and is requeued.

    runtime:
      executor: {target: expcore.executors.Slurm, params: {partition: gpu, time: 12h, gpus: 1}}
    """

    partition: Line | None = None
    account: Line | None = None
    time: Duration = 4 * 3600
    save_time: Duration = 300
    """How long before the limit a run is told to save. It is at most a third of `time`."""
    gpus: Index | Line | None = None
    """The GPUs on each node, such as 1 or "a100:1". Under `train.device: cuda`, one for each process."""
    cpus: Count | None = None
    """The CPUs on each node. By default, one for each thread and data worker of its processes."""
    memory: Line | None = None
    options: Arguments = Field(default_factory=Config)
    """Further options of sbatch, such as {qos: long, exclusive: true}."""
    setup: Annotated[tuple[str, ...], BeforeValidator(as_tuple)] = ()
    """Shell commands that begin each job, such as `module load cuda`."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.time < 120:
            raise ValueError("needs a time of at least 2m, since SLURM's warning can come a minute early")
        if taken := [name for name in self.options if name.replace("_", "-") in _SET_BY_EXPCORE]:
            raise ValueError(
                f"has the option {taken[0]}, which expcore sets itself. Remove it, or use its own key"
            )
        return self


class Dask(Section):
    """Runs each run in a fresh process on a worker of a Dask cluster that you have started.

    runtime:
      executor: {target: expcore.executors.Dask, params: {address: "tcp://127.0.0.1:8786"}}
    """

    address: Line | None = None
    scheduler_file: Line | None = None
    resources: dict[str, Annotated[float, Field(ge=0)]] = {}
    """What a run needs of the resources that the workers declare, such as {GPU: 1}."""

    @property
    def scheduler(self) -> str | None:
        return self.address or self.scheduler_file

    @model_validator(mode="after")
    def _one_scheduler(self) -> Self:
        if (self.address is None) == (self.scheduler_file is None):
            raise ValueError("needs exactly one of address and scheduler_file")
        return self


def executor_settings(spec: Target, key: str = "runtime.executor") -> Slurm | Dask:
    """Validate the params of `runtime.executor`, which messages call `key`."""
    kinds: dict[str, type[Slurm | Dask]] = {f"{__name__}.{kind.__name__}": kind for kind in (Slurm, Dask)}
    if spec.target not in kinds:
        raise UserError(
            f"params.yaml: {key}.target: {spec.target} is no executor.{suggestion(spec.target, kinds)}"
        )
    return validate(kinds[spec.target], thaw(spec.params), "params.yaml", f"{key}.params.")
