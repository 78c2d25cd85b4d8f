"""Turn an image file's bytes into upright 8-bit RGB, at no more than the size that is needed."""

import contextlib
import io
import operator
import re
import warnings
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import cv2
import kornia_rs
import numpy as np
import PIL.Image
import simplejpeg

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location, PathLike
from lightning_data_kit.vision.resampling import Image, Size, resize, scaled

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp")
MOST_PIXELS = 178_956_970  # Pillow's own limit, which reading the header enforces

PNG_GREY, PNG_RGB, PNG_PALETTE = 0, 2, 3

_JPEG_END = b"\xff\xd9"
_PNG = b"\x89PNG\r\n\x1a\n"
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP")
_PLAIN_HEAD = 1 << 12
_ORIENTATION_TAG = 0x0112
_LOST_DATA = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_REDUCED = {
    1: cv2.IMREAD_COLOR,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    8: cv2.IMREAD_REDUCED_COLOR_8,
}


class Header(NamedTuple):
    """What an image file says of itself."""

    height: int  # when upright
    width: int
    orientation: int  # the EXIF code of the turn that makes the decoded pixels upright


def read_header(file: IO[bytes]) -> Header:
    """Read an image's size and orientation, and none of its pixels."""
    start = file.read(_PLAIN_HEAD)
    if start[:2] == b"\xff\xd8" and b"Exif\0" not in start:
        with contextlib.suppress(ValueError):  # the usual JPEG takes a twentieth of Pillow's time this way
            height, width, *_ = simplejpeg.decode_jpeg_header(start)
            if height * width <= MOST_PIXELS:
                return Header(height, width, 1)
    before, found, _ = start.partition(b"IDAT")
    if found and before.startswith(_PNG + b"\0\0\0\rIHDR") and b"exif" not in before.lower():  # and the usual PNG
        height, width = int.from_bytes(before[20:24]), int.from_bytes(before[16:20])
        if 0 < height * width <= MOST_PIXELS:
            return Header(height, width, 1)
    try:
        with warnings.catch_warnings(action="ignore"):  # about large images and odd metadata
            image = PIL.Image.open(file, formats=_FORMATS)
            # A TIFF is turned by both libraries, and `getexif` would decode a whole PNG to look behind the pixels.
            exif = image.getexif() if image.format != "TIFF" and "exif" in image.info else PIL.Image.Exif()
            orientation = exif.get(_ORIENTATION_TAG)
    except PIL.Image.DecompressionBombError:
        raise DataError(f"it has more than the {MOST_PIXELS:,} pixels that an image may have") from None
    except (OSError, SyntaxError, ValueError):
        raise DataError("it is damaged, or not a JPEG, PNG, WebP, TIFF or BMP image") from None
    orientation = orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
    width, height = image.size
    return Header(*((width, height) if orientation > 4 else (height, width)), orientation)


def decode(
    data: bytes, wanted: Callable[[Size], Size] | None = None, header: Header | None = None
) -> tuple[Image, Size]:
    """Return an image's pixels, and the size that it has in the file.

    Args:
        data: A JPEG, PNG, WebP, TIFF or BMP file. Grey, palette, alpha, CMYK and 16-bit images all become 8-bit RGB.
        wanted: Given the image's own size, returns the size to decode it to.
        header: The file's header, if it has been read already.
    """
    header = header or read_header(io.BytesIO(data))
    size = header.height, header.width
    target = wanted(size) if wanted else size
    turned = header.orientation > 4
    stored, stored_target = (size[::-1], target[::-1]) if turned else (size, target)
    if data[:2] == b"\xff\xd8":
        image = _decode_jpeg(data, stored, stored_target)
    else:
        image = decode_png(data, stored) if png_type(data) == (8, PNG_RGB) else _decode_other(data, stored)
    return upright(resize(image, stored_target), header.orientation), size


def read_image(path: PathLike, storage_options: dict[str, Any] | None = None) -> Image:
    """Read an image file or URL as upright uint8 RGB of shape (height, width, 3), whatever its type and depth."""
    location = Location.of(path, storage_options)
    try:
        return decode(location.read())[0]
    except DataError as error:
        raise DataError(f"Could not decode {location}: {error}.") from None


def png_type(data: bytes) -> tuple[int, int] | None:
    """Return a PNG's bit depth and colour type, or ``None`` for another kind of file."""
    return (data[24], data[25]) if data.startswith(_PNG) and len(data) > 25 else None


def decode_png(data: bytes, size: Size) -> Image:
    """Return the stored values of an 8-bit grey, palette or RGB PNG, in a third of the time that libpng takes."""
    try:
        image: Image = kornia_rs.io.decode_image_png_u8(data, size, "rgb" if data[25] == PNG_RGB else "mono")
    except Exception as error:  # it raises nothing narrower
        raise DataError(f"it is cut short or damaged ({error})") from None
    return image


def upright(image: Image, orientation: int) -> Image:
    """Apply an EXIF orientation."""
    if orientation > 4:
        image = cv2.transpose(image)
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return image if flip is None else cv2.flip(image, flip)


def _decode_jpeg(data: bytes, size: Size, target: Size) -> Image:
    """Decode at the smallest of 1, 1/2, 1/4 and 1/8 of the size that still covers the target."""
    if not data.endswith(_JPEG_END):  # some writers leave it out; a file that lacks pixels is still refused
        data += _JPEG_END
    step = next((k for k in (8, 4, 2) if all(map(operator.ge, scaled(size, 1 / k), target))), 1)
    reduced = -(-size[0] // step), -(-size[1] // step)
    try:
        least = {"min_height": reduced[0], "min_width": reduced[1]} if step > 1 else {}
        image: Image = simplejpeg.decode_jpeg(data, **least)
    except ValueError as error:
        if _LOST_DATA.search(str(error)):
            raise DataError(f"it is cut short or damaged ({error})") from None
        image = _decode_other(data, reduced, step)  # harmless oddities, such as padding between markers
    height, width = scaled(size, 1 / step)  # without a last row or column that is mostly the encoder's padding
    return np.ascontiguousarray(_checked(image, reduced)[:height, :width])


def _decode_other(data: bytes, size: Size, step: int = 1) -> Image:
    if data[:2] in (b"II", b"MM") and (picture := PIL.Image.open(io.BytesIO(data))).mode == "RGBA":
        try:  # OpenCV would darken a TIFF's colours by their alpha
            return _checked(np.array(picture.convert("RGB")), size)
        except OSError as error:
            raise DataError(f"it is cut short or damaged ({error})") from None
    image = cv2.imdecode(np.frombuffer(data, np.uint8), _REDUCED[step] | cv2.IMREAD_IGNORE_ORIENTATION)
    if image is None:
        raise DataError("it is cut short, damaged, or stored in a way that OpenCV cannot read as colour")
    return _checked(cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image), size)


def _checked(image: Image, size: Size) -> Image:
    if image.shape[:2] != size:
        raise DataError("its size is not the one that it had at set-up")
    return image
