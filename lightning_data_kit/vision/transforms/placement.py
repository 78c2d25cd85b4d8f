"""Where `Augment` puts an image on its canvas."""

import math
from collections.abc import Iterator

import numpy as np

from lightning_data_kit.vision.resampling import Matrix, Size
from lightning_data_kit.vision.transforms.resizing import Resize


def placement(size: Size, canvas: Size, resize: Resize, value: dict[str, float], draws: Iterator[float]) -> Matrix:
    """Return the matrix of the crop, the resize, the flips, the zoom, the rotation and the shift.

    Args:
        value: What each of those has drawn. A flip is a factor of -1.
        draws: Four numbers from 0 to 1, for the places of the crop and of an image that slides.
    """
    flip_x, flip_y = value["hflip"], value["vflip"]
    shift = value["translate"] * canvas[1], value["translate_y"] * canvas[0]
    zoom, angle = value["scale"], math.radians(value["rotate"])
    cos, sin = zoom * math.cos(angle), zoom * math.sin(angle)
    a, b, c, d = cos * flip_x, sin * flip_y, -sin * flip_x, cos * flip_y
    x, y = canvas[1] / 2, canvas[0] / 2
    window = window_for(size, canvas, value["crop"])
    across, down, left, top = resize.terms(window, canvas)
    # From the canvas's middle to where the image's corner lies once its window is resized.
    left -= x + across * int(next(draws) * (size[1] - window[1] + 1))
    top -= y + down * int(next(draws) * (size[0] - window[0] + 1))
    x, y = x + shift[0] + a * left + b * top, y + shift[1] + c * left + d * top
    if resize.slides:
        spare = zoom * across * window[1] - canvas[1], zoom * down * window[0] - canvas[0]
        slide = (next(draws) - 0.5, next(draws) - 0.5) if resize.is_random else (0, 0)
        x, y = round(x + spare[0] * slide[0]), round(y + spare[1] * slide[1])
    return np.array([[a * across, b * down, x], [c * across, d * down, y], [0, 0, 1]])


def window_for(size: Size, canvas: Size, share: float) -> Size:
    """Return the size of a window with this share of the area, as near to the canvas's shape as fits."""
    if share == 1:
        return size
    area = share * size[0] * size[1]
    height = min(max(math.sqrt(area * canvas[0] / canvas[1]), area / size[1]), size[0])
    return max(round(height), 1), max(min(round(area / height), size[1]), 1)
