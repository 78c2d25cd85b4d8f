"""Refuse images that would lose levels, bands, pages or their whole picture on the way to 8-bit RGB."""

import io

import cv2
import numpy as np
import PIL.Image

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.tiff import RGB, Tiff

SCALE_ADVICE = (
    "Convert the files with np.interp(values, (low, high), (0, 255)).astype('uint8') and one low and high for all of "
    "them, or override `read` in a subclass to return float32 images"
)
BANDS_ADVICE = (
    "Save the bands that you need as grey or RGB files, or override `read` in a subclass to return arrays of up to 4 "
    "channels"
)

_DARK, _LOW_CONTRAST = 1 << 14, 1 << 13  # a highest value that keeps 64 levels, and a span that keeps 32
_NOISE = 4  # levels by which lossy compression may vary one colour
_ROUGH = 0.02  # the share of pixels that are brighter or darker than both their neighbours


def check_tiff(tiff: Tiff) -> None:
    """Refuse a TIFF whose tags show that it is more than one grey or colour picture of up to 16 bits."""
    is_plain = tiff.number_type == "uint" and tiff.bits in (1, 2, 4, 8, 16)
    may_have_alpha = tiff.photometric == RGB or (tiff.declares_alpha and tiff.bits == 8)
    if tiff.extra_bands > may_have_alpha:
        raise DataError(
            f"it has {tiff.bands} bands of {tiff.dtype}, and only TIFFs marked as grey, RGB, RGBA or CMYK are read. "
            f"{BANDS_ADVICE}"
        )
    if tiff.has_more_pages:
        raise pages_error("a TIFF of several pages")
    if not is_plain:
        raise DataError(
            f"it holds {'signed ' * (tiff.number_type == 'int')}{tiff.bits}-bit values ({tiff.dtype}), and does not "
            f"say which are black and white. {SCALE_ADVICE}"
        )


def pages_error(what: str) -> DataError:
    """Return the error for a file of several pictures."""
    return DataError(
        f"it is {what}, of which only the first would be used. Save each as a file of its own, or override `read` in a "
        "subclass to return them"
    )


def check_fourth_band(band: Image, tiff: Tiff) -> None:
    """Refuse a TIFF's last band unless it is transparency. GDAL and tifffile mark any fourth band as alpha."""
    rows = band[:: len(band) // 32 + 1].astype(np.int32)
    visible, opaque = np.count_nonzero(rows), np.count_nonzero(rows == np.iinfo(band.dtype).max)
    if tiff.declares_alpha:  # a cut-out is mostly opaque, and a fade or a shadow is smooth
        slopes = np.sign(np.diff(rows))
        is_data = 2 * opaque < visible and np.count_nonzero(slopes[:, 1:] * slopes[:, :-1] < 0) > _ROUGH * visible
    else:
        is_data = opaque < visible
    if is_data:
        raise DataError(
            f"it has {tiff.bands} bands, and the last would be dropped, though it holds data such as near-infrared "
            f"and not alpha (transparency). {BANDS_ADVICE}"
        )


def check_alpha(image: Image, data: bytes) -> None:
    """Refuse a file that has decoded to plain black, grey or white because its picture is in its alpha channel."""
    if not (_is_flat(image[len(image) // 2]) and _is_flat(image)):
        return
    try:
        picture = PIL.Image.open(io.BytesIO(data))
        alpha = np.asarray(picture.convert("RGBA"))[..., 3] if picture.has_transparency_data else 0
    except OSError:  # a layout that only OpenCV reads
        return
    if np.ptp(alpha) > _NOISE:
        raise DataError(
            f"its picture is in its alpha channel alone, and without that it is all {tuple(image[0, 0].tolist())}. "
            "Save that channel as a grey image, with Pillow's image.convert('RGBA').getchannel('A')"
        )


def spans_16_bits(image: Image) -> bool:
    """Tell from its 8-bit pixels whether a 16-bit image uses its range. Black and white may stand for no data."""
    for pixels in (image[::16, ::16], image):
        inner = pixels[(pixels > 0) & (pixels < 255)]
        if inner.size and inner.max() > _DARK >> 8 and np.ptp(inner) > _LOW_CONTRAST >> 8:
            return True
    return False


def stored_values(data: bytes, tiff: Tiff | None) -> Image | None:
    """Decode a file at its own depth, unless it has 16-bit planes, which OpenCV scrambles."""
    if tiff and tiff.is_planar and tiff.bands > 1 and tiff.bits > 8:
        return None
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)


def narrow_range_error(image: Image, data: bytes, tiff: Tiff | None) -> DataError | None:
    """Return the error for a 16-bit file that fails `spans_16_bits`, or ``None`` if 8 bits hold all that it has."""
    if (values := stored_values(data, tiff)) is None:
        kept = len(np.unique(image))
        message = f"it is a 16-bit file of a narrow range, as 12-bit data has, and would keep {kept} levels in 8 bits"
        return DataError(f"{message}. {SCALE_ADVICE}") if kept > 1 else None
    levels = np.flatnonzero(np.bincount(np.atleast_3d(values)[..., :3].ravel()))
    inner = levels[(levels > 0) & (levels < 65535)]
    kept = len(np.unique(inner >> 8))
    was_8_bit = not (inner % 257).any() or not (inner % 256).any()
    if was_8_bit or (kept == len(inner) and levels[-1] >= _DARK):
        return None
    likeness = f", as {int(inner[-1]).bit_length()}-bit data does" if inner[-1] < _DARK else ""
    return DataError(
        f"it is a 16-bit file whose values span only {inner[0]:,} to {inner[-1]:,}{likeness}, so scaling 16 bits "
        f"down to 8 bits would keep {kept} of its {len(inner):,} levels. {SCALE_ADVICE}"
    )


def _is_flat(pixels: Image) -> bool:
    return int(pixels.max()) - int(pixels.min()) <= _NOISE
