"""A study of many variants: side by side against `dvc repro`, its cost as it grows, and its check."""

import shutil
import statistics
from functools import partial
from pathlib import Path

from benchmarks.measuring import interleaved, ratio, show, target
from benchmarks.pipelines import seconds, shipped
from tests.harness import Workspace
from tests.release.checkout import export_release


def with_variants(space: Workspace, count: int, seeds: int) -> Workspace:
    variants = {
        f"v{index}": {"optimizer": {"params": {"lr": 0.001 + index / 10**4}}} for index in range(count)
    }
    space.set({"variants": variants, "seeds": list(range(seeds))})
    return space


def study(folder: Path, rounds: int) -> None:
    space, outcomes = with_variants(shipped(folder / "study"), 8, 5), set()

    def afresh(*command: str) -> float:
        for name in ("runs", "results", ".dvc/cache", ".expcore"):
            shutil.rmtree(space / name, ignore_errors=True)
        (space / "dvc.lock").unlink(missing_ok=True)
        taken = seconds(space, *command)
        outcomes.add(frozenset(space.outcome().items()))
        assert len(outcomes) == 1, "the outputs differ"
        return taken

    contenders = {
        "dvc repro": partial(afresh, "dvc", "repro"),
        "expcore repro -j 2": partial(afresh, "expcore", "repro", "-j", "2"),
    }
    show(
        "The base and 8 variants, with 5 seeds", "s", samples := interleaved(contenders, max(1, rounds // 3))
    )
    target("over dvc repro", ratio(samples, "expcore repro -j 2", "dvc repro"), 0.2)


def tiny_study(folder: Path, runs: int) -> Workspace:
    """Return a study with five seeds, in which each run takes one step of a small network."""
    space = with_variants(Workspace.create(folder, {"train.device": "cpu"}), runs // 5 - 1, 5)
    model = {"target": "expcore.models.MLP", "params": {"hidden": [8]}}
    space.set({"model": model, "train.epochs": None, "train.steps": 1, "runtime.verbosity": "warning"})
    return space


def growth(folder: Path, rounds: int) -> None:
    """Time whole studies of tiny runs, nearly all of whose time is expcore's and DVC's own."""

    def share(runs: int) -> float:
        space = tiny_study(folder / str(runs), runs)
        taken = seconds(space, "expcore", "repro", "-j", "2")
        shutil.rmtree(space.root)
        return taken / runs

    space = shipped(folder / "idle")
    contenders = {
        "import torch": lambda: statistics.median(
            seconds(space, "python", "-c", "import torch") for _ in range(5)
        ),
        "a run's share of a study of 100": partial(share, 100),
        "a run's share of a study of 1,000": partial(share, 1000),
    }
    show(
        "expcore repro -j 2, with the recording", "s", samples := interleaved(contenders, max(1, rounds // 3))
    )
    torch, small, large = contenders
    target("in 100 over import torch", ratio(samples, small, torch), 0.3)
    target("in 1,000 over in 100", ratio(samples, large, small), 1.25)


def lengths(folder: Path, rounds: int) -> None:
    """Train four lengths that each end in a decay: from nothing, and as branches of one trunk."""
    unit = 4000
    ends = [count * unit for count in (1, 2, 3, 4)]

    def variant(steps: int, decay: int, parent: str | None = None) -> dict[str, object]:
        return {"train": {"steps": steps, "continue_from": parent}, "scheduler": {"params": {"decay": decay}}}

    # The base is the shortest run in one study, and the start of the trunk in the other.
    apart = {f"end-{end}": variant(end, end // 10) for end in ends[1:]}
    branched, trunk = {}, "base"
    for end in ends:
        if end not in (ends[0], ends[-1]):
            branched[f"trunk-{end}"] = variant(end * 9 // 10, 0, trunk)
            trunk = f"trunk-{end}"
        branched[f"end-{end}"] = variant(end, end // 10, trunk)
    outcomes = set()

    def study_of(steps: int, decay: int, variants: dict[str, dict[str, object]]) -> float:
        schedule = {
            "target": "expcore.schedules.WarmupStableDecay",
            "params": {"warmup": 100, "decay": decay},
        }
        settings = {"seeds": [0], "train.epochs": None, "train.steps": steps, "train.eval_every": 500}
        space = Workspace.create(
            folder / "lengths", {**settings, "scheduler": schedule, "variants": variants}
        )
        taken = seconds(space, "expcore", "repro")
        longest = space / f"runs/variants/end-{ends[-1]}/train/0"
        outcomes.add(tuple((longest / name).read_bytes() for name in ("model.safetensors", "history.csv")))
        assert len(outcomes) == 1, "the outputs differ"
        shutil.rmtree(space.root)
        return taken

    contenders = {
        "from nothing": partial(study_of, unit, unit // 10, apart),
        "from one trunk": partial(study_of, unit * 9 // 10, 0, branched),
    }
    show("Four lengths, under expcore repro", "s", samples := interleaved(contenders, max(1, rounds // 3)))
    steps_saved = 1 - (ends[-1] + sum(ends[:-1]) // 10) / sum(ends)
    time_saved = 1 - ratio(samples, "from one trunk", "from nothing")
    print(f"  It saves {steps_saved:.0%} of the steps, and {time_saved:.0%} of the time.")
    target("the share of the steps' saving that is lost", 1 - time_saved / steps_saved, 0.15)


def check(folder: Path, rounds: int) -> None:
    """Time `expcore check` with no variant and with four, under the release and under the working tree."""
    release = export_release(folder / "release")
    spaces = []
    for count in (0, 4):
        space = Workspace.create(folder / str(count), {})
        shutil.copy(release / "params.yaml", space.root)  # The release would refuse a newer key.
        spaces.append(with_variants(space, count, 1))

    def further(**env: str) -> float:
        alone, study = (seconds(space, "expcore", "check", **env) for space in spaces)
        return (study - alone) / 4

    contenders = {"the release": partial(further, PYTHONPATH=str(release)), "the working tree": further}
    samples = interleaved(contenders, max(1, rounds // 2))
    show("expcore check, for each further variant", "s", samples)
    target("over the release", ratio(samples, "the working tree", "the release"), 0.2)
