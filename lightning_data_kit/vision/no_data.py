"""Pixels without data: NaN, infinity, and a file's no-data value.

While an image is resampled, each has the value of the nearest pixel that has data, so that nothing foreign mixes into
its neighbors. In the end it is black, as padding is.
"""

import cv2
import numpy as np

from lightning_data_kit.vision.resampling import Image, size_of, type_to_hold

_BEYOND_MEASURE = 3e38


def find_missing(values: Image, nodata: float | None) -> Image | None:
    """Return uint8 of (height, width) that is 1 where a pixel has no data, or ``None`` if all have.

    One band is enough, but a no-data value that is also an ordinary one (0, or any in 8 bits) must be in all bands.
    """
    missing = None
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        missing = ~_in_all_bands(finite)
    if nodata is not None and (marked := _marked(values, nodata)).any():
        found = _in_all_bands(marked) if nodata == 0 or values.dtype == np.uint8 else ~_in_all_bands(~marked)
        missing = found if missing is None else missing | found
    return missing.view(np.uint8) if missing is not None and missing.any() else None


def filled(image: Image, missing: Image) -> Image:
    """Return an image in which each missing pixel has the value of the nearest one that is not."""
    if missing.all():
        return np.zeros_like(image)
    _, nearest = cv2.distanceTransformWithLabels(missing, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)
    sources = np.flatnonzero(missing == 0)  # in the order of their labels, which count from 1
    return image.reshape(missing.size, -1).take(sources.take(np.asarray(nearest, np.int32) - 1), axis=0)


def blacked_out(image: Image, missing: Image, rim: int = 0) -> Image:
    """Return an image with its missing pixels black, but for those within ``rim`` pixels of one that has data."""
    if missing.shape != size_of(image):
        missing = cv2.resize(missing, size_of(image)[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    if rim:
        missing = cv2.erode(missing, np.ones((2 * rim + 1, 2 * rim + 1), np.uint8))
    image = image.copy()
    image[missing.view(bool)] = 0
    return image


def ignoring(mask: Image, missing: Image, ignore_index: float) -> Image:
    """Return a mask with ``ignore_index`` where its image has no data."""
    mask = mask.astype(type_to_hold(mask.dtype, ignore_index))
    mask[missing.view(bool)] = ignore_index
    return mask


def with_nan(values: Image, nodata: float | None) -> Image:
    """Return values as float32, with NaN in place of infinity and a no-data value."""
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32, order="C")
    floats[np.isinf(floats) if nodata is None else np.isinf(floats) | _marked(values, nodata)] = np.nan
    return floats


def _marked(values: Image, nodata: float) -> Image:
    """Writers round the lowest and highest floats, which are the usual marks, to a few digits."""
    is_float = values.dtype.kind == "f"
    with np.errstate(over="ignore"):
        if is_float and abs(nodata) > _BEYOND_MEASURE:
            return values > _BEYOND_MEASURE if nodata > 0 else values < -_BEYOND_MEASURE
        return np.equal(values, int(nodata) if not is_float and float(nodata).is_integer() else nodata)


def _in_all_bands(flags: Image) -> Image:
    found = flags[..., 0].copy()
    for band in range(1, flags.shape[2]):  # many times faster than reducing a short last axis
        found &= flags[..., band]
    return found
