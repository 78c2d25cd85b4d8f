"""Tell the images that need no ``channels`` or ``value_range`` from those that do, and ask about the latter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.no_data import find_missing
from lightning_data_kit.vision.rasters import Raster
from lightning_data_kit.vision.resampling import Image, Size, size_of

_DARK, _LOW_CONTRAST = 1 << 14, 1 << 13  # a full-range image has a higher value, and a wider span
_NOISE = 4  # levels by which lossy compression may vary one color
_ROUGH = 0.02  # the share of pixels that are brighter or darker than both their neighbors
_MOST_SORTED = 1 << 16


class Found(NamedTuple):
    """What a file holds, for a message."""

    size: Size
    bands: int
    dtype: str
    levels: tuple[float, ...]  # the lowest value, the 2nd and 98th percentiles and the highest, if it has any

    @classmethod
    def of(cls, raster: Raster) -> "Found":
        """Describe a file's bands, without its missing pixels."""
        values = raster.values
        layout = size_of(values), values.shape[2], values.dtype.name
        missing = find_missing(values, raster.nodata)
        present = values.ravel() if missing is None else values[missing == 0].ravel()
        if not present.size:
            return cls(*layout, ())
        usual = np.percentile(present[:: present.size // _MOST_SORTED | 1], (2, 98), method="nearest")
        return cls(*layout, tuple(map(float, (present.min(), *usual, present.max()))))

    def __str__(self) -> str:
        text = f"{self.bands} band{'s' * (self.bands > 1)} of {self.dtype}"
        if not self.levels:
            return f"{text} without any data"
        return text + " from {0:.6g} to {3:.6g}, mostly {1:.6g} to {2:.6g}".format(*self.levels)


class PixelFormatError(DataError):
    """An image needs ``channels`` or ``value_range``, or other ones than were given.

    Attributes:
        found: What it holds.
        about_bands: Why it needs ``channels``, if it does.
        about_range: Why it needs ``value_range``, if it does.
    """

    def __init__(self, found: Found, about_bands: str, about_range: str) -> None:
        super().__init__(found, about_bands, about_range)
        self.found, self.about_bands, self.about_range = found, about_bands, about_range

    def __str__(self) -> str:
        return f"it has {self.found}. {self.advice([self.found])}"

    def advice(self, files: Sequence[Found]) -> str:
        """Say what to pass for some files like this one."""
        if not self.about_range:
            return self.about_bands
        low = min((file.levels[0] for file in files if file.levels), default=0)
        high = max((file.levels[-1] for file in files if file.levels), default=1)
        if self.found.dtype.startswith("float") and 0 <= low <= high <= 1:
            low, high = 0, 1
        elif self.found.dtype.startswith("uint") and low < high / 4:
            low, high = 0, 2 ** int(high).bit_length() - 1
        return (
            f"{self.about_bands}{'. ' * bool(self.about_bands)}{self.about_range}: pass the stored values that are to "
            f"become 0 and 1, such as value_range=({low:.7g}, {high if high > low else low + 1:.7g})"
        )


def color_bands(raster: Raster) -> tuple[int, str]:
    """Return how many of the first bands are a gray or RGB picture, or else all of them and why that is not known."""
    values, count = raster.values, raster.values.shape[2]
    if count == 1 or (count == 3 and not raster.are_pages):
        return count, ""
    if count in (2, 4) and _is_transparency(raster):
        if is_flat(values[..., :-1]) and np.ptp(values[..., -1]) > _NOISE:
            return count, f"Its picture is in its alpha channel alone: pass channels=[{count - 1}]"
        return count - 1, ""
    if raster.are_pages:
        cause = "They are stored as several pages, which may not be colors"
    elif count == 4 and raster.last_band != "data":
        cause = "The last holds data such as near-infrared, and not alpha (transparency)"
    else:
        cause = "That is neither gray nor RGB"
    return count, f"{cause}: pass channels='all', or a list of bands from 0 such as channels={[0, 1, 2][:count]}"


def is_flat(image: Image) -> bool:
    """Tell whether an image is plain black, gray or white."""
    return all(float(part.max()) - float(part.min()) <= _NOISE for part in (image[len(image) // 2], image))


def spans_16_bits(image: Image) -> bool:
    """Tell whether a 16-bit image uses its range. Black and white may stand for no data."""
    for pixels in (image[::16, ::16], image):
        inner = pixels[(pixels >= 1 << 8) & (pixels < 255 << 8)]
        if inner.size and inner.max() >= _DARK + 256 and np.ptp(inner) > _LOW_CONTRAST:
            return True
    return False


def narrow_range(image: Image) -> str:
    """Say why a 16-bit image does not look as if 65,535 were its white, unless it does."""
    if spans_16_bits(image):
        return ""
    levels = np.flatnonzero(np.bincount(image.ravel()))
    inner = levels[(levels > 0) & (levels < 65535)]
    was_8_bit = not (inner % 257).any() or not (inner % 256).any()
    if was_8_bit or (len(np.unique(inner >> 8)) == len(inner) and levels[-1] >= _DARK):
        return ""
    likeness = f", as {int(inner[-1]).bit_length()}-bit data does" if inner[-1] < _DARK else ""
    return f"Its values span only {inner[0]:,} to {inner[-1]:,} of the 16-bit range{likeness}"


def _is_transparency(raster: Raster) -> bool:
    band = raster.values[..., -1]
    if raster.last_band in ("alpha", "data"):
        return raster.last_band == "alpha"
    rows = band[:: len(band) // 32 + 1].astype(float)
    visible = np.count_nonzero(rows)
    opaque = np.count_nonzero(rows == (1 if band.dtype.kind == "f" else np.iinfo(band.dtype).max))
    if raster.last_band == "unmarked":
        return bool(opaque == visible)
    slopes = np.sign(np.diff(rows))  # a cut-out is mostly opaque, and a fade or a shadow is smooth
    is_smooth = np.count_nonzero(slopes[:, 1:] * slopes[:, :-1] < 0) <= _ROUGH * visible
    return bool(2 * opaque >= visible or (is_smooth and band.dtype == np.uint8))
