"""Small JPEGs for the report: of a whole image, or of some boxes with what surrounds them."""

import io
import itertools
from collections.abc import Sequence

import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw
from numpy.typing import ArrayLike, NDArray

Color = tuple[int, int, int]

FINDING_SIDE, EXAMPLE_SIDE = 224, 128
YELLOW = 255, 214, 10

_CONTEXT = 1.8  # the side of the view, in sides of what it is about
_LEAST_VIEW = 48  # pixels of the image, so that a speck can be placed
_FAULTS = ((255, 45, 85), YELLOW, (0, 229, 255))
_OUTLINE = (0, 0, 0)


def thumbnail(
    image: NDArray, boxes: ArrayLike | None = None, side: int = FINDING_SIDE, marks: Sequence[Color] = _FAULTS
) -> bytes:
    """Return a JPEG of an RGB image. Given one or more xyxy boxes, zoom on them, and mark each in its own color."""
    pixels, regions = cropped(image, np.reshape(() if boxes is None else boxes, (-1, 4)).astype(float), side)
    picture = PIL.Image.fromarray(pixels)
    pen = PIL.ImageDraw.Draw(picture)
    frames = []
    for number, box in enumerate(regions):
        margin = 2 + 3 * (number % len(marks))  # boxes in one place all show, and so does one without an area
        corners = np.sort(box.reshape(2, 2), axis=0) + np.array([[-margin], [margin]])
        frames.append(corners.clip(1, np.maximum(np.subtract(picture.size, 2), 1)).ravel())
        pen.rectangle(np.add(frames[-1], (-1, -1, 1, 1)).tolist(), outline=_OUTLINE)
    for corners, color in zip(frames, itertools.cycle(marks)):
        pen.rectangle(corners.tolist(), outline=color, width=2)
    picture.save(out := io.BytesIO(), "JPEG", quality=80, subsampling=0, optimize=True)
    return out.getvalue()


def cropped(image: NDArray, boxes: NDArray, side: int) -> tuple[NDArray, NDArray]:
    """Return the surroundings of some boxes with a longer side of this length, and the boxes in them."""
    left, top, right, bottom = view_of(boxes, *image.shape[:2])
    zoom = side / max(right - left, bottom - top)
    size = max(round((right - left) * zoom), 1), max(round((bottom - top) * zoom), 1)
    interpolation = cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
    pixels = cv2.resize(image[top:bottom, left:right], size, interpolation=interpolation)
    return pixels, (boxes - np.array([left, top, left, top])) * zoom


def view_of(boxes: NDArray, height: int, width: int) -> tuple[int, int, int, int]:
    """Return a square around some boxes, moved and cut to lie in the image, or without any the whole image."""
    if not len(boxes):
        return 0, 0, width, height
    points = boxes.reshape(-1, 2).clip(0, (width, height))
    low, high = points.min(axis=0), points.max(axis=0)
    sides = np.minimum(int(max(_CONTEXT * (high - low).max(), _LEAST_VIEW)), (width, height))
    left, top = ((low + high - sides) / 2).clip(0, (width, height) - sides).astype(int).tolist()
    return left, top, left + int(sides[0]), top + int(sides[1])
