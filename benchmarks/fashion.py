"""A folder of images with no code: Fashion-MNIST as PNG files. It needs Debian's dataset-fashion-mnist."""

import gzip
import re
import shutil
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.measuring import cost, interleaved, ratio, show, target
from expcore.models import CNN
from tests.harness import Workspace

SOURCE = Path("/usr/share/datasets/fashion-mnist")
EPOCHS = 4
PLAIN = "a DataLoader with PIL"


def write_pngs(folder: Path) -> None:
    for split, stem in {"train": "train", "test": "t10k"}.items():
        pixels, labels = (
            np.frombuffer(
                gzip.decompress((SOURCE / f"{stem}-{name}-ubyte.gz").read_bytes())[header:], np.uint8
            )
            for name, header in (("images-idx3", 16), ("labels-idx1", 8))
        )
        for number, (image, label) in enumerate(zip(pixels.reshape(-1, 28, 28), labels, strict=True)):
            (folder / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / split / str(label) / f"{number}.png")


class WithPil(Dataset[Any]):
    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        pixels = np.asarray(Image.open(self.files[index]).convert("L"), np.float32)
        return torch.from_numpy((pixels[None] / 255 - 0.29) / 0.35), int(self.files[index].parent.name)


def plain_epoch(files: list[Path], info: dict[str, Any]) -> float:
    torch.set_num_threads(1)
    model = CNN(info)
    optimizer, began = torch.optim.AdamW(model.parameters()), time.perf_counter()
    for inputs, targets in DataLoader(WithPil(files), 64, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return time.perf_counter() - began


def training_seconds(log: str) -> float:
    """The time from the table of parameters, which comes just before the first step, to the end."""
    began, ended = map(datetime.fromisoformat, re.findall(r"^(.+) INFO (?:Parameters:|Trained )", log, re.M))
    return (ended - began).total_seconds()


def images(folder: Path, rounds: int) -> None:
    """expcore's epoch includes validation, and the plain loop's does not. Its start decodes every image."""
    write_pngs(folder / "fashion")
    changes = {
        "seeds": [0],
        "data": {"path": str(folder / "fashion"), "target": "expcore.data.images"},
        "model": {"target": "expcore.models.CNN"},
        "optimizer.params.lr": 0.002,
        "scheduler": {"target": "expcore.schedules.WarmupCosine"},
        **{"train.epochs": EPOCHS, "train.device": "cpu"},
    }
    space = Workspace.create(folder / "project", changes)
    with_start = []

    def ours() -> float:
        for name in ("runs", ".expcore"):
            shutil.rmtree(space / name, ignore_errors=True)
        cost(space, "dvc", "repro", "--force")
        with_start.append(space.json("runs/train/0/provenance.json")["seconds"] / EPOCHS)
        return training_seconds((space / "runs/train/0/train.log").read_text()) / EPOCHS

    def plain() -> float:
        files = sorted(folder.glob("fashion/train/*/*.png"), key=lambda path: int(path.stem))
        task = space.json("runs/train/0/task.json")
        return plain_epoch(files[: task["sizes"]["train"]], task["info"])

    measured = interleaved({"expcore": ours, PLAIN: plain}, (rounds + 1) // 2)
    samples = {PLAIN: measured[PLAIN], **measured, "expcore, with a share of the start": with_start}
    show("An epoch of Fashion-MNIST", "s", samples)
    for name in list(samples)[1:]:
        target(f"{name} over the plain loop", ratio(samples, name, PLAIN), 1.0)
    target("test error", 1 - space.json("results/metrics.json")["test"]["accuracy"]["mean"], 0.1)
