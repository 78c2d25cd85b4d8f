"""Move pixels: shrinking without aliasing, and the one warp that does all of a sample's geometry.

Sizes are (height, width). A matrix is 3x3 and maps continuous (x, y), in which pixel (0, 0) covers 0 to 1.
"""

import math
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]
Matrix = NDArray[np.float64]
Image = NDArray[Any]

SHARP_UP_TO = 1.3
"""The most that one bilinear step shrinks. Past this it would skip detail that it should average."""

MOST_CHANNELS = 128
"""What OpenCV takes in one array."""

_REACH = 4  # pixels of the output that filtering takes in, past both ends of a side together
_MOST_UNEVEN = 2.5  # photographs and their random crops stay below it


def scaling(source: Size, target: Size) -> Matrix:
    """Return the matrix that stretches one size to another."""
    return np.array([[target[1] / source[1], 0, 0], [0, target[0] / source[0], 0], [0, 0, 1]])


def translation(x: float, y: float) -> Matrix:
    """Return the matrix that moves by so many pixels."""
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def scaled(size: Size, factor: float) -> Size:
    """Return a size times a factor, in whole pixels."""
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def letterbox(size: Size, canvas: Size) -> Matrix:
    """Return the matrix that fits an image into the middle of a canvas, on whole pixels and without distortion."""
    across, down, left, top = letterbox_terms(size, canvas)
    return np.array([[across, 0, left], [0, down, top], [0, 0, 1]])


def letterbox_terms(size: Size, canvas: Size) -> tuple[float, float, float, float]:
    """Return the `letterbox`'s factors and offsets, each for x and then y."""
    inner = scaled(size, min(canvas[0] / size[0], canvas[1] / size[1]))
    return inner[1] / size[1], inner[0] / size[0], (canvas[1] - inner[1]) // 2, (canvas[0] - inner[0]) // 2


def extent(size: Size, matrix: Matrix) -> tuple[float, float, float, float]:
    """Return the xyxy box around an image that a matrix has moved."""
    (a, b, x), (c, d, y), _ = matrix.tolist()
    a, c, b, d = a * size[1], c * size[1], b * size[0], d * size[0]
    x, y, across, down = x + (a + b) / 2, y + (c + d) / 2, (abs(a) + abs(b)) / 2, (abs(c) + abs(d)) / 2
    return x - across, y - down, x + across, y + down


def inverse(matrix: Matrix) -> Matrix:
    """Return the matrix that undoes another, in a fraction of the time that NumPy takes."""
    (a, b, x), (c, d, y), _ = matrix.tolist()
    det = a * d - b * c
    a, b, c, d = d / det, -b / det, -c / det, a / det
    return np.array([[a, b, -a * x - b * y], [c, d, -c * x - d * y], [0, 0, 1]])


def size_of(image: Image) -> Size:
    """Return an image's or a mask's size."""
    return image.shape[0], image.shape[1]


def resize(image: Image, size: Size) -> Image:
    """Return an image at another size, without aliasing."""
    if size_of(image) == size:
        return image
    if image.shape[2:] > (MOST_CHANNELS,):
        return np.dstack([resize(image[..., group], size) for group in _groups(image)])
    image = _filtered(image, max(image.shape[0] / size[0], image.shape[1] / size[1]))
    return image if size_of(image) == size else _with_channels(cv2.resize(image, size[::-1]))


