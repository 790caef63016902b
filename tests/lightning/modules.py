"""LightningModules that know nothing of expcore. Their noise is their own, so any trainer gives the same."""

import copy
import time
from collections import deque

import lightning
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset


class Blobs(lightning.LightningDataModule):
    """6 batches of 8, the last of them short."""

    def __init__(self, batch_size=8, **options):
        super().__init__()
        self.batch_size, self.options = batch_size, options

    def setup(self, stage):
        generator, targets = torch.Generator().manual_seed(1), torch.arange(75) % 3
        self.inputs, self.targets = (
            torch.randn(75, 6, generator=generator) + 2 * functional.one_hot(targets, 6),
            targets,
        )

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * (1.1 if self.trainer.training else 1), batch[1]]

    def part(self, start, end):
        return TensorDataset(self.inputs[start:end], self.targets[start:end])

    def train_dataloader(self):
        return DataLoader(self.part(0, 44), self.batch_size, **self.options)

    def val_dataloader(self):
        return DataLoader(self.part(44, 63), 5)

    def test_dataloader(self):
        return DataLoader(self.part(63, 75), self.batch_size)


class Base(lightning.LightningModule):
    fails_at = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.noise = torch.Generator().manual_seed(2)

    def on_train_batch_start(self, batch, batch_idx):
        if (self.current_epoch, batch_idx) == Base.fails_at:
            raise InterruptedError


class Classifier(Base):
    def __init__(self, form="plateau", lr=0.05, norm=True):
        super().__init__()
        self.save_hyperparameters()
        self.frozen = nn.BatchNorm1d(6).eval()
        self.net = nn.Sequential(
            nn.Linear(6, 8), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.ReLU(), nn.Linear(8, 3)
        )
        metrics = torchmetrics.MetricCollection(
            {
                "acc": torchmetrics.Accuracy("multiclass", num_classes=3),
                "f1": torchmetrics.F1Score("multiclass", num_classes=3),
            }
        )
        self.of_train, self.of_val, self.of_test = (
            metrics.clone(prefix=f"{name}_") for name in ("train", "val", "test")
        )
        self.best, self.temperature, self.losses = torchmetrics.MaxMetric(), 2.0, []

    def forward(self, inputs):
        return self.net(self.frozen(inputs)) / self.temperature

    def on_train_start(self):
        self.best.reset()

    def on_train_epoch_start(self):
        self.temperature *= 0.8
        self.began = time.time()

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(logits := self(batch[0]), batch[1])
        self.of_train(logits, batch[1])
        self.log_dict(self.of_train, on_step=False, on_epoch=True)
        self.log("train_loss", loss, on_epoch=True)
        self.losses.append(loss.detach())
        return {"loss": loss}

    def on_train_epoch_end(self):
        self.log("worst", torch.stack(self.losses).max())
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        self.of_val.update(logits := self(batch[0]), batch[1])
        self.log_dict(self.of_val)
        self.log("val_loss", functional.cross_entropy(logits, batch[1]))
        self.log("val_count", float(len(logits)), reduce_fx="sum")

    def on_validation_epoch_end(self):
        self.best.update(self.of_val["acc"].compute())
        self.log("val/best", self.best.compute())

    def test_step(self, batch):
        self.of_test.update(self(batch[0]), batch[1])
        self.log_dict(self.of_test)

    def configure_optimizers(self):
        if self.hparams.form == "closure":
            return torch.optim.LBFGS(self.net.parameters(), lr=0.1, max_iter=2)
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)
        schedulers = torch.optim.lr_scheduler
        if self.hparams.form == "plateau":
            plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}
        if self.hparams.form == "lists":
            each_other = {
                "scheduler": schedulers.ExponentialLR(optimizer, 0.9),
                "interval": "step",
                "frequency": 4,
            }
            return [optimizer], [schedulers.StepLR(optimizer, 1, 0.5), each_other]
        return optimizer


