"""Turn an image file's bytes into upright 8-bit RGB, at no more than the size that is needed."""

import contextlib
import io
import operator
import re
import warnings
from collections.abc import Callable, Iterable
from typing import IO, Any, NamedTuple

import cv2
import kornia_rs
import numpy as np
import PIL.Image
import simplejpeg
from PIL.TiffImagePlugin import COMPRESSION_INFO

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location, PathLike
from lightning_data_kit.vision import pixel_checks
from lightning_data_kit.vision.resampling import Image, Size, resize, scaled
from lightning_data_kit.vision.tiff import TIFF_MAGIC, Tiff, read_tiff

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp")
MOST_PIXELS = 178_956_970  # Pillow's own limit, which reading the header enforces

PNG_GREY, PNG_RGB, PNG_PALETTE = 0, 2, 3

_JPEG_END = b"\xff\xd9"
_PNG = b"\x89PNG\r\n\x1a\n"
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP")
_PLAIN_HEAD = 1 << 12
_ORIENTATION_TAG = 0x0112
_TOO_LARGE = f"it has more than the {MOST_PIXELS:,} pixels that an image may have"
_DARK_SHARE = 0.25  # of a full-range set's 16-bit files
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
    """Read an image's size and orientation, and none of its pixels. Refuse what `decode` would, if it shows there."""
    start = file.read(_PLAIN_HEAD)
    if start.startswith(TIFF_MAGIC):
        pixel_checks.check_tiff(tiff := read_tiff(file))
        return tiff_header(tiff)
    if start.startswith(b"GIF8"):
        raise DataError("it is a GIF, and only masks may be. Save it as PNG, with a file for each frame")
    if start[:2] == b"\xff\xd8" and b"Exif\0" not in start:
        with contextlib.suppress(ValueError):  # the usual JPEG takes a twentieth of Pillow's time this way
            height, width, *_ = simplejpeg.decode_jpeg_header(start)
            if height * width <= MOST_PIXELS:
                return Header(height, width, 1)
    before, found, _ = start.partition(b"IDAT")
    is_plain = b"exif" not in before.lower() and b"acTL" not in before
    if found and before.startswith(_PNG + b"\0\0\0\rIHDR") and is_plain:  # and the usual PNG
        height, width = int.from_bytes(before[20:24]), int.from_bytes(before[16:20])
        if 0 < height * width <= MOST_PIXELS:
            return Header(height, width, 1)
    try:
        with warnings.catch_warnings(action="ignore"):  # about large images and odd metadata
            image = PIL.Image.open(file, formats=_FORMATS)
            # `getexif` would decode a whole PNG to look behind the pixels.
            orientation = image.getexif().get(_ORIENTATION_TAG) if "exif" in image.info else 1
    except PIL.Image.DecompressionBombError:
        raise DataError(_TOO_LARGE) from None
    except (OSError, SyntaxError, ValueError) as error:
        if str(error).startswith("Unsupported BMP"):
            raise DataError(f"it is damaged, or a rare kind of BMP ({error}). Save it as PNG") from None
        raise DataError("it is damaged, or not a JPEG, PNG, WebP, TIFF or BMP image") from None
    if image.format in ("PNG", "WEBP") and (frames := getattr(image, "n_frames", 1)) > 1:  # a JPEG's are previews
        raise pixel_checks.pages_error(f"an animation of {frames:,} frames")
    orientation = orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
    width, height = image.size
    return Header(*((width, height) if orientation > 4 else (height, width)), orientation)


def tiff_header(tiff: Tiff) -> Header:
    """Return the header of a TIFF, whatever it holds. Both libraries turn its pixels upright themselves."""
    if tiff.size[0] * tiff.size[1] > MOST_PIXELS:
        raise DataError(_TOO_LARGE)
    if tiff.compression not in COMPRESSION_INFO:  # OpenCV would give a black image
        raise DataError(
            f"its TIFF compression, number {tiff.compression}, is not supported. Save it with Deflate or LZW"
        )
    return Header(*tiff.size, 1)


def decode(
    data: bytes,
    wanted: Callable[[Size], Size] | None = None,
    header: Header | None = None,
    is_full_range: Callable[[], bool] = bool,
) -> tuple[Image, Size]:
    """Return an image's pixels, and the size that it has in the file.

    Args:
        data: A JPEG, PNG, WebP, TIFF or BMP file. Grey, palette, alpha, CMYK and full-range 16-bit images all become
            8-bit RGB. One that would lose its levels, a band, a page or its picture that way is refused.
        wanted: Given the image's own size, returns the size to decode it to.
        header: The file's header, if it has been read already.
        is_full_range: Asked about a 16-bit file of a narrow range: whether its dataset shows that it is merely dark.
    """
    tiff = _tiff_of(data)
    header = header or (tiff_header(tiff) if tiff else read_header(io.BytesIO(data)))
    size = header.height, header.width
    target = wanted(size) if wanted else size
    turned = header.orientation > 4
    stored, stored_target = (size[::-1], target[::-1]) if turned else (size, target)
    if data[:2] == b"\xff\xd8":
        image = _decode_jpeg(data, stored, stored_target)
    elif png_type(data) == (8, PNG_RGB):
        image = decode_png(data, stored)
    else:
        image = _checked(_decode_tiff(data, tiff) if tiff else _decode_other(data), stored)
        is_suspect = _is_16_bit(data, tiff) and not pixel_checks.spans_16_bits(image)
        if is_suspect and (error := pixel_checks.narrow_range_error(image, data, tiff)) and not is_full_range():
            raise error
        pixel_checks.check_alpha(image, data)
    return upright(resize(image, stored_target), header.orientation), size


