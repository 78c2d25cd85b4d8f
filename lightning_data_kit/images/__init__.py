"""The DataModules that the image tasks build on."""

from lightning_data_kit.images.datamodule import ImageDataModule
from lightning_data_kit.images.shard_datamodule import ShardDataModule

__all__ = ["ImageDataModule", "ShardDataModule"]
