"""Semantic segmentation: images with masks, from WebDataset shards or from folders."""

from lightning_data_kit.segmentation.batch import SegmentationBatch
from lightning_data_kit.segmentation.datamodule import SegmentationDataModule

__all__ = ["SegmentationBatch", "SegmentationDataModule"]
