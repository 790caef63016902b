"""`make compare-release`: trains under the release and under the working tree, and compares the bytes.

Both sides get the same project files, with the release's own stages. Their weights, history, runs/eval and
results/ must have the same bytes, and their last.pt the same states. The working tree may add files to
runs/eval, columns to its examples, fields to its records and what `as_released` takes out, and may drop the
RETIRED fields. `ARGS="adopt fp16"` picks configurations by parts of their names.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pyarrow import parquet

from benchmarks import crash_drill
from expcore.config.params import load_params
from tests import zoo
from tests.harness import REPOSITORY, Workspace
from tests.release.checkout import COMMIT, export_release, init_project

RECORD = "results/record.json"
RETIRED = ("means", "sample", "expcore", "changed_on_resume")
"""Of these fields, `expcore` is its version, which a resume then finds changed."""
STOPPED = 75
STOP_STEP = 8
# This becomes project/__init__.py, so it also runs in the processes that torchrun starts.
IMPORT_CHECK = """import os

import expcore

assert expcore.__path__[0] == os.environ["EXPECTED_EXPCORE"], f"expcore came from {expcore.__path__[0]}."
"""


class Failed(Exception):
    """A side could not run a configuration as it is meant to run."""


class Side:
    """Runs commands under the copy of expcore that lies in `source`."""

    def __init__(self, name: str, source: Path, env: dict[str, str]) -> None:
        self.name = name
        self._lock = threading.Lock()
        own = {"PYTHONPATH": str(source), "EXPECTED_EXPCORE": str(source / "expcore")}
        self._server = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("release_server.py")],
            # A stage sets the BLAS threads before it imports NumPy, which the server imports earlier.
            env=env | own | {"OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, space: Workspace, command: str, *, code: int = 0, **env: str) -> None:
        """Runs `python -m <command>` in the project, and requires the exit code `code`."""
        log = space.root.with_suffix(".log")
        request = {"folder": str(space.root), "command": command.split(), "env": env, "log": str(log)}
        assert self._server.stdin and self._server.stdout
        with self._lock:
            print(json.dumps(request), file=self._server.stdin, flush=True)
            answer = self._server.stdout.readline()
        if not answer:
            sys.exit(f"The server of the {self.name} has ended. Its error is above.")
        if int(answer) != code:
            raise Failed(f"`{command}` exited with {int(answer)} under the {self.name}. Read {log}.")

    def close(self) -> None:
        self._server.communicate()


@dataclass(frozen=True)
class Trial:
    """One side's copy of a configuration's project."""

    space: Workspace
    side: Side
    release: Side

    def run(self, command: str, code: int = 0) -> None:
        self.side.run(self.space, command, code=code)

    def require_starts(self, run: str, steps: list[int]) -> None:
        """A run that began again from step 0 would end in the same bytes, so a resume has to be checked."""
        starts = [start["step"] for start in self.space.json(f"{run}/provenance.json")["starts"]]
        if starts != steps:
            raise Failed(f"{run} started at the steps {starts} under the {self.side.name}, not at {steps}.")


def train(trial: Trial, seeds: tuple[int, ...] = (0,)) -> None:
    trial.run("stages.prepare_run")
    for seed in seeds:
        trial.run(f"stages.train_wrapper --seed {seed}")
        trial.run(f"stages.evaluate --seed {seed}")
    trial.run("stages.summarize")


def score_in_trainings_batches(space: Workspace) -> None:
    """The working tree always scores val so, and the release only with this evaluate.batch_size."""
    space.set({"evaluate.batch_size": load_params(space / "params.yaml").train.micro_batch_size})


def stop(space: Workspace, side: Side) -> None:
    side.run(space, "stages.prepare_run")
    cue = f"loss:{STOP_STEP - 1}:SIGTERM"  # The zoo counts the steps that are finished.
    side.run(space, "stages.train_wrapper --seed 0", code=STOPPED, ZOO_TRIP=cue)


def resume(trial: Trial, *, from_release: bool = False) -> None:
    stop(trial.space, trial.release if from_release else trial.side)
    train(trial)
    trial.require_starts("runs/train/0", [0, STOP_STEP])


def adopt(trial: Trial, changes: dict[str, Any]) -> None:
    stop(trial.space, trial.side)
    trial.space.set(changes)
    score_in_trainings_batches(trial.space)
    trial.run("expcore adopt")
    train(trial)
    trial.require_starts("runs/train/0", [0, STOP_STEP, STOP_STEP])


def warm_start(trial: Trial) -> None:
    train(trial)
    shutil.copy(trial.space / "runs/train/0/model.safetensors", trial.space / "project")
    trial.space.set({"train.init": {"path": "project/model.safetensors", "exclude": ["*4.*"]}})
    train(trial)


def script(trial: Trial) -> None:
    trial.run(f"script runs/script {STOP_STEP}", code=STOPPED)
    trial.run("script runs/script")
    trial.require_starts("runs/script", [0, STOP_STEP])


@dataclass(frozen=True)
class Configuration:
    params: dict[str, Any]
    """These dotted keys are set in the shipped params.yaml."""
    scenario: Callable[[Trial], None] = train
    redrawn: tuple[str, ...] = ()
    """These files are made from a history that has gained a column."""


def scheduler(name: str, interval: str, **params: Any) -> dict[str, Any]:
    target = f"torch.optim.lr_scheduler.{name}"
    return {"scheduler": {"target": target, "params": params, "interval": interval}}


SHIPPED = {"seeds": [0], "train.device": "cpu"}
HOMES = SHIPPED | {"data.path": "data/homes.csv", "train.batch_size": 9, "train.epochs": 5}
DRILL = crash_drill.BASE | {"task.params": {}, "runtime.checkpoint_steps": None}
STATEFUL = zoo.PROJECT | crash_drill.CONFIGURATIONS["EMA and a cosine schedule"]
FROZEN = STATEFUL | {
    "data": {"path": "data/homes.csv", "params": {"label": "heating"}},
    "model.target": "project.frozen.PartlyFrozen",
}
CONFIGURATIONS = {
    "the shipped ConvNet on the digits": Configuration(
        SHIPPED | {"evaluate.target": "project.evaluation.noisy_digits"}
    ),
    "regression with categories and missing values": Configuration(
        HOMES
        | {"data.params": {"label": "price"}, "task.target": "expcore.tasks.Regression"}
        | {"model.target": "expcore.models.MLP"}
    ),
    **{
        name: Configuration(DRILL | params, partial(train, seeds=tuple((DRILL | params)["seeds"])))
        for name, params in crash_drill.AS_IN_THE_RELEASE.items()
    },
    "augmentation in two workers": Configuration(zoo.PROJECT | {"runtime.workers": 2}),
    "a scheduler by step": Configuration(zoo.PROJECT | scheduler("OneCycleLR", "step", max_lr=0.05)),
    "a scheduler by epoch": Configuration(zoo.PROJECT | scheduler("ExponentialLR", "epoch", gamma=0.5)),
    "fp16 with clipping": Configuration(
        zoo.PROJECT | {"train.precision": "fp16", "train.clip_norm": 0.5},
        redrawn=("results/curves.svg", "results/plots/curves.csv", "results/trace.csv"),
    ),
    "LBFGS": Configuration(
        zoo.PROJECT | {"optimizer": {"target": "torch.optim.LBFGS", "params": {"lr": 0.1, "max_iter": 3}}}
    ),
    "early stopping with EMA": Configuration(STATEFUL | {"train.epochs": 40, "train.patience": 2}),
    "a warm start": Configuration(zoo.PROJECT, warm_start),
    "stopped and resumed": Configuration(STATEFUL, resume),
    "stopped under the release and resumed": Configuration(STATEFUL, partial(resume, from_release=True)),
    "frozen tensors, stopped under the release": Configuration(FROZEN, partial(resume, from_release=True)),
    "adopt after a new lr": Configuration(STATEFUL, partial(adopt, changes={"optimizer.params.lr": 0.01})),
    "adopt after a new batch size": Configuration(STATEFUL, partial(adopt, changes={"train.batch_size": 5})),
    "adopt after a new scheduler": Configuration(
        STATEFUL, partial(adopt, changes=scheduler("StepLR", "step", step_size=5))
    ),
    "a script, stopped and resumed": Configuration({}, script),
}


def outputs(root: Path) -> dict[str, Path]:
    patterns = ["runs/eval/**/*", "results/**/*", "runs/**/history.csv", "runs/**/*.safetensors"]
    patterns += ["runs/**/last.pt", "runs/script/snapshots/*", "runs/**/stats/*", "runs/**/images/**/*"]
    paths = (path for pattern in patterns for path in root.glob(pattern) if path.is_file())
    return {path.relative_to(root).as_posix(): path for path in paths}


def leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yields each value in a state under its dotted key, in a form that is equal only for the same bits."""
    if isinstance(value, torch.Tensor):
        yield key, (value.dtype, value.shape, value.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    elif isinstance(value, dict | list | tuple) and value:
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{key}.{name}")
    else:
        yield key, repr(value)


def changed_states(old: Path, new: Path) -> list[str]:
    checkpoints = [torch.load(path, weights_only=True) for path in (old, new)]
    last = checkpoints[1]
    if last["states"].get("selection", {}).get("validated") not in (None, last["step"]):
        for checkpoint in checkpoints:  # last.pt now precedes a last validation that was not due.
            del checkpoint["states"]["selection"]
    before, after = (dict(leaves(checkpoint["states"], "states")) for checkpoint in checkpoints)
    return [key for key in before | after if before.get(key) != after.get(key)]


def shared_fields(old: Any, new: Any, added: list[str], prefix: str = "") -> tuple[Any, Any]:
    """Returns both without the retired fields and the added ones, whose dotted keys go into `added`."""
    if isinstance(old, dict) and isinstance(new, dict):
        added += [prefix + key for key in new if key not in old]
        keys = [key for key in old if key not in RETIRED]
        pairs = {
            key: shared_fields(old[key], new.get(key, "<gone>"), added, f"{prefix}{key}.") for key in keys
        }
        return {key: pair[0] for key, pair in pairs.items()}, {key: pair[1] for key, pair in pairs.items()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        items = [shared_fields(*pair, added, prefix) for pair in zip(old, new, strict=True)]
        return [item[0] for item in items], [item[1] for item in items]
    return old, new


def as_released(name: str, content: bytes) -> bytes:
    """Takes out the note on a resume under another release, and the history's loss scale."""
    if name.endswith("history.csv") and b",loss_scale," in content:
        rows = [line.split(b",") for line in content.splitlines(keepends=True)]
        column = rows[0].index(b"loss_scale")
        return b"".join(b",".join(row[:column] + row[column + 1 :]) for row in rows)
    note = rb"Seed \d+ resumed after a change to packages\.expcore\..*\n\n"
    return re.sub(note, b"", content) if name.endswith("report.md") else content


def compare(old_root: Path, new_root: Path) -> tuple[list[str], list[str]]:
    """Returns the differences, and the additions that are allowed."""
    old, new = outputs(old_root), outputs(new_root)
    assert old, f"The release left nothing to compare in {old_root}."
    differences, additions = [], []
    for name in sorted(old | new):
        if name not in new:
            differences.append(f"{name} is missing")
        elif name not in old and name.startswith("runs/eval/"):
            additions.append(name)
        elif name not in old:
            differences.append(f"{name} is new")
        elif name.endswith(".pt"):
            if keys := changed_states(old[name], new[name]):
                more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
                differences.append(f"{name} ({keys[0]}{more})")
        elif name.endswith(".parquet"):
            theirs, ours = (parquet.read_table(side[name]) for side in (old, new))
            additions += [
                f"{column} in {name}" for column in ours.column_names if column not in theirs.column_names
            ]
            if not ours.select(theirs.column_names).equals(theirs, check_metadata=True):
                differences.append(name)
        else:
            before, after = old[name].read_bytes(), new[name].read_bytes()
            after = as_released(name, after)
            if name.endswith(("record.json", "evaluation.json")) and after.endswith(b"}\n"):
                fields: list[str] = []
                kept = shared_fields(json.loads(before), json.loads(after), fields)
                additions += [f"{field} in {name}" for field in dict.fromkeys(fields)]
                before, after = (json.dumps(each).encode() for each in kept)
            if before != after:
                differences.append(name)
    return differences, additions


def run_both(name: str, template: Workspace, folder: Path, release: Side, tree: Side) -> bool:
    """Prints the configuration's line, and returns whether the two sides agree."""
    configuration = CONFIGURATIONS[name]
    old = template.copy(folder / "release")
    old.set(configuration.params | {"train.track_code": "imports"})  # The default has changed.
    score_in_trainings_batches(old)
    old.commit()
    new = old.copy(folder / "tree")
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(configuration.scenario, [Trial(old, release, release), Trial(new, tree, release)]))
    except Failed as error:
        print(f"FAILED     {name}: {error}", flush=True)
        return False
    differences, additions = compare(old.root, new.root)
    additions += [f"a column in {name}" for name in differences if name in configuration.redrawn]
    differences = [name for name in differences if name not in configuration.redrawn]
    line = (
        f"DIFFERENT  {name}: {', '.join(differences)}, in {folder}" if differences else f"same       {name}"
    )
    print(line + (f" (added: {', '.join(additions)})" if additions else ""), flush=True)
    return not differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="parts of the names of configurations; by default all")
    words = parser.parse_args().words or [""]
    for word in words:
        if not any(word in name for name in CONFIGURATIONS):
            parser.error(
                f"No configuration has {word!r} in its name. They are:\n" + "\n".join(CONFIGURATIONS)
            )
    names = [name for name in CONFIGURATIONS if any(word in name for word in words)]

    scratch = Path(tempfile.mkdtemp(prefix="compare-release-")).resolve()
    source = export_release(scratch / "source")
    template = init_project(scratch / "template", source)
    template.write("project/__init__.py", IMPORT_CHECK)
    with (
        closing(Side("release", source, template.env)) as release,
        closing(Side("working tree", REPOSITORY, template.env)) as tree,
    ):
        same = sum(
            run_both(name, template, scratch / str(index), release, tree) for index, name in enumerate(names)
        )
    print(f"{same} of {len(names)} configurations give the same bytes as the release, {COMMIT}.")
    if same < len(names):
        sys.exit(f"The projects and their logs stay in {scratch}.")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
