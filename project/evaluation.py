"""More metrics for finished runs. An edit here reruns evaluate, and never retrains."""

from pathlib import Path

import torch
from torch.utils.data import default_collate

from expcore import Data, Task


def noisy_digits(task: Task, data: Data, directory: Path, noise: float = 0.5) -> dict[str, dict[str, float]]:
    """Accuracy on the test digits under Gaussian noise. Set evaluate.target to switch it on."""
    test = data.held_out()["test"]
    pixels, digits = default_collate([test[index] for index in range(len(test))])
    # A generator of its own, so that every seed is scored on the same noise.
    noisy = pixels + noise * torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        guesses = task(noisy.to(task.run.device)).argmax(1).cpu()
    return {"noisy": {"accuracy": (guesses == digits).double().mean().item()}}
