"""The overview's pictures of masks."""

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.images.thumbnails import EXAMPLE_SIDE, YELLOW, cropped, thumbnail
from lightning_data_kit.vision.resampling import Image

_TINT = 0.25


def region_thumbnail(image: Image, inside: NDArray[np.bool_]) -> bytes:
    """Zoom on the largest region of a class, and tint and outline the class."""
    count, _, regions, _ = cv2.connectedComponentsWithStats(mask := inside.astype(np.uint8))
    if count < 2 or mask.shape != image.shape[:2]:
        return thumbnail(image, side=EXAMPLE_SIDE)
    left, top, width, height, _ = regions[1 + regions[1:, cv2.CC_STAT_AREA].argmax()]
    box = np.array([[left, top, left + width, top + height]], float)
    pixels, mask = (cropped(own, box, EXAMPLE_SIDE)[0] for own in (image, mask * np.uint8(255)))
    pixels[mask >= 128] = pixels[mask >= 128] * (1 - _TINT) + np.multiply(YELLOW, _TINT)
    edges, _ = cv2.findContours((mask >= 128).astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(pixels, edges, -1, YELLOW)
    return thumbnail(pixels, side=EXAMPLE_SIDE)
