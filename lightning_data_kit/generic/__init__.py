"""Bring your own data: map-style datasets, and streams."""

from lightning_data_kit.generic.dataset import DatasetDataModule
from lightning_data_kit.generic.shuffle import BufferedShuffleDataset, buffered_shuffle
from lightning_data_kit.generic.stream import StreamDataModule

__all__ = ["BufferedShuffleDataset", "DatasetDataModule", "StreamDataModule", "buffered_shuffle"]
