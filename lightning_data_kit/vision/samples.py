"""An image sample: a dict of ``image`` and its targets, which a `Schema` describes."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
import PIL.Image
import torch

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import MOST_CHANNELS, Image, Matrix, Size, shown_part, warp_image

Sample = dict[str, Any]

_LEAST_SIDE = 32
TILE = "_tile"
"""Where a window of a scene carries its row of what `ImageBatch.with_tiles` takes."""
BOOKKEEPING = ("id", "name", "original_size", "matrix", "footprint")
"""What the library adds to a transformed sample, for its batch."""
MISSING = "missing pixels"
"""What it adds to one whose image has pixels without data: a mask of them."""
NORMALIZATION = "normalization to come"
"""What it adds to one whose fused ``Normalize`` is left to the batch's conversion to float."""


def is_image_sample(sample: Any) -> bool:
    """Tell whether something is a dict with an image."""
    return isinstance(sample, Mapping) and "image" in sample


def as_image(given: Any) -> Image:
    """Return an array (HWC), a tensor (CHW) or a Pillow image as a uint8 or float32 array, HWC, with its values."""
    image = as_array(given)
    if image.dtype == np.uint8:
        return image
    if image.dtype.kind != "f":
        raise DataError(
            f"The image must be uint8 or floating-point, not {image.dtype}. An image DataModule scales the images that "
            "it reads if it is given value_range=(low, high)."
        )
    return image.astype(np.float32, copy=False)


def as_array(image: Any) -> Image:
    """Return what `as_image` takes as an HWC array of its own type."""
    if type(image) is np.ndarray and image.shape[2:] == (3,) and image.size and image.flags.c_contiguous:
        return image
    given = image
    if isinstance(image, PIL.Image.Image):
        image = np.array(image if image.mode in ("RGB", "L") or image.mode[0] in "IF" else image.convert("RGB"))
    elif isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        image = image.transpose(1, 2, 0) if image.ndim == 3 else image
    if isinstance(image, np.ndarray) and image.ndim == 2:
        image = image[..., None]
    if not isinstance(image, np.ndarray) or image.ndim != 3 or not image.size or _is_transposed(*image.shape):
        shape = getattr(given, "shape", getattr(image, "shape", None))
        found = type(given).__name__ if shape is None else f"shape {tuple(shape)}"
        raise DataError(f"The image must be an array of (height, width, channels) or a CHW tensor, not {found}.")
    has_planes = 1 < image.shape[2] <= MOST_CHANNELS and image.strides[2] > image.strides[1]
    if has_planes and image.dtype in (np.uint8, np.float32):
        return cv2.merge(list(image.transpose(2, 0, 1)))  # many times faster than NumPy at interleaving planes
    return np.ascontiguousarray(image)


def is_unit_range(image: Image) -> bool:
    """Tell whether a floating-point image lies within 0 and 1, but for rounding."""
    return bool(image.min() > -1e-3 and image.max() < 1 + 1e-3)


def warp_recolored(
    image: Image,
    size: Size,
    matrix: Matrix,
    canvas: Size,
    color: Image | None,
    onto: Image | None = None,
) -> Image:
    """Warp the `shown_part`, and keep floats that are within 0 and 1 there, as whole numbers saturate."""
    moved = warp_image(*shown_part(image, size, matrix, canvas), canvas, color, onto)
    if color is not None and moved.dtype == np.float32 and is_unit_range(image):
        moved.clip(0, 1, out=moved)
    return moved


def _is_transposed(height: int, width: int, channels: int) -> bool:
    """Tell an image whose channels are on another axis from one of many bands."""
    return channels > 4 and height != width and min(height, width) < min(channels, _LEAST_SIDE)


def write_planes(image: Image, planes: Image, name: Any, fill: Any = 0) -> None:
    """Write an HWC image into the top left of CHW planes, and pad the rest with a value, or one for each plane."""
    height, width, channels = image.shape
    if (channels, image.dtype) != (len(planes), planes.dtype) or height > planes.shape[1] or width > planes.shape[2]:
        raise DataError(
            f"The image of {name!r} is {image.dtype} {list(image.shape)}, which does not fit its batch of "
            f"{planes.dtype} {[*planes.shape[1:], len(planes)]}. All images need one type and depth after their "
            "transforms. If the files differ in their bands, list those to take in channels=."
        )
    if channels <= MOST_CHANNELS:
        cv2.split(image, list(planes[:, :height, :width]))
    else:
        planes[:, :height, :width] = image.transpose(2, 0, 1)
    if (height, width) != planes.shape[1:]:
        planes[:, height:] = fill
        planes[:, :height, width:] = fill