def warp_image(
    image: Image,
    size: tuple[float, float],
    matrix: Matrix,
    canvas: Size,
    color: NDArray | Callable[[Image], Image] | None = None,
    onto: Image | None = None,
    fill: Image | None = None,
    flags: int = cv2.INTER_LINEAR,
) -> Image:
    """Draw an image on a new canvas in one step.

    Args:
        image: Pixels that cover the whole of ``size``, at any resolution.
        size: The frame that the matrix maps from.
        matrix: Where that frame goes on the canvas.
        canvas: The size of the result.
        color: An affine map or a function to apply to the image's colors, and not to the padding.
        onto: A canvas to draw on instead, which is still black where the image goes.
        fill: The new canvas's color, as one pixel, if it is not black.
        flags: OpenCV's interpolation.
    """
    most = MOST_CHANNELS if fill is None and flags == cv2.INTER_LINEAR else 4  # for a border's color, or bicubic
    if image.shape[2] > most:
        image, parts = image if color is None else recolored(image, color), []
        for group in _groups(image, most):
            own = np.ascontiguousarray(image[..., group]), size, matrix, canvas
            parts.append(warp_image(*own, fill=None if fill is None else fill[..., group], flags=flags))
        return np.dstack(parts) if onto is None else np.add(onto, np.dstack(parts), out=onto)
    (a, b, x), (c, d, y) = matrix[:2].tolist()
    image = _evened(image, size[0] * math.hypot(b, d), size[1] * math.hypot(a, c))
    shrink = math.sqrt(image.shape[0] * image.shape[1] / (size[0] * size[1] * abs(a * d - b * c)))
    image = _filtered(image, shrink)
    if not (a or d):  # a quarter turn, whose edges stay upright
        image, size, a, b, c, d = _transposed(image), (size[1], size[0]), b, 0, 0, c
    across, down = size[1] / image.shape[1], size[0] / image.shape[0]
    if b or c:
        image = image if color is None else recolored(image, color)
        steps = on_pixel_centers([[a * across, b * down, x], [c * across, d * down, y]])
        border = [0] if fill is None else fill.ravel().tolist()
        rotated = _with_channels(cv2.warpAffine(image, steps, canvas[::-1], flags=flags, borderValue=border))
        return rotated if onto is None else cv2.add(onto, rotated, dst=onto)
    left, right = _covered(x, x + a * size[1], canvas[1])
    top, bottom = _covered(y, y + d * size[0], canvas[0])
    if onto is not None:
        out = onto
    elif fill is not None:
        out = filled(canvas, fill)
    elif right - left == canvas[1] and bottom > top:
        out = np.empty((*canvas, image.shape[2]), image.dtype)
        out[:top] = out[bottom:] = 0
    else:
        out = np.zeros((*canvas, image.shape[2]), image.dtype)
    if right > left and bottom > top:
        if color is not None and across * down * abs(a * d) > 1:
            image, color = recolored(image, color), None  # it is cheaper before enlarging
        steps = on_pixel_centers([[a * across, 0, x - left], [0, d * down, y - top]])
        covered = out[top:bottom, left:right]
        cv2.warpAffine(image, steps, (right - left, bottom - top), covered, flags, cv2.BORDER_REPLICATE)
        if callable(color):
            covered[:] = color(covered)
        elif color is not None:
            cv2.transform(covered, color, dst=covered)
    return out


def shown_part(image: Image, size: Size, matrix: Matrix, canvas: Size) -> tuple[Image, tuple[float, float], Matrix]:
    """Return `warp_image`'s first arguments for just the part that a canvas shows, so that no more is filtered."""
    height, width = size_of(image)
    across, down = size[1] / width, size[0] / height
    (a, b, x), (c, d, y), _ = matrix.tolist()
    scale = a * d - b * c
    to_middle_x, to_middle_y = canvas[1] / 2 - x, canvas[0] / 2 - y
    # Where the canvas's middle and its sides lie in the image, in its pixels.
    column = (d * to_middle_x - b * to_middle_y) / (scale * across)
    row = (a * to_middle_y - c * to_middle_x) / (scale * down)
    columns = (abs(d) * (canvas[1] + _REACH) + abs(b) * (canvas[0] + _REACH)) / abs(2 * scale * across) + 2
    rows = (abs(a) * (canvas[0] + _REACH) + abs(c) * (canvas[1] + _REACH)) / abs(2 * scale * down) + 2
    left, right = _in_blocks(column - columns, column + columns, width)
    top, bottom = _in_blocks(row - rows, row + rows, height)
    if left or top:
        x, y = x + a * left * across + b * top * down, y + c * left * across + d * top * down
        matrix = np.array([[a, b, x], [c, d, y], [0, 0, 1]])
    return image[top:bottom, left:right], ((bottom - top) * down, (right - left) * across), matrix


def recolored(image: Image, color: NDArray | Callable[[Image], Image]) -> Image:
    """Return an image after a function, or an affine map of [C, C + 1]. That mixes up to `MOST_CHANNELS`."""
    if callable(color):
        return color(image)
    if image.shape[2] <= MOST_CHANNELS:
        return _with_channels(cv2.transform(image, color))
    parts = []
    for group in _groups(image):
        own = np.column_stack([color[group, :-1][:, group], color[group, -1]])
        parts.append(cv2.transform(image[..., group], own))
    return np.dstack(parts)


