"""`make gpu-check`: tests the GPU code in under ten minutes, with no DVC, and prints a verdict.

With `DEVICE=cpu` all but the CUDA tests runs on the CPU, which tries this check's own logic.
"""

import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import torch

from benchmarks.measuring import interleaved, ratio, show
from benchmarks.workloads import BATCH_SIZES
from expcore.devices import unused_gpu
from tests import gpu_zoo
from tests.harness import REPOSITORY
from tests.training.driving import outcome, train_in

TRAIN = """
import json, pathlib, sys
from tests.training.driving import train_in
train_in(pathlib.Path(sys.argv[1]), *map(json.loads, sys.argv[2:]))
"""
RANK = """
import json, os, pathlib, sys, torch, torch.distributed as dist
from expcore.evaluation.outputs import write_evaluation
from expcore.util.ranks import Ranks
from tests.training.driving import params_of, train_in
folder, changes, rank = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2]), int(os.environ["RANK"])
gpus = torch.cuda.device_count() if changes["train"]["device"] == "cuda" else 0
device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
store = dist.FileStore(sys.argv[3], 2)
dist.init_process_group("cpu:gloo,cuda:nccl" if gpus > 1 else "gloo", store=store, rank=rank, world_size=2)
train_in(folder, changes, {"checkpoint_steps": 2, "verbosity": "warning"})
dist.all_reduce(torch.zeros(1))
ranks = Ranks.current().hide()
write_evaluation(folder, folder / "evaluation", params_of(changes), device, ranks=ranks)
ranks.gather(None)
os._exit(0)
"""
STEPS = {"mlp": 1000, "cnn": 150}


def python(*args: object, folder: Path = REPOSITORY, **env: str) -> subprocess.CompletedProcess[str]:
    paths = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    environment = os.environ | env | {"PYTHONPATH": paths}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(
        [sys.executable, *map(str, args)], cwd=folder, env=environment, text=True, **streams
    )


def cuda_tests() -> str | None:
    """The tests that drive DVC are left out where it is not installed."""
    chosen = ["-m", "cuda"] if find_spec("dvc") else ["tests/training/test_cuda.py"]
    done = python("-m", "pytest", "-q", "-rs", *chosen)
    print(done.stdout)
    return None if done.returncode == 0 and " passed" in done.stdout else "see above"


def kill_and_resume(folder: Path, changes: dict[str, object]) -> str | None:
    whole = train_in(folder / "whole", changes, {"verbosity": "warning"})
    killed = python(
        "-c",
        TRAIN,
        folder / "killed",
        json.dumps(changes),
        '{"checkpoint_steps": 2}',
        ZOO_TRIP="loss:8:SIGKILL",
    )
    if killed.returncode != -signal.SIGKILL:
        return killed.stdout
    train_in(folder / "killed", changes, {"verbosity": "warning"})
    provenance = json.loads((folder / "killed/provenance.json").read_text())
    if not provenance["starts"][-1]["step"]:
        return "it started again, and did not resume"
    if provenance["nondeterministic"]:
        return f"torch could not repeat {provenance['nondeterministic']}"
    return None if outcome(folder / "killed") == outcome(whole.folder) else "the bytes differ"


def on_two_ranks(
    folder: Path, changes: dict[str, object], **env: str
) -> list[subprocess.CompletedProcess[str]]:
    """Train and evaluate. NCCL needs a GPU for each rank, so two that share one use gloo."""
    arguments = folder, json.dumps(changes | {"train.processes": 2}), folder.with_name(uuid.uuid4().hex)
    env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: python("-c", RANK, *arguments, RANK=rank, **env), "01"))


