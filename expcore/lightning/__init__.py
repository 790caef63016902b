"""Runs an unchanged LightningModule as a task, and a LightningDataModule as the data."""

from expcore.lightning.datamodule import data
from expcore.lightning.module import Module

__all__ = ["Module", "data"]
