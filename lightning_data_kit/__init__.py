"""Ready PyTorch Lightning DataModules with exact, repeatable and fast epochs on any number of GPUs."""

import sys
from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit import toy
    from lightning_data_kit.classification import ClassificationBatch, ImageClassificationDataModule, ViewsBatch
    from lightning_data_kit.combined import CombinedDataModule
    from lightning_data_kit.datamodule import DataModule
    from lightning_data_kit.detection import DetectionBatch, DetectionDataModule
    from lightning_data_kit.engine.loading.batch import Batch
    from lightning_data_kit.engine.loading.loader import Loader
    from lightning_data_kit.engine.parts.part import Part
    from lightning_data_kit.engine.prediction_writer import PredictionWriter
    from lightning_data_kit.engine.ranks.gather import gather
    from lightning_data_kit.engine.ranks.metrics import exact_metrics
    from lightning_data_kit.engine.selection.groups import Groups
    from lightning_data_kit.engine.selection.sources import Source
    from lightning_data_kit.engine.subset_sampler import SubsetSampler
    from lightning_data_kit.errors import DataError, ResumeError
    from lightning_data_kit.generic import BufferedShuffleDataset, DatasetDataModule, StreamDataModule, buffered_shuffle
    from lightning_data_kit.images import ImageDataModule, ShardDataModule
    from lightning_data_kit.inspection import Finding, Report
    from lightning_data_kit.segmentation import SegmentationBatch, SegmentationDataModule
    from lightning_data_kit.serving.preprocessor import Preprocessor
    from lightning_data_kit.storage.shards import write_shards
    from lightning_data_kit.tabular import TabularBatch, TabularDataModule, TabularEncoder
    from lightning_data_kit.tabular.timeseries import TimeSeriesBatch, TimeSeriesDataModule
    from lightning_data_kit.text import (
        CarriedState,
        LanguageModelBatch,
        LanguageModelDataModule,
        TextBatch,
        TextDataModule,
        Vocab,
        simple_tokenize,
    )
    from lightning_data_kit.tiles import Tiles
    from lightning_data_kit.vision import Augment, ImageBatch, fuse, read_image
    from lightning_data_kit.vision.fields import Field
    from lightning_data_kit.vision.fields.dense import Dense
    from lightning_data_kit.vision.shard_source import ShardSource
else:
    # LightningCLI and load_from_checkpoint find a class by its short name only among the imported subclasses.
    __getattr__, __dir__ = lazy_names(__name__, family="DataModule")
    if sys.modules.keys() & {"lightning", "pytorch_lightning"}:
        __getattr__("DataModule")

__all__ = [
    "Augment",
    "Batch",
    "BufferedShuffleDataset",
    "CarriedState",
    "ClassificationBatch",
    "CombinedDataModule",
    "DataError",
    "DataModule",
    "DatasetDataModule",
    "Dense",
    "DetectionBatch",
    "DetectionDataModule",
    "Field",
    "Finding",
    "Groups",
    "ImageBatch",
    "ImageClassificationDataModule",
    "ImageDataModule",
    "LanguageModelBatch",
    "LanguageModelDataModule",
    "Loader",
    "Part",
    "PredictionWriter",
    "Preprocessor",
    "Report",
    "ResumeError",
    "SegmentationBatch",
    "SegmentationDataModule",
    "ShardDataModule",
    "ShardSource",
    "Source",
    "StreamDataModule",
    "SubsetSampler",
    "TabularBatch",
    "TabularDataModule",
    "TabularEncoder",
    "TextBatch",
    "TextDataModule",
    "Tiles",
    "TimeSeriesBatch",
    "TimeSeriesDataModule",
    "ViewsBatch",
    "Vocab",
    "buffered_shuffle",
    "exact_metrics",
    "fuse",
    "gather",
    "read_image",
    "simple_tokenize",
    "toy",
    "write_shards",
]
