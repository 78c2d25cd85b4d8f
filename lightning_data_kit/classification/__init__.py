"""Images with a class, several classes, numbers to regress, or no label."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.classification.batch import ClassificationBatch, ViewsBatch
    from lightning_data_kit.classification.datamodule import ImageClassificationDataModule
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["ClassificationBatch", "ImageClassificationDataModule", "ViewsBatch"]
