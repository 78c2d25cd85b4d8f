"""Images with a class, several classes, numbers to regress, or no label."""

from lightning_data_kit.classification.batch import ClassificationBatch, ViewsBatch
from lightning_data_kit.classification.datamodule import ImageClassificationDataModule

__all__ = ["ClassificationBatch", "ImageClassificationDataModule", "ViewsBatch"]
