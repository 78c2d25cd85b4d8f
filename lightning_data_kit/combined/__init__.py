"""Several DataModules of any kinds as one."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.combined.datamodule import CombinedDataModule
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["CombinedDataModule"]
