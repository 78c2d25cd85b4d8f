"""Bring your own data: `dataset` for what can be read by number, `stream` for what can only be read in order.

The files beside them are what both do to the user's samples: seed, transform, collate and draw them.
"""

from lightning_data_kit.generic.dataset import DatasetDataModule
from lightning_data_kit.generic.stream import BufferedShuffleDataset, StreamDataModule, buffered_shuffle

__all__ = ["BufferedShuffleDataset", "DatasetDataModule", "StreamDataModule", "buffered_shuffle"]
