"""Semantic segmentation: images with masks, from WebDataset shards or from folders."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.segmentation.batch import SegmentationBatch
    from lightning_data_kit.segmentation.datamodule import SegmentationDataModule
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["SegmentationBatch", "SegmentationDataModule"]
