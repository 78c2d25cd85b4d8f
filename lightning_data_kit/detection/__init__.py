"""Object detection: box tables, their batch and `DetectionDataModule`."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.detection.batch import DetectionBatch
    from lightning_data_kit.detection.datamodule import DetectionDataModule
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["DetectionBatch", "DetectionDataModule"]
