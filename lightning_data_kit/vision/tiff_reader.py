"""Read a TIFF's stored values: all of them, or only the blocks under a window, from wherever its bytes lie."""

import contextlib
import logging
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from tifffile import COMPRESSION, FILETYPE

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import Image, Size

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"II\0*", b"MM*\0")

Window = tuple[int, int, int, int]
"""The top, left, height and width of a part of the image."""

ReadRanges = Callable[[Sequence[tuple[int, int]]], Sequence[bytes | memoryview]]
"""Returns a file's bytes for each (start, stop), as `RangedFile.read_ranges` does."""

MOST_BLOCK_BYTES = 1 << 30

_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)
_ORIENTATION, NO_DATA_TAG = 274, 42113
_RAW_BLOCK_BYTES = 1 << 20
_MOST_BYTES_SKIPPED = 1 << 14  # between two blocks that are fetched together
_DAMAGED = "it is a TIFF that is cut short or damaged"

_is_reading: ContextVar[bool] = ContextVar("is_reading", default=False)
logging.getLogger("tifffile").addFilter(lambda record: not _is_reading.get())  # about odd metadata


class Block(NamedTuple):
    """A tile or strip: the least that can be decoded. It holds every band, or only ``band``."""

    top: int
    left: int
    band: int | None
    start: int  # in the file
    stop: int
    page: int
    number: int  # in its page


