"""What a TIFF's tags say about its pixels. OpenCV and Pillow decode the first page, and three bands, without a word."""

import struct
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

from PIL import ExifTags
from PIL.TiffImagePlugin import PREFIXES, ImageFileDirectory_v2

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import Size

TIFF_MAGIC = tuple(PREFIXES)
WHITE_IS_ZERO, RGB = 0, 2

_Tag = ExifTags.Base
_COLOUR_BANDS = {RGB: 3, 5: 4, 6: 3, 8: 3}  # and CMYK, YCbCr and Lab; grey and palette have one
_NUMBER_TYPES = {2: "int", 3: "float", 5: "complex", 6: "complex"}
_PAGE, _TRANSPARENCY_MASK, _REDUCED = 2, 4, 1  # bits of NewSubfileType
_MOST_PREVIEWS = 64


class Tiff(NamedTuple):
    """The layout of a TIFF's first page."""

    size: Size  # when upright, as both libraries decode it
    number_type: str  # "uint", "int", "float" or "complex"
    bits: int
    bands: int
    photometric: int
    declares_alpha: bool  # false if its further bands are marked as data
    is_planar: bool  # stored band after band
    compression: int
    has_more_pages: bool  # thumbnails and a pyramid's overviews do not count

    @property
    def dtype(self) -> str:
        """The type of the values, in NumPy's words."""
        return f"{self.number_type}{self.bits}"

    @property
    def extra_bands(self) -> int:
        """The number of bands beyond the grey or the colours."""
        return self.bands - _COLOUR_BANDS.get(self.photometric, 1)


def read_tiff(file: IO[bytes]) -> Tiff:
    """Read a TIFF's tags, and none of its pixels."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about odd metadata
            pages = _pages(file)
            first = next(pages)
            size = _size(first)
            return Tiff(
                size[::-1] if _first(first, _Tag.Orientation, 1) in (5, 6, 7, 8) else size,
                _NUMBER_TYPES.get(_first(first, _Tag.SampleFormat, 1), "uint"),
                _first(first, _Tag.BitsPerSample, 1),
                _first(first, _Tag.SamplesPerPixel, 1),
                _first(first, _Tag.PhotometricInterpretation, WHITE_IS_ZERO),
                _first(first, _Tag.ExtraSamples, 1) != 0,
                _first(first, _Tag.PlanarConfiguration, 1) == 2,
                _first(first, _Tag.Compression, 1),
                not all(_is_preview(page, size) for page in islice(pages, _MOST_PREVIEWS)),
            )
    except (StopIteration, IndexError, OSError, OverflowError, SyntaxError, TypeError, ValueError, struct.error):
        raise DataError("it is a TIFF that is cut short or damaged") from None


def _pages(file: IO[bytes]) -> Iterator[ImageFileDirectory_v2]:
    file.seek(0)
    head = file.read(16)
    # Pillow knows a BigTIFF only by its little-endian signature, but takes the byte order apart from that.
    signature = b"II+\0" + head[4:] if b"+" in head[2:4] else head[:8]
    offset, seen = ImageFileDirectory_v2(signature, head[:2]).next, {0}
    while offset not in seen:
        seen.add(offset)
        page = ImageFileDirectory_v2(signature, head[:2])
        file.seek(offset)
        page.load(file)
        if not all(_size(page)):
            return
        yield page
        offset = page.next


def _first(page: ImageFileDirectory_v2, tag: int, default: int) -> int:
    value: Any = page.get(tag, default)
    return int(value[0] if isinstance(value, tuple | bytes) else value)


def _size(page: ImageFileDirectory_v2) -> Size:
    return _first(page, _Tag.ImageLength, 0), _first(page, _Tag.ImageWidth, 0)


def _is_preview(page: ImageFileDirectory_v2, full: Size) -> bool:
    """Tell a thumbnail, an overview or a no-data mask from a page. Not every writer marks the first two."""
    kind, (height, width) = _first(page, _Tag.NewSubfileType, 0), _size(page)
    if kind & _TRANSPARENCY_MASK or (kind & _REDUCED and height * width < full[0] * full[1]):
        return True
    return not kind & _PAGE and (height, width) != full and 2 * height <= full[0] + 1 and 2 * width <= full[1] + 1
