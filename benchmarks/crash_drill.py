"""`make drill`: kills real pipelines at random times and fills their disk, then compares their bytes.

Each run must end with the weights, history, evaluation and results/ of one that nothing interrupted.
The full disk is a small tmpfs, which takes root to mount. `ARGS=--no-disk` leaves it out.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.drill_ways import NEW_CHECKPOINT, ExpRun, Queue, Recording, Repro, SideBySide, Sweep
from expcore.dvc.repair import find_damage
from expcore.runs.folder import files_in
from expcore.util.layout import LAST_SHARDS, saved_checkpoints, shard_records
from tests import zoo
from tests.harness import Workspace, wait_for

BASE = {**zoo.PROJECT, "train.epochs": 40, "task.params": {"pause": 0.005}, "runtime.checkpoint_steps": 1}
PLATEAU = {"target": "torch.optim.lr_scheduler.ReduceLROnPlateau", "params": {"patience": 1}}
VARIANTS = {"variants": {"wide": {"model": {"params": {"width": 16}}}}, "train.epochs": 20}
STREAM = {
    "data.target": "project.zoo.streams",
    "train.epochs": None,
    "train.steps": 240,
    "train.shuffle_buffer": 10,
}
AS_IN_THE_RELEASE: dict[str, dict[str, Any]] = {
    "dropout, BatchNorm and augmentation": {},
    "EMA and a cosine schedule": {
        "train.ema": {"decay": 0.9, "warmup": True},
        "scheduler": {"target": "expcore.schedules.WarmupCosine"},
    },
    "micro-batches, clipping and bf16": {
        "train.micro_batches": 3,
        "train.clip_norm": 1,
        "train.precision": "bf16",
    },
    "two objectives": {"task.target": "project.zoo.Rivals"},
    "a plateau schedule and early stopping": {
        "scheduler": PLATEAU,
        "train.patience": 25,
        "train.eval_every": 4,
    },
    "weighted sampling of tensors, in steps": {
        "data.params": {"augment": False, "weighted": True},
        **{"train.epochs": None, "train.steps": 200, "train.log_every": 3, "train.keep_every": 50},
    },
    "large checkpoints": {"model.params": {"width": 40_000}, "train.epochs": 12, "task.params": {}},
    "the user's own loop": {"train.loop": {"target": "project.zoo.own_loop"}, "runtime.checkpoint_steps": 7},
    "two seeds": {"seeds": [0, 1], "train.epochs": 20},
    "two processes": {"train.processes": 2},
}
"""`make compare-release` trains these too, so they use only what the release has."""
WORKERS, RECORDING = "one worker of expcore repro -j", "the recording"
RANKS = "one rank of a sharded run"
SHARDED = {"train.processes": 2, "train.shard": True, "train.ema": {"decay": 0.9}, "train.clip_norm": 1}
CONFIGURATIONS = AS_IN_THE_RELEASE | {
    "variants": VARIANTS,
    "a stream with a state": STREAM,
    "a stream that is read again": STREAM | {"data.params": {"stateful": False}},
    "a sharded run": SHARDED,
    RANKS: SHARDED | AS_IN_THE_RELEASE["large checkpoints"] | {"train.processes": 3},
    "dvc exp run": {},
    "the queue": {},
    "expcore repro -j": VARIANTS | {"seeds": [0, 1]},
    "a sweep": {"train.epochs": 6},
    WORKERS: VARIANTS | {"seeds": list(range(6))},
    RECORDING: VARIANTS | {"seeds": list(range(6)), "train.epochs": 1},
}
SHARES = {"dvc exp run": 3, "expcore repro -j": 3, "a sweep": 2, RANKS: 3, WORKERS: 50, RECORDING: 19}
"""How many times as many kills these get as each of the others. The last two cost no import of torch."""
WAYS = {"dvc exp run": ExpRun(), "the queue": Queue(), "expcore repro -j": SideBySide(), "a sweep": Sweep()}
UNRECORDED = """
from expcore.cli.main import app
from expcore.commands.repro import command
command.record, command._RECORD_SECONDS = lambda root, steps: exit(1), float("inf")
app(["repro", "-j", "2"])
"""
"""Trains and evaluates every run, and ends before the first is recorded."""
LOCK = "a moment that left one of DVC's lock files for `expcore doctor --fix` to repair"


def cue_came(space: Workspace, process: Any, cue: str) -> Callable[[], bool]:
    def saved() -> set[Path]:
        with suppress(OSError):
            return {path for run in space.root.glob(".expcore/attempts/*") for path in saved_checkpoints(run)}
        return set()

    before = saved()
    if cue == NEW_CHECKPOINT:
        return lambda: bool(saved() - before) or "Running stage 'evaluate" in process.log.read_text()
    return lambda: bool(re.search(cue, process.log.read_text()))


def start_and_wait(space: Workspace, way: Repro, rng: random.Random, cue: str, seconds: float) -> Any:
    space.set({"runtime.workers": rng.choice([0, 0, 2])})
    process = way.start(space)
    came = cue_came(space, process, cue)
    wait_for(lambda: process.poll() is not None or came(), 300)
    time.sleep(rng.uniform(0, seconds))
    return process


def where(space: Workspace, log: str) -> str:
    stage = (re.findall(r"Running stage '([\w-]+)", log) or ["DVC's start"])[-1]
    latest = log.rpartition("Running stage")[2]
    if not stage.startswith("train-"):
        return stage
    if re.search("Trained |finished attempt", latest):
        return "handing outputs to DVC"
    if ", in the attempt" not in latest:
        return "train-wrapper's start"
    writing = any(space.root.glob(".expcore/attempts/*/checkpoints/**/.*"))
    return "writing a checkpoint" if writing else "training"


def repair_dvcs_lock(space: Workspace) -> bool:
    """DVC rewrites two lock files in place. Cut short, either stops it until it is repaired."""
    if not find_damage(space.root):
        return False
    # The lock also counts as damaged while it names a killed DVC that the system has yet to reap.
    # That can end by itself before the doctor looks.
    printed = space.expcore("doctor", "--fix", code=None).output
    assert not find_damage(space.root), printed
    return "It is repaired." in printed


def finish(space: Workspace, way: Repro, expected: dict[str, bytes] | None) -> dict[str, bytes]:
    outcome = way.finish(space)
    if expected is not None and outcome != expected:
        names = [name for name in expected | outcome if expected.get(name) != outcome.get(name)]
        raise AssertionError(f"{names} differ in {space.root}")
    way.reset(space)
    return outcome


def kill_at_random(folder: Path, name: str, kills: int, seed: int) -> Counter[str]:
    rng, landed = random.Random(f"{seed} {name}"), Counter[str]()
    with closing(Workspace.create(folder / "project", BASE | CONFIGURATIONS[name])) as space:
        way = WAYS.get(name, Repro())
        expected = finish(space, way, None)
        while landed.total() < kills:
            for cue, seconds in way.cues[: kills - landed.total()]:
                process = start_and_wait(space, way, rng, cue, seconds)
                way.kill(space, process)
                log = process.log.read_text()
                assert process.returncode <= 0, f"{name}: the command failed by itself:\n{log}"
                if process.returncode:
                    place = where(space, log) if way.names_stages else name
                    landed[LOCK if repair_dvcs_lock(space) else place] += 1
                    way.recover(space)
            finish(space, way, expected)
    print(f"{name}: the same bytes after {landed.total()} kills", flush=True)
    return landed


def kill_workers(folder: Path, name: str, kills: int, seed: int) -> Counter[str]:
    """Kill one worker after another while the command goes on. Each kill must fail one run at most."""
    rng, way, landed = random.Random(f"{seed} {name}"), SideBySide(), 0
    with closing(Workspace.create(folder / "project", BASE | CONFIGURATIONS[name])) as space:
        expected = finish(space, way, None)
        while landed < kills:
            process, killed = way.start(space), set()
            while process.poll() is None:
                time.sleep(rng.uniform(0, 0.8))
                with suppress(psutil.Error, IndexError):
                    servers = [child for child in process.children() if "forkserver" in str(child.cmdline())]
                    worker = rng.choice([worker for server in servers for worker in server.children()])
                    # Half of the kills leave the worker's trainer behind, or take it alone.
                    for victim in rng.choice(
                        [[worker], worker.children()[:1], *[[worker, *worker.children()]] * 2]
                    ):
                        victim.kill()
                        killed.add(worker)
            log = process.log.read_text()
            failed = re.findall(r"Not finished: run (.*?)\. ", log)
            assert "Traceback" not in log and sum(len(names.split()) for names in failed) <= len(killed), log
            landed += len(killed)
            if process.returncode == 0:
                finish(space, way, expected)
        finish(space, way, expected)
    print(f"{name}: the same bytes after {landed} kills", flush=True)
    return Counter({name: landed})


def kill_ranks(folder: Path, name: str, kills: int, seed: int) -> Counter[str]:
    """Kill any one rank as it starts, trains, saves or evaluates. The final state must be the same too."""
    rng, way, landed = random.Random(f"{seed} {name}"), Repro(), Counter[str]()
    cues = [(", in the attempt", 1.0), *[(NEW_CHECKPOINT, 1.0)] * 6, ("Running stage 'evaluate", 12.0)]
    with closing(Workspace.create(folder / "project", BASE | CONFIGURATIONS[name])) as space:

        def outcome() -> dict[str, bytes]:
            found, last = way.finish(space), files_in(space / "runs/train/0" / LAST_SHARDS)
            found |= {file: path.read_bytes() for file, path in last.items()}
            way.reset(space)
            return found

        expected = outcome()
        while landed.total() < kills:
            for cue, seconds in cues[: kills - landed.total()]:
                process, victim = start_and_wait(space, way, rng, cue, seconds), None
                with suppress(psutil.Error, IndexError):
                    children = process.children(recursive=True)
                    ranks = [child for child in children if child.cmdline()[2:3] == ["expcore.pipeline.rank"]]
                    (victim := rng.choice(ranks)).kill()
                code, log = process.wait(300), process.log.read_text()
                assert victim or not code, f"{name}: the command failed by itself:\n{log}"
                if code:
                    saves = space.root.glob(".expcore/attempts/*/**/*.shards")
                    in_save = any(not shard_records(save) for save in saves)
                    landed[f"{name}, in {'a save' if in_save else where(space, log)}"] += 1
            assert outcome() == expected, f"the outputs differ in {space.root}"
    print(f"{name}: the same bytes after {landed.total()} kills", flush=True)
    return landed


def kill_recording(folder: Path, name: str, kills: int, seed: int) -> Counter[str]:
    """Kill `expcore repro` as it records a trained study. No run may be lost, or train again."""
    rng, way, landed = random.Random(f"{seed} {name}"), Recording(), Counter[str]()
    with closing(Workspace.create(folder / "trained", BASE | CONFIGURATIONS[name])) as trained:
        trained.run(sys.executable, "-c", UNRECORDED, code=1)
        with closing(trained.copy(folder / "whole")) as whole:
            process = way.start(whole)
            wait_for(lambda: "Recording" in process.log.read_text(), 300)
            began = time.monotonic()
            wait_for(lambda: "summarize" in process.log.read_text(), 300)
            seconds = time.monotonic() - began
            assert process.wait() == 0, process.log.read_text()
            expected = whole.outcome()
        while landed.total() < kills:
            with closing(trained.copy(folder / "project")) as space:
                for _ in range(20):
                    process = way.start(space)
                    came = cue_came(space, process, "Recording|Restoring|summarize")
                    wait_for(lambda: process.poll() is not None or came(), 300)  # noqa: B023
                    time.sleep(rng.uniform(0, seconds))
                    way.kill(space, process)
                    log = process.log.read_text()
                    assert process.returncode <= 0 and ", in the attempt" not in log, log
                    landed[name] += "Recording" in log and "summarize" not in log
                    if "summarize" in log or process.returncode == 0:
                        break
                assert ", in the attempt" not in space.run(*way.command).output
                assert json.loads(space.dvc("status", "--json").stdout) == {}
                assert space.outcome() == expected, f"the outputs differ in {space.root}"
            shutil.rmtree(space.root)
    print(f"{name}: the same bytes after {landed.total()} kills", flush=True)
    return landed


@contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", folder], check=True)


def fill_at_random(folder: Path, fills: int, seed: int) -> None:
    """The project, its attempts and DVC's cache all lie on the disk that fills."""
    rng, changes = random.Random(seed), BASE | {"model.params": {"width": 4000}, "train.epochs": 100}
    with small_disk(folder / "project") as disk, closing(Workspace.create(disk, changes)) as space:
        expected, ballast = finish(space, Repro(), None), disk / "ballast"
        for _ in range(fills):
            process = start_and_wait(space, Repro(), rng, NEW_CHECKPOINT, 0.3)
            with ballast.open("wb", buffering=0) as file:
                while process.poll() is None:  # old checkpoints go, so keep taking what comes free
                    with suppress(OSError):
                        file.write(bytes(2**24))
                    time.sleep(0.001)
            log = process.log.read_text()
            assert process.returncode and "No space left" in log and "Traceback" not in log, log
            ballast.unlink()
            repair_dvcs_lock(space)
        finish(space, Repro(), expected)
    print(f"a full disk: a clear error {fills} times, then the same bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="at least this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--no-disk", action="store_true")
    parser.add_argument(
        "names", nargs="*", default=list(CONFIGURATIONS), help="configurations; by default all"
    )
    args = parser.parse_args()
    scratch, shares = (
        Path(tempfile.mkdtemp(prefix="drill-")),
        {name: SHARES.get(name, 1) for name in args.names},
    )
    each = -(-args.kills // sum(shares.values()))
    drills = {WORKERS: kill_workers, RANKS: kill_ranks, RECORDING: kill_recording}
    print(f"Working in {scratch}, which stays if the drill fails.", flush=True)
    if not args.no_disk:
        fill_at_random(scratch / "disk", 5, args.seed)
    with ThreadPoolExecutor(args.jobs) as pool:
        jobs = [
            pool.submit(
                drills.get(name, kill_at_random), scratch / str(index), name, each * shares[name], args.seed
            )
            for index, name in enumerate(sorted(shares, key=lambda name: -shares[name]))
        ]
    landed = sum((job.result() for job in jobs), Counter[str]())
    print(f"{landed.total()} kills, and every run ended in the same bytes. They fell in:")
    for place, number in landed.most_common():
        print(f"{number:5} {place}")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
