"""A GAN that draws 8x8 digits."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from expcore import Data, Objective, Task, save_images


def digits(path: Path) -> Data:
    """The 64 pixel columns, scaled to -1..1."""
    counts = np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(64), dtype=np.float32)
    return Data(TensorDataset(torch.from_numpy(counts) / 8 - 1))


def layers(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Gan(Task):
    def __init__(self, latent: int = 16, width: int = 128) -> None:
        super().__init__()
        self.latent = latent
        self.generator = nn.Sequential(layers(latent, width, 64), nn.Tanh())
        self.critic = layers(64, width, 1)

    def sample(self, count: int) -> Tensor:
        images: Tensor = self.generator(torch.randn(count, self.latent, device=self.run.device))
        return images

    def objectives(self) -> dict[str, Objective]:
        return {
            "critic": (self.critic.parameters(), self.critic_loss),
            "generator": (self.generator.parameters(), self.generator_loss),
        }

    def critic_loss(self, batch: list[Tensor]) -> dict[str, Tensor]:
        [images] = batch
        real, fake = self.critic(images), self.critic(self.sample(len(images)).detach())
        loss = functional.softplus(-real).mean() + functional.softplus(fake).mean()
        return {"loss": loss, "margin": real.mean() - fake.mean()}

    def generator_loss(self, batch: list[Tensor]) -> Tensor:
        return functional.softplus(-self.critic(self.sample(len(batch[0])))).mean()

    def artifacts(self, directory: Path) -> None:
        save_images(directory / "samples.png", self.sample(64).view(64, 1, 8, 8), value_range=(-1, 1))
