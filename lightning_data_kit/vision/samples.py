"""An image sample: a dict of ``image`` and its targets, which a `Schema` describes."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
import PIL.Image
import torch

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import Image

Sample = dict[str, Any]


def is_image_sample(sample: Any) -> bool:
    """Tell whether something is a dict with an image."""
    return isinstance(sample, Mapping) and "image" in sample


def as_image(image: Any) -> Image:
    """Return an array (HWC), a tensor (CHW) or a Pillow image as a uint8 or float32 array, HWC, with its values."""
    if isinstance(image, PIL.Image.Image):
        image = np.array(image if image.mode in ("RGB", "L") or image.mode[0] in "IF" else image.convert("RGB"))
    elif isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        image = image.transpose(1, 2, 0) if image.ndim == 3 else image
    if isinstance(image, np.ndarray) and image.ndim == 2:
        image = image[..., None]
    if not isinstance(image, np.ndarray) or image.ndim != 3 or not image.size or image.shape[2] > 4:
        found = f"shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise DataError(f"The image must be an array of (height, width, channels) or a CHW tensor, not {found}.")
    if image.dtype != np.uint8 and image.dtype.kind != "f":
        raise DataError(f"The image must be uint8 or floating-point, not {image.dtype}.")
    if image.shape[2] > 1 and image.strides[2] > image.strides[1] and image.dtype in (np.uint8, np.float32):
        return cv2.merge(list(image.transpose(2, 0, 1)))  # many times faster than NumPy at interleaving planes
    return np.ascontiguousarray(image, np.uint8 if image.dtype == np.uint8 else np.float32)
