"""Where in its batch each image is real, and not padding."""

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.resampling import Matrix, Size

Footprint = NDArray[np.float64]
"""Five points (x, y): the four corners of an image, and the far corner of its own canvas, which cuts it off."""

_SUBPIXEL_BITS = 4
_ROUNDING = 1e-3  # of a pixel, which decides for a center that lies on an edge


def footprint(size: Size, matrix: Matrix, canvas: Size) -> Footprint:
    """Return the footprint of an image that a matrix has put on a canvas."""
    (a, b, x), (c, d, y) = matrix[:2].tolist()
    a, c, b, d = a * size[1], c * size[1], b * size[0], d * size[0]
    return np.array([(x, y), (x + a, y + c), (x + a + b, y + c + d), (x + b, y + d), canvas[::-1]])


def fills_canvas(points: Footprint) -> bool:
    """Tell an upright image that leaves no padding."""
    (x, y), _, (far_x, far_y), _, (width, height) = points.tolist()
    margins = min(x, far_x), min(y, far_y), width - max(x, far_x), height - max(y, far_y)
    return max(margins) < _ROUNDING and _is_upright(points[:4])


def pixel_masks(footprints: NDArray[np.float64], size: Size) -> NDArray[np.bool_]:
    """Return masks of shape [B, H, W], given footprints in fractions of that size."""
    masks = np.zeros((len(footprints), *size), np.uint8)
    for mask, points in zip(masks, footprints * size[::-1], strict=True):
        corners, (width, height) = points[:4], points[4].round().astype(int)
        own = mask[:height, :width]
        if _is_upright(corners):
            (left, top), (right, bottom) = np.sort(corners[::2], axis=0).round().clip(0).astype(int)
            own[top:bottom, left:right] = 1
        else:
            centers = ((corners - 0.5) * (1 << _SUBPIXEL_BITS)).round().astype(np.int32)
            cv2.fillConvexPoly(own, centers, 1, shift=_SUBPIXEL_BITS)
    return masks.view(np.bool_)


def _is_upright(corners: NDArray[np.float64]) -> bool:
    first, second, _, last = corners.tolist()
    return any(first[axis] == second[axis] and first[1 - axis] == last[1 - axis] for axis in (0, 1))


def rectangle_masks(rectangles: NDArray[np.float64], matrices: list[Matrix], size: Size) -> NDArray[np.bool_]:
    """Mark the pixels whose centers come from a (top, left, height, width) of each image's file.

    Rectangles that only touch never share a pixel.
    """
    masks = np.ones((len(rectangles), *size), np.bool_)
    x, y = np.arange(size[1]) + 0.5, np.arange(size[0])[:, None] + 0.5
    for mask, (top, left, height, width), matrix in zip(masks, rectangles, matrices, strict=True):
        for (a, b, shift), start, length in zip(np.linalg.inv(matrix), (left, top), (width, height), strict=False):
            place = (a * x if a else 0) + (b * y if b else 0) + (shift - start + _ROUNDING)
            mask &= (place >= 0) & (place < length)
    return masks
