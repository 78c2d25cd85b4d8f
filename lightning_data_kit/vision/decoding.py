"""Turn an image file's bytes into upright pixels, at no more than the size that is needed."""

import contextlib
import io
import re
from collections.abc import Callable, Iterable
from typing import Any

import cv2
import kornia_rs
import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location, PathLike
from lightning_data_kit.storage.shards.encoding import NPY_MAGIC
from lightning_data_kit.vision import jpeg, pixel_checks, rasters
from lightning_data_kit.vision.headers import Header, check_pixel_count, png_type, read_header, tiff_header
from lightning_data_kit.vision.pixel_format import RGB, ChannelsArgument, PixelFormat, ValueRangeArgument
from lightning_data_kit.vision.pixels import Pixels, pixels_of
from lightning_data_kit.vision.rasters import Raster
from lightning_data_kit.vision.resampling import Image, Size, resize, scaled, size_of
from lightning_data_kit.vision.tiff_reader import TIFF_MAGIC, TiffReader

PNG_GRAY, PNG_RGB, PNG_PALETTE = 0, 2, 3

_DARK_SHARE = 0.25  # of a full-range set's 16-bit files
_LOST_DATA = re.compile("premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_REDUCED = {
    1: cv2.IMREAD_COLOR,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    8: cv2.IMREAD_REDUCED_COLOR_8,
}


def decode(
    data: bytes,
    wanted: Callable[[Size], Size] | None = None,
    header: Header | None = None,
    pixel_format: PixelFormat = RGB,
    is_full_range: Callable[[], bool] = bool,
) -> Pixels:
    """Return an image's upright pixels.

    Args:
        data: A JPEG, PNG, WebP, TIFF, BMP or npy file.
        wanted: Given the image's own size, returns the size to decode it to.
        header: The file's header, if it has been read already.
        pixel_format: The bands and the range to take. By default, a file that is no ordinary picture is refused.
        is_full_range: Asked about a 16-bit file of a narrow range: whether its dataset shows that it is merely dark.
    """
    tiff = TiffReader(io.BytesIO(data)) if data.startswith(TIFF_MAGIC) else None
    header = header or (tiff_header(tiff) if tiff else read_header(io.BytesIO(data)))
    size = header.height, header.width
    check_pixel_count(*(tiff_header(tiff)[:2] if tiff else size))
    target = wanted(size) if wanted else size
    stored, stored_target = stored_size(size, header), stored_size(target, header)
    if tiff:
        _check_size(tiff.size, stored)
        raster, pixel_format = _tiff_raster(tiff, data, pixel_format)
    else:
        raster = _raster(data, stored, stored_target, pixel_format)
    if pixel_format == RGB and raster.nodata is None and _is_rgb(raster):
        return Pixels(upright(resize(raster.values, stored_target), header.orientation), size)
    image, _, _, missing = pixels_of(raster, pixel_format, stored_target, is_full_range)
    missing = None if missing is None else upright(missing, header.orientation)
    return Pixels(upright(image, header.orientation), size, None, missing)


def are_full_range(files: Iterable[bytes], pixel_format: PixelFormat = RGB) -> bool:
    """Tell whether the 16-bit images among some files use their range, but for a few dark frames."""
    wide = narrow = 0
    for data in files:
        try:
            image = decode(data, pixel_format=pixel_format).image
            wide += image.dtype == np.uint16 and pixel_checks.spans_16_bits(image)
        except pixel_checks.PixelFormatError as error:
            narrow += error.found.dtype == "uint16"
        except DataError:
            continue  # which is reported when that file's turn comes
    return wide > 0 and narrow <= max(1, _DARK_SHARE * (wide + narrow))


def read_image(
    path: PathLike,
    storage_options: dict[str, Any] | None = None,
    *,
    channels: ChannelsArgument = None,
    value_range: ValueRangeArgument = None,
) -> Image:
    """Read an image file or URL as an upright array of (height, width, channels), by default uint8 RGB.

    With ``value_range``, or with ``channels`` and a 16-bit file, it is float32 from 0 to 1 and keeps every level.
    Pixels without data are 0.

    Args:
        channels: ``"all"``, 1 for gray, or a list of bands from 0.
        value_range: The stored (low, high) that become 0 and 1: one pair, or one for each channel.

    Raises:
        DataError: If it is damaged, or needs one of the two arguments. The message shows what it holds.
    """
    location, pixel_format = Location.of(path, storage_options), PixelFormat.of(channels, value_range)
    try:
        pixels = decode(location.read(), pixel_format=pixel_format)
    except DataError as error:
        raise DataError(f"Could not decode {location}: {error}.") from None
    if pixel_format == RGB and pixels.image.dtype == np.uint16:
        pixels = pixels._replace(image=(pixels.image >> 8).astype(np.uint8))
    return pixels.for_user(pixel_format)


