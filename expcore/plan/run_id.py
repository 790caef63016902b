"""Names each run of a project, and every path under runs/ and results/."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from expcore.config.variants import BASE, NAME

RUNS = Path("runs")
PLAN = RUNS / "plan.json"
PLANS = RUNS / "plans"
VARIANT_RUNS = RUNS / "variants"
VARIANT_RESULTS = Path("results/variants")
RUN_FOLDERS = ("runs/train", "runs/eval", "runs/variants")
OUTPUTS = ("runs/plan.json", "runs/plans", *RUN_FOLDERS, "results")
"""The paths that the four stages write."""

UNUSED = "unused.txt"
"""The only output of a stage whose seed its variant leaves out. DVC makes a stage for every seed."""

WORKSPACE = "workspace"
PREPARE, SUMMARIZE = "prepare-run", "summarize"


class Stage(NamedTuple):
    """A stage that DVC runs once for each run, under one name for the base and another for variants."""

    name: str
    variant_name: str
    module: str

    def name_for(self, variant: str) -> str:
        return self.name if variant == BASE else self.variant_name


TRAIN = Stage("train-wrapper", "train-variant", "stages.train_wrapper")
EVALUATE = Stage("evaluate", "evaluate-variant", "stages.evaluate")


@dataclass(frozen=True, kw_only=True)
class RunId:
    """Names a run. It prints as DVC's stages end: `wide-0`, or `0` for the base.

    This module alone knows that the base's names and paths are shorter than a variant's.
    """

    variant: str = BASE
    seed: int

    def __str__(self) -> str:
        return str(self.seed) if self.variant == BASE else f"{self.variant}-{self.seed}"

    @staticmethod
    def parse(text: str) -> "RunId":
        variant, _, seed = text.rpartition("-")
        return RunId(variant=variant or BASE, seed=int(seed))

    @staticmethod
    def from_record(variant: str | None, seed: int) -> "RunId":
        return RunId(variant=variant or BASE, seed=seed)

    @property
    def recorded_variant(self) -> str | None:
        """The variant as the stored formats give it, with null for the base."""
        return None if self.variant == BASE else self.variant

    @property
    def train_folder(self) -> Path:
        return self._top / "train" / str(self.seed)

    @property
    def eval_folder(self) -> Path:
        return self._top / "eval" / str(self.seed)

    def output(self, stage: Stage) -> Path:
        return self.train_folder if stage == TRAIN else self.eval_folder

    def stage_name(self, stage: Stage) -> str:
        return f"{stage.name_for(self.variant)}@{self}"

    def stage_arguments(self) -> list[str]:
        return [*([] if self.variant == BASE else ["--variant", self.variant]), "--seed", str(self.seed)]

    def attempt_name(self, fingerprint: str) -> str:
        return f"{fingerprint[:12]}-{self}"

    @property
    def _top(self) -> Path:
        return RUNS if self.variant == BASE else VARIANT_RUNS / self.variant


@dataclass(frozen=True)
class RunName:
    """The runs that a user names in a command: `wide`, `wide-0` or `0`, a revision, or `REVISION:wide-0`."""

    revision: str | None = None
    """A DVC experiment, a git revision or `workspace`, if the name has one."""
    variant: str | None = None
    """None for every configuration."""
    seed: int | None = None
    """None for every seed."""

    @staticmethod
    def parse(text: str, variants: Container[str], experiments: Container[str | None] = ()) -> "RunName":
        """Read a name. One of the `variants` that ends in a number, such as `size-64`, is taken whole.

        A name that one of the `experiments` shares with a variant or a run means the experiment.
        """
        if text == WORKSPACE or text in experiments:
            return RunName(text)
        revision, own = split_name(text)
        last = own or text
        if last == BASE or last in variants:
            return RunName(revision if own else None, last)
        variant, dash, seed = last.rpartition("-")
        if seed.isdecimal() and (not dash or variant == BASE or variant in variants):
            return RunName(revision if own else None, variant or BASE, int(seed))
        return RunName(revision, own)

    def includes(self, run: RunId) -> bool:
        return self.variant in (None, run.variant) and self.seed in (None, run.seed)


def split_name(name: str) -> tuple[str, str | None]:
    """Split `REVISION:variant`. Neither a branch nor an experiment can have a colon in its name."""
    revision, _, variant = name.rpartition(":")
    return (revision, variant) if revision and NAME.fullmatch(variant) else (name, None)


def training_plan_folder(variant: str) -> Path:
    return PLAN.parent if variant == BASE else PLANS / variant


def evaluation_plan_folder(variant: str) -> Path:
    return PLANS / variant


def result_path(path: str, variant: str) -> str:
    """Turn the path of one of the base's files in results/ into that of the variant's."""
    return path if variant == BASE else path.replace("results", f"{VARIANT_RESULTS.as_posix()}/{variant}", 1)


def stored_runs(root: Path) -> set[RunId]:
    """Find the runs that have a trained or an evaluated folder."""
    tops = {BASE: root / RUNS} | {top.name: top for top in (root / VARIANT_RUNS).glob("*")}
    return {
        RunId(variant=variant, seed=int(folder.name))
        for variant, top in tops.items()
        for folder in (*top.glob("train/*"), *top.glob("eval/*"))
        if folder.name.isdecimal()
    }
