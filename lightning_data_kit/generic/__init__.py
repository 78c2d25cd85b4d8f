"""Bring your own data: `dataset` for what can be read by number, `stream` for what can only be read in order.

The files beside them are what both do to the user's samples: seed, transform, collate and draw them.
"""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.generic.dataset import DatasetDataModule
    from lightning_data_kit.generic.stream import BufferedShuffleDataset, StreamDataModule, buffered_shuffle
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["BufferedShuffleDataset", "DatasetDataModule", "StreamDataModule", "buffered_shuffle"]