def decode_png(data: bytes, size: Size) -> Image:
    """Return the stored values of an 8-bit gray, palette or RGB PNG, in a third of the time that libpng takes."""
    try:
        image: Image = kornia_rs.io.decode_image_png_u8(data, size, "rgb" if data[25] == PNG_RGB else "mono")
    except Exception as error:  # it raises nothing narrower
        raise DataError(f"it is cut short or damaged ({error})") from None
    return image


def upright(image: Image, orientation: int) -> Image:
    """Apply an EXIF orientation."""
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    if orientation > 1 and image.shape[2:] not in ((), (3,)):  # OpenCV drops a lone channel, and refuses many
        image = image.swapaxes(0, 1) if orientation > 4 else image
        return np.ascontiguousarray(image if flip is None else np.flip(image, (0, 1) if flip < 0 else flip))
    if orientation > 4:
        image = cv2.transpose(image)
    return image if flip is None else cv2.flip(image, flip)


def stored_size(size: Size, header: Header) -> Size:
    """Return the size that an upright image has before its EXIF orientation is applied."""
    return (size[1], size[0]) if header.orientation > 4 else size


def trimmed(image: Image, size: Size, step: int) -> Image:
    """Return a JPEG that was decoded at a step without a last row or column that is mostly the encoder's padding."""
    _check_size(size_of(image), jpeg.reduced(size, step))
    height, width = scaled(size, 1 / step)
    return np.ascontiguousarray(image[:height, :width])


def _is_rgb(raster: Raster) -> bool:
    return raster.values.dtype == np.uint8 and raster.values.shape[2] == 3 and not raster.are_pages


def _tiff_raster(tiff: TiffReader, data: bytes, pixel_format: PixelFormat) -> tuple[Raster, PixelFormat]:
    """Decode no more bands than are needed. Return them, and what is left to do."""
    bands, rest = rasters.bands_to_read(tiff, pixel_format)
    return rasters.unmultiplied(rasters.whole_tiff_raster(tiff, data, bands), tiff, rest), rest


def _raster(data: bytes, size: Size, target: Size, pixel_format: PixelFormat) -> Raster:
    """Decode any file but a TIFF. A JPEG comes at no more than the size that the target needs."""
    if data.startswith(jpeg.MAGIC):
        image = _decode_jpeg(data, size, target)
        is_one_band = pixel_format.picks_bands and rasters.open_picture(io.BytesIO(data)).mode == "L"
        return Raster(image[..., :1] if is_one_band else image)
    depth, kind = png_type(data) or (8, None)
    if depth == 8 and (kind == PNG_RGB or (kind == PNG_GRAY and pixel_format != RGB)):
        return Raster(np.atleast_3d(decode_png(data, size)))
    if depth == 16:
        raster = rasters.png_raster(data)
    elif data.startswith(NPY_MAGIC):
        raster = rasters.npy_raster(data)
    elif pixel_format.picks_bands:
        raster = rasters.pillow_raster(data)
    elif pixel_checks.is_flat((raster := Raster(_decode_other(data))).values):  # the picture may be in its alpha
        with contextlib.suppress(DataError):  # a layout that only OpenCV reads
            raster = rasters.pillow_raster(data)
    _check_size(size_of(raster.values), size)
    return raster


def _decode_jpeg(data: bytes, size: Size, target: Size) -> Image:
    """Decode at the smallest of 1, 1/2, 1/4 and 1/8 of the size that still covers the target."""
    data, step = jpeg.ended(data), jpeg.step_for(size, target)
    try:
        image = jpeg.decode_whole(data, size, step)
    except ValueError as error:
        if _LOST_DATA.search(str(error)):
            raise DataError(f"it is cut short or damaged ({error})") from None
        if "precision" in str(error):
            raise DataError("it is a JPEG of more than 8 bits. Save it as a 16-bit PNG or TIFF") from None
        image = _decode_other(data, step)  # harmless oddities, such as padding between markers
    return trimmed(image, size, step)


def _decode_other(data: bytes, step: int = 1) -> Image:
    image = None if _has_short_masked_header(data) else _with_opencv(data, step)
    if image is None and data.startswith(b"BM"):  # OpenCV misses the color masks in the longer headers
        image = _with_pillow(data)
    if image is None:
        raise DataError("it is cut short, damaged, or stored in a way that OpenCV cannot read as color")
    return image


def _has_short_masked_header(data: bytes) -> bool:
    """Tell a 32-bit BMP that gives its colors' places but none for alpha. OpenCV mixes up its channels."""
    return data.startswith(b"BM") and data[14] in (40, 52) and data[28:34] == b"\x20\0\3\0\0\0"


def _with_opencv(data: bytes, step: int) -> Image | None:
    image = cv2.imdecode(np.frombuffer(data, np.uint8), _REDUCED[step] | cv2.IMREAD_IGNORE_ORIENTATION)
    return None if image is None else cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)


def _with_pillow(data: bytes) -> Image | None:
    try:
        return np.array(rasters.open_picture(io.BytesIO(data)).convert("RGB"))
    except (OSError, ValueError):
        return None


def _check_size(found: Size, expected: Size) -> None:
    if found != expected:
        raise DataError("its size is not the one that it had at set-up")
