"""From a file's stored values to the image that is carried: its channels, its range, and its missing pixels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision import no_data
from lightning_data_kit.vision.pixel_checks import Found, PixelFormatError, color_bands, narrow_range
from lightning_data_kit.vision.pixel_format import RGB, PixelFormat
from lightning_data_kit.vision.rasters import Raster
from lightning_data_kit.vision.resampling import Image, Size, resize, size_of
from lightning_data_kit.vision.samples import as_array, as_image


class Pixels(NamedTuple):
    """The part of a sample that takes decoding."""

    image: Image  # the whole picture, at the size that was asked for, in a type of `PixelFormat.carried`
    size: Size  # its size in the file, which is the frame of the boxes, keypoints and mask
    mask: Image | None = None
    missing: Image | None = None  # 1 where the file has no data, at its size. The image is `no_data.filled` there

    def for_user(self, pixel_format: PixelFormat) -> Image:
        """Return the image as uint8, or as float32 from 0 to 1, and black where it has no data."""
        image = pixel_format.for_user(self.image)
        return image if self.missing is None else no_data.blacked_out(image, self.missing)


def pixels_of(
    raster: Raster, pixel_format: PixelFormat, target: Size | None = None, is_full_range: Callable[[], bool] = bool
) -> Pixels:
    """Return stored values as an image, at a target size or their own.

    Args:
        is_full_range: Asked about 16-bit values of a narrow range: whether their dataset shows that they are just dark.

    Raises:
        PixelFormatError: If the format leaves open which bands to take, or what their range is.
    """
    values, about_bands = _chosen_bands(raster, pixel_format)
    missing, about_range = no_data.find_missing(values, raster.nodata), ""
    if missing is not None:
        values = no_data.filled(values, missing)
    if pixel_format.value_range is None and values.dtype != np.uint8:
        if values.dtype != np.uint16:
            about_range = "The file does not say which values are black and white"
        elif (about_range := narrow_range(values)) and is_full_range():
            about_range = ""
    if about_bands or about_range:
        raise PixelFormatError(Found.of(raster), about_bands, about_range)
    if pixel_format.channels is None and len(pixel_format.white) > values.shape[2]:
        values = values.repeat(3, axis=2)
    try:
        pixel_format.check_pairs(values.shape[2])
    except DataError as error:
        raise PixelFormatError(Found.of(raster), str(error).rstrip("."), "") from None
    image = np.ascontiguousarray(pixel_format.carried(values))
    if pixel_format.channels == 1 and image.shape[2] == 3:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    image = resize(image, target or size_of(image))
    if pixel_format.channels is None and image.shape[2] == 1:
        image = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    return Pixels(image, size_of(values), None, missing)


def pixels_of_array(image: Any, pixel_format: PixelFormat) -> Pixels:
    """Return an image from the user's code as uint8 or float32. By default it keeps its channels and range."""
    if pixel_format != RGB:
        pixels = pixels_of(Raster(as_array(image)), replace(pixel_format, channels=pixel_format.channels or "all"))
        return pixels._replace(image=pixel_format.for_user(pixels.image))
    image = as_image(image)
    missing = no_data.find_missing(image, None)
    return Pixels(image if missing is None else no_data.filled(image, missing), size_of(image), None, missing)


def _chosen_bands(raster: Raster, pixel_format: PixelFormat) -> tuple[Image, str]:
    """Return the bands that are to be channels, or all of them and a question."""
    values, channels = raster.values, pixel_format.channels
    if channels == "all":
        return values, ""
    if not isinstance(channels, tuple):
        count, question = color_bands(raster)
        if (count, values.shape[2]) == (3, 4) and values.dtype in (np.uint8, np.uint16):
            return cv2.cvtColor(values, cv2.COLOR_RGBA2RGB), question  # many times faster than NumPy
        return values[..., :count], question
    if max(channels) >= values.shape[2]:
        return values, f"Bands count from 0, so channels={list(channels)} names one that it lacks"
    return values.take(channels, axis=2), ""
