"""The ``cache`` argument: decoded pixels at their working size, kept by sample id."""

import os
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
from lightning.pytorch.utilities import rank_zero_warn

from lightning_data_kit.order.hashing import derive
from lightning_data_kit.storage.cache import cache_folder
from lightning_data_kit.storage.housekeeping import drop_unused
from lightning_data_kit.storage.records import SUFFIX, RecordFile
from lightning_data_kit.vision.sources import Pixels

_FORMAT = 3  # raise it whenever decoding or the working size gives other values, or refuses more files


class DecodeCache:
    """Holds just what `ImageSource.pixels` returned, so a run's values are the same with and without it."""

    def __init__(self, records: RecordFile) -> None:
        self.records = records

    @staticmethod
    def key(source: Any, settings: str) -> str:
        """Return a name that changes with the files, with the settings, and with the libraries that decode."""
        return (
            f"{derive(_FORMAT, cv2.__version__, simplejpeg.__version__, source.cache_key, len(source), settings):016x}"
        )

    @classmethod
    def open(cls, where: Any, source: Any, settings: str) -> "DecodeCache | None":
        """Open the cache that a ``cache`` argument asks for."""
        if not where or sys.platform == "win32":
            return None
        key, length = cls.key(source, settings), len(source)
        try:
            if where in ("auto", True):
                return cls(RecordFile.in_memory(key, length))
            folder = cache_folder("decoded") if where == "folder" else Path(os.path.expanduser(where))
            drop_unused(folder, "decoded")
            slot = f"{derive(getattr(source, 'cache_slot', key), settings, os.getuid()):016x}"  # one for each user
            for path in folder.glob(f"{slot}-*{SUFFIX}"):
                if path.stem != f"{slot}-{key}":  # of the same files before they changed
                    path.unlink(missing_ok=True)
            return cls(RecordFile.in_folder(folder, f"{slot}-{key}", length))
        except OSError as error:
            rank_zero_warn(f"Decoded images are not cached: {error}")
            return None

    def get(self, index: int) -> Pixels | None:
        """Return a sample's pixels, if they are kept."""
        if (record := self.records.get(index)) is None:
            return None
        size, image, *mask = record
        return Pixels(image, (int(size[0]), int(size[1])), *mask)

    def put(self, index: int, pixels: Pixels) -> None:
        """Keep a sample's pixels, if there is room."""
        self.records.put(index, [np.array(pixels.size), pixels.image, *([] if pixels.mask is None else [pixels.mask])])
