"""What an image file says of itself, and whether it is small enough to be decoded whole."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import IO, NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import ArrayLike, NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.shards.encoding import NPY_MAGIC
from lightning_data_kit.vision import rasters
from lightning_data_kit.vision.tiff_reader import TIFF_MAGIC, TiffReader

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp")
MOST_PIXELS = 178_956_970  # Pillow's own limit
MOST_SCENE_PIXELS = 1 << 30  # OpenCV's
_PNG = b"\x89PNG\r\n\x1a\n"
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP")
_PLAIN_HEAD = 1 << 12
_ORIENTATION_TAG = 0x0112
_is_scene: ContextVar[bool] = ContextVar("is_scene", default=False)
_MOST_BYTES = 4 << 30  # of all the bands of a TIFF


class Header(NamedTuple):
    """What an image file says of itself."""

    height: int  # when upright
    width: int
    orientation: int  # the EXIF code of the turn that makes the decoded pixels upright


def unturned(headers: ArrayLike) -> NDArray[np.int32]:
    """Return a `Header`, or rows of them, as they would be without EXIF rotation."""
    height, width, orientation = np.asarray(headers, np.int32).T
    sides = np.where(orientation > 4, [width, height], [height, width])
    return np.stack([*sides, np.ones_like(orientation)], axis=-1)


def read_header(file: IO[bytes]) -> Header:
    """Read an image's size and orientation, and none of its pixels. An image of any size has a header."""
    start = file.read(_PLAIN_HEAD)
    if start.startswith(TIFF_MAGIC):
        return _upright_header(TiffReader(file))
    if start.startswith(NPY_MAGIC):
        return Header(*rasters.npy_size(file), 1)
    if start.startswith(b"GIF8"):
        raise DataError("it is a GIF, and only masks may be. Save it as PNG, with a file for each frame")
    if start[:2] == b"\xff\xd8" and b"Exif\0" not in start:
        with contextlib.suppress(ValueError):  # the usual JPEG takes a twentieth of Pillow's time this way
            height, width, *_ = simplejpeg.decode_jpeg_header(start)
            return Header(height, width, 1)
    before, found, _ = start.partition(b"IDAT")
    is_plain = b"exif" not in before.lower() and b"acTL" not in before
    if found and before.startswith(_PNG + b"\0\0\0\rIHDR") and is_plain:  # and the usual PNG
        height, width = int.from_bytes(before[20:24]), int.from_bytes(before[16:20])
        if min(height, width) > 0 and max(height, width) < 1 << 31:
            return Header(height, width, 1)
    try:
        with warnings.catch_warnings(action="ignore"):  # about large images and odd metadata
            image = rasters.open_picture(file, _FORMATS)
            # `getexif` would decode a whole PNG to look behind the pixels.
            orientation = image.getexif().get(_ORIENTATION_TAG) if "exif" in image.info else 1
    except (OSError, SyntaxError, ValueError) as error:
        if str(error).startswith("Unsupported BMP"):
            raise DataError(f"it is damaged, or a rare kind of BMP ({error}). Save it as PNG") from None
        raise DataError("it is damaged, or not a JPEG, PNG, WebP, TIFF, BMP or npy image") from None
    if image.format in ("PNG", "WEBP") and (frames := getattr(image, "n_frames", 1)) > 1:  # a JPEG's are previews
        raise DataError(f"it is an animation of {frames:,} frames. Save each as a file of its own")
    orientation = orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
    width, height = image.size
    return Header(*((width, height) if orientation > 4 else (height, width)), orientation)


def tiff_header(tiff: TiffReader) -> Header:
    """Return the header of a TIFF that is small enough to be decoded whole."""
    check_pixel_count(*tiff.size)
    if tiff.size[0] * tiff.size[1] * tiff.bands * tiff.dtype.itemsize > _MOST_BYTES:
        raise DataError(
            f"its {tiff.bands:,} bands hold more than the {_MOST_BYTES >> 30} GiB that an image may have. {_advice()}"
        )
    return _upright_header(tiff)


def check_pixel_count(height: int, width: int) -> None:
    """Refuse an image that is too large to be decoded whole."""
    if height * width > (most := MOST_SCENE_PIXELS if _is_scene.get() else MOST_PIXELS):
        raise DataError(
            f"at {width:,} x {height:,} it has more than the {most:,} pixels that an image may have. {_advice()}"
        )


@contextlib.contextmanager
def as_a_scene() -> Iterator[None]:
    """Within the block, decode files of up to `MOST_SCENE_PIXELS`, as they are to be cut into tiles."""
    token = _is_scene.set(True)
    try:
        yield
    finally:
        _is_scene.reset(token)


def _advice() -> str:
    if _is_scene.get():
        return "Save it as an upright, tiled TIFF, outside any zip, of which tiles= reads only the parts that it needs"
    return "For detection and segmentation, pass tiles=Tiles(512) to work on windows of it"


def _upright_header(tiff: TiffReader) -> Header:
    height, width = tiff.size
    return Header(*((width, height) if tiff.orientation > 4 else (height, width)), tiff.orientation)


def png_type(data: bytes) -> tuple[int, int] | None:
    """Return a PNG's bit depth and color type, or ``None`` for another kind of file."""
    return (data[24], data[25]) if data.startswith(_PNG) and len(data) > 25 else None
