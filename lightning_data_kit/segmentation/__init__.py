"""Semantic segmentation: images with masks, from WebDataset shards or from folders."""

from lightning_data_kit.segmentation.batch import SegmentationBatch
from lightning_data_kit.segmentation.datamodule import SegmentationDataModule
from lightning_data_kit.storage.shards import write_shards
from lightning_data_kit.vision.shard_datamodule import ShardDataModule
from lightning_data_kit.vision.shard_source import ShardSource

__all__ = ["SegmentationBatch", "SegmentationDataModule", "ShardDataModule", "ShardSource", "write_shards"]
