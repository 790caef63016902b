"""One training loop in each peer, with the loss logged at every step: peer_loops.py NAME WORK STEPS"""

import os
import sys
from collections.abc import Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks import workloads

DEVICE = os.environ.get("BENCH_DEVICE", "cpu")


def loader(work: str) -> DataLoader[Any]:
    return DataLoader(workloads.examples(work), workloads.BATCH_SIZES[work], shuffle=True)


def losses(model: torch.nn.Module, optimizer: Any, batches: Any, steps: int) -> Iterator[float]:
    for inputs, targets in islice(batches, steps):
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        yield loss.item()


def epochs(batches: Any) -> Iterator[Any]:
    return chain.from_iterable(repeat(batches))


def write(values: Iterator[float]) -> None:
    with Path("losses.csv").open("w") as file:
        file.writelines(f"{step},{value}\n" for step, value in enumerate(values))


def plain(work: str, steps: int) -> None:
    model, batches = workloads.network(work).to(DEVICE), epochs(loader(work))
    if DEVICE != "cpu":
        batches = ((inputs.to(DEVICE), targets.to(DEVICE)) for inputs, targets in batches)
    write(losses(model, torch.optim.Adam(model.parameters()), batches, steps))


def channels_last(work: str, steps: int) -> None:
    layout = {"memory_format": torch.channels_last}
    model = workloads.network(work).to(**layout)
    batches = ((inputs.contiguous(**layout), targets) for inputs, targets in epochs(loader(work)))
    write(losses(model, torch.optim.Adam(model.parameters()), batches, steps))


def tuned(work: str, steps: int) -> None:
    """Train with sliced tensors and fused Adam, and no features. This is the floor."""
    model, (inputs, targets) = workloads.network(work), workloads.examples(work).tensors
    orders = (torch.randperm(len(inputs)).split(workloads.BATCH_SIZES[work]) for _ in repeat(None))
    batches = ((inputs[rows], targets[rows]) for rows in chain.from_iterable(orders))
    write(losses(model, torch.optim.Adam(model.parameters(), fused=True), batches, steps))


def dvclive(work: str, steps: int) -> None:
    from dvclive import Live

    model = workloads.network(work)
    with Live(save_dvc_exp=False, dvcyaml=None) as live:
        for loss in losses(model, torch.optim.Adam(model.parameters()), epochs(loader(work)), steps):
            live.log_metric("loss", loss)
            live.next_step()


def ignite(work: str, steps: int) -> None:
    from ignite.engine import Events, create_supervised_trainer

    model, batches, logged = workloads.network(work), loader(work), []
    trainer = create_supervised_trainer(model, torch.optim.Adam(model.parameters()), cross_entropy)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: logged.append(engine.state.output))
    trainer.run(batches, max_epochs=-(-steps // len(batches)))


def accelerate(work: str, steps: int) -> None:
    from accelerate import Accelerator

    accelerator, model, logged = Accelerator(cpu=True), workloads.network(work), []
    model, optimizer, batches = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader(work))
    for inputs, targets in islice(epochs(batches), steps):
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs), targets)
        accelerator.backward(loss)
        optimizer.step()
        logged.append(loss.item())


def lightning(work: str, steps: int) -> None:
    from lightning import LightningModule, Trainer
    from lightning.pytorch.loggers import CSVLogger

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = workloads.network(work)

        def training_step(self, batch: Any) -> torch.Tensor:
            loss = cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

    off = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = Trainer(
        accelerator=DEVICE, devices=1, max_steps=steps, logger=CSVLogger("."), log_every_n_steps=1, **off
    )
    trainer.fit(Module(), loader(work))


if __name__ == "__main__":
    torch.set_num_threads(1)
    loops = (plain, channels_last, tuned, dvclive, ignite, accelerate, lightning)
    {loop.__name__: loop for loop in loops}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
