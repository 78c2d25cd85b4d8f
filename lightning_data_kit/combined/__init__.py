"""Several DataModules of any kinds as one."""

from lightning_data_kit.combined.datamodule import CombinedDataModule

__all__ = ["CombinedDataModule"]
