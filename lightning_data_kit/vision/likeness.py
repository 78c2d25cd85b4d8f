"""Tell whether two images are one picture that has been resized, saved again, brightened, mirrored or trimmed."""

import contextlib
import functools
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.order.hashing import keyed
from lightning_data_kit.vision.resampling import Image

MOST_BITS = 80
"""The sketches of a copy differ in fewer of their 512 bits."""

SHAPE = (2, 16)
"""That of an image's `sketches`."""

_BITS = 512
_SKETCHED, _COMPARED, _EDGE = 8, 48, 3  # pixels
_FLAT = 2  # gray levels of spread, under which an image shows nothing
_MOST_ON_AVERAGE, _UNSEEN = 0.15, 0.3  # differences, in units of the images' own spread
_MOST_UNEVEN = 4.5  # noise is everywhere, and a thing that has moved is in one place


def sketches(image: Image) -> NDArray[np.uint32]:
    """Return the sketch of an RGB image and that of its mirror image: which side of some random planes each lies on."""
    small = _standardised(image, _SKETCHED)
    return (
        np.packbits(np.stack([small, small[:, ::-1]]).reshape(2, -1) @ _planes() > 0, axis=1).view(">u4").astype("u4")
    )


def are_alike(first: Image, second: Image) -> bool:
    """Tell whether two RGB images, once one is laid over the other, differ little on the whole and nowhere much."""
    one, other = (cv2.GaussianBlur(_standardised(image, _COMPARED), (0, 0), 1) for image in (first, second))
    differences = (_differences(one, np.ascontiguousarray(turned)) for turned in (other, other[:, ::-1]))
    sizes = (np.sqrt([squares.mean(), squares.max()]) for squares in differences)
    return bool(one.any()) and any(
        usual < _MOST_ON_AVERAGE and most < max(_UNSEEN, _MOST_UNEVEN * usual) for usual, most in sizes
    )


def _differences(one: NDArray, other: NDArray) -> NDArray:
    """Return the squared differences away from the edges, after a small shift and zoom if that makes them less."""
    matrix: Any = np.eye(2, 3, dtype=np.float32)
    with contextlib.suppress(cv2.error):  # no fit was found
        matrix = cv2.findTransformECC(one.mean(axis=2), other.mean(axis=2), matrix.copy(), cv2.MOTION_AFFINE)[1]
    moved = cv2.warpAffine(other, matrix, one.shape[:2], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    inner = [image[_EDGE:-_EDGE, _EDGE:-_EDGE] for image in (one, other, moved)]
    inner = [(image - image.mean(axis=(0, 1))) / (image.std(axis=(0, 1)).mean() + 1e-3) for image in inner]
    white = np.min([image.max(axis=(0, 1)) for image in inner], axis=0)  # brightening burns out what lies above it
    first, *others = np.minimum(inner, white)
    return min((np.square(first - image).mean(axis=2) for image in others), key=np.mean)


def _standardised(image: Image, side: int) -> NDArray[np.float32]:
    """Return an image shrunk to a square, without its mean color and its contrast."""
    small = cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA).astype(np.float32)
    small -= small.mean(axis=(0, 1))
    return small / spread if (spread := small.std()) > _FLAT else np.zeros_like(small)


@functools.cache
def _planes() -> NDArray[np.float32]:
    signs = keyed(0, np.arange(_SKETCHED**2 * 3 * _BITS)) % 2
    return signs.reshape(-1, _BITS).astype(np.float32) - 0.5
