"""Datapipes, iterable datasets, generators and webdataset pipelines."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.generic.stream.datamodule import StreamDataModule
    from lightning_data_kit.generic.stream.shuffle import BufferedShuffleDataset, buffered_shuffle
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["BufferedShuffleDataset", "StreamDataModule", "buffered_shuffle"]