def filled(size: Size, pixel: Image) -> Image:
    """Return a new image of one color."""
    image = np.empty((*size, pixel.shape[2]), pixel.dtype)
    image[:1] = pixel
    image[1:] = image[:1]  # whole rows are many times faster
    return image


def warp_mask(mask: Image, matrix: Matrix, canvas: Size, fill: float) -> Image:
    """Draw a mask on a new canvas of ``fill``. Each pixel takes its nearest value, so no class is invented."""
    (a, b, x), (c, d, y) = matrix[:2].tolist()
    if (a, b, c, d, x % 1, y % 1) == (1, 0, 0, 1, 0, 0) and x <= 0 and y <= 0:  # a window, of a scene of any size
        window = mask[int(-y) : int(-y) + canvas[0], int(-x) : int(-x) + canvas[1]]
        if size_of(window) == canvas and window.shape[2:] != (1,):
            return window.astype(type_to_hold(mask.dtype, fill))
    mask = mask.astype(type_to_hold(mask.dtype, fill), copy=False)
    if mask.shape[2:] not in ((), (1,), (3,), (4,)):  # for others OpenCV is slower, and rounds halves another way
        step = 4 if mask.shape[2] > 4 else 1
        parts = (mask[..., first : first + step] for first in range(0, mask.shape[2], step))
        return np.dstack([warp_mask(part, matrix, canvas, fill) for part in parts])
    steps = on_pixel_centers(matrix)
    if mask.dtype in (np.uint8, np.uint16, np.int16, np.float32):
        return cv2.warpAffine(mask, steps, canvas[::-1], flags=cv2.INTER_NEAREST, borderValue=[fill] * 4)
    wide = cv2.warpAffine(mask.astype(np.float64), steps, canvas[::-1], flags=cv2.INTER_NEAREST, borderValue=[fill] * 4)
    return wide.astype(mask.dtype)


def type_to_hold(dtype: np.dtype, value: float) -> np.dtype:
    """Return the narrowest type that holds both a mask of this type and this value."""
    return np.promote_types(dtype, np.min_scalar_type(value))


def on_pixel_centers(matrix: Matrix | list[list[float]]) -> Matrix:
    """Return the 2x3 matrix that does the same to pixel numbers, as OpenCV and keypoints count."""
    return np.array([[a, b, shift + (a + b - 1) / 2] for a, b, shift in matrix[:2]])


def _filtered(image: Image, shrink: float) -> Image:
    """Average away the detail that shrinking by this factor could not show."""
    while shrink > 1.99 and min(size_of(image)) > 1:
        image, shrink = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), shrink / 2
    return _with_channels(cv2.GaussianBlur(image, (3, 3), 0.42 * shrink) if shrink > SHARP_UP_TO else image)


def _evened(image: Image, height: float, width: float) -> Image:
    """Shrink the side that loses far more than the other on the way to this size, as `_filtered` treats both alike."""
    down, across = max(image.shape[0] / height, 1), max(image.shape[1] / width, 1)
    if max(down, across) < _MOST_UNEVEN * min(down, across):
        return image
    least = min(down, across)
    size = math.ceil(image.shape[1] * least / across), math.ceil(image.shape[0] * least / down)
    parts = [cv2.resize(image[..., group], size, interpolation=cv2.INTER_AREA) for group in _groups(image, 4)]
    return np.dstack(parts)


def _transposed(image: Image) -> Image:
    if image.shape[2] > 4:  # OpenCV takes only some sizes of a pixel
        return np.ascontiguousarray(image.swapaxes(0, 1))
    return _with_channels(cv2.transpose(image))


def _covered(edge: float, other: float, side: int) -> tuple[int, int]:
    """Return the span of a canvas's pixels between two edges. If there are none, it does not end after its start."""
    start, stop = (edge, other) if edge < other else (other, edge)
    return max(round(start), 0), min(round(stop), side)


def _in_blocks(start: float, stop: float, side: int) -> tuple[int, int]:
    """Widen a span of pixels to blocks of eight, which halve evenly. It keeps at least one pixel of the image."""
    first = min(max(math.floor(start / 8), 0), (side - 1) // 8) * 8
    return first, min(max(math.ceil(stop / 8) * 8, first + 8), side)


def _groups(image: Image, most: int = MOST_CHANNELS) -> list[slice]:
    return [slice(first, first + most) for first in range(0, image.shape[2], most)]


def _with_channels(image: Image) -> Image:
    return image if image.ndim == 3 else image[..., None]
