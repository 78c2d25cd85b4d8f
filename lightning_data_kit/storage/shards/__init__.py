"""WebDataset shards: ordinary tars, indexed once and then read by sample, from a disk or a URL."""

from lightning_data_kit.storage.shards.finding import ShardsArgument, find_shards
from lightning_data_kit.storage.shards.pairing import Members
from lightning_data_kit.storage.shards.reading import Shards
from lightning_data_kit.storage.shards.writing import write_shards

__all__ = ["Members", "Shards", "ShardsArgument", "find_shards", "write_shards"]
