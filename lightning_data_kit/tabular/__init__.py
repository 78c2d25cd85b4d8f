"""Tables of numbers, categories and dates."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.tabular.batch import TabularBatch
    from lightning_data_kit.tabular.datamodule import TabularDataModule
    from lightning_data_kit.tabular.encoder import TabularEncoder
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["TabularBatch", "TabularDataModule", "TabularEncoder"]
