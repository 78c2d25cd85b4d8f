"""Object detection: box tables, their batch and `DetectionDataModule`."""

from lightning_data_kit.detection.batch import DetectionBatch
from lightning_data_kit.detection.datamodule import DetectionDataModule

__all__ = ["DetectionBatch", "DetectionDataModule"]
