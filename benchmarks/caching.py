"""How the image benchmarks run the kit: without a decode cache, with a small one, and with room for all."""

import os
import sys
import tempfile

from lightning_data_kit import DataModule, Loader
from lightning_data_kit.storage.records import RecordFile
from lightning_data_kit.vision.decode_cache import DecodeCache

NONE, THIRD, ALL = CACHES = "no cache", "a third cached", "later epochs"


class _EveryThird(RecordFile):
    """Stands for a cache of a third of the data's size. A full cache replaces nothing, so it serves the same share."""

    def put(self, number, arrays) -> None:
        if number % 3 == 0:
            super().put(number, arrays)

    def room(self, wanted: int) -> int:
        return sys.maxsize


def training_loader(module: DataModule, cache: str) -> Loader:
    """Return a DataModule's training loader with one of `CACHES`."""
    module.cache = "auto" if cache == ALL else False
    loader = module.train_dataloader()
    if cache == THIRD:
        with tempfile.TemporaryFile() as file:  # it stays in the page cache
            records = _EveryThird(os.dup(file.fileno()), len(loader.assembler.source), None)
        loader.assembler.cache = DecodeCache(records)
    return loader
