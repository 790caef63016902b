"""Data, networks and tasks that use every source of randomness and state, and can be tripped on cue.

ZOO_TRIP="<where>:<step>:<what>" trips at that step, in `loss`, `evaluate` or `metrics`. <what> is `raise`, a
signal's name, or `wait`, which touches ZOO_FLAG and waits until that file is gone. ZOO_RANK picks the rank,
ZOO_SEED the seed, and ZOO_LR the runs with that rate. The cues are read from a copy of the environment,
so no run records them.
"""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from expcore import Data, Task
from expcore.tasks import Classification


class Tripped(Exception):
    pass


def trip(where, task):
    cues = {name: value for name, value in os.environ.items() if name.startswith("ZOO_")}
    cue, _, what = cues.get("ZOO_TRIP", "").rpartition(":")
    if cue != f"{where}:{task.step}" or task.run.rank != int(cues.get("ZOO_RANK", "0")):
        return
    if task.run.seed != int(cues.get("ZOO_SEED", task.run.seed)):
        return
    if "ZOO_LR" in cues and task.run.config.optimizer.params.lr != float(cues["ZOO_LR"]):
        return
    if what == "raise":
        raise Tripped(f"tripped at {cue}")
    if what != "wait":
        os.kill(os.getpid(), getattr(signal, what))
        return
    flag = Path(cues["ZOO_FLAG"])
    flag.write_text(str(os.getpid()))
    while flag.exists():
        time.sleep(0.01)


class Augmented(Dataset):
    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = torch.randn(6) + float(np.random.normal()) + random.gauss(0, 1)
        return self.inputs[index] + 0.1 * noise, self.targets[index]


def blobs(path, train=45, val=11, test=9, augment=True, weighted=False):
    def split(count, kind):
        targets = torch.arange(count) % 3
        return kind(torch.randn(count, 6) + 2 * functional.one_hot(targets, 6), targets) if count else None

    kind = Augmented if augment else TensorDataset
    weights = torch.arange(1.0, train + 1) if weighted else None
    return Data(split(train, kind), split(val, kind), split(test, TensorDataset), weights=weights)


class Stream(IterableDataset):
    """An example's first input is a hundredth of its number. It reads `ahead` into a buffer of its own."""

    def __init__(self, numbers, ahead=0):
        self.numbers, self.ahead, self.position = numbers, ahead, 0

    def __iter__(self):
        return map(self.example, self.numbers)

    def example(self, number):
        inputs = torch.randn(6) + 2 * functional.one_hot(torch.tensor(3 + number % 3), 6)
        inputs[0] = number / 100
        return inputs, number % 3


class StatefulStream(Stream):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

    def __iter__(self):
        buffer = []
        while self.position < len(self.numbers):
            buffer.append(self.numbers[self.position])
            self.position += 1
            if len(buffer) > self.ahead:
                yield self.example(buffer.pop(0))
        yield from map(self.example, buffer)


def streams(path, stateful=True, ahead=0):
    kind = StatefulStream if stateful else Stream
    return Data(kind(range(45), ahead), kind(range(11)), kind(range(9)))


def shards(path, rank, world_size):
    """The first rank has far fewer examples than the second."""
    numbers = range(45) if world_size == 1 else (range(14), range(14, 45))[rank]
    return Data(StatefulStream(numbers), StatefulStream(range(11)[rank::world_size]))


def network(width=8, dropout=0.2, norm=True):
    layers = [nn.Linear(6, width), *([nn.BatchNorm1d(width)] if norm else []), nn.Tanh(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(width, 3))


class Classifier(Classification):
    def __init__(self, model, pause=0.0):
        super().__init__(model)
        self.pause = pause

    def loss(self, batch):
        if self.training:
            trip("loss", self)
            time.sleep(self.pause)
        return super().loss(batch)

    def evaluate(self, batch):
        trip("evaluate", self)
        return super().evaluate(batch)

    def metrics(self, outputs):
        trip("metrics", self)
        return super().metrics(outputs)


class Student(Classifier):
    def __init__(self, model, teacher):
        super().__init__(model)
        self.teacher = teacher

    def loss(self, batch):
        assert not (
            self.teacher.training or any(tensor.requires_grad for tensor in self.teacher.parameters())
        )
        return super().loss((batch[0], self.teacher(batch[0]).argmax(1)))


def agreement(task, data, directory, judge):
    inputs = data.test.tensors[0]
    return {"test": {"distance": (task(inputs) - judge(inputs)).abs().mean().detach()}}


def salted_network(**params):
    """Its weights follow ZOO_SALT, which no run records, as a GPU's follow chance."""
    torch.manual_seed(int({**os.environ}.get("ZOO_SALT", 0)) + torch.initial_seed() % 2**32)
    return network(**params)


def told_network(total_steps):
    return network()


class Curious(Classifier):
    def loss(self, batch):
        self.length = self.run.config.train.steps
        return super().loss(batch)


class Rivals(Task):
    """Two objectives. With `noise` 0 it draws no random numbers."""

    def __init__(self, model, noise=1.0, pause=0.0):
        super().__init__(model)
        self.critic = nn.Linear(3, 1)
        self.noise, self.pause = noise, pause

    def objectives(self):
        return {
            "critic": (self.critic.parameters(), self.criticise),
            "model": ([{"params": self.model.parameters(), "lr": 0.02}], self.fool),
        }

    def criticise(self, batch):
        if self.training:
            trip("loss", self)
            time.sleep(self.pause)
        real = functional.one_hot(batch[1], 3) + self.noise * torch.randn(len(batch[1]), 3)
        fake = self.model(batch[0]).detach()
        return (functional.softplus(-self.critic(real)) + functional.softplus(self.critic(fake))).mean()

    def fool(self, batch):
        score = self.critic(self.model(batch[0]))
        return {"loss": functional.softplus(-score).mean(), "score": score.mean()}


def own_loop(run, task, data):
    optimizer = torch.optim.AdamW(task.parameters(), lr=run.config.optimizer.params.lr)
    run.track(optimizer=optimizer)
    for batch in run.batches(data):
        optimizer.zero_grad()
        loss = task.loss(batch)
        loss.backward()
        optimizer.step()
        run.log_scalars({"train/loss": loss})


def settings(prefix="tests.zoo"):
    """The training sections of a run of 3 epochs of 6 steps, whose last batch is short."""
    return {
        "data": {"path": "data/digits.csv", "target": f"{prefix}.blobs", "params": {}},
        "model": {"target": f"{prefix}.network", "params": {}},
        "task": {"target": f"{prefix}.Classifier", "params": {}},
        "optimizer": {"target": "torch.optim.AdamW", "params": {"lr": 0.05}},
        "train": {"epochs": 3, "batch_size": 8, "device": "cpu"},
    }


PROJECT = {"seeds": [0], **settings("project.zoo")}
"""For params.yaml in a workspace, which has this file as project/zoo.py."""
