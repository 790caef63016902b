"""Defines the JSON records in a run's folder. docs/formats.md describes them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, PlainSerializer

from expcore.config.schema import filled, shortened
from expcore.util import layout
from expcore.util.records import Record, RecordFile

Status = Literal["running", "stopped", "failed", "finished"]


class RunStatus(RecordFile):
    FILE = layout.STATUS
    kind: Literal["expcore run"]
    status: Status
    step: int
    error: str | None


class TaskRecord(RecordFile):
    """Holds what `load` and the summary need to know of a task without building its data."""

    FILE = layout.TASK
    goals: dict[str, str]
    info: dict[str, Any]
    sizes: dict[str, int]
    total_steps: int
    buffers: dict[str, int] = {}
    """By these checksums of the buffers as they were built, `adopt` tells an edit from training."""


class Plan(RecordFile):
    """Holds all that can change the weights. It is the first link of the chain of digests."""

    FILE = "plan.json"
    fingerprint: str
    config: Annotated[dict[str, Any], AfterValidator(filled), PlainSerializer(shortened)]
    inputs: dict[str, str]
    data: str
    key_orders: dict[str, list[str]] | None = None
    """These arguments are mappings. A new order of their keys changes this file, so that DVC retrains."""


class GitState(Record):
    commit: str | None = None
    branch: str | None = None
    dirty: bool = False
    remote: str | None = None


class Origin(Record):
    git: GitState | None = None
    experiment: str | None = None
    command: str = ""
    host: str = ""
    cpu: str | None = None


class Start(Origin):
    """Describes one process's share of a run: its first start, or a resume."""

    time: str
    step: int = 0
    seconds: float = 0.0
    changes: list[str] = []
    replaced: dict[str, list[str]] = {}
    """This names what a resume found changed, under `environment`, `packages` and `modules`."""
    patch: str | None = None


class Adoption(Record):
    fingerprint: str
    step: int
    differences: list[str]
    other_data: bool = False


class Best(Record):
    step: int
    value: float | None


class Provenance(Origin, RecordFile):
    """Says who made a run, where and how. No other record holds a time or a host."""

    FILE = layout.PROVENANCE
    seed: int
    variant: str | None = None
    devices: list[str] = []
    installed: dict[str, str] = {}
    adopted: list[Adoption] = []
    nondeterministic: list[str] = []
    starts: list[Start] = []
    seconds: float = 0.0
    plan: Plan | None = None
    """A script's run has no plan."""
    parameters: list[dict[str, Any]] | None = None
    modules: dict[str, str] = {}
    imported: list[str] = []
    """These are the top-level modules, other than Python's own, that were imported as training began."""
    environment: dict[str, Any] = {}
    key_orders: dict[str, list[str]] | None = None
    """The run's targets saw these mappings of params.yaml with their keys in this order."""
    kernels: dict[str, str] = {}
    """The math libraries choose their kernels by these, beyond what `environment` holds."""
    variables: dict[str, list[str | None]] = {}
    """The project's code read these environment variables. A resume can add a second value."""
    packages: dict[str, str] = {}
    """The code uses these packages, beyond those of `environment`."""
    steps: int | None = None
    best: Best | None = None
    weights: str | None = None
    """This is the SHA-256 of model.safetensors. An older run may lack it."""
