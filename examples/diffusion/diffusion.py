"""A diffusion model that learns to draw waves."""

import math
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from expcore import Data, Task


def waves(path: Path, count: int = 2048, length: int = 32) -> Data:
    """Sines of random phase, with one to three periods. Nothing is held out."""
    periods, phase = 1 + 2 * torch.rand(count, 1), torch.rand(count, 1)
    sines = torch.sin(math.tau * (periods * torch.linspace(0, 1, length) + phase))
    return Data(TensorDataset(sines), info={"length": length})


class Denoiser(nn.Module):
    """Guesses the clean sequence from a noisy one and its share of signal."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.first = nn.Conv1d(2, width, 5, padding=2)
        self.blocks = nn.ModuleList(
            nn.Conv1d(width, width, 5, padding=2 * gap, dilation=gap) for gap in (1, 2, 4)
        )
        self.last = nn.Conv1d(width, 1, 1)

    def forward(self, noisy: Tensor, signal: Tensor) -> Tensor:
        hidden = self.first(torch.stack([noisy, signal.expand_as(noisy)], 1))
        for block in self.blocks:
            hidden = hidden + block(functional.silu(hidden))
        clean: Tensor = self.last(hidden)
        return clean.squeeze(1)


class Diffusion(Task):
    """Time is an angle: a sequence is cos(angle) parts signal and sin(angle) parts noise."""

    def __init__(self, model: nn.Module, sampling_steps: int = 50) -> None:
        super().__init__(model)
        self.sampling_steps = sampling_steps

    def loss(self, batch: list[Tensor]) -> Tensor:
        [clean] = batch
        angle = torch.rand(len(clean), 1, device=clean.device) * math.pi / 2
        noisy = angle.cos() * clean + angle.sin() * torch.randn_like(clean)
        return functional.mse_loss(self.model(noisy, angle.cos()), clean)

    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        noisy = torch.randn(count, self.data.info["length"], device=self.run.device)
        angles = torch.linspace(math.pi / 2, 0, self.sampling_steps + 1, device=noisy.device)
        for angle, following in pairwise(angles):
            clean = self.model(noisy, angle.cos()).clamp(-1, 1)
            noise = (noisy - angle.cos() * clean) / angle.sin()
            noisy = following.cos() * clean + following.sin() * noise
        return noisy

    def artifacts(self, directory: Path) -> None:
        rows = [",".join(f"{value:.4f}" for value in row) for row in self.sample(16).tolist()]
        (directory / "samples.csv").write_text("\n".join(rows) + "\n")
