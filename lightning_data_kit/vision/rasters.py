"""A file's bands at their own depth, with what the file says about them."""

import dataclasses
import io
import warnings
from collections.abc import Sequence
from typing import IO, Literal, NamedTuple

import cv2
import numpy as np
import PIL.Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.shards.encoding import decoded
from lightning_data_kit.vision.pixel_format import PixelFormat
from lightning_data_kit.vision.resampling import Image, Size
from lightning_data_kit.vision.tiff_reader import TiffReader, bands_come_last

LastBand = Literal["data", "alpha", "marked as alpha", "unmarked"]

_FROM_OPENCV = {0: [0], 2: [2, 1, 0], 4: [0, 3], 6: [2, 1, 0, 3]}  # by a PNG's color type


class Raster(NamedTuple):
    """Stored values.

    Attributes:
        values: Of shape (height, width, bands).
        nodata: The value that marks a pixel as missing, beside NaN.
        last_band: What a second or fourth band is. GDAL and tifffile mark any fourth band as alpha.
        are_pages: Whether the bands are pages, of which three need not be colors.
    """

    values: Image
    nodata: float | None = None
    last_band: LastBand = "data"
    are_pages: bool = False


def png_raster(data: bytes) -> Raster:
    """Decode a 16-bit PNG."""
    if (values := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
        raise DataError("it is cut short or damaged")
    if values.shape[2:] == (3,):
        return Raster(cv2.cvtColor(values, cv2.COLOR_BGR2RGB, dst=values))
    return Raster(np.atleast_3d(values).take(_FROM_OPENCV[data[25]], axis=2), last_band="alpha")


def open_picture(file: IO[bytes], formats: tuple[str, ...] | None = None) -> PIL.Image.Image:
    """Open a file with Pillow, whatever its size. The library has limits of its own, which a scene's file may pass."""
    try:
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            return PIL.Image.open(file, formats=formats)
    except PIL.Image.DecompressionBombError:
        file.seek(0)
        start = file.read(16)
        file.seek(0)
        return next(opener(file, "") for opener, accepts in PIL.Image.OPEN.values() if accepts and accepts(start))


def pillow_raster(data: bytes) -> Raster:
    """Decode an 8-bit image as gray or RGB, with its alpha if it has any."""
    try:
        picture = open_picture(io.BytesIO(data))
        mode = ("L" if picture.mode in ("1", "L", "LA") else "RGB") + "A" * picture.has_transparency_data
        return Raster(np.atleast_3d(np.array(picture.convert(mode))), last_band="alpha")
    except (OSError, SyntaxError, ValueError) as error:
        raise DataError(f"it is cut short or damaged ({error})") from None


def npy_size(file: IO[bytes]) -> Size:
    """Read the size of an npy file's image from its header."""
    file.seek(0)
    try:
        is_first = np.lib.format.read_magic(file) == (1, 0)
        shape, *_ = (np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0)(file)
    except Exception as error:  # its header is parsed as Python is
        raise DataError(f"it is not a whole npy file ({error})") from None
    return (shape[0], shape[1]) if _is_channels_last(shape) else (shape[1], shape[2])


def npy_raster(data: bytes) -> Raster:
    """Decode an array of (height, width), (height, width, bands) or (bands, height, width)."""
    values = decoded("npy", data)
    if values.dtype.kind not in "biuf":
        raise DataError(f"it holds {values.dtype} values, which are not read. Save real numbers")
    if values.dtype == bool:
        values = values * np.uint8(255)
    values = np.atleast_3d(values) if _is_channels_last(values.shape) else values.transpose(1, 2, 0)
    last_band: LastBand = "unmarked" if values.shape[2] == 4 else "data"
    return Raster(np.ascontiguousarray(values, values.dtype.newbyteorder("=")), last_band=last_band)


def bands_to_read(tiff: TiffReader, pixel_format: PixelFormat) -> tuple[tuple[int, ...] | None, PixelFormat]:
    """Return the only bands that need decoding, if they mean the same alone, and what is then left to do."""
    bands, is_plain = pixel_format.channels, tiff.page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    if is_plain and isinstance(bands, tuple) and max(bands) < tiff.bands:
        return bands, dataclasses.replace(pixel_format, channels="all")
    return None, pixel_format


def unmultiplied(raster: Raster, tiff: TiffReader, pixel_format: PixelFormat) -> Raster:
    """Restore the colors of an 8-bit RGBA TIFF that stores them darkened by alpha. Picked bands stay as stored."""
    layout = tiff.bands, tiff.dtype, tuple(tiff.page.extrasamples)
    if pixel_format.picks_bands or layout != (4, np.uint8, (EXTRASAMPLE.ASSOCALPHA,)):
        return raster
    return raster._replace(values=cv2.cvtColor(raster.values, cv2.COLOR_mRGBA2RGBA))


def needs_pillow(tiff: TiffReader) -> bool:
    """Tell a TIFF whose colors only Pillow converts, and only for the whole file."""
    page = tiff.page
    return page.photometric in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB) and page.compression != COMPRESSION.JPEG


def whole_tiff_raster(tiff: TiffReader, data: bytes, bands: Sequence[int] | None = None) -> Raster:
    """Decode a TIFF, or some of its plain bands. It is not turned upright."""
    if needs_pillow(tiff):
        if tiff.orientation != 1:  # which Pillow would apply
            raise DataError("it is a rotated TIFF in YCbCr or Lab. Save it as RGB")
        return pillow_raster(data)
    return tiff_raster(tiff, tiff.read_all(data, bands))


def tiff_raster(tiff: TiffReader, values: Image) -> Raster:
    """Return what `TiffReader.read` gave as gray, RGB or bands: not as CMYK, a palette's indices or single bits."""
    page, nodata = tiff.page, tiff.nodata
    is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u"
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        return Raster(palette_of(tiff).take(values[..., 0], axis=0, mode="clip"))
    if page.photometric == PHOTOMETRIC.SEPARATED and values.dtype.kind == "u" and values.shape[2] >= 4:
        light = (~values[..., :4]).astype(np.uint32)
        return Raster((light[..., :3] * light[..., 3:] // np.iinfo(values.dtype).max).astype(values.dtype))
    if is_inverted and 262 in page.tags:  # and not merely by default
        top = 2**page.bitspersample - 1
        values, nodata = np.dstack([top - values[..., :1], values[..., 1:]]), None if nodata is None else top - nodata
    if isinstance(page.bitspersample, int) and page.bitspersample < 8:
        step = 255 // (2**page.bitspersample - 1)
        values, nodata = values * np.uint8(step), nodata and nodata * step
    is_color = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    last_band: LastBand = "unmarked" if is_color else "data"
    if len(page.extrasamples) == 1 and page.extrasamples[0] != EXTRASAMPLE.UNSPECIFIED:
        last_band = "marked as alpha"
    return Raster(values, nodata, last_band, tiff.has_band_pages)


def palette_of(tiff: TiffReader) -> Image:
    """Return a palette TIFF's colors as uint8 of (count, 3). Some writers store them in 8 bits, against the format."""
    colors: Image = tiff.page.colormap.T
    return (colors >> (8 if colors.max() > 255 else 0)).astype(np.uint8)


def _is_channels_last(shape: Sequence[int]) -> bool:
    if len(shape) not in (2, 3) or min(shape) < 1 or max(shape) >= 1 << 31:
        raise DataError(f"it is an array of shape {list(shape)}, and no image of (height, width) with or without bands")
    return len(shape) == 2 or bands_come_last(shape)
