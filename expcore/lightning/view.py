"""Provides what a LightningModule finds under `self.trainer` and `self.logger`."""

from collections.abc import Mapping
from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from expcore.checkpoint.states import parameters_of
from expcore.errors import UserError
from expcore.lightning.hooks import Unsupported, lightning_base
from expcore.runs.metadata import TaskRecord
from expcore.runs.run import Run

if TYPE_CHECKING:
    from expcore.lightning.module import Module
    from expcore.lightning.trainer import LightningTrainer

_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


class StandIn:
    """Refuses, by name, each attribute that it does not have."""

    spelled = ""

    def __getattr__(self, name: str) -> Any:
        known = sorted(
            key for key in {*vars(self), *dir(type(self))} - {"spelled"} if not key.startswith("_")
        )
        raise Unsupported(f"expcore does not support {self.spelled}.{name}. It has {', '.join(known)}.")


class OneProcess(StandIn):
    """The trainer as a LightningDataModule sees it. expcore shares the batches among the processes."""

    spelled = "self.trainer"
    world_size = num_devices = num_nodes = 1
    global_rank = local_rank = node_rank = 0
    is_global_zero, fast_dev_run = True, False


class TrainerView(OneProcess):
    """The trainer as a LightningModule sees it. Epochs count from 0, as Lightning's do."""

    predicting = barebones = False
    progress_bar_callback = gradient_clip_algorithm = None
    profiler = SimpleNamespace(profile=lambda name: nullcontext())

    def __init__(self, task: "Module") -> None:
        self._task, self._phase = task, "train"
        self._fit: LightningTrainer | None = None
        self.lightning_module = self.model = task.model
        self.current_epoch = self.global_step = 0
        self.should_stop = self.sanity_checking = self.is_last_batch = False
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.callback_metrics: dict[str, Tensor] = {}
        self.logged_metrics = self.callback_metrics
        self.strategy, self.logger = _Strategy(self), _Logger(self)
        self.precision_plugin, self.loggers = self.strategy, [self.logger]
        self._is_whole = True

    def __setattr__(self, name: str, value: Any) -> None:
        if "_is_whole" in vars(self) and name not in vars(self):
            raise UserError(f"expcore does not support setting self.trainer.{name}. Use params.yaml.")
        super().__setattr__(name, value)

    def _configure_optimizers(self) -> None:
        """Have Lightning read what `configure_optimizers` returns, and wrap each optimizer in its own way."""
        # The module may be written for either of Lightning's packages.
        part = import_module(lightning_base(self.model).__module__.replace("core.module", "core.optimizer"))
        self.optimizers, self.lr_scheduler_configs = part._init_optimizers_and_lr_schedulers(self.model)
        wrap = part.LightningOptimizer._to_lightning_optimizer
        self.strategy._lightning_optimizers = [
            wrap(optimizer, self.strategy) for optimizer in self.optimizers
        ]

    training = property(lambda self: self._phase == "train")
    validating = property(lambda self: self._phase == "validation" and not self.sanity_checking)
    testing = property(lambda self: self._phase == "test")
    evaluating = property(lambda self: self.validating or self.testing)

    # Each process scores a whole split, so only training sees the others.
    world_size = num_devices = property(
        lambda self: self._fit.context.ranks.size if self._fit and self.training else 1
    )
    global_rank = local_rank = property(lambda self: self._fit.context.ranks.rank if self._fit else 0)
    is_global_zero = property(lambda self: self.global_rank == 0)

    max_epochs = property(lambda self: self._run("max_epochs").config.train.epochs or -1)
    max_steps = property(lambda self: self._run("max_steps").config.train.steps or -1)
    accumulate_grad_batches = property(lambda self: self._train("accumulate_grad_batches").micro_batches)
    gradient_clip_val = property(lambda self: self._train("gradient_clip_val").clip_norm)
    log_every_n_steps = property(lambda self: self._train("log_every_n_steps").log_every)
    precision = property(lambda self: _PRECISIONS[self._train("precision").precision])
    log_dir = default_root_dir = property(lambda self: str(self._run("log_dir").path("")))

    @property
    def estimated_stepping_batches(self) -> int:
        run = self._run("estimated_stepping_batches")
        length = run.config.train.epochs, run.config.train.steps
        return self._fit.batches.last_step(*length) if self._fit else TaskRecord.read(run.folder).total_steps

    @property
    def datamodule(self) -> Any:
        self._run("datamodule")
        return getattr(self._task.data, "module", None)

    @property
    def train_dataloader(self) -> DataLoader[Any]:
        train, data = self._train("train_dataloader"), self._task.data
        size = -(-train.batch_size // train.micro_batches)
        return DataLoader(data.train, size, collate_fn=data.collate, drop_last=train.drop_last)

    @property
    def num_training_batches(self) -> float:
        return len(loader) if hasattr((loader := self.train_dataloader).dataset, "__len__") else float("inf")

    def _run(self, name: str) -> Run:
        if "run" not in vars(self._task):
            raise UserError(
                f"self.trainer.{name} is not there yet in setup and configure_model, since expcore.load "
                "calls those with no run. Give the module that value under model.params."
            )
        return self._task.run

    def _train(self, name: str) -> Any:
        return self._run(name).config.train


class _Strategy(StandIn):
    """Serves the methods of LightningModule that go through the strategy or the precision plugin."""

    spelled = "self.trainer.strategy"

    def __init__(self, view: TrainerView) -> None:
        self._view, self.lightning_module = view, view.model
        self._lightning_optimizers: list[Any] = []

    root_device = property(lambda self: self._view.model.device)

    def backward(self, loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._trainer("manual_backward").backward(loss, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, closure: Any, **kwargs: Any) -> Any:
        return self._trainer("optimizer.step").step_optimizer(optimizer, closure, **kwargs)

    def clip_gradients(self, optimizer: Any, limit: float, algorithm: str) -> None:
        clip = torch.nn.utils.clip_grad_value_ if algorithm == "value" else torch.nn.utils.clip_grad_norm_
        if limit > 0:
            clip(parameters_of(optimizer), limit)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._view.world_size > 1:
            raise UserError("expcore does not support self.all_gather in training. Set train.processes to 1.")
        return tensor

    def _trainer(self, name: str) -> "LightningTrainer":
        if self._view._fit is None or not self._view.training:
            raise UserError(f"expcore supports {name} only in the training steps of its own loop.")
        return self._view._fit


class _Logger(StandIn):
    """Sends scalars and images to the run. It is its own `experiment`, with TensorBoard's names."""

    spelled = "self.logger.experiment"

    def __init__(self, view: TrainerView) -> None:
        self._view, self.experiment = view, self

    log_dir = save_dir = property(lambda self: self._view.log_dir)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the run's config.yaml has them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._view._run("logger").log_scalars(metrics)

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int | None = None) -> None:
        self.log_metrics({tag: scalar_value})

    def add_images(
        self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "NCHW"
    ) -> None:
        images, axes = torch.as_tensor(img_tensor), dataformats.upper()
        for axis in (axis for axis in "NC" if axis not in axes):
            images, axes = images[None], axis + axes
        self._view._run("logger").log_images(tag, images.permute(*map(axes.index, "NCHW")))

    def add_image(
        self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "CHW"
    ) -> None:
        self.add_images(tag, img_tensor, global_step, dataformats)
