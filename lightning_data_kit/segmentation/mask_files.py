"""Read the values that a mask file stores. They are never converted as an image's are."""

import io
from collections.abc import Collection
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image
from tifffile import COMPRESSION, PHOTOMETRIC

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.shards.encoding import NPY_MAGIC, decoded
from lightning_data_kit.vision.decoding import PNG_GRAY, PNG_PALETTE, PNG_RGB, decode_png, upright
from lightning_data_kit.vision.headers import check_pixel_count, png_type, read_header, tiff_header
from lightning_data_kit.vision.no_data import find_missing
from lightning_data_kit.vision.rasters import open_picture, palette_of, whole_tiff_raster
from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.tiff_reader import TIFF_MAGIC, TiffReader

_SEVERAL_PAGES = "it has several pages. Save one page, with a class number for each pixel"
_ONE_VALUE = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.PALETTE)


class Stored(NamedTuple):
    """A mask as its file has it."""

    values: Image  # integers of shape (height, width), or colors of shape (height, width, 3)
    colors: Image | None = None  # the color of each index, for a palette file
    is_lossy: bool = False
    missing: Image | None = None  # 1 where a pixel has no data. Its place in ``values`` holds another pixel's


def stored_mask(data: bytes, classes: Collection[int] = (0, 255)) -> Stored:
    """Decode an npy file or an image of any depth.

    Args:
        classes: Values that count even as a TIFF's no-data value, which masks often inherit from their images.
    """
    if data.startswith(NPY_MAGIC):
        stored = _with_holes(Stored(decoded("npy", data)), None)
        return stored._replace(values=whole_numbers(stored.values))
    is_tiff = data.startswith(TIFF_MAGIC)
    height, width, orientation = (0, 0, 1) if is_tiff or data.startswith(b"GIF8") else read_header(io.BytesIO(data))
    check_pixel_count(height, width)
    depth, kind = png_type(data) or (0, None)
    if depth == 8 and kind in (PNG_GRAY, PNG_RGB, PNG_PALETTE):
        values = decode_png(data, (width, height) if orientation > 4 else (height, width))
        stored = Stored(values, _png_palette(data) if kind == PNG_PALETTE else None)
    else:
        try:
            stored = _tiff(data, classes) if is_tiff else _other(data, depth)
        except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
            raise DataError(f"it is cut short or damaged ({error})") from None
    return stored._replace(values=upright(whole_numbers(_without_alpha(stored.values)), orientation))


def _png_palette(data: bytes) -> Image:
    """Read the palette's chunk. Pillow would decode all the pixels for it."""
    at = 8
    while at < len(data) and data[at + 4 : at + 8] != b"PLTE":
        at += 12 + int.from_bytes(data[at : at + 4])
    return _color_table(data[at + 8 : at + 8 + int.from_bytes(data[at : at + 4])])


def _color_table(triples: bytes) -> Image:
    """Return 256 colors, of which those that the file lacks are black."""
    return np.frombuffer(triples.ljust(768, b"\0")[:768], np.uint8).reshape(256, 3)


def _tiff(data: bytes, classes: Collection[int]) -> Stored:
    header, page = tiff_header(tiff := TiffReader(io.BytesIO(data))), tiff.page
    if tiff.has_band_pages:
        raise DataError(_SEVERAL_PAGES)
    if page.photometric not in _ONE_VALUE:
        values = whole_tiff_raster(tiff, data).values
    elif tiff.bands == 1 or (tiff.bands == 2 and any(page.extrasamples)):
        values = tiff.read_all(data)
    else:
        raise DataError(f"it has {tiff.bands} bands. If it has one band per class, save their argmax")
    colors = None
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        colors = _color_table(palette_of(tiff).tobytes())
    is_lossy = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    no_data = None if is_lossy or tiff.nodata in classes else tiff.nodata
    return _with_holes(Stored(upright(values, header.orientation), colors, is_lossy), no_data)


def _with_holes(stored: Stored, no_data: float | None) -> Stored:
    """Take NaN and a no-data value out of a single band, so that no rule or scan takes them for a class."""
    values = stored.values
    if values.ndim < 2 or values.shape[2:] not in ((), (1,)) or not values.size:
        return stored
    if (missing := find_missing(np.atleast_3d(values), no_data)) is None:
        return stored
    values = values.copy()
    values[missing.view(bool)] = 0 if missing.all() else values.flat[missing.argmin()]
    return stored._replace(values=values, missing=missing)


def _other(data: bytes, depth: int) -> Stored:
    image: Any = open_picture(io.BytesIO(data))
    check_pixel_count(image.height, image.width)
    if image.format == "GIF" and getattr(image, "is_animated", False):
        raise DataError(_SEVERAL_PAGES)
    if depth == 16 and image.mode in ("RGB", "RGBA"):  # Pillow would keep only the high byte
        if (bgr := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is None:
            raise DataError("it is cut short or damaged")
        return Stored(bgr[..., [2, 1, 0, 3][: bgr.shape[2]]])
    values = np.array(image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image)
    if image.mode == "P":
        colors = _color_table(bytes(image.getpalette() or []))
        # GIF has no gray mode, so writers number each file's grays anew.
        is_gray = image.format == "GIF" and not np.ptp(colors[np.unique(values)], axis=1).any()
        return Stored(colors[:, 0][values]) if is_gray else Stored(values, colors)
    if image.mode == "L" and depth in (2, 4):  # which Pillow stretches to 255
        values //= 255 // (2**depth - 1)
    is_jpeg = image.format in ("JPEG", "MPO")
    return Stored(values, is_lossy=is_jpeg or (image.format == "WEBP" and b"VP8L" not in data))


def _without_alpha(values: Image) -> Image:
    if values.shape[2:] in ((2,), (4,)):
        values, alpha = values[..., :-1], values[..., -1]
        if alpha.min() != alpha.max() and (values == values[0, 0]).all():
            raise DataError("it is drawn in its alpha channel alone. Save that channel as a gray image")
    return values


def whole_numbers(values: Image) -> Image:
    """Return whole numbers in a type that OpenCV takes, with no axis for a single channel."""
    if values.ndim == 3 and len(values) == 1 and values.shape[2] > 4:
        values = values[0]
    if (
        values.dtype.kind not in "biuf"
        or values.ndim < 2
        or values.shape[2:] not in ((), (1,), (3,))
        or not values.size
    ):
        raise DataError(
            f"it is {values.dtype} {list(values.shape)}, not a class number or a color for each pixel. With "
            "one channel per class, save their argmax"
        )
    values = values[..., 0] if values.shape[2:] == (1,) else values
    if values.dtype not in (np.uint8, np.uint16):
        with np.errstate(invalid="ignore"):
            whole = values.astype(np.int32)
        if len(odd := values[whole != values]):
            raise DataError(f"it holds {odd[0]}, which is not a class number")
        values = whole
    return np.ascontiguousarray(values)
