"""A scene's image or mask, as something that windows are read from."""

import functools
import io
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from lightning_data_kit.storage.ranged import RangedFile
from lightning_data_kit.storage.store import Store
from lightning_data_kit.tiles.windows import Window
from lightning_data_kit.vision import rasters
from lightning_data_kit.vision.headers import as_a_scene
from lightning_data_kit.vision.pixel_checks import color_bands
from lightning_data_kit.vision.pixel_format import PixelFormat
from lightning_data_kit.vision.pixels import Pixels, pixels_of
from lightning_data_kit.vision.resampling import Image, Size
from lightning_data_kit.vision.tiff_reader import MOST_BLOCK_BYTES, NO_DATA_TAG, TIFF_MAGIC, TiffReader

_AS_STORED = PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.PALETTE, PHOTOMETRIC.RGB
_HEAD = 1 << 16
_LONGEST_FINE_SIDE = 2048
_PART_SIDE = 1024
_PROBED_BLOCKS, _PROBE_SIDE = 6, 256


class Layer(ABC):
    """Pixels of which a block is the least that can be decoded.

    Attributes:
        latest: Shared by a process's layers of one role: the last large decode, which the next window may lie in.
    """

    def __init__(self, size: Size, block_size: Size) -> None:
        self.size, self.block_size = size, block_size
        self.latest: list[tuple[Layer, Window, list[Image]]] = []

    @abstractmethod
    def decode(self, window: Window) -> list[Image]:
        """Return a window's arrays, in the form that the cache keeps."""

    @abstractmethod
    def finished(self, arrays: list[Image]) -> Any:
        """Return what a sample has of a window's arrays."""

    @property
    def is_one_block(self) -> bool:
        """Whether any window takes decoding it all."""
        return self.block_size[0] >= self.size[0] and self.block_size[1] >= self.size[1]

    @property
    def is_coarse(self) -> bool:
        """Whether a window takes decoding far more than it shows."""
        return self.is_one_block or max(self.block_size) > _LONGEST_FINE_SIDE

    def read(self, window: Window) -> list[Image]:
        """Return `decode`'s arrays, which may be views that must not be changed."""
        if not self.is_coarse:
            return self.decode(window)
        found = self.latest[:1]
        if not (found and found[0][0] is self and window & found[0][1] == window):
            found = self.latest[:] = []  # so that two are never held
            area = window.aligned(self.block_size, self.size)
            found = self.latest[:] = [(self, area, self.decode(area))]
        _, area, arrays = found[0]
        return [array[window.within(area)] for array in arrays]

    def parts(self, region: Window | None = None) -> Iterator[Window]:
        """Yield windows of whole blocks, and of little memory, that make up a region."""
        region, (down, across) = region or Window(0, 0, *self.size), self.block_size
        across *= max(_PART_SIDE // across, 1)
        down *= max(_PART_SIDE**2 // across // down, 1)
        return (block & region for block in region.blocks((down, across), self.size))


class WholeLayer(Layer):
    """A file without blocks.

    Args:
        decode: Returns all its arrays.
        finish: Is `finished`.
    """

    def __init__(self, size: Size, decode: Callable[[], list[Image]], finish: Callable[[list[Image]], Any]) -> None:
        super().__init__(size, size)
        self._decode, self._finish = decode, finish

    def decode(self, window: Window) -> list[Image]:
        with as_a_scene():
            return self._decode()

    def finished(self, arrays: list[Image]) -> Any:
        return self._finish(arrays)


class TiffLayer(Layer):
    """Some bands of a TIFF, as they are stored."""

    def __init__(self, file: RangedFile, tiff: TiffReader, bands: Sequence[int] | None = None) -> None:
        super().__init__(tiff.size, tiff.block_size)
        self.tiff, self._file, self._bands = tiff, file, bands

    def decode(self, window: Window) -> list[Image]:
        if self._file.location.is_local:  # the blocks of another file would lie elsewhere
            self._file.check_version()
        return [self.tiff.read(self._file.read_ranges, window, self._bands)]


class TiffWindows(TiffLayer):
    """Gives each window as a small file, so that it goes through the rules and checks that a whole file does.

    Args:
        finish: Returns what a sample has of such a file.
    """

    def __init__(self, file: RangedFile, tiff: TiffReader, finish: Callable[[bytes], Any]) -> None:
        super().__init__(file, tiff)
        self._finish = finish

    @classmethod
    def of(cls, store: Store, index: int, role: str, finish: Callable[[bytes], Any]) -> "TiffWindows | None":
        """Open a sample's file, if its windows mean the same on their own."""
        if (opened := open_tiff(store, index, role)) is None:
            return None
        tiff, page = opened[1], opened[1].page
        is_exact = page.photometric in _AS_STORED and page.compression not in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
        return cls(*opened, finish) if is_exact and tiff.orientation == 1 and has_usable_blocks(tiff) else None

    def finished(self, arrays: list[Image]) -> Any:
        return self._finish(self.as_file(arrays[0]))

    def as_file(self, values: Image) -> bytes:
        """Return a window's values as an npy file, or as a TIFF if the tags matter."""
        page, nodata, bands = self.tiff.page, self.tiff.nodata, values.shape[2]
        if bands == 1 and page.colormap is None and nodata is None:
            return as_npy(values[..., 0])
        layout: dict[str, Any] = {"photometric": "rgb" if page.photometric == PHOTOMETRIC.RGB else "minisblack"}
        if bands > 1:
            layout |= {"planarconfig": "contig", "extrasamples": page.extrasamples or None}
        elif page.colormap is not None:
            lacking = (1 << 8 * values.itemsize) - page.colormap.shape[1]
            layout = {"photometric": "palette", "colormap": np.pad(page.colormap, [(0, 0), (0, lacking)])}
        tags, file = [] if nodata is None else [(NO_DATA_TAG, "s", 0, str(nodata), True)], io.BytesIO()
        tifffile.imwrite(file, values if bands > 1 else values[..., 0], extratags=tags, metadata=None, **layout)
        return file.getvalue()


class TiffImage(TiffLayer):
    """A TIFF's picture. Whether it needs ``channels`` or ``value_range`` is told once, as one window could mislead."""

    def __init__(
        self, file: RangedFile, tiff: TiffReader, pixel_format: PixelFormat, is_full_range: Callable[[], bool]
    ) -> None:
        bands, self._format = rasters.bands_to_read(tiff, pixel_format)
        super().__init__(file, tiff, bands)
        self._is_full_range = is_full_range

    def finished(self, arrays: list[Image]) -> Pixels:
        raster, count = self._raster(arrays[0]), self._band_count
        if count is not None:
            raster = raster._replace(values=raster.values[..., :count])
        return pixels_of(raster, self._format, is_full_range=lambda: True)

    def probe(self) -> rasters.Raster:
        """Return some pixels from all over the scene, leaving out the blocks that a sparse file lacks."""
        page, (down, across) = self.tiff.page, self.block_size
        columns = -(-self.size[1] // across)
        numbers = np.arange(-(-self.size[0] // down) * columns)
        if page.is_tiled and len(filled := np.flatnonzero(page.databytecounts[: len(numbers)])):
            numbers = filled
        places = np.unique(((np.arange(_PROBED_BLOCKS) + 0.5) * len(numbers) / _PROBED_BLOCKS).astype(int))
        height, width = min(_PROBE_SIDE, self.size[0]), min(_PROBE_SIDE, self.size[1])
        pieces = []
        for count, (row, column) in enumerate(map(divmod, numbers[places].tolist(), itertools.repeat(columns))):
            left = column * across + max(across - width, 0) * (2 * count + 1) // (2 * len(places))
            window = Window(min(row * down, self.size[0] - height), min(left, self.size[1] - width), height, width)
            pieces += self.read(window)
        return self._raster(np.concatenate(pieces))

    def _raster(self, values: Image) -> rasters.Raster:
        return rasters.unmultiplied(rasters.tiff_raster(self.tiff, values), self.tiff, self._format)

    @functools.cached_property
    def _band_count(self) -> int | None:
        """The number of bands that are the picture, where the last may be alpha. This raises any question."""
        knows_bands = self._format.picks_bands or self.tiff.bands in (1, 3)
        if knows_bands and (self._format.value_range or self.tiff.dtype == np.uint8):
            return None
        pixels_of(probe := self.probe(), self._format, is_full_range=self._is_full_range)
        return None if knows_bands else color_bands(probe)[0]


def open_tiff(store: Store, index: int, role: str) -> tuple[RangedFile, TiffReader] | None:
    """Open a sample's file, if it is a TIFF of which parts can be read."""
    if (file := store.ranged(index, role)) is None:
        return None
    with file.open(_HEAD) as stream:
        return (file, TiffReader(stream)) if stream.read(4) in TIFF_MAGIC else None


def has_usable_blocks(tiff: TiffReader) -> bool:
    """Tell whether a TIFF's windows can be decoded alone."""
    return not rasters.needs_pillow(tiff) and tiff.block_bytes <= MOST_BLOCK_BYTES


def as_npy(values: Image) -> bytes:
    """Return an array as a file, for what takes files."""
    np.save(file := io.BytesIO(), values)
    return file.getvalue()
