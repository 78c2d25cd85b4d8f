"""The DataModules that the image tasks build on."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.images.datamodule import ImageDataModule
    from lightning_data_kit.images.shard_datamodule import ShardDataModule
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["ImageDataModule", "ShardDataModule"]
