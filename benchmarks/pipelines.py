"""Whole commands: the shipped pipeline, starting up, large unchanged data, and seeds side by side."""

import os
import shutil
import statistics
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.measuring import PEERS, cost, interleaved, ratio, show, target
from tests.harness import REPOSITORY, Workspace

PREPARE = ("python", "-m", "stages.prepare_run")
BYTES_READ = """
import psutil
from expcore.plan.inputs import Inputs, Project
project, before = Project.here(), psutil.Process().io_counters().read_chars
Inputs(project)
print(psutil.Process().io_counters().read_chars - before)
"""
BALLASTED = '''
import torch
from project.models import ConvNet

def network(megabytes):
    """Its outputs hold the ballast twice: in the selected weights and in the last state."""
    model = ConvNet()
    model.register_buffer("ballast", torch.rand(megabytes * 10**6 // 8))
    return model
'''


def seconds(space: Workspace, *command: str | Path, **env: str) -> float:
    return cost(space, *command, **env).seconds


def shipped(folder: Path) -> Workspace:
    space = Workspace.create(folder, {"train.device": "cpu"})
    shutil.copytree(REPOSITORY / "expcore", space / "expcore")
    # A stage drops copied bytecode as stale. The peers have theirs from pip.
    space.run("python", "-m", "compileall", "-q", "-f", "expcore")
    shutil.copy(REPOSITORY / "dvc.yaml", space.root)
    space.commit()
    return space


def pipeline(folder: Path, rounds: int) -> None:
    ours, peer = shipped(folder / "ours"), Workspace.create(folder / "peer", {})
    shutil.copytree(REPOSITORY / "benchmarks/lightning_pipeline", peer.root, dirs_exist_ok=True)
    (peer / "stages.yaml").replace(peer / "dvc.yaml")
    native = shipped(folder / "native")
    native.set({"train.portable": False})  # The peer has only the CPU's own kernels.
    path = os.pathsep.join([str(PEERS), peer.env["PATH"]])
    contenders = {
        "Lightning and DVCLive": partial(seconds, peer, PEERS / "dvc", "repro", "--force", PATH=path),
        "expcore": partial(seconds, ours, "dvc", "repro", "--force"),
        "expcore, without train.portable": partial(seconds, native, "dvc", "repro", "--force"),
    }
    show("The shipped pipeline, forced", "s", samples := interleaved(contenders, rounds))
    for name in list(contenders)[1:]:
        target(f"{name} over Lightning and DVCLive", ratio(samples, name, "Lightning and DVCLive"), 0.45)


def start(folder: Path, rounds: int) -> None:
    space = shipped(folder / "project")
    contenders = {
        "import torch": partial(seconds, space, "python", "-c", "import torch"),
        "prepare-run": partial(seconds, space, *PREPARE),
        "expcore --help": partial(seconds, space, "expcore", "--help"),
    }
    show("Starting up", "s", samples := interleaved(contenders, 2 * rounds + 1))
    for name in ("prepare-run", "expcore --help"):
        target(f"{name} over import torch", ratio(samples, name, "import torch"), 1 / 3)


def code(folder: Path, rounds: int) -> None:
    """The 500 files are torch's own, of 2 to 8 kB each. They are read, and never run."""
    sources = sorted((Path(find_spec("torch").origin).parent).rglob("*.py"))  # type: ignore[arg-type, union-attr]
    texts = [text for path in sources if 2000 < len(text := path.read_bytes()) < 8000][:500]
    spaces = {}
    for name, (files, line) in {
        "no more files": (0, ""),
        "500 files that are not reached": (500, ""),
        "500 files that are all reached": (500, "from project.many import *\n"),
    }.items():
        spaces[name] = space = Workspace.create(folder / str(len(spaces)), {})
        space.append("project/models.py", line)
        space.write("project/many/__init__.py", "")
        for index, text in enumerate(texts[:files]):
            (space / f"project/many/module_{index}.py").write_bytes(text)

    def afresh(space: Workspace) -> float:
        shutil.rmtree(space / ".expcore", ignore_errors=True)
        return seconds(space, *PREPARE)

    def after_an_edit(space: Workspace) -> float:
        space.append("project/models.py", "# Another comment.\n")
        return seconds(space, *PREPARE)

    for title, measure in {"the first time": afresh, "after an edit": after_an_edit}.items():
        samples = interleaved({name: partial(measure, space) for name, space in spaces.items()}, rounds)
        show(f"prepare-run under track_code: imports, {title}", "s", samples)
        for name in list(spaces)[1:]:
            target(f"seconds that {name} add", min(samples[name]) - min(samples["no more files"]), 0.5)