class TiffReader:
    """The layout of a TIFF or BigTIFF, whose bands are interleaved, planar, or a page each.

    It reads the tags once and needs the file no more. It does not pickle, so make one in each process. Thumbnails,
    overviews and transparency masks are left out.

    Attributes:
        size: The (height, width) as stored, before ``orientation``, which is an EXIF code.
        block_size: That of the tiles or strips.
        nodata: The value that GDAL's tag marks as no data, if any.
        page: tifffile's first page, for its other tags.
        geotags: The georeferencing, as ``tifffile.imwrite`` takes it in ``extratags``.
    """

    def __init__(self, file: IO[bytes]) -> None:
        file.seek(0)
        with _as_data_errors(), tifffile.TiffFile(file, name="image") as tiff:
            self._pages = _full_pages(tiff)
            self.page = page = self._pages[0]
            _check_decodable(page)
            _ = page.colormap, page.is_jfif  # which tifffile reads from the file when they are first asked for
            self._byte_order = tiff.byteorder
            self.dtype = np.dtype(np.uint8 if page.dtype.kind == "b" else page.dtype)
            self.orientation = int(code) if (code := page.tags.valueof(_ORIENTATION)) in range(1, 9) else 1
            self.nodata = _number(page.tags.valueof(NO_DATA_TAG))
            tags = filter(None, map(page.tags.get, _GEO_TAGS))
            self.geotags = [(tag.code, int(tag.dtype), tag.count, tag.value, True) for tag in tags]
            self._find_layout(tiff.is_shaped)
            self._check_layout()

    def blocks(self, window: Window | None = None, bands: Sequence[int] | None = None) -> list[Block]:
        """Return the blocks that hold some bands of a window, in the file's order."""
        top, left, height, width = window or (0, 0, *self.size)
        (down, across), (bottom, right) = self.block_size, self.size
        rows = range(max(top, 0) // down, math.ceil(min(top + height, bottom) / down))
        columns = range(max(left, 0) // across, math.ceil(min(left + width, right) / across))
        planes = set(range(self.bands) if bands is None else bands) if self._is_planar else [None]
        with _as_data_errors():
            found = [self._block(row, column, band) for band in planes for row in rows for column in columns]
        return sorted(found, key=lambda block: block.start)

    def decode(self, block: Block, data: bytes | memoryview) -> Image:
        """Return a block's values as (height, width, bands), which may be read-only, given its bytes."""
        height = min(self.block_size[0], self.size[0] - block.top)
        width = min(self.block_size[1], self.size[1] - block.left)
        page, bands = self._pages[block.page], 1 if self._is_planar else self.bands
        if len(data) != block.stop - block.start:
            raise DataError(_DAMAGED)
        with _as_data_errors():
            if not data:  # a sparse file leaves out its empty blocks
                return np.full((height, width, bands), self.nodata or 0, self.dtype)
            if self._is_raw:
                values = np.frombuffer(data, self.dtype.newbyteorder(self._byte_order))
            elif page.compression == COMPRESSION.LZW and _has_plain_values(page) and not self._is_sideways:
                stored = self.block_size if page.is_tiled else (height, width)
                values = imagecodecs.tiff_decode(_lone_strip(data, page, (*stored, bands), self._byte_order))
            else:
                values = page.decode(bytes(data), block.number, jpegtables=page.jpegtables)[0]
            is_padded = values.size != height * width * bands
            values = values.reshape(-1, self.block_size[1] if is_padded else width, bands)[:height, :width]
        if values.shape != (height, width, bands):
            raise DataError(_DAMAGED)
        return values.astype(self.dtype, copy=False)

    def decoded(self, blocks: Sequence[Block], read_ranges: ReadRanges) -> Iterator[tuple[Block, Image]]:
        """Yield some `blocks` with their values. Those that lie together in the file are fetched in one call."""
        runs: list[list[Block]] = []
        for block in blocks:
            if block.start == block.stop:
                yield block, self.decode(block, b"")
            elif runs and block.start - runs[-1][-1].stop <= _MOST_BYTES_SKIPPED:
                runs[-1].append(block)
            else:
                runs.append([block])
        for run in runs:
            for block, data in zip(run, read_ranges([(own.start, own.stop) for own in run]), strict=True):
                yield block, self.decode(block, data)

    def read(self, read_ranges: ReadRanges, window: Window | None = None, bands: Sequence[int] | None = None) -> Image:
        """Return the stored values of a window as (height, width, bands). What lies outside the image is 0."""
        window = window or (0, 0, *self.size)
        out = np.zeros((*window[2:], self.bands if bands is None else len(bands)), self.dtype)
        for block, values in self.decoded(self.blocks(window, bands), read_ranges):
            paste(block, values, out, window, bands)
        return out

    def read_all(self, data: bytes, bands: Sequence[int] | None = None) -> Image:
        """Return the stored values of the whole image, given the whole file."""
        page, view = self.page, memoryview(data)
        is_plain = page.photometric in (1, 2) and _has_plain_values(page) and not self.has_band_pages
        is_whole = all(page.databytecounts) and not (self._is_planar or bands)
        if is_plain and is_whole and page.compression in (COMPRESSION.LZW, COMPRESSION.PACKBITS):
            with _as_data_errors():  # in one call, as such files often have a strip for every few rows
                return np.reshape(imagecodecs.tiff_decode(data), (*self.size, self.bands))
        return self.read(lambda ranges: [view[start:stop] for start, stop in ranges], None, bands)

    @property
    def has_band_pages(self) -> bool:
        """Whether its bands are pages, which might as well be slices or frames."""
        return len(self._pages) > 1

    @property
    def block_bytes(self) -> int:
        """The memory that all the bands of a block take."""
        return math.prod(self.block_size) * self.bands * self.dtype.itemsize

    def _find_layout(self, is_array: bool) -> None:
        page, count = self.page, len(self._pages)
        self.size: Size = int(page.imagelength), int(page.imagewidth)
        self.bands: int = count * int(page.samplesperpixel)
        self.block_size: Size = (
            (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, self.size[1])
        )
        # tifffile saves an array of (height, width, many bands) with a page for each row.
        self._is_sideways = count > 1 and is_array and not page.is_tiled and bands_come_last((count, *self.size))
        self._is_planar = not self._is_sideways and (count > 1 or (page.planarconfig == 2 and self.bands > 1))
        self._is_raw = count == 1 and not page.is_tiled and _has_plain_values(page) and page.is_final
        if self._is_sideways:
            self.size, self.bands, self.block_size = (count, self.size[0]), self.size[1], (1, page.rowsperstrip)
        elif self._is_raw:  # any rows can be read alone, even if the file calls them all one strip
            self._row_bytes = self.size[1] * self.dtype.itemsize * (1 if self._is_planar else self.bands)
            self.block_size = max(_RAW_BLOCK_BYTES // self._row_bytes, 1), self.size[1]

    def _check_layout(self) -> None:
        """Refuse sizes that the file does not bear out, before any memory is taken for them."""
        if min(*self.size, *self.block_size) < 1 or max(self.size) >= 1 << 31:
            raise DataError(_DAMAGED)
        if self.page.is_tiled and self.block_bytes > MOST_BLOCK_BYTES:
            raise DataError(f"each of its tiles holds over {MOST_BLOCK_BYTES >> 30} GiB. Save it in tiles of 256 px")
        row, column = ((side - 1) // step for side, step in zip(self.size, self.block_size, strict=True))
        self._block(row, column, self.bands - 1 if self._is_planar else None)  # which its tables must reach

    def _block(self, row: int, column: int, band: int | None) -> Block:
        top, left = row * self.block_size[0], column * self.block_size[1]
        if self._is_raw:
            start = self.page.dataoffsets[0] + ((band or 0) * self.size[0] + top) * self._row_bytes
            stop = start + min(self.block_size[0], self.size[0] - top) * self._row_bytes
            return Block(top, left, band, start, stop, 0, row)
        rows, columns = (math.ceil(side / step) for side, step in zip(self.size, self.block_size, strict=True))
        if self._is_sideways:
            page, number = row, column
        elif self.has_band_pages:
            page, number = band or 0, row * columns + column
        else:
            page, number = 0, ((band or 0) * rows + row) * columns + column
        start, length = self._pages[page].dataoffsets[number], self._pages[page].databytecounts[number]
        return Block(top, left, band, int(start), int(start + length), page, number)


def paste(block: Block, values: Image, out: Image, window: Window, bands: Sequence[int] | None = None) -> None:
    """Copy what a block's values have of a window into that window's array."""
    down, across = block.top - window[0], block.left - window[1]
    values = values[max(-down, 0) : window[2] - down, max(-across, 0) : window[3] - across]
    target = out[max(down, 0) :, max(across, 0) :][: values.shape[0], : values.shape[1]]
    if block.band is None:
        target[:] = values if bands is None else values[..., list(bands)]
        return
    for place, band in enumerate(range(out.shape[2]) if bands is None else bands):
        if band == block.band:
            target[..., place] = values[..., 0]


def bands_come_last(shape: Sequence[int]) -> bool:
    """Tell (height, width, bands) from (bands, height, width): by a square image, else by the shorter end."""
    first, middle, last = shape
    if min(first, last) > 4 and (first == middle) != (middle == last):
        return first == middle
    return last <= first or last in (1, 3)


@contextlib.contextmanager
def _as_data_errors() -> Iterator[None]:
    token = _is_reading.set(True)
    try:
        yield
    except (DataError, MemoryError):
        raise
    except NotImplementedError as error:
        raise DataError(f"it is a kind of TIFF that cannot be decoded ({error})") from None
    except Exception as error:  # each codec has its own, and damaged tags lead to any
        raise DataError(f"{_DAMAGED} ({error})") from None
    finally:
        _is_reading.reset(token)


def _full_pages(tiff: Any) -> list[Any]:
    first, *others = tiff.pages
    pages = [first, *(page.aspage() for page in others if not _is_preview(page.aspage(), first))]
    are_bands = first.samplesperpixel == 1 and all(page.hash == first.hash for page in pages)
    lacks_pages = tiff.is_imagej and tiff.imagej_metadata.get("images", 1) > len(pages)
    if (len(pages) > 1 and not are_bands) or lacks_pages or first.imagedepth > 1:
        raise DataError(
            "it is a TIFF of several pages that are not the bands of one image. Save each as a file of its own"
        )
    return pages


def _is_preview(page: Any, first: Any) -> bool:
    """Tell a thumbnail, an overview or a no-data mask from a page. Not every writer marks the first two."""
    kind, size, full = page.subfiletype, (page.imagelength, page.imagewidth), (first.imagelength, first.imagewidth)
    if kind & FILETYPE.MASK or (kind & FILETYPE.REDUCEDIMAGE and math.prod(size) < math.prod(full)):
        return True
    return not kind & FILETYPE.PAGE and size != full and 2 * size[0] <= full[0] + 1 and 2 * size[1] <= full[1] + 1


def _check_decodable(page: Any) -> None:
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise DataError(
            f"its TIFF compression, number {int(page.compression)}, is not supported. Save it with Deflate or LZW"
        )
    if page.dtype is None or page.dtype.kind not in "biuf":
        found = f"{page.bitspersample}-bit" if page.dtype is None else page.dtype
        raise DataError(f"it holds {found} values, which are not read. Save real numbers of 8, 16, 32 or 64 bits")


def _has_plain_values(page: Any) -> bool:
    is_whole_bytes = page.bitspersample == 8 * page.dtype.itemsize
    return bool(is_whole_bytes and page.fillorder == 1 and page.predictor <= 3 and not page.is_subsampled)


def _lone_strip(data: bytes | memoryview, page: Any, shape: tuple[int, int, int], order: str) -> bytes:
    """Return a block as a TIFF of its own. libtiff decodes LZW twice as fast as tifffile's codec does."""
    height, width, bands = shape
    tags = {256: width, 257: height, 258: page.bitspersample, 259: page.compression, 262: 1, 273: 8, 277: bands}
    tags |= {278: height, 279: len(data), 317: page.predictor, 339: page.sampleformat}
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    entries = [struct.pack(f"{order}HHII", code, 4, 1, value) for code, value in tags.items()]
    return b"".join([head, data, struct.pack(f"{order}H", len(tags)), *entries, bytes(4)])


def _number(text: Any) -> float | None:
    try:
        return float(str(text).replace(",", "."))
    except ValueError:
        return None
