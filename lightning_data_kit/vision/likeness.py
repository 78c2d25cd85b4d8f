"""Tell whether two images are one picture that has been resized, saved again, brightened or mirrored."""

import functools

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.order.hashing import keyed
from lightning_data_kit.vision.resampling import Image

MOST_BITS = 48
"""The sketches of a copy differ in fewer of their 512 bits."""

_BITS = 512
_SKETCHED, _COMPARED = 12, 32  # pixels a side
_FLAT = 2  # grey levels of spread, under which an image shows nothing
_MOST_ON_AVERAGE, _MOST_ANYWHERE = 0.15, 1.0  # differences, in units of the images' own spread


def sketches(image: Image) -> NDArray[np.uint32]:
    """Return the sketch of an RGB image and that of its mirror image: which side of some random planes each lies on."""
    small = _standardised(image, _SKETCHED)
    return (
        np.packbits(np.stack([small, small[:, ::-1]]).reshape(2, -1) @ _planes() > 0, axis=1).view(">u4").astype("u4")
    )


def are_alike(first: Image, second: Image) -> bool:
    """Tell whether two RGB images differ little on the whole, and nowhere much."""
    one, other = _standardised(first, _COMPARED), _standardised(second, _COMPARED)
    differences = (np.square(one - turned).mean(axis=2) for turned in (other, other[:, ::-1]))
    return bool(one.any()) and any(
        squares.mean() < _MOST_ON_AVERAGE**2 and squares.max() < _MOST_ANYWHERE**2 for squares in differences
    )


def _standardised(image: Image, side: int) -> NDArray[np.float32]:
    """Return an image shrunk to a square, without its mean colour and its contrast."""
    small = cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA).astype(np.float32)
    small -= small.mean(axis=(0, 1))
    return small / spread if (spread := small.std()) > _FLAT else np.zeros_like(small)


@functools.cache
def _planes() -> NDArray[np.float32]:
    signs = keyed(0, np.arange(_SKETCHED**2 * 3 * _BITS)) % 2
    return signs.reshape(-1, _BITS).astype(np.float32) - 0.5
