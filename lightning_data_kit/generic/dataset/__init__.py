"""Map-style datasets."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.generic.dataset.datamodule import DatasetDataModule
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["DatasetDataModule"]