def shard_kill_and_resume(folder: Path, changes: dict[str, object]) -> str | None:
    folder.mkdir()
    changes = changes | {"train.clip_norm": 1, "train.ema": {}}
    sharded = changes | {"train.shard": ["TransformerEncoderLayer"]}
    killed = on_two_ranks(folder / "killed", sharded, ZOO_TRIP="loss:8:SIGKILL", ZOO_RANK="1")[1]
    if killed.returncode != -signal.SIGKILL:
        return killed.stdout
    for name, settings in {"killed": sharded, "whole": sharded, "ddp": changes}.items():
        if failed := [done.stdout for done in on_two_ranks(folder / name, settings) if done.returncode]:
            return "\n".join(failed)
    if not json.loads((folder / "killed/provenance.json").read_text())["starts"][-1]["step"]:
        return "it started again, and did not resume"
    if outcome(folder / "killed") != outcome(folder / "whole"):
        return "the bytes differ"
    ours, ddp = (
        json.loads((folder / name / "evaluation/metrics.json").read_text())["val"]["loss"]
        for name in ("whole", "ddp")
    )
    return None if math.isclose(ours, ddp, rel_tol=0.01) else f"its val loss is {ours}, and DDP's {ddp}"


def step_times(folder: Path, device: str, work: str) -> str | None:
    def microseconds(*command: object) -> float:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            done = python(
                *command,
                folder=Path(scratch),
                BENCH_STEPS=str(STEPS[work]),
                BENCH_DEVICE=device,
                OMP_NUM_THREADS="1",
            )
        if done.returncode:
            raise RuntimeError(done.stdout)
        return float(re.findall(r"microseconds per step: (\S+)", done.stdout)[0])

    changes = {
        "data": {"path": "none", "target": "benchmarks.workloads.data", "params": {"work": work}},
        "model": {"target": "benchmarks.workloads.network", "params": {"work": work}},
        "task": {"target": "expcore.tasks.Classification"},
        "optimizer": {"target": "torch.optim.Adam"},
        "train": {"steps": STEPS[work], "batch_size": BATCH_SIZES[work], "monitor": None, "device": device},
    }
    peer = partial(microseconds, "-m", "benchmarks.peer_loops")
    contenders = {
        "plain loop": partial(peer, "plain", work, STEPS[work]),
        "expcore": partial(microseconds, "-c", TRAIN, "run", json.dumps(changes)),
    }
    if find_spec("lightning"):
        contenders["Lightning"] = partial(peer, "lightning", work, STEPS[work])
    show(f"A step of the {work} on {device}", "µs", samples := interleaved(contenders, 1))
    if "Lightning" not in samples:
        return "Lightning was not timed. Run `pip install lightning`."
    return (
        None
        if ratio(samples, "expcore", "Lightning") <= 1.25
        else "it is over a quarter slower than Lightning"
    )


def main(device: str) -> int:
    if device not in ("cuda", "cpu"):
        sys.exit("FAILED: DEVICE must be cuda or cpu.")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"FAILED: torch {torch.__version__} finds no GPU. {unused_gpu() or ''}")
    failures = []
    with tempfile.TemporaryDirectory() as scratch:
        checks: dict[str, Callable[[], str | None]] = (
            {"the CUDA tests": cuda_tests} if device == "cuda" else {}
        )
        for kind, precision in product(("cnn", "transformer"), ("fp32", "bf16", "fp16")):
            changes, folder = gpu_zoo.settings(kind, precision, device), Path(scratch) / f"{kind}-{precision}"
            checks[f"a killed {kind} in {precision} resumes to the same bytes"] = partial(
                kill_and_resume, folder, changes
            )
        for precision in ("fp32", "bf16"):
            changes, folder = gpu_zoo.settings("transformer", precision, device), Path(scratch) / precision
            name = f"a sharded transformer in {precision} resumes to the same bytes, and scores as DDP's does"
            checks[name] = partial(shard_kill_and_resume, folder, changes)
        for work in STEPS:
            checks[f"the speed of the {work}"] = partial(step_times, Path(scratch), device, work)
        for name, check in checks.items():
            try:
                problem = check()
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
            print(f"FAILED  {name}: {problem}" if problem else f"ok      {name}", flush=True)
            failures += [name] if problem else []
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU, which says nothing of a GPU"
    verdict = f"FAILED, in {len(failures)} of {len(checks)} checks" if failures else "PASSED"
    print(f"\n{verdict}, with torch {torch.__version__} on {where}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
