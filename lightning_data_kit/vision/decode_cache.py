"""The ``cache`` argument: decoded pixels at their working size, kept by sample id."""

import sys
from collections.abc import Callable
from typing import Any, cast

import cv2
import imagecodecs
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import warn
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.housekeeping import drop_outdated
from lightning_data_kit.storage.memory_cache import MemoryCache
from lightning_data_kit.storage.posix import getuid
from lightning_data_kit.storage.records import RecordFile
from lightning_data_kit.vision.deferred import DeferredImage, channel_means
from lightning_data_kit.vision.pixels import Pixels
from lightning_data_kit.vision.resampling import Image

_IMAGE, _MEANS = 1, slice(3, None)  # their places in a record, and in its facts
_DEFERRED_FROM = 1 << 18  # bytes
_FORMAT = 6  # raise it whenever decoding or the working size gives other values, or refuses more files


class DecodeCache:
    """Holds just what `ImageSource.pixels` returned, so a run's values are the same with and without it."""

    def __init__(self, records: RecordFile) -> None:
        self.records = records

    @classmethod
    def open(cls, cache: Cache, source: Any, settings: str, held: dict[str, Any]) -> "DecodeCache | None":
        """Return the cache that a ``cache`` argument asks for, if the source can have one.

        Args:
            settings: All that the working size depends on.
            held: Where the caller keeps its open caches. Each lasts until it is dropped there and by its loaders.
        """
        if not (cache.enabled and getattr(source, "cache_key", None)) or sys.platform == "win32":
            return None
        decoders = _FORMAT, cv2.__version__, simplejpeg.__version__, imagecodecs.__version__
        settings += str(source.pixel_format)
        key = f"{derive(*decoders, source.cache_key, len(source), settings):016x}"
        if (name := f"{cache.argument}/{key}") not in held:
            try:
                if cache.in_memory:
                    in_use = [other.records for other in held.values() if isinstance(other, cls)]
                    held[name] = cls(MemoryCache.open(key, len(source), in_use))
                else:
                    held[name] = cls(_on_disk(cache, source, settings, key))
            except OSError as error:
                warn(f"Decoded images are not cached: {error}")
                held[name] = None
        found: DecodeCache | None = held[name]
        return found

    def get(self, index: int) -> Pixels | None:
        """Return a sample's pixels, if they are kept."""
        record = self.records.get(index)
        return None if record is None else _pixels(*record)

    def get_deferred(self, index: int, decode: Callable[[], Pixels]) -> Pixels | None:
        """Do what `get` does, with a `DeferredImage` where that saves time. It decodes if it is dropped meanwhile."""
        if (found := self.records.get_deferred(index, _IMAGE)) is None:
            return None
        record, read = found
        pixels, means = _pixels(*record), record[0][_MEANS].tolist()
        image = pixels.image
        if not means or pixels.missing is not None or image.nbytes < _DEFERRED_FROM:
            return pixels if read(slice(0, len(image))) else None
        deferred = DeferredImage(image.shape, means, lambda rows, _: image if read(rows) else decode().image)
        return Pixels(cast(Image, deferred), pixels.size, pixels.mask)

    def put(self, index: int, pixels: Pixels) -> None:
        """Keep a sample's pixels, if there is room."""
        image, others = pixels.image, [array for array in (pixels.mask, pixels.missing) if array is not None]
        means = channel_means(image) if image.dtype == np.uint8 and image.shape[2:] == (3,) else ()
        self.records.put(index, [np.array([*pixels.size, pixels.mask is not None, *means], float), image, *others])


def _pixels(facts: NDArray, image: Image, *others: Image) -> Pixels:
    height, width, has_mask, *_ = facts.tolist()
    return Pixels(image, (int(height), int(width)), *(others if has_mask else (None, *others)))


def _on_disk(cache: Cache, source: Any, settings: str, key: str) -> RecordFile:
    slot = derive(getattr(source, "cache_slot", key), settings, getuid())  # one for each user
    path = cache.folder("decoded") / f"{slot:016x}-{key}.ldk-cache"
    try:
        drop_outdated(path, "decoded")
        return RecordFile.on_disk(path, len(source))
    except PermissionError as error:
        raise DataError(f"cache={str(path.parent)!r} must be a folder that you can write to: {error}") from None
