"""Datasets: what a data function returns, the readers of tables and images, and batching."""

from expcore.data.datasets import Data
from expcore.data.image_folders import images
from expcore.data.shards import Shards
from expcore.data.tables import table, table_inputs

__all__ = ["Data", "Shards", "images", "table", "table_inputs"]
