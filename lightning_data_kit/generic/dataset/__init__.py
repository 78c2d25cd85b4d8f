"""Map-style datasets."""

from lightning_data_kit.generic.dataset.datamodule import DatasetDataModule

__all__ = ["DatasetDataModule"]
