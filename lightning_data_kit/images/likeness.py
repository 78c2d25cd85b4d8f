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

MINIATURE = (8, 8, 3)
"""The shape of what is kept of each image."""

_BITS = 512
_SAMPLED, _COMPARED, _EDGE = 128, 48, 3  # pixels
_AT_ONCE = 1024  # images
_FLAT = 2  # gray levels of spread, under which an image shows nothing
_MOST_ON_AVERAGE, _UNSEEN = 0.15, 0.3  # differences, in units of the images' own spread
_UNRELATED = 1.2  # a mean squared difference that no small shift makes up for: a correlation of 0.4
_FITTING = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 0.001)  # a copy's fit settles in a few steps
_MOST_UNEVEN = 4.5  # noise is everywhere, and a thing that has moved is in one place


def miniature(image: Image) -> Image:
    """Average an RGB image down to `MINIATURE`."""
    if max(image.shape) > _SAMPLED:  # averaging is far faster by a whole factor
        image = cv2.resize(image, (_SAMPLED, _SAMPLED))
    return cv2.resize(image, MINIATURE[:2], interpolation=cv2.INTER_AREA)


def sketches(miniatures: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Hash each miniature and its mirror image to [N, 2, 16]: a bit for the side of each random plane it lies on."""
    blocks = []
    for start in range(0, len(miniatures), _AT_ONCE):
        some = miniatures[start : start + _AT_ONCE].astype(np.float32)
        some -= some.mean(axis=(1, 2), keepdims=True)
        some[some.std(axis=(1, 2, 3)) <= _FLAT] = 0
        both = np.stack([some, some[:, :, ::-1]], axis=1).reshape(2 * len(some), -1)
        blocks.append(np.packbits(both @ _planes() > 0, axis=1).view(">u4").astype("u4").reshape(len(some), 2, -1))
    return np.concatenate(blocks)


def are_alike(first: Image, second: Image) -> bool:
    """Tell whether two RGB images, once one is laid over the other, differ little on the whole and nowhere much."""
    one, other = map(_compared, (first, second))
    if one is None or other is None:
        return False
    for candidate in (other, cv2.flip(other, 1)):
        if np.square(_standardized(one) - _standardized(candidate)).mean() < _UNRELATED:
            squares = _differences(one, candidate)
            usual, most = np.sqrt([squares.mean(), squares.max()])
            if usual < _MOST_ON_AVERAGE and most < max(_UNSEEN, _MOST_UNEVEN * usual):
                return True
    return False


def _compared(image: Image) -> NDArray | None:
    """Return an image as a small, soft square without its mean color and its contrast, unless it shows nothing."""
    small = cv2.resize(image, (_COMPARED, _COMPARED), interpolation=cv2.INTER_AREA).astype(np.float32)
    small -= cv2.meanStdDev(small)[0].ravel()
    return cv2.GaussianBlur(small / spread, (0, 0), 1) if (spread := small.std()) > _FLAT else None


def _differences(one: NDArray, other: NDArray) -> NDArray:
    """Return the squared differences away from the edges, after a small shift and zoom if that makes them less."""
    matrix: Any = np.eye(2, 3, dtype=np.float32)
    with contextlib.suppress(cv2.error):  # no fit was found
        matrix = cv2.findTransformECC(_gray(one), _gray(other), matrix.copy(), cv2.MOTION_AFFINE, _FITTING)[1]
    moved = cv2.warpAffine(other, matrix, one.shape[:2], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    inner = [_standardized(image[_EDGE:-_EDGE, _EDGE:-_EDGE]) for image in (one, other, moved)]
    white = np.min([image.max(axis=0).max(axis=0) for image in inner], axis=0)  # brightening clips what is above it
    first, *others = np.minimum(inner, white)
    return min((_gray(np.square(first - image)) for image in others), key=np.mean)


def _standardized(image: NDArray) -> NDArray:
    means, deviations = (own.ravel().astype(np.float32) for own in cv2.meanStdDev(image))
    standardized: NDArray = (image - means) / (deviations.mean() + 1e-3)
    return standardized


def _gray(image: NDArray) -> NDArray:
    return cv2.transform(image, np.full((1, 3), 1 / 3))


@functools.cache
def _planes() -> NDArray[np.float32]:
    signs = keyed(0, np.arange(np.prod(MINIATURE) * _BITS)) % 2
    return signs.reshape(-1, _BITS).astype(np.float32) - 0.5
