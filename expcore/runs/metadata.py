"""Defines the JSON records in a run's folder. docs/formats.md describes them."""

from typing import Annotated, Any, ClassVar, Literal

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
    """What `load` and the summary need to know of a task without building its data."""

    FILE = layout.TASK
    goals: dict[str, str]
    info: dict[str, Any]
    sizes: dict[str, int]
    total_steps: int
    buffers: dict[str, int] = {}
    """The checksums of the newly built buffers, by which `adopt` tells an edit from training."""


class Plan(RecordFile):
    """Every input that can change the weights. It is the first link of the chain of digests."""

    FILE = "plan.json"
    fingerprint: str
    config: Annotated[dict[str, Any], AfterValidator(filled), PlainSerializer(shortened)]
    inputs: dict[str, str]
    data: str
    key_orders: dict[str, list[str]] | None = None
    """The key order of each argument that is a mapping. It is stored so that a new order retrains."""
    parents: dict[str, str] | None = None
    """The fingerprint of each configuration that the training builds on."""
    seeds: dict[str, list[int]] | None = None
    """The own seeds of the configuration and its ancestors. Only plan.json has them, for DVC to see."""


class GitState(Record):
    commit: str | None = None
    branch: str | None = None
    dirty: bool = False
    remote: str | None = None


class Frozen(RecordFile):
    """Marks a copy of a project in which a cluster's jobs run, and says where it was taken from."""

    FILE = "frozen.json"
    PATCH: ClassVar[str] = "code.patch"
    workspace: str
    git: GitState | None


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
    """The names that a resume found changed, under `environment`, `packages` and `modules`."""
    patch: str | None = None


class Adoption(Record):
    fingerprint: str
    step: int
    differences: list[str]
    other_data: bool = False
    exact: bool | None = None
    """Whether the run still ends as one from nothing would."""


class Parent(Record):
    """Identifies a trained run that another has used."""

    seed: int
    plan: str
    weights: str
    history: str | None = None
    """The SHA-256 of history.csv, which stands for the whole state of a run that is continued."""
    ancestors: dict[str, str] = {}
    adopted: list[Adoption] = []

    def is_same(self, other: "Parent") -> bool:
        return (self.seed, self.weights, self.history) == (other.seed, other.weights, other.history)


class Best(Record):
    step: int
    value: float | None


class Provenance(Origin, RecordFile):
    """Says who made a run, where and how. No other record has a time or a host."""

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
    """The run's plan, or None for a script."""
    parameters: list[dict[str, Any]] | None = None
    modules: dict[str, str] = {}
    imported: list[str] = []
    """The top-level modules, other than Python's own, that were imported as training began."""
    environment: dict[str, Any] = {}
    key_orders: dict[str, list[str]] | None = None
    """The key order in which the run's targets saw each mapping of params.yaml."""
    defaults: dict[str, Any] | None = None
    """The plain default arguments of the run's targets, by dotted key."""
    kernels: dict[str, str] = {}
    """The CPU features and variables that choose the math libraries' kernels, beyond `environment`."""
    variables: dict[str, list[str | None]] = {}
    """The environment variables that the project's code read. A resume can add a second value."""
    packages: dict[str, str] = {}
    """The versions of the packages that the code uses, beyond those of `environment`."""
    steps: int | None = None
    best: Best | None = None
    weights: str | None = None
    """The SHA-256 of model.safetensors. An older run may lack it."""
    parents: dict[str, Parent] = {}
    """The runs that training has built on, by their configurations' names."""

    @property
    def inexact_adoptions(self) -> list[Adoption]:
        """List the adoptions, here or in an ancestor, after which a fresh run may end otherwise."""
        inherited = [
            change.model_copy(update={"differences": [f"in {name}, {line}" for line in change.differences]})
            for name, parent in self.parents.items()
            for change in parent.adopted
        ]
        return inherited + [change for change in self.adopted if not change.exact]
