"""Writes the files that the training and evaluation stages would, and commits them."""

import hashlib
import json
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import chdir
from pathlib import Path

import typer
from typer.testing import CliRunner, Result

from expcore.cli import results
from expcore.plan.run_id import RunId
from expcore.results.writing import collect
from expcore.results.writing import write_results as write_summary

ENVIRONMENT = {
    "python": "3.11.7",
    "system": "Linux x86_64",
    "cpu": "Some CPU",
    "cpu_capability": "AVX2",
    "threads": 1,
    "processes": 1,
    "device": "cpu",
    "gpu": None,
    "packages": {"torch": "2.13.0"},
}
PARAMETERS = [{"name": "total", "trainable": 1200, "frozen": 0, "total": 1200, "buffers": 8}]
CONFIG = {"data": {"path": "data.csv", "params": {"val": 0.1}}, "optimizer": {"params": {"lr": 0.01}}}
PARAMS = """
seeds: [0, 1, 2]
code: project
data: {path: data, target: project.load}
model: null
task: {target: project.Task}
optimizer: {target: torch.optim.SGD}
train: {epochs: 2, batch_size: 4}
evaluate: {path: evaluation.py}
verify: {tolerances: {}}
"""


def summarize(root: Path, seeds: Sequence[int]) -> str:
    runs = [RunId(seed=seed) for seed in seeds]
    return write_summary(root, collect(root, runs))


def history_of(losses: Sequence[float]) -> str:
    return "step,train/loss\n" + "".join(f"{step},{loss}\n" for step, loss in enumerate(losses, 1))


def write_seed(
    root: Path,
    seed: int,
    metrics: Mapping,
    *,
    history: str = "step,epoch,train/loss,val/loss\n1,0,2.0,\n2,0,1.0,1.5\n",
    confusion: Mapping | None = None,
    config: Mapping = CONFIG,
    data: str = "d1",
    goals: Mapping | None = None,
    weights: bytes = b"weights",
    **provenance,
) -> None:
    train, evaluation = root / f"runs/train/{seed}", root / f"runs/eval/{seed}"
    train.mkdir(parents=True, exist_ok=True)
    evaluation.mkdir(parents=True, exist_ok=True)
    (train / "model.safetensors").write_bytes(weights)
    (train / "history.csv").write_text(history, encoding="utf-8")
    goals = {"loss": "min", "accuracy": "max"} if goals is None else goals
    task = {"format": 1, "goals": goals, "info": {}, "sizes": {"train": 800, "val": 100, "test": 100}}
    (train / "task.json").write_text(json.dumps(task | {"total_steps": 2}))
    stable = {
        "format": 1,
        "seed": seed,
        "plan": {"format": 1, "fingerprint": "f", "config": config, "inputs": {"data": data}, "data": data},
        "environment": ENVIRONMENT,
        "parameters": PARAMETERS,
        "nondeterministic": [],
        "adopted": [],
        "steps": 2,
        "best": {"step": 2, "value": 1.5},
    }
    (train / "provenance.json").write_text(json.dumps(stable | provenance))
    (evaluation / "metrics.json").write_text(json.dumps(metrics))
    scored = {"format": 1, "plan": "f", "weights": hashlib.sha256(weights).hexdigest(), "params": ""}
    (evaluation / "evaluation.json").write_text(json.dumps(scored | {"inputs": {}, "blocks": {}}))
    if confusion is not None:
        (evaluation / "confusion.json").write_text(json.dumps(confusion))


def write_results(root: Path, accuracies: Sequence[float | None], first_seed: int = 0, **options) -> str:
    """A seed for each validation accuracy. The test accuracy ranks the other way round."""
    seeds = range(first_seed, first_seed + len(accuracies))
    for seed, value in zip(seeds, accuracies, strict=True):
        opposite = None if value is None else 1 - value
        metrics = {"val": {"loss": opposite, "accuracy": value}, "test": {"accuracy": opposite}}
        write_seed(root, seed, metrics, **options)
    return summarize(root, list(seeds))


def git(root: Path, *args: str) -> str:
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    done = subprocess.run(["git", *identity, *args], cwd=root, check=True, capture_output=True, text=True)
    return done.stdout.strip()


def commit(root: Path) -> str:
    git(root, "add", "-A")
    git(root, "commit", "-q", "--allow-empty", "-m", "Results")
    return git(root, "rev-parse", "HEAD")


def save_experiment(root: Path, name: str) -> None:
    """Keep the workspace under the ref that DVC gives an experiment, and go back to HEAD."""
    baseline = git(root, "rev-parse", "HEAD")
    git(root, "update-ref", f"refs/exps/{baseline[:2]}/{baseline[2:]}/{name}", commit(root))
    git(root, "reset", "-q", "--hard", baseline)


def new_repository(folder: Path) -> Path:
    """A project in a subfolder of a git repository, with a space and an accent in its path."""
    root = folder / "a repo" / "expérience"
    root.mkdir(parents=True)
    git(root.parent, "init", "-q")
    (root / "dvc.yaml").write_text("stages: {}\n")
    (root / ".gitignore").write_text("/runs/\n/report.html\n")
    return root


def run_command(root: Path, *args: str, catch: bool = False) -> Result:
    """Run one of these commands in this process. A UserError is raised, unless `catch`."""
    app = typer.Typer()
    for name in ("verify", "requirements", "compare", "table", "report", "paper", "export", "predict"):
        app.command()(getattr(results, name))
    with chdir(root):
        return CliRunner().invoke(app, args, catch_exceptions=catch)
