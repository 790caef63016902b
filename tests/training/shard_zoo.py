"""A small language model, and tasks that do the things which sharding makes hard."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from expcore import Data, Task
from tests.zoo import trip

WORDS = 11


def texts(path, val=5):
    """Token 0 is padding. Some rows have nothing else."""

    def split(count):
        rows = torch.randint(1, WORDS, (count, 6))
        return TensorDataset(rows * (torch.arange(6) < torch.randint(7, (count, 1))))

    return Data(split(21), TensorDataset(torch.randint(1, WORDS, (val, 6))), split(7))


class Block(nn.Module):
    def __init__(self, width, dropout, adapter):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 9), nn.Linear(9, width)
        self.gate, self.dropout = nn.Linear(width, 1), nn.Dropout(dropout)  # Only one rank has a row of it.
        self.spare = nn.Linear(2, 2)
        if adapter:
            self.requires_grad_(False)
        self.adapter = nn.Linear(width, width) if adapter else nn.Identity()

    def forward(self, hidden):
        change = self.down(self.dropout(self.up(self.norm(hidden)).tanh()))
        return hidden + self.adapter(change) * self.gate(hidden).sigmoid()


class Model(nn.Module):
    def __init__(self, width=7, depth=2, dropout=0.0, adapter=False, recompute=False):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.blocks = nn.ModuleList(Block(width, dropout, adapter) for _ in range(depth))
        self.head.weight, self.scale = self.words.weight, nn.Parameter(torch.tensor(0.5))
        self.words.requires_grad_(not adapter)
        self.recompute = recompute

    def forward(self, tokens, depth=None):
        hidden = self.words(tokens)
        for block in self.blocks[:depth]:
            hidden = checkpoint(block, hidden, use_reentrant=False) if self.recompute else block(hidden)
        return self.head(hidden) * self.scale


class Language(Task):
    def loss(self, batch):
        if self.training:
            trip("loss", self)
        tokens, targets = batch[0][:, :-1], batch[0][:, 1:]
        each = functional.cross_entropy(self.logits(tokens).transpose(1, 2), targets, reduction="none")
        return {"loss": (each * (targets > 0)).sum() / (targets > 0).sum(), "weight": (targets > 0).sum()}

    def logits(self, tokens):
        return self.model(tokens)


class Generating(Language):
    """Each example takes its own number of passes, of its own depth."""

    def evaluate(self, batch):
        scores = []
        for row in batch[0]:
            passes = [self.model(row, int(token) % 3) for token in row[: 1 + int(row[0]) % 4]]
            scores.append(torch.stack(passes).mean())
        return {"loss": torch.stack(scores)}

    def on_validation(self):
        if self.run.rank == 0:
            self.run.log_scalars({"sample": self.model(torch.tensor([1, 2])).mean()})

    def artifacts(self, directory):
        (directory / "sample.txt").write_text(f"{self.model(torch.tensor([1, 2])).mean():.4f}")


class Editing(Language):
    """Changes weights in place, and unfreezes layers, inside its loss."""

    def __init__(self, model):
        super().__init__(model)
        self.model.head.bias.requires_grad_(False)
        self.model.blocks[0].up.requires_grad_(False)
        self.model.blocks[1].down.register_forward_pre_hook(lambda layer, _: self.shrink(layer.bias))

    def shrink(self, parameter):
        if self.training:
            parameter.data.mul_(0.5)

    def logits(self, tokens):
        self.shrink(self.model.words.weight)
        if self.training and self.step == 2:
            self.model.requires_grad_(True)
        return self.model(tokens)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleDict({str(word): nn.Linear(7, 7) for word in range(WORDS)})

    def forward(self, hidden, tokens):
        return torch.stack(
            [self.experts[str(int(own[0]))](row) for row, own in zip(hidden, tokens, strict=True)]
        )


class Routing(Language):
    def __init__(self, model):
        super().__init__(model)
        self.mixture = Experts()

    def logits(self, tokens):
        return self.model.head(self.mixture(self.model.words(tokens), tokens))


class Uneven(Language):
    """Its passes without gradients, and the outputs that its loss uses, depend on the batch."""

    def __init__(self, model):
        super().__init__(model)
        self.heads = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))
        self.model.blocks[0].requires_grad_(False)

    def loss(self, batch):
        if self.training and self.step == 2:
            self.model.requires_grad_(True)
        choice = int(batch[0].sum()) % 2
        with torch.no_grad():
            self.model(batch[0], 1 + choice)
        extras = [head(self.model.words(batch[0])).square().mean() for head in self.heads]
        result = super().loss(batch)
        if not result["weight"]:
            return {"loss": torch.zeros(()), "weight": 0}
        return result | {"loss": result["loss"] + extras[choice]}

    def validate(self):
        weight = self.model.blocks[1].up.weight
        return {"norm": weight.norm(), "sum": weight.sum().item()}


class Decaying(Language):
    def loss(self, batch):
        return {"loss": self.model.blocks[0].up.weight.square().sum()}


class Saving(Language):
    def logits(self, tokens):
        if self.run.rank == 1:
            self.model.state_dict()
        return self.model(tokens)


class Skipping(Language):
    def logits(self, tokens):
        return self.model(tokens, 1 + self.run.rank if self.training else None)


class Stale(Language):
    def __init__(self, model):
        super().__init__(model)
        self.chosen = list(model.parameters())

    def objectives(self):
        return {"loss": (self.chosen, self.loss)}


class Penalized(Language):
    def loss(self, batch):
        hidden = self.model.words(batch[0])
        if not self.training:
            return self.model.blocks[0](hidden).square().mean()
        score = self.model.blocks[0](hidden).square().mean()
        return score + torch.autograd.grad(score, hidden, create_graph=True)[0].square().sum()


class Reaching(Language):
    def logits(self, tokens):
        return self.model(tokens) + self.model.blocks[0].up.weight.square().mean()


class RowWise(torch.optim.Optimizer):
    """Scales each update by a norm of what this process has of the matrix."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            rows = getattr(parameter.grad, "to_local", parameter.grad.clone)()
            parameter -= parameter.grad * (self.defaults["lr"] / rows.norm().item())


def in_place():
    layers = nn.Embedding(WORDS, 7), nn.Linear(7, 7), nn.ReLU(inplace=True), nn.Linear(7, WORDS)
    return nn.Sequential(*layers)


def install(space):
    """Copy this file into a workspace that has the zoo."""
    space.write("project/shard_zoo.py", Path(__file__).read_text().replace("tests.zoo", "project.zoo"))


def settings(prefix="tests.training.shard_zoo"):
    """The changes to the zoo's settings for a run of 2 epochs of 6 steps. An epoch ends with one example."""
    return {
        "data.target": f"{prefix}.texts",
        "model.target": f"{prefix}.Model",
        "task.target": f"{prefix}.Language",
        "optimizer.params": {"lr": 0.02, "weight_decay": 0.1},
        "train.epochs": 2,
        "train.batch_size": 4,
    }
