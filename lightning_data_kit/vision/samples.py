"""An image sample: a dict of ``image`` and its targets, which a `Schema` describes."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
import PIL.Image
import torch

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import MOST_CHANNELS, Image

Sample = dict[str, Any]

_LEAST_SIDE = 32


def is_image_sample(sample: Any) -> bool:
    """Tell whether something is a dict with an image."""
    return isinstance(sample, Mapping) and "image" in sample


def as_image(image: Any) -> Image:
    """Return an array (HWC), a tensor (CHW) or a Pillow image as a uint8 or float32 array, HWC, with its values."""
    image = as_array(image)
    if image.dtype != np.uint8 and image.dtype.kind != "f":
        raise DataError(
            f"The image must be uint8 or floating-point, not {image.dtype}. An image DataModule scales the images that "
            "it reads if it is given value_range=(low, high)."
        )
    array: Image = image.astype(np.uint8 if image.dtype == np.uint8 else np.float32, copy=False)
    return array


def as_array(image: Any) -> Image:
    """Return what `as_image` takes as an HWC array of its own type."""
    if isinstance(image, PIL.Image.Image):
        image = np.array(image if image.mode in ("RGB", "L") or image.mode[0] in "IF" else image.convert("RGB"))
    elif isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        image = image.transpose(1, 2, 0) if image.ndim == 3 else image
    if isinstance(image, np.ndarray) and image.ndim == 2:
        image = image[..., None]
    if not isinstance(image, np.ndarray) or image.ndim != 3 or not image.size or _is_transposed(*image.shape):
        found = f"shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise DataError(f"The image must be an array of (height, width, channels) or a CHW tensor, not {found}.")
    has_planes = 1 < image.shape[2] <= MOST_CHANNELS and image.strides[2] > image.strides[1]
    if has_planes and image.dtype in (np.uint8, np.float32):
        return cv2.merge(list(image.transpose(2, 0, 1)))  # many times faster than NumPy at interleaving planes
    return np.ascontiguousarray(image)


def is_unit_range(image: Image) -> bool:
    """Tell whether a floating-point image lies within 0 and 1, but for rounding."""
    return bool(image.min() > -1e-3 and image.max() < 1 + 1e-3)


def _is_transposed(height: int, width: int, channels: int) -> bool:
    """Tell an image whose channels are on another axis from one of many bands."""
    return channels > 4 and height != width and min(height, width) < min(channels, _LEAST_SIDE)
