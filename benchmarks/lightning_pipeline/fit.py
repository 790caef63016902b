"""The shipped training and evaluation, written with Lightning and DVCLive: fit.py train|evaluate SEED"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from dvclive.lightning import DVCLiveLogger
from lightning import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset, random_split

from project.models import ConvNet

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Digits(LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = ConvNet()

    def score(self, batch: Any, split: str) -> torch.Tensor:
        logits = self.model(batch[0])
        loss = torch.nn.functional.cross_entropy(logits, batch[1])
        self.log(f"{split}_loss", loss)
        if split != "train":
            self.log(f"{split}_accuracy", (logits.argmax(1) == batch[1]).float().mean())
        return loss

    def training_step(self, batch: Any) -> torch.Tensor:
        return self.score(batch, "train")

    def validation_step(self, batch: Any) -> None:
        self.score(batch, "val")

    def test_step(self, batch: Any) -> None:
        self.score(batch, "test")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


def main(stage: str, seed: int) -> None:
    plan = json.loads(Path("runs/plan.json").read_text())
    torch.set_num_threads(plan["threads"])
    table = torch.from_numpy(np.loadtxt("data/digits.csv", delimiter=",", skiprows=1, dtype=np.float32))
    examples = TensorDataset(
        (table[:, :64] - table[:, :64].mean()) / table[:, :64].std(), table[:, 64].long()
    )
    train, val, test = random_split(examples, [0.65, 0.15, 0.2], torch.Generator().manual_seed(0))
    seed_everything(seed)
    folder, size = f"runs/train/{seed}", plan["batch_size"]
    if stage == "train":
        trainer = Trainer(
            max_epochs=plan["epochs"],
            log_every_n_steps=plan["log_every"],
            logger=DVCLiveLogger(dir=f"{folder}/live", save_dvc_exp=False, dvcyaml=None),
            callbacks=ModelCheckpoint(folder, "best", monitor="val_loss", save_last=True),
            **QUIET,
        )
        trainer.fit(Digits(plan["lr"]), DataLoader(train, size, shuffle=True), DataLoader(val, size))
        return
    trainer, module = Trainer(logger=False, **QUIET), Digits.load_from_checkpoint(f"{folder}/best.ckpt")
    [on_val] = trainer.validate(module, DataLoader(val, 256), verbose=False)
    [on_test] = trainer.test(module, DataLoader(test, 256), verbose=False)
    Path(f"runs/eval/{seed}").mkdir(parents=True, exist_ok=True)
    Path(f"runs/eval/{seed}/metrics.json").write_text(json.dumps(on_val | on_test))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
