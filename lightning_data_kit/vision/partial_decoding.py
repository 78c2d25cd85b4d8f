"""Decode only the rows of a file that a crop shows, once a whole decode has found the same bytes undamaged.

So a damaged file fails whichever part is drawn, as it does with the cache.
"""

import contextlib
import functools
import io
import math
import os
import struct
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import imagecodecs
import numpy as np

from lightning_data_kit.storage.posix import DupFd, pread, pwrite
from lightning_data_kit.vision import jpeg
from lightning_data_kit.vision.decoding import PNG_RGB, decode, decode_png, stored_size, trimmed, upright
from lightning_data_kit.vision.deferred import DeferredImage, channel_means
from lightning_data_kit.vision.headers import Header, check_pixel_count, png_type, read_header
from lightning_data_kit.vision.pixels import Pixels
from lightning_data_kit.vision.resampling import Image, Size, resize, scaled

_MOST_FILES = 1 << 24  # whose verdicts take 448 MiB
_MEANS = struct.Struct("<3d")
_CHECKSUM_BYTES = 4
_RECORD_BYTES = _MEANS.size + _CHECKSUM_BYTES
_NOT_PLAIN = math.nan, math.nan, math.nan
_RESIZING_REACH = 3  # rows of the working size


class Verdicts:
    """What whole decodes have found, by sample id, in a temporary file that a loader's workers share.

    A verdict is the image's `channel_means`, or NaN for a file that must always be decoded whole.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def open(cls, length: int) -> "Verdicts | None":
        """Return an empty table for so many samples, if there can be one."""
        if sys.platform != "win32" and length <= _MOST_FILES:
            with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
                return cls(os.dup(file.fileno()))
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (DupFd(self._descriptor),)

    def get(self, index: int, checksum: int) -> Sequence[float] | None:
        """Return a sample's verdict, if it was given on a file with this checksum."""
        record = pread(self._descriptor, _RECORD_BYTES, index * _RECORD_BYTES)
        means = record[: _MEANS.size]
        return _MEANS.unpack(means) if record == _record(means, checksum) else None

    def put(self, index: int, checksum: int, means: Sequence[float]) -> None:
        """Keep a verdict, if there is room."""
        with contextlib.suppress(OSError):
            pwrite(self._descriptor, _record(_MEANS.pack(*means), checksum), index * _RECORD_BYTES)


@dataclass
class Deferrable:
    """An `ImageSource`'s ``wanted`` from a caller that takes a `DeferredImage` too."""

    working_size: Callable[[Size], Size]
    verdicts: Verdicts
    sample_id: int

    def __call__(self, size: Size) -> Size:
        """Return the size to decode an image to."""
        return self.working_size(size)


def can_stop_early(data: bytes) -> bool:
    """Tell a JPEG, or an 8-bit RGB PNG that is not interlaced."""
    return data.startswith(jpeg.MAGIC) or (png_type(data) == (8, PNG_RGB) and data[28:29] == b"\0")


def decode_deferred(data: bytes, wanted: Deferrable, header: Header | None) -> Pixels:
    """Return what `decode` does as RGB for a file that `can_stop_early`, deferred if it is known to be undamaged."""
    header = header or read_header(io.BytesIO(data))
    size, checksum = (header.height, header.width), imagecodecs.deflate_crc32(data)
    check_pixel_count(*size)
    means = wanted.verdicts.get(wanted.sample_id, checksum)
    if means is None:
        try:
            image = _decoded(data, header, wanted(size))
        except ValueError:
            wanted.verdicts.put(wanted.sample_id, checksum, _NOT_PLAIN)
        else:
            wanted.verdicts.put(wanted.sample_id, checksum, channel_means(image))
            return Pixels(image, size)
    if means is None or math.isnan(means[0]):
        return decode(data, wanted, header)
    target = wanted(size)
    deferred = DeferredImage((*target, 3), means, functools.partial(_decoded, data, header, target))
    return Pixels(cast(Image, deferred), size)


def _decoded(data: bytes, header: Header, target: Size, *window: slice) -> Image:
    """Return the upright image, in which only some rows and columns are right if those are given."""
    size, stored_target = stored_size((header.height, header.width), header), stored_size(target, header)
    is_jpeg = data.startswith(jpeg.MAGIC)
    step = jpeg.step_for(size, stored_target) if is_jpeg else 1
    rows = _stored_rows(target, header.orientation, *window) if window else stored_target[0]
    if (decoded := scaled(size, 1 / step)) != stored_target:
        rows = math.ceil((rows + _RESIZING_REACH) * decoded[0] / stored_target[0])
    if is_jpeg:
        image = trimmed(jpeg.decode_top(jpeg.ended(data), size, step, rows), size, step)
    else:
        image = _top_of_png(data, size, rows)
    return upright(resize(image, stored_target), header.orientation)


def _top_of_png(data: bytes, size: Size, rows: int) -> Image:
    """Decode so many rows, by lowering the height in the header. The others hold anything."""
    if rows >= size[0]:
        return decode_png(data, size)
    header = data[12:20] + rows.to_bytes(4) + data[24:29]
    lowered = b"".join([data[:12], header, zlib.crc32(header).to_bytes(4), memoryview(data)[33:]])
    image = np.empty((*size, 3), np.uint8)
    image[:rows] = decode_png(lowered, (rows, size[1]))
    return image


def _stored_rows(size: Size, orientation: int, rows: slice, columns: slice) -> int:
    """Return how many rows of the file, from its top, hold a window of the upright image."""
    span, side = (columns, size[1]) if orientation > 4 else (rows, size[0])
    return int(side - span.start if orientation in (3, 4, 6, 7) else span.stop)


def _record(means: bytes, checksum: int) -> bytes:
    """The checksum takes in the means too, so that a record that is half written is not believed."""
    return means + int(imagecodecs.deflate_crc32(means, checksum)).to_bytes(_CHECKSUM_BYTES)


def _reopened(descriptor: Any) -> Verdicts:
    return Verdicts(descriptor.detach())