class Autoencoder(Base):
    """It has a teacher that follows it, a warmup of its own, and layers that `setup` makes."""

    def setup(self, stage):
        if stage == "fit":
            self.coder = nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 6))
            self.teacher, self.recent = copy.deepcopy(self.coder).requires_grad_(False), deque(maxlen=3)

    def on_fit_start(self):
        self.teacher[0].weight.zero_()
        self.first = self.coder[0].weight.detach().clone()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 0.5

    def training_step(self, inputs, batch_idx):
        if batch_idx == 2:
            return None
        noisy = inputs + 0.1 * torch.randn(inputs.shape, generator=self.noise)
        loss = (
            functional.mse_loss(self.coder(noisy), inputs)
            + 0.1 * (self.coder[0].weight - self.first).square().sum()
        )
        return loss * (1 + sum(self.recent))

    def on_before_optimizer_step(self, optimizer):
        if self.coder[2].bias.grad is not None:
            self.coder[2].bias.grad.mul_(0.5)

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        if self.trainer.global_step == 4:
            optimizer.param_groups[0]["betas"] = (0.5, 0.9)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.recent.extend(float(loss) for loss in outputs.values())
        self.teacher[0].weight.lerp_(self.coder[0].weight.detach(), 0.1)

    def validation_step(self, inputs, batch_idx):
        self.log("loss/val", functional.mse_loss(self.coder(inputs), inputs) * (1 + self.current_epoch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.coder.parameters(), 0.01)
        cycle = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [{"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}]


class Gan(Base):
    """Its generator adds up the gradients of three batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = (
            nn.Linear(2, 6),
            nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 1)),
        )

    def training_step(self, batch, batch_idx):
        (of_generator, of_critic), real = self.optimizers(), batch[0]
        fake = self.generator(torch.randn(len(real), 2, generator=self.noise))
        loss = (
            functional.softplus(-self.critic(real)).mean()
            + functional.softplus(self.critic(fake.detach())).mean()
        )
        of_critic.zero_grad()
        self.manual_backward(loss)
        self.clip_gradients(of_critic, gradient_clip_val=0.1, gradient_clip_algorithm="value")
        of_critic.step()
        self.toggle_optimizer(of_generator)
        self.manual_backward(functional.softplus(-self.critic(fake)).mean() / (1 + self.global_step))
        if batch_idx % 3 == 2:
            of_generator.step()
            of_generator.zero_grad()
        self.untoggle_optimizer(of_generator)
        self.log("critic", loss)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", (self.generator(torch.randn(len(batch[0]), 2)) - batch[0]).square().mean())

    def on_train_epoch_end(self):
        self.lr_schedulers().step()
        if self.logger:
            self.logger.experiment.add_image("weights", self.generator.weight.detach().sigmoid()[None], 0)

    def configure_optimizers(self):
        optimizers = [
            torch.optim.Adam(net.parameters(), lr)
            for net, lr in ((self.generator, 0.02), (self.critic, 0.01))
        ]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[1], 1, 0.5)]


class Shadow:
    def __init__(self, net):
        self.net, self.values = net, [each.detach().clone() for each in net.parameters()]

    def swap(self):
        for index, each in enumerate(self.net.parameters()):
            each.data, self.values[index] = self.values[index], each.data


class Averaged(Classifier):
    """It is validated with a helper's weights, changes hparams and a layer, and steps on a plateau itself."""

    def __init__(self):
        super().__init__("plain")
        self.automatic_optimization, self.hparams.beta = False, 1.0

    def on_fit_start(self):
        self.shadow = Shadow(self.net)

    def on_train_epoch_start(self):
        self.hparams.beta *= 0.9
        self.net[1].momentum *= 0.5

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(loss := functional.cross_entropy(self(batch[0]), batch[1]))
        self.optimizers().step()
        self.log("loss", loss, on_step=False, on_epoch=True)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        for average, each in zip(self.shadow.values, self.net.parameters(), strict=True):
            average.lerp_(each.detach(), 0.5)

    def on_train_epoch_end(self):
        self.optimizers().param_groups[0]["lr"] *= 0.5 if self.trainer.callback_metrics["loss"] < 1 else 0.9

    def on_validation_start(self):
        self.began = time.time()
        self.shadow.swap()

    def on_validation_end(self):
        assert time.time() >= self.began
        self.shadow.swap()

    def validation_step(self, batch, batch_idx):
        loss = functional.cross_entropy(self(batch[0][:1]), batch[1][:1])
        self.log("val_loss", self.hparams.beta * loss + self.trainer.optimizers[0].param_groups[0]["lr"])


class Sampling(Gan):
    def validation_step(self, batch, batch_idx):
        pass

    def on_validation_epoch_end(self):
        self.log("samples", 4)


class Unsupported(Classifier):
    def __init__(self, what):
        super().__init__()
        self.what = what

    def on_train_epoch_start(self):
        exec(self.what)


class Saving(Classifier):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["more"] = 1

    def configure_callbacks(self):
        return [lightning.Callback()]

    def on_load_checkpoint(self, checkpoint):
        """It does nothing."""


class Growing(Classifier):
    def on_fit_start(self):
        self.late = nn.Linear(1, 1)


class OwnLoaders(Classifier):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return Blobs.on_before_batch_transfer(self, batch, dataloader_idx)

    def train_dataloader(self):
        (blobs := Blobs()).setup("fit")
        return blobs.train_dataloader()


class Collated(Blobs):
    def test_dataloader(self):
        def flipped(examples):
            inputs, targets = torch.utils.data.default_collate(examples)
            return -inputs, targets

        return {
            "plain": super().test_dataloader(),
            "flipped": DataLoader(self.part(63, 75), 8, collate_fn=flipped),
        }
