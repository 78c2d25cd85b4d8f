"""The matrices of geometric operations, and random windows."""

import math

import numpy as np

from lightning_data_kit.vision.resampling import Matrix, Size, extent, inverse, translation

Window = tuple[int, int, int, int]
"""Top, left, height and width."""

WINDOW_DRAWS = 22
"""How many numbers `random_window` takes: two for its place, and two for each of ten attempts."""

_MOST_ENLARGED = 1.25


def flip(size: Size, horizontal: bool) -> Matrix:
    """Return the matrix that mirrors an image."""
    if horizontal:
        return np.array([[-1.0, 0, size[1]], [0, 1, 0], [0, 0, 1]])
    return np.array([[1.0, 0, 0], [0, -1, size[0]], [0, 0, 1]])


def quarter_turns(size: Size, count: int) -> tuple[Matrix, Size]:
    """Return the matrix that turns an image counterclockwise so many times, and its size afterward."""
    matrix = translation(0, 0)
    for _ in range(count % 4):
        matrix, size = np.array([[0, 1, 0], [-1, 0, size[1]], [0, 0, 1]]) @ matrix, (size[1], size[0])
    return matrix, size


def affine(
    center: tuple[float, float], degrees: float = 0, scale: float = 1, shear: tuple[float, float] = (0, 0)
) -> Matrix:
    """Return the matrix that shears along x then y, rotates counterclockwise and zooms, all about a point (x, y)."""
    cos, sin = scale * math.cos(math.radians(degrees)), scale * math.sin(math.radians(degrees))
    along_x, along_y = (-math.tan(math.radians(angle)) for angle in shear)
    a, c = cos + sin * along_y, cos * along_y - sin
    b, d = a * along_x + sin, c * along_x + cos
    x, y = center
    return np.array([[a, b, x - a * x - b * y], [c, d, y - c * x - d * y], [0, 0, 1]])


def middle(size: Size) -> tuple[float, float]:
    """Return the point (x, y) in the middle of an image."""
    return size[1] / 2, size[0] / 2


def random_window(
    size: Size, share: tuple[float, float], aspect: tuple[float, float], draws: list[float]
) -> Window | None:
    """Return a window whose share of the area is uniform and whose width over height is log-uniform, if one fits."""
    down, across = draws[:2]
    for first, second in zip(draws[2::2], draws[3::2], strict=True):
        area = size[0] * size[1] * (share[0] + (share[1] - share[0]) * first)
        ratio = aspect[0] * (aspect[1] / aspect[0]) ** second
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < height <= size[0] and 0 < width <= size[1]:
            return int(down * (size[0] - height + 1)), int(across * (size[1] - width + 1)), height, width
    return None


def central_window(size: Size, aspect: tuple[float, float]) -> Window:
    """Return the largest window in the middle whose width over height is in a range."""
    height = max(min(size[0], round(size[1] / aspect[0])), 1)
    width = max(min(size[1], round(size[0] * aspect[1])), 1)
    return (size[0] - height) // 2, (size[1] - width) // 2, height, width


def onto_canvas(window: Window, canvas: Size) -> Matrix:
    """Return the matrix that stretches a window over a canvas."""
    top, left, height, width = window
    across, down = canvas[1] / width, canvas[0] / height
    return np.array([[across, 0, -left * across], [0, down, -top * down], [0, 0, 1]])


def covers(size: Size, matrix: Matrix, canvas: Size) -> bool:
    """Tell whether an image that a matrix has moved leaves no part of a canvas empty."""
    return lies_within(canvas, inverse(matrix), size)


def lies_within(size: Size, matrix: Matrix, canvas: Size) -> bool:
    """Tell whether a matrix puts all of an image on a canvas."""
    left, top, right, bottom = extent(size, matrix)
    return min(left, top, canvas[1] - right, canvas[0] - bottom) > -1e-6


def detail_for(zoom: float) -> float:
    """Return the scale to keep detail for, given the greatest random zoom.

    A zoom in may enlarge pixels by up to a quarter, as it does in a pipeline that resizes first. That often lets a JPEG
    be decoded at half the size.
    """
    return max(min(zoom, 1), zoom / _MOST_ENLARGED)


def zoom_of(matrix: Matrix) -> float:
    """Return the factor by which a matrix changes lengths, on average."""
    (a, b, _), (c, d, _), _ = matrix.tolist()
    return math.sqrt(abs(a * d - b * c))