def are_full_range(files: Iterable[bytes]) -> bool:
    """Tell whether the 16-bit images among some files use their range, but for a few dark frames."""
    wide = narrow = 0
    for data in files:
        with contextlib.suppress(DataError):  # which is reported when that file's turn comes
            if not _is_16_bit(data, tiff := _tiff_of(data)):
                continue
            if pixel_checks.spans_16_bits(image := decode(data, is_full_range=lambda: True)[0]):
                wide += 1
            elif pixel_checks.narrow_range_error(image, data, tiff):
                narrow += 1
    return wide > 0 and narrow <= max(1, _DARK_SHARE * (wide + narrow))


def read_image(path: PathLike, storage_options: dict[str, Any] | None = None) -> Image:
    """Read an image file or URL as upright uint8 RGB of shape (height, width, 3).

    Raises:
        DataError: If it is damaged, or 8-bit RGB cannot hold it: signed, float or narrow-range 16-bit values, extra
            bands, several pages or frames, or a picture in the alpha channel alone.
    """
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
        if "precision" in str(error):
            raise DataError(f"it is a JPEG of more than 8 bits. {pixel_checks.SCALE_ADVICE}") from None
        image = _decode_other(data, step)  # harmless oddities, such as padding between markers
    height, width = scaled(size, 1 / step)  # without a last row or column that is mostly the encoder's padding
    return np.ascontiguousarray(_checked(image, reduced)[:height, :width])


def _tiff_of(data: bytes) -> Tiff | None:
    if not data.startswith(TIFF_MAGIC):
        return None
    pixel_checks.check_tiff(tiff := read_tiff(io.BytesIO(data)))
    return tiff


def _is_16_bit(data: bytes, tiff: Tiff | None) -> bool:
    return (tiff.bits if tiff else (png_type(data) or [8])[0]) == 16


def _decode_tiff(data: bytes, tiff: Tiff) -> Image:
    has_alpha = tiff.extra_bands > 0 and tiff.declares_alpha
    if has_alpha and (rgba := _with_pillow(data, "RGBA")) is not None:  # OpenCV would darken the colours by it
        rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
        pixel_checks.check_alpha(rgb, data)
        pixel_checks.check_fourth_band(rgba[..., 3], tiff)
        return rgb
    if tiff.extra_bands > 0:
        bands = pixel_checks.stored_values(data, tiff)
        if bands is not None and bands.shape[2:] == (4,):
            pixel_checks.check_fourth_band(bands[..., 3], tiff)
        elif not tiff.declares_alpha:
            raise DataError(f"it has {tiff.bands} bands, and the last would be dropped. {pixel_checks.BANDS_ADVICE}")
    if (image := _with_opencv(data)) is None and (tiff.bits > 8 or (image := _with_pillow(data, "RGB")) is None):
        raise unreadable_tiff_error(tiff)
    return image


def unreadable_tiff_error(tiff: Tiff) -> DataError:
    """Return the error for a TIFF that has sound tags, but pixels that no decoder takes."""
    return DataError(
        f"it is cut short or damaged, or a kind of TIFF that cannot be decoded ({tiff.dtype}, compression "
        f"{tiff.compression}). If other programs open it, save it as PNG"
    )


def _decode_other(data: bytes, step: int = 1) -> Image:
    image = None if _has_short_masked_header(data) else _with_opencv(data, step)
    if image is None and data.startswith(b"BM"):  # OpenCV misses the colour masks in the longer headers
        image = _with_pillow(data, "RGB")
    if image is None:
        raise DataError("it is cut short, damaged, or stored in a way that OpenCV cannot read as colour")
    return image


def _has_short_masked_header(data: bytes) -> bool:
    """Tell a 32-bit BMP that gives its colours' places but none for alpha. OpenCV mixes up its channels."""
    return data.startswith(b"BM") and data[14] in (40, 52) and data[28:34] == b"\x20\0\3\0\0\0"


def _with_opencv(data: bytes, step: int = 1) -> Image | None:
    image = cv2.imdecode(np.frombuffer(data, np.uint8), _REDUCED[step] | cv2.IMREAD_IGNORE_ORIENTATION)
    return None if image is None else cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)


def _with_pillow(data: bytes, mode: str) -> Image | None:
    try:
        return np.array(PIL.Image.open(io.BytesIO(data)).convert(mode))
    except (OSError, ValueError):
        return None


def _checked(image: Image, size: Size) -> Image:
    if image.shape[:2] != size:
        raise DataError("its size is not the one that it had at set-up")
    return image
