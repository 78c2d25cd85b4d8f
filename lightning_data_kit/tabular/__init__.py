"""Tables of numbers, categories and dates."""

from lightning_data_kit.tabular.batch import TabularBatch
from lightning_data_kit.tabular.datamodule import TabularDataModule
from lightning_data_kit.tabular.encoder import TabularEncoder

__all__ = ["TabularBatch", "TabularDataModule", "TabularEncoder"]
