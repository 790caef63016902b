"""Names each run of a project, and every path under runs/ and results/."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from expcore.config.variants import BASE

RUNS = Path("runs")
PLAN = RUNS / "plan.json"
PLANS = RUNS / "plans"
VARIANT_RUNS = RUNS / "variants"
VARIANT_RESULTS = Path("results/variants")
RUN_FOLDERS = ("runs/train", "runs/eval", "runs/variants")
OUTPUTS = ("runs/plan.json", "runs/plans", *RUN_FOLDERS, "results")
"""The four stages write these."""

PREPARE = "prepare-run"


class Stage(NamedTuple):
    """DVC runs such a stage once for each run, under one name for the base and another for variants."""

    name: str
    variant_name: str
    module: str

    def name_for(self, variant: str | None) -> str:
        return self.variant_name if variant else self.name


TRAIN = Stage("train-wrapper", "train-variant", "stages.train_wrapper")
EVALUATE = Stage("evaluate", "evaluate-variant", "stages.evaluate")


@dataclass(frozen=True, kw_only=True)
class RunId:
    """A run of the base configuration has no variant, and prints as its bare seed."""

    variant: str | None = None
    seed: int

    def __str__(self) -> str:
        return f"{self.variant}-{self.seed}" if self.variant else str(self.seed)

    @staticmethod
    def parse(text: str) -> "RunId":
        variant, _, seed = text.rpartition("-")
        return RunId(variant=variant or None, seed=int(seed))

    @property
    def label(self) -> str:
        """This names the run in a message, after the word "seed"."""
        return f"{self.seed} of {self.variant}" if self.variant else str(self.seed)

    @property
    def train_folder(self) -> Path:
        return self._top / "train" / str(self.seed)

    @property
    def eval_folder(self) -> Path:
        return self._top / "eval" / str(self.seed)

    def stage_name(self, stage: Stage) -> str:
        return f"{stage.name_for(self.variant)}@{self}"

    def stage_arguments(self) -> list[str]:
        return [*(["--variant", self.variant] if self.variant else []), "--seed", str(self.seed)]

    def attempt_name(self, fingerprint: str) -> str:
        return f"{fingerprint[:12]}-{self}"

    @property
    def _top(self) -> Path:
        return VARIANT_RUNS / self.variant if self.variant else RUNS


def training_plan_folder(variant: str | None) -> Path:
    return PLANS / variant if variant else PLAN.parent


def evaluation_plan_folder(variant: str | None) -> Path:
    return PLANS / (variant or BASE)


def result_path(path: str, variant: str | None) -> str:
    """Turn the path of one of the base's files in results/ into that of the variant's."""
    return f"{VARIANT_RESULTS.as_posix()}/{variant}/{path.removeprefix('results/')}" if variant else path


def stored_runs(root: Path) -> set[RunId]:
    """Find the runs that have a trained or an evaluated folder."""
    tops = {None: root / RUNS} | {top.name: top for top in (root / VARIANT_RUNS).glob("*")}
    return {
        RunId(variant=variant, seed=int(folder.name))
        for variant, top in tops.items()
        for folder in (*top.glob("train/*"), *top.glob("eval/*"))
        if folder.name.isdecimal()
    }