def hashing(folder: Path, rounds: int) -> None:
    """prepare-run scans the data twice, as the other stages do before they start to work."""
    spaces = {}
    for name, (files, size) in {
        "a small file": (1, 4000),
        "2 GB": (20, 10**8),
        "50,000 files": (50_000, 4000),
    }.items():
        spaces[name] = space = Workspace.create(folder / str(files), {"data.path": "data/large"})
        for index in range(files):
            (space / f"data/large/{index // 1000}").mkdir(parents=True, exist_ok=True)
            (space / f"data/large/{index // 1000}/{index}.bin").write_bytes(os.urandom(size // 1000) * 1000)
    first = {name: [seconds(space, *PREPARE)] for name, space in spaces.items()}
    show("prepare-run on new data", "s", first)
    samples = interleaved({name: partial(seconds, space, *PREPARE) for name, space in spaces.items()}, rounds)
    show("prepare-run on unchanged data", "s", samples)
    for name in list(spaces)[1:]:
        target(f"seconds that {name} add", min(samples[name]) - min(samples["a small file"]), 1.0)
        held = sum(path.stat().st_size for path in (spaces[name] / "data/large").glob("*/*"))
        read = int(cost(spaces[name], "python", "-c", BYTES_READ).output)
        target(f"bytes that a stage reads, over those of {name}", read / held, 0.05)


def parallel(folder: Path, rounds: int) -> None:
    for megabytes in (0, 400):
        space = shipped(folder / str(megabytes))
        space.write("project/ballasted.py", BALLASTED)
        model = {"target": "project.ballasted.network", "params": {"megabytes": megabytes}}
        space.set({"model": model, "seeds": [0, 1, 2, 3], "train.eval_every": 1000})
        space.set({"train.epochs": epochs_for(space, 20)})
        side_by_side(space, f"Four seeds, with {megabytes} MB more in each output", (rounds + 1) // 2)
        shutil.rmtree(space.root)


def epochs_for(space: Workspace, wanted: float) -> int:
    """How many make a seed take `wanted` seconds here and now, since a longer one flatters the ratio."""
    taken = {}
    for epochs in (10, 100):
        space.set({"train.epochs": epochs})
        space.run(*PREPARE)
        space.run("python", "-m", "stages.train_wrapper", "--seed", "0")
        taken[epochs] = space.json("runs/train/0/provenance.json")["seconds"]
    return max(1, round(10 + 90 * (wanted - taken[10]) / (taken[100] - taken[10])))


def side_by_side(space: Workspace, title: str, rounds: int) -> None:
    outcomes, each = set(), []

    def afresh(*command: str) -> float:
        for name in ("runs", "results", ".dvc/cache", ".expcore"):
            shutil.rmtree(space / name, ignore_errors=True)
        (space / "dvc.lock").unlink(missing_ok=True)
        os.sync()  # so that no contender pays for the writes of the one before
        taken = seconds(space, *command)
        outcomes.add(tuple(hash(frozenset(space.outcome(seed).items())) for seed in range(4)))
        assert len(outcomes) == 1, "the outputs differ"
        if command[0] == "dvc":
            each.extend(space.json(f"runs/train/{seed}/provenance.json")["seconds"] for seed in range(4))
        return taken

    contenders = {
        "dvc repro": partial(afresh, "dvc", "repro"),
        "expcore repro -j 2": partial(afresh, "expcore", "repro", "-j", "2"),
    }
    show(title, "s", samples := interleaved(contenders, rounds))
    what = f"over dvc repro, at {statistics.median(each):.0f} s a seed"
    target(what, ratio(samples, "expcore repro -j 2", "dvc repro"), 0.6)
