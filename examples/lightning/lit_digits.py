"""A LightningModule and a LightningDataModule that know nothing of expcore."""

from typing import Any

import lightning
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy


class Digits(lightning.LightningDataModule):
    def __init__(self, file: str, batch_size: int = 64) -> None:
        super().__init__()
        self.file, self.batch_size = file, batch_size

    def setup(self, stage: str) -> None:
        table = torch.from_numpy(np.loadtxt(self.file, delimiter=",", skiprows=1, dtype=np.float32))
        examples = TensorDataset(table[:, :64] / 16, table[:, 64].long())
        self.train, self.val, self.test = random_split(
            examples, [0.7, 0.15, 0.15], torch.Generator().manual_seed(0)
        )

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.val, self.batch_size)

    def test_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.test, self.batch_size)


class Classifier(lightning.LightningModule):
    def __init__(self, width: int = 128, lr: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10))
        self.accuracy = nn.ModuleDict(
            {f"{split}_acc": MulticlassAccuracy(10, average="micro") for split in ("train", "val", "test")}
        )

    def forward(self, pixels: Tensor) -> Any:
        return self.net(pixels)

    def shared_step(self, batch: list[Tensor], split: str) -> Tensor:
        pixels, digits = batch
        logits, accuracy = self(pixels), self.accuracy[f"{split}_acc"]
        assert isinstance(accuracy, MulticlassAccuracy)
        accuracy(logits, digits)
        loss = functional.cross_entropy(logits, digits)
        self.log(f"{split}_loss", loss)
        self.log(f"{split}_acc", accuracy, on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.shared_step(batch, "train")

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.shared_step(batch, "val")

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.shared_step(batch, "test")

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams["lr"])
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams["lr"], total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
