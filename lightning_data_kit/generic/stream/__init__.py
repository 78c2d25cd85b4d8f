"""Datapipes, iterable datasets, generators and webdataset pipelines."""

from lightning_data_kit.generic.stream.datamodule import StreamDataModule
from lightning_data_kit.generic.stream.shuffle import BufferedShuffleDataset, buffered_shuffle

__all__ = ["BufferedShuffleDataset", "StreamDataModule", "buffered_shuffle"]
