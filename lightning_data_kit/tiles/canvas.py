"""A scene's predicted pixels, put together in little memory."""

import os
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import tifffile
from numpy.typing import DTypeLike, NDArray

from lightning_data_kit.tiles.windows import Window
from lightning_data_kit.vision.resampling import Image, Size
from lightning_data_kit.vision.tiff_reader import NO_DATA_TAG

_BLOCK = 256, 256
_IN_MEMORY_UP_TO = 1 << 24
_MOST_CLASSIC_BYTES = 1 << 31


class Blender:
    """Averages scores where tiles overlap. A tile counts most at its center, where its model sees the most context."""

    def __init__(self) -> None:
        self._sums: dict[Window, tuple[NDArray, NDArray, int]] = {}

    def add(self, window: Window, scores: NDArray, parts: Iterator[tuple[Window, int]]) -> list[tuple[Window, NDArray]]:
        """Take a tile's scores of [C, H, W], and return the parts that no further tile will add to.

        Args:
            parts: The tile's `Grid.overlaps`.
        """
        down, across = (np.minimum(np.arange(side), np.arange(side)[::-1]).astype("f4") + 1 for side in window.size)
        done = []
        for part, count in parts:
            rows, columns = part.within(window)
            if count == 1:
                done.append((part, scores[:, rows, columns]))
                continue
            own, weights = scores[:, rows, columns], down[rows, None] * across[columns]
            mean, total, seen = self._sums.pop(part, (own, np.zeros_like(weights), 0))
            total = total + weights
            mean = np.where(own == mean, own, mean * (1 - weights / total) + own * (weights / total))  # exact if equal
            if seen + 1 == count:
                done.append((part, mean))
            else:
                self._sums[part] = mean, total, seen + 1
        return done

    def rest(self) -> list[tuple[Window, NDArray]]:
        """Return the parts that some of their tiles have not come for."""
        return [(part, mean) for part, (mean, _, _) in self._sums.items()]


class Canvas:
    """An image whose pixels are each written once. A block that is full is compressed, and put in a temporary file.

    Args:
        fill: What the pixels hold that are never written.
    """

    def __init__(self, size: Size, bands: int, dtype: DTypeLike, fill: float) -> None:
        self._size, self._bands, self._dtype, self._fill = size, bands, np.dtype(dtype), fill
        self._open: dict[Window, tuple[Image, int]] = {}
        self._full: dict[Window, tuple[int, int]] = {}  # the start and the length of each in the file
        self._file = _temporary_file()

    def write(self, window: Window, values: Image) -> None:
        """Set a window to values of (height, width, bands)."""
        for block in window.blocks(_BLOCK, self._size):
            pixels, written = self._open.pop(block) if block in self._open else (self._blank(), 0)
            shared = block & window
            pixels[shared.within(block)] = values[shared.within(window)]
            if written + shared.area == block.area:
                self._full[block] = self._file.seek(0, os.SEEK_END), self._file.write(zlib.compress(pixels.data, 1))
            else:
                self._open[block] = pixels, written + shared.area

    def as_array(self) -> Image:
        """Return all of it."""
        image, whole = np.empty((*self._size, self._bands), self._dtype), Window(0, 0, *self._size)
        for block, data in self._blocks():
            pixels = np.frombuffer(zlib.decompress(data), self._dtype).reshape(*_BLOCK, -1)
            image[block.within(whole)] = pixels[: block.height, : block.width]
        return image

    def as_tiff(self, geotags: list[Any], no_data: float | None) -> IO[bytes]:
        """Return a temporary file of it, as a tiled TIFF with Deflate compression."""
        file, length = _temporary_file(), self._file.seek(0, os.SEEK_END)
        tifffile.imwrite(
            tifffile.FileHandle(file, "r+b", name="prediction", size=0),
            (data for _, data in self._blocks()),
            shape=(*self._size, self._bands) if self._bands > 1 else self._size,
            dtype=self._dtype,
            tile=_BLOCK,
            compression="zlib",
            photometric="minisblack",
            planarconfig="contig" if self._bands > 1 else None,
            bigtiff=length > _MOST_CLASSIC_BYTES,
            extratags=geotags if no_data is None else [*geotags, (NO_DATA_TAG, "s", 0, str(no_data), True)],
            metadata=None,
        )
        return file

    def _blank(self) -> Image:
        return np.full((*_BLOCK, self._bands), self._fill, self._dtype)

    def _blocks(self) -> Iterator[tuple[Window, bytes]]:
        blank = zlib.compress(self._blank().data)
        for block in Window(0, 0, *self._size).blocks(_BLOCK, self._size):
            if block in self._open:
                yield block, zlib.compress(self._open[block][0].data, 1)
            elif block in self._full:
                self._file.seek(self._full[block][0])
                yield block, self._file.read(self._full[block][1])
            else:
                yield block, blank
        self._file.close()


def _temporary_file() -> IO[bytes]:
    return tempfile.SpooledTemporaryFile(_IN_MEMORY_UP_TO)
